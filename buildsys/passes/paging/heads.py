"""Makes one map of all that lies between a projection and its attention or cache, such as a rotary embedding.

That reads each element of a normalised head twice, at different places, so the fuser would store the head in between.
As one map it reads only the projection and the head's scale, and joins the norm's kernel. That hides the norm from the
analysis of ranges, so it comes after the choice of precision.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from buildsys.ir import scalar
from buildsys.ir.operations import TRANSCENDENTAL
from buildsys.ir.scalar import Apply, Load, Scalar, Value
from buildsys.ir.tensor import CacheWrite, Graph, Map, Node, PagedAttention
from buildsys.passes.tensor.rewriting import Rewriter, joined_origins, replace_loads

_LARGEST_BODY = 128


def collapse_heads(graph: Graph) -> Graph:
    ends = [node.updates for node in graph.nodes if isinstance(node, CacheWrite)]
    ends += [x.value for node in graph.nodes if isinstance(node, PagedAttention) for x in scalar.loads(node.query)]
    if not ends:
        return graph
    maps = (graph.producers.get(value) for value in ends)
    collapsed: dict[Node, Node] = {node: _collapsed(graph, node) for node in maps if type(node) is Map}
    rewriter = Rewriter(graph)
    rewriter.nodes = [collapsed.get(node, node) for node in graph.nodes]
    return rewriter.finish()


def _collapsed(graph: Graph, end: Map) -> Node:
    inlined: list[Node] = [end]
    node: Node = end

    def is_only_ours(value: Value) -> bool:
        return _is_cheap(graph.producers.get(value)) and set(graph.consumers[value]) <= set(inlined)

    while value := next(filter(is_only_ours, node.inputs), None):
        producer = graph.producers[value]
        assert isinstance(producer, Map)
        if any(x.position is None for x in node.loads if x.value is value):
            break
        larger = replace_loads(node, partial(_inlined, producer))
        if len(scalar.walk(*larger.bodies)) > _LARGEST_BODY:
            break
        inlined.append(producer)
        node = larger
    return replace(node, origins=joined_origins(inlined[::-1]))


def _inlined(producer: Map, load: Load) -> Scalar:
    return producer.element(load.position or ()) if load.value is producer.output else load


def _is_cheap(node: Node | None) -> bool:
    """One value for each row, such as a norm's scale, is cheaper where it is."""
    if type(node) is not Map or node.output.shape[-1:] == (1,):
        return False
    return not any(isinstance(x, Apply) and x.operation in TRANSCENDENTAL for x in scalar.walk(node.body))
