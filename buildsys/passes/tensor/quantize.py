"""`precision: int8`: GEMMs with weights run in int8, at scales that are calibrated on the recipe's samples."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates, coordinates_in
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, bounds, product
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor import integers, residuals
from buildsys.passes.tensor.rewriting import Rewriter, is_constant, safe_position
from buildsys.passes.tensor.sampling import evaluate_samples
from buildsys.passes.tensor.shipped_weights import is_quantised
from buildsys.progress import step
from buildsys.recipe.options import TargetOptions

SMALLEST_INT8_K = 32  # Below this K, quantising the input costs more than int8 saves.
_LEVELS_AN_OCTAVE, _LEVELS = 4, 16
_SMALLEST_RANGE, _LARGEST_RANGE = 1e-30, 1e40  # Past these, a scale or its reciprocal may not fit a float.


@dataclass(frozen=True)
class _Range:
    """A tensor, once each channel is divided by its share, lies between `low` and `high`.

    A few channels of a transformer are many times larger than the rest. As in SmoothQuant, shares move half of that
    difference into the weights, so that the small channels keep their precision.
    """

    low: float
    high: float
    levels: str  # a hexadecimal digit for each channel, or nothing if all are 0

    @staticmethod
    def of(lows: Array, highs: Array) -> _Range:
        sizes = np.maximum(np.maximum(-lows, highs), _SMALLEST_RANGE)
        levels = np.minimum(np.log2(sizes.max() / sizes) * _LEVELS_AN_OCTAVE / 2, _LEVELS - 1).astype(int)
        shares = _shares(levels)
        digits = "".join(f"{level:x}" for level in levels) if levels.any() else ""
        return _Range((lows / shares).min(), (highs / shares).max(), digits)

    @staticmethod
    def parse(name: str, text: str, channels: int) -> _Range:
        number = r"([-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"
        match = re.fullmatch(rf"{number} +{number}(?: +([0-9a-f]{{{channels}}}))?", text.strip())
        low, high = (float(match[1]), float(match[2])) if match else (0, 0)
        if not match or not (-_LARGEST_RANGE <= low <= 0 <= high <= _LARGEST_RANGE and high - low >= _SMALLEST_RANGE):
            digits = ", and then a hexadecimal digit for each channel or for none" if channels else ""
            raise BuildError(
                f"the lock file's range of '{name}' is damaged: it must be two numbers with 0 between them{digits}; "
                "remove it to have it measured again"
            )
        return _Range(low, high, match[3] or "")

    def __str__(self) -> str:
        return f"-{abs(self.low):.4e} {abs(self.high):.4e} {self.levels}".strip()


def _shares(levels: Array) -> Array:
    return np.array([2 ** (-level / _LEVELS_AN_OCTAVE) for level in range(_LEVELS)], np.float32)[levels]


@dataclass(frozen=True)
class _Quantised:
    """A tensor that stands for `(value - zero) * sizes`, with one size or one for each channel."""

    value: Value
    sizes: Array
    zero: int


def quantize(graph: Graph, options: TargetOptions, target: Target) -> Graph:
    """Ranges that `options.calibration` lacks are measured, and added to it."""
    products = (node for node in graph.nodes if isinstance(node, Contract))
    chosen = {node: node.left for node in products if _qualifies(node, options, target)}
    kept = residuals.kept_in_int8(graph, chosen, lambda node: options.precision_of(node.origins) is DType.INT8)
    images = {value: bool(value.shape) and isinstance(value.shape[-1], int) for value in kept}
    for user, left in chosen.items():
        assert isinstance(left, Load)
        images[left.value] = images.get(left.value, True) and _weights_see_channels(user, left)
    keys = _keys(graph, images)
    known = options.calibration.ranges
    if missing := {value: images[value] for value, key in keys.items() if key not in known}:
        known |= {keys[value]: str(each) for value, each in _measure(graph, missing, options).items()}
    options.calibration.used.update(keys.values())

    rewriter = Rewriter(graph)
    rounded: dict[Value, _Quantised] = {}

    def round_image(image: Value, producer: Node) -> None:
        span = _Range.parse(keys[image], known[keys[image]], bounds(image.shape[-1])[1] if images[image] else 0)
        size = np.float32((span.high - span.low) / 255)
        sizes = _shares(np.array([int(digit, 16) for digit in span.levels or "0"])) * size
        stored = Value(f"{image.name}.bytes", DType.UINT8, image.shape)
        rounded[image] = _Quantised(stored, sizes, round(-span.low / float(size)))
        rewriter.nodes += _rounding(image, rounded[image], producer, image in kept)
        if image in kept:
            rewriter.redirects[image] = partial(_widened, rounded[image])

    for node in graph.nodes:
        if isinstance(node, Contract) and node in chosen and isinstance(node.left, Load):
            if node.left.value not in rounded:  # an input of the graph
                round_image(node.left.value, node)
            rewriter.nodes += _int8_gemm(node, rounded[node.left.value], target.accumulates_in_int16)
        else:
            node = rewriter.updated(node)
            rewriter.nodes.append(node)
        if node.output in images:
            round_image(node.output, node)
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
        and bool(np.isfinite(integers.weight_matrix(node)).all())
    )


def _weights_see_channels(node: Contract, image: Load) -> bool:
    """Whether each weight multiplies just one channel, which is the image's last axis."""
    last = (image.position or ())[-1]
    is_static = isinstance(image.value.shape[-1], int)
    return is_static and coordinates_in(last).isdisjoint(node.roles[1]) and is_constant(scalar.integer(last))


def _keys(graph: Graph, by_channel: dict[Value, bool]) -> dict[Value, str]:
    """What the lock file calls each range. A key means the same whichever other layers a recipe quantises."""
    keys, seen = {}, Counter[str]()
    for value in dict.fromkeys((*graph.inputs, *(node.output for node in graph.nodes), *by_channel)):
        seen[value.name] += 1  # Passes need not keep names distinct.
        if value in by_channel:
            number = f" {seen[value.name]}" if seen[value.name] > 1 else ""
            keys[value] = value.name + number + (f", {value.shape[-1]} channels" if by_channel[value] else "")
    return keys


def _measure(graph: Graph, by_channel: dict[Value, bool], options: TargetOptions) -> dict[Value, _Range]:
    lows, highs = ({value: np.zeros(1) for value in by_channel} for _ in range(2))
    with step("Calibrating"):
        for path, arrays in evaluate_samples(graph, options, "precision: int8"):
            for value, has_channels in by_channel.items():
                table = arrays[value].astype(np.float32).reshape(-1, arrays[value].shape[-1] if has_channels else 1)
                if not np.isfinite(table).all():
                    raise BuildError(f"cannot calibrate with {path}: {_why_not_finite(value, graph, arrays)}")
                lows[value] = np.minimum(lows[value], table.min(0, initial=0))
                highs[value] = np.maximum(highs[value], table.max(0, initial=0))
    for value in (each for each in by_channel if max(-lows[each].min(), highs[each].max()) < _SMALLEST_RANGE):
        raise BuildError(
            f"cannot calibrate: '{value.name}' is zero or empty in every sample, so any real value would be clipped; "
            "give real inputs as samples, or keep the layer that reads it in fp32 with a precision rule"
        )
    return {value: _Range.of(lows[value], highs[value]) for value in by_channel}


def _why_not_finite(value: Value, graph: Graph, arrays: dict[Value, Array]) -> str:
    inputs = (each for each in graph.inputs if each.dtype.is_float and not np.isfinite(arrays[each]).all())
    suspects = "".join(f", and its input '{each.name}' has such a value" for each in inputs if each is not value)
    return f"it makes '{value.name}' infinite or NaN{suspects}"


def _per_channel(name: str, table: Array, channel: Index) -> Scalar:
    return scalar.load(scalar.constant(name, table), (channel if table.size > 1 else 0,))


def _rounding(image: Value, result: _Quantised, producer: Node, is_only_copy: bool) -> list[Node]:
    pool = residuals.pooled(producer) if is_only_copy else None
    source = pool.value if pool else image
    axes = coordinates(source.shape)
    # Half a step more, so that the cast rounds to the nearest.
    steps = scalar.load(source, axes) * _per_channel(f"{image.name}.steps", 1 / result.sizes, axes[-1])
    body = scalar.saturate(steps + (result.zero + 0.5))
    if not pool:
        return [Map(result.value, producer.origins, body)]
    assert isinstance(producer, Reduce)
    before = Map(Value(f"{image.name}.unpooled", DType.UINT8, source.shape), producer.origins, body)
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


def _int8_gemm(node: Contract, image: _Quantised, accumulates_in_int16: bool) -> list[Node]:
    assert isinstance(node.left, Load) and node.left.position is not None
    weights = integers.weight_matrix(node, node.right * _per_channel("sizes", image.sizes, node.left.position[-1]))
    # Each column's scale leaves room for four products in int16, even if all four weights are rounded up.
    if accumulates_in_int16:
        scales = integers.heaviest_sums(weights, 4) / (integers.INT16_WEIGHT_LIMIT - 2)
    else:
        scales = np.abs(weights).max(-1) / 127
    scales = np.maximum(scales, np.float32(1e-37))
    rounded = np.rint(weights / scales[:, None]).astype(np.int8)
    summing = integers.int8_gemm(node, image.value, scalar.literal(image.zero, DType.INT32), rounded)[0][0]
    body = scalar.cast(scalar.load(summing.output, node.axes), DType.FLOAT32) * integers.by_column(
        node, "scales", scales
    )
    if image.zero:
        body += integers.by_column(
            node, "shifts", (-image.zero * rounded.sum(-1, np.int64) * scales).astype(np.float32)
        )
    return [summing, Map(node.output, node.origins, body)]
