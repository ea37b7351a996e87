"""Split-K: a GEMM with a long K becomes a batch of partial GEMMs, and a reduction that adds them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from buildsys.errors import BuildError
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of, unflatten
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import bounds, ceil_divide, product
from buildsys.ir.target import Concurrency
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.dequantisation import is_quantised
from buildsys.passes.tensor.rewriting import Rewriter
from buildsys.recipe.options import TilingRule

_TILE, _FEWEST_ROWS, _SHORTEST_SHARE, _STEPS_TO_A_NORM = 64, 17, 384, 4


def split_depth(graph: Graph, rules: Sequence[TilingRule], device: Concurrency | None = None) -> Graph:
    """With a `device`, it also splits what no rule names, where that costs no launch."""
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
        elif type(node) is Contract and device and not any(each.matches(node.origins) for each in rules):
            pieces = _pieces_for(node, device) if _leads_to_a_norm(graph, node, _STEPS_TO_A_NORM) else 1
            rewriter.nodes += split_contraction(node, pieces) if pieces > 1 else [node]
        else:
            rewriter.nodes.append(node)
    return rewriter.finish()


def _pieces_for(node: Contract, device: Concurrency) -> int:
    """As many as give each SM about one tile at the largest shape, if that is at least three."""
    depth, (batch, *sides) = product(node.extents), node.roles
    is_plain = node.operand_type is DType.FLOAT16 and len(node.inner) == 1 and node.gates == 1 and not node.terms
    if not is_plain or batch or is_quantised(node) or not isinstance(depth, int):
        return 1
    rows, columns = (bounds(product(map(extent_of, each)))[1] for each in sides)
    tiles = math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
    most = min(depth // _SHORTEST_SHARE, device.tasks * 3 // 2 // max(1, tiles)) if rows >= _FEWEST_ROWS else 1
    return max((each for each in range(3, most + 1) if depth % (each * _TILE) == 0), default=1)


def _leads_to_a_norm(graph: Graph, node: Node, steps: int) -> bool:
    """The norm's kernel can then add the pieces too."""
    readers = graph.consumers[node.output] if steps else ()
    return any(
        (isinstance(each, Reduce) and each.extents == node.output.shape[-1:])
        or (type(each) is Map and each.output.size == node.output.size and _leads_to_a_norm(graph, each, steps - 1))
        for each in readers
    )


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
