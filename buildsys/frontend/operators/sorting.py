"""Stable sorting along an axis. Short runs are sorted by counting, and then merged in pairs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from buildsys.frontend.builder import Builder, replaced
from buildsys.frontend.call import Call, operator
from buildsys.frontend.operators.reductions import is_nan
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, holds, integer, load, select
from buildsys.ir.symbolic import Index, Shape, bounds, ceil_divide, minimum

# Whether, in the row with these other coordinates, the element at one position goes before that at another.
Order: TypeAlias = Callable[[Shape, Scalar, Scalar], Scalar]

_LONGEST = 1 << 45  # The runtime refuses a tensor of more positions than this.
_LONGEST_COUNTED = 1024
_RUN, _SHORT_RUN = 128, 32
_MANY_COMPARISONS = 1 << 25
_FEWEST_CHUNKS = 16  # for each element that is wanted


def last_where(test: Callable[[Scalar], Scalar], low: Scalar, high: Scalar, most_steps: int) -> Scalar:
    """A binary search for the last number up to `high` that passes `test`; `low` passes without being asked."""
    for bit in reversed(range(min(most_steps, _LONGEST).bit_length())):
        candidate = low + 2**bit
        low = select(apply("and", apply("less_equal", candidate, high), test(candidate)), candidate, low)
    return low


def sorted_positions(graph: Builder, x: Value, axis: int, count: Index, descending: bool = False) -> Value:
    """The positions of the first `count` elements in order. NaN counts as largest; ties keep their order."""
    extent, rows = x.shape[axis], replaced(x.shape, axis)
    typical = graph.typical(extent)
    # Counting compares all pairs of a run. For few and short rows, that still costs less than more launches do.
    is_costly = graph.typical(x.size) * (_RUN if typical > _LONGEST_COUNTED else typical) > _MANY_COMPARISONS
    is_few = isinstance(count, int) and 0 < count * _FEWEST_CHUNKS <= typical
    if is_few and (typical > _LONGEST_COUNTED or is_costly) and x.dtype is not DType.BOOL:
        return _first_by_chunks(graph, x, axis, count, descending)

    def precedes(row: Shape, first: Scalar, second: Scalar) -> Scalar:
        a, b = (load(x, (*row[:axis], position, *row[axis:])) for position in (first, second))
        a, b = (b, a) if descending else (a, b)
        not_after = apply("or", apply("less_equal", a, b), is_nan(b))
        not_before = apply("or", apply("less_equal", b, a), is_nan(a))
        return select(apply("less", first, second), not_after, apply("not", not_before))

    run = extent if typical <= _LONGEST_COUNTED else _RUN
    run = _SHORT_RUN if is_costly and typical > 2 * _SHORT_RUN else run
    runs = _sorted_runs(graph, rows, extent, run, count, precedes)
    while run != extent and bounds(run)[1] < min(bounds(extent)[1], _LONGEST):
        run *= 2
        runs = _merged(graph, runs, ceil_divide(extent, run), minimum(run, count), precedes)
    shape = replaced(x.shape, axis, count)
    return graph.map(shape, lambda at: load(runs, (*replaced(at, axis), 0, at[axis])) - 1)


def _first_by_chunks(graph: Builder, x: Value, axis: int, count: Index, descending: bool) -> Value:
    """The first `count` elements lie in the `count` chunks whose own first come first, so only those are sorted."""
    extent = x.shape[axis]
    length = 2 ** round(math.log2(graph.typical(extent) / graph.typical(count)) / 2)
    last = x.dtype.lowest if descending else math.nan if x.dtype.is_float else x.dtype.highest

    def element(at: Shape, position: Scalar) -> Scalar:
        inside = apply("less", position, integer(extent))
        return select(inside, load(x, replaced(at, axis, position)), last)

    chunks = replaced(x.shape, axis, ceil_divide(extent, length))

    def over_chunks(combiner: str, term: Callable[[Scalar], Scalar]) -> Value:
        return graph.reduce(
            combiner, chunks, [length], lambda at, k: term(element(at, integer(at[axis] * length + k[0])))
        )

    if descending or not x.dtype.is_float:
        firsts = over_chunks("max" if descending else "min", lambda each: each)
    else:  # A NaN would win a minimum, but comes first only in a chunk that has nothing else.
        least = over_chunks("min", lambda each: select(is_nan(each), math.inf, each))
        numbers = over_chunks("add", lambda each: cast(apply("not", is_nan(each)), DType.INT32))
        firsts = graph.elementwise(lambda low, found: select(apply("less", 0, found), low, math.nan), least, numbers)
    kept = minimum(count, chunks[axis])
    best = sorted_positions(graph, firsts, axis, kept, descending)
    order = sorted_positions(graph, best, axis, kept)  # so that ties still go to the earlier element

    def position(at: Shape, place: Scalar) -> Scalar:
        chunk: Scalar = load(best, replaced(at, axis, load(order, replaced(at, axis, place / length))))
        return apply("add", chunk * length, apply("rem", place, length))

    candidates = graph.map(
        replaced(x.shape, axis, kept * length), lambda at: element(at, position(at, integer(at[axis])))
    )
    places = sorted_positions(graph, candidates, axis, count, descending)
    return graph.map(places.shape, lambda at: position(at, load(places, at)))


def _sorted_runs(graph: Builder, rows: Shape, extent: Index, run: Index, count: Index, precedes: Order) -> Value:
    """[rows..., run, place] holds a position plus one. Zero, which is also what lies outside, ends a run."""
    runs = 1 if run == extent else ceil_divide(extent, run)

    def earlier(at: Shape, inner: Shape) -> Scalar:
        other, own = at[-2] * run + inner[0], at[-2] * run + at[-1]
        return cast(
            apply("and", holds(extent - 1 - other), precedes(at[:-2], integer(other), integer(own))), DType.INT32
        )

    ranks = graph.reduce("add", (*rows, runs, run), [run], earlier)

    def holder(at: Shape, inner: Shape) -> Scalar:
        position = at[-2] * run + inner[0]
        has_rank = apply("equal", cast(load(ranks, (*at[:-1], inner[0])), DType.INT64), integer(at[-1]))
        return select(apply("and", holds(extent - 1 - position), has_rank), integer(position + 1), 0)

    return graph.reduce("add", (*rows, runs, minimum(run, count)), [run], holder)


def _merged(graph: Builder, runs: Value, count: Index, length: Index, precedes: Order) -> Value:
    """Each place of a merged run finds by itself how many of the places before it the first run fills."""

    def body(at: Shape) -> Scalar:
        row, place = at[:-2], integer(at[-1])

        def entry(side: int, offset: Scalar) -> Scalar:
            return load(runs, (*row, 2 * at[-2] + side, offset))

        def goes_first(a: Scalar, b: Scalar) -> Scalar:
            return apply("and", apply("less", 0, a), apply("or", apply("equal", b, 0), precedes(row, a - 1, b - 1)))

        def fits(taken: Scalar) -> Scalar:
            return goes_first(entry(0, taken - 1), entry(1, place - taken))

        taken = last_where(fits, integer(0), place, bounds(runs.shape[-1])[1])
        a, b = entry(0, taken), entry(1, place - taken)
        return select(goes_first(a, b), a, b)

    return graph.map((*runs.shape[:-2], count, length), body)


@operator("TopK")
def top_k(graph: Builder, call: Call) -> list[Value]:
    x, counts = call[0], call.integers(graph, "k", 1) or []
    axis = call.axis(len(x.shape))
    call.accept("sorted")  # sorted is one of the orders that it allows
    expect(len(counts) == 1, "k must have one element")
    graph.require(x.shape[axis] - counts[0], f"k ({counts[0]}) must not exceed the extent {x.shape[axis]}")
    positions = sorted_positions(graph, x, axis, counts[0], call.get("largest", 1))
    return [graph.view(x, positions.shape, lambda at: replaced(at, axis, load(positions, at))), positions]
