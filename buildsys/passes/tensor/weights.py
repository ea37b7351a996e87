"""Rewrites of GEMMs and convolutions whose right operand is constant weights."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import FP16_TINY, DType
from buildsys.ir.indexing import coordinates, extent_of, flatten
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Apply, Scalar, Value
from buildsys.ir.symbolic import Index, Shape
from buildsys.ir.target import Target
from buildsys.ir.tensor import PACKED_STEPS, CacheWrite, Contract, Graph, GroupedContract, Map, Node
from buildsys.ir.weight_formats import joined, kind_of
from buildsys.passes.tensor.dequantisation import is_quantised, quantised_weights, unpacked
from buildsys.passes.tensor.rewriting import (
    Rewriter,
    evaluate_over,
    is_constant,
    joined_origins,
    static_extents,
    tabulate,
)

_Member: TypeAlias = tuple[Contract, Node, Scalar]  # a GEMM, the last node of its bias, and that bias


def fold_scales(graph: Graph) -> Graph:
    """Folds the constant scales and shifts after a GEMM, such as a batch norm, into its weights and one bias."""
    rewriter = Rewriter(graph)
    replacements: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if not isinstance(node, Contract) or not has_weights(node) or not node.output.dtype.is_float:
            continue
        if is_quantised(node):
            continue
        chain, scale, shift = affine_chain(graph, node)
        if scalar.is_literal(scale, 1) or not np.isfinite(evaluate_over(scale, _among(node, scale))).all():
            continue
        last, dtype = chain[-1].output, node.output.dtype.arithmetic
        weights = tabulate(f"{last.name}.weights", node.right * scale, node.axes + node.inner, dtype)
        output = replace(node.output, name=f"{last.name}.product")
        gemm = replace(node, output=output, origins=joined_origins((node, *chain)), right=weights)
        biased = scalar.load(gemm.output, node.axes) + tabulate(f"{last.name}.bias", shift, node.axes, dtype)
        replacements[last] = [gemm, Map(last, joined_origins(chain), biased)]
    rewriter.nodes = [new for node in graph.nodes for new in replacements.get(node.output, [node])]
    return rewriter.finish()


def merge_contractions(graph: Graph) -> Graph:
    """Merges GEMMs that share their left operand, like a transformer's Q, K and V, into one with a larger N."""
    families: dict[tuple[object, ...], list[_Member]] = {}
    for node in graph.nodes:
        if isinstance(node, Contract) and has_weights(node) and node.roles[::2] == ((), node.axes[-1:]):
            chain, scale, shift = affine_chain(graph, node)
            last = chain[-1] if chain else node
            is_kept = last.output in graph.results or not graph.cuts.after.isdisjoint(last.origins)
            if scalar.is_literal(scale, 1) and not _has_epilogue(graph, last) and not is_kept:
                key = (node.left, node.extents, node.output.shape[:-1], node.output.dtype, node.may_round_left)
                families.setdefault(key, []).append((node, last, shift))
    before: dict[Node, list[Node]] = {}
    slices: dict[Node, Node] = {}
    for family in (each for candidates in families.values() if len(candidates) > 1 for each in _alike(candidates)):
        if len(family) > 1:
            before[family[0][0]] = merged = _merged(family)
            start = 0
            for contract, last, _ in family:
                position = (*last.axes[:-1], last.axes[-1] + start)
                slices[last] = Map(last.output, last.origins, scalar.load(merged[-1].output, position))
                start += width_of(contract)
    rewriter = Rewriter(graph)
    rewriter.nodes = [new for node in graph.nodes for new in (*before.get(node, ()), slices.get(node, node))]
    return rewriter.finish()


def _has_epilogue(graph: Graph, node: Node) -> bool:
    """Whether an elementwise map follows, which could not fuse into a merged GEMM. A cache's own kernel can do it."""
    follower = graph.sole_consumer(node.output)
    if not isinstance(follower, Map) or follower.output.size != node.output.size:
        return False
    is_cached = any(isinstance(each, CacheWrite) for each in graph.consumers[follower.output])
    return not is_cached and sum(load.value is node.output for load in follower.loads) == 1


def pack_weights(graph: Graph, target: Target) -> Graph:
    """Stores weights in the order in which the target reads them: [batch, panel of columns, K, column in panel].

    CUDA's panels have one column, which makes that K-major.
    """
    rewriter = Rewriter(graph)
    packed: dict[tuple[object, ...], Value] = {}
    panel = target.weight_panel
    for node in graph.nodes:
        if isinstance(node, Contract) and not node.panel and (stack := as_stack(node)):
            key = (stack.weights, stack.matrices, stack.columns, node.inner, node.operand_type)
            if key not in packed:
                packed[key] = scalar.constant(f"{node.output.name}.packed", _packed(stack.evaluate(), node, target))
            (b, column, depth), steps = stack.position, _steps_in_word(node, target)
            position = (b, column // panel, depth // steps, column % panel * steps + depth % steps)
            node = replace(node, right=scalar.load(packed[key], position), panel=panel)
        rewriter.nodes.append(node)
    return rewriter.finish()


@dataclass(frozen=True)
class Stack:
    """A GEMM's constant right operand as [matrix, column, K]. With `pick`, the data says which matrix a batch takes."""

    weights: Scalar
    matrices: Shape
    columns: Shape
    inner: Shape
    pick: Scalar | None = None

    def evaluate(self) -> Array:
        roles = (self.matrices, self.columns, self.inner)
        return evaluate_over(self.weights, sum(roles, ())).reshape([math.prod(static_extents(x) or ()) for x in roles])

    @property
    def position(self) -> tuple[Index | Scalar, Index, Index]:
        roles = (self.matrices, self.columns, self.inner)
        matrix, column, depth = (flatten(axes, [*map(extent_of, axes)]) for axes in roles)
        return self.pick or matrix, column, depth


def as_stack(node: Contract) -> Stack | None:
    batch, _, columns = node.roles
    if isinstance(node, GroupedContract):
        matrices = coordinates([node.matrices], "matrix")
        weights = node.with_matrix(matrices[0])
        is_whole = is_constant(weights) and weights.symbols <= {*matrices, *columns, *node.inner}
        return Stack(weights, matrices, columns, node.inner, node.pick) if is_whole else None
    return Stack(node.right, batch, columns, node.inner) if has_weights(node) else None


def _steps_in_word(node: Contract, target: Target) -> int:
    """How many consecutive K a column keeps in one 32-bit word, as dot-product instructions need."""
    is_in_words = node.operand_type is DType.INT8 or (node.operand_type.bytes == 2 and target.weight_line_bytes)
    return PACKED_STEPS // node.operand_type.bytes if is_in_words else 1


def _packed(matrix: Array, node: Contract, target: Target) -> Array:
    batch, columns, depth = matrix.shape
    panel, multiple = target.weight_panel, target.weight_depth_multiple
    if node.operand_type is DType.INT8:
        multiple = math.lcm(multiple, 2 * PACKED_STEPS, target.copy_alignment.get(DType.INT8, 1))
    if (steps := _steps_in_word(node, target)) > 1:
        multiple = math.lcm(multiple, target.weight_line_bytes // node.operand_type.bytes or 1)
    panels = np.zeros((batch, -(-columns // panel), -(-depth // multiple) * multiple, panel), node.operand_type.numpy)
    whole = columns // panel
    panels[:, :whole, :depth] = matrix[:, : whole * panel].reshape(batch, whole, panel, depth).swapaxes(2, 3)
    if columns % panel:
        panels[:, whole, :depth, : columns % panel] = matrix[:, whole * panel :].swapaxes(1, 2)
    if node.is_tf32:
        panels = _rounded_to_tf32(panels)
    if steps > 1:
        words = panels.reshape(*panels.shape[:2], panels.shape[2] // steps, steps, panel).swapaxes(3, 4)
        return words.reshape(*words.shape[:3], steps * panel)
    return panels


def _rounded_to_tf32(weights: Array) -> Array:
    """Tensor cores would truncate. An infinity, a NaN, and what would round up to an infinity are left as they are."""
    rounded = (weights.view(np.uint32) + np.uint32(0x1000) & np.uint32(0xFFFFE000)).view(np.float32)
    return np.where(np.isfinite(weights) & np.isfinite(rounded), rounded, weights)


def has_weights(node: Contract) -> bool:
    return is_constant(node.right) and static_extents(node.inner) is not None


def _alike(family: list[_Member]) -> Iterable[list[_Member]]:
    """Those whose weights can be parts of one matrix."""
    kinds: dict[tuple[object, ...], list[_Member]] = {}
    for member in family:
        matrix = quantised_weights(member[0])
        kinds.setdefault((_is_tiny(member[0]), matrix and kind_of(matrix)), []).append(member)
    return kinds.values()


def _is_tiny(node: Contract) -> bool:
    """In fp16 such weights are scaled up, which they could not be as part of a matrix of ordinary ones."""
    weights = evaluate_over(node.right, _among(node, node.right) + node.inner)
    return bool(weights.min(initial=0) > -FP16_TINY and weights.max(initial=0) < FP16_TINY)


def width_of(node: Contract) -> int:
    return (static_extents(node.axes[-1:]) or [1])[0]


def _among(node: Node, expression: Scalar) -> Shape:
    return tuple(axis for axis in node.axes if axis in expression.symbols)


def _merged(family: list[_Member]) -> list[Node]:
    first = family[0][0]
    name, shape = f"{first.output.name}.merged", (*first.output.shape[:-1], sum(width_of(each[0]) for each in family))
    axes = coordinates(shape)
    bias = np.concatenate([evaluate_over(shift, node.axes[-1:]) for node, _, shift in family])
    if matrices := [matrix for node, _, _ in family if (matrix := quantised_weights(node))]:
        right = unpacked(name, joined(matrices), scalar.integer(axes[-1]), scalar.integer(first.inner[0]))
    else:
        weights = np.concatenate([evaluate_over(node.right, (node.axes[-1], *node.inner)) for node, _, _ in family])
        right = scalar.load(scalar.constant(f"{name}.weights", weights), (axes[-1], *first.inner))
    origins = joined_origins(node for node, _, _ in family)
    gemm = replace(first, output=Value(name, first.output.dtype, shape), origins=origins, right=right)
    if all(last is node for node, last, _ in family):
        return [gemm]
    body = scalar.load(gemm.output, axes) + scalar.load(scalar.constant(f"{name}.bias", bias), axes[-1:])
    return [
        gemm,
        Map(Value(f"{name}.biased", first.output.dtype, shape), joined_origins(f[1] for f in family), body),
    ]


def affine_chain(graph: Graph, node: Contract) -> tuple[list[Node], Scalar, Scalar]:
    """The maps after `node` that together give `node * scale + shift`, with one scale and one shift a column."""
    chain: list[Node] = []
    value, line = node.output, (scalar.literal(1, node.output.dtype), scalar.literal(0, node.output.dtype))
    while isinstance(follower := graph.sole_consumer(value), Map):
        if (follower.output.shape, follower.output.dtype) != (value.shape, value.dtype):
            break
        lines = {scalar.load(value, node.axes): line}
        for part in scalar.walk(follower.body):
            if isinstance(part, Apply) and (combined := _combined_line(part, lines, node)):
                lines[part] = combined
        if follower.body not in lines:
            break
        chain.append(follower)
        value, line = follower.output, lines[follower.body]
    return chain, *line


def _combined_line(
    part: Apply, lines: dict[Scalar, tuple[Scalar, Scalar]], node: Contract
) -> tuple[Scalar, Scalar] | None:
    if part.operation not in ("add", "sub", "mul", "div"):
        return None
    left, right = part.operands
    if right in lines and part.operation in ("add", "mul"):
        left, right = right, left
    if left not in lines or not is_constant(right) or not right.symbols <= node.right.symbols:
        return None
    scale, shift = lines[left]
    scales = part.operation in ("mul", "div")
    return scalar.apply(part.operation, scale, right) if scales else scale, scalar.apply(part.operation, shift, right)
