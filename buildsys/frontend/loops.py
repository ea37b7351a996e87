"""Repeats a step, or takes it on a condition: unrolled where that is short and fixed, and otherwise as a `Loop`."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field

import numpy as np

from buildsys.frontend.builder import Builder, Region
from buildsys.frontend.call import Operand
from buildsys.frontend.knowledge import Source
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import ALIGNMENT
from buildsys.ir.indexing import flatten
from buildsys.ir.interning import postorder
from buildsys.ir.scalar import Literal, Load, Scalar, Value, cast, integer, load
from buildsys.ir.symbolic import (
    LARGEST_DIMENSION,
    Index,
    Shape,
    Symbol,
    bounds,
    maximum,
    minimum,
    nonnegative,
    product,
    round_up,
    symbols,
)
from buildsys.ir.tensor import Carry, Graph, Loop, Node

UNROLLED_STEPS = 8  # A fixed number of steps up to this is unrolled, so that they fuse with each other.
TRUE = scalar.literal(True, DType.BOOL)


@dataclass(frozen=True)
class Iteration:
    state: Sequence[Operand]
    rows: Sequence[Value] = ()
    goes_on: Scalar = TRUE


Step = Callable[[Index, Sequence[Operand]], Iteration]


def unroll(graph: Builder, count: int, state: Sequence[Operand], step: Step) -> list[Iteration] | None:
    """Each iteration; or None, with nothing built, if the data decides when they stop."""
    iterations: list[Iteration] = []
    with graph.inside(region := graph.new_region()):
        for position in range(count):
            iterations.append(last := _take(graph, step, position, iterations[-1].state if iterations else state))
            if not isinstance(last.goes_on, Literal) and position + 1 < count:
                return None
            if scalar.is_literal(last.goes_on, False):
                break
    graph.adopt(region)
    return iterations


def loop(graph: Builder, count: Index, state: Sequence[Value], step: Step, starts: Scalar = TRUE) -> list[Value]:
    """The final state, and then the iterations' rows, each stacked along a new first axis."""
    body = _Body(graph, count)
    # Saying that a step lies below the count proves most of its indices to be in range.
    position = minimum(body.counter, count - 1) if bounds(count)[0] > 0 else body.counter
    shapes = [list(value.shape) for value in state]
    varying: dict[Symbol, tuple[int, int]] = {}
    while True:
        body.region = graph.new_region()
        with graph.inside(body.region):
            current = [body.placeholder(value, shape) for value, shape in zip(state, shapes, strict=True)]
            iteration = _take(graph, step, position, current)
        updated = [_like(graph, new, old) for new, old in zip(iteration.state, current, strict=True)]
        changing = [
            (number, axis)
            for number, shape in enumerate(shapes)
            for axis, extent in enumerate(shape)
            if extent not in varying and not body.region.equates(extent, updated[number].shape[axis])
        ]
        if not changing:
            break
        for number, axis in changing:
            typical = max(graph.typical(updated[number].shape[axis]), 2)
            shapes[number][axis] = symbol = graph.new_symbol("extent", LARGEST_DIMENSION, typical)
            varying[symbol] = (number, axis)
    for requirement in body.region.requirements.values():
        expect(not nonnegative(-1 - requirement.condition), requirement.message)
    for symbol, (number, axis) in varying.items():
        body.carry_integer(symbol, integer(state[number].shape[axis]), integer(updated[number].shape[axis]))
    finals = [body.carry(*each, varying) for each in zip(state, current, updated, strict=True)]
    if scalar.is_literal(iteration.goes_on, True):
        body.run_only(count * graph.measure(starts, 1))
    else:
        body.run_while(starts, iteration.goes_on)
    collected = [body.collect(row, body.steady_shape(row)) for row in iteration.rows]
    body.close()
    return [*finals, *(read() for read in collected)]


def once(graph: Builder, region: Region, count: Index, results: Sequence[Value]) -> list[Value]:
    """Runs `region` if `count` is 1, and not if it is 0. Each result gains a first axis of that extent."""
    body = _Body(graph, count)
    body.region = region
    collected = [body.collect(value, tuple(maximum(extent, 0) for extent in value.shape)) for value in results]
    body.close()
    return [read() for read in collected]


def _take(graph: Builder, step: Step, position: Index, state: Sequence[Operand]) -> Iteration:
    graph.iterations.append(position)
    try:
        return step(position, state)
    finally:
        graph.iterations.pop()


def _like(graph: Builder, new: Operand, old: Value) -> Value:
    if not isinstance(new, Value) or (graph.type(new), len(new.shape)) != (graph.type(old), len(old.shape)):
        raise Refusal("its state must keep its type and rank from one iteration to the next")
    return new


@dataclass
class _Body:
    """A loop while it is put together."""

    graph: Builder
    count: Index
    carries: list[Carry] = field(default_factory=list)
    collected: dict[Value, Value] = field(default_factory=dict)
    measured: dict[Symbol, Value] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.region = self.graph.new_region()
        self.counter = self.graph.new_symbol("step", min(bounds(self.count)[1], LARGEST_DIMENSION), 0)
        self.run_only(self.count)

    def run_only(self, count: Index) -> None:
        self.condition, self.trips = count - 1 - self.counter, count

    def run_while(self, starts: Scalar, goes_on: Scalar) -> None:
        going = self.graph.new_symbol("going", 1, 1)
        self.carry_integer(going, starts, goes_on)
        self.condition, self.trips = minimum(self.condition, going - 1), self.counter

    def placeholder(self, like: Value, shape: Sequence[Index]) -> Value:
        graph = self.graph
        value = Value(graph.fresh_name(graph.origin.name), like.dtype, tuple(shape))
        graph.known.hide(value, like)
        return graph.typed(value, graph.type(like))

    def carry(self, initial: Value, current: Value, updated: Value, varying: Container[Index] = ()) -> Value:
        initial = self.graph.view(initial, initial.shape, lambda at: at)
        shape = [new if old in varying else old for new, old in zip(updated.shape, current.shape, strict=True)]
        with self.graph.inside(self.region):
            updated = self.graph.view(updated, shape, lambda at: at)
        self.carries.append(Carry(initial, current, updated, self.placeholder(updated, current.shape)))
        return self.carries[-1].final

    def carry_integer(self, symbol: Symbol, initial: Scalar, updated: Scalar) -> None:
        first = self.graph.single(cast(initial, DType.INT64))
        with self.graph.inside(self.region):
            following = self.graph.single(cast(updated, DType.INT64))
        self.measured[symbol] = self.placeholder(first, ())
        self.carry(first, self.measured[symbol], following)

    def steady_shape(self, row: Value) -> Shape:
        """The row's shape as it is known outside. An extent that could change is carried, and required not to."""
        inner = {self.counter, *self.measured, *self.region.symbols}
        shape = list(row.shape)
        for axis, extent in enumerate(row.shape):
            if not inner.isdisjoint(symbols(extent)):
                shape[axis] = kept = self.graph.new_symbol("row", LARGEST_DIMENSION, self.graph.typical(extent))
                self.carry_integer(kept, integer(0), integer(extent))
                with self.graph.inside(self.region):
                    for difference in (extent - kept, kept - extent):
                        message = "each iteration must give an output of the same shape"
                        self.graph.require(maximum(difference, -self.counter), message)
        return tuple(maximum(extent, 0) for extent in shape)

    def collect(self, row: Value, shape: Shape) -> Callable[[], Value]:
        """Returns what reads the rows, once the loop is closed."""
        graph = self.graph
        with graph.inside(self.region):
            row = graph.view(row, row.shape, lambda at: at)
        width = round_up(product(shape), ALIGNMENT // row.dtype.bytes)
        rows = self.collected[row] = self.placeholder(row, (self.trips, width))
        return lambda: graph.view(rows, (self.trips, *shape), lambda at: (at[0], flatten(at[1:], shape)))

    def close(self) -> None:
        graph, region = self.graph, self.region
        outputs = [*(carry.next for carry in self.carries), *self.collected]
        if not outputs:
            return
        handed = [*region.measured.values(), *(value for inner in region.loops for value in inner.operands)]
        producers = {node.output: node for node in region.nodes}
        needed = postorder([*outputs, *handed], lambda value: producers[value].inputs if value in producers else ())
        own = {*producers, *(carry.current for carry in self.carries)}.union(*(inner.results for inner in region.loops))
        outer = [value for value in needed if value not in own and value.data is None]
        # The body's passes must see that a weight is one, however the model derives it.
        constants = {
            value: scalar.constant(value.name, np.array(graph.array(value, "a constant")))
            for value in outer
            if graph.known.source(value) is Source.CONSTANTS
        }
        captured = [value for value in outer if value not in constants]
        live = set(needed)
        body = Graph(
            inputs=(*(carry.current for carry in self.carries), *captured),
            outputs={value.name: value for value in outputs},
            nodes=tuple(_with_constants(node, constants) for node in region.nodes if node.output in live),
            dimensions=graph.typical_sizes(),
            requirements=tuple(region.requirements.values()),
            measured=region.measured,
            loops=tuple(region.loops),
        )
        operands = (*(carry.initial for carry in self.carries), *captured, *graph.region.measured.values())
        graph.region.loops.append(
            Loop(
                graph.origin,
                self.counter,
                self.condition,
                self.trips,
                body,
                operands,
                tuple(self.carries),
                self.collected,
                self.measured,
            )
        )


def _with_constants(node: Node, constants: dict[Value, Value]) -> Node:
    def redirect(part: Scalar) -> Scalar:
        return load(constants[part.value], part.indices) if isinstance(part, Load) and part.value in constants else part

    if constants.keys().isdisjoint(node.inputs):
        return node
    return node.with_bodies(lambda body: scalar.rewrite(body, redirect))
