"""Every elementwise operation on a grid of large, tiny, infinite and NaN arguments, against float64."""

import itertools
import math

import numpy as np
import pytest

from tests.support import Case

F32 = np.float32
SIZES = [0, 1.5e-38, 1e-30, 1e-10, 1e-4, 0.01, 0.3, 0.41, 0.49999997, 0.5, 0.78, 0.99999994, 1, 1.0000001, 1.001, 1.5]
SIZES += [math.pi / 2, 2, 2.5, 3, math.pi, 7, 10, 21, 31, 50, 87, 88.5, 89, 89.5, 104, 1000, 65520, 252.89821, 1e6]
SIZES += [2**23 - 0.5, 2**23 + 1, 2**24, 2**31, 1e10, 1.5e19, 2e19, 7.729179e28, 1e30, 1e38, 3.4028235e38, math.inf]
GRID = F32([*SIZES, *(-each for each in map(float, SIZES)), math.nan])
_random = np.random.default_rng(0)
ONE = np.concatenate([GRID, F32(_random.standard_normal(2000) * 10 ** _random.uniform(-3, 3, 2000))])
ONE = np.concatenate([ONE, F32(_random.uniform(-1, 1, 127) * 2.0 ** np.arange(127))])
LEFT, RIGHT = F32(list(itertools.product(GRID, GRID))).T

ERF = np.vectorize(math.erf)
# Each with the error that it is allowed, as a share of the result.
UNARY = {
    **{name: (getattr(np, name.lower()), 0) for name in ("Abs", "Floor", "Ceil", "Sign")},
    "Neg": (np.negative, 0),
    "Round": (np.rint, 0),
    "Relu": (lambda x: np.maximum(x, 0), 0),
    "Reciprocal": (np.reciprocal, 1e-6),
    "Erf": (ERF, 1e-6),
    **{name: (getattr(np, name.lower()), 1e-6) for name in ("Sqrt", "Log", "Tanh")},
    "Exp": (np.exp, 2e-5),
    "Sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 2e-5),
    "Softplus": (lambda x: np.logaddexp(x, 0), 2e-5),
    "Elu": (lambda x: np.where(x < 0, np.expm1(x), x), 2e-5),
    **{name: (getattr(np, name.lower()), 1e-6) for name in ("Sin", "Cos", "Tan")},
    **{name: (getattr(np, name.lower()), 2e-5) for name in ("Sinh", "Cosh")},
    **{f"A{name}": (getattr(np, f"arc{name}"), 1e-6) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
BINARY = {
    "Add": (np.add, 0),
    "Sub": (np.subtract, 0),
    "Mul": (np.multiply, 0),
    "Div": (np.divide, 1e-6),
    "Min": (np.minimum, 0),
    "Max": (np.maximum, 0),
    "Pow": (np.power, 2e-5),
    "Mod<fmod=1>": (np.fmod, 0),
}


def run(arch, bodies, arguments, result="float"):
    """Each body is the text of nodes that make `#` from `x0`, `x1`, ..."""
    kinds = {"float32": "float", "float64": "double"}
    inputs = {f"x{number}": np.ascontiguousarray(x) for number, x in enumerate(arguments)}
    declared = ", ".join(f"{kinds.get(x.dtype.name, x.dtype.name)}[{x.size}] {name}" for name, x in inputs.items())
    outputs = ", ".join(f"{result}[{arguments[0].size}] y{number}" for number in range(len(bodies)))
    nodes = " ".join(body.replace("#", f"y{number}") for number, body in enumerate(bodies))
    with Case(f"({declared}) => ({outputs}) {{ {nodes} }}").build(arch=arch).load() as model:
        results = model.run(inputs)
    return [results[f"y{number}"] for number in range(len(bodies))]


def mistakes(arch, functions, *arguments):
    """A subnormal result may be flushed to zero."""
    dtype, names = arguments[0].dtype, ", ".join(f"x{number}" for number in range(len(arguments)))
    bodies = [f"# = {name}({names})" for name in functions]
    results = run(arch, bodies, arguments, "float" if dtype == F32 else "double")
    found = {}
    for (name, (function, error)), got in zip(functions.items(), results, strict=True):
        with np.errstate(all="ignore"):
            wanted = function(*(x.astype(np.float64) for x in arguments)).astype(dtype)
            is_right = np.isclose(got, wanted, rtol=error, atol=np.finfo(dtype).tiny, equal_nan=True)
        if not is_right.all():
            found[name] = np.stack([*arguments, got, wanted], 1)[~is_right][:6].tolist()
    return found


def test_functions_of_one_argument(arch):
    assert mistakes(arch, UNARY, ONE) == {}


def test_functions_of_two_arguments(arch):
    assert mistakes(arch, BINARY, LEFT, RIGHT) == {}


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a", "vulkan"], indirect=True)
def test_float64(arch):
    grid = np.array([*GRID, 1e300, -1e300, 1e-300, 0.1, 2.0**53 + 2, 2.0**52 - 0.5], np.float64)
    left, right = np.array(list(itertools.product(grid, grid))).T
    assert mistakes(arch, {name: each for name, each in BINARY.items() if name != "Pow"}, left, right) == {}
    assert mistakes(arch, {name: UNARY[name] for name in ("Abs", "Floor", "Ceil", "Round", "Sqrt")}, grid) == {}


def test_comparisons(arch):
    tests = {"Equal": np.equal, "Less": np.less, "LessOrEqual": np.less_equal, "Greater": np.greater}
    bodies = [*(f"# = {name}(x0, x1)" for name in tests), "# = IsNaN(x0)", "# = IsInf(x0)", "# = Cast<to=9>(x0)"]
    wanted = [*(test(LEFT, RIGHT) for test in tests.values()), np.isnan(LEFT), np.isinf(LEFT), LEFT != 0]
    np.testing.assert_array_equal(run(arch, bodies, [LEFT, RIGHT], "bool"), wanted)


def test_a_quotient_is_correctly_rounded_before_its_floor(arch):
    random = np.random.default_rng(1)
    right = np.concatenate([RIGHT, F32(random.integers(1, 4000, 4000)), F32(random.standard_normal(4000))])
    left = np.concatenate([LEFT, right[LEFT.size :] * F32(random.integers(-4000, 4000, 8000))])
    (got,) = run(arch, ["q = Div(x0, x1) # = Floor(q)"], [left, right])
    with np.errstate(all="ignore"):
        is_normal = ~((abs(left / right) < np.finfo(F32).tiny) & (left != 0))
        np.testing.assert_array_equal(got[is_normal], np.floor(left / right)[is_normal])


def test_a_composed_power_of_small_integers_is_exact():
    left, right = F32(list(itertools.product((-7, -2, 3, 10), range(8)))).T
    (got,) = run("ascend:a2", ["# = Pow(x0, x1)"], [left, right])
    np.testing.assert_array_equal(got, left.astype(int) ** right.astype(int))


def test_casts(arch):
    """ONNX leaves a float outside an integer type's range undefined."""
    codes = {"int8": 3, "uint8": 2, "int16": 5, "int32": 6, "uint32": 12, "int64": 7, "uint64": 13}
    floats = np.concatenate([GRID, F32([127.9, 255.9, 65504, 65519, 2**31 - 128, 2**32 - 256, 9e18, 6e-8, 2049, 2051])])
    bodies = [f"t# = Cast<to={code}>(x0) # = Cast<to=1>(t#)" for code in (*codes.values(), 10)]
    *integers, halves = run(arch, bodies, [floats])
    for name, got in zip(codes, integers, strict=True):
        whole = np.trunc(floats.astype(np.float64))
        fits = (np.iinfo(name).min <= whole) & (whole < np.iinfo(name).max + 1)
        np.testing.assert_array_equal(got[fits], whole[fits], err_msg=name)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(halves, floats.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_integers_wrap(arch, dtype):
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    grid = [lowest, lowest + 1, -(2**24) - 1, -7, -1, 0, 1, 3, 2**24 + 1, highest - 1, highest]
    left, right = np.array(list(itertools.product(grid, grid)), dtype).T
    bodies = [f"# = {name}(x0, x1)" for name in ("Add", "Sub", "Mul", "Div", "Mod<fmod=1>", "Mod", "Min")]
    with np.errstate(all="ignore"):
        rest = np.fmod(left, right)
        wanted = [left + right, left - right, left * right, (left - rest) // right, rest, left % right]
    wanted += [np.minimum(left, right), -left, abs(left)]
    got = run(arch, [*bodies, "# = Neg(x0)", "# = Abs(x0)"], [left, right], dtype.__name__)
    np.testing.assert_array_equal(got, wanted)
