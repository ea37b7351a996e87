"""Gated linear units, such as SwiGLU and GEGLU: two projections of one input, of which one gates the other."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.interning import postorder
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Shape
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.ir.weight_formats import joined, kind_of
from buildsys.passes.tensor.dequantisation import quantised_weights, unpacked
from buildsys.passes.tensor.rewriting import Rewriter, evaluate_over, joined_origins, replace_loads
from buildsys.passes.tensor.weights import affine_chain, has_weights, width_of

# With fewer results than this, two GEMMs would each leave SMs idle.
_FEWEST_GATED = 1 << 22
_UNIT_MULTIPLE = 8  # With this, tensor cores give a thread whole pairs of columns.


def split_gated(graph: Graph, at_any_size: bool) -> Graph:
    """Makes two GEMMs of one whose halves only gate each other, so that the gate becomes their epilogues."""
    rewriter = Rewriter(graph)
    halves: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node, Contract) or not has_weights(node) or node.roles[::2] != ((), node.axes[-1:]):
            continue
        chain: list[Node] = [node, *affine_chain(graph, node)[0]]
        whole, half = chain[-1].output, width_of(node) // 2
        readers, shape = graph.consumers[whole], (*whole.shape[:-1], half)
        is_small = not at_any_size and graph.typical(whole.shape) < _FEWEST_GATED
        if whole in graph.results or is_small or width_of(node) % 2:
            continue
        axes = coordinates(shape)
        places = [(*axes[:-1], axes[-1] + start) for start in (0, half)]
        loads = {load.indices for reader in readers for load in reader.loads if load.value is whole}
        is_gated = all(isinstance(reader, Map) and reader.output.shape == shape for reader in readers)
        if is_gated and loads == set(places) and not any(graph.cuts.separate(chain[-1], each) for each in readers):
            parts = [_columns(chain, place, shape, f"half{number}") for number, place in enumerate(places)]
            ends = {place: part[-1].output for place, part in zip(places, parts, strict=True)}
            rewriter.redirects[whole] = partial(_load_half, ends, axes)
            halves |= {part[-1].output: part for part in parts}
    for node in map(rewriter.updated, graph.nodes):
        # Each half comes just before its first reader, so that the two fuse.
        rewriter.nodes += [*(each for value in node.inputs for each in halves.pop(value, ())), node]
    return rewriter.finish()


def _columns(chain: list[Node], place: Shape, shape: Shape, name: str) -> list[Node]:
    """The nodes again, for only the columns at `place`."""
    nodes: list[Node] = []
    for before, node in zip((None, *chain), chain, strict=False):
        moved = node.with_bodies(partial(scalar.substitute, mapping=bind(node.axes, place)))
        if before:
            old, new = scalar.load(before.output, place), scalar.load(nodes[-1].output, coordinates(shape))
            moved = replace_loads(moved, partial(_swapped, old, new))
        nodes.append(replace(moved, output=Value(f"{node.output.name}.{name}", node.output.dtype, shape)))
    return nodes


def _swapped(old: Scalar, new: Scalar, load: Load) -> Scalar:
    return new if load is old else load


def _load_half(ends: dict[Shape, Value], axes: Shape, load: Load) -> Scalar:
    return scalar.load(ends[load.position or ()], axes)


def interleave_gated(graph: Graph) -> Graph:
    """Makes one GEMM of the two, with a hidden unit's columns side by side, so that the whole gate is its epilogue."""
    rewriter = Rewriter(graph)
    waiting: dict[tuple[object, ...], Contract] = {}
    merged: dict[Node, Node] = {}
    for node in graph.nodes:
        if type(node) is not Contract or not _may_be_gated(graph, node):
            continue
        key = (node.left, node.extents, node.output.shape, node.output.dtype, node.operand_type)
        first, waiting[key] = waiting.get(key), node
        if first and not _reached(graph, first).isdisjoint(_reached(graph, node)):
            if not (both := _interleaved(first, node)):
                continue
            del waiting[key]
            merged[first] = both
            for gate, each in enumerate((first, node)):
                rewriter.redirects[each.output] = partial(_load_gate, both.output, gate)
    rewriter.nodes = [rewriter.updated(merged.get(node, node)) for node in graph.nodes]
    return rewriter.finish()


def _may_be_gated(graph: Graph, node: Contract) -> bool:
    is_dense = has_weights(node) and node.roles[::2] == ((), node.axes[-1:]) and node.terms is None
    is_plain = node.operand_type.is_float and node.operand_type.bytes == 2 and node.gates == 1 and not node.panel
    if not is_dense or not is_plain or width_of(node) % _UNIT_MULTIPLE or node.output in graph.results:
        return False
    return all(_is_elementwise(graph, node, reader) for reader in graph.consumers[node.output])


def _is_elementwise(graph: Graph, node: Node, reader: Node) -> bool:
    in_place = all(load.indices == reader.axes for load in reader.loads if load.value is node.output)
    is_alike = type(reader) is Map and reader.output.shape == node.output.shape
    return is_alike and in_place and not graph.cuts.separate(node, reader)


def _reached(graph: Graph, node: Node) -> set[Node]:
    """The maps that follow from its result, element by element."""

    def readers(each: Node) -> list[Node]:
        return [reader for reader in graph.consumers[each.output] if _is_elementwise(graph, each, reader)]

    return set(postorder([node], readers))


def _interleaved(first: Contract, second: Contract) -> Contract | None:
    """None if a file's quantised weights cannot be parts of one matrix."""
    output = Value(f"{first.output.name}.gated", first.output.dtype, (*first.output.shape[:-1], 2 * width_of(first)))
    column, matrices = coordinates(output.shape)[-1], [quantised_weights(each) for each in (first, second)]
    if any(matrices):
        one, other = matrices
        if not one or not other or one.format.codes or kind_of(one) != kind_of(other):
            return None
        matrix = joined([one, other], is_interleaved=True)
        right = unpacked(output.name, matrix, scalar.integer(column), scalar.integer(first.inner[0]))
    else:
        pairs = np.stack([evaluate_over(each.right, (each.axes[-1], *each.inner)) for each in (first, second)], axis=1)
        weights = scalar.constant(f"{output.name}.weights", pairs.reshape(-1, *pairs.shape[2:]))
        right = scalar.load(weights, (column, *first.inner))
    return replace(first, output=output, origins=joined_origins((first, second)), right=right, gates=2)


def _load_gate(both: Value, gate: int, load: Load) -> Scalar:
    *rows, unit = load.position or ()
    return scalar.load(both, (*rows, 2 * unit + gate))
