"""Builds the functions that a target lacks from those it has: by minimax fits, series and identities.

Conditions are nested selects, since a vector unit may have no logic on masks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Apply, Scalar, apply, select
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
    return select(apply("less", size, 1), x * inner, (1 - apply("exp", log_erfc)) * _clamped(x, 1))


def _tanh(x: Scalar) -> Scalar:
    x = _clamped(x, 9)
    numerator = _polynomial(x * x, (1.0, 0.13381028, 0.0034955908, 2.0609124e-05, 1.3354714e-08))
    denominator = _polynomial(x * x, (1.0, 0.46714345, 0.025876993, 0.0003285639, 7.776581e-07))
    return _clamped(x * numerator / denominator, 1)


def _with_sign_of(x: Scalar, size: Scalar) -> Scalar:
    """For an odd function, so a zero stays as it is."""
    return select(apply("less", x, 0), -size, select(apply("equal", x, 0), x, size))


def _atan(x: Scalar) -> Scalar:
    """Two identities bring the argument within tan(pi / 8), where nine terms of the series are enough."""
    size = apply("abs", x)
    is_steep = apply("less", 1, size)
    slope = select(is_steep, 1 / size, size)
    is_turned = apply("less", math.tan(math.pi / 8), slope)
    rest = select(is_turned, (slope - 1) / (slope + 1), slope)
    angle = rest * _polynomial(rest * rest, [(-1) ** n / (2 * n + 1) for n in range(9)])
    angle = select(is_turned, angle + math.pi / 4, angle)
    return _with_sign_of(x, select(is_steep, math.pi / 2 - angle, angle))


def _half_exp(x: Scalar) -> Scalar:
    """e^|x| overflows before half of it does."""
    root = apply("exp", apply("abs", x) * 0.5)
    return root * 0.5 * root


def _sinh(x: Scalar) -> Scalar:
    series = x * _polynomial(x * x, [1 / math.factorial(2 * n + 1) for n in range(5)])
    return select(apply("less", apply("abs", x), 1), series, _with_sign_of(x, _half_exp(x) - 0.25 / _half_exp(x)))


def _log1p(x: Scalar) -> Scalar:
    """The quotient undoes the rounding of 1 + x, which from 1 on does no harm."""
    rounded = x + 1
    log = apply("log", rounded)
    return select(apply("equal", rounded, 1), x, select(apply("less", x, 1), log * (x / (rounded - 1)), log))


def _log_of_sum(x: Scalar, excess: Scalar) -> Scalar:
    """log(1 + excess), where 1 + excess tends to 2x. That limit takes over before a square can overflow."""
    return select(apply("less", 1e4, x), apply("log", x) + math.log(2), _log1p(excess))


def _asinh(x: Scalar) -> Scalar:
    size = apply("abs", x)
    return _with_sign_of(x, _log_of_sum(size, size + x * x / (1 + apply("sqrt", 1 + x * x))))


def _acosh(x: Scalar) -> Scalar:
    return _log_of_sum(x, x - 1 + apply("sqrt", x - 1) * apply("sqrt", x + 1))


def _atanh(x: Scalar) -> Scalar:
    size = apply("abs", x)
    return _with_sign_of(x, _log1p(2 * size / (1 - size)) * 0.5)


def _is_whole(size: Scalar) -> Scalar:
    """From 2^23 on every float is whole, so adding that rounds."""
    size = apply("min", size, 2**23)
    return apply("equal", size + 2**23 - 2**23, size)


def _pow(x: Scalar, y: Scalar) -> Scalar:
    """Up to 31 of the exponent is taken by squaring, so that a power which is an integer comes out as one."""
    base, exponent = apply("abs", x), apply("abs", y)
    squares = [base]
    for _ in range(4):
        squares.append(squares[-1] * squares[-1])
    size, rest = scalar.literal(1, x.dtype), exponent
    for bit, square in reversed(list(enumerate(squares))):
        is_set = apply("less_equal", 2**bit, rest)
        size, rest = select(is_set, size * square, size), select(is_set, rest - 2**bit, rest)
    size = select(apply("equal", rest, 0), size, size * apply("exp", rest * apply("log", base)))
    size = select(apply("equal", base, 1), base, select(apply("less", y, 0), 1 / size, size))
    signed = select(apply("less", x + 1 / x, 0), -size, size)  # The reciprocal shows the sign of a zero.
    no_root = select(apply("less", x, 0), select(apply("equal", base, math.inf), size, math.nan), size)
    return select(_is_whole(exponent), select(_is_whole(exponent * 0.5), size, signed), no_root)


_RECIPES: dict[str, Callable[..., Scalar]] = {
    "erf": _erf,
    "pow": _pow,
    "tan": lambda x: apply("sin", x) / apply("cos", x),
    "asin": lambda x: _atan(x / apply("sqrt", (1 - x) * (1 + x))),
    "acos": lambda x: _atan(apply("sqrt", (1 - x) / (1 + x))) * 2,
    "atan": _atan,
    "sinh": _sinh,
    "cosh": lambda x: _half_exp(x) + 0.25 / _half_exp(x),
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}
