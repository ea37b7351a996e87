"""Makes an attention's sink one more key, whose value is zero, so that a kernel needs no code for it.

That key lies outside every mask's range of keys, and beyond the tensors that TMA copies. So the kernels that skip keys
keep the sink apart instead, and add it to each row's denominator.
"""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.scalar import Scalar, Value
from buildsys.ir.tensor import Attention, Graph, Map, Node


def sinks_as_keys(graph: Graph, except_in: tuple[DType, ...]) -> Graph:
    def rewritten(node: Node) -> Node:
        if isinstance(node, Attention) and node.sink and node.operand_type not in except_in:
            return _with_one_more_key(node, node.sink)
        return node

    return replace(graph, nodes=tuple(map(rewritten, graph.nodes)))


def _with_one_more_key(node: Attention, sink: Scalar) -> Attention:
    longer = replace(node, keys=node.keys + 1, sink=None)
    space = Value(node.output.name, DType.FLOAT32, node.output.shape + node.inner_extents)

    def padded(body: Scalar) -> Scalar:
        """Zero at the new key, where a gather's index is not checked either."""
        over_space = scalar.substitute(body, bind(node.axes + node.inner, coordinates(space.shape)))
        return Map(space, node.origins, over_space).element(longer.axes + longer.inner)

    score = scalar.select(scalar.holds(node.keys - 1 - longer.inner[0]), padded(node.score), sink)
    return replace(longer, key=padded(node.key), value=padded(node.value), score=score)
