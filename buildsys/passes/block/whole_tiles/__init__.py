"""For cores that compute on whole tiles: a template says what to compute, and these passes say where and when."""

from __future__ import annotations

from collections.abc import Sequence

from buildsys.ir.block import Statement
from buildsys.ir.block_tiles import Machine, Place
from buildsys.ir.block_tiles_verifier import verify_pipes
from buildsys.passes.block.whole_tiles.allocate import allocate, declare
from buildsys.passes.block.whole_tiles.flags import insert_flags
from buildsys.passes.block.whole_tiles.moves import insert_moves
from buildsys.passes.block.whole_tiles.reorder import hoist_invariant_loads, load_early


def place_tiles(
    body: Sequence[Statement], machine: Machine, buffers: int
) -> tuple[tuple[Statement, ...], dict[str, Place]]:
    """Enough to tell whether the tiles fit: a level is overfull where a place ends past it."""
    moved, levels = insert_moves(body, machine)
    ordered = load_early(hoist_invariant_loads(moved))
    return ordered, allocate(ordered, levels, machine, buffers)


def footprint(places: dict[str, Place]) -> dict[str, int]:
    return {place.level: place.end for place in sorted(places.values(), key=lambda place: place.end)}


def finish(body: Sequence[Statement], machine: Machine, buffers: int) -> tuple[Statement, ...]:
    ordered, places = place_tiles(body, machine, buffers)
    finished = declare(insert_flags(ordered, places, machine), places)
    verify_pipes(finished, machine)
    return finished
