"""Running sums and products, as a few levels of short reductions."""

from __future__ import annotations

from buildsys.frontend.builder import Builder, broadcast_load, replaced
from buildsys.frontend.call import Call, normal_axis, operator
from buildsys.frontend.refusal import expect
from buildsys.ir.indexing import coordinates
from buildsys.ir.operations import identity_of
from buildsys.ir.scalar import Scalar, Value, apply, cast, holds, integer, is_literal, load, select
from buildsys.ir.symbolic import Shape, bounds, ceil_divide, minimum

_RADIX = 32
_MOST_LEVELS = 4
# From this many elements on, passes over memory cost more than launches, and a scan goes by blocks.
_MANY_ELEMENTS, _BLOCK = 1 << 18, 8


def scan(graph: Builder, x: Value, axis: int, combiner: str, segments: Value | None = None) -> Value:
    """The inclusive prefixes. With `segments`, which is sorted along the axis, they restart where it changes.

    After a level, each element has combined the `_RADIX` times longer stretch that ends at it.
    """
    extent, identity = x.shape[axis], identity_of(combiner, x.dtype)
    if segments is None and graph.typical(x.size) >= _MANY_ELEMENTS and graph.typical(extent) > 2 * _BLOCK:
        return _scan_by_blocks(graph, x, axis, combiner)

    def level(x: Value, stride: int, is_last: bool) -> Value:
        def body(at: Shape, inner: Shape) -> Scalar:
            source = replaced(at, axis, at[axis] - inner[0] * stride)
            counts = holds(source[axis])
            if segments is not None:
                same = apply("equal", broadcast_load(segments, source), broadcast_load(segments, at))
                counts = apply("and", counts, same)
            return select(counts, load(x, source), identity)

        reach = ceil_divide(extent, stride)
        return graph.reduce(combiner, x.shape, [reach if is_last else minimum(reach, _RADIX)], body)

    for number in range(_MOST_LEVELS):
        if _RADIX**number < bounds(extent)[1]:
            x = level(x, _RADIX**number, number == _MOST_LEVELS - 1)
    return x


def _scan_by_blocks(graph: Builder, x: Value, axis: int, combiner: str) -> Value:
    """Scans the totals of short blocks. An element then needs only the prefix before its block, and its own block."""
    identity = identity_of(combiner, x.dtype)
    whole = replaced(x.shape, axis, x.shape[axis] // _BLOCK)

    def member(at: Shape, inner: Shape) -> Scalar:
        return load(x, replaced(at, axis, at[axis] * _BLOCK + inner[0]))

    prefixes = scan(graph, graph.reduce(combiner, whole, [_BLOCK], member), axis, combiner)

    def own(at: Shape, inner: Shape) -> Scalar:
        source = at[axis] // _BLOCK * _BLOCK + inner[0]
        return select(holds(at[axis] % _BLOCK - inner[0]), load(x, replaced(at, axis, source)), identity)

    within = graph.reduce(combiner, x.shape, [_BLOCK], own)

    def body(at: Shape) -> Scalar:
        before = at[axis] // _BLOCK - 1
        earlier = select(holds(before), load(prefixes, replaced(at, axis, before)), identity)
        return apply(combiner, earlier, load(within, at))

    return graph.map(x.shape, body)


@operator("CumSum", "CumProd")
def cumulative(graph: Builder, call: Call) -> Value:
    x, axes = call[0], call.fixed_integers(graph, "axis", 1) or []
    expect(len(axes) == 1, "axis must have one element")
    axis, combiner = normal_axis(axes[0], len(x.shape)), "add" if call.operator == "CumSum" else "mul"
    reverse, shift = call.get("reverse"), int(bool(call.get("exclusive")))

    def oriented(at: Shape) -> Shape:
        return replaced(at, axis, x.shape[axis] - 1 - at[axis]) if reverse else at

    if combiner == "add" and is_literal(graph.known.expand(load(x, coordinates(x.shape))), 1):
        # As positions are derived from a mask that is all ones.
        return graph.map(x.shape, lambda at: cast(integer(oriented(at)[axis] + 1 - shift), x.dtype), x.dtype)
    prefixes = scan(graph, graph.view(x, x.shape, oriented), axis, combiner)

    def body(at: Shape) -> Scalar:
        position = oriented(at)[axis] - shift
        return select(holds(position), load(prefixes, replaced(at, axis, position)), identity_of(combiner, x.dtype))

    return graph.map(x.shape, body, x.dtype)
