"""Migrates the rules of release 0.1.0 that name a group by an id that later passes have changed.

The groups are formed once more as that release formed them, only to learn which nodes each id stood for.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import extent_of, flatten
from buildsys.ir.scalar import Scalar
from buildsys.ir.symbolic import Shape
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Node
from buildsys.ir.weight_formats import WEIGHT_FORMATS, WeightFormat
from buildsys.passes.tensor.rewriting import static_extents
from buildsys.passes.tensor.weights import has_weights
from buildsys.recipe.options import TargetOptions

_LATER_PASSES = {"split_gated", "interleave_gated", "split_operands", "scatter_in_place", "find_key_ranges"}
_LATER_PASSES |= {"split_reductions", "pack_tokens", "keep_quantised_weights", "copy_biases", "hoist_indices"}
_LATER_PASSES |= {"align_rows", "fuse_recurrent_steps", "split_batches", "group_experts"}


def as_released(options: TargetOptions) -> TargetOptions:
    return replace(options, disabled_passes=options.disabled_passes | _LATER_PASSES, forms_released_groups=True)


def with_released_weights(graph: Graph, target: Target, options: TargetOptions) -> Graph:
    """Signed fields with no zero point. An id depends only on the tables' shapes, so they are left empty."""

    def packed(node: Node) -> Node:
        if type(node) is not Contract or not node.operand_type.is_float or not has_weights(node):
            return node
        is_pinned = any(rule.matches(node.origins) for rule in options.precision_rules)
        form = WEIGHT_FORMATS.get(options.weight_format or "")
        return _packed(node, form, target.weight_panel) if form and not is_pinned else node

    return replace(graph, nodes=tuple(map(packed, graph.nodes)))


def _packed(node: Contract, form: WeightFormat, panel: int) -> Contract:
    roles, in_word = (node.roles[0], node.roles[2], node.inner), 32 // form.bits
    batches, columns, depth = (math.prod(static_extents(axes) or ()) for axes in roles)
    batch, column, step = (flatten(axes, [*map(extent_of, axes)]) for axes in roles)
    if depth % form.block:
        return node

    def load(shape: tuple[int, ...], dtype: type, *positions: Shape) -> list[Scalar]:
        table = scalar.constant(node.output.name, np.zeros(shape, dtype))
        return [scalar.load(table, each) for each in positions]

    if panel == 1:
        words, scales = depth // in_word, depth // form.block
        places = ((batch, column, step // in_word), (batch, column, words + step // form.block))
        word, bits = load((batches, columns, words + scales + -scales % 4), np.int32, *places)
        scale = scalar.bitcast(bits, DType.FLOAT32)
    else:
        (word,), (scale,) = (
            load(
                (batches, -(-columns // panel), depth // each, panel),
                dtype,
                (batch, column // panel, step // each, column % panel),
            )
            for each, dtype in ((in_word, np.int32), (form.block, np.float32))
        )
    above = scalar.cast(scalar.integer(32 - form.bits * (step % in_word + 1)), DType.INT32)
    field = scalar.apply("shift_right", scalar.apply("shift_left", word, above), 32 - form.bits)
    return replace(node, right=scalar.cast(field, DType.FLOAT32) * scale, panel=panel)
