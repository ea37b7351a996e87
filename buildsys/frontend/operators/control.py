"""If, Loop and Scan. What is known when the model is built is resolved then; the rest are steps of the plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from buildsys.frontend import loops
from buildsys.frontend.builder import Builder, Region, replaced
from buildsys.frontend.call import (
    Appended,
    Call,
    JoinedList,
    Operand,
    StackedList,
    TensorList,
    normal_axis,
    operator,
    tensor,
)
from buildsys.frontend.knowledge import Source
from buildsys.frontend.loops import TRUE, Iteration, Step
from buildsys.frontend.operators.generators import only_element
from buildsys.frontend.operators.movement import concatenate, stack, take
from buildsys.frontend.operators.sequences import appended, as_joined, stacked
from buildsys.frontend.refusal import Refusal, expect
from buildsys.frontend.vanishing import lacking_axes, may_vanish
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import (
    Apply,
    Literal,
    Scalar,
    Value,
    apply,
    holds,
    integer,
    is_literal,
    literal,
    load,
    select,
    walk,
)
from buildsys.ir.symbolic import (
    LARGEST_DIMENSION,
    Expr,
    Index,
    Symbol,
    maximum,
    nonnegative,
    product,
    substitute,
    symbols,
)
from buildsys.ir.tensor import Map

# Only an unrolled loop can do all that ONNX allows with a sequence, so a fixed one is unrolled up to this length.
_LONGEST_SEQUENCE = 1024
# A branch of so few maps costs less to compute in vain than to skip.
_CHEAP_MAPS = 4


def repeat(
    graph: Builder, count: Index, state: Sequence[Operand], step: Step, starts: Scalar = TRUE, unrolls: bool = False
) -> list[Operand]:
    """The final state, and then the iterations' rows, each stacked along a new first axis."""
    if count == 0 or is_literal(starts, False):
        with graph.inside(graph.new_region()):
            rows = step(0, state).rows
        shapes = [(0, *(extent if isinstance(extent, int) else 0 for extent in row.shape)) for row in rows]
        empty = [graph.constant(np.zeros(shape, row.dtype.numpy)) for row, shape in zip(rows, shapes, strict=True)]
        return [*state, *(graph.typed(new, graph.type(row)) for new, row in zip(empty, rows, strict=True))]
    most = min(count, _LONGEST_SEQUENCE) if isinstance(count, int) and is_literal(starts, True) else 0
    if iterations := loops.unroll(graph, most if unrolls or most <= loops.UNROLLED_STEPS else 0, state, step):
        has_ended = len(iterations) == count or is_literal(iterations[-1].goes_on, False)
        expect(has_ended, f"a loop over sequences may run at most {_LONGEST_SEQUENCE} steps")
        columns = zip(*(each.rows for each in iterations), strict=True)
        return [*iterations[-1].state, *(stack(graph, column, 0) for column in columns)]
    return _repeat_in_the_plan(graph, count, state, step, starts)


def _repeat_in_the_plan(
    graph: Builder, count: Index, state: Sequence[Operand], step: Step, starts: Scalar
) -> list[Operand]:
    """What each iteration appends to a sequence is collected like any other row, unless its length may vary."""
    carried = [n for n, each in enumerate(state) if not isinstance(each, TensorList | StackedList | JoinedList)]
    joined = _with_unequal_items(graph, state, carried, step) if len(carried) < len(state) else {}
    grown: list[int] = []

    def parts(sequences: Iterable[JoinedList]) -> list[Value]:
        return [x for each in sequences for x in (each.joined, each.lengths)]

    def whole(tensors: Sequence[Operand]) -> dict[int, JoinedList]:
        rest = map(tensor, tensors[len(carried) :])
        return {n: JoinedList(next(rest), each.axis, next(rest)) for n, each in joined.items()}

    def on_tensors(position: Index, before: Sequence[Operand]) -> Iteration:
        given = dict(zip(carried, before, strict=False))
        after = step(position, [given.get(n) or Appended(n) for n in range(len(state))])
        items = {n: _appended_items(each, n) for n, each in enumerate(after.state) if n not in given}
        grown[:] = [n for n in items if items[n] and n not in joined]
        rows = [*(stack(graph, items[n], 0) for n in grown), *after.rows]
        longer = (appended(graph, old, items[n]) for n, old in whole(before).items())
        return Iteration([*(after.state[n] for n in carried), *parts(longer)], rows, after.goes_on)

    initial = [*(tensor(state[n]) for n in carried), *parts(joined.values())]
    results = loops.loop(graph, count, initial, on_tensors, starts)
    finals = dict(enumerate(state)) | dict(zip(carried, results, strict=False)) | whole(results)
    for n, new in zip(grown, results[len(initial) :], strict=False):
        earlier = [] if state[n] == TensorList(()) else [stacked(graph, state[n])]
        rows = graph.reshape(new, (product(new.shape[:2]), *new.shape[2:]))
        finals[n] = StackedList(concatenate(graph, [*earlier, rows], 0))
    return [*finals.values(), *results[len(initial) + len(grown) :]]


def _with_unequal_items(
    graph: Builder, state: Sequence[Operand], carried: Sequence[int], step: Step
) -> dict[int, JoinedList]:
    """The sequences whose items differ along one axis. Two iterations are built, to see that, and thrown away."""
    items: dict[int, list[Value]] = {n: [] for n in range(len(state)) if n not in carried}
    current = state
    for _ in range(2):
        with graph.inside(graph.new_region()):
            position = graph.new_symbol("trial", LARGEST_DIMENSION, 0)
            current = step(position, [Appended(n) if n in items else x for n, x in enumerate(current)]).state
        for n, found in items.items():
            found += _appended_items(current[n], n)
    joined = {}
    for n, found in items.items():
        earlier = state[n]
        shapes = [x.shape for x in (*found, *(earlier.items if isinstance(earlier, TensorList) else ()))]
        axes = {axis for axis, extents in enumerate(zip(*shapes, strict=True)) if len(set(extents)) > 1}
        axes |= {earlier.axis} if isinstance(earlier, JoinedList) else set()
        if found and len(axes) == 1:
            joined[n] = as_joined(graph, earlier, found[0], axes.pop())
    return joined


def _appended_items(operand: Operand, state: int) -> tuple[Value, ...]:
    if not isinstance(operand, Appended) or operand.state != state:
        raise Refusal("a loop that is not unrolled may only append to a sequence that it carries")
    return operand.items


def _truth(graph: Builder, condition: Operand) -> Scalar:
    element = only_element(tensor(condition))
    index = graph.index(element)
    if index is None:
        return element
    return graph.known.expand(element) if isinstance(index, Expr) else literal(index, DType.BOOL)


def _is_harmless(graph: Builder, region: Region) -> bool:
    """Whether it is cheap, and cannot fail on data that it is not meant for."""
    on_data = [node for node in region.nodes if graph.known.source(node.output) is Source.DATA]
    parts = walk(*(body for node in region.nodes for body in node.bodies))
    return (
        not region.symbols
        and all(isinstance(node, Map) for node in on_data)
        and sum(not (isinstance(node, Map) and node.is_view) for node in on_data) <= _CHEAP_MAPS
        and all(nonnegative(extent) for node in region.nodes for extent in node.output.shape)
        and not any(isinstance(part, Apply) and part.operation == "require" for part in parts)
    )


def _flattened(operands: Sequence[Operand]) -> list[Value]:
    return [x for each in operands if each for x in (each.items if isinstance(each, TensorList) else [tensor(each)])]


def _side(graph: Builder, region: Region, results: list[Value], condition: Scalar) -> list[Value]:
    """What a branch gives, which means nothing unless `condition` holds."""
    if _is_harmless(graph, region):
        graph.adopt(region, -graph.measure(condition, 1) if region.requirements else -1)
        return results
    return [take(graph, rows, 0, 0) for rows in loops.once(graph, region, graph.measure(condition, 1), results)]


def _choose(graph: Builder, condition: Scalar, a: Value, b: Value) -> Value:
    expect(graph.type(a) == graph.type(b), f"it gives {graph.type(a)} on one path and {graph.type(b)} on another")
    expect(len(a.shape) == len(b.shape), f"it gives rank {len(a.shape)} on one path and {len(b.shape)} on another")
    pairs = zip(a.shape, b.shape, strict=True)
    shape = [x if x == y else maximum(y + graph.measure(condition, 1) * (x - y), 0) for x, y in pairs]
    return graph.typed(graph.map(shape, lambda at: select(condition, load(a, at), load(b, at)), a.dtype), graph.type(a))


def _squeezed_by_then(
    graph: Builder, chosen: Index, regions: Sequence[Region], sides: Sequence[Sequence[Operand]]
) -> frozenset[int] | None:
    """The axes, if this is how PyTorch squeezes one that may not be 1."""
    if len(symbols(chosen)) != 1 or len(sides[0]) != 1 or any(each.symbols for each in regions):
        return None
    (size,), made = symbols(chosen), {node.output for each in regions for node in each.nodes}
    given = {value for each in regions for node in each.nodes for value in node.inputs if value not in made}
    given |= {x for side in sides for x in _flattened(side) if x not in made}
    at = [substitute(chosen, {size: other}) for other in (0, 1, Symbol("longer", 2, max(size.high, 3)))]
    if not may_vanish(size) or at != [0, 1, 0] or not given.isdisjoint(graph.vanishing):
        return None
    holds_at_one = all(nonnegative(substitute(each, {size: 1})) for each in regions[0].requirements)
    return lacking_axes(graph, [size], sides[1][0], sides[0][0], given) if holds_at_one else None


@operator("If")
def branch(graph: Builder, call: Call) -> list[Operand]:
    condition, bodies = _truth(graph, call[0]), (call.need("then_branch"), call.need("else_branch"))
    if isinstance(condition, Literal):
        return list(bodies[not condition.value]([]))
    regions, sides = (graph.new_region(), graph.new_region()), []
    for region, body in zip(regions, bodies, strict=True):
        with graph.inside(region):
            sides.append(body([]))
    forms = [[(type(each), [len(x.shape) for x in _flattened([each])]) for each in side] for side in sides]
    if forms[0] != forms[1] and (chosen := graph.index(condition)) is not None:
        is_other = graph.dimensions.takes_other_rank(graph.origin.name)
        takes_then = bool(graph.typical(chosen)) != is_other
        if lacking := _squeezed_by_then(graph, chosen, regions, sides):
            takes_then = is_other
            if not takes_then:
                graph.adopt(regions[1])
                kept = graph.view(tensor(sides[1][0]), tensor(sides[1][0]).shape, lambda at: at)
                graph.vanishing[kept] = lacking
                return [kept]
        # Ranks are static, so only one branch can be served: the typical shape's, unless the model is invalid with it.
        graph.require(chosen - 1 if takes_then else -chosen, "the branch that this shape takes gives another rank")
        return list(bodies[not takes_then]([]))
    expect(forms[0] == forms[1], "its branches give different ranks, or sequences of different lengths")
    if not all(_is_harmless(graph, region) for region in regions):
        condition = holds(graph.measure(condition, 1) - 1)  # One round trip serves both branches.
    first = _side(graph, regions[0], _flattened(sides[0]), condition)
    second = _side(graph, regions[1], _flattened(sides[1]), apply("not", condition))
    values = (_choose(graph, condition, a, b) for a, b in zip(first, second, strict=True))
    return [
        TensorList(tuple(next(values) for _ in each.items)) if isinstance(each, TensorList) else each and next(values)
        for each in sides[0]
    ]


@operator("Loop", low_bit=True)
def loop(graph: Builder, call: Call) -> list[Operand]:
    body, limit, start, state = call.need("body"), call.optional(0), call.optional(1), call.operands[2:]
    count: Index = LARGEST_DIMENSION
    if limit is not None:
        (asked,) = graph.scalars(limit, "the trip count")
        count = graph.measure(apply("max", apply("min", asked, LARGEST_DIMENSION), 0))

    def step(position: Index, before: Sequence[Operand]) -> Iteration:
        again, *results = body([graph.single(integer(position)), graph.constant(True), *before])
        goes_on = TRUE if start is None and limit is not None else _truth(graph, again)
        return Iteration(results[: len(state)], list(map(tensor, results[len(state) :])), goes_on)

    return repeat(graph, count, state, step, TRUE if start is None else _truth(graph, start), call.sees_sequences)


def _flip(graph: Builder, x: Value, axis: int, backward: int) -> Value:
    return graph.view(x, x.shape, lambda at: replaced(at, axis, x.shape[axis] - 1 - at[axis])) if backward else x


def _scan(graph: Builder, call: Call, operands: Sequence[Value], directions: str) -> list[Value]:
    body, inputs = call.need("body"), call.need("num_scan_inputs")
    expect(0 < inputs <= len(operands), "num_scan_inputs is out of range")
    state, sources = list[Operand](operands[:-inputs]), operands[-inputs:]
    axes = call.get("scan_input_axes") or [0] * inputs
    axes = [normal_axis(axis, len(x.shape)) for x, axis in zip(sources, axes, strict=True)]
    sources = [_flip(graph, *each) for each in zip(sources, axes, call.get(directions) or [0] * inputs, strict=True)]
    count = sources[0].shape[axes[0]]
    for x, axis in zip(sources, axes, strict=True):
        count = graph.agree(count, x.shape[axis], "the lengths of the scanned inputs")

    def step(position: Index, before: Sequence[Operand]) -> Iteration:
        results = body([*before, *(take(graph, x, axis, position) for x, axis in zip(sources, axes, strict=True))])
        return Iteration(results[: len(state)], list(map(tensor, results[len(state) :])))

    results = list(map(tensor, repeat(graph, count, state, step)))
    outputs, collected = results[: len(state)], results[len(state) :]
    zeros = [0] * len(collected)
    layouts = (call.get("scan_output_axes") or zeros, call.get("scan_output_directions") or zeros)
    for rows, axis, backward in zip(collected, *layouts, strict=True):
        order = list(range(1, len(rows.shape)))
        order.insert(normal_axis(axis, len(rows.shape)), 0)
        outputs.append(graph.transpose(_flip(graph, rows, 0, backward), order))
    return outputs


@operator("Scan", low_bit=True)
def scan(graph: Builder, call: Call) -> Sequence[Operand]:
    if call.opset >= 9:
        return _scan(graph, call, call.values, "scan_input_directions")
    # Opset 8 has a batch axis in front of everything.
    expect(call.optional(0) is None, "sequence_lens is not supported")
    operands = [call[position] for position in range(1, len(call.operands))]

    def step(row: Index, _: Sequence[Operand]) -> Iteration:
        return Iteration((), _scan(graph, call, [take(graph, x, 0, row) for x in operands], "directions"))

    return repeat(graph, operands[0].shape[0], (), step)
