"""The model's dimensions: their symbols and ranges, and what the graph turns out to demand of them.

When a node needs `seq <= 512` or `total == seq + past`, the dimension is narrowed or defined and the import restarts.
Every shape is then as simple as if the recipe had said so, and the runtime enforces the fact on the inputs' shapes.
"""

from __future__ import annotations

import ast
import operator
from bisect import bisect_left
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from buildsys.errors import BuildError
from buildsys.frontend.refusal import Refusal
from buildsys.ir import symbolic
from buildsys.ir.symbolic import LARGEST_DIMENSION, Index, Shape, Symbol, bounds, nonnegative, substitute
from buildsys.ir.tensor import Requirement
from buildsys.recipe.options import Dimension, Interface
from buildsys.recipe.suggestions import suggest

DeclaredShape: TypeAlias = tuple[int | str, ...]

TYPICAL_EXTENT = 128
_MOST_RESTARTS = 24
_FORMULA_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


class Restart(Exception):
    """A dimension has changed, so all that was imported is out of date."""


class Dimensions:
    def __init__(
        self, shapes: Mapping[str, DeclaredShape], interface: Interface, reads_formulas: bool = True, avoided: str = ""
    ) -> None:
        """The node `avoided` gives another rank at some shapes, and just those are served."""
        self.reads_formulas = reads_formulas
        self.narrowed: dict[str, str] = {}
        self.avoided, self.has_formulas = avoided, False
        self.guessed: list[str] = []  # the nodes of which only one rank is served
        self.fixed: set[str] = set()  # the dimensions that the graph allows only one size
        self._shapes = shapes
        self._asked = interface.dims
        self._opened = {extent for shape in interface.inputs.values() for extent in shape} - interface.unsized
        self._restarts = 0
        names = list(dict.fromkeys(axis for shape in shapes.values() for axis in shape if isinstance(axis, str)))
        for name in interface.dims:
            if name not in names:
                known = f"it has {', '.join(names)}" if names else "all of its inputs have fixed shapes"
                raise BuildError(f"dims: the model has no dimension {name!r}{suggest(name, names)} ({known})")
        self._extents = {name: _extent(name, *self._asked_range(name)) for name in names}
        plain = {name: extent for name, extent in self._extents.items() if name.isidentifier()}
        for name in names:
            if reads_formulas and name not in plain and (formula := _parse_formula(name, plain)) is not None:
                self._extents[name], self.has_formulas = formula, True

    def takes_other_rank(self, node: str) -> bool:
        self.guessed += [node] * (node not in self.guessed)
        return node == self.avoided

    def extent(self, dimension: str) -> Index:
        return self._extents[dimension]

    def shape(self, name: str) -> Shape:
        return tuple(self._extents[axis] if isinstance(axis, str) else axis for axis in self._shapes[name])

    def typical(self) -> dict[Symbol, int]:
        inner = {axis for shape in self._shapes.values() for axis in shape[1:]}
        leading = {shape[0] for shape in self._shapes.values() if shape} - inner
        found = {}
        for name, extent in self._extents.items():
            if isinstance(extent, Symbol) and extent.name == name:
                asked = (self._asked[alias].typical for alias in self._asked if self._extents[alias] == extent)
                value = next((n for n in asked if n is not None), 1 if name in leading else TYPICAL_EXTENT)
                found[extent] = min(max(value, extent.low), extent.high)
        return found

    def range_requirements(self) -> list[Requirement]:
        """Keeps the recipe's ranges for the dimensions that have become formulas."""
        found = []
        for name, extent in self._extents.items():
            if name in self._asked:
                low, high = self._asked_range(name)
                message = f"the dimension {name} must lie in {low}..{high}"
                found += [Requirement(side, message) for side in (extent - low, high - extent) if not nonnegative(side)]
        return found

    def learn_nonnegative(self, condition: Index, message: str, node: str) -> None:
        """Restarts if `condition >= 0` rules out one end of a dimension's range."""
        if len(symbolic.symbols(condition)) != 1:
            return
        (symbol,) = symbolic.symbols(condition)

        def fails(low: int, high: int) -> bool:
            return nonnegative(-1 - substitute(condition, {symbol: _extent(symbol.name, low, high)}))

        values = range(symbol.low, symbol.high + 1)
        low, high = symbol.low, symbol.high
        if fails(low, low):
            low += bisect_left(values, True, key=lambda value: not fails(symbol.low, value))
        if fails(high, high):
            high = symbol.low + bisect_left(values, True, key=lambda value: fails(value, symbol.high)) - 1
        if low > high:
            raise Refusal(message)
        if low == high and (symbol.name in self._opened or symbol.name in self._asked):
            raise Refusal(f"{message}, which fixes {symbol} at {low} although the recipe lets it vary")
        if (low, high) != (symbol.low, symbol.high) and symbol.name in self._extents:
            key, limit = symbol.name, f"at most {high}"
            if low == high:
                limit = f"exactly {low}"
                self.narrowed.pop(f"{symbol.name} from", None)
            elif high == symbol.high:
                key, limit = f"{symbol.name} from", f"at least {low}"
            self.narrowed[key] = f"The dimension {symbol} must be {limit}, for the node {node!r}: {message}"
            self._replace(symbol, _extent(symbol.name, low, high))

    def learn_zero(self, difference: Index) -> None:
        """Restarts if `difference == 0` gives one dimension as a sum of products of others.

        An extent from data cannot define one, since the inputs' shapes are checked before the run measures it.
        """
        if not symbolic.symbols(difference) <= self.typical().keys():
            return
        for name in reversed(self._extents):
            symbol = self._extents[name]
            if isinstance(symbol, Symbol) and symbol.name == name:
                formula = solved_for(symbol, difference)
                if formula is not None and symbolic.symbols(formula):
                    self._replace(symbol, formula)

    def _replace(self, symbol: Symbol, extent: Index) -> None:
        if self._restarts < _MOST_RESTARTS and self._extents.get(symbol.name) == symbol:
            self._restarts += 1
            self.fixed |= {symbol.name} if isinstance(extent, int) else set()
            self._extents = {name: substitute(old, {symbol: extent}) for name, old in self._extents.items()}
            raise Restart

    def _asked_range(self, name: str) -> tuple[int, int]:
        asked = self._asked.get(name, Dimension())
        return asked.min or 0, LARGEST_DIMENSION if asked.max is None else asked.max


def solved_for(symbol: Symbol, difference: Index) -> Index | None:
    """What `difference == 0` makes it, if that is a sum of products and never negative."""
    line = None if any(symbolic.compounds(difference)) else symbolic.linear_in(difference, symbol)
    if line is None or line[0] not in (1, -1):
        return None
    return -line[1] * line[0] if bounds(-line[1] * line[0])[0] >= 0 else None


def _extent(name: str, low: int, high: int) -> Index:
    return low if low == high else Symbol(name, low, high)


def _parse_formula(text: str, known: Mapping[str, Index]) -> Index | None:
    """The value of a name like `seq + past`, if it is arithmetic on other dimensions."""

    def value(part: ast.expr) -> Index:
        if isinstance(part, ast.Name):
            return known[part.id]
        if isinstance(part, ast.Constant) and type(part.value) is int:
            return part.value
        if isinstance(part, ast.BinOp):
            result: Index = _FORMULA_OPERATORS[type(part.op)](value(part.left), value(part.right))
            return result
        raise ValueError(text)

    try:
        return value(ast.parse(text.strip(), mode="eval").body) if len(text) < 200 else None
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None
