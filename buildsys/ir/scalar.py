"""The Tensor level's values, and the scalar expressions that say what one element of a value is.

Build expressions with the lower-case functions, which simplify; equal expressions are the same object.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from typing import Any

import numpy as np

from buildsys.ir import symbolic
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bounds_conditions
from buildsys.ir.interning import Interned, postorder
from buildsys.ir.operations import CONVERSIONS, PREDICATES, Array, compute
from buildsys.ir.symbolic import Expr, Index, Shape, Symbol, nonnegative


@dataclass(frozen=True, eq=False)
class Value:
    """A row-major tensor: an input, a constant (it has `data`) or the output of one node. Compared by identity."""

    name: str
    dtype: DType
    shape: Shape
    data: Array | None = field(default=None, repr=False)

    @property
    def size(self) -> Index:
        return symbolic.product(self.shape)


def constant(name: str, data: Array) -> Value:
    return Value(name, DType.of(data), data.shape, data)


class Scalar(metaclass=Interned):
    """An expression for one element. Python numbers beside it take its type."""

    @property
    def dtype(self) -> DType:
        raise NotImplementedError

    @property
    def children(self) -> tuple[Scalar, ...]:
        return ()

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Every coordinate and dimension in the expression."""
        return frozenset().union(*(symbolic.symbols(index) for part in walk(self) for index in _indices_of(part)))

    def __add__(self, other: Scalar | float) -> Scalar:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Scalar:
        return apply("add", other, self)

    def __sub__(self, other: Scalar | float) -> Scalar:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Scalar:
        return apply("sub", other, self)

    def __mul__(self, other: Scalar | float) -> Scalar:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Scalar:
        return apply("mul", other, self)

    def __truediv__(self, other: Scalar | float) -> Scalar:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Scalar:
        return apply("div", other, self)

    def __neg__(self) -> Scalar:
        return apply("neg", self)


@dataclass(frozen=True, eq=False)
class Literal(Scalar):
    value: float | int
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type


@dataclass(frozen=True, eq=False)
class Integer(Scalar):
    """An index as a number."""

    index: Expr

    @property
    def dtype(self) -> DType:
        return DType.INT64


@dataclass(frozen=True, eq=False)
class Holds(Scalar):
    """Whether `index >= 0`."""

    index: Expr

    @property
    def dtype(self) -> DType:
        return DType.BOOL


@dataclass(frozen=True, eq=False)
class Load(Scalar):
    """One element of `value`, or zero outside its bounds. An index that is a `Scalar` comes from data: a gather."""

    value: Value
    indices: tuple[Index | Scalar, ...]

    @property
    def dtype(self) -> DType:
        return self.value.dtype.arithmetic

    @property
    def children(self) -> tuple[Scalar, ...]:
        return tuple(index for index in self.indices if isinstance(index, Scalar))

    @property
    def position(self) -> Shape | None:
        """The indices, unless one comes from data."""
        return None if self.children else tuple(index for index in self.indices if not isinstance(index, Scalar))


@dataclass(frozen=True, eq=False)
class Apply(Scalar):
    """One of `operations.OPERATIONS`. `type` is the result's, or for a cast the type that it rounds to."""

    operation: str
    operands: tuple[Scalar, ...]
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type.arithmetic

    @property
    def children(self) -> tuple[Scalar, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Product(Scalar):
    """In an attention's score: the dot product of a query and a key."""

    @property
    def dtype(self) -> DType:
        return DType.FLOAT32


def literal(value: Any, dtype: DType) -> Scalar:
    with np.errstate(over="ignore"):
        return Literal(np.asarray(value).astype(dtype.arithmetic.numpy).item(), dtype.arithmetic)


def integer(index: Index) -> Scalar:
    return Integer(index) if isinstance(index, Expr) else literal(index, DType.INT64)


def as_index(scalar: Scalar) -> Index | None:
    """The index that `scalar` equals, if it depends on no data."""
    if isinstance(scalar, Integer):
        return scalar.index
    return int(scalar.value) if isinstance(scalar, Literal) and scalar.dtype.is_integer else None


def holds(*conditions: Index) -> Scalar:
    """Whether every one of `conditions` is at least zero."""
    if any(nonnegative(-1 - condition) for condition in conditions):
        return literal(False, DType.BOOL)
    tests = [Holds(index) for index in conditions if isinstance(index, Expr) and not nonnegative(index)]
    return reduce(lambda left, right: apply("and", left, right), tests, literal(True, DType.BOOL))


def inside(indices: Iterable[Index], shape: Iterable[Index]) -> Scalar:
    return holds(*bounds_conditions(indices, shape))


def load(value: Value, indices: Iterable[Index | Scalar]) -> Scalar:
    result = Load(value, tuple(_simplest_index(index) for index in indices))
    position = result.position
    if 0 in value.shape or (position is not None and is_literal(inside(position, value.shape), False)):
        return literal(0, value.dtype)
    if value.data is not None and position is not None and not any(isinstance(index, Expr) for index in position):
        return literal(value.data[tuple(index for index in position if not isinstance(index, Expr))], value.dtype)
    return result


def is_literal(scalar: Scalar, value: float) -> bool:
    return isinstance(scalar, Literal) and scalar.value == value


def cast(scalar: Scalar, dtype: DType) -> Scalar:
    """Converts like C: floats truncate toward zero, and anything but zero is true."""
    if isinstance(scalar, Apply) and scalar.operation == "cast":
        source = scalar.operands[0]
        if scalar.type is dtype:
            return scalar
        if isinstance(source, Integer) and dtype is DType.INT64 and _represents(scalar.type, source.index):
            return source
    return scalar if scalar.dtype is dtype else _fold("cast", (scalar,), dtype)


def bitcast(scalar: Scalar, dtype: DType) -> Scalar:
    """Reads the bits as another arithmetic type of the same width."""
    return scalar if scalar.dtype is dtype else _fold("bitcast", (scalar,), dtype)


def saturate(steps: Scalar) -> Scalar:
    """The whole steps as a byte, held between 0 and 255."""
    return apply("saturate", steps)


def select(condition: Scalar, if_true: Scalar | float, if_false: Scalar | float) -> Scalar:
    first, second = _typed((if_true, if_false))
    if isinstance(condition, Literal):
        return first if condition.value else second
    return first if first is second else Apply("select", (condition, first, second), first.dtype)


def require(scalar: Scalar, condition: Scalar) -> Scalar:
    """`scalar`; but where `condition` is false, the run ends with a "bad index" error."""
    return scalar if is_literal(condition, True) else Apply("require", (scalar, condition), scalar.dtype)


def apply(operation: str, *arguments: Scalar | float) -> Scalar:
    operands = _typed(arguments)
    dtype = DType.BOOL if operation in PREDICATES else CONVERSIONS.get(operation, (operands[0].dtype,))[-1]
    if not all(isinstance(operand, Literal) for operand in operands):
        simpler = _as_index_arithmetic(operation, operands) or _without_identity(operation, operands)
        if simpler is not None:
            return simpler
    return _fold(operation, operands, dtype)


def walk(*roots: Scalar) -> list[Scalar]:
    """Every part of the expressions once, operands first."""
    return postorder(roots, lambda scalar: scalar.children)


def loads(*roots: Scalar) -> list[Load]:
    return [part for part in walk(*roots) if isinstance(part, Load)]


def rewrite(
    root: Scalar, replace: Callable[[Scalar], Scalar] | None = None, mapping: Mapping[Symbol, Index] | None = None
) -> Scalar:
    """Rebuilds `root` from the leaves up: substitutes `mapping` in indices, simplifies, then calls `replace`."""
    done: dict[Scalar, Scalar] = {}
    for part in walk(root):
        rebuilt = part
        if mapping or any(done[child] is not child for child in part.children):
            rebuilt = _rebuild(part, done, mapping or {})
        # Simplifying may leave just an operand, which has been through `replace` already.
        is_new = all(rebuilt is not done[child] for child in part.children)
        done[part] = replace(rebuilt) if replace and is_new else rebuilt
    return done[root]


def substitute(root: Scalar, mapping: Mapping[Symbol, Index]) -> Scalar:
    changes = {symbol: index for symbol, index in mapping.items() if symbol != index and symbol in root.symbols}
    return rewrite(root, None, changes) if changes else root


def _rebuild(part: Scalar, done: Mapping[Scalar, Scalar], mapping: Mapping[Symbol, Index]) -> Scalar:
    if isinstance(part, Integer | Holds):
        return (integer if isinstance(part, Integer) else holds)(symbolic.substitute(part.index, mapping))
    if isinstance(part, Load):
        return load(
            part.value, (done[i] if isinstance(i, Scalar) else symbolic.substitute(i, mapping) for i in part.indices)
        )
    if not isinstance(part, Apply):
        return part
    operands = [done[operand] for operand in part.operands]
    if part.operation in ("cast", "bitcast"):
        return (cast if part.operation == "cast" else bitcast)(operands[0], part.type)
    if part.operation == "select":
        return select(*operands)
    return require(*operands) if part.operation == "require" else apply(part.operation, *operands)


def _indices_of(part: Scalar) -> Iterable[Index]:
    if isinstance(part, Load):
        return (index for index in part.indices if not isinstance(index, Scalar))
    return (part.index,) if isinstance(part, Integer | Holds) else ()


def _simplest_index(index: Index | Scalar) -> Index | Scalar:
    if not isinstance(index, Scalar):
        return index if isinstance(index, Expr) else int(index)
    widened = cast(index, DType.INT64)
    known = as_index(widened)
    return widened if known is None else known


def _represents(dtype: DType, index: Expr) -> bool:
    if dtype.is_float:
        return dtype.bytes >= 4 and max(-index.low, index.high) <= 2 ** (np.finfo(dtype.numpy).nmant + 1)
    return dtype.lowest <= index.low and index.high <= dtype.highest


def _typed(arguments: Iterable[Scalar | float]) -> tuple[Scalar, ...]:
    arguments = tuple(arguments)
    dtype = next(argument.dtype for argument in arguments if isinstance(argument, Scalar))
    return tuple(argument if isinstance(argument, Scalar) else literal(argument, dtype) for argument in arguments)


def _fold(operation: str, operands: tuple[Scalar, ...], dtype: DType) -> Scalar:
    known = [np.asarray(operand.value, operand.dtype.numpy) for operand in operands if isinstance(operand, Literal)]
    if len(known) == len(operands):
        return literal(compute(operation, known, dtype), dtype)
    return Apply(operation, operands, dtype)


def _as_index_arithmetic(operation: str, operands: tuple[Scalar, ...]) -> Scalar | None:
    """Keeps arithmetic on shapes and coordinates inside `Index`, where it can be reasoned about."""
    left, right = as_index(operands[0]), as_index(operands[-1])
    if left is None or right is None:
        return None
    divisible = operation in ("div", "rem") and nonnegative(left) and nonnegative(right)
    match operation:
        case "add" | "sub" | "mul":
            result = left * right if operation == "mul" else left + right if operation == "add" else left - right
            return integer(result) if _never_wraps(result) else None
        case "neg":
            return integer(-left)
        case "abs":
            return integer(symbolic.maximum(left, -left))
        case "min" | "max":
            return integer(symbolic.minimum(left, right) if operation == "min" else symbolic.maximum(left, right))
        case "div" | "rem" if divisible and (symbolic.bounds(right)[0] > 0 or symbolic.divide(left, right)[1] == 0):
            return integer(symbolic.divide(left, right)[operation == "rem"])
        case "less" | "less_equal" | "equal":
            sides = (left - right, right - left) if operation == "equal" else (right - left - (operation == "less"),)
            test = holds(*sides)
            return test if isinstance(test, Literal) or all(map(_never_wraps, sides)) else None
    return None


def _never_wraps(index: Index) -> bool:
    """An index is exact and int64 is not, so arithmetic that may overflow is left to the kernel."""
    return symbolic.magnitude(index) <= DType.INT64.highest


def _without_identity(operation: str, operands: tuple[Scalar, ...]) -> Scalar | None:
    """Only rules that hold for NaN and infinity too: `x * 0` and `x - x` stay."""
    if len(operands) != 2:
        return None
    for kept, other, on_right in ((operands[0], operands[1], True), (operands[1], operands[0], False)):
        if not isinstance(other, Literal):
            continue
        if other.dtype is DType.BOOL and operation in ("and", "or"):
            return kept if bool(other.value) == (operation == "and") else other
        if other.value == 0 and (operation == "add" or (operation == "sub" and on_right)):
            return kept
        if other.value == 1 and (operation == "mul" or (operation in ("div", "pow") and on_right)):
            return kept
        if operation == "pow" and on_right and other.value in (2, 3):
            return kept * kept if other.value == 2 else kept * kept * kept
    return None
