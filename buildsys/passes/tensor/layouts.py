"""Chooses the order of each intermediate tensor's axes in memory.

A convolution writes its channels last, where both its own stores and the next one's loads are contiguous. Maps and
reductions keep the order of what they read. Inputs and outputs stay as the model has them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, bounds, symbols
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import Rewriter

Item = TypeVar("Item")

# With fewer channels than this, a channels-last copy still gives no run worth a vector load.
_FEWEST_CHANNELS = 8


def choose_layouts(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    reordered: set[Value] = set()
    copies: dict[tuple[Value, int], Value] = {}
    for node in map(rewriter.updated, graph.nodes):
        order = None
        if isinstance(node, Contract) and len(node.inner) > 1:
            node = with_inner_in_memory_order(_with_channels_last_input(node, rewriter, copies))
            in_filter = [axis in node.right.symbols for axis in node.axes]
            order = sorted(range(len(in_filter)), key=in_filter.__getitem__)
        elif isinstance(node, Map | Reduce):
            order = _inherited_order(node, [load for load in node.loads if load.value in reordered])
        if order is not None and node.output not in graph.results:
            if order != sorted(order):
                node = _with_output_in_order(node, order, rewriter)
            reordered.add(node.output)
        rewriter.nodes.append(node)
    return rewriter.finish()


def _permuted(items: Sequence[Item], order: Sequence[int]) -> tuple[Item, ...]:
    return tuple(items[position] for position in order)


def _place_in(load: Load, axis: Index) -> int | None:
    """The innermost axis of the loaded tensor that `axis` moves along."""
    used = (index.symbols if isinstance(index, Scalar) else symbols(index) for index in load.indices)
    return max((place for place, among in enumerate(used) if axis in among), default=None)


def _inherited_order(node: Node, loads: list[Load]) -> list[int] | None:
    for load in loads:
        places = [_place_in(load, axis) if axis != 0 else -1 for axis in node.axes]
        if None not in places:
            return sorted(range(len(places)), key=lambda axis: places[axis] or 0)
    return None


def _with_output_in_order(node: Node, order: list[int], rewriter: Rewriter) -> Node:
    output = replace(node.output, shape=_permuted(node.output.shape, order))
    rewriter.redirects[node.output] = lambda load: scalar.load(output, _permuted(load.indices, order))
    mapping = bind(_permuted(node.axes, order), coordinates(output.shape))
    return replace(node.with_bodies(lambda body: scalar.substitute(body, mapping)), output=output)


def with_inner_in_memory_order(node: Contract) -> Contract:
    loads = scalar.loads(node.left)
    if not loads:
        return node
    # An axis of extent 1 may go anywhere: it keeps to the window's side of the channels.
    places = [_place_in(loads[-1], axis) or 0 for axis in node.inner]
    order = sorted(range(len(places)), key=places.__getitem__)
    extents = _permuted(node.extents, order)
    mapping = bind(_permuted(node.inner, order), coordinates(extents, "k"))
    return replace(node.with_bodies(lambda body: scalar.substitute(body, mapping)), extents=extents)


def _with_channels_last_input(node: Contract, rewriter: Rewriter, copies: dict[tuple[Value, int], Value]) -> Contract:
    image, channel = node.left, node.inner[0]
    if not isinstance(image, Load) or bounds(extent_of(channel))[1] < _FEWEST_CHANNELS:
        return node
    place, shape = _place_in(image, channel), image.value.shape
    if place is None or all(extent == 1 for extent in shape[place + 1 :]) or image.indices[-1] in node.inner:
        return node
    order = [*range(place), *range(place + 1, len(shape)), place]
    if (image.value, place) not in copies:
        copy = copies[image.value, place] = Value(
            f"{image.value.name}.channels_last", image.value.dtype, _permuted(shape, order)
        )
        source = dict(zip(order, coordinates(copy.shape), strict=True))
        rewriter.nodes.append(Map(copy, node.origins, scalar.load(image.value, (source[a] for a in range(len(shape))))))
    return replace(node, left=scalar.load(copies[image.value, place], _permuted(image.indices, order)))
