"""Pools: reductions over sliding windows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from buildsys.frontend.builder import Builder, number
from buildsys.frontend.call import Call, operator
from buildsys.frontend.operators.reductions import is_nan, mean_over, reduce_over
from buildsys.frontend.operators.windows import Window, sliding_windows, taps
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import flatten
from buildsys.ir.scalar import Scalar, Value, apply, inside, integer, load, select
from buildsys.ir.symbolic import Index, Shape, ceil_divide, maximum, minimum, product

_WIDE_OVERLAP = 36  # windows that an element is in


def _pool(
    graph: Builder,
    x: Value,
    windows: list[Window],
    combiner: str,
    body: Callable[[Shape, Shape], Scalar],
    dtype: DType | None = None,
) -> Value:
    """`body` takes the output's coordinates and the input's."""
    return graph.reduce(
        combiner,
        (*x.shape[:2], *(window.count for window in windows)),
        [window.size for window in windows],
        lambda at, inner: body(at, (*at[:2], *taps(windows, at[2:], inner))),
        dtype,
    )


def _plain_pool(graph: Builder, x: Value, windows: list[Window], combiner: str, dtype: DType | None = None) -> Value:
    """Of the elements themselves. Wide windows that overlap are taken an axis at a time, with far fewer taps."""
    steps = [windows]
    overlap = math.prod(graph.typical(window.size) / graph.typical(window.stride) for window in windows)
    if overlap >= _WIDE_OVERLAP and sum(window.size != 1 for window in windows) > 1:
        extents = [[w.count for w in windows[:axis]] + list(x.shape[2 + axis :]) for axis in range(len(windows))]
        steps = [
            [window if axis == taken else _single(window, extents[taken][axis]) for axis, window in enumerate(windows)]
            for taken in range(len(windows))
        ]
    for step in steps:
        x = _pool(graph, x, step, combiner, partial(_element, x, combiner), dtype)
    return x


def _single(window: Window, extent: Index) -> Window:
    return replace(window, size=1, stride=1, before=0, after=0, count=extent)


def _element(x: Value, combiner: str, at: Shape, source: Shape) -> Scalar:
    return load(x, source) if combiner == "add" else select(inside(source, x.shape), load(x, source), x.dtype.lowest)


@operator("MaxPool")
def max_pool(graph: Builder, call: Call) -> list[Value]:
    x, order = call[0], -1 if call.get("storage_order") else 1
    windows = sliding_windows(graph, call, x.shape[2:], call.need("kernel_shape"))
    largest = _plain_pool(graph, x, windows, "max", x.dtype)
    if not call.wants(1):
        return [largest]

    def place(at: Shape, source: Shape) -> Scalar:
        is_largest = apply("or", apply("equal", load(x, source), load(largest, at)), is_nan(load(x, source)))
        found = apply("and", inside(source, x.shape), is_largest)
        return select(found, integer(flatten(source, x.shape)), DType.INT64.highest)

    first = _pool(graph, x, windows, "min", place)

    def in_storage_order(offset: Scalar) -> Scalar:
        found = apply("less", offset, DType.INT64.highest)
        if order == -1:
            rest, within = offset, integer(0)
            for extent in reversed(x.shape[2:]):
                rest, within = rest / integer(extent), within * integer(extent) + apply("rem", rest, integer(extent))
            offset = rest * integer(product(x.shape[2:])) + within
        return select(found, offset, -1)

    return [largest, graph.elementwise(in_storage_order, first)]


def _taps_between(window: Window, index: Index, low: Index, high: Index) -> Index:
    start = index * window.stride - window.before
    first, end = (ceil_divide(limit - start, window.dilation) for limit in (low, high))
    return minimum(end, window.size) - maximum(first, 0)


def average(graph: Builder, call: Call, x: Value) -> Value:
    windows = sliding_windows(graph, call, x.shape[2:], call.need("kernel_shape"))
    counts_padding = call.get("count_include_pad")
    summed = _plain_pool(graph, x, windows, "add")

    def body(at: Shape) -> Scalar:
        count: Index = 1
        for window, index, extent in zip(windows, at[2:], x.shape[2:], strict=True):
            low, high = (-window.before, extent + window.after) if counts_padding else (0, extent)
            count *= maximum(_taps_between(window, index, low, high), 1)
        return load(summed, at) / number(count, x.dtype)

    return graph.map(summed.shape, body, x.dtype)


@operator("AveragePool")
def average_pool(graph: Builder, call: Call) -> Value:
    return average(graph, call, call[0])


@operator("LpPool", "GlobalLpPool")
def lp_pool(graph: Builder, call: Call) -> Value:
    x, p = call[0], call.need("p")
    windows = sliding_windows(graph, call, x.shape[2:], call.get("kernel_shape", x.shape[2:]))
    summed = _pool(graph, x, windows, "add", lambda at, source: apply("pow", apply("abs", load(x, source)), p))
    return graph.elementwise(lambda total: apply("pow", total, 1 / p), summed, dtype=x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(graph: Builder, call: Call) -> Value:
    return mean_over(graph, call[0], range(2, len(call[0].shape)), dtype=call[0].dtype)


@operator("GlobalMaxPool")
def global_max_pool(graph: Builder, call: Call) -> Value:
    return reduce_over(graph, "max", call[0], range(2, len(call[0].shape)), dtype=call[0].dtype)
