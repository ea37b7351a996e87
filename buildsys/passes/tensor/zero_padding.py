"""TMA pads an image with zeros, where an int8 convolution needs the zero point. This adds the correction."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.scalar import Apply, Load, Value
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import Rewriter, evaluate_over


def pad_with_zeros(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    rewriter.nodes = [new for node in graph.nodes for new in _padded_with_zeros(node) or [node]]
    return rewriter.finish()


def _padded_with_zeros(node: Node) -> list[Node] | None:
    """Each result lacks the zero point times the weights that fell outside, which is the same for every image."""
    if not isinstance(node, Contract) or node.operand_type is not DType.INT8:
        return None
    if not isinstance(node.left, Apply) or node.left.operation != "select":
        return None
    inside, image, zero = node.left.operands
    if not isinstance(image, Load):
        return None
    name, filters = node.output.name, node.roles[0] + node.roles[2]
    taps = tuple(axis for axis in node.inner if axis in inside.symbols)
    channels = tuple(axis for axis in node.inner if axis not in taps)
    weights = evaluate_over(node.right, channels + taps + filters).sum(tuple(range(len(channels))), np.int32)
    of_a_tap = scalar.load(scalar.constant(f"{name}.tap_sums", weights), taps + filters)

    position = tuple(axis if axis in filters or axis in inside.symbols else 0 for axis in node.axes)
    outside = Value(f"{name}.outside", DType.INT32, tuple(map(extent_of, position)))
    extents = tuple(map(extent_of, taps))
    body = scalar.substitute(scalar.select(inside, 0, of_a_tap), bind(taps, coordinates(extents, "k")))
    sums = replace(node.output, name=f"{name}.inside")
    whole = scalar.load(sums, node.axes) + scalar.load(outside, position) * scalar.cast(zero, DType.INT32)
    return [
        Reduce(outside, node.origins, "add", extents, body),
        replace(node, output=sums, left=image),
        Map(node.output, node.origins, whole),
    ]
