"""Puts the groups of each loop's body among those of the graph around it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from buildsys.ir.tensor import Graph
from buildsys.ir.tile import Group, Repeated, TileGraph


def fuse_with_loops(graph: Graph, fuse: Callable[[Graph], TileGraph]) -> TileGraph:
    """A loop runs as soon as its operands are written and the loops before it have run."""
    outer = fuse(graph)
    written_by = {value: position + 1 for position, group in enumerate(outer.groups) for value in group.written}
    groups: list[Group] = []
    loops: list[Repeated] = []
    placed = 0
    for loop in graph.loops:
        ready = max(placed, *(written_by.get(value, 0) for value in loop.operands), 0)
        groups += outer.groups[placed:ready]
        body, start, placed = fuse_with_loops(loop.body, fuse), len(groups), ready
        groups += body.groups
        loops.append(Repeated(loop, range(start, len(groups))))
        loops += [Repeated(each.loop, range(start + each.span.start, start + each.span.stop)) for each in body.loops]
    return replace(outer, groups=(*groups, *outer.groups[placed:]), loops=tuple(loops))
