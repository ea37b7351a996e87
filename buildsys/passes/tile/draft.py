"""A group while it is still taking in nodes, and the test of whether one more can legally join it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, coordinates_in, extent_of, flatten, invert, unflatten
from buildsys.ir.scalar import Load, Value
from buildsys.ir.symbolic import Index, Shape, product, substitute
from buildsys.ir.tensor import Attention, CacheWrite, Contract, Custom, Map, Node, Reduce, Scatter
from buildsys.passes.tensor.rewriting import offset_of, only_symbols, safe_position


@dataclass(frozen=True)
class Refusal:
    reason: str


@dataclass(frozen=True)
class Placement:
    """Where a node's coordinates lie in its group's. A first row reduction also gives the group new ones: `rebase`."""

    position: Shape
    rebase: Shape | None = None
    gates: int = 1  # if more, the node has one element for each run of that many of the GEMM's columns


class Draft:
    """Every member computes one element at each point of `space`, or one a row if the group reduces rows.

    So a value passes from one member to the next without a trip to global memory.
    """

    def __init__(self, root: Node, number: int, reduces_rows: bool) -> None:
        self.root, self.number = root, number
        self.space = root.axes + root.inner if reduces_rows else root.axes
        self.columns: Shape = root.inner if reduces_rows else ()
        self.positions: dict[Node, Shape] = {}  # of each member's axes, and then of a row reduction's inner ones
        self.offsets: dict[Value, Index] = {}  # the element of each member's output that a point computes
        self.inputs: dict[Value, Index | None] = {}  # the element that a point reads, where that is one to one
        self.gates = 1
        self.refusals: list[str] = []
        self.refused: Value | None = None
        self.add(root, Placement(self.space))

    @property
    def anchor(self) -> Contract | Attention | None:
        return self.root if isinstance(self.root, Contract | Attention) else None

    @property
    def rows(self) -> Shape:
        return self.space[: len(self.space) - len(self.columns)]

    def add(self, node: Node, placement: Placement) -> None:
        if placement.rebase is not None:
            mapping = bind(self.space, placement.rebase)
            self.space, self.columns = node.axes + node.inner, node.inner
            self.positions = {n: tuple(substitute(i, mapping) for i in old) for n, old in self.positions.items()}
            self.offsets = {value: substitute(offset, mapping) for value, offset in self.offsets.items()}
            self.inputs = {
                v: None if offset is None else substitute(offset, mapping) for v, offset in self.inputs.items()
            }
        self.positions[node] = placement.position
        self.gates = max(self.gates, placement.gates)
        self.offsets[node.output] = (
            0 if isinstance(node, Scatter) else flatten(placement.position[: len(node.axes)], node.output.shape)
        )
        own = (node.axes + node.inner)[: len(placement.position)]
        # What a cache write takes from its own group passes in registers.
        passed = self.offsets if isinstance(node, CacheWrite) else [node.output]
        self.inputs |= dict.fromkeys(value for value in node.pinned if value not in passed)
        for load in node.loads:
            if load.value not in self.offsets and self.inputs.get(load.value) is None:
                offset = offset_of(load)
                dense = offset is not None and invert(offset, own, load.value.size, 0) is not None
                self.inputs[load.value] = substitute(offset or 0, bind(own, placement.position)) if dense else None

    def shares_window_with(self, node: Node) -> bool:
        """Whether `node` and the root are partial results over the same elements, which one loop can compute."""
        root = self.root
        if not isinstance(node, Reduce) or not isinstance(root, Reduce) or self.columns:
            return False
        is_alike = node.split_step == root.split_step == "partial" and (node.axes, node.inner) == (
            root.axes,
            root.inner,
        )
        return is_alike and set(node.inputs) == set(root.inputs)

    def place(self, node: Node) -> Placement | Refusal:
        """Legality alone: whether `node` reads, of each member, just the element that the same point computes."""
        if isinstance(node, Custom) or isinstance(self.root, Custom):
            return Refusal("a template of the recipe's own runs by itself")
        if any(isinstance(each, Scatter) for each in self.positions):
            return Refusal("a scatter in place ends its group")
        # Nothing else in the group can have read the cache, whose first reader comes after the write.
        if isinstance(node, Scatter) and (self.anchor or not isinstance(node, CacheWrite)):
            return Refusal("a scatter in place runs by itself")
        if isinstance(node, Contract | Attention):
            return Refusal("a group has one GEMM or attention, and it comes first")
        if isinstance(node, Reduce) and self.anchor:
            return Refusal("the GEMM's tile does not span the reduced axis")
        if self.gates > 1 or (len(self.positions) == 1 and isinstance(self.root, Contract) and self.root.gates > 1):
            return self._place_in_cell(node)
        for placement in self._proposals(node):
            if self._reads_in_place(node, placement) and self._reduces_columns(node, placement):
                return placement
        return Refusal("it reads elements that other tiles compute")

    def gate_of(self, load: Load, node: Node, position: Shape) -> Index | None:
        """How far past the first column of the point's hidden unit the node loads the GEMM's result."""
        assert isinstance(self.root, Contract)
        indices, gates = safe_position(load), self.root.gates
        if indices is None:
            return None
        offset = substitute(flatten(indices, load.value.shape), bind(node.axes, position))
        return offset - self.offsets[load.value] // gates * gates

    def _place_in_cell(self, node: Node) -> Placement | Refusal:
        assert isinstance(self.root, Contract)
        gemm, gates = self.root.output, self.root.gates
        if type(node) is Map and node.output.size * gates == gemm.size:
            placement = Placement(unflatten(self.offsets[gemm] // gates, node.output.shape), gates=gates)
            read = {self.gate_of(load, node, placement.position) for load in node.loads if load.value is gemm}
            if read <= set(range(gates)) and self._reads_in_place(node, placement, but=gemm):
                return placement
        return Refusal("it reads more than the gates of one hidden unit")

    def _proposals(self, node: Node) -> Iterator[Placement]:
        # A fallback's sum has coordinates of its own, wherever the node is placed.
        own, loads = (
            (node.axes, scalar.loads(node.body)) if isinstance(node, Map) else (node.axes + node.inner, node.loads)
        )
        for load in loads:
            offset, known = offset_of(load), self.offsets.get(load.value, self.inputs.get(load.value))
            if offset is None or known is None or invert(offset, own, load.value.size, 0) is None:
                continue
            if isinstance(node, Reduce) and not self.columns:
                if (rebase := invert(known, self.space, load.value.size, offset)) is not None:
                    yield Placement(own, rebase)
            elif (position := invert(offset, own, load.value.size, known)) is not None:
                yield Placement(position)
        ours, theirs = only_symbols(self.space), only_symbols(own)
        if self.columns and list(map(extent_of, ours)) == list(map(extent_of, theirs)):
            yield Placement(tuple(substitute(axis, bind(theirs, ours)) for axis in own))

    def _reads_in_place(self, node: Node, placement: Placement, but: Value | None = None) -> bool:
        mapping = bind((node.axes + node.inner)[: len(placement.position)], placement.position)
        rebase = bind(self.space, placement.rebase) if placement.rebase is not None else {}
        for load in node.loads:
            if load.value in self.offsets and load.value is not but:
                position = safe_position(load)
                wanted = substitute(self.offsets[load.value], rebase)
                if position is None or substitute(flatten(position, load.value.shape), mapping) != wanted:
                    return False
        return True

    def _reduces_columns(self, node: Node, placement: Placement) -> bool:
        if not isinstance(node, Reduce) or placement.rebase is not None:
            return True
        kept, reduced = placement.position[: len(node.axes)], placement.position[len(node.axes) :]
        return (
            all(coordinates_in(index).issubset(self.rows) for index in kept)
            and all(coordinates_in(index).issubset(self.columns) for index in reduced)
            and product(node.extents) == product(map(extent_of, self.columns))
            and node.output.size == product(map(extent_of, self.rows))
        )
