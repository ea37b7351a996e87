"""Gated linear units whose two projections are stored as one matrix, as GEGLU's often are."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Shape
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.passes.tensor.rewriting import Rewriter, replace_loads
from buildsys.passes.tensor.weights import affine_chain, has_weights, width_of

# With fewer results than this, two GEMMs would each leave SMs idle.
_FEWEST_GATED = 1 << 22


def split_gated(graph: Graph) -> Graph:
    """Makes two GEMMs of one whose halves only gate each other, so that the gate becomes their epilogues."""
    rewriter = Rewriter(graph)
    halves: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node, Contract) or not has_weights(node) or node.roles[::2] != ((), node.axes[-1:]):
            continue
        chain: list[Node] = [node, *affine_chain(graph, node)[0]]
        whole, half = chain[-1].output, width_of(node) // 2
        readers, shape = graph.consumers[whole], (*whole.shape[:-1], half)
        if whole in graph.results or graph.typical(whole.shape) < _FEWEST_GATED or width_of(node) % 2:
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
