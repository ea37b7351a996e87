"""Builds the functions that a target lacks from those it has, as minimax fits."""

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


def _erf(x: Scalar) -> Scalar:
    """From 1 on it is fitted as 1 - erfc, so that little is lost where a GELU adds 1 to a value near -1."""
    size = apply("min", apply("abs", x), 4)
    inner = _polynomial(x * x, (1.1283791, -0.37612325, 0.1128018, -0.026711298, 0.0049175355, -0.00056313514))
    log_erfc = _polynomial(size - 1, (-1.8496058, -2.6389437, -0.8433832, -0.04051096, 0.008397262, -0.0009036744))
    return scalar.select(apply("less", size, 1), x * inner, (1 - apply("exp", log_erfc)) * _clamped(x, 1))


def _tanh(x: Scalar) -> Scalar:
    x = _clamped(x, 9)
    numerator = _polynomial(x * x, (1.0, 0.13381028, 0.0034955908, 2.0609124e-05, 1.3354714e-08))
    denominator = _polynomial(x * x, (1.0, 0.46714345, 0.025876993, 0.0003285639, 7.776581e-07))
    return _clamped(x * numerator / denominator, 1)


_RECIPES: dict[str, Callable[..., Scalar]] = {"erf": _erf, "tanh": _tanh}
