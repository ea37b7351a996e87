"""Folds all the scales between an int8 GEMM's accumulators and their requantisation into one."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Apply, Literal, Scalar, Value
from buildsys.ir.tensor import Contract, Graph, Map, Origin
from buildsys.passes.tensor.rewriting import (
    Rewriter,
    evaluate_over,
    is_constant,
    joined_origins,
    replace_loads,
    tabulate,
)

_ZERO, _ONE = (scalar.literal(number, DType.FLOAT32) for number in (0, 1))


def fold_rounding(graph: Graph, precision_of: Callable[[Collection[Origin]], DType | None]) -> Graph:
    """Scale, bias, residual sum, ReLU and rounding become a multiply-add for each tensor, and a clamp."""
    rewriter = Rewriter(graph)
    # The latest map of each chain that begins with a calibrated GEMM, in the order of those GEMMs.
    chains: dict[Value, tuple[int, Map | None]] = {}
    for number, node in enumerate(graph.nodes):
        is_calibrated = precision_of(node.origins) is DType.INT8
        if isinstance(node, Contract) and is_calibrated:
            chains[node.output] = number, None
        elif isinstance(node, Map) and is_calibrated and (read := [value for value in node.inputs if value in chains]):
            value = max(read, key=lambda each: chains[each][0])
            start, before = chains[value]
            positions = [each.position for each in node.loads if each.value is value]
            is_in_place = value.shape == node.output.shape and positions == [node.axes]
            is_next = is_in_place and graph.sole_consumer(value) is node
            if is_next and (folded := _folded(_joined(before, node) if before else node)):
                node = folded
                if node.output.dtype.is_float:
                    chains[node.output] = start, node
        rewriter.nodes.append(node)
    return rewriter.finish()


def _joined(first: Map, second: Map) -> Map:
    joined = replace_loads(second, lambda load: first.body if load.value is first.output else load)
    return replace(joined, origins=joined_origins((first, second)))


@dataclass(frozen=True)
class _Line:
    """`shift`, and each term times its factor. The shift and the factors are constants."""

    terms: tuple[tuple[Scalar, Scalar], ...]
    shift: Scalar = _ZERO

    def times(self, factor: Scalar) -> _Line:
        return _Line(tuple((term, each * factor) for term, each in self.terms), self.shift * factor)

    def plus(self, other: _Line) -> _Line:
        return _Line(self.terms + other.terms, self.shift + other.shift)


def _line(expression: Scalar, node: Map) -> _Line:
    if is_constant(expression) and expression.symbols <= set(node.axes[-1:]):
        return _Line((), expression)
    if isinstance(expression, Apply) and expression.operation in ("add", "sub", "mul"):
        left, right = (_line(each, node) for each in expression.operands)
        if expression.operation != "mul":
            return left.plus(right if expression.operation == "add" else right.times(-_ONE))
        if not left.terms or not right.terms:
            return left.times(right.shift) if left.terms else right.times(left.shift)
    return _Line(((expression, _ONE),))


def _clamp(expression: Scalar) -> tuple[str, Scalar, Scalar] | None:
    if isinstance(expression, Apply) and expression.operation in ("min", "max"):
        for inside, limit in (expression.operands, expression.operands[::-1]):
            if isinstance(limit, Literal):
                return expression.operation, inside, limit
    return None


def _without_clamps(line: _Line, node: Map) -> _Line:
    """Drops those that saturation makes needless."""
    while len(line.terms) == 1 and (clamp := _clamp(line.terms[0][0])):
        (operation, inside, limit), factor = clamp, line.terms[0][1]
        slope, steps = (evaluate_over(each, node.axes[-1:]) for each in (factor, limit * factor + line.shift))
        if not ((slope > 0) & (steps < 1 if operation == "max" else steps >= 255)).all():
            break
        line = _line(inside, node).times(factor).plus(_Line((), line.shift))
    return line


def _folded(node: Map) -> Map | None:
    """None unless it is linear, or the clamp or the rounding of what is."""
    if not node.axes or not isinstance(node.output.shape[-1], int):
        return None
    is_rounding = isinstance(node.body, Apply) and node.body.operation == "saturate"
    if not is_rounding and _clamp(node.body):
        return node
    is_linear = isinstance(node.body, Apply) and node.body.operation in ("add", "sub", "mul")
    if not is_rounding and not (is_linear and node.body.dtype is DType.FLOAT32):
        return None
    line = _without_clamps(_line(node.body.children[0], node), node) if is_rounding else _line(node.body, node)

    def table(name: str, expression: Scalar) -> Scalar:
        if len(distinct := np.unique(evaluate_over(expression, node.axes[-1:]))) == 1:
            return scalar.literal(distinct[0], DType.FLOAT32)
        return tabulate(f"{node.output.name}.{name}", expression, node.axes, DType.FLOAT32)

    constants = (line.shift, *(factor for _, factor in line.terms))
    if not all(np.isfinite(evaluate_over(each, node.axes[-1:])).all() for each in constants):
        return None
    body = table("shift", line.shift)
    for number, (term, factor) in enumerate(line.terms):
        body = term * table(f"factor{number}", factor) + body
    return replace(node, body=scalar.saturate(body) if is_rounding else body)
