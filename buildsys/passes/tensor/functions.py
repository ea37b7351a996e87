"""Builds the functions that a target lacks from those it has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Apply, Scalar, apply
from buildsys.ir.tensor import Graph


def compose_functions(graph: Graph, names: Sequence[str]) -> Graph:
    def compose(part: Scalar) -> Scalar:
        if isinstance(part, Apply) and part.operation in names and part.dtype is DType.FLOAT32:
            return _RECIPES[part.operation](*part.operands)
        return part

    nodes = (node.with_bodies(lambda body: scalar.rewrite(body, compose)) for node in graph.nodes)
    return replace(graph, nodes=tuple(nodes))


def _polynomial(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    result = x * coefficients[-1]
    for coefficient in reversed(coefficients[1:-1]):
        result = (result + coefficient) * x
    return result + coefficients[0]


def _clamped(x: Scalar, limit: float) -> Scalar:
    return apply("min", apply("max", x, -limit), limit)


def _saturating(limit: float, numerator: Sequence[float], denominator: Sequence[float]) -> Callable[[Scalar], Scalar]:
    """An odd function that is 1 from `limit` on, as a minimax ratio of polynomials."""

    def function(x: Scalar) -> Scalar:
        x = _clamped(x, limit)
        return _clamped(x * _polynomial(x * x, numerator) / _polynomial(x * x, denominator), 1)

    return function


_RECIPES: dict[str, Callable[..., Scalar]] = {
    "erf": _saturating(
        3.9,
        (1.1283791, 0.18966733, 0.05266815, 0.0037383682, 0.0002850628, 2.0664706e-06),
        (1.0, 0.5014211, 0.11381917, 0.014914321, 0.0011573817, 3.8270024e-05),
    ),
    "tanh": _saturating(
        9.0,
        (1.0, 0.13381028, 0.0034955908, 2.0609124e-05, 1.3354714e-08),
        (1.0, 0.46714345, 0.025876993, 0.0003285639, 7.776581e-07),
    ),
}
