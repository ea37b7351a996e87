"""Reductions over whole axes, and softmax."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from buildsys.frontend.builder import Builder, broadcast_load, number, replaced
from buildsys.frontend.call import Call, operator
from buildsys.frontend.operators.elementwise import log1p
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import flatten
from buildsys.ir.scalar import Load, Scalar, Value, apply, cast, integer, literal, load, select
from buildsys.ir.symbolic import Shape, minimum, product
from buildsys.ir.tensor import Reduce


def is_nan(x: Scalar) -> Scalar:
    return apply("is_nan", x) if x.dtype.is_float else literal(False, DType.BOOL)


def reduce_over(
    graph: Builder,
    combiner: str,
    x: Value,
    axes: Iterable[int],
    element: Callable[[Shape], Scalar] | None = None,
    keep: bool = True,
    dtype: DType | None = None,
) -> Value:
    """Reduces `element`, a function of the coordinates of `x`; by default `x` itself."""
    reduced, every = sorted(set(axes)), range(len(x.shape))
    kept = [axis for axis in every if keep or axis not in reduced]

    def body(at: Shape, inner: Shape) -> Scalar:
        source = tuple(inner[reduced.index(axis)] if axis in reduced else at[kept.index(axis)] for axis in every)
        return element(source) if element else load(x, source)

    shape = [1 if axis in reduced else x.shape[axis] for axis in kept]
    return graph.reduce(combiner, shape, [x.shape[axis] for axis in reduced], body, dtype)


def mean_over(
    graph: Builder,
    x: Value,
    axes: Iterable[int],
    element: Callable[[Shape], Scalar] | None = None,
    keep: bool = True,
    dtype: DType | None = None,
) -> Value:
    axes = set(axes)
    summed = reduce_over(graph, "add", x, axes, element, keep)
    count = number(product(x.shape[axis] for axis in axes), summed.dtype)
    return graph.elementwise(lambda total: total / count, summed, dtype=dtype)


def _unchanged(x: Scalar) -> Scalar:
    return x


def _in_floats(operation: str, x: Scalar) -> Scalar:
    return apply(operation, x if x.dtype.is_float else cast(x, DType.FLOAT64))


# The combiner, what is applied before it, and what after.
_REDUCTIONS: dict[str, tuple[str, Callable[[Scalar], Scalar], str | None]] = {
    "ReduceSum": ("add", _unchanged, None),
    "ReduceProd": ("mul", _unchanged, None),
    "ReduceMax": ("max", _unchanged, None),
    "ReduceMin": ("min", _unchanged, None),
    "ReduceL1": ("add", lambda x: apply("abs", x), None),
    "ReduceL2": ("add", lambda x: x * x, "sqrt"),
    "ReduceSumSquare": ("add", lambda x: x * x, None),
    "ReduceLogSum": ("add", _unchanged, "log"),
}


def _reduced_axes(graph: Builder, call: Call) -> list[int]:
    rank, none_means_none = len(call[0].shape), call.get("noop_with_empty_axes")
    return call.axes(graph, 1, rank) or ([] if none_means_none else list(range(rank)))


@operator(*_REDUCTIONS)
def reduction(graph: Builder, call: Call) -> Value:
    x, (combiner, before, after) = call[0], _REDUCTIONS[call.operator]
    axes, keep = _reduced_axes(graph, call), call.get("keepdims")
    result = reduce_over(graph, combiner, x, axes, lambda at: before(load(x, at)), keep, None if after else x.dtype)
    if after is None:
        return result
    return graph.elementwise(lambda total: cast(_in_floats(after, total), total.dtype), result, dtype=x.dtype)


@operator("ReduceMean")
def reduce_mean(graph: Builder, call: Call) -> Value:
    return mean_over(graph, call[0], _reduced_axes(graph, call), None, call.get("keepdims"), call[0].dtype)


@operator("ReduceLogSumExp")
def reduce_log_sum_exp(graph: Builder, call: Call) -> Value:
    x, axes, dtype = call[0], _reduced_axes(graph, call), call[0].dtype
    x = x if dtype.is_float else graph.convert(x, DType.FLOAT64)
    largest = reduce_over(graph, "max", x, axes)
    shift = graph.elementwise(lambda top: select(apply("less", apply("abs", top), math.inf), top, 0), largest)
    summed = reduce_over(graph, "add", x, axes, lambda at: apply("exp", load(x, at) - broadcast_load(shift, at)))
    result = graph.elementwise(
        lambda total, top: cast(apply("log", total) + top, dtype.arithmetic), summed, shift, dtype=dtype
    )
    if call.get("keepdims"):
        return result
    return graph.reshape(result, [extent for axis, extent in enumerate(x.shape) if axis not in axes])


def position_of_extreme(graph: Builder, x: Value, axes: list[int], combiner: str, last: bool, keep: bool) -> Value:
    """The offset within `axes` of the largest or smallest element. A NaN counts as that."""
    extreme, extents = reduce_over(graph, combiner, x, axes), [x.shape[axis] for axis in axes]

    def candidate(at: Shape) -> Scalar:
        found = apply("or", apply("equal", load(x, at), broadcast_load(extreme, at)), is_nan(load(x, at)))
        offset = integer(flatten([at[axis] for axis in axes], extents))
        return select(found, offset, 0 if last else integer(product(extents)))

    return reduce_over(graph, "max" if last else "min", x, axes, candidate, keep)


@operator("ArgMax", "ArgMin")
def arg_extreme(graph: Builder, call: Call) -> Value:
    x = call[0]
    axis = call.axis(len(x.shape))
    others = product(replaced(x.shape, axis))
    graph.require(x.shape[axis] - minimum(others, 1), f"the reduced extent {x.shape[axis]} must not be zero")
    combiner = call.operator[3:].lower()
    return position_of_extreme(graph, x, [axis], combiner, call.get("select_last_index"), call.get("keepdims"))


def softmax_axes(call: Call) -> list[int]:
    """Before opset 13 the input counts as a matrix, split at `axis`."""
    axis = call.axis(len(call[0].shape), -1)
    return [axis] if call.opset >= 13 else list(range(axis, len(call[0].shape)))


def softmax(graph: Builder, x: Value, axes: list[int], dtype: DType | None = None) -> Value:
    largest = reduce_over(graph, "max", x, axes)
    weights = graph.elementwise(lambda element, top: apply("exp", element - top), x, largest)
    summed = reduce_over(graph, "add", weights, axes)
    return graph.elementwise(lambda weight, total: weight / total, weights, summed, dtype=dtype)


@operator("Softmax")
def softmax_operator(graph: Builder, call: Call) -> Value:
    return softmax(graph, call[0], softmax_axes(call), call[0].dtype)


@operator("LogSoftmax")
def log_softmax(graph: Builder, call: Call) -> Value:
    x, axes = call[0], softmax_axes(call)
    shifted = graph.elementwise(lambda element, top: element - top, x, reduce_over(graph, "max", x, axes))
    # The largest element's term is 1. Summed apart from the others, it does not swallow them.
    is_top = graph.elementwise(lambda element: apply("equal", element, 0), shifted)
    ties = reduce_over(graph, "add", x, axes, lambda at: cast(load(is_top, at), shifted.dtype))
    rest = reduce_over(graph, "add", x, axes, lambda at: select(load(is_top, at), 0, apply("exp", load(shifted, at))))
    logarithm = graph.elementwise(lambda count, others: log1p(count - 1 + others), ties, rest)
    return graph.elementwise(lambda element, total: element - total, shifted, logarithm, dtype=x.dtype)


@operator("Log")
def log_operator(graph: Builder, call: Call) -> Value:
    x, node = call[0], graph.known.producers.get(call[0])
    is_sum = isinstance(node, Reduce) and node.combiner == "add"
    term = node.bodies[0] if node and is_sum else None
    if node is None or not isinstance(term, Load) or graph.known.operation(term.value) != "exp":
        return graph.elementwise(lambda element: apply("log", element), x, dtype=x.dtype)
    # LogSoftmax spelled out, as in its function body. Its terms of 1 are summed apart, for the same reason.
    is_one = apply("equal", term, 1)
    ones = graph.reduce("add", x.shape, node.inner_extents, lambda at, inner: cast(is_one, term.dtype))
    rest = graph.reduce("add", x.shape, node.inner_extents, lambda at, inner: select(is_one, 0, term))

    def logarithm(count: Scalar, others: Scalar) -> Scalar:
        return select(apply("equal", count, 0), apply("log", others), log1p(count - 1 + others))

    return graph.elementwise(logarithm, ones, rest, dtype=x.dtype)


@operator("Hardmax")
def hardmax(graph: Builder, call: Call) -> Value:
    x, axes = call[0], softmax_axes(call)
    first = position_of_extreme(graph, x, axes, "max", last=False, keep=True)

    def body(at: Shape) -> Scalar:
        offset = flatten([at[axis] for axis in axes], [x.shape[axis] for axis in axes])
        return cast(apply("equal", broadcast_load(first, at), integer(offset)), x.dtype.arithmetic)

    return graph.map(x.shape, body, x.dtype)
