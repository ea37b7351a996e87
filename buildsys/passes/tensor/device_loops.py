"""Hands branches and loops that data decides to the device, where no shape depends on what it decides.

The host then never learns the loop's counter, nor the extents that it used to read for the condition. Both become
scalars in memory, and the condition becomes one more carried value.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial, reduce

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Holds, Integer, Load, Scalar, Value
from buildsys.ir.symbolic import Compound, Expr, Index, Symbol, bounds, nonnegative, symbols, terms
from buildsys.ir.tensor import Carry, Custom, Graph, Loop, Map, Node
from buildsys.passes.tensor.rewriting import Rewriter


def hand_loops_to_device(graph: Graph) -> Graph:
    """Takes the outermost graph, which lists the dimensions of all."""
    changed = _within(graph)
    gone = _set_during_the_run(graph) - _set_during_the_run(changed)
    return replace(changed, dimensions={each: size for each, size in graph.dimensions.items() if each not in gone})


def _set_during_the_run(graph: Graph) -> set[Symbol]:
    return set(graph.measured).union(*(loop.symbols for loop in graph.loops))


def _within(graph: Graph) -> Graph:
    graph = replace(graph, loops=tuple(replace(loop, body=_within(loop.body)) for loop in graph.loops))
    chosen = [loop for loop in graph.loops if _may_hand_over(loop, graph)]
    while True:
        # A loop that waits for an extent makes a round trip to the host anyway, so it stays with the host.
        needed = _needed_by_host(graph, chosen)
        kept = [loop for loop in chosen if needed.isdisjoint(_decided_by_data(loop, graph))]
        if kept == chosen:
            break
        chosen = kept
    if not chosen:
        return graph
    known = {
        symbol: scalar.load(value, [0] * len(value.shape))
        for symbol, value in graph.measured.items()
        if any(symbol in symbols(loop.condition) for loop in chosen)
    }
    rewriter, loops = Rewriter(graph), list[Loop]()
    starts: dict[Loop, list[Node]] = {}
    for loop in graph.loops:
        new, starts[loop] = _handed_over(loop, graph, known) if loop in chosen else (loop, [])
        loops.append(new)
        for row, rows in loop.collected.items() if loop in chosen else ():
            rewriter.redirect(rows, new.collected[row])
    started = 0
    for node in graph.nodes:
        for loop in graph.loops_before(node)[started:]:
            rewriter.nodes += map(rewriter.updated, starts[loop])
            started += 1
        rewriter.nodes.append(_with_scalars(rewriter.updated(node), known))
    measured = {symbol: value for symbol, value in graph.measured.items() if symbol not in known}
    rewriter.graph = replace(graph, loops=tuple(loops), measured=measured)
    return rewriter.finish()


def _decided_by_data(loop: Loop, graph: Graph) -> set[Symbol]:
    return {loop.counter, *loop.measured, *(symbols(loop.condition) & graph.measured.keys())}


def _may_hand_over(loop: Loop, graph: Graph) -> bool:
    """Rows that are collected need room for as many iterations as there turn out to be, unless there is at most one."""
    own, inner = _decided_by_data(loop, graph), list(loop.body.nested())
    extents = _symbols_in(extent for each in inner for extent in _extents(each))
    scalars = [carry for carry in loop.carries if carry.current in loop.measured.values()]
    return (
        len(own) > 1
        and not any(each.measured for each in inner)
        and extents.isdisjoint(loop.symbols)
        and (not loop.collected or (bounds(loop.trips)[1] <= 1 and not loop.keeps_rows))
        and all(loop.results.isdisjoint(later.operands) for later in graph.loops if loop.collected)
        and not any(
            isinstance(node, Custom) for rows in loop.collected.values() for node in graph.consumers.get(rows, ())
        )
        and not any(each.measured or own & _all_symbols(each) for each in loop.body.loops)
        and not any(each.measured for body in inner for each in body.loops)
        # A requirement holds only if the body runs. One on the counter is an index's range, which a kernel can check.
        and all(loop.counter in symbols(each.condition) for each in loop.body.requirements)
        and not any(each.requirements for each in inner[1:])
        and all(isinstance(graph.producers[each.initial], Map) for each in scalars)
        and all(isinstance(loop.body.producers[each.next], Map) for each in scalars)
        and not any(loop.measured.keys() & node.symbols for node in loop.body.nodes)
    )


def _needed_by_host(graph: Graph, chosen: Collection[Loop]) -> set[Symbol]:
    """The symbols that must stay known to the host if the chosen loops are handed over."""
    rows = {each for loop in chosen for each in loop.collected.values()}
    needed = _symbols_in((*_extents(graph, rows), *(each.condition for each in graph.requirements)))
    used = frozenset[Symbol]().union(*(body.symbols for node in graph.nodes for body in node.bodies))
    for loop in graph.loops:
        if loop in chosen:
            needed |= loop.symbols & used
            needed |= (
                _all_symbols_within(loop.body) | _symbols_in(each.shape[1] for each in loop.collected.values())
            ) - {loop.counter}
            needed |= symbols(loop.condition) - _decided_by_data(loop, graph)
        else:
            needed |= _all_symbols(loop)
    return needed


def _symbols_in(indices: Iterable[Index]) -> set[Symbol]:
    return set[Symbol]().union(*map(symbols, indices))


def _extents(graph: Graph, ignored: Collection[Value] = ()) -> Iterator[Index]:
    for node in graph.nodes:
        yield from node.inner_extents
        yield from (extent for value in (node.output, *node.inputs) if value not in ignored for extent in value.shape)


def _all_symbols_within(body: Graph) -> set[Symbol]:
    found = _symbols_in(each.condition for each in body.requirements)
    return found.union(*(node.symbols for node in body.nodes), *map(_all_symbols, body.loops))


def _all_symbols(loop: Loop) -> set[Symbol]:
    shapes = (extent for value in (*loop.operands, *loop.results) for extent in value.shape)
    return _symbols_in((loop.condition, loop.trips, *shapes)) | _all_symbols_within(loop.body)


def _handed_over(loop: Loop, graph: Graph, known: Mapping[Symbol, Scalar]) -> tuple[Loop, list[Node]]:
    """The new loop, and the nodes that give it its first counter and flag."""
    origins, body = (loop.origin,), loop.body
    counter, flag = (
        Carry(
            *(
                Value(f"{loop.counter}.{role}.{part}", DType.INT64, ())
                for part in ("initial", "current", "next", "final")
            )
        )
        for role in ("counter", "flag")
    )
    dropped = {symbol: next(c for c in loop.carries if c.current is value) for symbol, value in loop.measured.items()}
    first = {symbol: graph.producers[each.initial].bodies[0] for symbol, each in dropped.items()}
    now = {loop.counter: scalar.load(counter.current, ())}
    nodes = [_with_scalars(node, now) for node in body.nodes]
    bodies = {node.output: node.bodies for node in nodes}
    following = {symbol: bodies[each.next][0] for symbol, each in dropped.items()} | {
        loop.counter: now[loop.counter] + 1
    }

    def holds(condition: Index, values: Mapping[Symbol, Scalar]) -> Scalar:
        return scalar.apply("less_equal", 0, _as_scalar(condition, {**known, **values}))

    goes_on = scalar.cast(holds(loop.condition, following), DType.INT64)
    for requirement in body.requirements:
        is_met = holds(requirement.condition, now)
        goes_on = scalar.require(scalar.select(is_met, goes_on, 0), is_met)
    nodes += [Map(counter.next, origins, following[loop.counter]), Map(flag.next, origins, goes_on)]
    zero = scalar.literal(0, DType.INT64)
    starts = scalar.cast(holds(loop.condition, first | {loop.counter: zero}), DType.INT64)
    captured = [graph.measured[symbol] for symbol in known if symbol in symbols(loop.condition)]
    carries = (flag, counter, *(each for each in loop.carries if each not in dropped.values()))
    unused = {value for each in dropped.values() for value in (each.initial, each.current, each.next)}

    def listed(*values: Value) -> tuple[Value, ...]:
        return tuple(value for value in dict.fromkeys(values) if value not in unused)

    rewriter = Rewriter(
        replace(
            body,
            inputs=listed(*body.inputs, flag.current, counter.current, *captured),
            outputs={value.name: value for value in listed(*body.outputs.values(), flag.next, counter.next)},
            requirements=(),
        )
    )
    rewriter.nodes = nodes
    new = replace(
        loop,
        condition=0,
        trips=0,
        body=rewriter.finish(),
        operands=listed(*loop.operands, flag.initial, counter.initial, *captured),
        carries=carries,
        collected={row: replace(rows, shape=(1, rows.shape[1])) for row, rows in loop.collected.items()},
        measured={},
        flag=flag.current,
    )
    return new, [_with_scalars(Map(flag.initial, origins, starts), known), Map(counter.initial, origins, zero)]


def _with_scalars(node: Node, values: Mapping[Symbol, Scalar]) -> Node:
    def converted(index: Index | Scalar) -> Index | Scalar:
        return _as_scalar(index, values) if isinstance(index, Expr) and index.symbols & values.keys() else index

    def change(part: Scalar) -> Scalar:
        if isinstance(part, Load):
            return scalar.load(part.value, map(converted, part.indices))
        if isinstance(part, Integer | Holds) and part.symbols & values.keys():
            number = _as_scalar(part.index, values)
            return scalar.apply("less_equal", 0, number) if isinstance(part, Holds) else number
        return part

    return node.with_bodies(partial(scalar.rewrite, replace=change)) if node.symbols & values.keys() else node


def _as_scalar(index: Index, values: Mapping[Symbol, Scalar]) -> Scalar:
    if not symbols(index) & values.keys():
        return scalar.integer(index)
    if isinstance(index, Symbol):
        return values[index]
    if isinstance(index, Compound):
        left, right = _as_scalar(index.left, values), _as_scalar(index.right, values)
        if index.operator in ("min", "max"):
            return scalar.apply(index.operator, left, right)
        remainder = scalar.apply("rem", left, right)
        if not nonnegative(index.left):
            remainder = scalar.apply("rem", remainder + right, right)
        return remainder if index.operator == "%" else scalar.apply("div", left - remainder, right)
    products = (
        reduce(partial(scalar.apply, "mul"), (_as_scalar(atom, values) for atom in atoms), scalar.integer(factor))
        for atoms, factor in terms(index).items()
    )
    return reduce(partial(scalar.apply, "add"), products)
