"""Arithmetic on dimensions: it rounds and wraps as the model's types do, and stays a formula where it can."""

import buildsys_runtime
import numpy as np
import pytest

from buildsys.ir.symbolic import compounds
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from tests.frontend.models import floats, imported, onnx_runtime, parse
from tests.support import Built, assert_close

F32, I32 = np.float32, np.int32
FLOAT, INT32, INT64, HALF, DOUBLE = 1, 6, 7, 10, 11


def steps_on(first, code, steps):
    """Text that casts `first` to a type and applies each operator, with its constant if it has one, to give `last`."""
    lines, constants = [f"v0 = Cast<to={code}>({first})"], {}
    for number, (operator, *constant) in enumerate(steps):
        constants |= {f"c{number}": each for each in constant}
        lines.append(f"v{number + 1} = {operator}(v{number}{f', c{number}' * len(constant)})")
    return f"{' '.join(lines)} last = Cast<to={INT64}>(v{len(steps)})", constants


def sized(code, *steps):
    """The output's length is computed from the input's."""
    text, constants = steps_on("s", code, steps)
    return parse(f"(float[n] x) => (float[m] y) {{ s = Shape(x) {text} y = ConstantOfShape(last) }}", **constants)


def positions(code, *steps):
    text, constants = steps_on("p", code, steps)
    body = f"n = Size(x) p = Range(zero, n, one) {text} y = Identity(last)"
    return parse(f"(float[n] x) => (int64[n] y) {{ {body} }}", zero=0, one=1, **constants)


def built(model, arch="cpu", **dims):
    return Built(compile_graph(imported(model, **dims), TargetOptions(arch))).load()


INEXACT_SIZES = {
    "a quotient that is multiplied": sized(FLOAT, ("Div", F32(10)), ("Mul", F32(100)), ("Ceil",)),
    "float64": sized(DOUBLE, ("Div", 49.0), ("Mul", 49.0), ("Floor",)),
    "a factor that is rounded": sized(FLOAT, ("Mul", F32(0.53))),
    "a product that a sum must not absorb": sized(FLOAT, ("Mul", F32(0.7)), ("Sub", F32(7)), ("Abs",), ("Ceil",)),
    "a sum past 24 bits": sized(FLOAT, ("Add", F32(2**24)), ("Sub", F32(2**24))),
    "int64 that wraps": sized(INT64, ("Mul", 400_000_007), ("Mul", 400_000_007), ("Mod", 101)),
    "int32 that wraps": sized(INT32, ("Mul", I32(100_000_007)), ("Mod", I32(101))),
    "a cast that wraps": sized(INT64, ("Mul", 2**30 + 1), (f"Cast<to={INT32}>",), ("Max", I32(0)), ("Min", I32(9))),
}
POSITIONS = {
    "a hash": positions(INT64, ("Mul", 400_000_007), ("Mul", 400_000_007), ("Mod", 1009)),
    "a hash with a long constant": positions(INT64, ("Mul", 5_000_000_029), ("Mul", 5_000_000_029), ("Mod", 1009)),
    "long constants that do not wrap": positions(INT64, ("Mul", 3_000_000_019), ("Sub", 2**40), ("Div", 2**32 + 1)),
    "a bound of 32 bits": positions(INT64, ("Mul", -(2**25)), ("Max", -3_000_000_019), ("Min", -(2**31))),
    "a sum that wraps": positions(INT64, ("Add", 2**63 - 9), ("Max", 0)),
    "a comparison after wrapping": positions(INT64, ("Mul", 2**62), ("Less", 0)),
    "int32 that wraps": positions(INT32, ("Mul", I32(100_000_007)), ("Div", I32(3))),
    "rounded quotients": positions(FLOAT, ("Div", F32(10)), ("Mul", F32(100)), ("Ceil",)),
    "rounded products": positions(FLOAT, ("Mul", F32(0.7)), ("Sub", F32(7)), ("Floor",)),
}


@pytest.mark.parametrize("name", INEXACT_SIZES)
@pytest.mark.parametrize("dims", [{}, {"n": (0, 200)}])
def test_sizes_round_and_wrap(name, dims):
    with built(INEXACT_SIZES[name], **dims) as model:
        for inputs in ({"x": floats(n)} for n in (1, 2, 3, 10, 20, 30, 49, 58, 100, 200)):
            assert_close(model.run(inputs), onnx_runtime(INEXACT_SIZES[name], inputs))


@pytest.mark.parametrize("name", POSITIONS)
def test_positions_round_and_wrap(name, arch):
    inputs = {"x": floats(200)}
    for dims in ({}, {"n": (0, 200)}):
        with built(POSITIONS[name], arch, **dims) as model:
            assert_close(model.run(inputs), onnx_runtime(POSITIONS[name], inputs))


def test_each_step_of_a_size_in_float16_rounds():
    factor = np.float16(1.1)
    with built(sized(HALF, ("Mul", factor), ("Ceil",))) as model:
        for n in (10, 1003, 2049, 3001):
            assert model.run({"x": floats(n)})["y"].shape == (np.ceil(np.float16(n) * factor),)


@pytest.mark.parametrize(
    ("model", "dims", "formula"),
    [
        (sized(FLOAT, ("Div", F32(2)), ("Floor",)), {}, lambda n: n // 2),
        (sized(FLOAT, ("Mul", F32(1))), {}, lambda n: n),
        (sized(FLOAT, ("Mul", F32(256)), ("Floor",)), {}, lambda n: n * 256),
        (sized(FLOAT, ("Div", F32(3)), ("Add", F32(1)), ("Floor",)), {}, lambda n: n // 3 + 1),
        (sized(DOUBLE, ("Div", 7.0), ("Ceil",)), {}, lambda n: -(-n // 7)),
        (sized(INT32, ("Mul", I32(4)), ("Add", I32(1))), {}, lambda n: n * 4 + 1),
        (sized(FLOAT, ("Mul", F32(0.6))), {"n": (0, 4096)}, lambda n: n * 3 // 5),
    ],
)
def test_ordinary_sizes_stay_formulas(model, dims, formula):
    graph = imported(model, **dims)
    assert graph.outputs["y"].shape == (formula(graph.inputs[0].shape[0]),)


@pytest.mark.parametrize("code", [INT32, INT64])
def test_a_product_of_a_tensors_extents_stays_a_formula(code):
    body = f"""s = Shape(x) t = Cast<to={code}>(s) count = ReduceProd(t) wide = Cast<to={INT64}>(count)
        y = Reshape(x, wide)"""
    graph = imported(parse(f"(float[a,b,c,d,4096] x) => (float[m] y) {{ {body} }}"))
    assert graph.outputs["y"].shape == (graph.inputs[0].size,)


def test_a_shape_at_which_a_formula_would_be_wrong_is_refused_until_a_max_allows_it():
    body = f"s = Shape(x) f = Cast<to={FLOAT}>(s) g = Floor(f) t = Cast<to={INT64}>(g) y = ConstantOfShape(t)"
    model, inputs = parse(f"(float[n,0] x) => (float[m,0] y) {{ {body} }}"), {"x": np.zeros((2**24 + 1, 0), F32)}
    with built(model) as loaded, pytest.raises(buildsys_runtime.Error, match=r"exact in float32.*give n a `max`"):
        loaded.run(inputs)
    with built(model, n=(0, 2**25)) as loaded:
        assert loaded.run(inputs)["y"].shape == (2**24, 0)


@pytest.mark.parametrize("scale", [0.6, 0.53, 1.1, 0.5, 3])
@pytest.mark.parametrize("mode", ["asymmetric", "half_pixel"])
def test_resize_rounds_as_its_scale_does(scale, mode):
    body = f'y = Resize<coordinate_transformation_mode="{mode}", nearest_mode="floor">(x, "", s)'
    model = parse(f"(float[1,1,1,n] x) => (float[1,1,1,m] y) {{ {body} }}", s=F32([1, 1, 1, scale]))
    graph = imported(model)
    assert bool(graph.measured) == (scale not in (0.5, 3))
    for inputs in ({"x": floats(1, 1, 1, n)} for n in (10, 100, 119)):
        assert_close(evaluate_graph(graph, inputs), onnx_runtime(model, inputs))


def chain(step, count):
    body = " ".join(step.replace("#", str(n)).replace("next", f"x{n + 1}") for n in range(count))
    bounds = {"zero": [0], "one": [1], "back": [-1], "end": [2**63 - 1], "far": [-100], "near": [90]}
    return parse(f"(float[n] x0) => (float[m] x{count}) {{ {body} }}", **bounds)


@pytest.mark.parametrize("dims", [{}, {"n": (0, 4096)}, {"n": (1, 4096)}])
def test_repeated_differences_keep_their_indices_short(dims):
    model = chain("a# = Slice(x#, one, end) b# = Slice(x#, zero, back) next = Sub(a#, b#)", 24)
    graph = imported(model, **dims)
    assert max(len(list(compounds(node.output.size))) for node in graph.nodes) == 1
    assert not graph.requirements and not graph.measured
    executable = compile_graph(graph, TargetOptions("cpu"))
    assert len(executable.plan.launches) <= 24
    with Built(executable).load() as loaded:
        for inputs in ({"x0": floats(n)} for n in (1, 24, 25, 70)):
            assert_close(loaded.run(inputs), onnx_runtime(model, inputs))


def test_a_formula_that_doubles_at_each_node_is_cut_short():
    model = chain("a# = Slice(x#, far, near) b# = Slice(x#, one, near) next = Concat<axis=0>(a#, b#)", 5)
    graph = imported(model)
    assert max(len(list(compounds(node.output.size))) for node in graph.nodes) < 200
    with Built(compile_graph(graph, TargetOptions("cpu"))).load() as loaded:
        for inputs in ({"x0": floats(n)} for n in (0, 3, 150)):
            assert_close(loaded.run(inputs), onnx_runtime(model, inputs))
