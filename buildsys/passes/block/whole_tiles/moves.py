"""Infers each tile's memory level from the unit that uses it, and inserts the moves that bring operands there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from buildsys.ir.block import Number, Statement
from buildsys.ir.block_tiles import GLOBAL, GlobalView, Instruction, Machine, Operand, Part, TileView, new_tile
from buildsys.ir.dtypes import DType
from buildsys.passes.block.whole_tiles.blocks import Block, with_bodies


def insert_moves(body: Sequence[Statement], machine: Machine) -> tuple[Block, dict[str, str]]:
    """Also returns the level of each tile that an instruction names. Other tiles are the scalar unit's."""
    mover = _Mover(machine)
    return mover.block(body), mover.levels


class _Mover:
    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.levels: dict[str, str] = {}

    def block(self, body: Sequence[Statement]) -> Block:
        result: list[Statement] = []
        staged: dict[tuple[GlobalView, str], TileView] = {}
        for statement in body:
            if not isinstance(statement, Instruction):
                result.append(with_bodies(statement, self.block))
            elif statement.name == "move":
                result.append(self._move(statement))
            else:
                pipe, levels = self.machine.units.get(statement.name, (self.machine.default_unit[0], ()))
                wanted = (*levels, *[self.machine.default_unit[1]] * len(statement.operands))
                operands = [
                    self._bring(o, level, statement, staged, result)
                    for o, level in zip(statement.operands, wanted, strict=False)
                ]
                result.append(replace(statement, operands=tuple(operands), pipe=pipe))
        return tuple(result)

    def _move(self, move: Instruction) -> Instruction:
        destination, source = (
            self.levels.setdefault(each.tile.name, self.machine.default_unit[1])
            if isinstance(each, TileView)
            else GLOBAL
            for each in move.operands[:2]
        )
        return replace(move, pipe=self.machine.moves[source, destination])

    def _bring(
        self,
        operand: Operand,
        level: str,
        user: Instruction,
        staged: dict[tuple[GlobalView, str], TileView],
        result: list[Statement],
    ) -> Operand:
        if isinstance(operand, TileView):
            self.levels[operand.tile.name] = level
        if not isinstance(operand, GlobalView | Part):
            return operand
        # The whole view makes every hop but the last, once; so all of its parts share one read of global memory.
        whole = operand.whole if isinstance(operand, Part) else operand
        route = self._route(level)
        source: GlobalView | TileView = whole
        for stop in route[:-1] if isinstance(operand, Part) else route:
            if (whole, stop) not in staged:
                staged[whole, stop] = self._new_tile(whole, whole.start.buffer.dtype, stop, whole.transposed)
                result.append(self._move(Instruction("move", (staged[whole, stop], source))))
            source = staged[whole, stop]
        if not isinstance(operand, Part):
            return source
        part = self._new_tile(operand, whole.start.buffer.dtype, level, False)
        corner = (Number(each, DType.INT32) for each in operand.corner)
        result.append(self._move(Instruction("move", (part, source, *corner), guard=user.guard)))
        return part

    def _new_tile(self, view: GlobalView | Part, dtype: DType, level: str, transposed: bool) -> TileView:
        tile = new_tile(f"{level.lower()}_{len(self.levels)}", dtype, *view.shape, transposed)
        self.levels[tile.name] = level
        return TileView(tile, view.rows, view.columns)

    def _route(self, level: str) -> list[str]:
        """The shortest chain of levels from global memory to `level`."""
        routes = {GLOBAL: list[str]()}
        while level not in routes:
            routes |= {
                to: [*routes[start], to] for start, to in self.machine.moves if start in routes and to not in routes
            }
        return routes[level]
