"""Runs attention over packed sequences on a ragged axis, or else on padded copies."""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir.symbolic import Symbol
from buildsys.ir.tensor import AttentionByPadding, Graph, Map, Node
from buildsys.passes.tensor.attention import ON_ANY_TARGET, HeadLimit


def use_ragged_axes(graph: Graph, is_allowed: bool, limit: HeadLimit = ON_ANY_TARGET) -> Graph:
    def chosen(node: AttentionByPadding) -> Node:
        ragged = replace(node.ragged, output=node.output)
        is_ragged = is_allowed and limit.admits(ragged, graph) and isinstance(ragged.axes[-2], Symbol)
        return ragged if is_ragged else Map(node.output, node.origins, node.body)

    return replace(graph, nodes=tuple(chosen(x) if isinstance(x, AttentionByPadding) else x for x in graph.nodes))
