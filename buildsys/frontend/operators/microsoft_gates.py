"""The gates and biases that ONNX Runtime's optimiser and model builder fuse, and its other small operators."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call
from buildsys.frontend.operators.elementwise import ACTIVATIONS, clamp, sigmoid
from buildsys.frontend.operators.generators import only_integer
from buildsys.frontend.operators.linear import build_matmul
from buildsys.frontend.operators.microsoft import embed_layer_norm, microsoft, plus
from buildsys.frontend.operators.movement import split
from buildsys.frontend.operators.normalization import normalize, scale_and_shift
from buildsys.frontend.operators.quantization import dequantize
from buildsys.frontend.operators.reductions import softmax
from buildsys.frontend.refusal import expect
from buildsys.ir.scalar import Scalar, Value, apply, integer, load
from buildsys.ir.symbolic import Shape, product


@microsoft("GatedRMSNorm")
def gated_norm(graph: Builder, call: Call) -> Value:
    x, width, name = call[0], call[1].size, call.choice("activation", "silu", "swish", "sigmoid")
    graph.agree(x.shape[-1] // width * width, x.shape[-1], "the width and a multiple of the scale's")
    heads = graph.reshape(x, (*x.shape[:-1], x.shape[-1] // width, width))
    normal = normalize(graph, heads, [len(x.shape)], call.get("epsilon", 1e-5), centred=False)[0]
    y = graph.reshape(scale_and_shift(graph, normal, call[1], None, x.dtype.arithmetic), x.shape)
    return graph.elementwise(lambda y, z: y * sigmoid(z) * (1 if name == "sigmoid" else z), y, call[2], dtype=x.dtype)


@microsoft("GatedAdd")
def gated_add(graph: Builder, call: Call) -> Value:
    gate = graph.elementwise(sigmoid, build_matmul(graph, call[2], call[3])) if call.optional(3) else call[2]
    return graph.elementwise(lambda x, y, z: x + y * z, call[0], call[1], gate, dtype=call[0].dtype)


@microsoft("LinearAttentionGate")
def linear_attention_gate(graph: Builder, call: Call) -> list[Value]:
    softplus, dtype = ACTIVATIONS["Softplus"][0], call[0].dtype
    decay = graph.elementwise(lambda a, bias, scale: scale * softplus(a + bias), call[0], call[1], call[2], dtype=dtype)
    return [decay, graph.elementwise(sigmoid, call[3], dtype=dtype)] if call.optional(3) else [decay]


@microsoft("SwiGLU")
def swiglu(graph: Builder, call: Call) -> Value:
    x, limit = call[0], float(call.get("limit", 0))
    alpha, beta = float(call.get("activation_alpha", 1)), float(call.get("activation_beta", 0))
    call.accept("round_activation")

    def gated(gate: Scalar, up: Scalar) -> Scalar:
        gate, up = (apply("min", gate, limit), clamp(up, -limit, limit)) if limit > 0 else (gate, up)
        return gate * sigmoid(gate * alpha) * (up + beta)

    halves = [x, call[1]] if call.optional(1) else split(graph, x, len(x.shape) - 1, [x.shape[-1] // 2] * 2)
    return graph.elementwise(gated, *halves, dtype=x.dtype)


@microsoft("BiasSoftmax")
def bias_softmax(graph: Builder, call: Call) -> Value:
    x, axis = call[0], call.axis(len(call[0].shape), 1)
    rows, width = product(x.shape[:axis]), product(x.shape[axis:])
    count, is_inner = call[1].size // width, call.need("is_inner_broadcast")
    graph.agree(rows // count * count, rows, "the rows and a multiple of those of the bias")
    shape, own = (
        ((count, rows // count, width), (count, 1, width))
        if is_inner
        else ((rows // count, count, width), (count, width))
    )
    biased = plus(graph, graph.reshape(x, shape), graph.reshape(call[1], own))
    return graph.reshape(graph.convert(softmax(graph, biased, [2]), x.dtype), x.shape)


@microsoft("RelativePositionBias")
def relative_position_bias(graph: Builder, call: Call) -> Value:
    """T5's buckets, as a table by distance. Despite its declared shape, the weights are stored a head at a time."""
    (count, heads), farthest, is_two_way = call[0].shape, call.need("max_distance"), call.get("is_bidirectional")
    expect(
        isinstance(count, int) and count >= 4 and farthest > count // 2, "max_distance must exceed the exact buckets"
    )
    one_way = graph.typical(count) // (2 if is_two_way else 1)
    ahead, exact = np.arange(-farthest, farthest + 1), one_way // 2
    distance = np.abs(ahead) if is_two_way else np.maximum(-ahead, 0)
    spread = np.log(np.maximum(distance, 1).astype(np.float32) / exact) / math.log(farthest / exact) * (one_way - exact)
    buckets = np.where(distance < exact, distance, np.minimum(exact + spread.astype(np.int64), one_way - 1))
    table = graph.constant(buckets + one_way * (ahead > 0) * bool(is_two_way))
    lengths = only_integer(graph, call[1], "query_length"), only_integer(graph, call[2], "key_length")

    def place(at: Shape) -> tuple[Scalar, ...]:
        return integer(at[1]), load(table, [clamp(integer(at[3] - at[2]), -farthest, farthest) + farthest])

    return graph.view(graph.reshape(call[0], (heads, count)), (1, heads, *lengths), place)


@microsoft("GemmaRotaryEmbedding")
def gemma_rotary_embedding(graph: Builder, call: Call) -> list[Value]:
    def turned(angle: Scalar, x: Scalar, partner: Scalar) -> Scalar:
        return x * apply("cos", angle) + partner * apply("sin", angle)

    angles = graph.reshape(call[0], (call[0].shape[0], 1, *call[0].shape[1:]))
    return [graph.elementwise(turned, angles, call[n], call[n + 1], dtype=call[n].dtype) for n in (1, 3)]


@microsoft("QEmbedLayerNormalization")
def quantized_embed_layer_norm(graph: Builder, call: Call) -> list[Value]:
    tables = (call.optional(n) and dequantize(graph, call[n], call[n + 6], call[n + 11]) for n in range(2, 7))
    return embed_layer_norm(graph, replace(call, operands=[*call.operands[:2], *tables, call.optional(7)]))[:2]


@microsoft("CDist")
def distances(graph: Builder, call: Call) -> Value:
    a, b, metric = call[0], call[1], call.choice("metric", "sqeuclidean", "euclidean")

    def square(at: Shape, inner: Shape) -> Scalar:
        difference = load(a, (at[0], *inner)) - load(b, (at[1], *inner))
        return difference * difference

    squares = graph.reduce("add", (a.shape[0], b.shape[0]), [graph.agree(a.shape[1], b.shape[1], "the widths")], square)
    return graph.elementwise(lambda x: apply("sqrt", x), squares) if metric == "euclidean" else squares
