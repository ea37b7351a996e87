"""Splits a batched GEMM's batch axis where the model has merged heads into it and repeated the weights to match."""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, coordinates, extent_of, strides_of
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Symbol, compounds, divide
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.passes.tensor.rewriting import Rewriter, is_constant, offset_of, safe_position


def split_batches(graph: Graph) -> Graph:
    """Each head then multiplies all of its rows by one constant matrix, and neither operand is copied."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        rewriter.nodes += _by_head(node, graph) if isinstance(node, Contract) and node.axes else [node]
    return rewriter.finish()


def _by_head(node: Contract, graph: Graph) -> list[Node]:
    batch = node.axes[0]
    if node.roles[0] != (batch,) or not isinstance(batch, Symbol) or is_constant(node.right):
        return [node]
    left, right = (_through_view(each, graph) for each in node.bodies)
    indices = right.position or () if isinstance(right, Load) and right.value.data is not None else ()
    heads = next((x.right for index in indices for x in compounds(index) if x.left == batch), None)
    if not isinstance(heads, int) or extent_of(batch) % heads != 0:
        return [node]
    # Heads come first, so that a head's rows are evenly spaced in the result.
    shape = (heads, extent_of(batch) // heads, *node.output.shape[1:])
    head, sample, *others = axes = coordinates(shape)
    mapping = bind(node.axes, (sample * heads + head, *others))
    left, right = (scalar.substitute(each, mapping) for each in (left, right))
    offset = offset_of(left) if isinstance(left, Load) else None
    if not is_constant(right) or offset is None or strides_of(offset, axes + node.inner) is None:
        return [node]
    result = Value(f"{node.output.name}.by_head", node.output.dtype, shape)
    view = Map(node.output, node.origins, scalar.load(result, (*divide(batch, heads)[::-1], *node.axes[1:])))
    return [replace(node, output=result, left=left, right=right), view]


def _through_view(operand: Scalar, graph: Graph) -> Scalar:
    if isinstance(operand, Load) and (position := safe_position(operand)) is not None:
        view = graph.producers.get(operand.value)
        if isinstance(view, Map) and view.is_view and graph.cuts.after.isdisjoint(view.origins):
            return view.element(position)
    return operand
