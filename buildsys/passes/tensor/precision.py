"""Chooses how tensors are stored and what GEMMs multiply in. Arithmetic stays in float32 either way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import HALF_TYPES, DType
from buildsys.ir.indexing import coordinates
from buildsys.ir.scalar import Load, Product, Scalar, Value
from buildsys.ir.target import Target
from buildsys.ir.tensor import Attention, CacheWrite, Contract, Graph, Map, Narrowing, Node, Origin, Reduce
from buildsys.passes.tensor.narrowing import NarrowType, operands_of
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.rewriting import Rewriter
from buildsys.passes.tensor.sensitivity import find_sensitive
from buildsys.passes.tensor.state import with_cache_type

_Wanted: TypeAlias = dict[Node, DType | None]


def choose_precision(graph: Graph, target: Target, precision_of: Callable[[Sequence[Origin]], DType | None]) -> Graph:
    """`precision_of` gives the recipe's choice for a node. Without one, it keeps the types that the model gives it."""
    asked = {node: precision_of(node.origins) for node in graph.nodes}
    wanted = {node: target.stored_type(each) for node, each in asked.items()}
    in_tf32 = {node for node, each in asked.items() if each is DType.TFLOAT32}
    if in_tf32 and DType.TFLOAT32 in target.operand_types:
        graph, wanted = _with_tf32(graph, wanted, in_tf32)
    return _Chooser(graph, target, wanted).finish()


def asked_operand_type(node: Attention, target: Target, precision: DType | None) -> DType:
    """What `choose_precision` will have it multiply in, unless its operands' ranges say otherwise."""
    asked = target.stored_type(precision) or _type_in_model(node)
    return asked if asked in HALF_TYPES and asked in target.operand_types else DType.FLOAT32


def _with_tf32(graph: Graph, wanted: _Wanted, allowed: set[Node]) -> tuple[Graph, _Wanted]:
    """Attention has no TF32 kernel. It takes fp16, whose fraction is as long, where its operands are proved to fit."""
    ranges = Ranges(graph)
    fp16 = NarrowType(DType.FLOAT16, ranges, find_sensitive(graph, ranges))
    chosen: _Wanted = {}
    for node, precision in wanted.items():
        if node in allowed and operands_of(node) and node.output not in fp16.sensitive.operands:
            if isinstance(node, Contract):
                node = replace(node, is_tf32=node.left.dtype is DType.FLOAT32)
            elif all(fp16.fits(ranges.of(each).magnitude) for each in operands_of(node)):
                precision = DType.FLOAT16
        chosen[node] = precision
    return replace(graph, nodes=tuple(chosen)), chosen


class _Chooser:
    def __init__(self, graph: Graph, target: Target, wanted: _Wanted) -> None:
        self.graph, self.target, self.wanted = graph, target, wanted
        self.rewriter = Rewriter(graph)
        self.types: dict[DType | None, NarrowType] = {}
        if used := [each for each in HALF_TYPES if each in wanted.values()]:
            ranges = Ranges(graph)
            sensitive = find_sensitive(graph, ranges, DType.FLOAT16 in used)
            self.types = {each: NarrowType(each, ranges, sensitive) for each in used}
        self.narrowed = {
            value: dtype for dtype in used for value in self.types[dtype].narrowed if self._is_stored_as(value, dtype)
        }
        self.copies: dict[tuple[Value, DType, float], Value] = {}
        self.kept_wide: dict[Value, str] = {}
        self.multiplied_wide: dict[Value, str] = {}
        self.fitting: set[Value] = set()

    def finish(self) -> Graph:
        for value in self.graph.consumers:
            if value.data is not None and value in self.narrowed:
                narrow = value.data.astype(self.narrowed[value].numpy)
                self.rewriter.redirect(value, scalar.constant(value.name, narrow))
            elif value.data is not None:
                self._note(value, value, self.wanted[self.graph.consumers[value][0]])
        for original, precision in self.wanted.items():
            node, old = self.rewriter.updated(original), original.output
            if precision and old.dtype.arithmetic is DType.FLOAT32 and old not in self.graph.results:
                dtype = self.narrowed.get(old, DType.FLOAT32)
                if dtype is not old.dtype:
                    node = replace(node, output=replace(old, dtype=dtype))
                    self.rewriter.redirect(old, node.output)
            elif isinstance(node, CacheWrite) and old in self.narrowed:
                node = with_cache_type(self.rewriter, node, self.narrowed[old])
            self._note(old, node.output, precision)
            if isinstance(node, Contract | Attention) and node.operand_type is not DType.INT8:
                self._add_gemm(node, original, precision)
            else:
                self.rewriter.nodes.append(node)
        narrowing = Narrowing(self.kept_wide, self.multiplied_wide, frozenset(self.fitting))
        return replace(self.rewriter.finish(), narrowing=narrowing)

    def _is_stored_as(self, value: Value, dtype: DType) -> bool:
        producer = self.graph.producers.get(value)
        # A node that is pinned to a wider type is spared the rounding of its inputs too.
        users = [*self.graph.consumers[value], *([producer] if producer else [])]
        # Where 16-bit types save only memory, the input of a norm, which amplifies errors, is not worth rounding.
        is_spared = dtype not in self.target.operand_types and any(isinstance(user, Reduce) for user in users)
        # A matrix unit with no epilogue cannot check what it rounds.
        is_unchecked = isinstance(producer, Contract) and not self.target.fuses_into_anchors
        is_spared |= is_unchecked and dtype is DType.FLOAT16 and not self._fits(value)
        return all(self.wanted[user] is dtype for user in users) and not is_spared

    def _fits(self, value: Value, scale: float = 1.0) -> bool:
        fp16 = self.types.get(DType.FLOAT16)
        return fp16 is not None and fp16.fits(fp16.ranges.of_value(value).magnitude * scale)

    def _note(self, old: Value, new: Value, precision: DType | None) -> None:
        if precision in self.types and old not in self.graph.results and old in self.types[precision].kept_wide:
            self.kept_wide[new] = self.types[precision].kept_wide[old]
        if old.data is None and self._fits(old):
            self.fitting.add(new)

    def _add_gemm(self, node: Contract | Attention, original: Node, precision: DType | None) -> None:
        narrow = self.types.get(precision)
        operand_type = precision or _type_in_model(node)
        if narrow and operand_type in self.target.operand_types and (reason := narrow.refusal_to_multiply(original)):
            operand_type, self.multiplied_wide[node.output] = DType.FLOAT32, reason
        if operand_type not in self.target.operand_types:
            self.rewriter.nodes.append(node)
            return
        node = replace(node, operand_type=operand_type)
        scales = dict.fromkeys(node.body_fields, 1.0)
        for name in node.body_fields[: len(operands_of(node))] if operand_type is not DType.FLOAT32 else ():
            scales[name] = narrow.scale_of(getattr(original, name)) if narrow else 1.0
            operand = self._operand(node, getattr(node, name), getattr(original, name), scales[name])
            node = replace(node, **{name: operand})  # type: ignore[arg-type]
        if isinstance(node, Attention):
            factor = 1 / (scales["query"] * scales["key"])
            score = scalar.rewrite(node.score, lambda part: part * factor if isinstance(part, Product) else part)
            self._add_unscaled(replace(node, score=score), scales["value"])
        else:
            self._add_unscaled(node, scales["left"] * scales["right"])

    def _operand(self, node: Contract | Attention, operand: Scalar, original: Scalar, scale: float) -> Scalar:
        """Gives an fp32 input a 16-bit copy. Fusion folds it back into the GEMM where that is cheaper."""
        if not isinstance(operand, Load) or not isinstance(original, Load):
            return operand * scale
        source, dtype = operand.value, node.operand_type
        if isinstance(self.graph.producers.get(original.value), CacheWrite):
            return operand * scale  # A copy would be of the whole cache.
        if scale == 1 and (source.dtype is dtype or source.data is not None or len(node.inner) > 2):
            return operand
        if (key := (source, dtype, scale)) not in self.copies:
            if source.data is not None and scale != 1:
                self.copies[key] = scalar.constant(source.name, source.data.astype(np.float32) * np.float32(scale))
            else:
                copy = self.copies[key] = Value(f"{source.name}.{dtype}", dtype, source.shape)
                body = scalar.load(source, coordinates(source.shape)) * scale
                self.rewriter.nodes.append(Map(copy, node.origins, body))
                self.fitting |= {copy} if self._fits(original.value, scale) else set()
        return scalar.load(self.copies[key], operand.indices)

    def _add_unscaled(self, node: Contract | Attention, scale: float) -> None:
        if scale == 1:
            self.rewriter.nodes.append(node)
            return
        scaled = Value(f"{node.output.name}.scaled", DType.FLOAT32, node.output.shape)
        unscaled = Map(node.output, node.origins, scalar.load(scaled, node.axes) * (1 / scale))
        self.rewriter.nodes += [replace(node, output=scaled), unscaled]


def _type_in_model(node: Contract | Attention) -> DType:
    stored = {load.value.dtype for load in scalar.loads(*operands_of(node)) if load.value.data is None}
    return stored.pop() if len(stored) == 1 and stored <= {node.output.dtype} else DType.FLOAT32
