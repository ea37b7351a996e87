"""What operators build Tensor IR with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

from buildsys.frontend.dimensions import TYPICAL_EXTENT, Dimensions
from buildsys.frontend.element_types import LOW_BIT_TYPES, ElementType
from buildsys.frontend.knowledge import Knowledge, Source
from buildsys.frontend.refusal import Refusal, expect
from buildsys.frontend.sizes import exact_index
from buildsys.ir import scalar, symbolic
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates, flatten, unflatten
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Scalar, Value, load
from buildsys.ir.symbolic import LARGEST_DIMENSION, Index, Shape, Symbol, nonnegative
from buildsys.ir.tensor import (
    AttentionByPadding,
    Contract,
    Custom,
    Loop,
    Map,
    Node,
    Origin,
    RaggedAttention,
    Reduce,
    Requirement,
    SampleRules,
    ScatterByCopy,
    UserKernel,
    WithFasterBody,
)

_MOST_EXTENT_STEPS = 64
_LEAST_SCATTERED_BYTES = 1 << 16  # A smaller tensor is copied sooner than a scatter's own launches start.

Indices: TypeAlias = "Iterable[Index | Scalar]"


@dataclass
class Region:
    """What has been built of the model's graph, or of a body that may be repeated, skipped or thrown away."""

    nodes: list[Node] = field(default_factory=list)
    requirements: dict[Index, Requirement] = field(default_factory=dict)
    measured: dict[Symbol, Value] = field(default_factory=dict)
    loops: list[Loop] = field(default_factory=list)
    # These two also hold what the regions around it have.
    measures: dict[Scalar, Symbol] = field(default_factory=dict)
    selections: dict[Value, Value] = field(default_factory=dict)  # by mask, so that all that it selects has one extent

    @property
    def symbols(self) -> frozenset[Symbol]:
        return frozenset(self.measured).union(*(loop.symbols for loop in self.loops))

    def equates(self, first: Index, second: Index) -> bool:
        return all(nonnegative(side) or side in self.requirements for side in (first - second, second - first))


class Builder:
    """Collects nodes and requirements. Bodies are given as functions of the output's (and the inner) coordinates."""

    def __init__(self, dimensions: Dimensions) -> None:
        self.dimensions = dimensions
        self.region = self._outermost = Region(requirements={r.condition: r for r in dimensions.range_requirements()})
        self.known = Knowledge()
        self.low_bit_types: dict[Value, str] = {}
        self.vanishing: dict[Value, frozenset[int]] = {}  # the axes that the model squeezes away when they are 1
        self.has_state = False
        self.sample_rules = SampleRules()
        self.origin = Origin("", "")
        self.iterations: list[Index] = []  # the number of the current one, in each loop around what is being built
        self._names: dict[str, int] = {}
        self.measured_operands: list[Value] = []  # the shapes, counts and bounds that come from data
        self._typical_measures: dict[Symbol, int] = {}

    def new_region(self) -> Region:
        return Region(measures=dict(self.region.measures), selections=dict(self.region.selections))

    @contextmanager
    def inside(self, region: Region) -> Iterator[None]:
        outer, self.region = self.region, region
        try:
            yield
        finally:
            self.region = outer

    def adopt(self, region: Region, waived: Index = -1) -> None:
        """Runs a region unconditionally, here. Its requirements do not apply where `waived >= 0`."""
        self.region.nodes += region.nodes
        self.region.measured |= region.measured
        self.region.loops += region.loops
        for each in region.requirements.values():
            self._require(each.condition if waived == -1 else symbolic.maximum(each.condition, waived), each.message)

    def new_symbol(self, role: str, high: int, typical: int) -> Symbol:
        """A dimension that is set during the run."""
        symbol = Symbol(self.fresh_name(f"{self.origin.name}:{role}"), 0, high)
        self._typical_measures[symbol] = min(max(typical, 0), high)
        return symbol

    def typical_sizes(self) -> dict[Symbol, int]:
        return self.dimensions.typical() | self._typical_measures

    def typical(self, index: Index) -> int:
        return int(symbolic.evaluate(index, self.typical_sizes()))

    def index(self, element: Scalar) -> Index | None:
        """The index that `element` equals, if it follows from the dimensions with no rounding or wrapping."""
        found = exact_index(self.known.expand(element), self.known.shapes)
        if found is None:
            return None
        for condition, dtype in found[1].items():
            names = ", ".join(sorted(symbol.name for symbol in symbolic.symbols(condition)))
            message = (
                f"node {self.origin.name!r}: a size that the model computes from {names} is too large to be exact in "
                f"{dtype}; to serve this shape, give {names} a `max` under `dims` in the recipe"
            )
            self.region.requirements.setdefault(condition, Requirement(condition, message))
        return found[0]

    def measure(self, count: Scalar, most: Index = LARGEST_DIMENSION, typical: int = TYPICAL_EXTENT) -> Index:
        """`count` as an extent. If it depends on data, the run stops to read it, and fails unless it is in 0..most."""
        count = scalar.cast(count, DType.INT64)
        if (known := self.index(count)) is not None:
            return known
        if (array := self.known.array(self.single(count))) is not None:
            return int(array)
        return self._read_back(count, most, typical)

    def with_short_extents(self, value: Value) -> Value:
        """Has a kernel compute each extent whose formula is too long. A chain of nodes can double one at every step."""
        shape = tuple(
            self._read_back(scalar.integer(extent), extent, self.typical(extent)) if _is_long(extent) else extent
            for extent in value.shape
        )
        return value if shape == value.shape else self.view(value, shape, lambda at: at)

    def _read_back(self, count: Scalar, most: Index, typical: int) -> Index:
        if count not in self.region.measures:
            high = min(symbolic.bounds(most)[1], LARGEST_DIMENSION)
            symbol = self.region.measures[count] = self.new_symbol("count", high, min(self.typical(most), typical))
            self.region.measured[symbol] = self.single(count)
        return self.region.measures[count]

    def fresh_name(self, stem: str) -> str:
        name = stem
        while name in self._names:
            self._names[stem] += 1
            name = f"{stem}.{self._names[stem]}"
        self._names[name] = 0
        return name

    def name_result(self, value: Value, name: str) -> Value:
        """Gives the newest value the name that the model has for it."""
        node = self.region.nodes.pop()
        assert node.output is value
        named = self._add(replace(node, output=replace(value, name=self.fresh_name(name))))
        self.vanishing |= {named: self.vanishing[value]} if value in self.vanishing else {}
        return self.typed(named, self.type(value))

    def type(self, value: Value) -> ElementType:
        return self.low_bit_types.get(value, value.dtype)

    def typed(self, value: Value, element: ElementType) -> Value:
        if not isinstance(element, DType):
            self.low_bit_types[value] = element
        return value

    def constant(self, data: Any, name: str = "") -> Value:
        array = np.asarray(data)
        name = self.fresh_name(name or self.origin.name)
        if array.dtype.name in LOW_BIT_TYPES:
            return self.typed(scalar.constant(name, array.view(np.uint8)), array.dtype.name)
        return scalar.constant(name, array)

    def map(self, shape: Iterable[Index], body: Callable[[Shape], Scalar], dtype: DType | None = None) -> Value:
        shape = tuple(shape)
        element = body(coordinates(shape))
        return self._add(Map(self._value(dtype or element.dtype, shape), (self.origin,), element))

    def single(self, element: Scalar) -> Value:
        return self.map((), lambda at: element)

    def reduce(
        self,
        combiner: str,
        shape: Iterable[Index],
        extents: Iterable[Index],
        body: Callable[[Shape, Shape], Scalar],
        dtype: DType | None = None,
    ) -> Value:
        shape, extents = tuple(shape), tuple(extents)
        element = body(coordinates(shape), coordinates(extents, "k"))
        output = self._value(dtype or element.dtype, shape)
        if all(extent == 1 for extent in extents):
            return self._add(Map(output, (self.origin,), element))
        return self._add(Reduce(output, (self.origin,), combiner, extents, element))

    def contract(
        self,
        shape: Iterable[Index],
        extents: Iterable[Index],
        operands: Callable[[Shape, Shape], tuple[Scalar, Scalar]],
        dtype: DType | None = None,
        terms: Callable[[Shape, Shape], Scalar] | None = None,
        may_round_left: bool = False,
    ) -> Value:
        shape, extents = tuple(shape), tuple(extents)
        left, right = operands(coordinates(shape), coordinates(extents, "k"))
        output = self._value(dtype or left.dtype, shape)
        node = Contract(output, (self.origin,), extents, left, right, left.dtype, may_round_left=may_round_left)
        return self._add(node.with_padding(terms(node.axes, node.inner)) if terms else node)

    def custom(self, dtype: DType, shape: Shape, operands: tuple[Value, ...], kernel: UserKernel) -> Value:
        return self._add(Custom(self._value(dtype, shape), (self.origin,), operands, kernel))

    def offer_in_place(self, copied: Value, base: Value, updates: Value, place: Callable[[Shape], Indices]) -> Value:
        """Notes that the newest map is also `base` with `updates` written at distinct places, if they are few.

        `place` may add nodes, and each of its indices from data is a load from an int64 tensor.
        """
        size = self.typical(base.size)
        is_sparse = size * base.dtype.bytes >= _LEAST_SCATTERED_BYTES and 0 < 4 * self.typical(updates.size) <= size
        if not is_sparse or self.region is not self._outermost:
            return copied
        node = self.region.nodes.pop()
        assert isinstance(node, Map) and node.output is copied
        target = load(base, place(coordinates(updates.shape)))
        if isinstance(target, scalar.Load) and target.position is None:
            node = ScatterByCopy(copied, node.origins, node.body, target, updates)
        return self._add(node)

    def offer_ragged(self, ragged: RaggedAttention) -> None:
        """Notes that the newest map, which ends an attention over padded sequences, is also `ragged`."""
        if self.region is self._outermost:
            node = self.region.nodes.pop()
            assert isinstance(node, Map) and node.output is ragged.output
            self._add(AttentionByPadding(node.output, node.origins, node.body, ragged))

    def offer_faster(self, value: Value, body: Callable[[Shape], Scalar]) -> Value:
        if self.region is not self._outermost:
            return value
        axes = coordinates(value.shape)
        return self._add(
            WithFasterBody(self._value(value.dtype, value.shape), (self.origin,), load(value, axes), body(axes))
        )

    def view(self, value: Value, shape: Iterable[Index], source: Callable[[Shape], Indices]) -> Value:
        return self.typed(self.map(shape, lambda at: load(value, source(at)), value.dtype), self.type(value))

    def reshape(self, value: Value, shape: Iterable[Index]) -> Value:
        shape = tuple(shape)
        return self.view(value, shape, lambda at: _reshaped(at, shape, value.shape))

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        shape = [value.shape[axis] for axis in order]
        return self.view(value, shape, lambda at: [at[order.index(axis)] for axis in range(len(order))])

    def elementwise(self, body: Callable[..., Scalar], *values: Value, dtype: DType | None = None) -> Value:
        shapes = [value.shape for value in values]
        values = tuple(reduce(self.stretched, shapes, value) for value in values)
        shape = self.broadcast(*(value.shape for value in values))
        return self.map(shape, lambda at: body(*(broadcast_load(value, at) for value in values)), dtype)

    def convert(self, value: Value, dtype: DType) -> Value:
        if value.dtype is dtype:
            return value
        return self.elementwise(lambda x: scalar.cast(x, dtype.arithmetic), value, dtype=dtype)

    def vector(self, indices: Sequence[Index]) -> Value:
        return self.map([len(indices)], lambda at: choose(at[0], [scalar.integer(index) for index in indices or [0]]))

    def array(self, value: Value, role: str) -> Array:
        found = self.known.array(value)
        if found is None:
            raise self.known.not_known(value, role)
        return found

    def scalars(self, value: Value, role: str) -> list[Scalar]:
        """The elements of a short list. Each that depends on no data is an index."""
        elements, flat = self.known.elements(value), self.reshape(value, [value.size])
        if elements is None:
            raise Refusal(f"{role} must have a small, fixed number of elements, not {value.size}")
        indices = [self.index(element) for element in elements]
        if None in indices:
            self.measured_operands.append(value)
        return [
            scalar.cast(load(flat, [position]), DType.INT64) if index is None else scalar.integer(index)
            for position, index in enumerate(indices)
        ]

    def integers(self, value: Value, role: str, signed: bool = False) -> list[Index]:
        """The elements of a short list, which may depend on the dimensions, or on data."""
        if self.known.source(value) is Source.CONSTANTS:
            return self.known_integers(value, role)
        if not signed:
            return [self.measure(each) for each in self.scalars(value, role)]
        return [
            self.measure(x)
            if scalar.as_index(x) is not None
            else self.measure(relu(x), typical=1) - self.measure(relu(-x), typical=0)
            for x in self.scalars(value, role)
        ]

    def known_integers(self, value: Value, role: str) -> list[Index]:
        """The elements of a short list, which may depend on the dimensions."""
        if self.known.source(value) is Source.CONSTANTS:
            return [int(number) for number in self.array(value, role).flat]
        elements = self.known.elements(value)
        indices = [index for element in elements or () if (index := self.index(element)) is not None]
        if elements is None or len(indices) < len(elements):
            raise self.known.not_known(value, role)
        return indices

    def require(self, condition: Index, message: str) -> None:
        """Makes the runtime refuse the shapes where `condition < 0`."""
        self._require(condition, f"node {self.origin.name!r}: {message}")

    def _require(self, condition: Index, message: str) -> None:
        if not nonnegative(condition) and condition not in self.region.requirements:
            # What a body needs says nothing of the model's dimensions, since it may never run.
            if self.region is self._outermost:
                reason = message.removeprefix(f"node {self.origin.name!r}: ")
                expect(not nonnegative(-1 - condition), reason)
                self.dimensions.learn_nonnegative(condition, reason, self.origin.name)
            self.region.requirements[condition] = Requirement(condition, message)

    def agree(self, first: Index, second: Index, what: str) -> Index:
        """Requires two extents to be equal, and returns the simpler."""
        if first == second:
            return first
        message = f"{what} must be equal, but are {first} and {second}"
        if self.region is self._outermost:
            self.dimensions.learn_zero(first - second)
        self.require(first - second, message)
        self.require(second - first, message)
        return min(first, second, key=lambda extent: (len(symbolic.symbols(extent)) > 0, len(str(extent))))

    def expect_alike(self, role: str, extent: Index) -> None:
        """Says that axes in this role are meant to be equal if they have one name, though no node needs that."""

    def agree_shapes(self, first: Sequence[Index], second: Sequence[Index], what: str) -> Shape:
        expect(len(first) == len(second), f"{what} must be equal, but are {list(first)} and {list(second)}")
        return tuple(self.agree(left, right, what) for left, right in zip(first, second, strict=True))

    def broadcast(self, *shapes: Shape) -> Shape:
        """Only an extent that is never more than 1 is stretched."""
        result: list[Index] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, extent in enumerate(shape, len(result) - len(shape)):
                result[axis] = self._broadcast_extent(result[axis], extent)
        return tuple(result)

    def _broadcast_extent(self, first: Index, second: Index) -> Index:
        if first in (1, second) or second == 1:
            return second if first == 1 else first
        for small, other in ((first, second), (second, first)):
            if _is_stretched(small):  # such as `x[-1:]`, which is empty if `x` is
                self.require(small - symbolic.minimum(other, 1), f"the broadcast extent {small} must not be zero")
                return other
        return self._equal_extent(first, second)

    def _equal_extent(self, first: Index, second: Index) -> Index:
        """Where one is an input's, the runtime may repeat that input: see `survey`."""
        return self.agree(first, second, "broadcast extents")

    def stretched(self, value: Value, shape: Shape) -> Value:
        """Repeats `value` along each axis where it is 1 and `shape` is not, if only the data can tell."""
        extents, measured = list(value.shape), self.region.measured.keys()
        for axis in range(-min(len(extents), len(shape)) if measured and self.region is self._outermost else 0, 0):
            own, other = extents[axis], shape[axis]
            is_from_data = not measured.isdisjoint(symbolic.symbols(own - other))
            if is_from_data and nonnegative(1 - symbolic.bounds(own)[0]) and not any(map(_is_stretched, (own, other))):
                extents[axis] = own + (other - 1) * (1 - symbolic.minimum(symbolic.maximum(own - 1, 1 - own), 1))
        if tuple(extents) == value.shape:
            return value
        pairs = list(zip(extents, value.shape, strict=True))
        return self.view(
            value,
            extents,
            lambda at: [
                x if new == old else symbolic.minimum(x, old - 1) for x, (new, old) in zip(at, pairs, strict=True)
            ],
        )

    def broadcast_to(self, value: Value, shape: Sequence[Index], what: str) -> None:
        """Requires that `broadcast_load` of `value` is right at every point of `shape`."""
        expect(len(value.shape) <= len(shape), f"{what} has too many axes")
        for extent, full in zip(reversed(value.shape), reversed(shape), strict=False):
            if self._broadcast_extent(full, extent) != full:
                self.agree(extent, full, f"the extents of {what} and its partner")

    def _value(self, dtype: DType, shape: Shape) -> Value:
        for extent in shape:
            if isinstance(extent, int) and extent < 0:
                raise Refusal(f"the shape {list(shape)} has a negative extent")
            self.require(extent, f"the extent {extent} must not be negative")
        return Value(self.fresh_name(self.origin.name), dtype, shape)

    def _add(self, node: Node) -> Value:
        self.region.nodes.append(node)
        self.known.add(node)
        return node.output


def broadcast_load(value: Value, at: Sequence[Index]) -> Scalar:
    return load(value, broadcast_indices(value.shape, at))


def broadcast_indices(shape: Shape, at: Sequence[Index]) -> Shape:
    def is_repeated(extent: Index, index: Index) -> bool:
        # A coordinate of that very extent is in bounds even where the extent is 0. Passes cannot prove that of a 0.
        return _is_stretched(extent) and not (isinstance(index, Symbol) and index.extent == extent)

    pairs = zip(shape, at[len(at) - len(shape) :], strict=True)
    return tuple(0 if is_repeated(extent, index) else index for extent, index in pairs)


def _is_long(extent: Index) -> bool:
    return next(islice(symbolic.compounds(extent), _MOST_EXTENT_STEPS, None), None) is not None


def _is_stretched(extent: Index) -> bool:
    return extent != 0 and nonnegative(1 - extent)


def choose(position: Index, choices: Sequence[Scalar]) -> Scalar:
    """`choices[position]`"""
    result = choices[-1]
    for number in reversed(range(len(choices) - 1)):
        result = scalar.select(scalar.holds(number - position), choices[number], result)
    return result


def replaced(items: Sequence[Any], axis: int, *new: Any) -> tuple[Any, ...]:
    """`items` with `new` in the place of the one at `axis`."""
    return (*items[:axis], *new, *items[axis + 1 :])


def relu(x: Scalar) -> Scalar:
    return scalar.apply("max", x, 0)


def number(index: Index, dtype: DType) -> Scalar:
    return scalar.cast(scalar.integer(index), dtype.arithmetic)


def _reshaped(at: Shape, new: Shape, old: Shape) -> Shape:
    """Treats each run of axes with the same size in both shapes apart, which keeps the arithmetic small."""
    if 0 in new or 0 in old:
        return (0,) * len(old)
    indices: list[Index] = []
    start = 0
    for end in range(1, len(new) + 1):
        size, rest = symbolic.product(new[start:end]), old[len(indices) :]
        count = next((n for n in range(len(rest) + 1) if symbolic.product(rest[:n]) == size), None)
        if count is not None:
            indices += unflatten(flatten(at[start:end], new[start:end]), rest[:count])
            start = end
    return (*indices, *unflatten(flatten(at[start:], new[start:]), old[len(indices) :]))
