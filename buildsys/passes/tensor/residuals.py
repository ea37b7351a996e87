"""Finds the tensors between int8 GEMMs that never need to be stored as floats."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection

from buildsys.ir import scalar
from buildsys.ir.scalar import Apply, Load, Value
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import safe_position


def kept_in_int8(graph: Graph, gemms: Collection[Contract], is_allowed: Callable[[Node], bool]) -> list[Value]:
    """The inputs of `gemms` that nothing needs more exactly, and the first of two GEMMs whose results are added.

    Any other reader of one is about to be quantised again. So the residual sum before a norm still gets floats.
    """
    images = {value: None for node in gemms for value in node.inputs if value in graph.producers}

    def is_rounded_again(node: Node | None) -> bool:
        while isinstance(node, Map | Reduce) and is_allowed(node):
            if node.output in images:
                return True
            node = graph.sole_consumer(node.output)
        return False

    def can_take_int8(node: Node, value: Value) -> bool:
        loads = (load for load in node.loads if load.value is value)
        return (
            isinstance(node, Map) and all(safe_position(load) is not None for load in loads) and is_rounded_again(node)
        )

    branches: dict[Node, list[Value]] = {}
    for product in gemms:
        value = product.output
        while (
            isinstance(follower := graph.sole_consumer(value), Map)
            and sum(v.data is None for v in follower.inputs) == 1
        ):
            value = follower.output
        if isinstance(follower, Map) and isinstance(follower.body, Apply) and follower.body.operation == "add":
            branches.setdefault(follower, []).append(value)
    return [
        value
        for value in (*images, *(value for values in branches.values() for value in values[:-1]))
        if value not in graph.results
        and all(node in gemms or can_take_int8(node, value) for node in graph.consumers[value])
    ]


def pooled(node: Node | None) -> Load | None:
    """What a max pool reads, if it keeps channels apart. Quantising is monotonic, so it can come before the pool."""
    if not isinstance(node, Reduce) or node.combiner != "max":
        return None
    body = node.body
    if isinstance(body, Apply) and body.operation == "select" and scalar.is_literal(body.operands[2], -math.inf):
        body = body.operands[1]
    if not isinstance(body, Load) or not body.position or node.loads != [body]:
        return None
    return body if body.position[-1:] == node.axes[-1:] and body.value.shape[-1:] == node.output.shape[-1:] else None
