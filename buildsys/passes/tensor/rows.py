"""Proves that a batch's rows are independent, so that a server may run several requests as one.

A value is either the same for every batch, or has one axis of `outer * batch * inner` places, of which row `r` owns
those at `(o * batch + r) * inner + i`. A node is independent if an element of row `r` reads only elements of that row,
and nothing else about it depends on `r` or on the batch's size. By induction, each row then gets what it would alone.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from buildsys.ir import scalar
from buildsys.ir.execute import Batching
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.scalar import Holds, Integer, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, Symbol, coordinate, divide, substitute, symbols
from buildsys.ir.tensor import (
    REQUEST_ROWS,
    Attention,
    Contract,
    Graph,
    Map,
    Node,
    Reduce,
    ScatterByCopy,
    WithFasterBody,
)
from buildsys.passes.tensor.rewriting import AnyNode, named, remove_dead_nodes, replace_loads

# An expression that is still unproved at this size is given up.
_MOST_PARTS = 400


@dataclass(frozen=True)
class Layout:
    axis: int
    inner: Index

    def row_at(self, position: Shape, batch: Symbol) -> Index:
        return position[self.axis] // self.inner % batch


def prove_independent_rows(graph: Graph) -> Batching:
    graph = graph.as_named or graph
    # No server feeds an input that has a default.
    graph = replace(graph, inputs=tuple(x for x in graph.inputs if x.name not in graph.leeway.defaults))
    reason = _interface_fault(graph)
    if reason is None:
        batch = graph.inputs[0].shape[0]
        assert isinstance(batch, Symbol)
        reason = _Proof(batch).fault_in(remove_dead_nodes(graph))
        if reason is None:
            return Batching(batch.name, "")
    return Batching(None, reason)


def find_rows(graph: Graph, batch: Symbol) -> dict[Value, Layout] | str:
    """Where each tensor has its rows, which an input has on its one axis of that extent; or why they may be mixed."""
    proof = _Proof(batch)
    return proof.fault_in(graph) or proof.layouts


def with_rows_in_front(node: AnyNode, batch: Symbol) -> AnyNode:
    """For a node that has no rows, but is to read something of each."""
    wider = replace(node.output, shape=(batch, *node.output.shape))
    mapping = bind(node.axes, coordinates(wider.shape)[1:])
    return replace(node, output=wider).with_bodies(lambda body: scalar.substitute(body, mapping))


def reading_row(node: AnyNode, widened: Mapping[Value, Value], row: Index) -> AnyNode:
    """`widened` has the outputs of `with_rows_in_front`, by the values that they replace."""
    return replace_loads(node, lambda x: scalar.load(widened[x.value], (row, *x.indices)) if x.value in widened else x)


def _interface_fault(graph: Graph) -> str | None:
    if graph.feedback:
        return "it keeps state from one run to the next"
    if graph.leeway.squeezes:
        return "the rank of an output depends on its sizes"
    if graph.measured:
        return "its shapes depend on its data"
    batch = next((extent for value in graph.inputs[:1] for extent in value.shape[:1]), None)
    if not isinstance(batch, Symbol):
        return "its first input does not start with a dimension that varies"
    if batch.low > 1:
        return f"{batch} cannot be 1"
    for name, value in (*((value.name, value) for value in graph.inputs), *graph.outputs.items()):
        if value.shape[:1] != (batch,) or any(batch in symbols(extent) for extent in value.shape[1:]):
            return f"'{name}' does not have {batch} as its first axis and nowhere else"
    return None


class _Proof:
    def __init__(self, batch: Symbol) -> None:
        # Where a row exists the batch is not empty, and knowing so undoes broadcasts.
        self.batch, self.size = batch, Symbol(f"{batch.name} rows", 1, batch.high)
        self.row = coordinate("row", self.size)
        self.layouts: dict[Value, Layout] = {}
        # Maps that may yet prove harmless once their readers are known, such as a range that numbers the rows.
        self.deferred: dict[Value, tuple[Map, Node | None]] = {}

    def fault_in(self, graph: Graph) -> str | None:
        self.layouts = {x: Layout(x.shape.index(self.batch), 1) for x in graph.inputs if self.batch in x.shape}
        outputs = frozenset(graph.outputs.values())
        for original in graph.nodes:
            if type(original) not in (Map, ScatterByCopy, WithFasterBody, Reduce, Contract, Attention):
                return f"{named(original)} is of a kind that the proof does not cover"
            if any(value.name == REQUEST_ROWS for value in original.inputs):  # It mixes only the rows of one request.
                self.layouts[original.output] = Layout(0, 1)
                continue
            suspects = (self.deferred[value][1] for value in original.inputs if value in self.deferred)
            suspect = next(filter(None, suspects), None)
            node = self._with_deferred_inlined(original)
            reads_rows = any(value in self.layouts for value in node.inputs)
            may_wait = node.output not in outputs and len(scalar.walk(*node.bodies)) <= _MOST_PARTS
            has_rows = any(self.batch in symbols(extent) for extent in node.output.shape)
            if isinstance(node, Map) and may_wait and has_rows and not reads_rows:
                self.deferred[node.output] = node, None
            elif self._prove(node):
                continue
            elif isinstance(node, Map) and may_wait:
                self.deferred[node.output] = node, suspect or (node if reads_rows else None)
            else:
                return f"{named(suspect or node)} may mix rows, or depend on their number or order"
        return None

    def _with_deferred_inlined(self, node: Node) -> Node:
        def inline(load: Load) -> Scalar:
            if load.value not in self.deferred or load.position is None:
                return load
            return self.deferred[load.value][0].element(load.position)

        # An index becomes known when its own load is inlined, which happens first.
        return replace_loads(node, inline) if any(value in self.deferred for value in node.inputs) else node

    def _prove(self, node: Node) -> bool:
        """Records where the output's rows lie, if the node is independent."""
        if not all(self._is_free(self._nonempty(extent)) for extent in node.inner_extents):
            return False
        extents = {axis: self._nonempty(extent) for axis, extent in enumerate(node.output.shape)}
        varying = [axis for axis, extent in extents.items() if not self._is_free(extent)]
        mapping: dict[Symbol, Index] = {self.batch: self.size}
        for position, each in enumerate((*node.axes, *node.inner)):
            if isinstance(each, Symbol) and self.batch in symbols(extent_of(each)):
                mapping[each] = _counter(f"place{position}", self._nonempty(extent_of(each)))
        if not varying:
            return self._stays_in_row(node, mapping)
        axis, place = varying[0], node.axes[varying[0]]
        per_row, excess = divide(extents[axis], self.size)
        if len(varying) > 1 or excess != 0 or not self._is_free(per_row) or not isinstance(place, Symbol):
            return False
        for outer, inner in dict.fromkeys(((1, per_row), (per_row, 1))):
            mapping[place] = (_counter("outer", outer) * self.size + self.row) * inner + _counter("inner", inner)
            if self._stays_in_row(node, mapping):
                self.layouts[node.output] = Layout(axis, inner)
                return True
        return False

    def _stays_in_row(self, node: Node, mapping: dict[Symbol, Index]) -> bool:
        parts = scalar.walk(*(scalar.substitute(body, mapping) for body in node.bodies))
        return all(self._is_free(index) for part in parts for index in self._must_be_free(part))

    def _must_be_free(self, part: Scalar) -> Iterator[Index]:
        """Yields the row itself where the part cannot be independent at all."""
        if isinstance(part, Integer | Holds):
            yield part.index
        if not isinstance(part, Load):
            return
        if part.value in self.deferred:
            yield self.row
        layout = self.layouts.get(part.value)
        for axis, index in enumerate(part.indices):
            if layout is None or axis != layout.axis:
                yield 0 if isinstance(index, Scalar) else index
            elif isinstance(index, Scalar):
                yield self.row
            else:
                rest, inner = divide(index, layout.inner)
                outer, row = divide(rest, self.size)
                yield from (outer, inner) if row == self.row else (self.row,)

    def _nonempty(self, index: Index) -> Index:
        return substitute(index, {self.batch: self.size})

    def _is_free(self, index: Index) -> bool:
        return symbols(index).isdisjoint((self.row, self.size))


def _counter(name: str, extent: Index) -> Index:
    return 0 if extent == 1 else coordinate(name, extent)
