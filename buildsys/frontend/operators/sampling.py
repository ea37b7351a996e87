"""Operators that read an image between its pixels, at places that come from data."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import TypeAlias

from buildsys.frontend.builder import Builder, number
from buildsys.frontend.call import Call, operator
from buildsys.frontend.operators.convolution import add_channel_bias, kernel_of
from buildsys.frontend.operators.elementwise import clamp
from buildsys.frontend.operators.gathers import checked_index
from buildsys.frontend.operators.resize import cubic_weight
from buildsys.frontend.operators.windows import sliding_windows, taps
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import flatten
from buildsys.ir.scalar import Scalar, Value, apply, cast, literal, load, require, select
from buildsys.ir.symbolic import LARGEST_DIMENSION, Index, Shape, ceil_divide, divide, product

Taps: TypeAlias = list[tuple[Scalar, Scalar]]  # along one axis: whole positions, as floats, and their weights


def _taps(position: Scalar, mode: str = "linear") -> Taps:
    if mode == "nearest":
        return [(apply("round", position), literal(1, position.dtype))]
    whole = apply("floor", position)
    if mode == "linear":
        return [(whole, 1 - (position - whole)), (whole + 1, position - whole)]
    return [(whole + step, cubic_weight(apply("abs", position - whole - step), -0.75)) for step in (-1, 0, 1, 2)]


def _weighted(x: Value, leading: Sequence[Index | Scalar], axes: Sequence[Taps]) -> list[Scalar]:
    terms = []
    for corner in itertools.product(*axes):
        indices = [cast(clamp(position, -1, LARGEST_DIMENSION), DType.INT64) for position, _ in corner]
        weight = reduce(Scalar.__mul__, (weight for _, weight in corner))
        terms.append(cast(load(x, (*leading, *indices)), weight.dtype) * weight)
    return terms


def _reflect(position: Scalar, low: Scalar, high: Scalar) -> Scalar:
    span = high - low
    offset = apply("rem", apply("abs", position - low), span * 2)
    return select(apply("less", 0, span), low + apply("min", offset, span * 2 - offset), low)


@operator("GridSample", "com.microsoft.GridSample")
def grid_sample(graph: Builder, call: Call) -> Value:
    x, grid, aligned = call[0], call[1], call.get("align_corners")
    mode = call.choice("mode", "linear", "bilinear", "nearest", "cubic", "bicubic").removeprefix("bi")
    padding, rank = call.choice("padding_mode", "zeros", "border", "reflection"), len(x.shape) - 2
    expect(rank > 0 and len(grid.shape) == len(x.shape) and grid.shape[-1] == rank, "the grid does not fit the input")
    batch = graph.agree(x.shape[0], grid.shape[0], "the batches of the input and the grid")
    working = DType.FLOAT64 if DType.FLOAT64 in (x.dtype, grid.dtype) else DType.FLOAT32

    def axis_taps(at: Shape, axis: int) -> Taps:
        unit = cast(load(grid, (at[0], *at[2:], rank - 1 - axis)), working)
        last, margin = number(x.shape[2 + axis] - 1, working), literal(0 if aligned else 0.5, working)
        position = (unit + 1) / 2 * last if aligned else ((unit + 1) * (last + 1) - 1) / 2

        def padded(position: Scalar) -> Scalar:
            position = _reflect(position, -margin, last + margin) if padding == "reflection" else position
            return position if padding == "zeros" else clamp(position, 0, last)

        if mode == "cubic":
            return [(padded(whole), weight) for whole, weight in _taps(position, mode)]
        return _taps(padded(position), mode)

    def body(at: Shape) -> Scalar:
        terms = _weighted(x, at[:2], [axis_taps(at, axis) for axis in range(rank)])
        return cast(reduce(Scalar.__add__, terms), x.dtype.arithmetic)

    return graph.map((batch, x.shape[1], *grid.shape[1:-1]), body, x.dtype)


@operator("RoiAlign")
def roi_align(graph: Builder, call: Call) -> Value:
    x, boxes, images = call.values
    expect(len(x.shape) == 4 and boxes.shape[1:] == (4,), "it needs images of 4 axes and boxes of 4 numbers")
    (count,) = graph.agree_shapes(images.shape, boxes.shape[:1], "the numbers of boxes and of batch indices")
    transform = call.choice("coordinate_transformation_mode", "output_half_pixel", "half_pixel")
    averages, ratio, scale = (
        call.choice("mode", "avg", "max") == "avg",
        call.get("sampling_ratio"),
        call.get("spatial_scale"),
    )
    bins = call.get("output_height"), call.get("output_width")
    # With no ratio, a bin has a sample for each pixel. A box over twice the image's size ends the run as a bad index.
    most = [ratio if ratio > 0 else ceil_divide(2 * extent, n) for extent, n in zip(x.shape[2:], bins, strict=True)]

    def geometry(box: Index, axis: int) -> tuple[Scalar, Scalar, Scalar]:
        """Where the box starts, the size of a bin, and the samples in a bin."""
        start, end = (load(boxes, (box, corner + 1 - axis)) * scale for corner in (0, 2))
        size = (end - start if transform == "half_pixel" else apply("max", end - start, 1)) / bins[axis]
        samples = literal(ratio, x.dtype) if ratio > 0 else apply("ceil", size)
        samples = require(samples, apply("less_equal", samples, number(most[axis], x.dtype)))
        return start - (0.5 if transform == "half_pixel" else 0), size, samples

    def sample(at: Shape, inner: Shape) -> Scalar:
        axes, counted, is_inside = [], literal(True, DType.BOOL), literal(True, DType.BOOL)
        for axis, (start, size, samples) in enumerate(geometry(at[0], axis) for axis in (0, 1)):
            step, extent = number(inner[axis], x.dtype), number(x.shape[2 + axis], x.dtype)
            position = start + number(at[2 + axis], x.dtype) * size + (step + 0.5) * size / samples
            counted = apply("and", counted, apply("less", step, samples))
            is_inside = apply("and", is_inside, apply("equal", clamp(position, -1, extent), position))
            axes.append(_taps(clamp(position, 0, extent - 1)))
        terms = _weighted(x, (checked_index(graph, images, at[:1], x.shape[0]), at[1]), axes)
        value = select(is_inside, reduce(lambda a, b: apply("add" if averages else "max", a, b), terms), 0)
        return select(counted, value, 0 if averages else -math.inf)

    pooled = graph.reduce("add" if averages else "max", (count, x.shape[1], *bins), most, sample)

    def finish(at: Shape) -> Scalar:
        samples = apply("max", geometry(at[0], 0)[2], 0) * geometry(at[0], 1)[2]
        return select(apply("less", 0, samples), load(pooled, at) / (samples if averages else 1), 0)

    return graph.map(pooled.shape, finish, x.dtype)


@operator("DeformConv")
def deformable_conv(graph: Builder, call: Call) -> Value:
    x, weights, offsets, bias, mask = call[0], call[1], call[2], call.optional(3), call.optional(4)
    kernel, groups, fields = kernel_of(graph, call, x, weights), call.get("group", 1), call.get("offset_group", 1)
    windows, (filters, depth), rank = sliding_windows(graph, call, x.shape[2:], kernel), weights.shape[:2], len(kernel)
    counts, channels = [window.count for window in windows], graph.agree(depth * groups, x.shape[1], "the channels")
    for each, width in ((offsets, rank), (mask, 1)):
        if each is not None:
            graph.agree_shapes(
                each.shape, (x.shape[0], fields * product(kernel) * width, *counts), "the offsets' extents"
            )

    def patch(at: Shape) -> Scalar:
        within, place = at[2 : 2 + rank], at[2 + rank :]
        field = flatten((divide(at[1], channels // fields)[0], *within), (fields, *kernel))
        axes = [
            _taps(number(index, x.dtype) + load(offsets, (at[0], field * rank + axis, *place)))
            for axis, index in enumerate(taps(windows, place, within))
        ]
        value = reduce(Scalar.__add__, _weighted(x, at[:2], axes))
        return value if mask is None else value * load(mask, (at[0], field, *place))

    patches = graph.map((x.shape[0], channels, *kernel, *counts), patch)

    def operands(at: Shape, inner: Shape) -> tuple[Scalar, Scalar]:
        channel = divide(at[1], filters // groups)[0] * depth + inner[0]
        return load(patches, (at[0], channel, *inner[1:], *at[2:])), load(weights, (at[1], *inner))

    result = graph.contract((x.shape[0], filters, *counts), (depth, *kernel), operands, None if bias else x.dtype)
    return add_channel_bias(graph, result, bias, x.dtype)
