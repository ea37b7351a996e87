"""Finds the GEMMs of a model that is already quantised, and makes them uint8 x int8 GEMMs."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Apply, Load, Scalar, Value
from buildsys.ir.symbolic import Shape, bounds, product
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import (
    Rewriter,
    evaluate_over,
    is_constant,
    only_symbols,
    safe_position,
    static_extents,
)

# The most that the weights of one sign may add up to, if their dot product with uint8 is to fit in int16.
INT16_WEIGHT_LIMIT = 128
# Up to this K, the dot product of two 8-bit operands less their zero points cannot overflow int32.
LARGEST_EXACT_K = 1 << 15


def lift_scales(graph: Graph) -> Graph:
    """A GEMM of two dequantised tensors becomes one of integers, with the scales applied to its result."""
    rewriter = Rewriter(graph)
    rewriter.nodes = [new for node in graph.nodes for new in _with_scales_lifted(node, graph) or [node]]
    return rewriter.finish()


def lower_int8_gemms(graph: Graph) -> Graph:
    """For integer GEMMs with constant weights, whose other operand is 8-bit less a zero point for each row."""
    rewriter = Rewriter(graph)
    found: dict[Value, tuple[Value, Scalar] | None] = {}
    for node in graph.nodes:
        if isinstance(node, Contract) and node.left.dtype is DType.INT32 and is_gemm_with_weights(node):
            assert isinstance(node.left, Load)
            weights = weight_matrix(node).astype(np.int64)
            # Unsigned weights, or those with a zero point, are shifted into int8's range column by column.
            offsets = np.clip(0, weights.max(-1, keepdims=True) - 127, weights.min(-1, keepdims=True) + 128)
            source = _as_uint8(node.left.value, graph, rewriter, found)
            zero = source and _at(source[1], node.left.value, node.left.position or ())
            if source and zero and zero.symbols.isdisjoint(node.inner) and (np.ptp(weights, axis=-1) <= 255).all():
                nodes, body = int8_gemm(node, source[0], zero, (weights - offsets).astype(np.int8))
                if offsets.any():
                    totals = Value(f"{node.output.name}.totals", DType.INT32, _without_columns(node))
                    position = [0 if axis in node.roles[2] else axis for axis in node.axes]
                    centred = scalar.cast(nodes[0].bodies[0], DType.INT32) - zero
                    nodes.append(Reduce(totals, node.origins, "add", node.extents, centred))
                    body += scalar.load(totals, position) * by_column(node, "offsets", offsets.astype(np.int32))
                rewriter.nodes += [*nodes, Map(node.output, node.origins, body)]
                continue
        rewriter.nodes.append(node)
    return rewriter.finish()


def is_gemm_with_weights(node: Contract) -> bool:
    is_plain = isinstance(node.left, Load) and node.left.position is not None and not is_constant(node.left)
    extents = static_extents(_weight_axes(node) + node.inner)
    has_shape = bool(node.roles[2] and only_symbols(node.inner)) and extents is not None and 0 not in extents
    return is_plain and has_shape and is_constant(node.right)


def weight_matrix(node: Contract, right: Scalar | None = None, widens: bool = True) -> Array:
    """[batch and columns, K]"""
    table = evaluate_over(right or node.right, _weight_axes(node) + node.inner, widens)
    return table.reshape(-1, math.prod(static_extents(node.inner) or ()))


def by_column(node: Contract, name: str, table: Array) -> Scalar:
    """A load from `table`, which has an element for each row of `weight_matrix`."""
    axes = _weight_axes(node)
    return scalar.load(scalar.constant(f"{node.output.name}.{name}", table.reshape(static_extents(axes) or ())), axes)


def int8_gemm(node: Contract, image: Value, zero: Scalar, weights: Array) -> tuple[list[Node], Scalar]:
    """The nodes and the expression for `node` with `image - zero` as its left tensor, and an int8 `weight_matrix`."""
    assert isinstance(node.left, Load) and node.left.position is not None
    left = scalar.load(image, node.left.position)
    if not scalar.is_literal(zero, 0):
        left = scalar.select(scalar.inside(node.left.position, image.shape), left, scalar.cast(zero, DType.UINT8))
    axes = _weight_axes(node) + node.inner
    table = scalar.constant(f"{node.output.name}.bytes", weights.reshape(static_extents(axes) or ()))
    sums = Value(f"{node.output.name}.sums", DType.INT32, node.output.shape)
    int16_terms = next((count for count in (4, 2) if heaviest_sums(weights, count).max() <= INT16_WEIGHT_LIMIT), 1)
    summing = replace(
        node, output=sums, left=left, right=scalar.load(table, axes), operand_type=DType.INT8, int16_terms=int16_terms
    )
    result = scalar.load(sums, node.axes)
    if not scalar.is_literal(zero, 0):
        result -= zero * by_column(node, "column_sums", weights.sum(-1, dtype=np.int32))
    return [summing], result


def heaviest_sums(weights: Array, count: int) -> Array:
    """For each row of a `weight_matrix`, the most that weights of one sign add up to among 2 or 4 int16 terms."""
    padded = np.pad(weights.astype(np.float32), ((0, 0), (0, -weights.shape[1] % 8)))
    heaviest = []
    for signed in (np.maximum(padded, 0), np.maximum(-padded, 0)):
        sums = signed[:, 0::2] + signed[:, 1::2]
        if count == 4:
            sums = np.concatenate([sums[:, 0::4] + sums[:, 2::4], sums[:, 1::4] + sums[:, 3::4]], axis=1)
        heaviest.append(sums.max(-1))
    return np.asarray(np.maximum(*heaviest))


def _weight_axes(node: Contract) -> Shape:
    return node.roles[0] + node.roles[2]


def _without_columns(node: Contract) -> Shape:
    return tuple(
        1 if axis in node.roles[2] else extent for axis, extent in zip(node.axes, node.output.shape, strict=True)
    )


def _is_uniform(expression: Scalar) -> bool:
    return all(symbol.extent is None for symbol in expression.symbols)


def _at(expression: Scalar, value: Value, position: Shape) -> Scalar:
    return scalar.substitute(expression, bind(coordinates(value.shape), position))


def _uncast(expression: Scalar) -> Scalar:
    return expression.operands[0] if isinstance(expression, Apply) and expression.operation == "cast" else expression


def _centred_8_bit(body: Scalar) -> tuple[Scalar, Scalar] | None:
    """`(values, zero)` if `body` is `values - zero` in int32, for 8-bit values."""
    is_difference = isinstance(body, Apply) and body.operation == "sub"
    widened, zero = body.children if is_difference else (body, scalar.literal(0, DType.INT32))
    is_int8 = body.dtype is DType.INT32 and _uncast(widened).dtype in (DType.INT8, DType.UINT8)
    return (_uncast(widened), zero) if is_int8 else None


def _as_uint8(
    value: Value, graph: Graph, rewriter: Rewriter, found: dict[Value, tuple[Value, Scalar] | None]
) -> tuple[Value, Scalar] | None:
    """A uint8 tensor and a zero point over the coordinates of `value`, which is their difference."""
    if value in found or not isinstance(node := graph.producers.get(value), Map):
        return found.get(value)
    found[value] = None
    if isinstance(node.body, Load) and (position := safe_position(node.body)) is not None:
        if not (source := _as_uint8(node.body.value, graph, rewriter, found)):
            return None
        body, zero = scalar.load(source[0], position), _at(source[1], node.body.value, position)
    elif centred := _centred_8_bit(node.body):
        body, zero = centred
        if body.dtype is DType.INT8:
            body, zero = scalar.cast(scalar.cast(body, DType.INT32) + 128, DType.UINT8), zero + 128
    else:
        return None
    if isinstance(body, Load) and body.position == node.axes and body.value.shape == value.shape:
        found[value] = body.value, zero
    else:
        rewriter.nodes.append(Map(Value(f"{value.name}.bytes", DType.UINT8, value.shape), node.origins, body))
        found[value] = rewriter.nodes[-1].output, zero
    return found[value]


def _dequantised(operand: Scalar, node: Contract, graph: Graph) -> tuple[Load, Scalar] | None:
    """`(integers, scale)` if `operand` is their product, and the scale is the same all along the sum."""
    if not isinstance(operand, Load) or operand.position is None:
        return None
    producer = graph.producers.get(operand.value)
    if not isinstance(producer, Map) or not isinstance(body := producer.body, Apply) or body.operation != "mul":
        return None
    integers = _uncast(body.operands[0])
    if (
        not isinstance(integers, Load)
        or integers.position != producer.axes
        or integers.value.shape != operand.value.shape
    ):
        return None
    centring = graph.producers.get(integers.value)
    if not isinstance(centring, Map) or not _centred_8_bit(centring.body):
        return None
    scale = scalar.substitute(body.operands[1], bind(producer.axes, operand.position))
    return (Load(integers.value, operand.position), scale) if scale.symbols.isdisjoint(node.inner) else None


def _with_scales_lifted(node: Node, graph: Graph) -> list[Node] | None:
    if not isinstance(node, Contract) or node.output.dtype is not DType.FLOAT32:
        return None
    left, right = (_dequantised(operand, node, graph) for operand in node.bodies)
    if not left or not right or not _is_uniform(left[1]) or bounds(product(node.extents))[1] > LARGEST_EXACT_K:
        return None
    # Anything that `lower_int8_gemms` would pass over is quicker in floats.
    activations, weights = (graph.producers[each[0].value].bodies[0] for each in (left, right))
    has_columns = any(axis not in node.left.symbols for axis in only_symbols(node.axes) if axis in node.right.symbols)
    if not has_columns or not is_constant(weights) or not _is_uniform((_centred_8_bit(activations) or left)[1]):
        return None
    sums = Value(f"{node.output.name}.integers", DType.INT32, node.output.shape)
    scaled = scalar.cast(scalar.load(sums, node.axes), DType.FLOAT32) * (left[1] * right[1])
    return [replace(node, output=sums, left=left[0], right=right[0]), Map(node.output, node.origins, scaled)]
