"""Runs attention over packed sequences on a ragged axis, or else on padded copies."""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir.symbolic import Symbol
from buildsys.ir.target import WIDEST_HEAD
from buildsys.ir.tensor import AttentionByPadding, Graph, Map, Node
from buildsys.passes.tensor.attention import fits_on_chip


def use_ragged_axes(graph: Graph, is_allowed: bool, widest_head: int = WIDEST_HEAD) -> Graph:
    def chosen(node: AttentionByPadding) -> Node:
        ragged = replace(node.ragged, output=node.output)
        fits = all(fits_on_chip(each, widest_head) for each in (ragged.depth, ragged.output.shape[-1]))
        is_ragged = is_allowed and fits and isinstance(ragged.axes[-2], Symbol)
        return ragged if is_ragged else Map(node.output, node.origins, node.body)

    return replace(graph, nodes=tuple(chosen(x) if isinstance(x, AttentionByPadding) else x for x in graph.nodes))
