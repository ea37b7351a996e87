"""The operators that the fuzzer draws, in NumPy and straight from their definitions.

ONNX Runtime lacks float64 kernels for most of them, and ONNX's own evaluator takes seconds over a convolution.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from buildsys.ir.operations import Array

_EPSILON = 1e-5  # every norm's default
_erf = np.vectorize(math.erf, otypes=[np.float64])


def _by_channel(values: Array, like: Array) -> Array:
    return values.reshape(-1, *[1] * (like.ndim - 2))


def _mean(x: Array, axis: Any, keepdims: bool = True) -> Any:
    return x.sum(axis, keepdims=keepdims) / np.float64(np.take(x.shape, axis).prod())


def _reduction(combine: Callable[[Array, tuple[int, ...], bool], Any]) -> Callable[..., Any]:
    return lambda x, axes, keepdims: combine(x, tuple(axes), bool(keepdims))


def _adding(combine: Callable[[Array, Callable[[Array], Any]], Any]) -> Callable[..., Any]:
    """A reduction that is made of sums. `in_turn` adds their terms as a plain loop does in float32."""

    def reduce(x: Array, axes: Array, keepdims: int, in_turn: bool = False) -> Any:
        def total(terms: Array) -> Any:
            exact = terms.sum(tuple(axes), keepdims=bool(keepdims))
            if not in_turn or not terms.size:
                return exact
            rows = np.moveaxis(terms, sorted(axes % terms.ndim), range(-len(axes), 0)).reshape(exact.size, -1)
            return rows.cumsum(1, np.float32)[:, -1].reshape(exact.shape).astype(np.float64)

        return combine(x, total)

    return reduce


def _standardised(x: Array, axes: Any, mean_error: float) -> Any:
    centred = x - _mean(x, axes) * (1 + mean_error)
    return centred / np.sqrt(_mean(centred**2, axes) + _EPSILON)


def _log_softmax(x: Array, axis: int) -> Any:
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _attention(query: Array, key: Array, value: Array, is_causal: int, skips: bool = False) -> Any:
    key, value = (np.repeat(each, query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = query @ key.swapaxes(2, 3) / math.sqrt(query.shape[3])
    if is_causal:
        scores = (np.tril(scores) if skips else scores) + np.triu(np.full(scores.shape[2:], -np.inf), 1)
    return (weigh_visible if skips and is_causal else np.matmul)(np.exp(_log_softmax(scores, -1)), value)


def weigh_visible(weights: Array, value: Array) -> Any:
    """With no term at all for a hidden key, whose weight of zero would pass a NaN on."""
    is_finite = np.isfinite(value)
    is_reached = weights @ ~is_finite != 0
    return np.where(is_reached, weights @ value, weights @ np.where(is_finite, value, 0))


def _taps(
    counts: Sequence[int], kernel_shape: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> Iterator[tuple[Any, Any]]:
    """Each tap's index in a filter, and the pixels that it meets in `counts` windows."""
    for tap in np.ndindex(*kernel_shape):
        lines = zip(tap, counts, strides, dilations, strict=True)
        yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in lines))


def _patches(x: Array, fill: float, pads: Sequence[int], **window: Sequence[int]) -> list[tuple[Any, Array]]:
    rank = x.ndim - 2
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=fill)
    lines = zip(x.shape[2:], window["kernel_shape"], window["strides"], window["dilations"], strict=True)
    counts = [(extent - (k - 1) * d - 1) // s + 1 for extent, k, s, d in lines]
    return [(tap, x[pixels]) for tap, pixels in _taps(counts, **window)]


def _mixed(matrices: Array, x: Array) -> Any:
    """Each group's channels times its matrix."""
    groups, rows, depth = matrices.shape
    product = matrices @ x.reshape(len(x), groups, depth, math.prod(x.shape[2:]))
    return product.reshape(len(x), groups * rows, *x.shape[2:])


def _conv(x: Array, w: Array, bias: Array | None = None, *, group: int, **window: Any) -> Any:
    y: Any = sum(_mixed(w[tap].reshape(group, -1, w.shape[1]), patch) for tap, patch in _patches(x, 0, **window))
    return y if bias is None else y + _by_channel(bias, y)


def _conv_transpose(x: Array, w: Array, bias: Array | None = None, *, group: int, pads: Any, **window: Any) -> Any:
    lines = zip(x.shape[2:], window["kernel_shape"], window["strides"], window["dilations"], strict=True)
    full = [(extent - 1) * s + (k - 1) * d + 1 for extent, k, s, d in lines]
    y: Any = np.zeros((len(x), w.shape[1] * group, *full))
    for tap, pixels in _taps(x.shape[2:], **window):
        y[pixels] += _mixed(w[tap].reshape(group, -1, w.shape[1]).swapaxes(1, 2), x)
    y = y[(..., *(slice(pads[axis], end - pads[axis + len(full)]) for axis, end in enumerate(full)))]
    return y if bias is None else y + _by_channel(bias, y)


def _average_pool(x: Array, count_include_pad: int, **window: Any) -> Any:
    sums, counts = (
        np.sum([patch for _, patch in _patches(each, fill, **window)], 0)
        for each, fill in ((x, 0), (np.ones_like(x), count_include_pad))
    )
    return sums / counts


def _batch_norm(x: Array, *statistics: Array) -> Any:
    scale, bias, mean, variance = (_by_channel(each, x) for each in statistics)
    return (x - mean) / np.sqrt(variance + _EPSILON) * scale + bias


def _pad(x: Array, pads: Array, value: Array, axes: Array) -> Any:
    return np.pad(x, [tuple(pads) if axis in axes else (0, 0) for axis in range(x.ndim)], constant_values=value)


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Any:
    return x.reshape([extent if extent or allowzero else x.shape[axis] for axis, extent in enumerate(shape)])


# These only move or choose elements.
EXACT: dict[str, Callable[..., Any]] = {
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Gather": np.take,
    "Pad": _pad,
    "Reshape": _reshape,
    "Shape": lambda x, start, end: np.array(x.shape[start:end], np.int64),
    "Slice": lambda x, start, end, axis, step: x[(*[slice(None)] * axis[0], slice(start[0], end[0], step[0]))],
    "Transpose": lambda x, perm: x.transpose(perm),
    "Trilu": lambda x, upper: np.triu(x) if upper else np.tril(x),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Where": np.where,
}
# Kernels approximate these to an absolute error, not a relative one.
APPROXIMATED: dict[str, Callable[..., Any]] = {
    "Cos": np.cos,
    "Erf": _erf,
    "Gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "Log": np.log,
    "LogSoftmax": _log_softmax,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sin": np.sin,
    "Softplus": lambda x: np.logaddexp(x, 0),
    "Tanh": np.tanh,
}
PRODUCTS: dict[str, Callable[..., Any]] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": lambda x, w, bias, transB: x @ (w.T if transB else w) + bias,
    "MatMul": np.matmul,
}
CENTRING: dict[str, Callable[..., Any]] = {
    "InstanceNormalization": lambda x, scale, bias, mean_error=0: (
        _standardised(x, tuple(range(2, x.ndim)), mean_error) * _by_channel(scale, x) + _by_channel(bias, x)
    ),
    "LayerNormalization": lambda x, scale, bias, mean_error=0: _standardised(x, -1, mean_error) * scale + bias,
}
ADDING: dict[str, Callable[..., Any]] = {
    "ReduceL1": _adding(lambda x, total: total(np.abs(x))),
    "ReduceL2": _adding(lambda x, total: np.sqrt(total(x**2))),
    "ReduceMean": _adding(lambda x, total: total(x) / total(np.ones_like(x))),
    "ReduceSum": _adding(lambda x, total: total(x)),
}
# Whether these overflow on huge operands depends on the order of their sums, which ONNX leaves open.
SUMS: dict[str, Callable[..., Any]] = (PRODUCTS | CENTRING | ADDING) | {
    "Attention": _attention,
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "GlobalAveragePool": lambda x: _mean(x, tuple(range(2, x.ndim))),
    "RMSNormalization": lambda x, scale: x / np.sqrt(_mean(x**2, -1) + _EPSILON) * scale,
}
OPERATORS: dict[str, Callable[..., Any]] = (EXACT | APPROXIMATED | SUMS) | {
    "Abs": np.abs,
    "Add": np.add,
    "Clip": np.clip,
    "Div": np.divide,
    "Exp": np.exp,
    "Greater": np.greater,
    "LeakyRelu": lambda x: np.where(x < 0, x / 100, x),
    "Max": np.maximum,
    "MaxPool": lambda x, **window: np.max([patch for _, patch in _patches(x, -np.inf, **window)], 0),
    "Min": np.minimum,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Reciprocal": np.reciprocal,
    "ReduceMax": _reduction(lambda x, axes, keep: x.max(axes, keepdims=keep, initial=-np.inf)),
    "ReduceMin": _reduction(lambda x, axes, keep: x.min(axes, keepdims=keep, initial=np.inf)),
    "Relu": lambda x: np.maximum(x, 0),
    "Softmax": lambda x, axis: np.exp(_log_softmax(x, axis)),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}
