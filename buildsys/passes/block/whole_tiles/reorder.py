"""Moves loads from global memory earlier, where they are shared or overlap the other pipes' work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from buildsys.ir import block
from buildsys.ir.block import For, Statement
from buildsys.ir.block_tiles import GlobalView, Instruction, TileView, accesses
from buildsys.ir.symbolic import Expr
from buildsys.passes.block.whole_tiles.blocks import Block, with_bodies


def hoist_invariant_loads(body: Sequence[Statement]) -> Block:
    """Loads once what every iteration of a loop would load again. This is how a tile of rows stays in L1."""
    result: list[Statement] = []
    for statement in (with_bodies(each, hoist_invariant_loads) for each in body):
        if isinstance(statement, For):
            local = {statement.symbol.name, *filter(None, map(_defined, statement.body))}
            hoisted = [each for each in statement.body if _is_whole_load(each) and local.isdisjoint(_names(each))]
            result += hoisted
            statement = replace(statement, body=tuple(each for each in statement.body if each not in hoisted))
        result.append(statement)
    return tuple(result)


def load_early(body: Sequence[Statement]) -> Block:
    """Issues each load as soon as its address is known, so that the load pipe runs ahead of the arithmetic."""
    result: list[Statement] = []
    for statement in (with_bodies(each, load_early) for each in body):
        position = len(result)
        while _is_whole_load(statement) and position and _may_pass(statement, result[position - 1]):
            position -= 1
        result.insert(position, statement)
    return tuple(result)


def _is_whole_load(statement: Statement) -> bool:
    if not isinstance(statement, Instruction) or statement.name != "move":
        return False
    destination, source = statement.operands[:2]
    return isinstance(source, GlobalView) and isinstance(destination, TileView) and destination.row is None


def _may_pass(load: Statement, earlier: Statement) -> bool:
    # A tile that is loaded ahead of a loop would hold its memory all through it.
    if _is_whole_load(earlier) or isinstance(earlier, For) or _defined(earlier) in _names(load):
        return False
    return {each.tile for each in accesses(load)}.isdisjoint(each.tile for each in accesses(earlier))


def _defined(statement: Statement) -> str | None:
    if isinstance(statement, block.DefineIndex):
        return statement.symbol.name
    return statement.variable.name if isinstance(statement, block.Define) else None


def _names(statement: Statement) -> set[str]:
    parts = list(block.parts(statement))
    variables = {part.name for part in parts if isinstance(part, block.Variable)}
    return variables | {symbol.name for part in parts if isinstance(part, Expr) for symbol in part.symbols}
