"""Sequences whose length is known when the model is built, and optionals whose presence is."""

from __future__ import annotations

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, Operand, TensorList, operator
from buildsys.frontend.operators.movement import concatenate, split, stack, take
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Index


def _items(operand: Operand) -> list[Value]:
    if not isinstance(operand, TensorList):
        raise Refusal("its input must be a sequence")
    return list(operand.items)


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
    items = _items(call.operands[0])
    return items[_position(graph, call, 1, len(items), len(items) - 1)]


@operator("SequenceInsert")
def insert(graph: Builder, call: Call) -> TensorList:
    items = _items(call.operands[0])
    items.insert(_position(graph, call, 2, len(items), len(items)), call[1])
    return TensorList(tuple(items))


@operator("SequenceErase")
def erase(graph: Builder, call: Call) -> TensorList:
    items = _items(call.operands[0])
    del items[_position(graph, call, 1, len(items), len(items) - 1)]
    return TensorList(tuple(items))


@operator("SequenceLength")
def length(graph: Builder, call: Call) -> Value:
    return graph.reshape(graph.vector([len(_items(call.operands[0]))]), ())


@operator("SequenceMap")
def map_items(graph: Builder, call: Call) -> list[TensorList]:
    count, body = len(_items(call.operands[0])), call.need("body")
    columns = [each.items if isinstance(each, TensorList) else [each] * count for each in call.operands]
    results = [body(row) for row in zip(*columns, strict=True)]
    return [TensorList(tuple(row[position] for row in results)) for position in range(len(call.wanted))]


@operator("ConcatFromSequence")
def join(graph: Builder, call: Call) -> Value:
    items, new_axis = _items(call.operands[0]), bool(call.get("new_axis"))
    expect(items, "the sequence is empty")
    return (stack if new_axis else concatenate)(graph, items, call.axis(len(items[0].shape) + new_axis))


@operator("SplitToSequence")
def split_to_sequence(graph: Builder, call: Call) -> TensorList:
    x, given, keep = call[0], call.optional(1), call.get("keepdims")
    axis = call.axis(len(x.shape))
    if given is None and not keep:
        return TensorList(tuple(take(graph, x, axis, position) for position in range(_fixed(x.shape[axis]))))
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
