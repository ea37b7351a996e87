"""N-buffering, and each tile's offset in its memory level."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from buildsys.ir.block import For, Statement
from buildsys.ir.block_tiles import SCALAR_PIPE, Access, Machine, Place, Tile, accesses, bodies
from buildsys.passes.block.whole_tiles.blocks import Block, with_bodies


@dataclass(eq=False)
class _Loop:
    statement: For
    first: int
    last: int = 0


@dataclass
class _Life:
    uses: list[tuple[int, Access, tuple[_Loop, ...]]] = field(
        default_factory=list
    )  # when, what, and inside which loops

    def home(self) -> tuple[_Loop, ...]:
        """The loops that hold every use."""
        shared = self.uses[0][2]
        for _, _, loops in self.uses:
            shared = tuple(ours for ours, theirs in zip(shared, loops, strict=False) if ours is theirs)
        return shared

    def span(self) -> tuple[int, int]:
        """A tile that a loop shares with the code around it lives through all of that loop."""
        depth = len(self.home())
        spans = [
            (loops[depth].first, loops[depth].last) if len(loops) > depth else (at, at) for at, _, loops in self.uses
        ]
        return spans[0][0], spans[-1][1]

    def passes_between_pipes(self) -> bool:
        """Whether each iteration of its loop refills it for another pipe, so that a second copy lets them overlap."""
        home, pipes = self.home(), {use.pipe for _, use, _ in self.uses}
        written_here = all(loops == home for _, use, loops in self.uses if use.writes)
        return bool(home) and written_here and len(pipes) > 1 and SCALAR_PIPE not in pipes


def allocate(body: Sequence[Statement], levels: Mapping[str, str], machine: Machine, buffers: int) -> dict[str, Place]:
    lives: dict[Tile, _Life] = {}
    _trace(body, (), 0, lives)
    wanted: dict[str, list[tuple[tuple[int, int], Place]]] = {}
    for tile, life in lives.items():
        level = levels.get(tile.name, machine.default_unit[1])
        if buffers > 1 and machine.levels[level].rotates and life.passes_between_pipes():
            loop = life.home()[-1]
            entry = (loop.first, loop.last), Place(tile, level, 0, buffers, loop.statement.symbol)
        else:
            entry = life.span(), Place(tile, level, 0)
        wanted.setdefault(level, []).append(entry)
    places: dict[str, Place] = {}
    for name, entries in wanted.items():
        # Where tiles do not rotate with a loop, successive ones take turns in the level's halves.
        places |= _pack(
            entries, machine.levels[name].alignment, 0 if machine.levels[name].rotates else min(buffers, 2) - 1
        )
    return places


def declare(body: Sequence[Statement], places: Mapping[str, Place]) -> Block:
    """Puts each place at the head of the loop that it rotates with, or else of the function."""

    def nested(block: Sequence[Statement]) -> Block:
        statements = (with_bodies(each, nested) for each in block)
        return tuple(
            replace(each, body=(*(p for p in places.values() if p.counter == each.symbol), *each.body))
            if isinstance(each, For)
            else each
            for each in statements
        )

    return (*(place for place in places.values() if place.counter is None), *nested(body))


def _trace(body: Sequence[Statement], loops: tuple[_Loop, ...], time: int, lives: dict[Tile, _Life]) -> int:
    for statement in body:
        time += 1
        if isinstance(statement, For):
            loop = _Loop(statement, time)
            loop.last = time = _trace(statement.body, (*loops, loop), time, lives)
        elif nested := bodies(statement):
            time = _trace([each for block in nested for each in block], loops, time, lives)
        else:
            for use in accesses(statement):
                lives.setdefault(use.tile, _Life()).uses.append((time, use, loops))
    return time


def _pack(entries: list[tuple[tuple[int, int], Place]], alignment: int, keep_clear: int) -> dict[str, Place]:
    """First fit in order of first use, avoiding live tiles and the last `keep_clear` that were placed."""
    placed: list[tuple[int, Place]] = []
    for (first, last), place in sorted(entries, key=lambda entry: entry[0][0]):
        taken = [each for age, (death, each) in enumerate(reversed(placed)) if death >= first or age < keep_clear]
        for other in sorted(taken, key=lambda each: each.offset):
            if place.offset < other.end and other.offset < place.end:
                place = replace(place, offset=-(-other.end // alignment) * alignment)
        placed.append((last, place))
    return {place.tile.name: place for _, place in placed}
