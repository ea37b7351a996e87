"""Keeps a NaN or an infinity out of the outputs that only a padded tap of weight zero would carry it to."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Holds, Load, Scalar, Value
from buildsys.ir.tensor import Contract, Graph, Node, Recompute
from buildsys.passes.tensor.rewriting import Rewriter, evaluate_over, is_constant


def recompute_non_finite(graph: Graph) -> Graph:
    """The GEMM keeps its padded taps, which are harmless for finite operands, and its epilogue recomputes the rest."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if not isinstance(node, Contract) or node.terms is None:
            rewriter.nodes.append(node)
        elif node.operand_type is DType.INT8 or _pads_only_with_zeros(node, node.terms):
            rewriter.nodes.append(replace(node, terms=None))
        else:
            rewriter.nodes += _with_recompute(node)
    return rewriter.finish()


def _pads_only_with_zeros(node: Contract, terms: Scalar) -> bool:
    """Whether each padded term is a pixel outside the image times a finite weight."""
    image = node.left
    if not isinstance(image, Load) or image.position is None or not is_constant(node.right):
        return False
    inside = scalar.walk(scalar.inside(image.position, image.value.shape))
    if any(isinstance(part, Holds) and part not in inside for part in scalar.walk(terms)):
        return False
    axes = tuple(axis for axis in node.axes + node.inner if axis in node.right.symbols)
    return bool(np.isfinite(evaluate_over(node.right, axes)).all())


def _with_recompute(node: Contract) -> list[Node]:
    def narrowed(part: Scalar) -> Scalar:
        """The GEMM's weights will be packed, so these are a second copy, and need be no wider than those."""
        if not isinstance(part, Load) or part.value.data is None or part.dtype is not DType.FLOAT32:
            return part
        return scalar.load(scalar.constant(part.value.name, part.value.data.astype(dtype)), part.indices)

    dtype = node.operand_type.numpy
    term = replace(node, right=scalar.rewrite(node.right, narrowed)).term
    padded = Value(f"{node.output.name}.padded_sums", node.output.dtype.arithmetic, node.output.shape)
    mended = Recompute(node.output, node.origins, scalar.load(padded, node.axes), node.extents, term)
    return [replace(node, output=padded, terms=None), mended]
