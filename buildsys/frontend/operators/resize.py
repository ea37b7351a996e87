"""Resize, one axis at a time: a small table of taps and weights, then a weighted sum of gathered elements."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import reduce

from buildsys.frontend.builder import Builder, number, replaced
from buildsys.frontend.call import Call, operator
from buildsys.frontend.operators.casts import round_and_saturate
from buildsys.frontend.operators.elementwise import clamp
from buildsys.frontend.refusal import Refusal, expect
from buildsys.frontend.sizes import simplest_ratio
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Literal, Load, Scalar, Value, apply, cast, integer, literal, load, require, select
from buildsys.ir.symbolic import Index, Shape, ceil_divide, divide, maximum, minimum, nonnegative, product
from buildsys.ir.tensor import Map

_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_MOST_UNROLLED_TAPS = 4
_FINEST_EXACT_SCALE = 4096


@dataclass(frozen=True)
class _Axis:
    """The scale is `top / bottom`. Positions are kept as exact ratios, so that no tie depends on rounding.

    A `scale` that is computed during the run, or that float32 has rounded, is a float. So are its positions.
    """

    old: Index
    new: Index
    top: Index
    bottom: Index
    scale: Scalar | None = None

    def source(self, transform: str, at: Index) -> tuple[Index, Index]:
        several = minimum(maximum(self.new - 1, 0), 1)
        half_pixel = (2 * at + 1) * self.bottom - self.top
        match transform:
            case "asymmetric":
                return at * self.bottom, self.top
            case "align_corners":
                return at * (self.old - 1), maximum(self.new - 1, 1)
            case "tf_half_pixel_for_nn":
                return half_pixel + self.top, 2 * self.top
            case "half_pixel_symmetric":
                return half_pixel + self.old * self.top - self.new * self.bottom, 2 * self.top
            case "pytorch_half_pixel":
                return half_pixel * several, 2 * self.top
        return half_pixel, 2 * self.top

    def scaled_source(self, transform: str, at: Index, scale: Scalar) -> Scalar:
        place, old, new = (number(each, scale.dtype) for each in (at, self.old, self.new))
        half_pixel = (place + 0.5) / scale - 0.5
        return {
            "asymmetric": place / scale,
            "align_corners": place * (old - 1) / apply("max", new - 1, 1),
            "tf_half_pixel_for_nn": (place + 0.5) / scale,
            "half_pixel_symmetric": half_pixel + (old - new / scale) * 0.5,
            "pytorch_half_pixel": select(apply("less", 1, new), half_pixel, 0),
        }.get(transform, half_pixel)


def cubic_weight(distance: Scalar, a: float) -> Scalar:
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return select(apply("less_equal", distance, 1), near, select(apply("less", distance, 2), far, 0))


def _scaled_axis(graph: Builder, old: Index, scale: float | Scalar) -> _Axis:
    if not isinstance(scale, Scalar):
        expect(0 < scale < math.inf, f"the scale {scale} is not positive")
        top, bottom = simplest_ratio(scale).as_integer_ratio()
        if top / bottom == scale and bottom <= _FINEST_EXACT_SCALE:
            return _Axis(old, old * top // bottom, top, bottom)
        # Such as 0.7, which float32 does not hold. Its product with an extent may round up to an integer, or not.
        new = graph.measure(number(old, DType.FLOAT32) * scale, typical=graph.typical(old) * top // bottom)
        return _Axis(old, new, top, bottom, literal(scale, DType.FLOAT32))
    scale = require(scale, apply("less", 0, scale))
    count = apply("min", number(old, scale.dtype) * scale, 2.0**32)
    new = graph.measure(select(apply("less", 0, count), count, 0), typical=graph.typical(old))
    return _Axis(old, new, new, old, scale)


def _scales(graph: Builder, call: Call, given: Value) -> list[float | Scalar]:
    elements = graph.known.elements(given)
    if elements is None or call.get("antialias"):  # which takes as many taps as the scale asks for
        return list(graph.array(given, "scales").reshape(-1).tolist())
    flat = graph.reshape(given, [given.size])
    found = [_constant_part(graph, flat, position) for position in range(len(elements))]
    return [load(flat, [position]) if each is None else each for position, each in enumerate(found)]


def _constant_part(graph: Builder, value: Value, position: int) -> float | None:
    """Follows an element back through concatenations, where only its neighbours may vary."""
    element = load(value, [position])
    while isinstance(element, Load) and element.position is not None:
        node = graph.known.producers.get(element.value)
        if not isinstance(node, Map):
            break
        element = node.element(element.position)
    element = graph.known.expand(element)
    return float(element.value) if isinstance(element, Literal) else None


def _resized_axes(graph: Builder, call: Call) -> dict[int, _Axis]:
    shape, is_old = call[0].shape, call.operator == "Upsample" or call.opset < 11
    axes = call.axes(graph, 4, len(shape)) or list(range(len(shape)))
    policy = call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller")
    given, sizes, scales = call.optional(1 if is_old else 2), call.optional(3), call.get("scales")
    if sizes is None or sizes.size == 0:
        scales = scales if given is None else _scales(graph, call, given)
        expect(len(scales or ()) == len(axes), "it needs a scale or a size for each axis")
        return {axis: _scaled_axis(graph, shape[axis], scale) for axis, scale in zip(axes, scales, strict=True)}
    extents = graph.integers(sizes, "sizes")
    expect(len(extents) == len(axes), "it needs a scale or a size for each axis")
    if policy == "stretch":
        return {axis: _Axis(shape[axis], new, new, shape[axis]) for axis, new in zip(axes, extents, strict=True)}
    common = product(shape[axis] for axis in axes)
    tops = [new * divide(common, shape[axis])[0] for axis, new in zip(axes, extents, strict=True)]
    top = reduce(minimum if policy == "not_larger" else maximum, tops)
    return {a: _Axis(shape[a], divide(2 * shape[a] * top + common, 2 * common)[0], top, common) for a in axes}


class _Resizer:
    def __init__(self, graph: Builder, call: Call) -> None:
        self.graph, self.is_old = graph, call.operator == "Upsample" or call.opset < 11
        self.mode = call.choice("mode", "nearest", "linear", "cubic", "bilinear").removeprefix("bi")
        self.transform = "asymmetric" if self.is_old else call.choice("coordinate_transformation_mode", *_TRANSFORMS)
        self.rounding = call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        self.cubic_a, self.fill = call.get("cubic_coeff_a"), call.get("extrapolation_value")
        self.antialias, self.excludes_outside = call.get("antialias"), call.get("exclude_outside")
        self.region = call[1] if self.transform == "tf_crop_and_resize" else None
        self.working = DType.FLOAT64 if call[0].dtype is DType.FLOAT64 else DType.FLOAT32

    def cropped(self, axis: _Axis, order: int, at: Index) -> Scalar:
        """The source position under `tf_crop_and_resize`, whose region may come from data."""
        region = self.region
        assert region is not None
        start, end = (cast(load(region, [order + half]), self.working) for half in (0, region.size // 2))
        last, steps = number(axis.old - 1, self.working), number(axis.new - 1, self.working)
        stretched = number(at, self.working) * (end - start) * last / apply("max", steps, 1) + start * last
        return select(apply("less", 0, steps), stretched, (start + end) * 0.5 * last)

    def position(self, axis: _Axis, order: int, at: Index) -> tuple[Scalar, Scalar]:
        """The source position's whole part and fraction."""
        source = self.cropped(axis, order, at) if self.region else None
        if source is None and axis.scale is not None:
            source = cast(axis.scaled_source(self.transform, at, axis.scale), self.working)
        if source is not None:
            position = clamp(source, -1, number(axis.old, self.working))
            return cast(apply("floor", position), DType.INT64), position - apply("floor", position)
        top, bottom = axis.source(self.transform, at)
        whole, rest = divide(top, bottom)
        return integer(whole), number(rest, self.working) / number(bottom, self.working)

    def nearest(self, axis: _Axis, order: int, at: Index) -> Scalar:
        rounding = self.rounding
        if self.is_old:
            rounding = "floor" if nonnegative(axis.top - axis.bottom) else "ceil"
        if self.region is not None or axis.scale is not None:
            whole, fraction = self.position(axis, order, at)
            threshold: Scalar | float = {"floor": 1, "ceil": 0}.get(rounding, 0.5)
            if self.is_old and axis.scale is not None:
                threshold = cast(apply("less_equal", 1, axis.scale), self.working)
            rises = apply("less_equal" if rounding == "round_prefer_ceil" else "less", threshold, fraction)
            return clamp(whole + cast(rises, DType.INT64), 0, integer(axis.old - 1))
        top, bottom = axis.source(self.transform, at)
        lift = {"floor": 0, "ceil": 2 * bottom - 1, "round_prefer_ceil": bottom, "round_prefer_floor": bottom - 1}
        return integer(minimum(maximum(divide(2 * top + lift[rounding], 2 * bottom)[0], 0), axis.old - 1))

    def interpolate(self, x: Value, position: int, axis: _Axis, order: int) -> Value:
        graph, working, radius = self.graph, self.working, 1 if self.mode == "linear" else 2
        reach = maximum(ceil_divide(radius * axis.bottom, axis.top), radius) if self.antialias else radius
        scale = number(axis.top, working) / number(axis.bottom, working)
        squeeze = apply("min", scale, 1) if self.antialias else literal(1, working)

        def tap(at: Shape) -> Scalar:
            return self.position(axis, order, at[0])[0] + integer(at[1] + 1 - reach)

        def weight(at: Shape) -> Scalar:
            fraction = self.position(axis, order, at[0])[1]
            distance = apply("abs", number(at[1] + 1 - reach, working) - fraction) * squeeze
            result = apply("max", 1 - distance, 0) if radius == 1 else cubic_weight(distance, self.cubic_a)
            is_inside = apply("and", apply("less_equal", 0, tap(at)), apply("less", tap(at), integer(axis.old)))
            return select(is_inside, result, 0) if self.excludes_outside else result

        table, shape = (axis.new, 2 * reach), replaced(x.shape, position, axis.new)
        taps, weights = graph.map(table, lambda at: clamp(tap(at), 0, integer(axis.old - 1))), graph.map(table, weight)
        if self.antialias or self.excludes_outside:
            raw = weights
            sums = graph.reduce("add", (axis.new, 1), table[1:], lambda at, inner: load(raw, (at[0], *inner)))
            weights = graph.elementwise(lambda part, whole: part / whole, raw, sums)

        def term(at: Shape, inner: Shape) -> Scalar:
            entry = (at[position], *inner)
            return cast(load(x, replaced(at, position, load(taps, entry))), working) * load(weights, entry)

        if isinstance(reach, int) and 2 * reach <= _MOST_UNROLLED_TAPS:
            count = 2 * reach
            return graph.map(shape, lambda at: reduce(Scalar.__add__, (term(at, (n,)) for n in range(count))))
        return graph.reduce("add", shape, table[1:], term)

    def pick(self, x: Value, position: int, axis: _Axis, order: int) -> Value:
        shape = replaced(x.shape, position, axis.new)
        return self.graph.view(x, shape, lambda at: replaced(at, position, self.nearest(axis, order, at[position])))


@operator("Resize", "Upsample")
def resize(graph: Builder, call: Call) -> Value:
    x, dtype, resizer, axes = call[0], call[0].dtype, _Resizer(graph, call), _resized_axes(graph, call)
    if resizer.region is not None and resizer.region.shape != (2 * len(axes),):
        raise Refusal("roi must have a start and an end for each axis")
    for order, (position, axis) in enumerate(axes.items()):
        if resizer.region is not None or axis.scale is not None or axis.top != axis.bottom:
            x = (resizer.pick if resizer.mode == "nearest" else resizer.interpolate)(x, position, axis, order)

    def finish(at: Shape) -> Scalar:
        result = load(x, at)
        if result.dtype.is_float and dtype.is_integer:
            result = round_and_saturate(result, dtype)
        for order, (position, axis) in enumerate(axes.items() if resizer.region else ()):
            source = resizer.cropped(axis, order, at[position])
            is_inside = apply("equal", clamp(source, 0, number(axis.old - 1, source.dtype)), source)
            result = select(is_inside, result, resizer.fill)
        return cast(result, dtype.arithmetic)

    return graph.map(x.shape, finish, dtype)
