"""The steps that add elementwise work, views, reductions, norms and GEMMs. Each returns the tensor that it made."""

from __future__ import annotations

import math

from fuzz.graphs import MASKED
from fuzz.grower import Grower, Unfit, static, with_extent

WIDTHS = (1, 3, 5, 8, 16, 17, 24, 32, 32, 33, 48, 63, 64, 64, 65, 96, 128, 130, 256)
_FUNCTIONS = ("Relu", "Relu", "Tanh", "Sigmoid", "Erf", "Gelu", "Neg", "Abs", "Softplus", "LeakyRelu", "Sin", "Cos")


def unary(g: Grower, x: str) -> str:
    if g.chance(0.7):
        return g.map(g.pick(*_FUNCTIONS), x)
    if g.chance(0.3):
        return g.map("Clip", x, g.constant(g.pick(-1.0, 0.0)), g.constant(g.pick(0.5, 6.0)))
    if g.chance(0.3):
        return g.map("Exp", g.map("Neg", g.map("Abs", x)))
    return g.map(g.pick("Sqrt", "Log", "Reciprocal"), _positive(g, x))


def _positive(g: Grower, x: str) -> str:
    """Clear of zero, near which no tolerance bounds a quotient."""
    return g.map("Add", g.map("Abs", x), g.constant(0.5))


def binary(g: Grower, x: str) -> str:
    shape = g.shapes[x]
    fitting = [
        name
        for name, other in g.shapes.items()
        if len(other) == len(shape) and all(a in (1, b) for a, b in zip(other, shape, strict=True))
        if not name.startswith(MASKED)
    ]
    other = g.pick(*fitting) if g.chance(0.75) else g.input(*(g.pick(1, extent, extent) for extent in shape))
    if g.chance(0.1):
        return g.map("Div", x, _positive(g, other))
    if g.chance(0.1):
        return g.add("Where", g.add("Greater", x, g.constant(0.1), shape=None), x, other, shape=shape)
    if g.chance(0.35):
        other = g.normal(*(1 if isinstance(extent, str) else g.pick(1, extent) for extent in shape))
    return g.map(g.pick("Add", "Add", "Sub", "Mul", "Mul", "Max", "Min"), x, other)


def transpose(g: Grower, x: str) -> str:
    rank = len(g.shapes[x])
    return g.transpose(x, *g.rng.sample(range(rank), rank))


def reshape(g: Grower, x: str) -> str:
    shape = g.shapes[x]
    kept = max((axis + 1 for axis, extent in enumerate(shape) if isinstance(extent, str)), default=g.pick(0, 1))
    size, parts = math.prod(map(static, shape[kept:])), []
    for _ in range(min(g.pick(0, 1, 2), 4 - kept)):
        parts.append(g.pick(*(each for each in range(1, size + 1) if size % each == 0)))
        size //= parts[-1]
    return g.reshape(x, *shape[:kept], *parts, size)


def cut(g: Grower, x: str) -> str:
    axis, step = g.rng.randrange(len(g.shapes[x])), g.pick(1, 1, 2, -1)
    extent = g.shapes[x][axis]
    start, end = (-1, -99999) if step < 0 else (g.rng.randrange(2 if isinstance(extent, str) else extent), 99999)
    if step > 0:
        low, high = (len(range(start, each, step)) for each in g.span(extent))
        extent = g.derived(f"{extent}_from{start}_by{step}", low, high) if isinstance(extent, str) else high
    operands = map(g.integers, (start, end, axis, step))
    return g.add("Slice", x, *operands, shape=with_extent(g.shapes[x], axis, extent))


def concat(g: Grower, x: str) -> str:
    shape = g.shapes[x]
    axis = g.rng.randrange(len(shape))
    other = g.pick(*(name for name, each in g.shapes.items() if each == shape and not name.startswith(MASKED)))
    low, high = (2 * each for each in g.span(shape[axis]))
    extent = g.derived(f"{shape[axis]}_twice", low, high) if isinstance(shape[axis], str) else high
    return g.add("Concat", x, other, shape=with_extent(shape, axis, extent), axis=axis)


def pad(g: Grower, x: str) -> str:
    axis, before, after = g.rng.randrange(len(g.shapes[x])), g.pick(0, 1, 3), g.pick(1, 2)
    extent = g.shapes[x][axis]
    low, high = (each + before + after for each in g.span(extent))
    extent = g.derived(f"{extent}_and{before + after}", low, high) if isinstance(extent, str) else high
    operands = g.integers(before, after), g.constant(g.pick(0.0, 0.0, 1.5)), g.integers(axis)
    return g.add("Pad", x, *operands, shape=with_extent(g.shapes[x], axis, extent))


def gather(g: Grower, x: str) -> str:
    axis, count = g.rng.randrange(len(g.shapes[x])), g.pick(1, 3, 16)
    extent = static(g.shapes[x][axis])
    indices = g.constant(g.numbers.integers(-extent, extent, count))
    return g.add("Gather", x, indices, shape=with_extent(g.shapes[x], axis, count), axis=axis)


def reduce(g: Grower, x: str) -> str:
    shape = g.shapes[x]
    axes = g.rng.sample(range(len(shape)), min(g.pick(1, 1, 2, 3), len(shape)))
    operator = g.pick("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
    keeps = len(axes) == len(shape) or g.chance(0.7)
    reduced = tuple(1 if axis in axes else extent for axis, extent in enumerate(shape) if keeps or axis not in axes)
    result = g.add(operator, x, g.integers(*axes), shape=reduced, keepdims=int(keeps))
    return g.map("Sub", x, result) if keeps and g.chance(0.6) else result


def softmax(g: Grower, x: str) -> str:
    return g.map(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=g.pick(-1, g.rng.randrange(len(g.shapes[x]))))


def norm(g: Grower, x: str) -> str:
    width = static(g.shapes[x][-1])
    if g.chance(0.4):
        return g.map("RMSNormalization", x, g.normal(width, mean=1))
    return g.map("LayerNormalization", x, g.normal(width, mean=1), g.normal(width))


def project(g: Grower, x: str, width: int) -> str:
    *outer, last = g.shapes[x]
    weights = g.matrix(static(last), width, depth=static(last))
    return g.add("MatMul", x, weights, shape=(*outer, width), depth=last)


def linear(g: Grower, x: str) -> str:
    shape, width = g.shapes[x], g.pick(*WIDTHS)
    if len(shape) == 2 and g.chance(0.4):
        weights = g.matrix(width, static(shape[1]), depth=static(shape[1]))
        return g.add("Gemm", x, weights, g.normal(width), shape=(shape[0], width), depth=shape[1], transB=1)
    y = project(g, x, width)
    if g.chance(0.2):
        y = g.map("Mul", g.map("Mul", y, g.map("Sigmoid", y)), project(g, x, width))
    elif g.chance(0.6):
        y = g.map("Add", y, g.normal(width))
    return g.map("Add", project(g, y, static(shape[-1])), x) if g.chance(0.3) else y


def matmul(g: Grower, x: str) -> str:
    """Of two tensors that vary, so that K and the columns may be dynamic too."""
    shape = g.shapes[x]
    if len(shape) < 2:
        raise Unfit
    if g.chance(0.5):
        other = g.transpose(x, *range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
    else:
        other = g.input(*g.pick((), shape[:-2]), shape[-1], g.extent(*WIDTHS, dynamic=0.3))
    y = g.add("MatMul", x, other, shape=(*shape[:-1], g.shapes[other][-1]), depth=shape[-1])
    return g.map("Mul", y, g.constant(g.span(shape[-1])[1] ** -0.5 if g.span(shape[-1])[1] else 1.0))
