"""Norms. Each finds the mean first and then the variance of the centred value, which does not cancel."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import TensorProto

from buildsys.frontend.builder import Builder, broadcast_load, replaced
from buildsys.frontend.call import Call, normal_axis, operator
from buildsys.frontend.element_types import plain_type
from buildsys.frontend.operators.reductions import mean_over, reduce_over
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, load, select
from buildsys.ir.symbolic import Shape


def _centre(graph: Builder, x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = mean_over(graph, x, axes)
    return graph.elementwise(lambda element, middle: element - middle, x, mean), mean


def _mean_square(graph: Builder, x: Value, axes: Sequence[int]) -> Value:
    return mean_over(graph, x, axes, lambda at: load(x, at) * load(x, at))


def _inverse_deviation(graph: Builder, variance: Value, epsilon: float) -> Value:
    return graph.elementwise(lambda spread: 1 / apply("sqrt", spread + epsilon), variance)


def normalize(
    graph: Builder, x: Value, axes: Sequence[int], epsilon: float, centred: bool = True
) -> tuple[Value, Value | None, Value]:
    """The normalised value, the mean and the inverse of the standard deviation."""
    x, mean = _centre(graph, x, axes) if centred else (x, None)
    inverse = _inverse_deviation(graph, _mean_square(graph, x, axes), epsilon)
    return graph.elementwise(lambda element, factor: element * factor, x, inverse), mean, inverse


def scale_and_shift(graph: Builder, x: Value, scale: Value, bias: Value | None, dtype: DType) -> Value:
    for parameter in (scale, bias):
        if parameter is not None:
            graph.broadcast_to(parameter, x.shape, "a norm's scale or bias")

    def body(at: Shape) -> Scalar:
        scaled = cast(load(x, at), dtype.arithmetic) * cast(broadcast_load(scale, at), dtype.arithmetic)
        return scaled if bias is None else scaled + cast(broadcast_load(bias, at), dtype.arithmetic)

    return graph.map(x.shape, body, dtype)


def _per_channel(graph: Builder, parameter: Value, x: Value) -> Value:
    return graph.reshape(parameter, (*parameter.shape, *[1] * (len(x.shape) - 1 - len(parameter.shape))))


def _stashed(graph: Builder, call: Call) -> tuple[Value, DType]:
    """The input, widened if `stash_type` asks for more than kernels give anyway, and that type."""
    stash = plain_type(call.get("stash_type", TensorProto.FLOAT))
    return graph.convert(call[0], stash) if stash is DType.FLOAT64 else call[0], stash


@operator("LayerNormalization")
def layer_norm(graph: Builder, call: Call) -> list[Value]:
    x, stash = _stashed(graph, call)
    axes = range(call.axis(len(x.shape), -1), len(x.shape))
    normal, mean, inverse = normalize(graph, x, axes, call.get("epsilon", 1e-5))
    assert mean is not None
    statistics = [graph.convert(each, stash) for each in (mean, inverse)[: len(call.wanted) - 1]]
    return [scale_and_shift(graph, normal, call[1], call.optional(2), call[0].dtype), *statistics]


@operator("RMSNormalization", "SimplifiedLayerNormalization")
def rms_norm(graph: Builder, call: Call) -> list[Value]:
    x, stash = _stashed(graph, call)
    axes = range(call.axis(len(x.shape), -1), len(x.shape))
    normal, _, inverse = normalize(graph, x, axes, call.get("epsilon", 1e-5), centred=False)
    inverse = graph.convert(inverse, stash)
    return [scale_and_shift(graph, normal, call[1], None, call[1].dtype), inverse]


@operator("InstanceNormalization")
def instance_norm(graph: Builder, call: Call) -> Value:
    x = call[0]
    normal, _, _ = normalize(graph, x, range(2, len(x.shape)), call.get("epsilon"))
    scale, bias = (_per_channel(graph, _single_if_uniform(graph, call[position], x), x) for position in (1, 2))
    return scale_and_shift(graph, normal, scale, bias, x.dtype)


def _single_if_uniform(graph: Builder, parameter: Value, x: Value) -> Value:
    """PyTorch exports a group norm as an instance norm with ones and zeros, which kernels need not load."""
    data = parameter.data
    if data is None or data.shape != x.shape[1:2] or data.size < 2 or (data != data[0]).any():
        return parameter
    return graph.constant(data[:1])


@operator("GroupNormalization")
def group_norm(graph: Builder, call: Call) -> Value:
    (x, _), groups = _stashed(graph, call), call.need("num_groups")
    expect(groups > 0 and len(x.shape) >= 2, "it needs channels, and num_groups must be positive")
    graph.agree(x.shape[1] // groups * groups, x.shape[1], "the channels and a multiple of num_groups")
    grouped = graph.reshape(x, replaced(x.shape, 1, groups, x.shape[1] // groups))
    normal, _, _ = normalize(graph, grouped, range(2, len(grouped.shape)), call.get("epsilon"))
    if call.opset >= 21:  # before, there was one scale a group
        normal = graph.reshape(normal, x.shape)
    scale, bias = (_per_channel(graph, call[position], normal) for position in (1, 2))
    return graph.reshape(scale_and_shift(graph, normal, scale, bias, call[0].dtype), x.shape)


@operator("BatchNormalization")
def batch_norm(graph: Builder, call: Call) -> list[Value]:
    x, momentum = call[0], call.get("momentum")
    call.accept("spatial")  # the parameters' shapes say the same
    scale, bias, mean, variance = (graph.convert(each, x.dtype.arithmetic) for each in call.values[1:])
    running = []
    if call.get("training_mode"):
        axes = [0, *range(2, len(x.shape))]
        centred, middle = _centre(graph, x, axes)
        mean, variance = (graph.reshape(each, scale.shape) for each in (middle, _mean_square(graph, centred, axes)))
        running = [
            graph.elementwise(lambda a, b: a * momentum + cast(b, a.dtype) * (1 - momentum), old, new, dtype=old.dtype)
            for old, new in ((call[3], mean), (call[4], variance))
        ]
    inverse = _inverse_deviation(graph, variance, call.get("epsilon"))
    factor = graph.elementwise(lambda a, b: a * b, scale, inverse)
    shift = graph.elementwise(lambda b, middle, a: b - middle * a, bias, mean, factor)
    return [scale_and_shift(graph, x, _per_channel(graph, factor, x), _per_channel(graph, shift, x), x.dtype), *running]


@operator("MeanVarianceNormalization")
def mean_variance_norm(graph: Builder, call: Call) -> Value:
    axes = [normal_axis(axis, len(call[0].shape)) for axis in call.need("axes")]
    centred, _ = _centre(graph, call[0], axes)
    variance, epsilon = _mean_square(graph, centred, axes), call.get("epsilon", 1e-9)
    return graph.elementwise(lambda x, v: x / (apply("sqrt", v) + epsilon), centred, variance, dtype=call[0].dtype)


@operator("LpNormalization")
def lp_norm(graph: Builder, call: Call) -> Value:
    x, p = call[0], call.choice("p", 2, 1)
    summed = reduce_over(
        graph, "add", x, [call.axis(len(x.shape))], lambda at: apply("pow", apply("abs", load(x, at)), p)
    )

    def body(element: Scalar, total: Scalar) -> Scalar:
        return select(apply("equal", total, 0), 0, element / (apply("sqrt", total) if p == 2 else total))

    return graph.elementwise(body, x, summed, dtype=x.dtype)


@operator("LRN")
def local_response_norm(graph: Builder, call: Call) -> Value:
    x = call[0]
    size, alpha, beta, bias = (call.need(name) for name in ("size", "alpha", "beta", "bias"))

    def square(at: Shape, inner: Shape) -> Scalar:
        return apply("pow", load(x, replaced(at, 1, at[1] + inner[0] - (size - 1) // 2)), 2)

    summed = graph.reduce("add", x.shape, [size], square)
    return graph.elementwise(lambda a, b: a / apply("pow", b * (alpha / size) + bias, beta), x, summed, dtype=x.dtype)
