"""Sequences, and optionals whose presence is known when the model is built."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from buildsys.frontend.builder import Builder, replaced
from buildsys.frontend.call import Appended, Call, JoinedList, Operand, StackedList, TensorList, operator
from buildsys.frontend.knowledge import Source
from buildsys.frontend.operators.gathers import checked_index
from buildsys.frontend.operators.movement import concatenate, split, stack, take
from buildsys.frontend.operators.reductions import reduce_over
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, integer, literal, load, require, select
from buildsys.ir.symbolic import Index, Shape, ceil_divide, maximum, minimum, product


def _items(operand: Operand) -> list[Value]:
    expect(
        not isinstance(operand, Appended), "a loop that is not unrolled may only append to a sequence that it carries"
    )
    if not isinstance(operand, TensorList):
        raise Refusal("its input must be a sequence of fixed length")
    return list(operand.items)


def stacked(graph: Builder, operand: Operand) -> Value:
    if isinstance(operand, StackedList):
        return operand.rows
    if isinstance(operand, JoinedList):
        x, axis, (count,) = operand.joined, operand.axis, operand.lengths.shape
        length = x.shape[axis] // maximum(count, 1)

        def element(at: Shape) -> Scalar:
            is_equal = apply("equal", load(operand.lengths, at[:1]), integer(length))
            return require(load(x, replaced(at[1:], axis, at[0] * length + at[1 + axis])), is_equal)

        graph.agree(count * length, x.shape[axis], "the lengths of the items")
        return graph.map((count, *replaced(x.shape, axis, length)), element, x.dtype)
    expect(_items(operand), "the sequence is empty")
    return stack(graph, _items(operand), 0)


def as_joined(graph: Builder, operand: Operand, like: Value, axis: int) -> JoinedList:
    """An empty sequence takes its type and other extents from `like`."""
    if isinstance(operand, JoinedList) and operand.axis == axis:
        return operand
    if isinstance(operand, TensorList):
        nothing = graph.map(replaced(like.shape, axis, 0), lambda at: literal(0, like.dtype), like.dtype)
        return appended(graph, JoinedList(nothing, axis, graph.constant(np.zeros(0, np.int64))), operand.items)
    rows = stacked(graph, operand)
    return JoinedList(
        _merged(graph, rows, axis), axis, graph.map(rows.shape[:1], lambda at: integer(rows.shape[1 + axis]))
    )


def appended(graph: Builder, old: JoinedList, items: Sequence[Value]) -> JoinedList:
    lengths = concatenate(graph, [old.lengths, graph.vector([x.shape[old.axis] for x in items])], 0)
    return JoinedList(concatenate(graph, [old.joined, *items], old.axis), old.axis, lengths)


def _appended_to_rows(graph: Builder, old: StackedList, item: Value) -> StackedList | JoinedList:
    shape = old.rows.shape[1:]
    expect(len(item.shape) == len(shape), "the items of a sequence whose length varies must have the same rank")
    unlike = [axis for axis, extent in enumerate(shape) if extent != item.shape[axis]]
    if not unlike:
        return StackedList(concatenate(graph, [old.rows, stack(graph, [item], 0)], 0))
    # Only one axis may differ. Two dynamic extents may be equal under other names, so a fixed one is the likelier.
    axis = max(unlike, key=lambda axis: isinstance(shape[axis], int) + isinstance(item.shape[axis], int))
    return appended(graph, as_joined(graph, old, item, axis), [item])


def _merged(graph: Builder, rows: Value, axis: int, new_axis: bool = False) -> Value:
    x = graph.transpose(rows, [*range(1, axis + 1), 0, *range(axis + 1, len(rows.shape))])
    return x if new_axis else graph.reshape(x, replaced(replaced(x.shape, axis), axis, product(x.shape[axis:][:2])))


def as_outputs(graph: Builder, name: str, operand: Operand) -> dict[str, Value]:
    """A bundle has only tensors. By these names, the Python runtime makes a list of them again."""
    if isinstance(operand, Value):
        return {name: operand}
    if isinstance(operand, JoinedList):
        return {f"{name}[joined on {operand.axis}]": operand.joined, f"{name}[lengths]": operand.lengths}
    if isinstance(operand, StackedList) or not _items(operand):
        return {f"{name}[items]": operand.rows if isinstance(operand, StackedList) else graph.vector([])}
    return {f"{name}[item {number}]": item for number, item in enumerate(_items(operand))}


def _item_of_joined(graph: Builder, sequence: JoinedList, position: Value) -> Value:
    x, axis, lengths = sequence.joined, sequence.axis, sequence.lengths
    number = load(graph.single(checked_index(graph, position, (), lengths.shape[0])), ())
    start = graph.reduce(
        "add", (), lengths.shape, lambda at, k: select(apply("less", integer(k[0]), number), load(lengths, k), 0)
    )
    shape = replaced(x.shape, axis, graph.measure(load(lengths, [number]), x.shape[axis]))
    return graph.view(x, shape, lambda at: replaced(at, axis, load(start, ()) + integer(at[axis])))


def _position(graph: Builder, call: Call, operand: int, length: int, last: int) -> int:
    (position,) = call.fixed_integers(graph, "position", operand) or [last]
    expect(-length <= position <= last, f"position {position} is outside a sequence of {length}")
    return position + length if position < 0 else position


def _fixed(extent: Index) -> int:
    if not isinstance(extent, int):
        raise Refusal(f"a sequence's length must be fixed, but it depends on {extent}")
    return extent


@operator("SequenceConstruct", "SequenceEmpty")
def construct(graph: Builder, call: Call) -> TensorList:
    call.accept("dtype")
    return TensorList(tuple(call.values))


@operator("SequenceAt")
def item_at(graph: Builder, call: Call) -> Value:
    if isinstance(call.operands[0], JoinedList):
        return _item_of_joined(graph, call.operands[0], graph.reshape(call[1], ()))
    if isinstance(call.operands[0], StackedList) or graph.known.source(call[1]) is not Source.CONSTANTS:
        rows, position = stacked(graph, call.operands[0]), graph.reshape(call[1], ())
        return graph.view(rows, rows.shape[1:], lambda at: (checked_index(graph, position, (), rows.shape[0]), *at))
    items = _items(call.operands[0])
    return items[_position(graph, call, 1, len(items), len(items) - 1)]


@operator("SequenceInsert")
def insert(graph: Builder, call: Call) -> Operand:
    sequence, at_end = call.operands[0], call.optional(2) is None
    if at_end and isinstance(sequence, Appended):
        return Appended(sequence.state, (*sequence.items, call[1]))
    if at_end and isinstance(sequence, JoinedList):
        return appended(graph, sequence, [call[1]])
    if at_end and isinstance(sequence, StackedList):
        return _appended_to_rows(graph, sequence, call[1])
    items = _items(sequence)
    items.insert(_position(graph, call, 2, len(items), len(items)), call[1])
    return TensorList(tuple(items))


@operator("SequenceErase")
def erase(graph: Builder, call: Call) -> TensorList:
    items = _items(call.operands[0])
    del items[_position(graph, call, 1, len(items), len(items) - 1)]
    return TensorList(tuple(items))


@operator("SequenceLength")
def length(graph: Builder, call: Call) -> Value:
    sequence = call.operands[0]
    if isinstance(sequence, JoinedList):
        return graph.single(integer(sequence.lengths.size))
    count = sequence.rows.shape[0] if isinstance(sequence, StackedList) else len(_items(sequence))
    return graph.reshape(graph.vector([count]), ())


@operator("SequenceMap")
def map_items(graph: Builder, call: Call) -> list[TensorList]:
    count, body = len(_items(call.operands[0])), call.need("body")
    columns = [[each] * count if isinstance(each, Value) else _items(each) for each in call.operands]
    results = [body(row) for row in zip(*columns, strict=True)]
    return [TensorList(tuple(row[position] for row in results)) for position in range(len(call.wanted))]


@operator("ConcatFromSequence")
def join(graph: Builder, call: Call) -> Value:
    sequence, new_axis = call.operands[0], bool(call.get("new_axis"))
    if isinstance(sequence, JoinedList) and not new_axis and call.axis(len(sequence.joined.shape)) == sequence.axis:
        return sequence.joined
    if isinstance(sequence, StackedList | JoinedList):
        rows = stacked(graph, sequence)
        return _merged(graph, rows, call.axis(len(rows.shape) - 1 + new_axis), new_axis)
    items = _items(sequence)
    expect(items, "the sequence is empty")
    return (stack if new_axis else concatenate)(graph, items, call.axis(len(items[0].shape) + new_axis))


def _varying_lengths(graph: Builder, given: Value, whole: Index) -> Value:
    """Of the parts of an axis, when only the run knows how many there are."""
    if not given.shape:
        each = _fixed(graph.integers(given, "split")[0])
        expect(each > 0, "split must be positive")
        return graph.map([ceil_divide(whole, each)], lambda at: integer(minimum(whole - at[0] * each, each)))
    expect(len(given.shape) == 1, "split must be a number or a list")
    lengths = graph.convert(given, DType.INT64)
    adds_up = apply("equal", load(reduce_over(graph, "add", lengths, [0]), [0]), integer(whole))
    return graph.elementwise(lambda each: require(each, apply("and", adds_up, apply("less_equal", 0, each))), lengths)


@operator("SplitToSequence")
def split_to_sequence(graph: Builder, call: Call) -> Operand:
    x, given, keep = call[0], call.optional(1), call.get("keepdims")
    axis = call.axis(len(x.shape))
    if given is not None and given.shape:
        graph.sample_rules.totals[given] = x.shape[axis]
    # The specification ignores keepdims beside a split of 1, but PyTorch's unbind relies on it, as ONNX Runtime allows.
    one_each = given is None or (not given.shape and graph.integers(given, "split") == [1])
    if one_each and not isinstance(x.shape[axis], int):
        rows = graph.transpose(x, [axis, *replaced(range(len(x.shape)), axis)])
        return StackedList(graph.reshape(rows, (x.shape[axis], *replaced(x.shape, axis, 1))) if keep else rows)
    if one_each and not keep:
        return TensorList(tuple(take(graph, x, axis, position) for position in range(_fixed(x.shape[axis]))))
    if given is not None and not isinstance(given.size if given.shape else x.shape[axis], int):
        return JoinedList(x, axis, _varying_lengths(graph, given, x.shape[axis]))
    lengths = [1] if given is None else graph.integers(given, "split")
    if given is None or not given.shape:
        whole, each = _fixed(x.shape[axis]), _fixed(lengths[0])
        expect(each > 0, "split must be positive")
        lengths = [min(each, whole - start) for start in range(0, whole, each)]
    return TensorList(tuple(split(graph, x, axis, lengths)))


@operator("Optional", "OptionalGetElement")
def optional(graph: Builder, call: Call) -> Operand:
    call.accept("type")
    element = next(iter(call.operands), None)
    expect(element is not None or call.operator == "Optional", "the optional is empty")
    return element


@operator("OptionalHasElement")
def has_element(graph: Builder, call: Call) -> Value:
    return graph.constant(any(operand is not None for operand in call.operands))
