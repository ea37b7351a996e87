"""Where a padded tensor has its sequences and their positions, and where each element goes once tokens are packed."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from typing import Literal, TypeAlias

from buildsys.ir import symbolic
from buildsys.ir.indexing import flatten, unflatten
from buildsys.ir.scalar import Scalar
from buildsys.ir.symbolic import Index, Shape, divide

Indices: TypeAlias = "tuple[Index | Scalar, ...]"
Role: TypeAlias = Literal["sequence", "position", "other"]
Factors: TypeAlias = "tuple[tuple[Role, Index], ...]"


@dataclass(frozen=True)
class TokenLayout:
    """The factors of each axis, from major to minor, as (batch * heads, length, width) has two on its first.

    Packed, each factor is an axis: but the sequence has none, and the position's runs over all tokens.
    """

    axes: tuple[Factors, ...]

    def packed_shape(self, tokens: Index) -> Shape:
        factors = (factor for axis in self.axes for factor in axis)
        return tuple(tokens if role == "position" else extent for role, extent in factors if role != "sequence")

    def padded(self, packed: Shape, sequence: Index, position: Index) -> Shape:
        """The indices of an element, given those that it has when packed, and which token that is."""
        rest = iter(packed)

        def digit(role: Role) -> Index:
            own = sequence if role == "sequence" else next(rest)
            return position if role == "position" else own

        return tuple(flatten([digit(role) for role, _ in axis], [extent for _, extent in axis]) for axis in self.axes)

    def token(self, indices: Indices) -> Indices | None:
        """The sequence and the position that `indices` read."""
        digits = dict(self._digits(indices))
        return (digits["sequence"], digits["position"]) if digits.keys() >= {"sequence", "position"} else None

    def packed(self, indices: Indices, token: Index | Scalar) -> Indices:
        return tuple(token if role == "position" else x for role, x in self._digits(indices) if role != "sequence")

    def _digits(self, indices: Indices) -> Iterator[tuple[Role, Index | Scalar]]:
        for axis, index in zip(self.axes, indices, strict=True):
            roles, extents = zip(*axis, strict=True)
            if not isinstance(index, Scalar):
                yield from zip(roles, unflatten(index, extents), strict=True)
            elif len(axis) == 1:
                yield roles[0], index


def possible_layouts(shape: Shape, sequences: Index, length: Index) -> Iterator[TokenLayout]:
    """All that the shape allows. How the tensor is read decides between them."""
    for batch_axis, length_axis in product(range(len(shape)), repeat=2):
        known: list[list[tuple[Role, Index]]] = [[] for _ in shape]
        known[batch_axis].append(("sequence", sequences))
        known[length_axis].append(("position", length))
        yield from map(TokenLayout, product(*map(_orders, shape, known)))


def _orders(extent: Index, known: Sequence[tuple[Role, Index]]) -> list[Factors]:
    rest, excess = divide(extent, symbolic.product(each for _, each in known))
    other: list[tuple[Role, Index]] = [] if known and rest == 1 else [("other", rest)]
    return list(permutations((*known, *other))) if excess == 0 else []
