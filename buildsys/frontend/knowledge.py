"""What is known of a value while the model is built. This is how shape arithmetic stays out of kernels."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from enum import IntEnum
from functools import reduce

import numpy as np

from buildsys.frontend.refusal import NeedsConstant, Refusal
from buildsys.ir import scalar, symbolic
from buildsys.ir.indexing import bind, bounds_conditions
from buildsys.ir.interning import postorder
from buildsys.ir.operations import Array, RequirementError, identity_of
from buildsys.ir.scalar import Apply, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import Shape
from buildsys.ir.tensor import Custom, Map, Node, Reduce
from buildsys.ir.tensor_evaluator import evaluate_node

_MOST_ELEMENTS = 1024
_MOST_UNROLLED = 16


class Source(IntEnum):
    """The least predictable thing that a value is computed from."""

    CONSTANTS = 0
    DIMENSIONS = 1
    DATA = 2


class Knowledge:
    def __init__(self) -> None:
        self.producers: dict[Value, Node] = {}
        self.shapes: set[Shape] = set()  # of every tensor so far
        self._hidden: dict[Value, Value] = {}
        self._sources: dict[Value, Source] = {}
        self._arrays: dict[Value, Array] = {}
        self._definitions: dict[Load, Scalar | None] = {}
        self._expanded: dict[Scalar, Scalar] = {}

    def add(self, node: Node) -> None:
        self.producers[node.output] = node
        self.shapes.add(node.output.shape)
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
        self.shapes.add(value.shape)

    def source(self, value: Value) -> Source:
        return Source.CONSTANTS if value.data is not None else self._sources.get(value, Source.DATA)

    def operation(self, value: Value) -> str | None:
        """The last elementwise operation that made the value, or the tensor that it is a view of."""
        node = self.producers.get(value)
        while isinstance(node, Map) and node.is_view:
            node = self.producers.get(node.inputs[0])
        return node.body.operation if isinstance(node, Map) and isinstance(node.body, Apply) else None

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
