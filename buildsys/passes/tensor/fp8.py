"""GEMMs on fp8 tensor cores, in E4M3: those that `precision: fp8` names, and those between a file's fp8 pairs."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from buildsys.frontend.operators.casts import encode_float
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.operations import FP8_LARGEST, Array, to_fp8
from buildsys.ir.scalar import Apply, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import bounds, product
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Map, Node, Origin
from buildsys.passes.tensor import integers
from buildsys.passes.tensor.calibration import calibrated_ranges
from buildsys.passes.tensor.dequantisation import is_quantised, parts_of, quantised_matrix
from buildsys.passes.tensor.large_constants import in_pieces, is_finite
from buildsys.passes.tensor.quantize import SMALLEST_INT8_K
from buildsys.passes.tensor.rewriting import Rewriter, row_absmax, safe_position, static_extents
from buildsys.recipe.options import TargetOptions

_HEADROOM = 2  # over the samples' largest value. In a float it costs no precision, only the lowest octave.
_SMALLEST_SIZE = 1e-30  # Below this, a scale's reciprocal may not fit a float.


def use_fp8(graph: Graph, target: Target, options: TargetOptions) -> Graph:
    """With samples, a tensor has one calibrated scale. Otherwise each run finds one for each row."""
    unit = target.copy_alignment[DType.INT8]
    gemms = [
        node
        for node in graph.nodes
        if type(node) is Contract and node.left.dtype is DType.FLOAT32 and node.terms is None
        if integers.is_gemm_with_weights(node) and node.extents[-1] % unit == 0
    ]
    chosen = [node for node in gemms if _qualifies(node, options)]
    ranges = {}
    if options.samples:
        ranges = calibrated_ranges(graph, {node.inputs[0]: False for node in chosen}, options, "precision: fp8")
    sizes = {value: max(-each.low, each.high) * _HEADROOM / FP8_LARGEST for value, each in ranges.items()}
    rewriter, copies = Rewriter(graph), dict[Value, Value]()
    by_row: dict[Scalar, tuple[Scalar, Scalar]] = {}

    def round_tensor(value: Value, user: Node) -> None:
        rewriter.nodes.append(copy := fp8_copy(value, sizes[value], user.origins))
        copies[value] = copy.output

    for node in graph.nodes:
        if isinstance(node, Contract) and node in chosen and isinstance(node.left, Load) and node.left.value in sizes:
            if (value := node.left.value) not in copies:  # an input of the graph
                round_tensor(value, node)
            left = scalar.load(copies[value], node.left.indices)
            rewriter.nodes += _rounded_gemm(node, left, scalar.literal(sizes[value], DType.FLOAT32))
        elif isinstance(node, Contract) and node in chosen and len(node.inner) == 1:
            by_row[node.left] = by_row.get(node.left) or _round_rows(node, rewriter.nodes)
            rewriter.nodes += _rounded_gemm(node, *by_row[node.left])
        elif isinstance(node, Contract) and node in gemms:
            rewriter.nodes += _shipped_gemm(node, graph) or [node]
        else:
            rewriter.nodes.append(_converted_by_hardware(node))
        if node.output in sizes:
            round_tensor(node.output, node)
    return rewriter.finish()


def fp8_copy(value: Value, scale: float, origins: tuple[Origin, ...]) -> Map:
    x, codes = scalar.load(value, coordinates(value.shape)), Value(f"{value.name}.fp8", DType.UINT8, value.shape)
    # The conversion saturates, so `x * 0` makes a NaN of an infinity.
    return Map(codes, origins, scalar.apply("to_fp8", x * (1 / scale) + x * 0))


def _qualifies(node: Contract, options: TargetOptions) -> bool:
    is_asked = options.precision_of(node.origins) is DType.FLOAT8 and not is_quantised(node)
    is_deep = bounds(product(node.extents))[1] >= SMALLEST_INT8_K
    return is_asked and is_deep and is_finite(integers.weight_matrix(node, widens=False))


def _round_rows(node: Contract, nodes: list[Node]) -> tuple[Scalar, Scalar]:
    """Adds the nodes for the left operand in fp8 and for its scales. Returns a load of each."""
    rows = tuple(axis for axis in node.axes if axis not in node.roles[2] and axis is not node.axes[-1])
    rows += tuple(axis for axis in node.axes[-1:] if axis in node.left.symbols)
    name, shape = node.inputs[0].name, tuple(map(extent_of, rows))
    absmax = row_absmax(node, rows, f"{name}.largest")
    largest, sizes = absmax.output, Value(f"{name}.sizes", DType.FLOAT32, shape)
    copy = Value(f"{name}.fp8", DType.UINT8, (*shape, *node.extents))
    at, (*row, step) = coordinates(shape), coordinates(copy.shape)
    element = scalar.substitute(node.left, bind((*rows, *node.inner), (*row, step)))
    nodes += [
        absmax,
        Map(sizes, node.origins, scalar.apply("max", scalar.load(largest, at), _SMALLEST_SIZE) * (1 / FP8_LARGEST)),
        Map(copy, node.origins, scalar.apply("to_fp8", element * (1 / scalar.load(sizes, row)))),
    ]
    return scalar.load(copy, (*rows, *node.inner)), scalar.load(sizes, rows)


def _rounded_gemm(node: Contract, left: Scalar, size: Scalar) -> list[Node]:
    def round_rows(rows: Array) -> tuple[Array, Array]:
        rows = np.ascontiguousarray(rows)
        scales = np.maximum(np.abs(rows).max(-1), _SMALLEST_SIZE) / np.float32(FP8_LARGEST)
        return to_fp8(rows / scales[:, None]), scales

    return _gemm(node, left, size, *in_pieces(round_rows, integers.weight_matrix(node, widens=False)))


def _gemm(node: Contract, left: Scalar, size: Scalar, codes: Array, scales: Array) -> list[Node]:
    """`codes` is a `weight_matrix`, with one of `scales` for each row."""
    axes = node.roles[0] + node.roles[2] + node.inner
    table = scalar.constant(f"{node.output.name}.fp8", codes.view(np.int8).reshape(static_extents(axes) or ()))
    sums = Value(f"{node.output.name}.sums", DType.FLOAT32, node.output.shape)
    gemm = replace(node, output=sums, left=left, right=scalar.load(table, axes), operand_type=DType.INT8)
    result = scalar.load(sums, node.axes)
    if isinstance(size, Literal):
        scales = scales * np.float32(size.value)
    else:
        result = result * size
    result = result * integers.by_column(node, "scales", scales)
    return [replace(gemm, is_fp8=True, is_tf32=False), Map(node.output, node.origins, result)]


def _shipped_gemm(node: Contract, graph: Graph) -> list[Node] | None:
    """If the file has both operands in fp8: the left with one scale, and the weights with one for each column."""
    weights = parts_of(node.right) if is_quantised(node) else None
    if not weights or not weights.is_fp8 or node.inner[0] in weights.scale.symbols:
        return None

    def dequantised(part: Scalar) -> Scalar:
        producer = graph.producers.get(part.value) if isinstance(part, Load) and part.dtype.is_float else None
        if not isinstance(part, Load) or type(producer) is not Map or (position := safe_position(part)) is None:
            return part
        return scalar.rewrite(producer.element(position), dequantised) if len(producer.loads) <= 2 else part

    left = parts_of(scalar.rewrite(node.left, dequantised))
    if not left or not left.is_fp8 or not isinstance(left.scale, Literal):
        return None
    codes = left.field.children[0] if isinstance(left.field, Apply) else left.field  # without the index's cast
    matrix = quantised_matrix(node.right, node.roles[0], node.roles[2], node.inner[0])
    if not isinstance(codes, Load) or safe_position(codes) is None or not matrix:
        return None
    return _gemm(node, codes, left.scale, matrix.fields, matrix.scales[..., 0].reshape(-1))


def _converted_by_hardware(node: Node) -> Node:
    """The frontend spells a saturating conversion to E4M3 in integer operations, which every target has."""
    if type(node) is Map and node.output.dtype is DType.UINT8:
        for x in (
            each.children[0] for each in scalar.walk(node.body) if isinstance(each, Apply) and each.operation == "abs"
        ):
            if x.dtype is DType.FLOAT32 and node.body is scalar.cast(
                encode_float(x, str(DType.FLOAT8), True), DType.UINT8
            ):
                return replace(node, body=scalar.apply("to_fp8", x))
    return node
