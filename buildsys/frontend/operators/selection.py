"""Operators whose result has as many elements as the data decides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from buildsys.frontend.builder import Builder, replaced
from buildsys.frontend.call import Call, Operand, operator, tensor
from buildsys.frontend.knowledge import Source
from buildsys.frontend.loops import Iteration, loop
from buildsys.frontend.operators.generators import only_element, only_integer
from buildsys.frontend.operators.movement import stack
from buildsys.frontend.operators.reductions import is_nan, position_of_extreme
from buildsys.frontend.operators.scans import scan
from buildsys.frontend.operators.scatters import scatter
from buildsys.frontend.operators.sorting import last_where, sorted_positions
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import row_major_strides
from buildsys.ir.scalar import Scalar, Value, apply, cast, holds, integer, literal, load, require, select
from buildsys.ir.symbolic import LARGEST_DIMENSION, Index, Shape, bounds, maximum, minimum, product


def true_positions(graph: Builder, mask: Value) -> Value:
    """The row-major offsets of the elements that are not zero."""
    if mask not in graph.region.selections:
        size = mask.size
        graph.require(LARGEST_DIMENSION - size, f"it can select among at most {LARGEST_DIMENSION} elements")
        ones = graph.elementwise(lambda x: cast(cast(x, DType.BOOL), DType.INT32), graph.reshape(mask, [size]))
        counts = scan(graph, ones, 0, "add")

        def position(at: Shape) -> Scalar:
            def is_before(offset: Scalar) -> Scalar:
                return apply("less_equal", cast(load(counts, [offset]), DType.INT64), integer(at[0]))

            most = min(bounds(size)[1], LARGEST_DIMENSION)
            return last_where(is_before, integer(-1), integer(size - 1), most) + 1

        graph.region.selections[mask] = graph.map([graph.measure(load(counts, [size - 1]), size)], position)
    return graph.region.selections[mask]


def _coordinate(offset: Scalar, shape: Shape, axis: int) -> Scalar:
    return apply("rem", offset / integer(row_major_strides(shape)[axis]), integer(shape[axis]))


@operator("NonZero")
def non_zero(graph: Builder, call: Call) -> Value:
    x, offsets = call[0], true_positions(graph, call[0])
    if not x.shape:
        return graph.map((0, offsets.size), lambda at: integer(0))
    return stack(
        graph,
        [graph.elementwise(partial(_coordinate, shape=x.shape, axis=axis), offsets) for axis in range(len(x.shape))],
        0,
    )


def _picked(graph: Builder, x: Value, positions: Value, axis: int = 0) -> Value:
    shape = replaced(x.shape, axis, positions.size)
    return graph.view(x, shape, lambda at: replaced(at, axis, load(positions, [at[axis]])))


def _along_axis(graph: Builder, call: Call) -> tuple[Value, int]:
    x = call[0]
    return (graph.reshape(x, [x.size]), 0) if call.get("axis") is None else (x, call.axis(len(x.shape)))


@operator("Compress")
def compress(graph: Builder, call: Call) -> Value:
    x, axis = _along_axis(graph, call)
    extent = integer(x.shape[axis])
    checked = graph.elementwise(lambda at: require(at, apply("less", at, extent)), true_positions(graph, call[1]))
    return _picked(graph, x, checked, axis)


def _differs(a: Scalar, b: Scalar) -> Scalar:
    return apply("not", apply("or", apply("equal", a, b), apply("and", is_nan(a), is_nan(b))))


def _slice_ranks(graph: Builder, x: Value, axis: int) -> Value:
    """For each slice along `axis`, how many others come before it in dictionary order."""
    count, width = x.shape[axis], product(replaced(x.shape, axis))
    rows = graph.reshape(graph.transpose(x, [axis, *replaced(range(len(x.shape)), axis)]), (count, width))

    def place(at: Shape, inner: Shape) -> Scalar:
        return select(_differs(*(load(rows, (row, *inner)) for row in at)), integer(inner[0]), integer(width))

    first = graph.reduce("min", (count, count), [width], place)

    def is_earlier(at: Shape, inner: Shape) -> Scalar:
        other, own = (load(rows, (row, load(first, (*at, *inner)))) for row in (*inner, *at))
        return cast(apply("or", apply("less", other, own), is_nan(own)), DType.INT64)

    return graph.reduce("add", [count], [count], is_earlier)


def _inverted(graph: Builder, permutation: Value, values: Value) -> Value:
    """`result[permutation[i]] = values[i]`"""
    return scatter(graph, values, 0, graph.elementwise(lambda place: place + 1, permutation), values, "none")


@operator("Unique")
def unique(graph: Builder, call: Call) -> list[Value]:
    x, axis = _along_axis(graph, call)
    keys, size = x if len(x.shape) == 1 else _slice_ranks(graph, x, axis), x.shape[axis]
    order = sorted_positions(graph, keys, 0, size)
    keys = _picked(graph, keys, order)
    is_new = graph.map([size], lambda at: apply("or", holds(-at[0]), _differs(load(keys, at), load(keys, [at[0] - 1]))))
    starts = true_positions(graph, is_new)
    groups = graph.elementwise(lambda count: count - 1, scan(graph, graph.convert(is_new, DType.INT64), 0, "add"))

    def length(at: Shape) -> Scalar:
        return select(holds(starts.size - 2 - at[0]), load(starts, [at[0] + 1]), integer(size)) - load(starts, at)

    firsts, inverse, counts = (
        _picked(graph, order, starts),
        _inverted(graph, order, groups),
        graph.map(starts.shape, length),
    )
    if not call.get("sorted"):
        by_arrival = sorted_positions(graph, firsts, 0, starts.size)
        places = _inverted(graph, by_arrival, graph.map(starts.shape, lambda at: integer(at[0])))
        firsts, counts = _picked(graph, firsts, by_arrival), _picked(graph, counts, by_arrival)
        inverse = _picked(graph, places, inverse)
    return [_picked(graph, x, firsts, axis), firsts, inverse, counts]


def _overlap(boxes: Value, batch: Index, first: Scalar, second: Scalar, is_centred: bool) -> Scalar:
    """The intersection of two boxes over their union."""

    def edges(box: Scalar, axis: int) -> tuple[Scalar, Scalar]:
        a, b = (load(boxes, (batch, box, axis + corner)) for corner in (0, 2))
        return (a - b / 2, a + b / 2) if is_centred else (apply("min", a, b), apply("max", a, b))

    shared = first_area = second_area = literal(1, boxes.dtype)
    for axis in (0, 1):
        (low, high), (other_low, other_high) = edges(first, axis), edges(second, axis)
        shared *= apply("max", apply("min", high, other_high) - apply("max", low, other_low), 0)
        first_area, second_area = first_area * (high - low), second_area * (other_high - other_low)
    return shared / (first_area + second_area - shared)


@operator("NonMaxSuppression")
def non_max_suppression(graph: Builder, call: Call) -> Value:
    """Each round takes every class's best box and strikes out those that overlap it."""
    boxes, scores, is_centred = call[0], call[1], call.get("center_point_box")
    most, overlap, least = call.optional(2), call.optional(3), call.optional(4)
    expect(len(scores.shape) == 3, "the scores must have 3 axes")
    graph.agree_shapes(boxes.shape, (scores.shape[0], scores.shape[2], 4), "the extents of the boxes and the scores")
    rounds = scores.shape[2]
    if most is None or graph.known.source(most) is not Source.DATA:
        rounds = minimum(rounds, maximum(only_integer(graph, most, "max_output_boxes_per_class"), 0) if most else 0)

    def eligible(score: Scalar) -> Scalar:
        return select(apply("less", only_element(least) if least else -math.inf, score), score, -math.inf)

    def take_best(number: Index, state: Sequence[Operand]) -> Iteration:
        left = tensor(state[0])
        best = position_of_extreme(graph, left, [2], "max", last=False, keep=False)

        def taken(at: Shape) -> Scalar:
            exists = apply("less", -math.inf, load(left, (*at, load(best, at))))
            is_wanted = apply("less", integer(number), only_element(most) if most else integer(0))
            return select(apply("and", exists, is_wanted), load(best, at) + 1, 0)

        def surviving(at: Shape) -> Scalar:
            box, chosen = integer(at[2]), load(best, at[:2])
            limit = only_element(overlap) if overlap else 0.0
            is_near = apply("less", limit, _overlap(boxes, at[0], box, chosen, is_centred))
            return select(apply("or", is_near, apply("equal", box, chosen)), -math.inf, load(left, at))

        winners = graph.map(best.shape, taken)
        last = graph.reduce("max", (), winners.shape, lambda at, inner: load(winners, inner))
        return Iteration([graph.map(left.shape, surviving)], [winners], apply("less", 0, load(last, ())))

    table = graph.transpose(loop(graph, rounds, [graph.elementwise(eligible, scores)], take_best)[1], [1, 2, 0])
    offsets, flat = true_positions(graph, table), graph.reshape(table, [table.size])
    columns = [graph.elementwise(partial(_coordinate, shape=table.shape, axis=axis), offsets) for axis in (0, 1)]
    return stack(graph, [*columns, graph.elementwise(lambda offset: load(flat, [offset]) - 1, offsets)], 1)
