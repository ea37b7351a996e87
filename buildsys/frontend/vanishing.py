"""Axes that are squeezed away just when they are 1, as by `Squeeze` with no axes, or PyTorch's `If` around one.

Ranks are static, so such an axis is kept. Each node that reads it is also imported without it, as the model has it at
that size. If both give the same elements, the kept form serves every size; otherwise that size is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from itertools import combinations

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Operand
from buildsys.frontend.refusal import Refusal
from buildsys.ir import scalar
from buildsys.ir.indexing import bind, bounds_conditions, coordinates, flatten
from buildsys.ir.scalar import Apply, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, Symbol, bounds, maximum, product, substitute, total
from buildsys.ir.tensor import Contract, Map, Node, Reduce

MOST_VANISHING = 3  # dimensions at one node; each subset of them is tried


def forbid_ones(graph: Builder, extents: Collection[Index], why: str) -> None:
    """Refuses the shapes where all of them are 1."""
    names = " and ".join(map(str, extents))
    graph.require(total(maximum(x - 1, 1 - x) for x in extents) - 1, f"{why}, {names} must not be 1")


def forbid_all(graph: Builder, operands: Sequence[Operand]) -> None:
    """For what crosses into or out of a subgraph, or into a kernel of the recipe's."""
    for x in (each for each in operands if isinstance(each, Value)):
        for axis in sorted(graph.vanishing.get(x, ())):
            forbid_ones(graph, [x.shape[axis]], "since a node squeezes that axis away")


def may_vanish(extent: Index) -> bool:
    low, high = bounds(extent)
    return not isinstance(extent, int) and low <= 1 <= high


def follow(
    graph: Builder,
    operands: Sequence[Operand],
    results: Sequence[Operand],
    build: Callable[[list[Operand]], list[Operand]],
) -> None:
    """Marks the axes that vanish in `results`, which `build` made of `operands`."""
    marked = [x for x in operands if isinstance(x, Value) and x in graph.vanishing]
    dimensions = list(dict.fromkeys(x.shape[axis] for x in marked for axis in graph.vanishing[x]))
    dropped: dict[tuple[Index, ...], list[frozenset[int]] | None] = {}
    for count in range(1, min(len(dimensions), MOST_VANISHING + 1) + 1):
        for ones in combinations(dimensions, count):
            dropped[ones] = _dropped_at(graph, ones, operands, results, build) if count <= MOST_VANISHING else None
    alone = {ones[0]: found for ones, found in dropped.items() if len(ones) == 1 and found is not None}
    for ones, found in dropped.items():
        parts = [alone[x] for x in ones if x in alone]
        if len(parts) == len(ones) == 1 and found is not None:
            for result, axes in zip(results, found, strict=True):
                if axes and isinstance(result, Value):
                    graph.vanishing[result] = axes.union(graph.vanishing.get(result, ()))
        elif found is None or found != [frozenset().union(*each) for each in zip(*parts, strict=True)]:
            forbid_ones(graph, ones, "since an earlier node squeezes that axis away")


def _dropped_at(
    graph: Builder,
    ones: Sequence[Index],
    operands: Sequence[Operand],
    results: Sequence[Operand],
    build: Callable[[list[Operand]], list[Operand]],
) -> list[frozenset[int]] | None:
    """The axes that each result lacks where those dimensions are 1; or None, if more than that differs."""

    def squeezed(x: Operand) -> Operand:
        if not isinstance(x, Value) or x not in graph.vanishing:
            return x
        kept = [axis for axis, extent in enumerate(x.shape) if axis not in graph.vanishing[x] or extent not in ones]
        shape, rank = [x.shape[axis] for axis in kept], len(x.shape)
        return graph.view(x, shape, lambda at: [at[kept.index(a)] if a in kept else 0 for a in range(rank)])

    with graph.inside(graph.new_region()):
        try:
            true = build([squeezed(x) for x in operands])
        except (Refusal, ValueError, IndexError):
            return None
    found = [
        lacking_axes(graph, ones, kept, real, operands) if kept or real else frozenset()
        for kept, real in zip(results, true, strict=True)
    ]
    return None if None in found else [each for each in found if each is not None]


def lacking_axes(
    graph: Builder, ones: Sequence[Index], kept: Operand, real: Operand, given: Collection[Operand]
) -> frozenset[int] | None:
    """The axes of `kept` without which it is `real`, where each of `ones` is 1. Both are computed from `given`."""
    if not isinstance(kept, Value) or not isinstance(real, Value):
        return None
    meaning = _Meaning(graph, ones, given)
    if kept.dtype is not real.dtype or meaning.of(kept) != meaning.of(real):
        return None
    for axes in (frozenset(), frozenset(axis for axis, extent in enumerate(kept.shape) if extent in ones)):
        if meaning.sized([x for axis, x in enumerate(kept.shape) if axis not in axes]) == meaning.sized(real.shape):
            return axes
    return None


class _Meaning:
    """Describes a tensor's elements in row-major order, in a way that axes of 1 do not change."""

    def __init__(self, graph: Builder, ones: Sequence[Index], given: Collection[Operand]) -> None:
        self.graph, self.ones, self.known = graph, ones, dict[Operand, object](zip(given, given, strict=True))
        self.sizes: dict[Symbol, Index] = {x: 1 for x in ones if isinstance(x, Symbol)}
        self.numbers: dict[object, int] = {}  # They keep descriptions shallow.

    def sized(self, indices: Sequence[Index]) -> Shape:
        return tuple(1 if index in self.ones else substitute(index, self.sizes) for index in indices)

    def of(self, value: Value) -> object:
        if value not in self.known:
            node = self.graph.known.producers.get(value)
            if value.data is not None and value.data.size < 64:
                self.known[value] = (value.dtype, value.data.tobytes())
            else:
                self.known[value] = self._of_node(node) if isinstance(node, Map | Reduce | Contract) else value
        return self.known[value]

    def _coordinates(self, extents: Shape, prefix: str) -> Shape:
        longer = iter(coordinates([x for x in self.sized(extents) if x != 1], prefix))
        return tuple(0 if x == 1 else next(longer) for x in self.sized(extents))

    def _of_node(self, node: Node) -> object:
        axes, inner = self._coordinates(node.output.shape, "at"), self._coordinates(node.inner_extents, "over")
        mapping = self.sizes | bind(node.axes + node.inner, axes + inner)
        body = scalar.substitute(node.term if isinstance(node, Contract) else node.bodies[0], mapping)
        space, parts = tuple(x for x in axes + inner if x != 0), dict[Scalar, object]()
        for part in scalar.walk(body):
            parts[part] = self.numbers.setdefault(self._of_part(part, parts), len(self.numbers))
        if isinstance(body, Load) and body.position is not None and len(space) == sum(x != 0 for x in axes):
            shape, source = self.sized(node.output.shape), self.sized(body.value.shape)
            if product(shape) == product(source) and flatten(body.position, source) == flatten(axes, shape):
                return self.of(body.value) if node.output.dtype is body.value.dtype else node
        return getattr(node, "combiner", "add"), node.output.dtype, space, parts[body]

    def _of_part(self, part: Scalar, parts: dict[Scalar, object]) -> object:
        if isinstance(part, Apply):
            return part.operation, part.type, *(parts[each] for each in part.operands)
        if not isinstance(part, Load):
            return part
        shape = self.sized(part.value.shape)
        if part.position is not None:
            return self.of(part.value), flatten(part.position, shape), bounds_conditions(part.position, shape)
        pairs = (pair for pair in zip(part.indices, shape, strict=True) if pair != (0, 1))
        return self.of(part.value), *((parts[x] if isinstance(x, Scalar) else ("at", x), size) for x, size in pairs)
