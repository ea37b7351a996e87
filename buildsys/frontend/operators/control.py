"""If, Loop and Scan, as straight-line code.

What is known at build time is resolved there. Otherwise both sides of a choice are computed and one is selected, and a
loop is unrolled to its largest trip count, with the iterations past the actual one changing nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from buildsys.frontend.builder import Builder, replaced
from buildsys.frontend.call import Call, Operand, Subgraph, TensorList, normal_axis, operator
from buildsys.frontend.knowledge import exact_index
from buildsys.frontend.operators.generators import only_element
from buildsys.frontend.operators.movement import section, stack, take
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Literal, Scalar, Value, apply, cast, holds, integer, is_literal, literal, load, select
from buildsys.ir.symbolic import Index, bounds, maximum

MOST_ITERATIONS = 1024


def iterations(count: Index) -> range:
    """At least one, which shows the types and shapes of what an iteration gives."""
    if bounds(count)[1] > MOST_ITERATIONS:
        advice = "" if isinstance(count, int) else "; give the dimension a `max` under `dims` in the recipe"
        raise Refusal(f"it is unrolled, so it may run at most {MOST_ITERATIONS} steps, not {count}{advice}")
    return range(max(1, bounds(count)[1]))


def _tensor(operand: Operand) -> Value:
    if not isinstance(operand, Value):
        raise Refusal("its subgraph gives a sequence or nothing where a tensor is needed")
    return operand


def _truth(graph: Builder, condition: Operand) -> Scalar:
    element = only_element(_tensor(condition))
    expanded = graph.known.expand(element)
    return element if exact_index(expanded) is None else expanded


def _choose(graph: Builder, condition: Scalar, first: Operand, second: Operand) -> Operand:
    if isinstance(condition, Literal) or first is second:
        return second if is_literal(condition, False) else first
    if isinstance(first, TensorList) and isinstance(second, TensorList) and len(first.items) == len(second.items):
        pairs = zip(first.items, second.items, strict=True)
        return TensorList(tuple(_tensor(_choose(graph, condition, *pair)) for pair in pairs))
    if not isinstance(first, Value) or not isinstance(second, Value):
        raise Refusal("a sequence's length would depend on a condition that is not known when the model is built")
    a, b = first, second
    expect(graph.type(a) == graph.type(b), f"it gives {graph.type(a)} on one path and {graph.type(b)} on another")
    expect(len(a.shape) == len(b.shape), f"it gives rank {len(a.shape)} on one path and {len(b.shape)} on another")
    extents = (select(condition, integer(x), integer(y)) for x, y in zip(a.shape, b.shape, strict=True))
    shape = [maximum(graph.measure(extent), 0) for extent in extents]
    return graph.typed(graph.map(shape, lambda at: select(condition, load(a, at), load(b, at)), a.dtype), graph.type(a))


def _run(graph: Builder, body: Subgraph, operands: Sequence[Operand], condition: Scalar) -> list[Operand]:
    with graph.only_where(condition):
        return body(operands)


@operator("If")
def branch(graph: Builder, call: Call) -> list[Operand]:
    condition, then, otherwise = _truth(graph, call[0]), call.need("then_branch"), call.need("else_branch")
    if isinstance(condition, Literal):
        return list((then if condition.value else otherwise)([]))
    pairs = list(
        zip(_run(graph, then, [], condition), _run(graph, otherwise, [], apply("not", condition)), strict=True)
    )
    chosen = exact_index(condition)
    ranks_differ = any(isinstance(a, Value) and isinstance(b, Value) and len(a.shape) != len(b.shape) for a, b in pairs)
    if chosen is not None and ranks_differ:
        # Ranks are static, so only the branch that the typical shape takes can be served.
        takes_then = graph.typical(chosen)
        graph.require(chosen - 1 if takes_then else -chosen, "the branch that this shape takes gives another rank")
        return [pair[0 if takes_then else 1] for pair in pairs]
    return [_choose(graph, condition, *pair) for pair in pairs]


def _collect(graph: Builder, rows: Sequence[Sequence[Operand]], position: int, axis: int, count: Index) -> Value:
    parts = [_tensor(row[position]) for row in rows]
    axis = normal_axis(axis, len(parts[0].shape) + 1)
    return section(graph, stack(graph, parts, axis), axis, 0, count)


@operator("Loop", narrow=True)
def loop(graph: Builder, call: Call) -> list[Operand]:
    body, limit, start, state = call.need("body"), call.optional(0), call.optional(1), call.operands[2:]
    count = None if limit is None else maximum(graph.known_integers(limit, "the trip count")[0], 0)
    is_endless = count is None or (isinstance(count, int) and count > MOST_ITERATIONS)
    going = literal(True, DType.BOOL) if start is None else _truth(graph, start)
    rows: list[list[Operand]] = []
    steps = integer(0)
    for step in iterations(MOST_ITERATIONS if count is None or is_endless else count):
        active = going if count is None else apply("and", going, holds(count - 1 - step))
        if rows and is_literal(active, False):
            break
        expect(isinstance(going, Literal) or not is_endless, f"it needs a trip count of at most {MOST_ITERATIONS}")
        counter = graph.constant(np.int64(step))
        again, *results = _run(graph, body, [counter, graph.constant(True), *state], active)
        rows.append(results[len(state) :])
        state = [_choose(graph, active, new, old) for new, old in zip(results, state, strict=False)]
        steps = steps + cast(going, DType.INT64)
        if start is not None:
            going = _truth(graph, graph.single(apply("and", going, _truth(graph, again))))
    else:
        expect(not is_endless or is_literal(going, False), f"it runs more than {MOST_ITERATIONS} steps")
    if not any(call.wanted[len(state) :]):
        return state
    length = graph.measure(steps if count is None else apply("min", steps, integer(count)), len(rows))
    return [*state, *(_collect(graph, rows, position, 0, length) for position in range(len(rows[0])))]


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
    rows = []
    for step in iterations(count):
        active = holds(count - 1 - step)
        slices = [take(graph, x, axis, step) for x, axis in zip(sources, axes, strict=True)]
        results = _run(graph, body, [*state, *slices], active)
        rows.append(results[len(state) :])
        state = [_choose(graph, active, new, old) for new, old in zip(results, state, strict=False)]
    outputs, zeros = list(map(_tensor, state)), [0] * len(rows[0])
    layouts = zip(call.get("scan_output_axes") or zeros, call.get("scan_output_directions") or zeros, strict=True)
    for position, (axis, backward) in enumerate(layouts):
        collected = _collect(graph, rows, position, axis, count)
        outputs.append(_flip(graph, collected, axis % len(collected.shape), backward))
    return outputs


@operator("Scan", narrow=True)
def scan(graph: Builder, call: Call) -> list[Value]:
    if call.opset >= 9:
        return _scan(graph, call, call.values, "scan_input_directions")
    # Opset 8 has a batch axis in front of everything.
    expect(call.optional(0) is None, "sequence_lens is not supported")
    operands = [call[position] for position in range(1, len(call.operands))]
    batch = operands[0].shape[0]
    rows = [_scan(graph, call, [take(graph, x, 0, row) for x in operands], "directions") for row in iterations(batch)]
    return [_collect(graph, rows, position, 0, batch) for position in range(len(rows[0]))]
