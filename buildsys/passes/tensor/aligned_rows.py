"""Copies a GEMM's operand into rows that TMA or `cp.async` can load, where its own are odd or are picked one by one."""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import HALF_TYPES
from buildsys.ir.indexing import bind, coordinates, extent_of, strides_of
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, round_up
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.passes.tensor.rewriting import Rewriter, is_constant, offset_of

# Below this many multiply-adds, one more launch costs more than loading the tiles by threads.
_FEWEST_MACS = 1 << 28
_SHORTEST_K, _FEWEST_USES = 64, 128


def align_rows(graph: Graph, target: Target) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node, Contract) and node.operand_type in HALF_TYPES:
            rewriter.nodes += _aligned(node, target.copy_alignment[node.operand_type], graph)
        else:
            rewriter.nodes.append(node)
    return rewriter.finish()


def _aligned(node: Contract, unit: int, graph: Graph) -> list[Node]:
    if len(node.inner) != 1 or graph.typical((*node.output.shape, *node.extents)) < _FEWEST_MACS:
        return [node]
    batch, rows, columns = node.roles
    copies: list[Node] = []
    operands = {"left": node.left, "right": node.right}
    for side, own, other in (("left", rows, columns), ("right", columns, rows)):
        operand = operands[side]
        is_reused = graph.typical(node.extents) >= _SHORTEST_K and graph.typical(map(extent_of, other)) >= _FEWEST_USES
        if is_reused and _is_misaligned(operand, node, own, unit) and isinstance(operand, Load):
            axes = (*batch, *own, *node.inner)
            shape = (*map(extent_of, axes[:-1]), round_up(node.extents[0], unit))
            copy = Value(f"{operand.value.name}.aligned", node.operand_type, shape)
            place = coordinates(shape)
            body = scalar.substitute(operand, bind(axes, place))
            # The GEMM never reads the ends of the rows, since its K stays what it was.
            copies.append(Map(copy, node.origins, scalar.select(scalar.inside(place[-1:], node.extents), body, 0)))
            operands[side] = scalar.load(copy, axes)
    return [*copies, replace(node, left=operands["left"], right=operands["right"]) if copies else node]


def _is_misaligned(operand: Scalar, node: Contract, rows: Shape, unit: int) -> bool:
    """Whether it runs along K, in rows that are not evenly spaced at multiples of 16 bytes."""
    if not isinstance(operand, Load) or is_constant(operand) or operand.value.dtype is not node.operand_type:
        return False
    offset: Index | None = offset_of(operand)
    along = strides_of(offset, node.inner) if offset is not None else None
    if along is None or along[0] != (1,):
        return False
    return along[1] % unit != 0 or strides_of(along[1], rows) is None
