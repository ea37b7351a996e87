"""Recognises a value that is divided by a norm of its own row, however the model spells that.

Layer, RMS, group and L2 norms and softmax are all of this form, and the quotient is bounded whatever the input is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, bounds_conditions, flatten, invert, strides_of
from buildsys.ir.scalar import Apply, Literal, Load, Scalar
from buildsys.ir.symbolic import Index, product, substitute
from buildsys.ir.tensor import Graph, Map, Reduce
from buildsys.passes.tensor.intervals import Range
from buildsys.passes.tensor.rewriting import offset_of, safe_position

# No spelling of a norm has more steps between its sum and its quotient.
_MOST_STEPS = 16


@dataclass(frozen=True)
class Normalised:
    """The squares of the `length` quotients of a row add up to at most the square of `norm`."""

    norm: float
    length: Index
    is_contiguous: bool  # whether rows lie one after another in the dividend
    dividend: Load


@dataclass(frozen=True)
class _Statistic:
    """An expression that is at least `factor * total ** power`; or, with a negative power, from zero up to that."""

    total: Load  # of a sum
    power: float = 1.0
    factor: float = 1.0

    def raised(self, exponent: float) -> _Statistic | None:
        is_representable = 1e-30 < self.factor < 1e30 and 0 < abs(exponent) <= 2
        return _Statistic(self.total, self.power * exponent, self.factor**exponent) if is_representable else None

    def times(self, other: Range) -> _Statistic | None:
        factor = other.low if self.power > 0 else other.high
        return replace(self, factor=self.factor * factor) if other.low >= 0 and 0 < factor < math.inf else None


def find_norm(graph: Graph, quotient: Apply, range_of: Callable[[Scalar], Range]) -> Normalised | None:
    if quotient.operation not in ("mul", "div"):
        return None
    for dividend, other in (quotient.operands, quotient.operands[::-1])[: 1 + (quotient.operation == "mul")]:
        if not isinstance(dividend, Load) or not (found := _statistic(graph, other, range_of, _MOST_STEPS)):
            continue
        inverse = found.raised(-1) if quotient.operation == "div" else found
        if inverse and (result := _of_own_row(graph, dividend, inverse, range_of)):
            return result
    return None


def _statistic(graph: Graph, part: Scalar, range_of: Callable[[Scalar], Range], steps: int) -> _Statistic | None:
    def behind(operand: Scalar) -> _Statistic | None:
        return _statistic(graph, operand, range_of, steps - 1) if steps else None

    if isinstance(part, Load):
        producer = graph.producers.get(part.value)
        if isinstance(producer, Reduce):
            return _Statistic(part) if producer.combiner == "add" and safe_position(part) is not None else None
        if isinstance(producer, Map) and (position := safe_position(part)) is not None:
            return behind(scalar.substitute(producer.body, bind(producer.axes, position)))
    if not isinstance(part, Apply):
        return None
    first, last = part.operands[0], part.operands[-1]
    if part.operation in ("sqrt", "cast") or (part.operation == "pow" and isinstance(last, Literal)):
        exponent = last.value if isinstance(last, Literal) else 0.5 if part.operation == "sqrt" else 1
        return (found := behind(first) if part.dtype.is_float else None) and found.raised(exponent)
    fixed, varying = (first, last) if scalar.loads(last) else (last, first)
    if part.operation not in ("add", "max", "mul", "div") or scalar.loads(fixed) or not (found := behind(varying)):
        return None
    if part.operation in ("add", "max"):
        return found if found.power > 0 and range_of(fixed).low >= 0 else None
    if part.operation == "div" and fixed is last:
        count = range_of(fixed)
        # A count that may be zero is so only when there is no element to divide.
        return found.times(count.reciprocal() if count.low != 0 or count.high == 0 else Range(1 / count.high))
    found = found.raised(-1) if part.operation == "div" else found
    return found and found.times(range_of(fixed))


def _of_own_row(
    graph: Graph, dividend: Load, inverse: _Statistic, range_of: Callable[[Scalar], Range]
) -> Normalised | None:
    total = graph.producers[inverse.total.value]
    assert isinstance(total, Reduce)
    if inverse.power == -0.5:
        term = squared(graph, total.body)
    else:
        term = total.body if inverse.power == -1 and range_of(dividend).low >= 0 else None
    if not isinstance(term, Load) or term.value is not dividend.value or safe_position(dividend) is None:
        return None
    own, summed = offset_of(dividend), offset_of(term)
    if own is None or summed is None:
        return None
    if (position := invert(summed, total.axes + total.inner, term.value.size, own)) is not None:
        is_own = flatten(position[: len(total.axes)], total.output.shape) == offset_of(inverse.total)
    else:  # The rows are only a part of the tensor, as the keys' heads are of a merged projection.
        row = substitute(summed, bind(total.axes, inverse.total.position or ()))
        strides, start = strides_of(row, total.inner) or ((), 0)
        is_own = strides == (1,) and not bounds_conditions((own - start,), total.extents)
    if not is_own:
        return None
    is_contiguous = summed == flatten(total.axes + total.inner, total.output.shape + total.extents)
    return Normalised(inverse.factor, product(total.extents), is_contiguous, dividend)


def squared(graph: Graph, term: Scalar) -> Scalar | None:
    """What `term` is the square of, if it is one."""
    if isinstance(term, Load) and (position := term.position) is not None:
        producer = graph.producers.get(term.value)
        term = producer.element(position) if isinstance(producer, Map) else term
    return term.children[0] if is_square(term) else None


def is_square(part: Scalar) -> bool:
    return isinstance(part, Apply) and part.operation == "mul" and part.operands[0] is part.operands[1]
