"""Index maps: between coordinates and row-major offsets, and back through a reshape or a transpose."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from buildsys.ir.symbolic import (
    Index,
    Shape,
    Symbol,
    bounds,
    compounds,
    coordinate,
    divide,
    linear_in,
    nonnegative,
    product,
    substitute,
    symbols,
    total,
)


def coordinates(shape: Iterable[Index], prefix: str = "i") -> Shape:
    """One coordinate an axis, named by position so that equal nodes have equal bodies. An axis of extent 1 gets 0."""
    return tuple(0 if extent == 1 else coordinate(f"{prefix}{axis}", extent) for axis, extent in enumerate(shape))


def bind(axes: Iterable[Index], indices: Iterable[Index]) -> dict[Symbol, Index]:
    """The substitution that puts `indices` in the place of the coordinates `axes`."""
    return {axis: index for axis, index in zip(axes, indices, strict=True) if isinstance(axis, Symbol)}


def extent_of(axis: Index) -> Index:
    return axis.extent if isinstance(axis, Symbol) and axis.extent is not None else 1


def coordinates_in(index: Index) -> frozenset[Symbol]:
    return frozenset(symbol for symbol in symbols(index) if symbol.extent is not None)


def row_major_strides(shape: Sequence[Index]) -> Shape:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flatten(indices: Iterable[Index], shape: Sequence[Index]) -> Index:
    return total(index * stride for index, stride in zip(indices, row_major_strides(shape), strict=True))


def unflatten(offset: Index, shape: Sequence[Index]) -> Shape:
    """The coordinates of `offset`. The first is not wrapped, so an offset past the end stays out of bounds."""
    indices = []
    for extent in reversed(shape[1:]):
        offset, index = divide(offset, extent)
        indices.append(index)
    return (offset, *reversed(indices)) if shape else ()


def bounds_conditions(indices: Iterable[Index], shape: Iterable[Index]) -> Shape:
    """Expressions that are all nonnegative exactly when `indices` lie inside `shape`, less those proved to be."""
    pairs = ((index, extent - 1 - index) for index, extent in zip(indices, shape, strict=True))
    return tuple(dict.fromkeys(condition for pair in pairs for condition in pair if not nonnegative(condition)))


def strides_of(offset: Index, axes: Sequence[Index]) -> tuple[Shape, Index] | None:
    """`(strides, base)` if `offset` is affine in the coordinates `axes`."""
    strides = []
    moving = frozenset(axis for axis in axes if isinstance(axis, Symbol))
    for axis in axes:
        line = linear_in(offset, axis) if isinstance(axis, Symbol) else (0, offset)
        if line is None or symbols(line[0]) & moving:
            return None
        strides.append(line[0])
        offset = line[1]
    return None if symbols(offset) & moving else (tuple(strides), offset)


def split_digits(offset: Index, axes: Sequence[Index]) -> tuple[Index, list[Symbol], Shape]:
    """Splits each coordinate that `offset` divides into a high and a low digit, which undoes reshapes.

    Returns the offset over the digits, the digits from major to minor, and `axes` in terms of them.
    """
    digits = [axis for axis in axes if isinstance(axis, Symbol)]
    rebuilt = tuple(axes)
    while split := _next_split(offset, digits):
        digit, high, low = split
        mapping = {digit: high * extent_of(low) + low}
        position = digits.index(digit)
        digits[position : position + 1] = [high, low]
        offset, rebuilt = substitute(offset, mapping), tuple(substitute(axis, mapping) for axis in rebuilt)
    return offset, digits, rebuilt


def invert(offset: Index, axes: Sequence[Index], size: Index, target: Index) -> Shape | None:
    """The values of `axes` at which `offset` equals `target`, if `offset` visits each of `size` elements once."""
    offset, digits, rebuilt = split_digits(offset, axes)
    affine = strides_of(offset, digits)
    if affine is None or affine[1] != 0:
        return None
    by_stride = dict(zip(affine[0], digits, strict=True))
    order: list[Symbol] = []
    covered: Index = 1
    while covered in by_stride:
        order.insert(0, by_stride.pop(covered))
        covered = covered * extent_of(order[0])
    if len(order) != len(digits) or covered != size:
        return None
    solution = bind(order, unflatten(target, [extent_of(digit) for digit in order]))
    return tuple(substitute(axis, solution) for axis in rebuilt)


def _next_split(offset: Index, digits: list[Symbol]) -> tuple[Symbol, Symbol, Symbol] | None:
    for atom in compounds(offset):
        if atom.operator in ("//", "%") and isinstance(atom.left, Symbol) and atom.left in digits:
            count, excess = divide(extent_of(atom.left), atom.right)
            if excess == 0 and bounds(count)[1] > 1 and not coordinates_in(atom.right):
                name = atom.left.name
                return atom.left, coordinate(f"{name}h", count), coordinate(f"{name}l", atom.right)
    return None
