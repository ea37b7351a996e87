"""Decides from a graph and its weights which tensors and GEMM operands a 16-bit type can hold, and says why not."""

from __future__ import annotations

import math

import ml_dtypes
import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import FP16_TINY, DType
from buildsys.ir.scalar import Apply, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import bounds
from buildsys.ir.tensor import Attention, Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.dequantisation import is_quantised_embedding
from buildsys.passes.tensor.intervals import Range
from buildsys.passes.tensor.norms import is_square
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.rewriting import is_constant
from buildsys.passes.tensor.sensitivity import Sensitive

_SMALLEST_NARROWED_TABLE = 1 << 15
# Bounds are of exact arithmetic, and rounded or quantised operands may pass them a little.
_MARGIN = 1.25
# A worst-case bound needs all weights to line up with the input, which real runs never approach. So a tensor stays
# fp32 only if its bound is this far past the limit, or typical values are this near. Otherwise kernels check it.
_LOOSENESS, _PLAUSIBLE_PEAK = 2.0**6, 2.0**10
# The largest activations of a layer are commonly this many times the typical ones.
_ORDINARY_PEAK = 2.0**6
# Scaled down by this much, fp16 still resolves 2e-5.
_LARGEST_DOWNSCALE = 2.0**8


def operands_of(node: Node) -> tuple[Scalar, ...]:
    return node.bodies[:3] if isinstance(node, Contract | Attention) and node.output.dtype.is_float else ()


class NarrowType:
    """`narrowed` has the activations and large tables that may be stored in `dtype`, and `kept_wide` the others."""

    def __init__(self, dtype: DType, ranges: Ranges, sensitive: Sensitive) -> None:
        self.graph, self.ranges, self.sensitive = ranges.graph, ranges, sensitive
        self.limit = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        self.name, self.tiny = ("fp16", FP16_TINY) if dtype is DType.FLOAT16 else ("bf16", 0.0)
        self._exceeding: dict[Value, bool] = {}
        self.kept_wide: dict[Value, str] = {}
        candidates = self._candidates()
        for value in candidates:
            if reason := self._misfit(ranges.of_value(value)) or sensitive.values.get(value):
                self.kept_wide.setdefault(value, reason)
        self.narrowed = {value for value in candidates if value not in self.kept_wide}

    def fits(self, magnitude: float) -> bool:
        return magnitude * _MARGIN <= self.limit

    def refusal_to_multiply(self, node: Node) -> str | None:
        if reason := self.sensitive.operands.get(node.output):
            return reason
        if self._has_large_constant(*operands_of(node)):
            return f"an operand has a constant beyond {self.name}'s range"
        largest = max((self.ranges.of(each).typical for each in operands_of(node)), default=0)
        if largest * _ORDINARY_PEAK > self.limit * _LARGEST_DOWNSCALE:
            return f"an operand is typically {largest:.2g}, far beyond {self.name}'s range"
        return None

    def scale_of(self, operand: Scalar) -> float:
        """A power of two that brings an operand into range, so that its GEMM can stay on the tensor cores."""
        found = self.ranges.of(operand)
        if not self._misfit(found):
            return 1.0
        size = found.magnitude if self.fits(found.reach) else found.reach
        wanted = min(max(self.limit / _MARGIN / size, 1 / _LARGEST_DOWNSCALE), 2.0**40)
        return float(2.0 ** math.floor(math.log2(wanted)))

    def _misfit(self, found: Range) -> str | None:
        peak = max(found.typical * _PLAUSIBLE_PEAK, found.reach / _LOOSENESS * found.is_near_norm)
        if not self.fits(found.reach) and peak > self.limit:
            return f"the weights allow values up to {found.reach:.2g}, and {self.name} ends at {self.limit:.5g}"
        if 0 < found.magnitude < self.tiny:
            return f"its values are at most {found.magnitude:.2g}, where {self.name} is subnormal"
        return None

    def _candidates(self) -> list[Value]:
        """What GEMMs read and write, and what follows from that elementwise. Statistics and positions are left out."""
        graph = self.graph
        multiplied = {load.value for node in graph.nodes for load in scalar.loads(*operands_of(node))}
        logits = _logits(graph)
        found: dict[Value, None] = {}
        masked: set[Value] = set()
        for node in graph.nodes:
            value = node.output
            follows = (isinstance(node, Map) or _is_convolution(node)) and not found.keys().isdisjoint(node.inputs)
            if isinstance(node, Map) and not any(_is(part, "exp") for part in scalar.walk(node.body)):
                # An additive mask that is an input of the graph has no constant to recognise it by.
                adds_input = follows and value in logits and any(self._may_be_mask(x, found) for x in node.inputs)
                if adds_input or self._has_large_constant(node.body) or not masked.isdisjoint(node.inputs):
                    masked.add(value)
                    follows = False
            if _grows_fast(node) and any(isinstance(consumer, Reduce) for consumer in graph.consumers[value]):
                follows = False
            if value in multiplied or operands_of(node) or follows:
                found[value] = None
        multiplied |= {value for node in graph.nodes if is_quantised_embedding(node) for value in node.inputs}
        for value in graph.consumers:
            # Weights are narrowed when they are packed.
            is_table = value.data is not None and value.dtype is DType.FLOAT32 and value not in multiplied
            if is_table and bounds(value.size)[0] >= _SMALLEST_NARROWED_TABLE and not self._exceeds(value):
                found[value] = None
        return list(found)

    def _may_be_mask(self, value: Value, activations: dict[Value, None]) -> bool:
        is_activation = value in activations or isinstance(self.graph.producers.get(value), Reduce)
        return value.dtype.is_float and not is_activation and not self.fits(self.ranges.of_value(value).magnitude)

    def _exceeds(self, value: Value) -> bool:
        if value.data is None or value.dtype is not DType.FLOAT32 or self.fits(self.ranges.of_value(value).magnitude):
            return False
        if value not in self._exceeding:
            self._exceeding[value] = bool((np.abs(value.data[np.isfinite(value.data)]) > self.limit).any())
        return self._exceeding[value]

    def _has_large_constant(self, *expressions: Scalar) -> bool:
        return any(
            self._exceeds(part.value)
            if isinstance(part, Load)
            else isinstance(part, Literal) and part.dtype.is_float and self.limit < abs(part.value) < math.inf
            for part in scalar.walk(*expressions)
        )


def _is(part: Scalar, *operations: str) -> bool:
    return isinstance(part, Apply) and part.operation in operations


def _is_convolution(node: Node) -> bool:
    """A depthwise one is a reduction, but its result is an activation and no statistic."""
    has_weights = isinstance(node, Reduce) and _is(node.body, "mul") and any(map(is_constant, node.body.children))
    return has_weights and len(node.inner) > 1


def _grows_fast(node: Node) -> bool:
    return any(_is(part, "exp", "pow") or is_square(part) for part in scalar.walk(*node.bodies))


def _logits(graph: Graph) -> set[Value]:
    """The tensors whose maximum is taken for a softmax, and the maps that lead up to them."""
    found: set[Value] = set()
    for node in reversed(graph.nodes):
        is_maximum = isinstance(node, Reduce) and node.combiner == "max" and node.output in found
        if is_maximum or (isinstance(node, Map) and node.output in found):
            found.update(node.inputs)
        exponents = (part.children[0] for part in scalar.walk(*node.bodies) if _is(part, "exp"))
        for load in scalar.loads(*exponents):
            if isinstance(producer := graph.producers.get(load.value), Reduce) and producer.combiner == "max":
                found.add(load.value)
    return found
