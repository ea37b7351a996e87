"""Reads a model's arithmetic on dimensions as an index, where its own types provably give the same number.

An index is exact, but the model's floats round and its integers wrap. What is not proved here is computed by a kernel.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import ml_dtypes
import numpy as np

from buildsys.ir import scalar, symbolic
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates
from buildsys.ir.scalar import Apply, Holds, Integer, Literal, Scalar
from buildsys.ir.symbolic import Atom, Index, Shape, Symbol, bounds, maximum, minimum, nonnegative
from buildsys.ir.tensor_evaluator import Space

_float_info: Any = ml_dtypes.finfo

_LARGEST_DENOMINATOR = 4096
_MOST_SHAPES_TRIED = 1 << 20
# With no `max`, even `n + 1` may wrap in int32 and `n` may round in float32. If such a step is exact up to this extent,
# it stays an index, and the runtime refuses the shapes where it is not.
_ORDINARY_EXTENT = 1 << 20
_UNBOUNDED = symbolic.LARGEST_DIMENSION // 2
_LARGEST_MULTIPLE = 1 << 10


@dataclass(frozen=True)
class _Ratio:
    """`top / bottom`, where a Boolean is 0 or 1.

    If `rounded` is set, the model's float is a little off, but on the same side of every integer. It is the sum of the
    numerators that have been rounded, which bounds the error.
    """

    top: Index
    bottom: int = 1
    rounded: Index | None = None

    def reduced(self) -> _Ratio:
        common = math.gcd(self.bottom, *symbolic.terms(self.top).values())
        return _Ratio(self.top // common, self.bottom // common)


def exact_index(root: Scalar, shapes: Collection[Shape]) -> tuple[Index, dict[Index, DType]] | None:
    """The index that `root` equals; and what must be nonnegative for that, each with the type that is its cause.

    `shapes` are those of the model's tensors.
    """
    reading = _Reading(shapes)
    result = reading.ratio(root)
    if result is None or result.bottom != 1:
        return None
    if reading.is_proved and result.rounded is None:
        return result.top, reading.conditions
    return (result.top, {}) if reading.fits_int64 and _equal_at_every_shape(root, result.top) else None


def indicator(condition: Index) -> Index:
    """1 where `condition >= 0`, and 0 elsewhere."""
    return minimum(maximum(condition + 1, 0), 1)


def simplest_ratio(number: float) -> Fraction:
    """The fraction that a float32 was meant as: 3/5 for 0.6."""
    simple = Fraction(number).limit_denominator(_LARGEST_DENOMINATOR)
    return simple if abs(simple - number) <= abs(number) * 2**-24 else Fraction(number).limit_denominator(2**24)


def unfused(product: Scalar) -> Scalar:
    """`product`, in a form that no compiler fuses with an addition. A fused multiply-add would skip its rounding."""
    is_finite = scalar.apply("less", scalar.apply("abs", product), math.inf)
    return scalar.select(is_finite, product, product + product)


@dataclass
class _Reading:
    shapes: Collection[Shape]
    conditions: dict[Index, DType] = field(default_factory=dict)
    is_proved: bool = True
    fits_int64: bool = True

    def ratio(self, root: Scalar) -> _Ratio | None:
        ratios: dict[Scalar, _Ratio | None] = {}
        for part in scalar.walk(root):
            operands = [ratio for child in part.children if (ratio := ratios[child]) is not None]
            is_choice = isinstance(part, Apply) and part.operation == "select" and part.dtype.is_float
            if is_choice and part is unfused(part.children[1]):
                ratios[part] = ratios[part.children[1]]
            elif len(operands) < len(part.children):
                ratios[part] = None
            else:
                ratios[part] = self._applied(part, operands) if isinstance(part, Apply) else self._leaf(part)
        return ratios[root]

    def _leaf(self, part: Scalar) -> _Ratio | None:
        if isinstance(part, Integer | Holds):
            return _Ratio(part.index if isinstance(part, Integer) else indicator(part.index))
        if not isinstance(part, Literal) or not math.isfinite(part.value):
            return None
        meant = simplest_ratio(part.value) if part.dtype.is_float else Fraction(part.value)
        self.is_proved &= meant == part.value
        return _Ratio(*meant.as_integer_ratio())

    def _applied(self, part: Apply, operands: list[_Ratio]) -> _Ratio | None:
        result = _without_rounding(part, operands)
        if result is None:
            return None
        result = result.reduced()
        self.fits_int64 &= symbolic.magnitude(result.top) <= DType.INT64.highest
        inexact = [each.rounded for each in operands if each.rounded is not None]
        if not part.type.is_float or part.operation in ("floor", "ceil"):
            # Only a comparison with an integer is sure to come out as it does for the exact number.
            self.is_proved &= not inexact or sum(each.bottom != 1 for each in operands) == 1
            self.is_proved &= not part.type.is_integer or self._fits(result.top, part.type)
            return result
        if inexact:
            is_shift = part.operation in ("add", "sub", "neg", "min", "max")
            self.is_proved &= is_shift and sum(each.bottom != 1 for each in operands) == 1
        return self._in_floats(result, part.type, inexact)

    def _in_floats(self, result: _Ratio, dtype: DType, inexact: list[Index]) -> _Ratio:
        info, size = _float_info(dtype.numpy), maximum(result.top, -result.top)
        limit = 2 ** (info.nmant + 1)
        self.is_proved &= result.bottom <= 2**-info.minexp and bounds(size)[1] <= float(info.max) * result.bottom
        if not inexact and result.bottom.bit_count() == 1:
            common = math.gcd(*symbolic.terms(result.top).values()) or 1
            self.is_proved &= self._assumes(limit * (common & -common) - size, dtype)
            return result
        # Each rounding errs by less than its numerator / limit, in steps of 1 / bottom. No integer is nearer than one.
        rounded = symbolic.total((size, *inexact))
        self.is_proved &= self._assumes(limit - 1 - rounded, dtype)
        return replace(result, rounded=rounded)

    def _fits(self, index: Index, dtype: DType) -> bool:
        sides = (index - int(dtype.lowest), int(dtype.highest) - index)
        if all(map(nonnegative, sides)):
            return True
        if dtype.bytes < 4 or not all(self._counts_elements(*term) for term in symbolic.terms(index).items()):
            return dtype is not DType.UINT64 and all(self._assumes(side, dtype) for side in sides)
        if dtype is not DType.INT64:  # No memory holds a tensor that would overflow that.
            sides = (sides[0], min(int(dtype.highest), int(DType.INT64.highest)) - index)
            self.conditions |= {side: dtype for side in sides if not nonnegative(side)}
        return True

    def _counts_elements(self, atoms: tuple[Atom, ...], factor: int) -> bool:
        """Whether a product is at most a small multiple of the size of some tensor."""
        if any(symbolic.magnitude(_at_ordinary_shapes(atom)) > symbolic.LARGEST_DIMENSION for atom in atoms):
            return False
        needed = frozenset().union(*(atom.symbols for atom in atoms))
        return any(
            len(atoms) <= sum(not needed.isdisjoint(symbolic.symbols(extent)) for extent in shape)
            and needed <= frozenset().union(*map(symbolic.symbols, shape))
            and abs(factor) <= _LARGEST_MULTIPLE * math.prod(extent for extent in shape if isinstance(extent, int))
            for shape in self.shapes
        )

    def _assumes(self, condition: Index, dtype: DType) -> bool:
        if not nonnegative(condition):
            if not nonnegative(_at_ordinary_shapes(condition)):
                return False
            self.conditions[condition] = dtype
        return True


def _at_ordinary_shapes(index: Index) -> Index:
    unbounded = (each for each in symbolic.symbols(index) if each.high > _UNBOUNDED and each.low < _ORDINARY_EXTENT)
    return symbolic.substitute(index, {each: Symbol(each.name, each.low, _ORDINARY_EXTENT) for each in unbounded})


def _without_rounding(part: Apply, operands: list[_Ratio]) -> _Ratio | None:
    first, last = operands[0], operands[-1]
    left, right, common = first.top * last.bottom, last.top * first.bottom, first.bottom * last.bottom
    match part.operation:
        case "cast" if part.type.is_float:
            return first
        case "cast" if part.type.is_integer:
            return _Ratio(_truncate(first.top, first.bottom))
        case "floor":
            return _Ratio(first.top // first.bottom)
        case "ceil":
            return _Ratio(-(-first.top // first.bottom))
        case "add" | "sub":
            return _Ratio(left + right if part.operation == "add" else left - right, common)
        case "min" | "max":
            return _Ratio((minimum if part.operation == "min" else maximum)(left, right), common)
        case "neg":
            return _Ratio(-first.top, first.bottom)
        case "abs":
            return _Ratio(maximum(first.top, -first.top), first.bottom)
        case "mul":
            return _Ratio(first.top * last.top, common)
        case "div" if part.dtype.is_float and isinstance(right, int) and right > 0:
            return _Ratio(left, right)
        case "div" if part.dtype.is_integer and nonnegative(right):
            return _Ratio(_truncate(left, right))
        case "rem" if part.dtype.is_integer and nonnegative(right):
            return _Ratio(symbolic.divide(maximum(left, 0), right)[1] - symbolic.divide(maximum(-left, 0), right)[1])
        case "less" | "less_equal":
            return _Ratio(indicator(right - left - (part.operation == "less")))
        case "equal":
            return _Ratio(indicator(right - left) * indicator(left - right))
        case "not" if part.dtype is DType.BOOL:
            return _Ratio(1 - first.top)
        case "and" | "or" if part.dtype is DType.BOOL:
            return _Ratio((minimum if part.operation == "and" else maximum)(first.top, last.top))
        case "xor" if part.dtype is DType.BOOL:
            return _Ratio(maximum(first.top - last.top, last.top - first.top))
        case "select" if operands[1].bottom == last.bottom:
            return _Ratio(last.top + first.top * (operands[1].top - last.top), last.bottom)
    return None


def _truncate(top: Index, bottom: Index) -> Index:
    if bottom == 1:
        return top
    return symbolic.divide(maximum(top, 0), bottom)[0] - symbolic.divide(maximum(-top, 0), bottom)[0]


def _equal_at_every_shape(root: Scalar, index: Index) -> bool:
    """Tries them all, if they are few enough."""
    dimensions = list(root.symbols)
    counts = [each.high - each.low + 1 for each in dimensions]
    if math.prod(counts) > _MOST_SHAPES_TRIED or symbolic.magnitude(index) > DType.INT64.highest:
        return False
    axes = coordinates(counts, "shape")
    mapping = {each: each.low + axis for each, axis in zip(dimensions, axes, strict=True)}
    space = Space(axes, {}, {})
    exact = symbolic.evaluate(symbolic.substitute(index, mapping), space.bindings)
    return bool(np.all(space.evaluate(scalar.substitute(root, mapping)) == np.asarray(exact)))
