"""The operators that ONNX Runtime's optimiser makes of diffusion models."""

from __future__ import annotations

from dataclasses import replace

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call
from buildsys.frontend.operators.convolution import conv
from buildsys.frontend.operators.elementwise import gelu, sigmoid
from buildsys.frontend.operators.microsoft import microsoft, plus
from buildsys.frontend.operators.movement import split
from buildsys.frontend.operators.normalization import normalize, scale_and_shift
from buildsys.frontend.refusal import expect
from buildsys.ir.scalar import Value


def _channels_first(graph: Builder, x: Value) -> Value:
    return graph.transpose(x, [0, len(x.shape) - 1, *range(1, len(x.shape) - 1)])


def _channels_last(graph: Builder, x: Value) -> Value:
    return graph.transpose(x, [0, *range(2, len(x.shape)), 1])


@microsoft("GroupNorm", "SkipGroupNorm")
def group_norm(graph: Builder, call: Call) -> list[Value]:
    groups, is_last, skip = call.need("groups"), call.choice("channels_last", 1, 0), call.optional(3)
    expect(len(call[0].shape) == 4 and groups > 0, "the input must have 4 axes, and groups must be positive")
    expect(is_last or skip is None, "a skip needs the channels last")
    x = call[0] if is_last else _channels_last(graph, call[0])
    if skip is not None:
        skip = graph.reshape(skip, (skip.shape[0], 1, 1, skip.shape[1])) if len(skip.shape) == 2 else skip
        x = plus(graph, x, skip, call.optional(4))
    channels = graph.agree(x.shape[3] // groups * groups, x.shape[3], "the channels and a multiple of groups")
    grouped = graph.reshape(x, (*x.shape[:3], groups, channels // groups))
    normal = graph.reshape(normalize(graph, grouped, (1, 2, 4), call.get("epsilon", 1e-5))[0], x.shape)
    has_swish = call.choice("activation", 0, 1)
    y = scale_and_shift(graph, normal, call[1], call[2], x.dtype.arithmetic)
    y = graph.elementwise(lambda each: each * sigmoid(each) if has_swish else each, y, dtype=x.dtype)
    return [y if is_last else _channels_first(graph, y), x]


@microsoft("BiasSplitGelu")
def bias_split_gelu(graph: Builder, call: Call) -> Value:
    x, width = plus(graph, call[0], call[1]), call[0].shape[-1]
    graph.agree(width // 2 * 2, width, "the width and an even number")
    halves = split(graph, x, len(x.shape) - 1, [width // 2] * 2)
    return graph.elementwise(lambda left, right: left * gelu(right), *halves, dtype=x.dtype)


@microsoft("BiasAdd")
def bias_add(graph: Builder, call: Call) -> Value:
    return plus(graph, call[0], call[1], call[2])


@microsoft("NhwcConv")
def nhwc_conv(graph: Builder, call: Call) -> Value:
    operands = [_channels_first(graph, call[0]), _channels_first(graph, call[1]), call.optional(2)]
    return _channels_last(graph, conv(graph, replace(call, operands=list(operands))))
