"""Split-K: a GEMM with a long K becomes a batch of partial GEMMs, and a reduction that adds them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from buildsys.errors import BuildError
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, unflatten
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import bounds, ceil_divide, product
from buildsys.ir.tensor import Contract, Graph, Node, Reduce
from buildsys.passes.tensor.rewriting import Rewriter
from buildsys.recipe.options import TilingRule


def split_depth(graph: Graph, rules: Sequence[TilingRule]) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        rule = next((rule for rule in reversed(rules) if rule.request.split_k and rule.matches(node.origins)), None)
        if isinstance(node, Contract) and rule and (pieces := rule.request.split_k or 1) > 1:
            depth = bounds(product(node.extents))[1]
            if pieces > depth:
                raise BuildError(
                    f"{rule.place}: split_k is {pieces}, but '{node.origins[0].name}' sums only {depth} terms"
                )
            if node.operand_type is DType.INT8:
                raise BuildError(
                    f"{rule.place}: split_k does not apply to '{node.origins[0].name}', which runs in int8"
                )
            rewriter.nodes += split_contraction(node, pieces)
        else:
            rewriter.nodes.append(node)
    return rewriter.finish()


def split_contraction(node: Contract, pieces: int) -> list[Node]:
    depth = product(node.extents)
    share = ceil_divide(depth, pieces)
    partial = Value(f"{node.output.name}.partial", node.output.dtype.arithmetic, (pieces, *node.output.shape))
    piece, *axes = coordinates(partial.shape)
    position = piece * share + coordinates((share,), "k")[0]
    mapping = bind(node.axes, axes) | bind(node.inner, unflatten(position, node.extents))
    in_range = scalar.holds(depth - 1 - position)
    # Both operands are zeroed past the end, since either may be infinite there.
    left, right = (scalar.select(in_range, scalar.substitute(body, mapping), 0) for body in node.bodies)
    combined = scalar.load(partial, (*coordinates((pieces,), "k"), *node.axes))
    return [
        replace(node, output=partial, extents=(share,), left=left, right=right),
        Reduce(node.output, node.origins, "add", (pieces,), combined),
    ]
