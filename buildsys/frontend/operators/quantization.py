"""Quantised operators. Integer GEMMs accumulate exactly, in int32."""

from __future__ import annotations

from buildsys.frontend.builder import Builder, broadcast_load, replaced
from buildsys.frontend.call import Call, normal_axis, operator
from buildsys.frontend.element_types import ElementType, element_type, plain_type
from buildsys.frontend.operators.casts import convert, is_integer, round_and_saturate, widen
from buildsys.frontend.operators.convolution import add_channel_bias, convolve
from buildsys.frontend.operators.linear import build_matmul
from buildsys.frontend.operators.reductions import reduce_over
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, load, select
from buildsys.ir.symbolic import Shape, ceil_divide


def spread(graph: Builder, parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or a zero point, for the whole of `x`, along an axis or in blocks, in a shape that broadcasts to `x`."""
    parameter = widen(graph, parameter)
    if parameter.size == 1:
        return graph.reshape(parameter, ())
    axis = normal_axis(axis, len(x.shape))
    if block > 0:
        blocks = replaced(x.shape, axis, ceil_divide(x.shape[axis], block))
        graph.agree_shapes(parameter.shape, blocks, "the extents of the scales and of the blocks")
        return graph.view(parameter, x.shape, lambda at: replaced(at, axis, at[axis] // block))
    if len(parameter.shape) == 1:
        parameter = graph.reshape(parameter, (*parameter.shape, *[1] * (len(x.shape) - 1 - axis)))
    graph.broadcast_to(parameter, x.shape, "a scale or zero point")
    return parameter


def centred(graph: Builder, x: Value, zero: Value | None, axis: int, block: int = 0) -> Value:
    """`x - zero`, as int32 or float32."""
    x = widen(graph, x)
    dtype = DType.FLOAT32 if x.dtype.is_float else DType.INT32
    if zero is None:
        return graph.convert(x, dtype)
    return graph.elementwise(lambda a, b: cast(a, dtype) - cast(b, dtype), x, spread(graph, zero, x, axis, block))


def dequantize(
    graph: Builder,
    x: Value,
    scale: Value,
    zero: Value | None,
    axis: int = 1,
    block: int = 0,
    dtype: DType | None = None,
) -> Value:
    def body(number: Scalar, factor: Scalar) -> Scalar:
        return cast(number, DType.FLOAT32) * cast(factor, DType.FLOAT32)

    factors = spread(graph, scale, x, axis, block)
    return graph.elementwise(body, centred(graph, x, zero, axis, block), factors, dtype=dtype)


def _store(graph: Builder, ratio: Value, zero: Value | None, element: ElementType, saturate: bool = True) -> Value:
    """Rounds, shifts and saturates. `zero` has been spread."""

    def body(at: Shape) -> Scalar:
        number = load(ratio, at)
        offset = 0.0 if zero is None else cast(broadcast_load(zero, at), number.dtype)
        return round_and_saturate(apply("round", number) + offset, element) if is_integer(element) else number + offset

    return convert(graph, graph.map(ratio.shape, body), element, saturate)


def quantize(graph: Builder, x: Value, scale: Value, zero: Value | None, element: ElementType) -> Value:
    """With one scale for the whole tensor."""
    ratio = graph.elementwise(lambda a, b: cast(a, DType.FLOAT32) / b, x, spread(graph, scale, x, 1))
    return _store(graph, ratio, zero and spread(graph, zero, x, 1), element)


@operator("QuantizeLinear", "com.microsoft.QuantizeLinear", low_bit=True)
def quantize_linear(graph: Builder, call: Call) -> Value:
    x, zero, axis, block = call[0], call.optional(2), call.get("axis", 1), call.get("block_size", 0)
    scale, asked = spread(graph, call[1], x, axis, block), call.get("output_dtype")
    element = element_type(asked) if asked else DType.UINT8 if zero is None else graph.type(zero)
    expect(zero is None or graph.type(zero) == element, "output_dtype differs from the zero point's type")
    precision = plain_type(call.get("precision")) if call.get("precision") else scale.dtype
    precision = precision if precision.is_float else DType.FLOAT64
    ratio = graph.elementwise(lambda a, b: cast(cast(a, precision) / cast(b, precision), precision), x, scale)
    return _store(graph, ratio, zero and spread(graph, zero, x, axis, block), element, call.get("saturate", 1))


@operator("DequantizeLinear", "com.microsoft.DequantizeLinear", low_bit=True)
def dequantize_linear(graph: Builder, call: Call) -> Value:
    dtype = plain_type(call.get("output_dtype")) if call.get("output_dtype") else call[1].dtype
    dtype = dtype if dtype.is_float else DType.FLOAT32
    return dequantize(graph, call[0], call[1], call.optional(2), call.get("axis", 1), call.get("block_size", 0), dtype)


def quantize_dynamically(graph: Builder, x: Value) -> list[Value]:
    every = range(len(x.shape))
    # Rows first, so that the bulk of the work is parallel.
    low, high = (
        reduce_over(graph, combiner, reduce_over(graph, combiner, x, every[-1:]), every, keep=False)
        for combiner in ("min", "max")
    )

    def step(least: Scalar, most: Scalar) -> Scalar:
        span = apply("max", most, 0) - apply("min", least, 0)
        return select(apply("equal", span, 0), 1, span / 255)

    def origin(least: Scalar, size: Scalar) -> Scalar:
        return cast(round_and_saturate(-apply("min", least, 0) / size, DType.UINT8), DType.UINT8)

    scale = graph.elementwise(step, low, high)
    zero = graph.elementwise(origin, low, scale)
    return [quantize(graph, x, scale, zero, DType.UINT8), scale, zero]


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(graph: Builder, call: Call) -> list[Value]:
    return quantize_dynamically(graph, call[0])


def integer_matmul(graph: Builder, a: Value, a_zero: Value | None, b: Value, b_zero: Value | None) -> Value:
    return build_matmul(graph, centred(graph, a, a_zero, -2), centred(graph, b, b_zero, -1))


def rescale(graph: Builder, summed: Value, *scales: tuple[Value, int]) -> Value:
    """`summed` times two scales, each given with its axis."""
    first, second = (spread(graph, scale, summed, axis) for scale, axis in scales)
    return graph.elementwise(lambda x, a, b: cast(x, DType.FLOAT32) * (a * b), summed, first, second)


@operator("MatMulInteger")
def matmul_integer(graph: Builder, call: Call) -> Value:
    return integer_matmul(graph, call[0], call.optional(2), call[1], call.optional(3))


@operator("ConvInteger")
def conv_integer(graph: Builder, call: Call) -> Value:
    x, weights = centred(graph, call[0], call.optional(2), 1), centred(graph, call[1], call.optional(3), 0)
    return convolve(graph, call, x, weights)


@operator("QLinearMatMul", low_bit=True)
def quantized_matmul(graph: Builder, call: Call) -> Value:
    summed = integer_matmul(graph, call[0], call[2], call[3], call[5])
    return quantize(graph, rescale(graph, summed, (call[1], -2), (call[4], -1)), call[6], call[7], graph.type(call[7]))


@operator("QLinearConv")
def quantized_conv(graph: Builder, call: Call) -> Value:
    summed = convolve(graph, call, centred(graph, call[0], call[2], 1), centred(graph, call[3], call[5], 0))
    summed = add_channel_bias(graph, summed, call.optional(8), DType.INT32)
    return quantize(graph, rescale(graph, summed, (call[1], 1), (call[4], 1)), call[6], call[7], call[7].dtype)


@operator("trt.TRT_FP8QuantizeLinear")
def tensorrt_quantize(graph: Builder, call: Call) -> Value:
    expect(call[1].size == 1, "it takes one scale")
    return quantize(graph, call[0], call[1], None, "float8_e4m3fn")


@operator("trt.TRT_FP8DequantizeLinear", low_bit=True)
def tensorrt_dequantize(graph: Builder, call: Call) -> Value:
    expect(call[1].size == 1 and graph.type(call[0]) == "float8_e4m3fn", "it takes fp8 and one scale")
    return graph.convert(dequantize(graph, call[0], call[1], None), call[1].dtype)
