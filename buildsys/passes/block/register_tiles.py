"""Gives each thread several neighbouring rows of a window reduction, such as a depthwise convolution.

Their windows overlap and their weights are the same, so the thread loads each element once for all of them. Without
that, such a kernel is bound by the L1 cache and not by memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, reduce

from buildsys.ir import tile
from buildsys.ir.indexing import extent_of
from buildsys.ir.symbolic import Index, Symbol, coordinate, nonnegative, substitute
from buildsys.ir.tile import Apply, Axis, Iota, Load, Operation, Program, Reduce, Region

_MOST_UNROLLED_TAPS = 16


def with_rows_together(program: Program, count: int) -> Program:
    """A program in which each row stands for `count` rows of this one."""
    if count == 1:
        return program
    old = program.axes["row"]
    region = _best(program.regions["store"], old, program.axes["column"].symbol, count)[0]
    return replace(program, axes={**program.axes, "row": _coarser(old, count)}, regions={"store": region})


def gain(program: Program, count: int) -> float:
    """How many times fewer bytes a thread loads for each element, if it takes `count` rows together."""
    return _best(program.regions["store"], program.axes["row"], program.axes["column"].symbol, count)[1]


@lru_cache(maxsize=16)
def _best(region: Region, row: Axis, column: Symbol, count: int) -> tuple[Region, float]:
    reductions = [each for each in region.operations if isinstance(each, Reduce)]
    if (
        count == 1
        or len(reductions) != 1
        or any(isinstance(each, tile.Recompute) for each in region.operations)
        or column in reductions[0].over
        or not row.parts
        or row.parts[-1] % count != 0
    ):
        return region, 1.0
    taps = (axis for axis in reductions[0].over if isinstance(axis.extent, int) and axis.extent <= _MOST_UNROLLED_TAPS)
    best = min((_unrolled(region, row, reductions[0], tap, count) for tap in taps), key=_loaded_bytes, default=None)
    return (best, _loaded_bytes(region) * count / max(_loaded_bytes(best), 1)) if best else (region, 1.0)


def _loaded_bytes(region: Region) -> int:
    steps = {
        load: math.prod(map(_static_extent, each.over))
        for each in region.operations
        if isinstance(each, Reduce)
        for load in tile.walk([each.operand])
    }
    return sum(each.type.bytes * steps.get(each, 1) for each in region.operations if isinstance(each, Load))


def _coarser(row: Axis, count: int) -> Axis:
    return Axis(coordinate("row", row.extent // count), (*row.parts[:-1], row.parts[-1] // count))


def _static_extent(axis: Symbol) -> int:
    extent = extent_of(axis)
    return extent if isinstance(extent, int) else 1


def _unrolled(region: Region, row: Axis, window: Reduce, tap: Symbol, count: int) -> Region:
    others = tuple(axis for axis in window.over if axis != tap)
    stores: list[tile.Store] = []
    for member in range(count):
        mapping = {row.symbol: _coarser(row, count).symbol * count + member}
        terms = [
            _substituted(tile.walk([window.operand]), mapping | {tap: step}, {})[window.operand]
            for step in range(_static_extent(tap))
        ]
        line = reduce(lambda total, term: Apply(window.combiner, (total, term), window.type), terms)
        total = Reduce(window.combiner, line, others, window.type) if others else line
        moved = region.rewritten(_substituted(region.operations, mapping, {window: total}))
        stores += (replace(store, offset=substitute(store.offset, mapping)) for store in moved.stores)
    return Region(stores=tuple(stores))


def _substituted(
    operations: list[Operation], mapping: Mapping[Symbol, Index], replaced: Mapping[Operation, Operation]
) -> dict[Operation, Operation]:
    """Equal operations are one object, so loads that come to the same element are shared."""
    done = dict(replaced)
    for each in (x for x in operations if x not in replaced):
        children = tuple(done[child] for child in each.children)
        match each:
            case Iota():
                done[each] = Iota(substitute(each.index, mapping), each.type)
            case Load():
                valid = tuple(x for x in (substitute(c, mapping) for c in each.valid) if not nonnegative(x))
                done[each] = Load(each.parameter, each.type, substitute(each.offset, mapping), valid, children)
            case Apply():
                done[each] = Apply(each.operation, children, each.type)
            case _:
                done[each] = each
    return done
