"""Finds which input axes the graph's own operators tie together, and which of them may be 1 and broadcast.

The model is imported once more with a symbol for each axis, and that graph is only read. Where two symbols are
broadcast, the result has a third, which is 1 only if both are. A tensor with such an extent may be repeated along it
with no change to any result, until the extent is *pinned*: summed over, used as a number, or given as an output's.
So the runtime may repeat an input along an axis of 1, if each pinned extent has some source of the full size.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from buildsys.frontend.builder import Builder
from buildsys.frontend.dimensions import DeclaredShape, Dimensions, solved_for
from buildsys.frontend.knowledge import Source
from buildsys.ir import scalar
from buildsys.ir.indexing import bounds_conditions, coordinates_in, extent_of
from buildsys.ir.interning import postorder
from buildsys.ir.scalar import Holds, Integer, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Symbol, bounds, substitute, symbols
from buildsys.ir.tensor import Axis, Custom, Graph, Node
from buildsys.recipe.options import Dimension, Interface


class _Unlearning(Dimensions):
    def learn_nonnegative(self, condition: Index, message: str, node: str) -> None:
        pass

    def learn_zero(self, difference: Index) -> None:
        pass


class Survey(Builder):
    """`declared` has the extents that the names claim, and `learned` those that an import made of them."""

    def __init__(
        self, shapes: Mapping[str, DeclaredShape], interface: Interface, declared: Dimensions, learned: Dimensions
    ) -> None:
        self.shapes, self.bound = shapes, interface.inputs
        apart: dict[str, DeclaredShape] = {}
        ranges, typical = {}, dict[Index, int](learned.typical().items())
        for name in shapes:
            apart[name] = tuple(x if isinstance(x, int) else f"{name}:{n}" for n, x in enumerate(declared.shape(name)))
            for label, claimed, found in zip(apart[name], declared.shape(name), learned.shape(name), strict=True):
                low, high = bounds(claimed if isinstance(found, int) else found)
                if isinstance(label, str):
                    ranges[label] = Dimension(min(low, 1), high, typical.get(found))
        super().__init__(_Unlearning(apart, Interface(dims=ranges), False, learned.avoided))
        self.axes: dict[Symbol, Axis] = {}
        self.claims: dict[Symbol, Index] = {}
        for name in shapes:
            for axis, extent in enumerate(self.dimensions.shape(name)):
                if isinstance(extent, Symbol):
                    self.axes[extent], self.claims[extent] = (name, axis), declared.shape(name)[axis]
        self.sources = {symbol: frozenset([symbol]) for symbol in self.axes}
        self.solved: dict[Symbol, Index] = {}
        self.meetings: list[tuple[Index, Index]] = []
        self.roles: dict[str, list[Index]] = defaultdict(list)
        self.pinned: set[Symbol] = set()

    def index(self, element: Scalar) -> Index | None:
        found = super().index(element)
        return found and substitute(found, self.solved)

    def with_short_extents(self, value: Value) -> Value:
        shape = tuple(substitute(extent, self.solved) for extent in value.shape)
        self._pin(*(value.shape[axis] for axis in self.vanishing.get(value, ())))
        return super().with_short_extents(value if shape == value.shape else self.view(value, shape, lambda at: at))

    def agree(self, first: Index, second: Index, what: str) -> Index:
        if first == second:
            return first
        self._pin(first, second)
        self.meetings.append((first, second))
        first, second = substitute(first, self.solved), substitute(second, self.solved)
        for symbol in reversed(self.sources if self.region is self._outermost else {}):
            if symbol in symbols(first - second) and (formula := solved_for(symbol, first - second)) is not None:
                self.solved = {old: substitute(x, {symbol: formula}) for old, x in self.solved.items()}
                self.solved[symbol] = formula
                return substitute(first, self.solved)
        return super().agree(first, second, what)

    def expect_alike(self, role: str, extent: Index) -> None:
        self.meetings += ((other, extent) for other in self.roles[role])
        self.roles[role].append(extent)

    def broadcast_to(self, value: Value, shape: Sequence[Index], what: str) -> None:
        """Only `value` may be repeated."""
        pairs = zip(reversed(value.shape), reversed(shape), strict=False)
        self._pin(*(full for extent, full in pairs if extent not in (1, full)))
        super().broadcast_to(value, shape, what)

    def _equal_extent(self, first: Index, second: Index) -> Index:
        self.meetings.append((first, second))
        first, second = substitute(first, self.solved), substitute(second, self.solved)
        free = [x for x in (first, second) if isinstance(x, Symbol) and x in self.sources and x not in self.pinned]
        if first == second or not free:
            return self.agree(first, second, "broadcast extents")
        if len(free) == 1:
            return second if free[0] == first else first
        sources = self.sources[free[0]] | self.sources[free[1]]
        joined = next((symbol for symbol, known in self.sources.items() if known == sources), None)
        if joined is None:
            joined = Symbol(self.fresh_name("broadcast"), min(x.low for x in free), max(x.high for x in free))
            self.sources[joined], self.claims[joined] = sources, self.claims[free[0]]
            self._typical_measures[joined] = self.typical(first)
        return substitute(joined, self.solved)

    def _pin(self, *indices: Index) -> None:
        self.pinned.update(*map(symbols, indices))

    def read(self, graph: Graph) -> None:
        """Takes in the graph that was built with it."""
        for each in graph.nested():
            self._pin(*(requirement.condition for requirement in each.requirements))
            for node in _live_nodes(each):
                self._pin(*self._pinned_by(node))
                self.meetings += self._met_by_indexing(node)
            # No node shows what a loop does with its state and rows, so all that enters or leaves one stays as it is.
            for loop in each.loops:
                crossing = (*loop.operands, *loop.body.inputs, *loop.body.outputs.values(), *loop.results)
                self._pin(loop.condition, loop.trips, *(extent for value in crossing for extent in value.shape))
        self._pin(*(extent for value in graph.outputs.values() for extent in value.shape))

    def _pinned_by(self, node: Node) -> Iterator[Index]:
        yield from node.inner_extents
        yield from (x for x in node.output.shape if isinstance(node, Custom) or not isinstance(x, Symbol))
        yield from (x for value in node.inputs for x in value.shape if isinstance(node, Custom))
        for part in scalar.walk(*node.bodies):
            used: list[Index] = [part.index] if isinstance(part, Integer | Holds) else []
            for index, extent in zip(part.indices, part.value.shape, strict=True) if isinstance(part, Load) else ():
                if not (isinstance(index, Symbol) and index in node.axes and self._spreads(extent, extent_of(index))):
                    used += (extent, 0 if isinstance(index, Scalar) else index)
            yield from (x for index in used for x in (index, *map(extent_of, coordinates_in(index))))

    def _spreads(self, extent: Index, over: Index) -> bool:
        return extent == over or (extent in self.sources and (over not in self.sources or self._is_full(extent, over)))

    def _is_full(self, extent: Index, over: Index) -> bool:
        """Whether `over` has the full size whenever `extent` has."""
        assert isinstance(extent, Symbol) and isinstance(over, Symbol)
        return over in self.pinned or self.sources[extent] <= self.sources[over]

    def _met_by_indexing(self, node: Node) -> Iterator[tuple[Index, Index]]:
        """Exporters also read a mask by gathering it at positions that they count along another input."""
        for load in node.loads:
            for index, extent in zip(load.indices, load.value.shape, strict=True):
                counted: Iterable[Index] = ()
                if isinstance(index, Scalar):
                    if all(self.known.source(each.value) is not Source.DATA for each in scalar.loads(index)):
                        counted = node.output.shape
                elif bounds_conditions([index], [extent]):
                    counted = map(extent_of, coordinates_in(index))
                yield from ((factor, other) for other in counted for factor in (extent, *symbols(extent)))

    def _ties(self) -> Iterator[frozenset[Symbol]]:
        """Sets of axes whose names the graph bears out."""
        for first, second in self.meetings:
            for mapping in ({}, self.solved):
                sides = [substitute(first, mapping), substitute(second, mapping)]
                if sides[0] != sides[1] and substitute(sides[0] - sides[1], self.claims) == 0:
                    yield frozenset().union(*(self.sources.get(x, ()) for side in sides for x in symbols(side)))
        by_extent: dict[Index, set[Symbol]] = defaultdict(set)
        for symbol, sources in self.sources.items():
            by_extent[substitute(symbol, self.solved)] |= sources
        yield from (frozenset(each) for each in by_extent.values() if len(each) > 1)
        yield frozenset(symbol for symbol, (name, _) in self.axes.items() if name in self.bound)

    def untied(self) -> dict[Axis, str]:
        """A new name for each axis that has only its name in common with an earlier one, or with a formula."""
        ties, renamed = _merged(self._ties()), {}
        firsts: dict[object, dict[frozenset[Symbol], Axis]] = defaultdict(dict)
        for symbol, (name, axis) in self.axes.items():
            tie, label = next((each for each in ties if symbol in each), frozenset([symbol])), self.shapes[name][axis]
            first = firsts[label].setdefault(tie, (name, axis))
            is_idle_formula = not isinstance(self.claims[symbol], Symbol) and len(tie) == 1
            if name not in self.bound and (first != next(iter(firsts[label].values())) or is_idle_formula):
                renamed[name, axis] = f"{first[0]}_{first[1]}"
        return renamed

    def fixed_axes(self) -> set[Axis]:
        """Those that the graph allows only one size."""
        return {axis for symbol, axis in self.axes.items() if isinstance(self.solved.get(symbol), int)}

    def stretches(self) -> dict[Axis, int]:
        """The axes that may be 1, each with a group of which one at least must have the full size; 0 for no group."""
        sets = sorted(
            {self.sources[x] for x in self.pinned if x in self.sources}, key=lambda each: sorted(map(str, each))
        )
        groups: list[frozenset[Symbol]] = []
        for needed in sorted(sets, key=len):
            met = next((number for number, group in enumerate(groups) if group & needed), None)
            if met is None:
                groups.append(needed)
            else:
                groups[met] &= needed
        meeting = frozenset().union(*(self.sources.get(x, ()) for pair in self.meetings for x in pair))  # type: ignore[call-overload]
        numbers = {
            symbol: number if len(group) > 1 else None for number, group in enumerate(groups, 1) for symbol in group
        }
        found = {axis: numbers.get(symbol, 0) for symbol, axis in self.axes.items() if symbol in meeting}
        return {axis: group for axis, group in found.items() if group is not None}


def _live_nodes(graph: Graph) -> list[Node]:
    needed = postorder(graph.results, lambda x: graph.producers[x].inputs if x in graph.producers else ())
    return [graph.producers[x] for x in needed if x in graph.producers]


def _merged(sets: Iterable[frozenset[Symbol]]) -> list[frozenset[Symbol]]:
    merged: list[frozenset[Symbol]] = []
    for each in set(sets):
        merged = [each.union(*(x for x in merged if x & each)), *(x for x in merged if not x & each)]
    return merged
