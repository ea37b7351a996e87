"""Keeps the weights of a quantised file as the file has them: integers, with a scale and a zero point for each block.

A GEMM or an embedding takes the dequantisation into its own expression, where it is not folded into floats.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from buildsys.ir import scalar
from buildsys.ir.indexing import coordinates
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.passes.tensor.dequantisation import as_embedding, block_of, quantised_matrix, unpacked
from buildsys.passes.tensor.rewriting import Rewriter


def keep_quantised_weights(graph: Graph) -> Graph:
    rewriter, constants = Rewriter(graph), dict[Value, Map]()
    from_integers: set[Value] = set()  # those of the constants that may be dequantised

    def inlined(expression: Scalar) -> Scalar:
        def element(part: Scalar) -> Scalar:
            if isinstance(part, Load) and part.value in constants and part.position is not None:
                return scalar.cast(inlined(constants[part.value].element(part.position)), part.value.dtype)
            return part

        return scalar.rewrite(expression, element)

    for node in graph.nodes:
        if isinstance(node, Map) and all(each.data is not None or each in constants for each in node.inputs):
            constants[node.output] = node
            if any(each in from_integers or not each.dtype.is_float for each in node.inputs):
                from_integers.add(node.output)
        elif isinstance(node, Contract) and len(node.inner) == 1 and node.terms is None:
            if not from_integers.isdisjoint(node.inputs):
                right = inlined(node.right)
                node = replace(node, right=right) if block_of(right, node.inner[0]) else node
        elif _picks_matrices(node) and isinstance(node, Map) and isinstance(node.body, Load):
            (pick,), table = node.body.children, node.body.value
            (number,) = coordinates(table.shape[:1], "matrix")
            weight = inlined(scalar.load(table, (number, *node.body.indices[1:]))) if table in from_integers else None
            if weight and block_of(weight, node.axes[-1]):
                picked = scalar.rewrite(weight, partial(_picking, number, pick))
                # Behind a transpose or a reshape, the matrix's number is not each table's first index.
                node = node if number in picked.symbols else Map(node.output, node.origins, picked)
        elif (found := as_embedding(node)) and not from_integers.isdisjoint(node.inputs):
            row, step = found.axes
            if matrix := quantised_matrix(inlined(found.body), (), (row,), step):
                place = (found.picked, scalar.integer(step))
                node = Map(node.output, node.origins, unpacked(node.output.name, matrix, *place))
        rewriter.nodes.append(node)
    return rewriter.finish()


def _picks_matrices(node: Node) -> bool:
    """As a mixture of experts does."""
    load = node.bodies[0] if type(node) is Map else None
    return isinstance(load, Load) and len(load.indices) == 3 and load.children == load.indices[:1]


def _picking(matrix: Index, pick: Scalar, part: Scalar) -> Scalar:
    return (
        scalar.load(part.value, (pick, *part.indices[1:]))
        if isinstance(part, Load) and part.indices[:1] == (matrix,)
        else part
    )
