"""Dynamic extents as a user's template sees them: it may compute with them, but not branch on them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from buildsys.ir.symbolic import Expr


def wrapped(value: Any) -> Any:
    return Extent(value) if isinstance(value, Expr) else value


def unwrapped(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(unwrapped, value))
    return value._expression if isinstance(value, Extent) else value


def lifted(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: wrapped(function(*map(unwrapped, operands)))


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lifted(function), lifted(lambda right, left: function(left, right))


class Extent:
    """An expression compares by its form, so `n == 1` would be false even in a run where n is 1."""

    def __init__(self, expression: Expr) -> None:
        self._expression = expression

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(
            "a dynamic extent is not known until the run: print it into the kernel's own code, or fix it under `dims`"
        )

    def __eq__(self, other: object) -> bool:
        if self._expression != unwrapped(other):
            self._refuse()
        return True

    __bool__ = __hash__ = __str__ = __repr__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __neg__ = lifted(operator.neg)
    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
