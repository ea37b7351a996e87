"""Indexed writes, turned round: each element of the result looks for the updates that name it.

So no two threads write one place, and repeated indices combine in the same order on every run. Where few
elements change, their places are given too, so that a pass can have only those written.
"""

from __future__ import annotations

from buildsys.frontend.builder import Builder, Indices, broadcast_indices, broadcast_load, replaced
from buildsys.frontend.call import Call, operator
from buildsys.frontend.knowledge import Source
from buildsys.frontend.operators.gathers import checked_index, index_depth, require_within
from buildsys.frontend.operators.scans import scan
from buildsys.frontend.operators.sorting import last_where, sorted_positions
from buildsys.frontend.operators.windows import declared_windows
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates, coordinates_in, flatten
from buildsys.ir.operations import identity_of
from buildsys.ir.scalar import (
    Scalar,
    Value,
    apply,
    as_index,
    cast,
    holds,
    inside,
    integer,
    literal,
    load,
    require,
    select,
)
from buildsys.ir.symbolic import Index, Shape, bounds, product

_MOST_COMPARISONS = 1 << 24  # beyond this, sorting the updates is cheaper than having every element scan them


def _last_update(graph: Builder, shape: Shape, axis: int, targets: Value, is_sorted: bool) -> Value:
    """For each place, the position of the last update that names it, or -1."""
    count = targets.shape[axis]

    def names(at: Shape, position: Scalar, test: str = "equal") -> Scalar:
        return apply(test, load(targets, replaced(at, axis, position)), integer(at[axis] + 1))

    def scanned(at: Shape, inner: Shape) -> Scalar:
        return select(names(at, integer(inner[0])), integer(inner[0]), -1)

    def searched(at: Shape) -> Scalar:
        found = last_where(lambda n: names(at, n, "less_equal"), integer(-1), integer(count - 1), bounds(count)[1])
        return select(names(at, found), found, -1)

    shape = replaced(targets.shape, axis, shape[axis])
    return graph.map(shape, searched) if is_sorted else graph.reduce("max", shape, [count], scanned)


def _gathered(graph: Builder, x: Value, axis: int, positions: Value) -> Value:
    return graph.view(x, x.shape, lambda at: replaced(at, axis, broadcast_load(positions, at)))


def _mean(total: Scalar, count: Scalar) -> Scalar:
    """Integers round down."""
    count = cast(count, total.dtype)
    if total.dtype.is_float:
        return total / count
    return total / count - cast(apply("less", apply("rem", total, count), 0), total.dtype)


def scatter(graph: Builder, x: Value, axis: int, targets: Value, updates: Value, combiner: str) -> Value:
    """`targets` holds each update's place on `axis` plus one, or zero for none. It broadcasts to `updates`."""
    if combiner == "mean":
        ones = [graph.map(each.shape, lambda at: literal(1, DType.INT64)) for each in (x, updates)]
        counts = scatter(graph, ones[0], axis, targets, ones[1], "add")
        summed = scatter(graph, graph.convert(x, x.dtype.arithmetic), axis, targets, updates, "add")
        return graph.elementwise(_mean, summed, counts, dtype=x.dtype)
    if x.dtype is DType.BOOL:
        combiner = {"add": "max", "mul": "min"}.get(combiner, combiner)
    count = targets.shape[axis]
    is_sorted = graph.typical(count * x.shape[axis]) > _MOST_COMPARISONS
    if is_sorted:
        order = sorted_positions(graph, targets, axis, count)
        targets, updates = _gathered(graph, targets, axis, order), _gathered(graph, updates, axis, order)
        updates = updates if combiner == "none" else scan(graph, updates, axis, combiner, targets)
    elif combiner != "none":

        def share(at: Shape, inner: Shape) -> Scalar:
            source = replaced(at, axis, inner[0])
            named = apply("equal", broadcast_load(targets, source), integer(at[axis] + 1))
            return select(named, load(updates, source), identity_of(combiner, x.dtype))

        combined = graph.reduce(combiner, x.shape, [count], share)
        return graph.elementwise(lambda old, new: apply(combiner, old, new), x, combined, dtype=x.dtype)
    last = _last_update(graph, x.shape, axis, targets, is_sorted)

    def body(at: Shape) -> Scalar:
        position = load(last, broadcast_indices(last.shape, at))
        old, new = load(x, at), load(updates, replaced(at, axis, position))
        return select(apply("less", position, 0), old, new if combiner == "none" else apply(combiner, old, new))

    return graph.map(x.shape, body, x.dtype)


def _last_targets(graph: Builder, targets: Value, axis: int) -> Value:
    """Each update's place, counted from zero; or -1 if a later update along `axis` names it too."""

    def is_repeated(at: Shape, inner: Shape) -> Scalar:
        is_same = apply("equal", load(targets, replaced(at, axis, inner[0])), load(targets, at))
        return cast(apply("and", holds(inner[0] - at[axis] - 1), is_same), DType.INT64)

    repeated = graph.reduce("max", targets.shape, [targets.shape[axis]], is_repeated)
    return graph.elementwise(lambda target, later: select(apply("less", 0, later), -1, target - 1), targets, repeated)


def _may_write_in_place(graph: Builder, call: Call, count: Index) -> bool:
    return _combiner(call) == "none" and graph.typical(count * count) <= _MOST_COMPARISONS


def _combiner(call: Call) -> str:
    return str(call.choice("reduction", "none", "add", "mul", "min", "max", "mean"))


@operator("Scatter", "ScatterElements")
def scatter_elements(graph: Builder, call: Call) -> Value:
    x, indices, updates = call.values
    axis = call.axis(len(x.shape))
    require_within(graph, indices, x, axis)
    graph.agree_shapes(indices.shape, updates.shape, "the extents of the indices and of the updates")
    targets = graph.map(indices.shape, lambda at: checked_index(graph, indices, at, x.shape[axis]) + 1)
    full = replaced(x.shape, axis, indices.shape[axis])
    padded_targets, padded_updates = (graph.view(each, full, lambda at: at) for each in (targets, updates))
    result = scatter(graph, x, axis, padded_targets, padded_updates, _combiner(call))
    if not _may_write_in_place(graph, call, indices.shape[axis]):
        return result
    return graph.offer_in_place(
        result, x, updates, lambda at: replaced(at, axis, load(_last_targets(graph, targets, axis), at))
    )


def _scatter_rows(graph: Builder, x: Value, depth: int, targets: Value, updates: Value, combiner: str) -> Value:
    """`targets` counts through the first `depth` axes of `x`."""
    width = product(x.shape[depth:])
    rows = graph.reshape(x, [product(x.shape[:depth]), width])
    targets, updates = graph.reshape(targets, [targets.size, 1]), graph.reshape(updates, [targets.size, width])
    return graph.reshape(scatter(graph, rows, 0, targets, updates, combiner), x.shape)


def _corner_of_box(graph: Builder, indices: Value, extents: Shape) -> Shape | None:
    """Where the updates start, if they fill a box. That is how PyTorch spells an assignment to a slice."""
    if len(indices.shape) != len(extents) + 1 or not extents or graph.known.source(indices) is Source.DATA:
        return None
    at = coordinates(indices.shape[:-1])
    found = [as_index(checked_index(graph, indices, (*at, axis), extent)) for axis, extent in enumerate(extents)]
    corner = tuple(index - own for index, own in zip(found, at, strict=True) if index is not None)
    return corner if len(corner) == len(at) and not any(map(coordinates_in, corner)) else None


@operator("ScatterND")
def scatter_nd(graph: Builder, call: Call) -> Value:
    x, indices, updates = call.values
    depth = index_depth(indices, len(x.shape))
    graph.agree_shapes(updates.shape, indices.shape[:-1] + x.shape[depth:], "the updates' extents and those indexed")
    if _combiner(call) == "none" and (corner := _corner_of_box(graph, indices, x.shape[:depth])) is not None:

        def element(at: Shape) -> Scalar:
            within = (*(index - start for index, start in zip(at, corner, strict=False)), *at[depth:])
            return select(inside(within, updates.shape), load(updates, within), load(x, at))

        def in_place(at: Shape) -> Indices:
            rows = graph.map(updates.shape[:1], lambda row: integer(row[0] + corner[0]))
            return (load(rows, at[:1]), *(i + n for i, n in zip(at[1:], corner[1:], strict=False)), *at[depth:])

        return graph.offer_in_place(graph.map(x.shape, element, x.dtype), x, updates, in_place)

    def target(at: Shape) -> Scalar:
        offset = integer(0)
        for axis, extent in enumerate(x.shape[:depth]):
            offset = offset * integer(extent) + checked_index(graph, indices, (*at, axis), extent)
        return offset + 1

    def place(at: Shape) -> Indices:
        rows, which = _last_targets(graph, graph.reshape(targets, [targets.size]), 0), at[: len(targets.shape)]

        def digit(axis: int) -> Scalar:
            step, extent = integer(product(x.shape[axis + 1 : depth])), integer(x.shape[axis])
            index = graph.elementwise(lambda n: select(apply("less", n, 0), n, apply("rem", n / step, extent)), rows)
            return load(index, [flatten(which, targets.shape)])

        return (*map(digit, range(depth)), *at[len(which) :])

    targets = graph.map(indices.shape[:-1], target)
    result = _scatter_rows(graph, x, depth, targets, updates, _combiner(call))
    return graph.offer_in_place(result, x, updates, place) if _may_write_in_place(graph, call, targets.size) else result


@operator("MaxUnpool")
def max_unpool(graph: Builder, call: Call) -> Value:
    x, indices, asked = call[0], call[1], call.optional(2)
    graph.agree_shapes(x.shape, indices.shape, "the extents of the input and of the indices")
    windows = zip(x.shape[2:], declared_windows(call, call.need("kernel_shape")), strict=True)
    shape = (*x.shape[:2], *((n - 1) * w.stride + w.span - w.before - w.after for n, w in windows))
    shape = shape if asked is None else tuple(graph.integers(asked, "output_shape"))
    zeros = graph.map(shape, lambda at: literal(0, x.dtype), x.dtype)
    targets = graph.map(x.shape, lambda at: checked_index(graph, indices, at, zeros.size) + 1)
    return _scatter_rows(graph, zeros, len(shape), targets, x, "none")


@operator("TensorScatter", low_bit=True)
def tensor_scatter(graph: Builder, call: Call) -> Value:
    cache, update, starts = call[0], call[1], call.optional(2)
    axis, wraps = call.axis(len(cache.shape)), call.choice("mode", "linear", "circular") == "circular"
    expect(axis > 0, "axis must not be the batch axis")
    graph.agree_shapes(replaced(cache.shape, axis), replaced(update.shape, axis), "the cache's and update's extents")
    graph.require(cache.shape[axis] - update.shape[axis], "the update must not be longer than the cache")
    graph.agree_shapes(starts.shape if starts else cache.shape[:1], cache.shape[:1], "write_indices and the batch")
    room, length = integer(cache.shape[axis]), integer(update.shape[axis])

    def first(batch: Index) -> Scalar:
        start = integer(0) if starts is None else load(starts, [batch])
        if wraps:
            return apply("rem", start, room)
        return require(start, apply("and", apply("less_equal", 0, start), apply("less_equal", start, room - length)))

    def within(position: Scalar) -> Scalar:
        return apply("rem", position + room, room) if wraps else position

    def body(at: Shape) -> Scalar:
        offset = within(integer(at[axis]) - first(at[0]))
        is_new = apply("and", apply("less_equal", 0, offset), apply("less", offset, length))
        return select(is_new, load(update, replaced(at, axis, offset)), load(cache, at))

    def place(at: Shape) -> Indices:
        rows = graph.map((cache.shape[0], update.shape[axis]), lambda at: within(first(at[0]) + integer(at[1])))
        return replaced(at, axis, load(rows, (at[0], at[axis])))

    result = graph.offer_in_place(graph.map(cache.shape, body, cache.dtype), cache, update, place)
    return graph.typed(result, graph.type(cache))
