"""Interval arithmetic on the elementwise operations, with an estimate of how large a value usually is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from buildsys.ir.dtypes import DType


@dataclass(frozen=True)
class Range:
    """Every element that is not NaN lies between `low` and `high`.

    An input has no bounds, and neither has a sum that it is a term of. `reach` still bounds the other terms: those that
    the graph's norms and weights determine. `typical` estimates their root mean square. `gemms` counts the GEMMs since
    the last norm, each of which loosens the bounds by about the root of its K.
    """

    low: float = -math.inf
    high: float = math.inf
    reach: float = 0.0
    typical: float = 0.0
    gemms: int = 0

    @staticmethod
    def between(low: float, high: float, typical: float) -> Range:
        magnitude = max(-low, high)
        return Range(low, high, magnitude, min(typical, magnitude)) if magnitude < math.inf else Range(low, high)

    @staticmethod
    def of_type(dtype: DType) -> Range:
        if dtype.is_float or dtype.bytes > 2:
            return Range(dtype.lowest, dtype.highest)
        return Range.between(dtype.lowest, dtype.highest, dtype.highest / 2)

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def least_magnitude(self) -> float:
        return max(self.low, -self.high, 0.0)

    @property
    def is_determined(self) -> bool:
        """Whether `reach` and `typical` speak of the whole value."""
        return self.reach >= self.magnitude

    @property
    def is_near_norm(self) -> bool:
        """As in a transformer's block. Trained weights do line up over two GEMMs, to give huge activations."""
        return self.gemms <= 2

    def within(self, low: float, high: float) -> Range:
        """The same estimates under other bounds."""
        magnitude = max(-low, high)
        return Range(low, high, min(self.reach, magnitude), min(self.typical, magnitude), self.gemms)

    def __neg__(self) -> Range:
        return self.within(-self.high, -self.low)

    def __add__(self, other: Range) -> Range:
        low, high = self.low + other.low, self.high + other.high
        summed = self._joined(other, self.reach + other.reach, math.hypot(self.typical, other.typical))
        return summed.within(-math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high)

    def __mul__(self, other: Range) -> Range:
        corners = [times(a, b) for a in (self.low, self.high) for b in (other.low, other.high)]
        product = self._joined(other, times(self.reach, other.reach), times(self.typical, other.typical))
        return product.within(min(corners), max(corners))

    def __or__(self, other: Range) -> Range:
        """Of a value that is one or the other."""
        either = self._joined(other, max(self.reach, other.reach), max(self.typical, other.typical))
        return either.within(min(self.low, other.low), max(self.high, other.high))

    def __abs__(self) -> Range:
        return self.within(self.least_magnitude, self.magnitude)

    def _joined(self, other: Range, reach: float, typical: float) -> Range:
        return Range(reach=reach, typical=typical, gemms=max(self.gemms, other.gemms))

    def reciprocal(self) -> Range:
        if self.least_magnitude == 0:
            return Range(0.0 if self.low >= 0 else -math.inf, math.inf)
        low, high = 1 / self.high, 1 / self.low
        # An epsilon that keeps an unknown divisor from zero says nothing of the usual quotient.
        if not self.is_determined and self.least_magnitude < 1:
            return Range(low, high)
        return Range.between(low, high, 1 / max(self.typical, self.least_magnitude))


ZERO = Range(0.0, 0.0)


def times(left: float, right: float) -> float:
    """A bound of infinity stands for any finite number, so zero times it is zero."""
    return left * right if left and right else 0.0


def _exp(x: float) -> float:
    return math.exp(x) if x < 700 else math.inf


_RISING: dict[str, Callable[[float], float]] = {
    "exp": _exp,
    "log": lambda x: math.log(x) if x > 0 else -math.inf,
    "sqrt": lambda x: math.sqrt(max(x, 0)),
    **{name: getattr(math, name) for name in ("tanh", "erf", "atan", "asinh")},
}
_PERIODIC = {"sin": 1.0, "cos": 1.0, "asin": math.pi, "acos": math.pi}


def apply(operation: str, operands: Sequence[Range], dtype: DType) -> Range:
    """`dtype` is the result's type."""
    result = _apply(operation, operands) if dtype is not DType.BOOL else Range()
    if dtype.is_float:
        return result
    is_exact = operation in ("add", "sub", "mul", "neg", "abs", "min", "max", "select", "require")
    is_exact |= operation == "cast" and result.low == 0
    return result if is_exact and dtype.lowest <= result.low and result.high <= dtype.highest else Range.of_type(dtype)


def _apply(operation: str, operands: Sequence[Range]) -> Range:
    a, b = operands[0], operands[-1]
    match operation:
        case "add" | "sub":
            return a + (b if operation == "add" else -b)
        case "mul" | "div":
            return a * (b if operation == "mul" else b.reciprocal())
        case "neg":
            return -a
        case "abs":
            return abs(a)
        case "min" | "max":
            pick = min if operation == "min" else max
            # A clamp's limit may be far beyond any value.
            estimate = a if b.low == b.high else b if a.low == a.high else a | b
            return estimate.within(pick(a.low, b.low), pick(a.high, b.high))
        case "select":
            return operands[1] | b
        case "cast" | "require":
            return a
        case "floor" | "ceil" | "round":
            return a.within(0.0 if a.low >= 0 else a.low - 1, a.high + 1)
        case "rem":
            return a.within(-b.magnitude, b.magnitude)
    if operation in _PERIODIC:
        return Range.between(-_PERIODIC[operation], _PERIODIC[operation], 1.0)
    if function := _RISING.get(operation):
        low, high = function(a.low), function(a.high)
        return Range.between(low, high, abs(function(min(a.typical, a.high)))) if a.typical else Range(low, high)
    return Range()
