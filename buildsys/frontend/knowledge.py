"""What is known of a value while the model is built. This is how shape arithmetic stays out of kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from enum import IntEnum
from fractions import Fraction
from functools import reduce

import numpy as np

from buildsys.frontend.refusal import NeedsConstant, Refusal
from buildsys.ir import scalar, symbolic
from buildsys.ir.indexing import bind, bounds_conditions
from buildsys.ir.interning import postorder
from buildsys.ir.operations import Array, RequirementError, identity_of
from buildsys.ir.scalar import Apply, Integer, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape
from buildsys.ir.tensor import Custom, Map, Node, Reduce
from buildsys.ir.tensor_evaluator import evaluate_node

_MOST_ELEMENTS = 1024
_MOST_UNROLLED = 16
_LARGEST_EXACT_DENOMINATOR = 1024


class Source(IntEnum):
    """The least predictable thing that a value is computed from."""

    CONSTANTS = 0
    DIMENSIONS = 1
    DATA = 2


class Knowledge:
    def __init__(self) -> None:
        self.producers: dict[Value, Node] = {}
        self._hidden: dict[Value, Value] = {}
        self._sources: dict[Value, Source] = {}
        self._arrays: dict[Value, Array] = {}
        self._definitions: dict[Load, Scalar | None] = {}
        self._expanded: dict[Scalar, Scalar] = {}

    def add(self, node: Node) -> None:
        self.producers[node.output] = node
        source = max(map(self.source, node.inputs), default=Source.CONSTANTS)
        source = Source.DATA if isinstance(node, Custom) else source
        if source is Source.CONSTANTS:
            extents = (*node.output.shape, *node.inner_extents)
            moving = any(symbol.extent is None for body in node.bodies for symbol in body.symbols)
            source = Source.DIMENSIONS if moving or static_shape(extents) is None else source
        self._sources[node.output] = source

    def hide(self, value: Value, source: Value) -> None:
        """Notes that a loop makes `value` from `source`. Nothing is known of its elements."""
        self._hidden[value] = source

    def source(self, value: Value) -> Source:
        return Source.CONSTANTS if value.data is not None else self._sources.get(value, Source.DATA)

    def array(self, value: Value) -> Array | None:
        """The value's elements, if they are the same in every run."""
        if self.source(value) is Source.CONSTANTS:
            return self._fold(value)
        elements = self.elements(value)
        numbers = [element.value for element in elements or () if isinstance(element, Literal)]
        if elements is None or len(numbers) < len(elements):
            return None
        return np.array(numbers, value.dtype.numpy).reshape(static_shape(value.shape) or ())

    def elements(self, value: Value) -> list[Scalar] | None:
        """An expression for each element of a small tensor."""
        shape = static_shape(value.shape)
        if shape is None or math.prod(shape) > _MOST_ELEMENTS:
            return None
        if self.source(value) is Source.CONSTANTS:
            return [scalar.literal(number, value.dtype) for number in self._fold(value).flat]
        return [self.expand(scalar.load(value, at)) for at in itertools.product(*map(range, shape))]

    def expand(self, root: Scalar) -> Scalar:
        """`root` with loads replaced by their definitions, as far as that may show it to depend on no data."""
        stack = [root]

        def replace(part: Scalar) -> Scalar:
            definition = self._definition(part) if isinstance(part, Load) else None
            if definition is not None and definition not in self._expanded:
                stack.append(definition)
            return part if definition is None else self._expanded.get(definition, part)

        while stack:
            depth, top = len(stack), stack[-1]
            result = self._expanded.get(top) or scalar.rewrite(top, replace)
            if len(stack) == depth:
                self._expanded[stack.pop()] = result
        return self._expanded[root]

    def inputs_behind(self, values: Iterable[Value]) -> list[str]:
        def operands(value: Value) -> list[Value]:
            reads = self.producers[value].inputs if value in self.producers else ()
            reads += (self._hidden[value],) if value in self._hidden else ()
            return [operand for operand in reads if self.source(operand) is Source.DATA]

        found = postorder(values, operands)
        return sorted(value.name for value in found if value not in self.producers and value not in self._hidden)

    def not_known(self, value: Value, role: str) -> Refusal:
        inputs = self.inputs_behind([value])
        cause = f"the values of input {', '.join(map(repr, inputs))}" if inputs else "the dimensions or a loop"
        return NeedsConstant(f"{role} must be known when the model is built, not from {cause}", frozenset(inputs))

    def _fold(self, value: Value) -> Array:
        def missing(value: Value) -> list[Value]:
            return [] if value.data is not None or value in self._arrays else list(self.producers[value].inputs)

        for needed in postorder([value], missing):
            if needed.data is None and needed not in self._arrays:
                try:
                    self._arrays[needed] = evaluate_node(self.producers[needed], self._arrays, {})
                except RequirementError:
                    raise Refusal(f"a constant index is out of range in computing {needed.name!r}") from None
        return value.data if value.data is not None else self._arrays[value]

    def _definition(self, load: Load) -> Scalar | None:
        if load not in self._definitions:
            self._definitions[load] = None if load.position is None else self._define(load.value, load.position)
        return self._definitions[load]

    def _define(self, value: Value, position: Shape) -> Scalar | None:
        node, shape = self.producers.get(value), static_shape(value.shape)
        small = shape is not None and math.prod(shape) <= _MOST_ELEMENTS
        fixed = static_shape(position)
        if self.source(value) is Source.CONSTANTS and small and fixed is not None:
            return scalar.literal(self._fold(value)[fixed], value.dtype)
        if value.data is not None:
            return _progression(value, position)
        if self.source(value) is Source.DATA and not (small and fixed is not None and not value.dtype.is_float):
            return None
        if isinstance(node, Map):
            return node.element(position)
        extents = static_shape(node.extents) if isinstance(node, Reduce) and fixed is not None else None
        if not isinstance(node, Reduce) or extents is None or math.prod(extents) > _MOST_UNROLLED:
            return None
        points = itertools.product(*map(range, extents))
        parts = [scalar.substitute(node.body, bind(node.axes + node.inner, position + point)) for point in points]
        empty = scalar.literal(identity_of(node.combiner, node.body.dtype), node.body.dtype)
        return reduce(lambda left, right: scalar.apply(node.combiner, left, right), parts or [empty])


def static_shape(shape: Shape) -> tuple[int, ...] | None:
    numbers = tuple(extent for extent in shape if isinstance(extent, int))
    return numbers if len(numbers) == len(shape) else None


def exact_index(root: Scalar) -> Index | None:
    """The index that `root` equals. Sees through the floats, narrow integers and choices in exporters' shape code."""
    ratios: dict[Scalar, tuple[Index, int] | None] = {}
    for part in scalar.walk(root):
        operands = [ratio for child in part.children if (ratio := ratios[child]) is not None]
        ratios[part] = _ratio(part, operands) if len(operands) == len(part.children) else None
    result = ratios[root]
    return result[0] if result is not None and result[1] == 1 else None


def _ratio(part: Scalar, operands: list[tuple[Index, int]]) -> tuple[Index, int] | None:
    """`part` as a numerator and a positive denominator. A Boolean is 0 or 1."""
    if isinstance(part, Literal):
        exact = Fraction(part.value) if math.isfinite(part.value) else None
        return (
            exact.as_integer_ratio() if exact is not None and exact.denominator <= _LARGEST_EXACT_DENOMINATOR else None
        )
    if isinstance(part, Integer):
        return part.index, 1
    if isinstance(part, scalar.Holds):
        return indicator(part.index), 1
    if not isinstance(part, Apply):
        return None
    (top, bottom), (other_top, other_bottom) = operands[0], operands[-1]
    left, right, common = top * other_bottom, other_top * bottom, bottom * other_bottom
    is_boolean = not part.dtype.is_float and not part.dtype.is_integer
    match part.operation:
        case "cast" if part.type.is_float and part.type.bytes >= 4:
            return top, bottom
        case "cast" if part.type.is_integer and part.type.bytes >= 4:
            return _truncate(top, bottom), 1
        case "floor":
            return top // bottom, 1
        case "ceil":
            return -(-top // bottom), 1
        case "add" | "sub":
            return (left + right if part.operation == "add" else left - right), common
        case "min" | "max":
            return (symbolic.minimum if part.operation == "min" else symbolic.maximum)(left, right), common
        case "neg":
            return -top, bottom
        case "mul":
            return top * other_top, common
        case "div" if part.dtype.is_float and isinstance(right, int) and right > 0:
            return left, right
        case "div" | "rem" if part.dtype.is_integer and symbolic.nonnegative(right):
            return (_truncate(left, right) if part.operation == "div" else left - _truncate(left, right) * right), 1
        case "less" | "less_equal":
            return indicator(right - left - (part.operation == "less")), 1
        case "equal":
            return indicator(right - left) * indicator(left - right), 1
        case "not" if is_boolean:
            return 1 - top, 1
        case "and" | "or" if is_boolean:
            return (symbolic.minimum if part.operation == "and" else symbolic.maximum)(top, other_top), 1
        case "select" if operands[1][1] == other_bottom:
            return other_top + top * (operands[1][0] - other_top), other_bottom
    return None


def indicator(condition: Index) -> Index:
    """1 where `condition >= 0`, and 0 elsewhere."""
    return symbolic.minimum(symbolic.maximum(condition + 1, 0), 1)


def _truncate(top: Index, bottom: Index) -> Index:
    return symbolic.divide(symbolic.maximum(top, 0), bottom)[0] - symbolic.divide(symbolic.maximum(-top, 0), bottom)[0]


def _progression(value: Value, position: Shape) -> Scalar | None:
    """A table such as 0, 1, 2, ... as a formula, so that gathering by it is a plain view."""
    data = value.data
    if data is None or not value.dtype.is_integer or bounds_conditions(position, value.shape):
        return None
    if data.size == 0 or data.size != max(data.shape, default=1) or np.abs(data.astype(np.float64)).max() > 2**31:
        return None
    flat = data.reshape(-1).astype(np.int64)
    step = int(flat[1] - flat[0]) if flat.size > 1 else 0
    if (np.diff(flat) != step).any():
        return None
    return scalar.cast(scalar.integer(symbolic.total(position) * step + int(flat[0])), value.dtype)
