"""Chooses how tensors are stored and what matrix products multiply in. Arithmetic stays in float32 either way.

Only activations and large tables are narrowed. Masks, statistics, squares and whatever comes from positions alone keep
their range.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import ml_dtypes
import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates
from buildsys.ir.scalar import Apply, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import bounds
from buildsys.ir.target import Target
from buildsys.ir.tensor import Attention, Contract, Graph, Map, Node, Origin, Reduce
from buildsys.passes.tensor.rewriting import Rewriter, is_constant

_NARROW = (DType.FLOAT16, DType.BFLOAT16)
_SMALLEST_NARROWED_TABLE = 1 << 15


def choose_precision(graph: Graph, target: Target, precision_of: Callable[[Sequence[Origin]], DType | None]) -> Graph:
    """`precision_of` gives the recipe's choice for a node. Without one, it keeps the types that the model gives it."""
    rewriter = Rewriter(graph)
    wanted = {node: precision_of(node.origins) for node in graph.nodes}
    # What can be quantised is so later.
    wanted |= {node: target.around_bytes for node, each in wanted.items() if each is DType.INT8}
    ranges = {dtype: _Ranges(dtype) for dtype in (DType.FLOAT32, *_NARROW)}
    narrowed: dict[Value, DType] = {}
    for dtype in (each for each in _NARROW if each in wanted.values()):
        for value in _activations(graph, ranges[dtype]):
            # A node that is pinned to a wider type is spared the rounding of its inputs too.
            users = [*graph.consumers[value], *([graph.producers[value]] if value in graph.producers else [])]
            # Where narrow types save only memory, what a norm amplifies is not worth rounding.
            is_spared = dtype not in target.operand_types and any(isinstance(user, Reduce) for user in users)
            if all(wanted[user] is dtype for user in users) and not is_spared:
                narrowed[value] = dtype
    for value in graph.consumers:
        if value.data is not None and value in narrowed:
            rewriter.redirect(value, scalar.constant(value.name, value.data.astype(narrowed[value].numpy)))
    copies: dict[tuple[Value, DType], Value] = {}
    for original, precision in wanted.items():
        node = rewriter.updated(original)
        if isinstance(node, Contract | Attention) and node.operand_type is not DType.INT8:
            operand_type = _operand_type(node, precision, ranges[precision or DType.FLOAT32])
            if operand_type in target.operand_types:
                node = _with_operands_stored_as(replace(node, operand_type=operand_type), rewriter, copies)
        old = node.output
        if precision and old.dtype.arithmetic is DType.FLOAT32 and old not in graph.results:
            dtype = narrowed.get(old, DType.FLOAT32)
            if dtype is not old.dtype:
                node = replace(node, output=replace(old, dtype=dtype))
                rewriter.redirect(old, node.output)
        rewriter.nodes.append(node)
    return rewriter.finish()


class _Ranges:
    """Tells which constants a type cannot hold."""

    def __init__(self, dtype: DType) -> None:
        self.dtype = dtype
        self.limit = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        self.verdicts: dict[Value, bool] = {}

    def exceeded_by(self, value: Value) -> bool:
        if value.data is None or value.dtype is not DType.FLOAT32 or self.dtype is DType.FLOAT32:
            return False
        if value not in self.verdicts:
            suspect = not -self.limit <= value.data.min(initial=0) <= value.data.max(initial=0) <= self.limit
            self.verdicts[value] = suspect and bool((np.abs(value.data[np.isfinite(value.data)]) > self.limit).any())
        return self.verdicts[value]

    def exceeded_in(self, *expressions: Scalar) -> bool:
        return any(
            self.exceeded_by(part.value)
            if isinstance(part, Load)
            else isinstance(part, Literal) and part.dtype.is_float and self.limit < abs(part.value) < math.inf
            for part in scalar.walk(*expressions)
        )


def _operands(node: Node) -> tuple[Scalar, ...]:
    return node.bodies[:3] if isinstance(node, Contract | Attention) and node.output.dtype.is_float else ()


def _activations(graph: Graph, ranges: _Ranges) -> set[Value]:
    multiplied = {load.value for node in graph.nodes for load in scalar.loads(*_operands(node))}
    narrowed: set[Value] = set()
    masked: set[Value] = set()
    for node in graph.nodes:
        value = node.output
        follows_activation = isinstance(node, Map) and not narrowed.isdisjoint(node.inputs)
        if isinstance(node, Map) and (ranges.exceeded_in(node.body) or not masked.isdisjoint(node.inputs)):
            if not any(isinstance(part, Apply) and part.operation == "exp" for part in scalar.walk(node.body)):
                masked.add(value)
            follows_activation = False
        if _grows_fast(node) and any(isinstance(consumer, Reduce) for consumer in graph.consumers[value]):
            follows_activation = False
        if value in multiplied or _operands(node) or follows_activation:
            narrowed.add(value)
    for value in graph.consumers:
        # Weights are narrowed when they are packed.
        is_table = value.data is not None and value.dtype is DType.FLOAT32 and value not in multiplied
        if is_table and bounds(value.size)[0] >= _SMALLEST_NARROWED_TABLE and not ranges.exceeded_by(value):
            narrowed.add(value)
    return narrowed


def _grows_fast(node: Node) -> bool:
    return any(
        part.operation in ("exp", "pow") or (part.operation == "mul" and part.operands[0] is part.operands[1])
        for part in scalar.walk(*node.bodies)
        if isinstance(part, Apply)
    )


def _operand_type(node: Contract | Attention, precision: DType | None, ranges: _Ranges) -> DType:
    if precision:
        return DType.FLOAT32 if ranges.exceeded_in(*_operands(node)) else precision
    stored = {load.value.dtype for load in scalar.loads(*_operands(node)) if load.value.data is None}
    return stored.pop() if len(stored) == 1 and stored <= {node.output.dtype} else DType.FLOAT32


def _with_operands_stored_as(
    node: Contract | Attention, rewriter: Rewriter, copies: dict[tuple[Value, DType], Value]
) -> Node:
    """Gives a wide input a narrow copy. Fusion folds it back into the product where that is cheaper."""

    def narrow(body: Scalar) -> Scalar:
        if body not in _operands(node) or not isinstance(body, Load) or is_constant(body) or len(node.inner) > 2:
            return body
        source = body.value
        if source.dtype is node.operand_type or node.operand_type is DType.FLOAT32:
            return body
        if (key := (source, node.operand_type)) not in copies:
            copies[key] = Value(f"{source.name}.{node.operand_type}", node.operand_type, source.shape)
            rewriter.nodes.append(Map(copies[key], node.origins, scalar.load(source, coordinates(source.shape))))
        return scalar.load(copies[key], body.indices)

    return node.with_bodies(narrow)
