"""`precision: int8`: GEMMs with weights run in int8, at scales that are calibrated on the recipe's samples."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates, coordinates_in
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, bounds, product
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor import integers, residuals
from buildsys.passes.tensor.calibration import calibrated_ranges
from buildsys.passes.tensor.dequantisation import is_quantised
from buildsys.passes.tensor.large_constants import is_finite
from buildsys.passes.tensor.rewriting import Rewriter, is_constant, safe_position
from buildsys.recipe.options import TargetOptions

SMALLEST_INT8_K = 32  # Below this K, quantising the input costs more than int8 saves.


@dataclass(frozen=True)
class _Quantised:
    """A tensor that stands for `(value - zero) * sizes`, with one size or one for each channel."""

    value: Value
    sizes: Array
    zero: int


def quantize(graph: Graph, options: TargetOptions, target: Target) -> Graph:
    gemms = (node for node in graph.nodes if isinstance(node, Contract))
    chosen = {node: node.left for node in gemms if _qualifies(node, options, target)}
    kept = residuals.kept_in_int8(graph, chosen, lambda node: options.precision_of(node.origins) is DType.INT8)
    activations = {value: bool(value.shape) and isinstance(value.shape[-1], int) for value in kept}
    for user, left in chosen.items():
        assert isinstance(left, Load)
        activations[left.value] = activations.get(left.value, True) and _weights_see_channels(user, left)
    ranges = calibrated_ranges(graph, activations, options, "precision: int8")

    rewriter = Rewriter(graph)
    rounded: dict[Value, _Quantised] = {}

    def round_activation(activation: Value, producer: Node) -> None:
        span = ranges[activation]
        size = np.float32((span.high - span.low) / 255)
        sizes = span.shares * size
        stored = Value(f"{activation.name}.bytes", DType.UINT8, activation.shape)
        rounded[activation] = _Quantised(stored, sizes, round(-span.low / float(size)))
        rewriter.nodes += _rounding(activation, rounded[activation], producer, activation in kept)
        if activation in kept:
            rewriter.redirects[activation] = partial(_widened, rounded[activation])

    for node in graph.nodes:
        if isinstance(node, Contract) and node in chosen and isinstance(node.left, Load):
            if node.left.value not in rounded:  # an input of the graph
                round_activation(node.left.value, node)
            rewriter.nodes += _int8_gemm(node, rounded[node.left.value], target.accumulates_in_int16)
        else:
            node = rewriter.updated(node)
            rewriter.nodes.append(node)
        if node.output in activations:
            round_activation(node.output, node)
    return rewriter.finish()


def _qualifies(node: Contract, options: TargetOptions, target: Target) -> bool:
    return (
        options.precision_of(node.origins) is DType.INT8
        and node.left.dtype is DType.FLOAT32
        and integers.is_gemm_with_weights(node)
        and not is_quantised(node)
        and SMALLEST_INT8_K <= bounds(product(node.extents))[1] <= integers.LARGEST_EXACT_K
        # What TMA can gather in fp16 but not in int8, like a stem's few channels, is faster in fp16.
        and node.extents[-1] % target.copy_alignment.get(DType.INT8, 1) == 0
        and is_finite(integers.weight_matrix(node, widens=False))
    )


def _weights_see_channels(node: Contract, activation: Load) -> bool:
    """Whether each weight multiplies just one channel, which is the activation's last axis."""
    last = (activation.position or ())[-1]
    is_static = isinstance(activation.value.shape[-1], int)
    return is_static and coordinates_in(last).isdisjoint(node.roles[1]) and is_constant(scalar.integer(last))


def _per_channel(name: str, table: Array, channel: Index) -> Scalar:
    return scalar.load(scalar.constant(name, table), (channel if table.size > 1 else 0,))


def _rounding(activation: Value, result: _Quantised, producer: Node, is_only_copy: bool) -> list[Node]:
    pool = residuals.pooled(producer) if is_only_copy else None
    source = pool.value if pool else activation
    axes = coordinates(source.shape)
    # Half a step more, so that the cast rounds to the nearest.
    steps = scalar.load(source, axes) * _per_channel(f"{activation.name}.steps", 1 / result.sizes, axes[-1])
    body = scalar.saturate(steps + (result.zero + 0.5))
    if not pool:
        return [Map(result.value, producer.origins, body)]
    assert isinstance(producer, Reduce)
    before = Map(Value(f"{activation.name}.unpooled", DType.UINT8, source.shape), producer.origins, body)
    element = scalar.load(before.output, pool.indices)
    if producer.body is not pool:
        element = scalar.select(producer.body.children[0], element, 0)
    elif safe_position(pool) is None:
        element = scalar.select(scalar.inside(pool.position or (), source.shape), element, result.zero)
    return [before, replace(producer, output=result.value, body=element)]


def _widened(source: _Quantised, load: Load) -> Scalar:
    assert load.position is not None
    centred = scalar.cast(scalar.load(source.value, load.position), DType.FLOAT32) - source.zero
    return centred * _per_channel(f"{source.value.name}.sizes", source.sizes, load.position[-1])


def _int8_gemm(node: Contract, activation: _Quantised, accumulates_in_int16: bool) -> list[Node]:
    assert isinstance(node.left, Load) and node.left.position is not None
    weights = integers.weight_matrix(node, node.right * _per_channel("sizes", activation.sizes, node.left.position[-1]))
    # Each column's scale leaves room for four products in int16, even if all four weights are rounded up.
    if accumulates_in_int16:
        scales = integers.heaviest_sums(weights, 4) / (integers.INT16_WEIGHT_LIMIT - 2)
    else:
        scales = np.abs(weights).max(-1) / 127
    scales = np.maximum(scales, np.float32(1e-37))
    rounded = np.rint(weights / scales[:, None]).astype(np.int8)
    summing = integers.int8_gemm(node, activation.value, scalar.literal(activation.zero, DType.INT32), rounded)[0][0]
    body = scalar.cast(scalar.load(summing.output, node.axes), DType.FLOAT32) * integers.by_column(
        node, "scales", scales
    )
    if activation.zero:
        body += integers.by_column(
            node, "shifts", (-activation.zero * rounded.sum(-1, np.int64) * scales).astype(np.float32)
        )
    return [summing, Map(node.output, node.origins, body)]
