"""`precision: {weights}`: weight-only quantisation. GEMMs stay in floats, and unpack their weights."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Node
from buildsys.ir.weight_formats import WEIGHT_FORMATS, WeightFormat
from buildsys.passes.tensor.rewriting import Rewriter
from buildsys.passes.tensor.weights import Stack, as_stack
from buildsys.recipe.options import TargetOptions

_ALIGNED_WORDS = 4
_BLOCKS_AT_ONCE = 8192  # They stay in the cache through all the steps of rounding.


def quantize_weights(graph: Graph, target: Target, options: TargetOptions) -> Graph:
    """A node that a precision rule names keeps its weights."""

    form = WEIGHT_FORMATS[options.weight_format or ""]

    def narrowed(node: Node) -> Node:
        is_pinned = any(rule.matches(node.origins) for rule in options.precision_rules)
        if is_pinned or not isinstance(node, Contract) or not node.operand_type.is_float:
            return node
        return _packed(node, stack, form, target.weight_panel) if (stack := as_stack(node)) else node

    rewriter = Rewriter(graph)
    rewriter.nodes = list(map(narrowed, graph.nodes))
    return rewriter.finish()


def _packed(node: Contract, stack: Stack, form: WeightFormat, panel: int) -> Contract:
    matrix = stack.evaluate()
    batches, columns, depth = matrix.shape
    if depth % form.block or not matrix.size or not np.isfinite(matrix).all():
        return node
    blocks = np.pad(matrix, ((0, 0), (0, -columns % panel), (0, 0))).reshape(-1, form.block)
    in_word, pieces = 32 // form.bits, np.array_split(blocks, -(-len(blocks) // _BLOCKS_AT_ONCE))
    with ThreadPoolExecutor() as pool:
        words, scales = map(np.concatenate, zip(*pool.map(partial(_words_and_scales, form), pieces), strict=True))

    batch, column, step = stack.position

    def load(name: str, table: Array, steps_each: int) -> scalar.Scalar:
        panels = table.reshape(batches, -1, panel, depth // steps_each).swapaxes(2, 3).copy()
        position = (batch, column // panel, step // steps_each, column % panel)
        return scalar.load(scalar.constant(f"{node.output.name}.{name}", panels), position)

    if panel == 1:
        parts = [each.view(np.int32).reshape(batches, columns, -1) for each in (words, scales.astype(np.float32))]
        gap = np.zeros((batches, columns, -parts[1].shape[-1] % _ALIGNED_WORDS), np.int32)
        table = scalar.constant(f"{node.output.name}.words", np.concatenate([*parts, gap], -1))
        word = scalar.load(table, (batch, column, step // in_word))
        scale = scalar.load(table, (batch, column, depth // in_word + step // form.block))
        scale = scalar.bitcast(scale, DType.FLOAT32)
    else:
        word, scale = load("words", words, in_word), load("scales", scales, form.block)
    weight = form.unpack(word, step % in_word, form.bits)
    weight = weight - form.zero_point if form.zero_point else weight
    return replace(node, right=weight * scale, panel=panel, weight_format=form)


def _words_and_scales(form: WeightFormat, blocks: Array) -> tuple[Array, Array]:
    fields, scales = form.quantise(blocks, form.bits)
    fields, in_byte = fields.astype(np.uint8) & (1 << form.bits) - 1, 8 // form.bits
    packed = reduce(np.bitwise_or, (fields[:, each::in_byte] << each * form.bits for each in range(in_byte)))
    return np.ascontiguousarray(packed).view("<i4"), scales
