"""Between the GEMMs of a quantised file, keeps one uint8 copy of each tensor, and requantises it cheaply."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Apply, Literal, Load, Scalar, Value
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import AnyNode, Rewriter, is_constant, joined_origins, replace_loads


def requantize(graph: Graph) -> Graph:
    if not any(_is_int8_gemm(node) for node in graph.nodes):
        return graph
    rewriter = Rewriter(graph)
    computed: set[Value] = set()  # from a GEMM's accumulators, by maps
    shifted: dict[Value, tuple[Value, int]] = {}  # integers that are a uint8 tensor less a number
    dequantised: dict[Value, Map] = {}
    for node in map(rewriter.updated, graph.nodes):
        if _is_int8_gemm(node) or (isinstance(node, Map) and not computed.isdisjoint(node.inputs)):
            computed.add(node.output)
        if isinstance(node, Map | Reduce):
            for producer in (dequantised[value] for value in node.inputs if value in dequantised):
                node = node if graph.cuts.separate(producer, node) else _recomputing(node, producer)
        if isinstance(node, Map) and (steps := _steps(node, graph, node.output in computed)):
            stored = Value(f"{node.output.name}.unsigned", DType.UINT8, node.output.shape)
            rewriter.nodes.append(Map(stored, node.origins, scalar.saturate(steps)))
            widened = scalar.cast(scalar.load(stored, node.axes), DType.INT32)
            node = replace(node, body=scalar.cast(widened + node.output.dtype.lowest, node.output.dtype))
        if isinstance(node, Map) and (source := _shifted_uint8(node.body, node, shifted)):
            shifted[node.output] = source
            if node.output.dtype is DType.UINT8:
                rewriter.redirect(node.output, source[0])
        elif isinstance(node, Map) and (body := _dequantised(node, shifted)):
            node = dequantised[node.output] = replace(node, body=body)
        rewriter.nodes.append(node)
    return rewriter.finish()


def _is_int8_gemm(node: Node) -> bool:
    return isinstance(node, Contract) and node.operand_type is DType.INT8


def _operands(expression: Scalar, operation: str) -> tuple[Scalar, ...]:
    return expression.operands if isinstance(expression, Apply) and expression.operation == operation else ()


def _is_in_place(expression: Scalar, node: Map) -> bool:
    return isinstance(expression, Load) and (expression.position, expression.value.shape) == (
        node.axes,
        node.output.shape,
    )


def _steps(node: Map, graph: Graph, follows_gemm: bool) -> Scalar | None:
    """If `node` ends a QuantizeLinear with a constant zero point: how far above its type's lowest value it is."""

    def operands(expression: Scalar, operation: str) -> tuple[Scalar, ...]:
        if isinstance(expression, Load) and _is_in_place(expression, node):
            producer = graph.producers.get(expression.value)
            if isinstance(producer, Map) and producer.output.dtype is DType.FLOAT32:
                expression = producer.body
        return _operands(expression, operation)

    dtype, inside = node.output.dtype, _operands(node.body, "cast")
    if dtype not in (DType.INT8, DType.UINT8) or not inside or inside[0].dtype is not DType.FLOAT32:
        return None
    for operation, limit in (("min", dtype.highest), ("max", dtype.lowest)):
        if not (inside := operands(inside[0], operation)) or not scalar.is_literal(inside[1], limit):
            return None
    if not (inside := operands(inside[0], "round")):
        return None
    ratio, zero = inside[0], 0.0
    if (added := operands(ratio, "add")) and isinstance(added[1], Literal) and added[1].value % 1 == 0:
        ratio, zero = (unrounded[0], added[1].value) if (unrounded := operands(added[0], "round")) else (ratio, zero)
    # Integer kernels scale their accumulators by one factor, so no file can count on the last bit of this quotient.
    divided = operands(ratio, "div") if follows_gemm else ()
    if divided and isinstance(divided[1], Literal) and np.finfo(np.float32).tiny < abs(divided[1].value) < 2.0**126:
        ratio = divided[0] * (1 / divided[1].value)
    return scalar.apply("round", ratio) + (zero - dtype.lowest)


def _shifted_uint8(expression: Scalar, node: Map, known: dict[Value, tuple[Value, int]]) -> tuple[Value, int] | None:
    """A uint8 tensor and a number, if the integer `expression` is their difference."""
    if not expression.dtype.is_integer:
        return None
    if isinstance(expression, Load) and _is_in_place(expression, node):
        return known.get(expression.value, (expression.value, 0) if expression.dtype is DType.UINT8 else None)
    if not isinstance(expression, Apply) or expression.operation not in ("cast", "add", "sub"):
        return None
    step = 0 if expression.operation == "cast" else scalar.as_index(expression.operands[1])
    if not isinstance(step, int) or not (source := _shifted_uint8(expression.operands[0], node, known)):
        return None
    zero = source[1] + (step if expression.operation == "sub" else -step)
    return (source[0], zero) if expression.dtype.lowest <= -zero <= expression.dtype.highest - 255 else None


def _dequantised(node: Map, shifted: dict[Value, tuple[Value, int]]) -> Scalar | None:
    factors = _operands(node.body, "mul")
    if node.output.dtype is not DType.FLOAT32 or not factors or not is_constant(factors[1]):
        return None
    integers = _operands(factors[0], "cast")
    if not integers or not (source := _shifted_uint8(integers[0], node, shifted)) or abs(source[1]) > 255:
        return None
    return (scalar.cast(scalar.load(source[0], node.axes), DType.FLOAT32) - source[1]) * factors[1]


def _recomputing(node: AnyNode, producer: Map) -> AnyNode:
    """Loading a uint8 and scaling it is cheaper than storing and loading the float."""
    inlined = replace_loads(
        node, lambda load: producer.element(load.position) if load.value is producer.output and load.position else load
    )
    return replace(inlined, origins=joined_origins((node, producer)))
