"""The operators that ONNX Runtime's optimiser and quantiser leave in files, taken apart again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, Function, operator
from buildsys.frontend.operators.convolution import conv
from buildsys.frontend.operators.elementwise import ACTIVATIONS, clamp, gelu, sigmoid, tanh_gelu
from buildsys.frontend.operators.gathers import checked_index
from buildsys.frontend.operators.linear import build_matmul, gemm
from buildsys.frontend.operators.movement import concatenate
from buildsys.frontend.operators.normalization import normalize, scale_and_shift
from buildsys.frontend.operators.pooling import average
from buildsys.frontend.operators.quantization import (
    dequantize,
    integer_matmul,
    quantize,
    quantize_dynamically,
    rescale,
)
from buildsys.frontend.operators.recurrent import recurrent
from buildsys.frontend.operators.reductions import mean_over, reduce_over, softmax, softmax_axes
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, integer, literal, load, select
from buildsys.ir.symbolic import Index, Shape, ceil_divide
from buildsys.ir.weight_formats import WEIGHT_FORMATS

_FUSED_ACTIVATIONS: dict[str, Callable[..., Scalar]] = {
    **{name: function for name, (function, _) in ACTIVATIONS.items()},
    "Tanh": lambda x: apply("tanh", x),
    "Clip": clamp,
}


def microsoft(*names: str) -> Callable[[Function], Function]:
    return operator(*(f"com.microsoft.{name}" for name in names))


def plus(graph: Builder, x: Value, *others: Value | None) -> Value:
    for other in filter(None, others):
        x = graph.elementwise(Scalar.__add__, x, other, dtype=x.dtype)
    return x


def _activate(graph: Builder, call: Call, x: Value, parameters: list[Any]) -> Value:
    name = call.get("activation")
    if name is None:
        return x
    expect(name in _FUSED_ACTIVATIONS, f"the activation {name} is not supported")
    count = len(ACTIVATIONS[name][1]) if name in ACTIVATIONS else 2 * (name == "Clip")
    expect(len(parameters) >= count, f"the activation {name} needs {count} parameters")
    return graph.elementwise(lambda each: _FUSED_ACTIVATIONS[name](each, *parameters[:count]), x, dtype=x.dtype)


@microsoft("Gelu", "BiasGelu", "FastGelu")
def bias_gelu(graph: Builder, call: Call) -> Value:
    x = plus(graph, call[0], call.optional(1))
    return graph.elementwise(tanh_gelu if call.operator == "FastGelu" else gelu, x, dtype=x.dtype)


@microsoft("GemmFastGelu")
def gemm_fast_gelu(graph: Builder, call: Call) -> Value:
    x = plus(graph, build_matmul(graph, call[0], call[1]), call.optional(2))
    return graph.elementwise(tanh_gelu, x, dtype=call[0].dtype)


@microsoft("QuickGelu")
def quick_gelu(graph: Builder, call: Call) -> Value:
    return graph.elementwise(lambda x: x * sigmoid(x * call.get("alpha", 1.702)), call[0], dtype=call[0].dtype)


@microsoft("FusedConv")
def fused_conv(graph: Builder, call: Call) -> Value:
    return _activate(graph, call, plus(graph, conv(graph, call), call.optional(3)), call.get("activation_params", []))


@microsoft("FusedGemm")
def fused_gemm(graph: Builder, call: Call) -> Value:
    given = [call.get(f"activation_{name}") for name in ("alpha", "beta", "gamma")]
    return _activate(graph, call, gemm(graph, call), [each for each in given if each is not None])


def _transposed(graph: Builder, call: Call, x: Value, side: str) -> Value:
    order = list(range(len(x.shape)))
    if call.get(f"transBatch{side}"):
        order = [*order[1:-1], 0, order[-1]]
    if call.get(f"trans{side}"):
        order[-2:] = order[-2:][::-1]
    return graph.transpose(x, order)


@microsoft("FusedMatMul", "TransposeMatMul")
def fused_matmul(graph: Builder, call: Call) -> Value:
    result = build_matmul(graph, _transposed(graph, call, call[0], "A"), _transposed(graph, call, call[1], "B"))
    return graph.elementwise(lambda x: x * call.get("alpha", 1.0), result, dtype=call[0].dtype)


@microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_norm(graph: Builder, call: Call) -> list[Value | None]:
    centred = call.operator == "SkipLayerNormalization"
    x = plus(graph, call[0], call[1], call.optional(4 if centred else 3))
    normal, mean, inverse = normalize(graph, x, [len(x.shape) - 1], call.get("epsilon", 1e-12), centred)
    return [scale_and_shift(graph, normal, call[2], call.optional(3) if centred else None, x.dtype), mean, inverse, x]


@microsoft("EmbedLayerNormalization")
def embed_layer_norm(graph: Builder, call: Call) -> list[Value]:
    words, segments, mask, positions = call[0], call.optional(1), call.optional(7), call.optional(8)
    call.choice("mask_index_type", 1, 0)
    for each in filter(None, (segments, mask, positions)):
        graph.broadcast_to(each, words.shape, "the ids")
    if positions is None:
        graph.require(call[3].shape[0] - words.shape[1], f"{words.shape[1]} must not exceed the table of positions")

    def embedding(at: Shape) -> Scalar:
        def row(table: Value, ids: Value | None) -> Scalar:
            place = at[:2] if ids is None or ids.shape[0] != 1 else (0, at[1])
            return load(table, (at[1] if ids is None else checked_index(graph, ids, place, table.shape[0]), at[2]))

        return row(call[2], words) + row(call[3], positions) + (row(call[4], segments) if segments else 0)

    summed = graph.map((*words.shape, call[2].shape[1]), embedding, call[2].dtype)
    normal, _, _ = normalize(graph, summed, [2], call.get("epsilon", 1e-12))
    zero = literal(0, DType.INT32)
    lengths = reduce_over(
        graph,
        "add",
        words,
        [1],
        lambda at: cast(apply("equal", load(mask, at), 1), DType.INT32) if mask else zero,
        False,
    )
    return [scale_and_shift(graph, normal, call[5], call[6], summed.dtype), lengths, summed]


@microsoft("MatMulIntegerToFloat")
def matmul_integer_to_float(graph: Builder, call: Call) -> Value:
    summed = integer_matmul(graph, call[0], call.optional(4), call[1], call.optional(5))
    return graph.convert(
        plus(graph, rescale(graph, summed, (call[2], -1), (call[3], -1)), call.optional(6)), call[2].dtype
    )


@microsoft("DynamicQuantizeMatMul")
def dynamic_quantize_matmul(graph: Builder, call: Call) -> Value:
    a, scale, zero = quantize_dynamically(graph, call[0])
    summed = integer_matmul(graph, a, zero, call[1], call.optional(3))
    return plus(graph, rescale(graph, summed, (scale, -1), (call[2], -1)), call.optional(4))


@microsoft("QGemm")
def quantized_gemm(graph: Builder, call: Call) -> Value:
    a, b = _transposed(graph, call, call[0], "A"), _transposed(graph, call, call[3], "B")
    summed = plus(graph, integer_matmul(graph, a, call[2], b, call[5]), call.optional(6))
    scaled = rescale(graph, summed, (call[1], -2), (call[4], -1))
    scaled = graph.elementwise(lambda x: x * call.get("alpha", 1.0), scaled)
    return quantize(graph, scaled, call[7], call[8], call[8].dtype) if call.optional(7) else scaled


def unpack(value: Value, row: Sequence[Index | Scalar], position: Index, bits: int) -> Scalar:
    """One of the fields that fill the bytes of a row, lowest bits first."""
    byte, shift = load(value, (*row, position // (8 // bits))), position % (8 // bits) * bits
    field = apply("shift_right", cast(byte, DType.INT32), cast(integer(shift), DType.INT32))
    return cast(apply("and", field, 2**bits - 1), DType.FLOAT32)


@microsoft("MatMulNBits")
def matmul_packed(graph: Builder, call: Call) -> Value:
    x, depth, columns, block = call[0], call.need("K"), call.need("N"), call.need("block_size")
    bits, blocks, zeros = call.choice("bits", 4, 2, 8), ceil_divide(depth, block), call.optional(3)
    allows_int8 = call.get("accuracy_level", 0) == 4

    def by_column(value: Value, width: Index) -> Value:
        graph.agree(value.size, columns * width, f"the size of {value.name!r} and that for K, N and block_size")
        return graph.reshape(value, (columns, width))

    packed, scales = by_column(call[1], blocks * block * bits // 8), by_column(call[2], blocks)
    zeros = zeros and by_column(zeros, blocks if zeros.dtype.is_float else ceil_divide(blocks * bits, 8))

    def zero(column: Index, number: Index) -> Scalar | int:
        if zeros is None:
            return int(2 ** (bits - 1))
        return load(zeros, (column, number)) if zeros.dtype.is_float else unpack(zeros, [column], number, bits)

    owners = call.optional(4)  # GPTQ's g_idx, which names the block of each of the K rows
    if owners is not None:
        graph.agree_shapes(owners.shape, [depth], "the length of g_idx and K")
        # GPTQ writes it even without act-order, and only weights in plain blocks can stay packed.
        owners = None if owners.data is not None and np.array_equal(owners.data, np.arange(depth) // block) else owners
    if owners is not None:
        unpacked = graph.map(scales.shape, lambda at: literal(0, x.dtype.arithmetic) + zero(*at))

    def weight(at: Shape) -> Scalar:
        field = unpack(packed, at[1:], at[0], bits)
        if owners is None:
            return (field - zero(at[1], at[0] // block)) * load(scales, (at[1], at[0] // block))
        where = (at[1], checked_index(graph, owners, at[:1], blocks))
        return (field - load(unpacked, where)) * load(scales, where)

    product = build_matmul(graph, x, graph.map((depth, columns), weight, x.dtype), x.dtype, allows_int8)
    return plus(graph, product, call.optional(5))


@microsoft("MatMulBnb4")
def matmul_bitsandbytes(graph: Builder, call: Call) -> Value:
    """Blocks run through the whole of [N, K], and the first of a byte's two fields is its upper half."""
    x, depth, columns, block = call[0], call.need("K"), call.need("N"), call.need("block_size")
    expect(call.need("quant_type") in (0, 1), "quant_type must be 0 for FP4 or 1 for NF4")
    expect(block >= 16, "block_size must be at least 16")
    call.accept("training_mode")
    codes = graph.constant(np.array(WEIGHT_FORMATS[("fp4", "nf4")[call.need("quant_type")]].codes, np.float32))
    packed, scales = (graph.reshape(each, (each.size,)) for each in (call[1], call[2]))
    for value, run in ((packed, 2), (scales, block)):
        graph.agree(value.size, ceil_divide(columns * depth, run), f"the size of {value.name!r} and that for K and N")

    def weight(column: Index, step: Index) -> Scalar:
        position = column * depth + step
        byte, shift = cast(load(packed, [position // 2]), DType.INT32), integer(4 - position % 2 * 4)
        field = apply("and", apply("shift_right", byte, cast(shift, DType.INT32)), 15)
        return load(codes, [field]) * load(scales, [position // block])

    if call.choice("transB", 1, 0):
        return build_matmul(graph, x, graph.map((depth, columns), lambda at: weight(*at[::-1]), x.dtype), x.dtype)
    return build_matmul(graph, x, graph.map((columns, depth), lambda at: weight(*at), x.dtype), x.dtype)


def _real(graph: Builder, call: Call, position: int) -> Value:
    """An operand that is followed by its scale and zero point."""
    return dequantize(graph, call[position], call[position + 1], call.optional(position + 2))


@microsoft("QLinearAdd", "QLinearMul")
def quantized_binary(graph: Builder, call: Call) -> Value:
    operation = call.operator.removeprefix("QLinear").lower()
    result = graph.elementwise(lambda a, b: apply(operation, a, b), _real(graph, call, 0), _real(graph, call, 3))
    return quantize(graph, result, call[6], call.optional(7), call[0].dtype)


@microsoft("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax", "QLinearGlobalAveragePool", "QLinearAveragePool")
def quantized_unary(graph: Builder, call: Call) -> Value:
    x, name = _real(graph, call, 0), call.operator.removeprefix("QLinear")
    call.choice("channels_last", 0)
    if name == "Softmax":
        x = softmax(graph, x, softmax_axes(replace(call, opset=call.need("opset"))))
    elif name.endswith("Pool"):
        x = average(graph, call, x) if name == "AveragePool" else mean_over(graph, x, range(2, len(x.shape)))
    else:
        parameters = [call.get("alpha", 0.01)] if name == "LeakyRelu" else []
        x = graph.elementwise(lambda each: ACTIVATIONS[name][0](each, *parameters), x)
    return quantize(graph, x, call[3], call.optional(4), call[0].dtype)


@microsoft("QLinearConcat")
def quantized_concat(graph: Builder, call: Call) -> Value:
    parts = [_real(graph, call, position) for position in range(2, len(call.operands), 3)]
    return quantize(graph, concatenate(graph, parts, call.axis(len(parts[0].shape))), call[0], call[1], call[1].dtype)


@microsoft("QLinearWhere")
def quantized_where(graph: Builder, call: Call) -> Value:
    chosen = graph.elementwise(select, call[0], _real(graph, call, 1), _real(graph, call, 4))
    return quantize(graph, chosen, call[7], call[8], call[1].dtype)


@microsoft("DynamicQuantizeLSTM")
def dynamic_quantize_lstm(graph: Builder, call: Call) -> list[Value]:
    """The weights are [direction, input, gate]. Whatever multiplies them is rounded to 8 bits first."""

    def weights(position: int, first: int) -> Value:
        scale, zero = (graph.reshape(x, (x.shape[0], 1, x.size // x.shape[0])) for x in (call[first], call[first + 1]))
        return graph.transpose(dequantize(graph, call[position], scale, zero), [0, 2, 1])

    def rounded(x: Value) -> Value:
        quantized, scale, zero = quantize_dynamically(graph, x)
        return dequantize(graph, quantized, scale, zero)

    plain = replace(call, operator="LSTM", operands=[call[0], weights(1, 8), weights(2, 10), *call.operands[3:8]])
    return recurrent(graph, plain, rounded)
