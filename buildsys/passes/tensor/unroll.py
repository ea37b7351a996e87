"""Unrolls a loop, and batches over its iterations the work that depends on no earlier iteration.

Each such tensor gains a first axis over those iterations, so GEMVs become one GEMM. What depends on the carried state
still runs one iteration at a time, and reads its slice of the results.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from buildsys.ir import scalar
from buildsys.ir.execute import ALIGNMENT
from buildsys.ir.indexing import bind, coordinates, flatten, unflatten
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, Symbol, bounds, ceil_divide, maximum, minimum, round_up, symbols, total
from buildsys.ir.tensor import Custom, Graph, Loop, Map, Node
from buildsys.passes.tensor.rewriting import Rewriter, remove_dead_nodes, replace_loads


def unroll_loops(graph: Graph, depth: int, workspace: int) -> Graph:
    """`workspace` bounds the bytes that this adds to each loop's, at every shape."""
    rewriter, loops, dimensions = Rewriter(graph), [], dict(graph.dimensions)
    for position, loop in enumerate(graph.loops):
        free = _free_nodes(loop)
        is_independent = not loop.carries and not any(
            loop.counter in symbols(r.condition) for r in loop.body.requirements
        )
        # A later loop would still read the rows in their old layout.
        is_independent &= all(loop.results.isdisjoint(later.operands) for later in graph.loops[position:])
        is_independent &= not any(isinstance(node, Custom) for v in loop.results for node in graph.consumers.get(v, ()))
        if depth > 1 and free and (is_independent or not all(isinstance(node, Map) for node in free)):
            count = _iterations_together(loop, free, depth, workspace)
            loop = _in_batches(loop, free, count, rewriter) if is_independent else _with_work_ahead(loop, free, count)
        loops.append(loop)
        dimensions |= {each.counter: 0 for inner in loop.body.nested() for each in inner.loops if each.keeps_rows}
    if graph.loops:
        rewriter.graph = replace(graph, loops=tuple(loops), dimensions=dimensions)
    rewriter.nodes = list(map(rewriter.updated, graph.nodes))
    return rewriter.finish()


def _free_nodes(loop: Loop) -> list[Node]:
    """The nodes that need no carried value, in a loop whose trip count and shapes are known when it starts."""
    body, bound = loop.body, {carry.current for carry in loop.carries}
    extents = (extent for node in body.nodes for extent in (*node.output.shape, *node.inner_extents))
    if loop.measured or body.measured or body.loops or any(loop.counter in symbols(e) for e in extents):
        return []
    if any(isinstance(node, Custom) for node in body.nodes) or bounds(loop.trips)[1] <= 1:
        return []
    for node in body.nodes:
        if not bound.isdisjoint(node.inputs):
            bound.add(node.output)
    return [node for node in body.nodes if node.output not in bound]


def _iterations_together(loop: Loop, free: list[Node], depth: int, workspace: int) -> Index:
    """As many as are allowed, evened out so that the last batch is nearly full."""
    # Twice, for the copies in other types and layouts that later passes may add.
    each = 2 * total(round_up(node.output.size * node.output.dtype.arithmetic.bytes, ALIGNMENT) for node in free)
    most, trips = maximum(1, minimum(depth, workspace // maximum(each, 1))), maximum(loop.trips, 1)
    return maximum(1, minimum(depth, ceil_divide(trips, maximum(1, ceil_divide(trips, most)))))


class _Batch:
    """The free nodes again, for `count` iterations from `first`. Those that are the same in each gain no axis."""

    def __init__(self, loop: Loop, free: list[Node], count: Index, first: Index) -> None:
        self.count, (self.turn,) = count, coordinates((count,))
        # Padding repeats the last iteration, so it raises no error that a real iteration does not.
        self.position = {loop.counter: minimum(first + self.turn, maximum(loop.trips - 1, 0))}
        self.wide: dict[Value, Node] = {}
        self.varying: set[Value] = set()
        for node in free:
            if loop.counter in node.symbols or not self.varying.isdisjoint(node.inputs):
                self.varying.add(node.output)
            self.wide[node.output] = self._widened(node)

    def _widened(self, node: Node) -> Node:
        extra = (self.count,) if node.output in self.varying else ()
        output = replace(node.output, name=f"{node.output.name}.unrolled", shape=(*extra, *node.output.shape))
        mapping = bind(node.axes, coordinates(output.shape)[len(extra) :]) | self.position
        moved = node.with_bodies(lambda body: scalar.substitute(body, mapping))
        return replace(replace_loads(moved, lambda load: self._read(load.value, load.indices)), output=output)

    def _read(self, value: Value, indices: Sequence[Index | Scalar]) -> Scalar:
        source = self.wide[value].output if value in self.wide else value
        return scalar.load(source, (self.turn, *indices) if value in self.varying else indices)

    def rows(self, value: Value, width: Index) -> Map:
        """Each iteration's `value`, at the start of a row."""
        output = Value(f"{value.name}.rows", value.dtype, (self.count, width))
        place = coordinates(output.shape)[1]
        element = self._read(value, unflatten(place, value.shape))
        return Map(output, self.wide[value].origins, scalar.select(scalar.holds(value.size - 1 - place), element, 0))

    def body(self, like: Graph, results: Iterable[Map]) -> Graph:
        outputs = {node.output.name: node for node in results}
        nodes = (*self.wide.values(), *outputs.values())
        return remove_dead_nodes(replace(like, outputs={n: node.output for n, node in outputs.items()}, nodes=nodes))


def _in_batches(loop: Loop, free: list[Node], count: Index, outer: Rewriter) -> Loop:
    """A loop over whole batches, whose rows lie end to end."""
    batch, batches = _Batch(loop, free, count, loop.counter * count), ceil_divide(loop.trips, count)
    results, collected = [], {}
    for row, rows in loop.collected.items():
        results.append(batch.rows(row, rows.shape[1]))
        collected[results[-1].output] = new = replace(rows, shape=(batches, count * rows.shape[1]))
        outer.redirects[rows] = partial(_read_rows, new)
    condition = batches - 1 - loop.counter
    return replace(loop, condition=condition, trips=batches, body=batch.body(loop.body, results), collected=collected)


def _read_rows(rows: Value, load: Load) -> Scalar:
    position = load.position
    assert position is not None  # The importer reads them through a view.
    element = scalar.load(rows, unflatten(flatten(position, load.value.shape), rows.shape))
    return scalar.select(scalar.inside(position, load.value.shape), element, 0)


def _with_work_ahead(loop: Loop, free: list[Node], count: Index) -> Loop:
    """Every `count`th iteration starts with a branch that does the free work of those to come."""
    body, batch = loop.body, _Batch(loop, free, count, loop.counter)
    turn, once = loop.counter % count, Symbol(f"{loop.counter.name}:ahead", 0, 1)
    # A view is no work, and what is the same in each iteration gains nothing.
    worked = {node.output for node in free if not (isinstance(node, Map) and node.is_view)} & batch.varying
    nodes, results, collected = list(body.nodes), [], {}
    for position, node in enumerate(body.nodes):
        value = node.output
        if value in worked and (value in body.results or any(n.output not in worked for n in body.consumers[value])):
            results.append(batch.rows(value, value.size))
            kept = collected[results[-1].output] = Value(f"{value.name}.ahead", value.dtype, (1, count * value.size))
            nodes[position] = Map(
                value, node.origins, scalar.load(kept, (0, turn * value.size + flatten(node.axes, value.shape)))
            )
    if not results:
        return loop
    body = replace(body, dimensions={**body.dimensions, once: 0})
    ahead = batch.body(replace(body, requirements=()), results)
    branch = Loop(loop.origin, once, -turn - once, 1, ahead, (), (), collected, {}, keeps_rows=True)
    return replace(loop, body=remove_dead_nodes(replace(body, nodes=tuple(nodes), loops=(branch,))))
