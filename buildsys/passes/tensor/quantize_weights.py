"""Packs quantised weights: a file's own, and those that `precision: {weights}` rounds. GEMMs stay in floats."""

from __future__ import annotations

import hashlib
from dataclasses import replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import extent_of
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Shape, product, symbols
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.ir.weight_formats import WEIGHT_FORMATS, QuantisedMatrix, WeightLayout
from buildsys.ir.weight_layouts import PackedMatrix, pack
from buildsys.passes.tensor.calibration import Span, calibrated_ranges
from buildsys.passes.tensor.dequantisation import Embedding, as_embedding, is_quantised, quantised_matrix
from buildsys.passes.tensor.rewriting import Rewriter, evaluate_over, is_constant
from buildsys.passes.tensor.sampling import obstacle_to_evaluation
from buildsys.passes.tensor.weight_rounding import rounded
from buildsys.passes.tensor.weights import as_stack, has_weights
from buildsys.recipe.options import TargetOptions

# For one or two rows and fewer weights than this, a GEMV that shares a launch with its norm beats the tensor cores.
_FEW_ROWS, _FEW_WEIGHTS = 2, 1 << 23


def quantize_weights(graph: Graph, target: Target, options: TargetOptions) -> Graph:
    packer, rewriter = _Packer(graph, target, options), Rewriter(graph)
    gemms: dict[Node, Node] = {node: packer.gemm(node) for node in graph.nodes if isinstance(node, Contract)}
    rewriter.nodes = [gemms.get(node) or packer.embedding(node) for node in graph.nodes]
    return rewriter.finish()


class _Packer:
    def __init__(self, graph: Graph, target: Target, options: TargetOptions) -> None:
        self.graph, self.target, self.options = graph, target, options
        self.packed: dict[bytes, dict[tuple[WeightLayout, DType], PackedMatrix]] = {}  # by content
        self.ranges: dict[Value, Span] = {}
        if options.weight_format == "int4" and options.samples and not obstacle_to_evaluation(graph):
            activations = (_channels_of(x) for x in graph.nodes if isinstance(x, Contract) and not self._is_pinned(x))
            by_channel = dict.fromkeys(filter(None, activations), True)
            self.ranges = calibrated_ranges(graph, by_channel, options, "weights: int4", clips=False)
        self.table_shapes = {_shape_of(each) for each in map(as_embedding, graph.nodes) if each}
        self.rounded: list[tuple[Array, PackedMatrix]] = []  # the floats behind each matrix that may be tied

    def gemm(self, node: Contract) -> Contract:
        if not node.operand_type.is_float or not (stack := as_stack(node)):
            return node
        matrix = None
        if is_quantised(node) and "keep_quantised_weights" not in self.options.disabled_passes:
            matrix = quantised_matrix(stack.weights, stack.matrices, stack.columns, node.inner[0])
        form = WEIGHT_FORMATS.get(self.options.weight_format or "")
        weights = None
        if form and not self._is_pinned(node) and (matrix is None or form.bits < matrix.format.bits):
            weights = stack.evaluate()
            if weights.shape[2] % form.block == 0 and weights.size and np.isfinite(weights).all():
                matrix, node = rounded(weights, form, self._importance(node)), replace(node, has_rounded_weights=True)
        if matrix is None:
            return node
        if node.operand_type is DType.FLOAT16 and _loses_scales_in_fp16(matrix):
            node = replace(node, operand_type=DType.FLOAT32)
        packed = self._pack(node.output.name, matrix, self._layout(node, matrix), node.operand_type)
        if node.has_rounded_weights and weights is not None and weights.shape in self.table_shapes:
            self.rounded.append((weights, packed))
        weight = packed.element(*(x if isinstance(x, Scalar) else scalar.integer(x) for x in stack.position))
        return replace(node, right=weight, panel=self.target.weight_panel, weight_format=packed.format)

    def embedding(self, node: Node) -> Node:
        """One that is tied to a GEMM reads that GEMM's weights."""
        if not (found := as_embedding(node)):
            return node
        packed = self._tied_to_rounded(node, found)
        if not packed and (matrix := quantised_matrix(found.body, (), found.axes[:1], found.axes[1])):
            tied = next(iter(self.packed.get(_digest(matrix), {}).values()), None)
            packed = tied or self._pack(node.output.name, matrix, "columns", DType.FLOAT32)
        if not packed:
            return node
        return Map(
            node.output, node.origins, packed.element(scalar.integer(0), found.picked, scalar.integer(found.axes[1]))
        )

    def _tied_to_rounded(self, node: Node, found: Embedding) -> PackedMatrix | None:
        for weights, packed in self.rounded if is_constant(found.body) and not self._is_pinned(node) else ():
            if weights.shape == _shape_of(found):
                # The table may have been narrowed to 16 bits.
                stored = found.body.value.dtype if isinstance(found.body, Load) else DType.FLOAT32
                if np.array_equal(weights[0].astype(stored.numpy, copy=False), evaluate_over(found.body, found.axes)):
                    return packed
        return None

    def _importance(self, node: Contract) -> Array | None:
        """An error in a weight counts for more where the samples' activations are large."""
        span = self.ranges.get(activation) if (activation := _channels_of(node)) else None
        return span.shares.astype(np.float64) ** 4 if span and span.levels else None

    def _is_pinned(self, node: Node) -> bool:
        return any(rule.matches(node.origins) for rule in self.options.precision_rules)

    def _pack(self, name: str, matrix: QuantisedMatrix, layout: WeightLayout, dtype: DType) -> PackedMatrix:
        known = self.packed.setdefault(_digest(matrix), {})
        if (layout, dtype) not in known:
            known[layout, dtype] = pack(name, replace(matrix, format=replace(matrix.format, layout=layout)), dtype)
        return known[layout, dtype]

    def _layout(self, node: Contract, matrix: QuantisedMatrix) -> WeightLayout:
        if self.target.weight_panel > 1:
            return "panels"
        form, rows = matrix.format, product(map(extent_of, node.roles[1]))
        has_many_rows = self.graph.typical([rows]) > _FEW_ROWS or not self.graph.swept.isdisjoint(symbols(rows))
        fits = node.operand_type in self.target.tiles_weights_in and self.options.stitch != "persistent"
        fits &= (
            type(node) is Contract and len(node.inner) == 1 and not form.codes and form.zero_type is not DType.FLOAT32
        )
        return "tiles" if fits and (has_many_rows or matrix.fields.size >= _FEW_WEIGHTS) else "columns"


def _loses_scales_in_fp16(matrix: QuantisedMatrix) -> bool:
    """A scale is the step between two integer weights, so it is subnormal long before the largest weight is."""
    if matrix.format.codes:
        return False
    scales = matrix.scales[np.isfinite(matrix.scales)]
    with np.errstate(over="ignore"):
        errors = np.abs(scales.astype(np.float16) - scales)
    return bool(errors.max(initial=0) > np.abs(scales).max(initial=0) * float(np.finfo(np.float16).eps))


def _channels_of(node: Contract) -> Value | None:
    """The left tensor, if its last axis is the K of constant weights."""
    left = node.left
    if not isinstance(left, Load) or not has_weights(node) or not node.operand_type.is_float:
        return None
    return left.value if (left.indices[-1:], left.value.shape[-1:]) == (node.inner, node.extents) else None


def _shape_of(table: Embedding) -> Shape:
    return (1, *map(extent_of, table.axes))


def _digest(matrix: QuantisedMatrix) -> bytes:
    digest = hashlib.sha256(repr((matrix.format, matrix.fields.shape)).encode())
    for table in (each for each in (matrix.fields, matrix.scales, matrix.zeros) if each is not None):
        digest.update(np.ascontiguousarray(table).data)
    return digest.digest()
