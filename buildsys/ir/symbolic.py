"""The one integer expression type behind shapes, indices, grids and offsets.

An `Index` is an `int` or a polynomial over atoms: symbols, quotients, remainders, minima and maxima. The operators
keep it canonical, so `==` on two indices means "equal at every shape". Divisors are never negative; a divisor of zero
occurs only for empty tensors, and gives zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

LARGEST_DIMENSION = 2**31 - 1
# No memory holds more elements, so no coordinate is larger, whatever the product of the dimensions' ranges.
_LARGEST_COORDINATE = 2**48
_CACHE_SIZE = 1 << 16
_MOST_PROOF_STEPS = 256

Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "dict[Monomial, int]"


class Expr:
    """A sum of products of atoms. `key` identifies it, and `low` and `high` bound its value."""

    __slots__ = ("high", "key", "low", "symbols", "terms")
    terms: Terms
    key: str
    low: int
    high: int
    symbols: frozenset[Symbol]

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (not term[0], [atom.key for atom in term[0]])))
        self.key = "+".join("*".join([str(factor), *(a.key for a in atoms)]) for atoms, factor in self.terms.items())
        self.symbols = frozenset().union(*(atom.symbols for atoms in terms for atom in atoms))
        self.low = self.high = 0
        for atoms, factor in terms.items():
            low = high = factor
            for atom in atoms:
                corners = (low * atom.low, low * atom.high, high * atom.low, high * atom.high)
                low, high = min(corners), max(corners)
            self.low += low
            self.high += high

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __repr__(self) -> str:
        parts = []
        for atoms, factor in self.terms.items():
            factors = [*map(repr, atoms), *([str(abs(factor))] if abs(factor) != 1 or not atoms else [])]
            parts.append(("- " if factor < 0 else "+ ") + "*".join(factors))
        return " ".join(parts).removeprefix("+ ")

    def __add__(self, other: Index) -> Index:
        return total((self, other))

    def __sub__(self, other: Index) -> Index:
        return total((self, -other))

    def __rsub__(self, other: Index) -> Index:
        return total((-self, other))

    def __neg__(self) -> Index:
        return self * -1

    def __mul__(self, other: Index) -> Index:
        return self if other == 1 else _multiply(self, other)

    def __floordiv__(self, other: Index) -> Index:
        return divide(self, other)[0]

    def __rfloordiv__(self, other: Index) -> Index:
        return divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return divide(self, other)[1]

    def __rmod__(self, other: Index) -> Index:
        return divide(other, self)[1]

    __radd__ = __add__
    __rmul__ = __mul__


Index: TypeAlias = "int | Expr"
Shape: TypeAlias = "tuple[Index, ...]"


class Atom(Expr):
    """An expression that sums and products cannot take apart."""

    __slots__ = ()

    def __init__(self, key: str, low: int, high: int, symbols: frozenset[Symbol]) -> None:
        self.key, self.low, self.high, self.symbols = key, low, high, symbols
        self.terms = {(self,): 1}


class Symbol(Atom):
    """A model's dimension, or a coordinate if it has an `extent`: then it runs from 0 to `extent - 1`."""

    __slots__ = ("extent", "name")

    def __init__(self, name: str, low: int = 0, high: int = LARGEST_DIMENSION, extent: Index | None = None) -> None:
        self.name, self.extent = name, extent
        self.key = f"{name!r}[{low},{high}]" if extent is None else f"{name}[{_key(extent)}]"
        super().__init__(self.key, low, high, frozenset((self,)))

    def __repr__(self) -> str:
        return self.name


class Compound(Atom):
    """`left OPERATOR right`, where the operator is `//`, `%`, `min` or `max`."""

    __slots__ = ("left", "operator", "right")

    def __init__(self, operator: str, left: Index, right: Index) -> None:
        self.operator, self.left, self.right = operator, left, right
        (left_low, left_high), (right_low, right_high) = bounds(left), bounds(right)
        if operator == "//":
            corners = [a // max(b, 1) for a in (left_low, left_high) for b in (right_low, right_high)]
            low, high = min(*corners, *([0] if right_low < 1 else [])), max(corners)
        elif operator == "%":
            low, high = 0, max(0, min(right_high - 1, left_high) if left_low >= 0 else right_high - 1)
        else:
            pick = min if operator == "min" else max
            low, high = pick(left_low, right_low), pick(left_high, right_high)
        super().__init__(f"{operator}({_key(left)},{_key(right)})", low, high, symbols(left) | symbols(right))

    def __repr__(self) -> str:
        if self.operator in ("min", "max"):
            return f"{self.operator}({self.left}, {self.right})"
        left, right = (f"({side})" if type(side) is Expr else side for side in (self.left, self.right))
        return f"({left} {self.operator} {right})"


def coordinate(name: str, extent: Index) -> Symbol:
    return Symbol(name, 0, max(0, bounds(extent)[1] - 1), extent)


def bounds(index: Index) -> tuple[int, int]:
    return (index.low, index.high) if isinstance(index, Expr) else (index, index)


def magnitude(index: Index) -> int:
    """A bound on each factor, product and partial sum in `index`."""

    def largest(atom: Atom) -> int:
        is_coordinate = isinstance(atom, Symbol) and atom.extent is not None
        return max(1, -atom.low, min(atom.high, _LARGEST_COORDINATE) if is_coordinate else atom.high)

    return sum(abs(factor) * math.prod(map(largest, atoms)) for atoms, factor in terms(index).items())


def symbols(index: Index) -> frozenset[Symbol]:
    return index.symbols if isinstance(index, Expr) else frozenset()


def terms(index: Index) -> Terms:
    return index.terms if isinstance(index, Expr) else {(): int(index)} if index else {}


def compounds(index: Index) -> Iterator[Compound]:
    """Every quotient, remainder, minimum and maximum in `index`, inner ones first."""
    for atoms in terms(index):
        for atom in atoms:
            if isinstance(atom, Compound):
                yield from compounds(atom.left)
                yield from compounds(atom.right)
                yield atom


def total(indices: Iterable[Index]) -> Index:
    summed: Terms = {}
    for index in indices:
        _accumulate(summed, terms(index))
    while len(summed) > 1 and _rejoin_quotient_and_remainder(summed):
        pass
    return from_terms(summed)


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def ceil_divide(index: Index, divisor: Index) -> Index:
    return divide(index + divisor - 1, divisor)[0]


def round_up(index: Index, multiple: int) -> Index:
    return ceil_divide(index, multiple) * multiple


def minimum(left: Index, right: Index) -> Index:
    if nonnegative(right - left):
        return left
    return right if nonnegative(left - right) else _extreme("min", left, right)


def maximum(left: Index, right: Index) -> Index:
    if nonnegative(left - right):
        return left
    return right if nonnegative(right - left) else _extreme("max", left, right)


def substitute(index: Index, mapping: Mapping[Symbol, Index]) -> Index:
    """Replaces symbols, all at once, and simplifies."""
    if not isinstance(index, Expr) or index.symbols.isdisjoint(mapping):
        return index
    if isinstance(index, Symbol):
        return mapping[index]
    if isinstance(index, Compound):
        return _combine(index.operator, substitute(index.left, mapping), substitute(index.right, mapping))
    return total(product(substitute(a, mapping) for a in atoms) * factor for atoms, factor in index.terms.items())


def evaluate(index: Index, values: Mapping[Symbol, Any]) -> Any:
    """The value of `index`, where each symbol is an integer or a NumPy array of them."""
    if not isinstance(index, Expr):
        return index
    if isinstance(index, Symbol):
        return values[index]
    if isinstance(index, Compound):
        left, right = evaluate(index.left, values), evaluate(index.right, values)
        if index.operator in ("min", "max"):
            return right + (left - right) * (left < right if index.operator == "min" else left > right)
        divisor = right + (right == 0)
        return (left // divisor if index.operator == "//" else left % divisor) * (right != 0)
    return sum(math.prod(evaluate(atom, values) for atom in atoms) * factor for atoms, factor in index.terms.items())


def linear_in(index: Index, atom: Atom) -> tuple[Index, Index] | None:
    """`(slope, rest)` such that `index == slope * atom + rest`, if `atom` is in no term twice."""
    slope: Terms = {}
    rest: Terms = {}
    for atoms, factor in terms(index).items():
        count = atoms.count(atom)
        if count > 1:
            return None
        (slope if count else rest)[tuple(other for other in atoms if other != atom)] = factor
    return from_terms(slope), from_terms(rest)


def from_terms(summed: Terms) -> Index:
    if not summed:
        return 0
    if len(summed) == 1:
        ((atoms, factor),) = summed.items()
        if not atoms:
            return factor
        if factor == 1 and len(atoms) == 1:
            return atoms[0]
    return Expr(summed)


@lru_cache(maxsize=_CACHE_SIZE)
def nonnegative(index: Index) -> bool:
    """Whether `index >= 0` can be proved in a few steps. Each minimum and maximum multiplies the cases."""
    outcomes: dict[Index, bool] = {}

    def proves(claim: Index) -> bool:
        low, high = bounds(claim)
        if low >= 0 or high < 0:
            return low >= 0
        if claim not in outcomes and len(outcomes) < _MOST_PROOF_STEPS:
            outcomes[claim] = False
            outcomes[claim] = _holds_in_the_worst_case(claim, proves)
        return outcomes.get(claim, False)

    return proves(index)


def _holds_in_the_worst_case(index: Index, proves: Callable[[Index], bool]) -> bool:
    """Replaces the outermost atom by its worst case."""
    atom = max(
        (atom for atoms in terms(index) for atom in atoms),
        key=lambda atom: (any(symbol.extent is not None for symbol in atom.symbols), type(atom) is Compound, atom.key),
    )
    line = linear_in(index, atom)
    if line is None:
        return False
    slope, rest = line
    rising = bounds(slope)[0] >= 0
    if not rising and bounds(slope)[1] > 0:
        return False
    if proves(slope * (atom.low if rising else atom.high) + rest):
        return True
    if isinstance(atom, Symbol):
        return not rising and atom.extent is not None and proves(slope * _last(atom.extent) + rest)
    assert isinstance(atom, Compound)
    left, right = atom.left, atom.right
    if atom.operator == "%":
        return not rising and proves(slope * (right - 1) + rest)
    if atom.operator == "//":
        # Where a coordinate exists, the tensor is not empty, so no divisor is zero.
        if bounds(right)[0] < 1 and all(symbol.extent is None for symbol in atom.symbols):
            return False
        # Scaled by the divisor, the quotient lies less than one divisor below the dividend.
        return proves(slope * (left - right + 1 if rising else left) + right * rest + right - 1)
    either_suffices = (atom.operator == "max") == rising
    return (any if either_suffices else all)(proves(slope * side + rest) for side in (left, right))


@lru_cache(maxsize=_CACHE_SIZE)
def divide(index: Index, divisor: Index) -> tuple[Index, Index]:
    """The floor quotient and the remainder."""
    if divisor == 0:
        return 0, 0
    if not isinstance(index, Expr) and not isinstance(divisor, Expr):
        return divmod(index, divisor)
    whole, rest = _split_multiples(index, divisor)
    if rest == 0 or _lies_below(rest, divisor):
        return whole, rest
    if skew := _skew(rest, divisor):
        quotient, remainder = divide(rest - skew * divisor, divisor)
        return whole + skew + quotient, remainder
    for factor in _common_factors(rest, divisor):
        coarse, fine = _split_multiples(rest, factor)
        if fine == 0 or _lies_below(fine, factor):
            quotient, remainder = divide(coarse, _split_multiples(divisor, factor)[0])
            return whole + quotient, remainder * factor + fine
    if isinstance(rest, Compound) and rest.operator == "//":
        return whole + divide(rest.left, rest.right * divisor)[0], Compound("%", rest, divisor)
    if isinstance(rest, Compound) and rest.operator == "%":
        ratio, excess = _split_multiples(rest.right, divisor)
        if excess == 0:
            quotient, remainder = divide(rest.left, divisor)
            return whole + divide(quotient, ratio)[1], remainder
    return whole + Compound("//", rest, divisor), Compound("%", rest, divisor)


def _key(index: Index) -> str:
    return index.key if isinstance(index, Expr) else str(index)


def _combine(operator: str, left: Index, right: Index) -> Index:
    if operator in ("min", "max"):
        return minimum(left, right) if operator == "min" else maximum(left, right)
    return divide(left, right)[operator == "%"]


def _extreme(operator: str, left: Index, right: Index) -> Index:
    """Drops an inner clamp that this one covers: `max(max(n - 1, 0) - 1, 0)` is `max(n - 2, 0)`."""
    sign = 1 if operator == "max" else -1
    for side, other in ((left, right), (right, left)):
        for atoms, factor in terms(side).items():
            inner = atoms[0] if len(atoms) == 1 else None
            if isinstance(inner, Compound) and inner.operator == ("max" if factor * sign > 0 else "min"):
                rest = side - inner * factor
                for kept, dropped in ((inner.left, inner.right), (inner.right, inner.left)):
                    if nonnegative((other - rest - dropped * factor) * sign):
                        return _combine(operator, rest + kept * factor, other)
    return Compound(operator, *sorted((left, right), key=_key))


def _last(extent: Index) -> Index:
    """The greatest coordinate along an axis. The axis is not empty, so a clamp of its extent at zero does nothing."""
    if isinstance(extent, Compound) and extent.operator == "max" and 0 in (extent.left, extent.right):
        return extent.left + extent.right - 1
    return extent - 1


def _accumulate(summed: Terms, more: Terms, sign: int = 1) -> None:
    for atoms, factor in more.items():
        summed[atoms] = summed.get(atoms, 0) + sign * factor
        if not summed[atoms]:
            del summed[atoms]


@lru_cache(maxsize=_CACHE_SIZE)
def _multiply(left: Index, right: Index) -> Index:
    result: Terms = {}
    for left_atoms, left_factor in terms(left).items():
        for right_atoms, right_factor in terms(right).items():
            _accumulate(result, {tuple(sorted(left_atoms + right_atoms, key=_key)): left_factor * right_factor})
    return from_terms(result)


def _contains(summed: Terms, part: Terms) -> bool:
    return all(summed.get(atoms) == factor for atoms, factor in part.items())


def _rejoin_quotient_and_remainder(summed: Terms) -> bool:
    """Rewrites one `x // d * d + x % d` to `x`, which is what makes a reshape cost nothing."""
    for atoms, factor in summed.items():
        for position, atom in enumerate(atoms):
            if isinstance(atom, Compound) and atom.operator == "%":
                scale = from_terms({atoms[:position] + atoms[position + 1 :]: factor})
                partner = terms(scale * atom.right * divide(atom.left, atom.right)[0])
                if partner and atoms not in partner and _contains(summed, partner):
                    _accumulate(summed, {**partner, atoms: factor}, -1)
                    _accumulate(summed, terms(scale * atom.left))
                    return True
    return False


def _lies_below(index: Index, limit: Index) -> bool:
    return nonnegative(index) and nonnegative(limit - 1 - index)


def _without(atoms: Monomial, removed: Monomial) -> Monomial | None:
    left = list(atoms)
    for atom in removed:
        if atom not in left:
            return None
        left.remove(atom)
    return tuple(left)


def _split_multiples(index: Index, divisor: Index) -> tuple[Index, Index]:
    """`(whole, rest)` with `index == whole * divisor + rest`, moving only terms that the divisor divides."""
    leading_atoms, leading_factor = next(iter(terms(divisor).items()))
    whole: Terms = {}
    rest = dict(terms(index))
    for atoms, factor in terms(index).items():
        others = _without(atoms, leading_atoms)
        if not atoms and not isinstance(divisor, Expr):
            _accumulate(whole, terms(factor // divisor))
            _accumulate(rest, terms(factor // divisor * divisor), -1)
        elif others is not None and factor % leading_factor == 0:
            part = {others: factor // leading_factor}
            multiple = terms(from_terms(part) * divisor)
            if _contains(rest, multiple):
                _accumulate(whole, part)
                _accumulate(rest, multiple, -1)
    return from_terms(whole), from_terms(rest)


def _skew(index: Index, divisor: Index) -> Index:
    """What to take out of the quotient where rows are read again one element longer, as in Transformer-XL's shift.

    `(15*row + key) // 8` is `2*row + (key - row) // 8`, whose last term has only two values.
    """
    if isinstance(divisor, Expr):
        return 0
    steps = terms(index).items()
    skew = from_terms({atoms: (n + 1) // divisor for atoms, n in steps if atoms and n > 4 and (n + 1) % divisor == 0})
    low, high = bounds(index - skew * divisor)
    return skew if high - low < 2 * divisor <= bounds(index)[1] - bounds(index)[0] else 0


def _common_factors(index: Index, divisor: Index) -> list[Index]:
    """The proper factors that `divisor` shares with a term of `index`, largest first. None is ever negative."""
    factors: dict[Index, None] = {}
    for atoms, factor in terms(index).items():
        if not atoms:
            continue
        for divisor_atoms, divisor_factor in terms(divisor).items():
            factor = math.gcd(factor, divisor_factor)
            atoms = tuple(atom for atom in dict.fromkeys(atoms) if atom in divisor_atoms)
        for signed in (from_terms({atoms: factor}), from_terms({atoms: -factor})):
            if nonnegative(signed) or nonnegative(_split_multiples(divisor, signed)[0] - 1):
                factors[signed] = None
                break
    return sorted((factor for factor in factors if factor not in (1, divisor)), key=lambda factor: -bounds(factor)[1])
