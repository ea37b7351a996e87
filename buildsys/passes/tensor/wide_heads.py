"""Which attention is fused although its heads are wider than the target's `widest_head`.

Such a kernel keeps the scores out of memory, but computes Q K^T more than once. So it gains only on tensor cores that
it keeps busy, and gives way to two GEMMs elsewhere.
"""

from __future__ import annotations

from buildsys.ir.dtypes import HALF_TYPES
from buildsys.ir.target import Target
from buildsys.ir.tensor import Attention, Graph, RaggedAttention
from buildsys.passes.tensor.attention import HeadLimit
from buildsys.passes.tensor.precision import asked_operand_type
from buildsys.passes.tensor.rewriting import is_constant
from buildsys.recipe.options import TargetOptions

_FEW_QUERIES = 4  # as in decoding, whose kernel splits the keys among blocks
_ENOUGH_QUERIES, _MANY_KEYS = 4096, 1024


def head_limit(target: Target, options: TargetOptions, takes_wide_heads: bool) -> HeadLimit:
    # The tasks of a persistent kernel have less shared memory than a launch of their own.
    running = target.as_persistent() if options.stitch == "persistent" and target.persistence else target
    widest = running.widest_heads if takes_wide_heads else {}

    def widest_for(node: Attention, graph: Graph) -> int:
        # Only GEMMs take quantised weights.
        if is_constant(node.key) or is_constant(node.value) or _is_steered(node, options) or _idles(node, graph):
            return target.widest_head
        return widest.get(asked_operand_type(node, target, options.precision_of(node.origins)), target.widest_head)

    return HeadLimit(max(widest.values(), default=target.widest_head), widest_for)


def has_wide_heads_in_float32(graph: Graph, target: Target) -> bool:
    """That is known only once the operands' ranges are. With no tensor cores, two GEMMs are many times faster."""
    nodes = (node for each in graph.nested() for node in each.nodes if isinstance(node, Attention))
    extents = (x for node in nodes if node.operand_type not in HALF_TYPES for x in (node.depth, node.output.shape[-1]))
    return any(isinstance(each, int) and each > target.widest_head for each in extents)


def _is_steered(node: Attention, options: TargetOptions) -> bool:
    """Whether the recipe has rules for its parts, which would have nothing to apply to in one kernel."""
    is_tiled = any(rule.section != "attention" and rule.matches(node.origins) for rule in options.tiling)
    return is_tiled or len({options.precision_of([each]) for each in node.origins}) > 1


def _idles(node: Attention, graph: Graph) -> bool:
    """Whether a few tiles of queries would each go through many keys, which a GEMM spreads over the device."""
    if isinstance(node, RaggedAttention):
        return False
    *batch, rows, _ = node.output.shape
    queries, keys = graph.typical((*batch, rows)), graph.typical([node.keys])
    return graph.typical([rows]) > _FEW_QUERIES and queries < min(_ENOUGH_QUERIES, keys // 2) and keys >= _MANY_KEYS
