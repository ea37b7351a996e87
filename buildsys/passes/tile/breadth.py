"""Breadth fusion: independent groups with one program and one schedule share a launch."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from buildsys.ir.scalar import Value
from buildsys.ir.tensor import STATUS
from buildsys.ir.tile import Group, Repeated, TileGraph

_MOST_MEMBERS = 16
# A group that writes more fills the device alone, and running it early would only keep its results alive for longer.
_MOST_BYTES = 16 << 20


def fuse_breadth(graph: TileGraph, is_allowed: Callable[[Group], bool]) -> TileGraph:
    """Each group joins the first launch of its kind that comes after all that it reads, and all that reads what it
    overwrites."""
    measured = {value for each in graph.source.nested() for value in each.measured.values()}
    loop_ends = {end for each in graph.loops for end in (each.span.start, each.span.stop)}
    completed_by = graph.source.state.completed_by
    launches: list[list[Group]] = []
    by_kind: dict[tuple[object, ...], list[int]] = {}
    written_in: dict[Value, int] = {}
    read_in: dict[Value, int] = {}
    opens: list[bool] = []
    for position, group in enumerate(graph.groups):
        # Nothing moves into or out of a loop, or ahead of an extent that is read from data. Any launch may write the
        # status, so its reader stays behind them all.
        measures = not measured.isdisjoint(group.written)
        if position in loop_ends or measures or STATUS in group.arguments:
            by_kind.clear()
        size = sum(graph.source.typical(value.shape) * value.dtype.bytes for value in group.written)
        may_share = not measures and (size <= _MOST_BYTES or bool(group.aliased)) and is_allowed(group)
        open_launches = by_kind.setdefault((group.id, group.dimensions, str(group.variants)), []) if may_share else []
        ready = max((written_in.get(completed_by.get(value, value), -1) for value in group.arguments), default=-1)
        ready = max((ready, *(read_in.get(value, -1) for value in group.aliased.values())))
        number = len(launches)
        for earlier in reversed(open_launches):
            if earlier <= ready:
                break
            number = earlier
        opens.append(number == len(launches))
        if opens[-1]:
            launches.append([])
            open_launches.append(number)
        launches[number].append(group)
        if len(launches[number]) == _MOST_MEMBERS:
            open_launches.remove(number)
        read_in |= {value: max(number, read_in.get(value, -1)) for value in group.arguments}
        written_in |= dict.fromkeys(group.written, number)
    before = [0, *accumulate(opens)]
    loops = tuple(Repeated(each.loop, range(before[each.span.start], before[each.span.stop])) for each in graph.loops)
    groups = tuple(replace(first, siblings=tuple(rest)) for first, *rest in launches)
    return replace(graph, groups=groups, loops=loops)
