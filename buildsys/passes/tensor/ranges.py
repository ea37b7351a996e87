"""Bounds every tensor of a graph from its norms and weights alone, with no samples.

The bounds hold for all inputs. After a norm they are tight enough to be useful for a few layers: a GEMM's result is at
most the L2 norm of its input's row times that of a column of its weights.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.indexing import extent_of, flatten
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Apply, Integer, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, bounds, evaluate, product, symbols
from buildsys.ir.tensor import Attention, CacheWrite, Contract, Graph, Map, Node, Reduce, Scatter
from buildsys.ir.tensor_evaluator import Space
from buildsys.passes.tensor import intervals
from buildsys.passes.tensor.intervals import ZERO, Range, times
from buildsys.passes.tensor.large_constants import in_pieces
from buildsys.passes.tensor.norms import find_norm, is_square
from buildsys.passes.tensor.rewriting import is_constant, offset_of, only_symbols, safe_position

# Far from a norm, a bound that is this many times the typical value says nothing of what a run will see.
_LOOSEST_USEFUL = 2.0**26


@dataclass(frozen=True)
class _RowNorm:
    """Bounds the L2 norm of each `length` consecutive elements, counted from the tensor's start."""

    length: Index
    norm: float


class Ranges:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.normalised: set[Scalar] = set()  # the quotients of norms
        self._values: dict[Value, Range] = {}
        self._parts: dict[Scalar, Range] = {}
        self._rows: dict[Value, _RowNorm] = {}
        self._quotient_rows: dict[Scalar, tuple[Load, _RowNorm]] = {}
        self._column_norms: dict[tuple[Scalar, Shape], Range] = {}
        for node in graph.nodes:
            found = self._of_node(node)
            is_useful = found.is_near_norm or found.reach <= found.typical * _LOOSEST_USEFUL
            self._values[node.output] = found if is_useful else Range(found.low, found.high)
            if isinstance(node, Map) and (row := self._row_norm(node)):
                self._rows[node.output] = row

    def of_value(self, value: Value) -> Range:
        if value not in self._values:
            if added := self.graph.state.completed_by.get(value):
                # Earlier runs wrote the rest of a KV cache, by the same nodes.
                return self.of_value(added) | ZERO
            self._values[value] = Range.of_type(value.dtype) if value.data is None else _of_array(value.data)
        return self._values[value]

    def of(self, expression: Scalar) -> Range:
        if expression not in self._parts:
            for part in scalar.walk(expression):
                if part not in self._parts:
                    self._parts[part] = self._of_part(part)
        return self._parts[expression]

    def _of_part(self, part: Scalar) -> Range:
        if isinstance(part, Literal):
            return Range() if math.isnan(part.value) else Range.between(part.value, part.value, abs(part.value))
        if isinstance(part, Integer):
            return self._of_index(part.index)
        if isinstance(part, Load):
            found = self.of_value(part.value)
            return found if found.least_magnitude == 0 or safe_position(part) is not None else found | ZERO
        if not isinstance(part, Apply):
            return Range.of_type(part.dtype)
        if part.dtype.is_float and (norm := find_norm(self.graph, part, self.of)):
            self.normalised.add(part)
            if norm.is_contiguous:
                self._quotient_rows[part] = norm.dividend, _RowNorm(norm.length, norm.norm)
            low = 0.0 if self.of(norm.dividend).low >= 0 else -norm.norm
            return Range.between(low, norm.norm, norm.norm / math.sqrt(max(bounds(norm.length)[1], 1)))
        operands = [self._parts[operand] for operand in part.operands]
        return intervals.apply(part.operation, [*map(abs, operands)] if is_square(part) else operands, part.dtype)

    def _of_index(self, index: Index) -> Range:
        low, high = (float(min(max(each, -(2**64)), 2**64)) for each in bounds(index))
        return Range.between(low, high, abs(self._typical(index)))

    def _typical(self, index: Index) -> int:
        dimensions = self.graph.dimensions
        sizes = {each: self._typical(extent_of(each)) // 2 for each in symbols(index) if each.extent is not None}
        return int(evaluate(index, {each: dimensions.get(each, each.low) for each in symbols(index)} | sizes))

    def _of_node(self, node: Node) -> Range:
        if isinstance(node, Map):
            return self.of(node.body)
        if isinstance(node, Scatter):
            return (ZERO if isinstance(node, CacheWrite) else self.of(node.place)) | self.of(node.update)
        if isinstance(node, Attention):
            return self.of(node.value) | ZERO
        count = self._of_index(product(node.inner_extents))
        if isinstance(node, Contract):
            left, right = (self._norm_along_k(node, side, count) for side in node.bodies)
            found = left * right
            low = 0.0 if min(self.of(side).low for side in node.bodies) >= 0 else -found.high
            typical = found.typical / math.sqrt(max(count.typical, 1))
            # With an unknown term in an operand, the known ones would only carry biases through layer after layer.
            estimates = (found.reach, typical, found.gemms + 1) if left.is_determined and right.is_determined else ()
            found = Range(low, found.high, *estimates)
        elif isinstance(node, Reduce) and node.combiner == "add":
            found = (term := self.of(node.body)) * count
            found = found if term.low >= 0 else replace(found, typical=term.typical * math.sqrt(count.typical))
        elif isinstance(node, Reduce) and node.combiner in ("min", "max"):
            # Over no elements the result is an infinity, which is neither rounded nor an overflow.
            found = self.of(node.body)
        else:
            return Range.of_type(node.output.dtype)
        return intervals.apply("add", [found, ZERO], node.output.dtype)  # Integers may wrap.

    def _norm_along_k(self, node: Contract, operand: Scalar, count: Range) -> Range:
        if is_constant(operand) and operand.symbols >= set(only_symbols(node.inner)) and count.low > 0:
            if (key := (operand, node.inner)) not in self._column_norms:
                self._column_norms[key] = _column_norms(*key, node.axes)
            return self._column_norms[key]
        found = abs(self.of(operand)) * Range.between(0.0, math.sqrt(count.high), math.sqrt(count.typical))
        if isinstance(operand, Load) and (row := self._rows.get(operand.value)) and row.length == product(node.extents):
            offset = offset_of(operand)
            if offset is not None and (offset - flatten(node.inner, node.extents)) % row.length == 0:
                return found.within(0.0, min(found.high, row.norm))
        return found

    def _row_norm(self, node: Map) -> _RowNorm | None:
        """Follows a norm through the gain and bias after it."""
        rows: dict[Scalar, _RowNorm] = {}
        for part in scalar.walk(node.body):
            source, row = self._quotient_rows.get(part) or (part, isinstance(part, Load) and self._rows.get(part.value))
            if row and isinstance(source, Load):
                if offset_of(source) == flatten(node.axes, node.output.shape):
                    rows[part] = row
            elif isinstance(part, Apply) and (known := next((each for each in part.operands if each in rows), None)):
                row, other = rows[known], self.of(part.operands[-1] if known is part.operands[0] else part.operands[0])
                if part.operation == "mul":
                    rows[part] = replace(row, norm=times(row.norm, other.magnitude))
                elif part.operation in ("add", "sub"):
                    rows[part] = replace(row, norm=row.norm + other.magnitude * math.sqrt(bounds(row.length)[1]))
                elif part.operation == "cast" and part.dtype.is_float:
                    rows[part] = row
        return rows.get(node.body)


def _column_norms(weights: Scalar, inner: Shape, axes: Shape) -> Range:
    outer = tuple(axis for axis in only_symbols(axes) if axis in weights.symbols)
    matrix = Space(outer + inner, {}, {}).evaluate(weights, widens=False)[(...,) if outer else None]
    (squares,) = in_pieces(lambda rows: (_sums_of_squares(rows, len(outer) or 1),), matrix)
    largest, mean = (math.sqrt(each) for each in (squares.max(initial=0), squares.sum() / max(squares.size, 1)))
    return Range.between(0.0, largest, mean) if math.isfinite(largest) else Range(0.0)


def _of_array(data: Array) -> Range:
    if data.size == 0:
        return ZERO

    @np.errstate(invalid="ignore")
    def summarise(rows: Array) -> tuple[Array, ...]:
        return tuple(np.reshape(each, 1) for each in (rows.min(), rows.max(), _sums_of_squares(rows, 0)))

    lows, highs, squares = in_pieces(summarise, np.atleast_1d(data.squeeze()))
    if np.isnan(lows).any():
        return Range()
    return Range.between(float(lows.min()), float(highs.max()), math.sqrt(squares.sum() / data.size))


def _sums_of_squares(array: Array, kept: int) -> Array:
    """Over all but the first `kept` axes; in float64, so that hosts agree, and with no copy of the weights."""
    axes = list(range(array.ndim))
    return np.asarray(np.einsum(array, axes, array, axes, axes[:kept], dtype=np.float64, casting="unsafe"))
