"""Running sums and products, as a few levels of short reductions."""

from __future__ import annotations

from buildsys.frontend.builder import Builder, broadcast_load, replaced
from buildsys.frontend.call import Call, normal_axis, operator
from buildsys.frontend.refusal import expect
from buildsys.ir.operations import identity_of
from buildsys.ir.scalar import Scalar, Value, apply, holds, load, select
from buildsys.ir.symbolic import Shape, bounds, ceil_divide, minimum

_RADIX = 32
_MOST_LEVELS = 4


def scan(graph: Builder, x: Value, axis: int, combiner: str, segments: Value | None = None) -> Value:
    """The inclusive prefixes. With `segments`, which is sorted along the axis, they restart where it changes.

    After a level, each element has combined the `_RADIX` times longer stretch that ends at it.
    """
    extent, identity = x.shape[axis], identity_of(combiner, x.dtype)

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


@operator("CumSum", "CumProd")
def cumulative(graph: Builder, call: Call) -> Value:
    x, axes = call[0], call.fixed_integers(graph, "axis", 1) or []
    expect(len(axes) == 1, "axis must have one element")
    axis, combiner = normal_axis(axes[0], len(x.shape)), "add" if call.operator == "CumSum" else "mul"
    reverse, shift = call.get("reverse"), int(bool(call.get("exclusive")))

    def oriented(at: Shape) -> Shape:
        return replaced(at, axis, x.shape[axis] - 1 - at[axis]) if reverse else at

    prefixes = scan(graph, graph.view(x, x.shape, oriented), axis, combiner)

    def body(at: Shape) -> Scalar:
        position = oriented(at)[axis] - shift
        return select(holds(position), load(prefixes, replaced(at, axis, position)), identity_of(combiner, x.dtype))

    return graph.map(x.shape, body, x.dtype)
