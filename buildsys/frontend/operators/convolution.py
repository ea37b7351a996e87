"""Convolutions, as contractions whose padding is a load outside the image."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, operator
from buildsys.frontend.operators.windows import Window, declared_windows, padding_mode, sliding_windows, taps
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, holds, inside, load, select
from buildsys.ir.symbolic import Index, Shape, ceil_divide, divide, maximum, product


def kernel_of(graph: Builder, call: Call, x: Value, weights: Value) -> Shape:
    expect(len(x.shape) == len(weights.shape) > 2, "the input and the weights must have the same rank, at least 3")
    expect(call.get("group", 1) > 0, "group must be positive")
    return graph.agree_shapes(call.get("kernel_shape") or weights.shape[2:], weights.shape[2:], "the kernel's extents")


def add_channel_bias(graph: Builder, x: Value, bias: Value | None, dtype: DType) -> Value:
    if bias is None:
        return x
    graph.agree_shapes(bias.shape, x.shape[1:2], "the extents of the bias and the channels")
    return graph.map(x.shape, lambda at: load(x, at) + load(bias, at[1:2]), dtype)


def convolve(graph: Builder, call: Call, x: Value, weights: Value, dtype: DType | None = None) -> Value:
    kernel, groups = kernel_of(graph, call, x, weights), call.get("group", 1)
    windows = sliding_windows(graph, call, x.shape[2:], kernel)
    filters, depth = weights.shape[:2]
    graph.agree(depth * groups, x.shape[1], "the channels of the weights and of the input")
    graph.agree(filters // groups * groups, filters, "the filters and a multiple of group")

    def operands(at: Shape, inner: Shape) -> tuple[Scalar, Scalar]:
        group = divide(at[1], filters // groups)[0]
        image = load(x, (at[0], group * depth + inner[0], *taps(windows, at[2:], inner[1:])))
        return image, load(weights, (at[1], *inner))

    return graph.contract((x.shape[0], filters, *(w.count for w in windows)), (depth, *kernel), operands, dtype)


@operator("Conv")
def conv(graph: Builder, call: Call) -> Value:
    dtype, bias = call[0].dtype, call.optional(2)
    return add_channel_bias(graph, convolve(graph, call, call[0], call[1], None if bias else dtype), bias, dtype)


def _transposed_windows(call: Call, image: Shape, kernel: Shape) -> list[Window]:
    """Here `count` is the output's extent."""
    mode, asked = padding_mode(call), call.get("output_shape")
    extras = call.get("output_padding") or [0] * len(image)
    windows = []
    for axis, (extent, window, extra) in enumerate(zip(image, declared_windows(call, kernel), extras, strict=True)):
        full = (extent - 1) * window.stride + window.span + extra
        before, count = (0, full) if mode == "VALID" else (window.before, full - window.before - window.after)
        if asked or mode.startswith("SAME"):
            count = asked[axis - len(image)] if asked else extent * window.stride
            padding = maximum(full - count, 0)
            before = padding // 2 if mode == "SAME_UPPER" else padding - padding // 2
        windows.append(replace(window, before=before, count=count))
    return windows


def _sources(windows: Sequence[Window], at: Shape, within: Shape) -> tuple[Shape, Scalar]:
    """Which windows put their element `within` at the place `at`, and whether there are any."""
    pairs = [divide(i + w.before - k * w.dilation, w.stride) for w, i, k in zip(windows, at, within, strict=True)]
    return tuple(quotient for quotient, _ in pairs), holds(*(-remainder for _, remainder in pairs))


@operator("ConvTranspose")
def conv_transpose(graph: Builder, call: Call) -> Value:
    """Outputs that are a stride apart meet the same taps, so each such phase is a small plain convolution."""
    x, weights, bias = call[0], call[1], call.optional(2)
    kernel, groups = kernel_of(graph, call, x, weights), call.get("group", 1)
    windows, rank = _transposed_windows(call, x.shape[2:], kernel), len(kernel)
    channels = graph.agree(x.shape[1], weights.shape[0], "the channels of the input and of the weights")
    depth, filters = channels // groups, weights.shape[1]
    graph.agree(depth * groups, channels, "the channels and a multiple of group")
    reaches = [ceil_divide(w.span, w.stride) for w in windows]

    def meeting(at: Shape, inner: Shape) -> tuple[Shape, Shape, Scalar]:
        """A term's pixel and tap, and whether the phase has that tap."""
        phases, steps = at[1 : 1 + rank], at[2 + rank :]
        # Counted from the last tap, the pixels run forwards, as the window of a plain convolution does.
        back = [reach - 1 - k for reach, k in zip(reaches, inner[1:], strict=True)]
        pairs = [divide(p + k * w.stride, w.dilation) for w, p, k in zip(windows, phases, back, strict=True)]
        pixel = tuple(step - k for step, k in zip(steps, back, strict=True))
        return pixel, tuple(tap for tap, _ in pairs), holds(*(-remainder for _, remainder in pairs))

    def operands(at: Shape, inner: Shape) -> tuple[Scalar, Scalar]:
        (group, member), (pixel, tap, is_tap) = divide(at[1 + rank], filters), meeting(at, inner)
        channel = group * depth + inner[0]
        return load(x, (at[0], channel, *pixel)), select(is_tap, load(weights, (channel, member, *tap)), 0)

    def terms(at: Shape, inner: Shape) -> Scalar:
        pixel, tap, is_tap = meeting(at, inner)
        return apply("and", is_tap, inside((*pixel, *tap), (*x.shape[2:], *kernel)))

    steps = [ceil_divide(w.count + w.before, w.stride) for w in windows]
    # With the filters after the phases, a pixel's channels stay adjacent once the GEMM's columns go last.
    phased = graph.contract(
        (x.shape[0], *(w.stride for w in windows), filters * groups, *steps),
        (depth, *reaches),
        operands,
        terms=terms,
    )

    def interleave(at: Shape) -> Scalar:
        pairs = [divide(index + w.before, w.stride) for w, index in zip(windows, at[2:], strict=True)]
        return load(phased, (at[0], *(phase for _, phase in pairs), at[1], *(step for step, _ in pairs)))

    shape = (x.shape[0], filters * groups, *(w.count for w in windows))
    result = graph.map(shape, interleave, None if bias else x.dtype)
    return add_channel_bias(graph, result, bias, x.dtype)


@operator("Col2Im")
def columns_to_image(graph: Builder, call: Call) -> Value:
    x, image, block = call[0], graph.integers(call[1], "image_shape"), graph.integers(call[2], "block_shape")
    expect(len(x.shape) == 3, "the input must have 3 axes")
    windows = sliding_windows(graph, call, tuple(image), block)
    counts: list[Index] = [window.count for window in windows]
    channels = divide(x.shape[1], product(block))[0]
    graph.agree_shapes(x.shape[1:], [channels * product(block), product(counts)], "the extents of the blocks")
    blocks = graph.reshape(x, (x.shape[0], channels, *block, *counts))

    def body(at: Shape, inner: Shape) -> Scalar:
        sources, exist = _sources(windows, at[2:], inner)
        return select(exist, load(blocks, (*at[:2], *inner, *sources)), 0)

    return graph.reduce("add", (x.shape[0], channels, *image), block, body, x.dtype)
