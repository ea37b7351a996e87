"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from buildsys.frontend.builder import Builder, broadcast_load, relu
from buildsys.frontend.call import Call, operator
from buildsys.frontend.knowledge import Source
from buildsys.frontend.refusal import expect
from buildsys.frontend.sizes import unfused
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Literal, Scalar, Value, apply, cast, literal, load, select
from buildsys.ir.symbolic import Shape


def sigmoid(x: Scalar) -> Scalar:
    return 1 / (1 + apply("exp", -x))


def clamp(x: Scalar, low: Scalar | float, high: Scalar | float) -> Scalar:
    return apply("min", apply("max", x, low), high)


def log1p(x: Scalar) -> Scalar:
    """The ratio makes up for the rounding of `1 + x`, here and in `expm1`."""
    rounded = apply("max", 1 + x, -1)  # The maximum keeps a Vulkan driver from turning `1 + x - 1` into `x`.
    is_exact = apply("or", apply("equal", rounded, 1), apply("equal", x, math.inf))
    return select(is_exact, x, apply("log", rounded) * (x / (rounded - 1)))


def expm1(x: Scalar) -> Scalar:
    rounded = apply("exp", x)
    # Next to zero a GPU's exp and log are too coarse for that, and three terms of the series are enough.
    is_tiny = apply("less", apply("abs", x), 1e-5 if x.dtype is DType.FLOAT64 else 1e-2)
    small = select(is_tiny, x * (1 + x * (0.5 + x * (1 / 6))), (rounded - 1) * (x / apply("log", rounded)))
    return select(apply("less", apply("abs", x), 1), small, rounded - 1)


def softplus(x: Scalar) -> Scalar:
    return relu(x) + log1p(apply("exp", -apply("abs", x)))


def gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + apply("erf", x * math.sqrt(0.5)))


def tanh_gelu(x: Scalar) -> Scalar:
    return x * 0.5 * (1 + apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


def _if_negative(x: Scalar, then: Scalar) -> Scalar:
    return select(apply("less", x, 0), then, x)


def _sign(x: Scalar) -> Scalar:
    return select(apply("less", 0, x), literal(1, x.dtype), _if_negative(x, -literal(1, x.dtype)))


def _through_floats(operation: str) -> Callable[[Scalar], Scalar]:
    return lambda x: (
        apply(operation, x) if x.dtype.is_float else cast(apply(operation, cast(x, DType.FLOAT64)), x.dtype)
    )


_SAME_NAME = "Abs Neg Sqrt Floor Ceil Round Exp Sin Cos Tan Sinh Cosh Tanh Asin Acos Atan Asinh Acosh Atanh"
_FORMULAS: dict[str, Callable[..., Scalar]] = {
    **{name: partial(apply, name.lower()) for name in f"{_SAME_NAME} Add Sub Mul Div".split()},
    **{f"Bitwise{name}": partial(apply, name.lower()) for name in ("Not", "And", "Or", "Xor")},
    **{name: partial(apply, name.lower()) for name in ("Not", "And", "Or", "Xor")},
    "Erf": _through_floats("erf"),
    "Log1p": log1p,
    "Expm1": expm1,
    "Reciprocal": lambda x: 1 / x,
    "Sign": _sign,
    "PRelu": lambda x, slope: _if_negative(x, x * slope),
}
_PREDICATES: dict[str, Callable[..., Scalar]] = {
    "Equal": partial(apply, "equal"),
    "Less": partial(apply, "less"),
    "LessOrEqual": partial(apply, "less_equal"),
    "Greater": lambda x, y: apply("less", y, x),
    "GreaterOrEqual": lambda x, y: apply("less_equal", y, x),
    "IsNaN": partial(apply, "is_nan"),
}
# Each with the attributes that follow `x`.
ACTIVATIONS: dict[str, tuple[Callable[..., Scalar], tuple[str, ...]]] = {
    "Relu": (relu, ()),
    "Sigmoid": (sigmoid, ()),
    "Softplus": (softplus, ()),
    "Softsign": (lambda x: x / (1 + apply("abs", x)), ()),
    "Mish": (lambda x: x * apply("tanh", softplus(x)), ()),
    "HardSwish": (lambda x: x * clamp(x * (1 / 6) + 0.5, 0, 1), ()),
    "HardSigmoid": (lambda x, alpha, beta: clamp(x * alpha + beta, 0, 1), ("alpha", "beta")),
    "LeakyRelu": (lambda x, alpha: _if_negative(x, x * alpha), ("alpha",)),
    "ThresholdedRelu": (lambda x, alpha: select(apply("less", alpha, x), x, 0), ("alpha",)),
    "Elu": (lambda x, alpha: _if_negative(x, expm1(x) * alpha), ("alpha",)),
    "Celu": (lambda x, alpha: _if_negative(x, expm1(x / alpha) * alpha), ("alpha",)),
    "Selu": (lambda x, alpha, gamma: _if_negative(x, expm1(x) * alpha) * gamma, ("alpha", "gamma")),
    "Swish": (lambda x, alpha: x * sigmoid(x * alpha), ("alpha",)),
}


@operator(*_FORMULAS)
def formula(graph: Builder, call: Call) -> Value:
    function, dtype = _FORMULAS[call.operator], call[0].dtype
    if not dtype.is_float or max(map(graph.known.source, call.values)) is not Source.DIMENSIONS:
        return graph.elementwise(function, *call.values, dtype=dtype)
    # This may become a size or an index, where the last bit counts. So each step rounds, however it is fused.
    products = [call.operator in ("Add", "Sub") and graph.known.operation(each) == "mul" for each in call.values]

    def rounded(*operands: Scalar) -> Scalar:
        apart = (unfused(x) if is_product else x for x, is_product in zip(operands, products, strict=True))
        return cast(function(*apart), dtype)

    return graph.elementwise(rounded, *call.values, dtype=dtype)


@operator(*_PREDICATES)
def predicate(graph: Builder, call: Call) -> Value:
    return graph.elementwise(_PREDICATES[call.operator], *call.values)


@operator(*ACTIVATIONS)
def activation(graph: Builder, call: Call) -> Value:
    function, names = ACTIVATIONS[call.operator]
    parameters = [call.need(name) for name in names]
    return graph.elementwise(lambda x: function(x, *parameters), call[0], dtype=call[0].dtype)


@operator("Gelu")
def gelu_operator(graph: Builder, call: Call) -> Value:
    function = gelu if call.choice("approximate", "none", "tanh") == "none" else tanh_gelu
    return graph.elementwise(function, call[0], dtype=call[0].dtype)


@operator("Shrink")
def shrink(graph: Builder, call: Call) -> Value:
    bias, limit, dtype = call.need("bias"), call.need("lambd"), call[0].dtype

    def body(x: Scalar) -> Scalar:
        x = x if dtype.is_float else cast(x, DType.FLOAT64)
        shrunk = select(apply("less", x, -limit), x + bias, select(apply("less", limit, x), x - bias, 0))
        return cast(shrunk, dtype.arithmetic)

    return graph.elementwise(body, call[0], dtype=dtype)


@operator("Sum", "Mean", "Min", "Max")
def variadic(graph: Builder, call: Call) -> Value:
    combine = partial(apply, {"Min": "min", "Max": "max"}.get(call.operator, "add"))
    divisor = len(call.values) if call.operator == "Mean" else 1
    return graph.elementwise(lambda *parts: reduce(combine, parts) / divisor, *call.values, dtype=call[0].dtype)


@operator("Where", low_bit=True)
def where(graph: Builder, call: Call) -> Value:
    return graph.typed(graph.elementwise(select, *call.values, dtype=call[1].dtype), graph.type(call[1]))


@operator("Clip")
def clip(graph: Builder, call: Call) -> Value:
    x = call[0]

    def body(element: Scalar) -> Scalar:
        for operation, name, position in (("max", "min", 1), ("min", "max", 2)):
            limit = call.optional(position)
            if limit is not None:
                expect(limit.size == 1, f"{name} must be a scalar")
                element = apply(operation, element, load(limit, [0] * len(limit.shape)))
            elif call.get(name) is not None:
                element = apply(operation, element, call.get(name))
        return element

    return graph.elementwise(body, x, dtype=x.dtype)


@operator("IsInf")
def is_infinite(graph: Builder, call: Call) -> Value:
    signs = [sign for sign, name in ((1, "detect_positive"), (-1, "detect_negative")) if call.get(name)]

    def body(x: Scalar) -> Scalar:
        tests = [apply("equal", x, sign * math.inf) for sign in signs]
        return reduce(partial(apply, "or"), tests, literal(False, DType.BOOL))

    return graph.elementwise(body, call[0])


@operator("Mod")
def modulo(graph: Builder, call: Call) -> Value:
    follows_dividend = call.get("fmod") or not call[0].dtype.is_signed

    def body(x: Scalar, y: Scalar) -> Scalar:
        rest = apply("rem", x, y)
        if follows_dividend:
            return rest
        wrong_sign = apply("xor", apply("less", rest, 0), apply("less", y, 0))
        zero = select(apply("less", y, 0), literal(-0.0, x.dtype), 0) if x.dtype.is_float else rest
        return select(apply("equal", rest, 0), zero, select(wrong_sign, rest + y, rest))

    return graph.elementwise(body, *call.values, dtype=call[0].dtype)


@operator("BitShift")
def bit_shift(graph: Builder, call: Call) -> Value:
    return graph.elementwise(partial(apply, f"shift_{call.choice('direction', 'LEFT', 'RIGHT').lower()}"), *call.values)


@operator("Pow")
def power(graph: Builder, call: Call) -> Value:
    base, exponent = call[0], call[1]

    def body(at: Shape) -> Scalar:
        x, y = broadcast_load(base, at), broadcast_load(exponent, at)
        if exponent.size == 1 and isinstance(known := graph.known.expand(y), Literal):
            y = known
        if x.dtype.is_float:
            return apply("pow", x, cast(y, x.dtype))
        if y.dtype.is_float:
            return cast(apply("pow", cast(x, DType.FLOAT64), cast(y, DType.FLOAT64)), x.dtype)
        return _integer_power(x, cast(y, DType.INT64))

    return graph.map(graph.broadcast(base.shape, exponent.shape), body, base.dtype)


def _integer_power(base: Scalar, exponent: Scalar) -> Scalar:
    """By squaring, which is exact where float64 is not. Past an exponent of 63 only 0, 1 and -1 do not overflow."""
    is_large = apply("or", apply("less", exponent, 0), apply("less", 63, exponent))
    bits = select(is_large, apply("and", exponent, 1) + 62, exponent)
    result, square = literal(1, base.dtype), base
    for bit in range(6):
        result = select(apply("equal", apply("and", bits, 1 << bit), 0), result, result * square)
        square = square * square
    return select(apply("and", apply("less", exponent, 0), apply("less", 1, apply("abs", base))), 0, result)
