"""Clean-ups that need no pattern: views, constants, repeated nodes, and contractions that are not GEMMs."""

from __future__ import annotations

from dataclasses import fields, replace
from functools import partial

from buildsys.errors import BuildError
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import strides_of
from buildsys.ir.operations import RequirementError
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import bounds
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce, WithFasterBody
from buildsys.ir.tensor_evaluator import evaluate_node
from buildsys.passes.tensor.rewriting import (
    Rewriter,
    has_few_weights,
    is_constant,
    is_tangled,
    offset_of,
    only_symbols,
    replace_loads,
    static_extents,
)
from buildsys.passes.tensor.uniform import as_uniform

_LARGEST_INDEX_EXPRESSION = 32
# A constant that would grow past this many elements, from fewer, is cheaper to compute than to store.
_LARGEST_EXPANSION = 1 << 16


def take_faster_bodies(graph: Graph) -> Graph:
    nodes = (Map(x.output, x.origins, x.faster) if isinstance(x, WithFasterBody) else x for x in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def inline_views(graph: Graph) -> Graph:
    """Folds views, and maps that read no tensor, into the loads of their consumers."""
    rewriter = Rewriter(graph)
    views: dict[Value, Map] = {}
    for node in graph.nodes:
        if any(value in views for value in node.inputs):
            node = _with_views_inlined(node, views)
        is_kept = not graph.cuts.after.isdisjoint(node.origins)
        is_kept |= _scatters_a_reduction(node, graph)
        if isinstance(node, Map) and (node.is_view or _is_index_arithmetic(node)) and not (is_kept or is_tangled(node)):
            views[node.output] = node
        rewriter.nodes.append(node)
    return rewriter.finish()


def fold_constants(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    for node in map(rewriter.updated, graph.nodes):
        uniform = as_uniform(node)
        if node.output in graph.results or not _is_worth_folding(node):
            table = node.output
            rewriter.nodes.append(node)
        else:
            table = _evaluated(node)
            rewriter.redirect(node.output, table)
        if uniform and node.output not in graph.results:
            rewriter.redirects[node.output] = partial(_element_or_load, uniform, table)
        elif table.dtype is DType.BOOL and table.data is not None and not table.data.any():
            # A mask that selects nothing, as ONNX's Attention has for rows that see no key.
            nothing = Map(node.output, node.origins, scalar.literal(False, DType.BOOL))
            rewriter.redirects[node.output] = partial(_element_or_load, nothing, table)
    return rewriter.finish()


def common_subexpressions(graph: Graph) -> Graph:
    rewriter = Rewriter(graph)
    seen: dict[tuple[object, ...], Value] = {}
    overwritten = {carry.initial for loop in graph.loops for carry in loop.carries}
    for node in map(rewriter.updated, graph.nodes):
        if node.output in overwritten:
            rewriter.nodes.append(node)
            continue
        meaning = (getattr(node, field.name) for field in fields(node) if field.name not in ("output", "origins"))
        first = seen.setdefault((type(node), node.output.dtype, node.output.shape, *meaning), node.output)
        if first is node.output or node.output in graph.results:
            rewriter.nodes.append(node)
        else:
            rewriter.redirect(node.output, first)
    return rewriter.finish()


def demote(graph: Graph) -> Graph:
    """A contraction that no matrix template would speed up is a reduction; a reduction of one element is a map."""
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if isinstance(node, Contract) and node.operand_type is not DType.INT8:
            is_gemm = node.roles[2] and only_symbols(node.inner) and 0 not in node.extents and not has_few_weights(node)
            if node.left.dtype is not DType.FLOAT32 or not is_gemm:
                node = Reduce(node.output, node.origins, "add", node.extents, node.term)
        if isinstance(node, Reduce) and not only_symbols(node.inner):
            node = Map(node.output, node.origins, node.body)
        rewriter.nodes.append(node)
    return rewriter.finish()


def _with_views_inlined(node: Node, views: dict[Value, Map]) -> Node:
    def inline(load: Load) -> Scalar:
        if load.value not in views or load.position is None:
            return load
        element = views[load.value].element(load.position)
        if not isinstance(node, Contract) or not views[load.value].is_view:
            return element
        # A GEMM wants a strided operand. Fusion can have the producer write the view instead.
        offset = offset_of(element) if isinstance(element, Load) else None
        return load if offset is None or strides_of(offset, node.axes + node.inner) is None else element

    return replace_loads(node, inline)


def _scatters_a_reduction(node: Node, graph: Graph) -> bool:
    """Such a view, as of attention's heads side by side, is better written by its producer."""
    if (
        not isinstance(node, Map)
        or not node.is_view
        or not any(isinstance(c, Reduce) for c in graph.consumers[node.output])
    ):
        return False
    return strides_of(offset_of(node.loads[0]) or 0, node.axes) is None and len(graph.consumers[node.output]) > 1


def _evaluated(node: Node) -> Value:
    try:
        return scalar.constant(node.output.name, evaluate_node(node, {}, {}).copy())
    except RequirementError:
        raise BuildError(f"node '{node.origins[0].name}' has a constant index that is out of range") from None


def _element_or_load(uniform: Map, table: Value, load: Load) -> Scalar:
    """A gather stays, for the sake of its check of the indices."""
    return scalar.load(table, load.indices) if load.position is None else uniform.element(load.position)


def _is_index_arithmetic(node: Map) -> bool:
    return not node.loads and len(scalar.walk(node.body)) <= _LARGEST_INDEX_EXPRESSION


def _is_worth_folding(node: Node) -> bool:
    if static_extents(node.axes + node.inner) is None or not all(map(is_constant, node.bodies)):
        return False
    return bounds(node.output.size)[1] <= max(_LARGEST_EXPANSION, 2 * sum(bounds(each.size)[1] for each in node.inputs))
