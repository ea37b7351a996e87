"""`precision: {weights}`: products stay in floats, and read their weights from 8 or 4 bits."""

from __future__ import annotations

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import extent_of, flatten
from buildsys.ir.operations import Array
from buildsys.ir.target import Target
from buildsys.ir.tensor import SCALED_STEPS, Contract, Graph, Node
from buildsys.passes.tensor.rewriting import Rewriter, evaluate_over, static_extents
from buildsys.passes.tensor.weights import has_weights
from buildsys.recipe.options import TargetOptions

_ALIGNED_WORDS = 4
_BLOCKS_AT_ONCE = 8192  # They stay in the cache through all the steps of rounding.


def narrow_weights(graph: Graph, target: Target, options: TargetOptions) -> Graph:
    """A node that a precision rule names keeps its weights."""

    def narrowed(node: Node) -> Node:
        is_pinned = any(rule.matches(node.origins) for rule in options.precision_rules)
        if is_pinned or not isinstance(node, Contract) or not node.operand_type.is_float:
            return node
        return _packed(node, options.weight_bits or 8, target.weight_panel) if has_weights(node) else node

    rewriter = Rewriter(graph)
    rewriter.nodes = list(map(narrowed, graph.nodes))
    return rewriter.finish()


def _packed(node: Contract, bits: int, panel: int) -> Contract:
    roles = (node.roles[0], node.roles[2], node.inner)
    batches, columns, depth = (math.prod(static_extents(axes) or ()) for axes in roles)
    matrix = evaluate_over(node.right, sum(roles, ())).reshape(batches, columns, depth)
    if depth % SCALED_STEPS or not matrix.size or not np.isfinite(matrix).all():
        return node
    blocks = np.pad(matrix, ((0, 0), (0, -columns % panel), (0, 0))).reshape(-1, SCALED_STEPS)
    in_word, pieces = 32 // bits, np.array_split(blocks, -(-len(blocks) // _BLOCKS_AT_ONCE))
    with ThreadPoolExecutor() as pool:
        words, scales = map(np.concatenate, zip(*pool.map(partial(_rounded, bits=bits), pieces), strict=True))

    batch, column, step = (flatten(axes, [*map(extent_of, axes)]) for axes in roles)

    def load(name: str, table: Array, steps_each: int) -> scalar.Scalar:
        panels = table.reshape(batches, -1, panel, depth // steps_each).swapaxes(2, 3).copy()
        position = (batch, column // panel, step // steps_each, column % panel)
        return scalar.load(scalar.constant(f"{node.output.name}.{name}", panels), position)

    if panel == 1:
        parts = [each.view(np.int32).reshape(batches, columns, -1) for each in (words, scales.astype(np.float32))]
        gap = np.zeros((batches, columns, -parts[1].shape[-1] % _ALIGNED_WORDS), np.int32)
        table = scalar.constant(f"{node.output.name}.words", np.concatenate([*parts, gap], -1))
        word = scalar.load(table, (batch, column, step // in_word))
        scale = scalar.load(table, (batch, column, depth // in_word + step // SCALED_STEPS))
        scale = scalar.bitcast(scale, DType.FLOAT32)
    else:
        word, scale = load("words", words, in_word), load("scales", scales, SCALED_STEPS)
    above = scalar.cast(scalar.integer(32 - bits * (step % in_word + 1)), DType.INT32)
    weight = scalar.apply("shift_right", scalar.apply("shift_left", word, above), 32 - bits)
    return replace(node, right=scalar.cast(weight, DType.FLOAT32) * scale, panel=panel, weight_bits=bits)


def _rounded(blocks: Array, bits: int) -> tuple[Array, Array]:
    """Words and scales. The weight that is largest in size becomes the lowest integer, which has no positive twin."""
    half = 1 << bits - 1
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / np.float32(-half)
    steps = np.minimum(np.rint(blocks / np.where(scales == 0, 1, scales)), half - 1).astype(np.int8, order="C")
    fields = steps if bits == 8 else steps[:, 0::2] & 15 | steps[:, 1::2] << 4
    return fields.view("<i4"), scales
