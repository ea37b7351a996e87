"""Chooses the order of each intermediate tensor's axes in memory.

A convolution writes its channels last, where both its own stores and the next one's loads are contiguous. Maps and
reductions keep the order of what they read. Inputs and outputs stay as the model has them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, coordinates, extent_of, invert, split_digits, strides_of, unflatten
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, bounds, product, substitute, symbols
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import (
    Rewriter,
    has_few_weights,
    offset_of,
    only_symbols,
    reads_windows,
    safe_position,
    tabulate,
)
from buildsys.passes.tensor.weights import has_weights

Item = TypeVar("Item")
Summing = TypeVar("Summing", Contract, Reduce)

# With fewer channels than this, a channels-last copy still has too few contiguous elements for a vector load.
_FEWEST_CHANNELS = 8


def choose_layouts(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    reordered: set[Value] = set()
    products: set[Value] = set()
    copies: dict[tuple[Value, int], Value] = {}
    for node in map(rewriter.updated, graph.nodes):
        order = None
        if isinstance(node, Contract) and len(node.inner) > 1:
            node = with_inner_in_memory_order(_with_channels_last_input(node, rewriter, copies))
            order = _order_of_convolution(node)
            if (has_few_weights(node) or not any(node.roles[::2])) and has_weights(node):
                # It makes no GEMM, so nothing else will lay out its weights.
                along = node.inner + _permuted(node.axes, order)
                node = replace(node, right=tabulate(f"{node.output.name}.weights", node.right, along, node.right.dtype))
        elif isinstance(node, Contract):
            products.add(node.output)
        elif isinstance(node, Map | Reduce):
            if isinstance(node, Map) and any(x.value in products and x.indices == node.axes for x in node.loads):
                products.add(node.output)  # as with a bias, which its epilogue will add
            node = _with_merged_axes_split(node, reordered, rewriter)
            loads = [load for load in node.loads if load.value in reordered]
            if isinstance(node, Reduce) and loads and loads[0].value.size == node.output.size * product(node.extents):
                node = _with_inner_in_order_of(node, loads[0])
            order = _inherited_order(node, loads or _transposed_reads(node, products))
        if order is None:
            rewriter.nodes.append(node)
        elif node.output not in graph.results:
            rewriter.nodes.append(node := _with_output_in_order(node, order, rewriter))
            reordered.add(node.output)
        elif order != sorted(order) and _is_window_over(node, reordered | products):
            rewriter.nodes += _in_order_and_copied(node, order, rewriter)
        else:
            rewriter.nodes.append(node)
    return rewriter.finish()


def _permuted(items: Sequence[Item], order: Sequence[int]) -> tuple[Item, ...]:
    return tuple(items[position] for position in order)


def _place_in(load: Load, axis: Index) -> int | None:
    """The innermost axis of the loaded tensor that `axis` moves along."""
    used = (index.symbols if isinstance(index, Scalar) else symbols(index) for index in load.indices)
    return max((place for place, among in enumerate(used) if axis in among), default=None)


def _order_of_convolution(node: Contract) -> list[int]:
    if has_few_weights(node) and isinstance(node.left, Load):  # It will be a reduction, with lanes along the image.
        places = [_place_in(node.left, axis) or 0 for axis in node.axes]
    else:
        places = [axis in node.right.symbols for axis in node.axes]
    return sorted(range(len(places)), key=places.__getitem__)


def _with_merged_axes_split(node: Map | Reduce, reordered: set[Value], rewriter: Rewriter) -> Map | Reduce:
    """Undoes a reshape that merges axes which no longer lie together, as a group norm's does with channels last."""
    own, old = node.axes + node.inner, node.output
    offsets = ((offset_of(load), load.value.size) for load in node.loads if load.value in reordered)
    merged = (x for x, size in offsets if x is not None and not strides_of(x, own) and invert(x, own, size, 0))
    if (offset := next(merged, None)) is None:
        return node
    offset, digits, rebuilt = split_digits(offset, own)
    of_axis: list[Shape] = [tuple(digit for digit in digits if digit in symbols(index)) or (0,) for index in rebuilt]
    outer, inner = (sum(part, ()) for part in (of_axis[: len(node.axes)], of_axis[len(node.axes) :]))
    is_reshaped = len(outer) > len(node.axes)
    if is_reshaped and (old in rewriter.graph.results or _is_gathered(old, rewriter.graph)):
        return node
    strides = dict[Index, Index](zip(digits, (strides_of(offset, digits) or [()])[0], strict=True))
    inner = tuple(sorted(inner, key=lambda digit: -bounds(strides.get(digit, 0))[1]))
    shape, extents = (tuple(map(extent_of, each)) for each in (outer, inner))
    renamed = bind(outer + inner, coordinates(shape) + coordinates(extents, "k"))
    mapping = bind(own, (substitute(index, renamed) for index in rebuilt))
    node = node.with_bodies(lambda body: scalar.substitute(body, mapping))
    node = replace(node, extents=extents) if isinstance(node, Reduce) else node
    if is_reshaped:
        node = replace(node, output=replace(old, shape=shape))
        rewriter.redirects[old] = partial(_load_digits, node.output, of_axis[: len(old.shape)], rewriter)
    return node


def _is_gathered(value: Value, graph: Graph) -> bool:
    loads = (load for node in graph.consumers[value] for load in node.loads)
    return any(load.value is value and safe_position(load) is None for load in loads)


def _load_digits(value: Value, digits: list[Shape], rewriter: Rewriter, load: Load) -> Scalar:
    pairs = zip(load.position or (), digits, strict=True)
    split = scalar.load(value, (x for index, each in pairs for x in unflatten(index, [extent_of(d) for d in each])))
    return rewriter.redirects[value](split) if isinstance(split, Load) and value in rewriter.redirects else split


def _inherited_order(node: Node, loads: list[Load]) -> list[int] | None:
    for load in loads:
        places = [_place_in(load, axis) if axis != 0 else -1 for axis in node.axes]
        if None not in places:
            return sorted(range(len(places)), key=lambda axis: places[axis] or 0)
    return None


def _transposed_reads(node: Map | Reduce, products: set[Value]) -> list[Load]:
    """Its loads of GEMMs' results, if it reads windows of them across their rows, as of tokens that form an image."""
    loads, last = [load for load in node.loads if load.value in products], only_symbols(node.axes)[-1:]
    is_across = all(_place_in(load, axis) not in (None, len(load.indices) - 1) for load in loads for axis in last)
    return loads if is_across and reads_windows(node) else []


def _is_window_over(node: Node, tensors: set[Value]) -> bool:
    """Also of a depthwise convolution, which will be a reduction."""
    is_window = (isinstance(node, Contract) and not node.roles[2]) or reads_windows(node)
    return is_window and not tensors.isdisjoint(node.inputs)


def _in_order_and_copied(node: Node, order: list[int], rewriter: Rewriter) -> list[Node]:
    """For a result, which has to stay as the model has it."""
    inner = replace(node, output=replace(node.output, name=f"{node.output.name}.reordered"))
    inner = _with_output_in_order(inner, order, rewriter)
    return [inner, Map(node.output, node.origins, scalar.load(inner.output, _permuted(node.axes, order)))]


def _with_output_in_order(node: Node, order: list[int], rewriter: Rewriter) -> Node:
    if order == sorted(order):
        return node
    output = replace(node.output, shape=_permuted(node.output.shape, order))
    rewriter.redirects[node.output] = lambda load: scalar.load(output, _permuted(load.indices, order))
    mapping = bind(_permuted(node.axes, order), coordinates(output.shape))
    return replace(node.with_bodies(lambda body: scalar.substitute(body, mapping)), output=output)


def with_inner_in_memory_order(node: Contract) -> Contract:
    loads = scalar.loads(node.left)
    return _with_inner_in_order_of(node, loads[-1]) if loads else node


def _with_inner_in_order_of(node: Summing, load: Load) -> Summing:
    # An axis of extent 1 may go anywhere: it keeps to the window's side of the channels.
    places = [_place_in(load, axis) or 0 for axis in node.inner]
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
