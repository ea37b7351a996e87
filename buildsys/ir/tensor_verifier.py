"""Rejects Tensor IR with a wrong type or shape, or a value used before it exists."""

from __future__ import annotations

from collections.abc import Iterator, Set

from buildsys.errors import VerifierError
from buildsys.ir import scalar, symbolic
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import COMBINERS, CONVERSIONS, OPERATIONS, TRANSCENDENTAL
from buildsys.ir.scalar import Apply, Value
from buildsys.ir.symbolic import Symbol
from buildsys.ir.tensor import (
    KEY_RANGES,
    STATUS,
    Contract,
    Graph,
    Loop,
    Node,
    PagedAttention,
    RaggedAttention,
    Reduce,
    Scatter,
)
from buildsys.ir.tensor_text import format_node

_FLOAT_ONLY = TRANSCENDENTAL | {"sqrt", "floor", "ceil", "round", "is_nan"}
_NEVER_FLOAT = {"not", "and", "or", "xor", "shift_left", "shift_right"}


def verify_graph(graph: Graph, trusted: Set[Node] = frozenset()) -> None:
    """`trusted` nodes have passed before, so only their place in the graph is checked."""
    defined = {*graph.inputs, STATUS}
    ended = 0
    for node in graph.nodes:
        for loop in graph.loops_before(node)[ended:]:
            _verify_loop(loop, graph, defined, trusted)
            defined |= loop.results
            ended += 1
        if not defined.issuperset(graph.measures_before(node)):
            raise VerifierError(f"a dimension is used before it is measured in\n{format_node(node)}")
        if (
            node in trusted
            and node.output not in defined
            and all(v in defined or v.data is not None for v in node.inputs)
        ):
            defined.add(node.output)
            continue
        for fault in _faults(node, defined, graph.dimensions.keys()):
            raise VerifierError(f"{fault} in\n{format_node(node)}")
        defined.add(node.output)
    results = [*graph.outputs.values(), *graph.measured.values()]
    if len(set(results)) != len(results) or not graph.producers.keys() >= set(results):
        raise VerifierError("each output needs a node of its own")


def _verify_loop(loop: Loop, graph: Graph, defined: Set[Value], trusted: Set[Node]) -> None:
    if not defined >= set(loop.operands):
        raise VerifierError(f"the loop '{loop.origin.name}' is needed before its operands are defined")
    if any(graph.consumers[carry.initial] for carry in loop.carries):
        raise VerifierError(f"a node reads the initial state that the loop '{loop.origin.name}' overwrites")
    verify_graph(loop.body, trusted)


def _faults(node: Node, defined: Set[Value], dimensions: Set[Symbol]) -> Iterator[str]:
    if node.output in defined or node.output.data is not None:
        yield "a value is defined twice"
    if isinstance(node, Reduce) and node.combiner not in COMBINERS:
        yield f"unknown combiner {node.combiner}"
    for extent in (*node.output.shape, *node.inner_extents):
        if symbolic.bounds(extent)[1] < 0 or not symbolic.symbols(extent) <= dimensions:
            yield f"{extent} is not an extent"
    is_int8_gemm = isinstance(node, Contract) and node.operand_type is DType.INT8
    if isinstance(node, Contract) and is_int8_gemm:
        summed = DType.FLOAT32 if node.is_fp8 else DType.INT32
        if [*(body.dtype for body in node.bodies), node.output.dtype] != [DType.UINT8, DType.INT8, summed]:
            yield f"an int8 GEMM takes uint8 and int8, and gives {summed}"
    scope = {*node.axes, *node.inner, *(node.places if isinstance(node, RaggedAttention) else ())}
    scope |= {*(node.segment if isinstance(node, PagedAttention) else ())}
    for name, body in zip(node.body_fields, node.bodies, strict=True):
        if body.dtype is not (DType.INT32 if name in KEY_RANGES else node.output.dtype.arithmetic) and not is_int8_gemm:
            yield f"a {body.dtype} expression gives a {node.output.dtype} tensor"
        for symbol in body.symbols:
            if symbol not in dimensions and symbol not in scope:
                yield f"{symbol.key} is not in scope"
    if isinstance(node, Scatter):
        base = node.place.value
        if base.data is not None or (base.dtype, base.shape) != (node.output.dtype, node.output.shape):
            yield f"the output cannot take the place of %{base.name}"
    if isinstance(node, RaggedAttention):
        if node.offsets not in defined or (node.offsets.dtype, len(node.offsets.shape)) != (DType.INT64, 1):
            yield "the offsets must be an int64 vector that is already defined"
        if node.keys != node.output.shape[-2]:
            yield "the rows and the keys must be the same tokens"
    for load in node.loads:
        if load.value not in defined and load.value.data is None:
            yield f"%{load.value.name} is used before it is defined"
        if len(load.indices) != len(load.value.shape):
            yield f"%{load.value.name} has rank {len(load.value.shape)}"
    for part in scalar.walk(*node.bodies):
        if isinstance(part, Apply) and not _is_well_typed(part):
            yield f"{part.operation} cannot take {', '.join(str(operand.dtype) for operand in part.operands)}"


def _is_well_typed(part: Apply) -> bool:
    types = [operand.dtype for operand in part.operands]
    if part.operation in ("select", "require") and types.pop(0 if part.operation == "select" else 1) is not DType.BOOL:
        return False
    if part.operation == "bitcast":
        return types[0].bytes == part.type.bytes
    if part.operation in CONVERSIONS:
        return types == [CONVERSIONS[part.operation][0]]
    wrong_kind = part.operation in (_NEVER_FLOAT if types[0].is_float else _FLOAT_ONLY)
    return part.operation in OPERATIONS and len(set(types)) == 1 and not wrong_kind
