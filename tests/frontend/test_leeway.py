"""Names as hints, broadcasting at run time, squeezes of dynamic axes, and defaults; all against ONNX Runtime."""

import itertools

import buildsys_runtime
import numpy as np
import onnx
import pytest

from buildsys.frontend import import_model
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.tensor.rows import prove_independent_rows
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Interface, TargetOptions
from tests.support import Built, Case, assert_close

NUMBERS = {"a0": np.array([0]), "a1": np.array([1]), "a2": np.array([2]), "zero": np.array(0)}
THREE = "(float[n, 4] a, float[n, 4] b, float[m, 4] c) => (float[] y)"


def arrays(**shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape).astype(np.float32) for name, shape in shapes.items()}


def built(case, **options):
    return Built(compile_graph(import_model(case.model()), TargetOptions(**options)))


@pytest.mark.parametrize(
    ("body", "stretches"),
    [
        ("s = Add(a, b)  y = Mul(s, c)", {"a": 1, "b": 1, "c": 1}),
        ("s = Add(a, b)  t = CumSum(s, zero)  y = Mul(t, c)", {"a": 1, "b": 1, "c": 0}),
        ("s = Softmax<axis = 0>(b)  t = Softmax<axis = 1>(c)  y = Sum(a, s, t)", {"a": 0, "c": 0}),
        ("k = Shape(b)  f = Cast<to = 1>(k)  g = ReduceSum(f)  y = Sum(a, b, c, g)", {"a": 0, "c": 0}),
        ("s = Concat<axis = 1>(a, b)  t = ReduceSum(c, a1)  y = Add(s, t)", {"c": 0}),
    ],
)
def test_an_axis_may_be_repeated_just_where_that_changes_nothing(body, stretches):
    case = Case(f"{THREE} {{ {body} }}", NUMBERS)
    graph = import_model(case.model())
    assert {name: group for (name, _), group in graph.leeway.stretches.items()} == stretches
    for ones in itertools.chain(*(itertools.combinations(stretches, count) for count in range(3))):
        if not any(stretches.values()) or any(group and name not in ones for name, group in stretches.items()):
            inputs = arrays(**{name: (1 if name in ones else 3, 4) for name in "abc"})
            assert_close(evaluate_graph(graph, inputs), case.expected(inputs))


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a"])
def test_the_runtime_repeats_inputs_and_takes_defaults(arch):
    text = "(float[n, k] a, float[n, k] b, float[n, k] c, float[k] shift) => (float[] y)"
    case = Case(
        f"{text} {{ s = Add(a, b)  t = CumSum(s, zero)  u = Mul(t, c)  y = Add(u, shift) }}", NUMBERS | {"shift": (1,)}
    )
    with built(case, arch=arch).load() as model:
        assert [each.name for each in model.optional_inputs] == ["shift"]
        for shapes in (
            dict(a=(3, 5), b=(3, 5), c=(3, 5), shift=(5,)),
            dict(a=(1, 5), b=(3, 1), c=(1, 1)),
            dict(a=(3, 5), b=(1, 1), c=(3, 1), shift=(5,)),
            dict(a=(3, 5), b=(3, 5), c=(3, 5)),
            dict(a=(1, 5), b=(0, 5), c=(1, 5)),
        ):
            assert_close(model.run(arrays(**shapes)), case.expected(arrays(**shapes)))
        for shapes in (dict(a=(1, 5), b=(1, 5), c=(3, 5)), dict(a=(3, 5), b=(2, 5), c=(3, 5))):
            with pytest.raises(buildsys_runtime.Error, match="axis 0"):
                model.run(arrays(**shapes))


def test_an_extent_from_data_broadcasts():
    case = Case(
        """(float[n] x, float[m] z) => (float[] y)
        { nought = Constant<value = float {0}>()
          kept = Greater(x, nought)  some = Compress(x, kept)  y = Sub(some, z) }"""
    )
    graph = import_model(case.model())
    for x, m in (([1, -1, -2], 4), ([1, 2, -2], 2), ([1, 2, 3], 1), ([-1], 1)):
        inputs = arrays(z=m) | {"x": np.array(x, np.float32)}
        assert_close(evaluate_graph(graph, inputs), case.expected(inputs))


def test_one_name_on_unrelated_axes_ties_nothing_and_requests_still_batch():
    case = Case(
        "(float[n, s] a, float[n, s] b) => (float[] y, float[] z) { y = Relu(a)  z = ReduceSum(b, a1) }", NUMBERS
    )
    graph = import_model(case.model(), Interface(dims={"s": Dimension(max=9)}))
    inputs = arrays(a=(2, 3), b=(5, 7))
    assert_close(evaluate_graph(graph, inputs), case.expected(inputs))
    assert graph.inputs[1].shape[1].high == 9 and prove_independent_rows(graph).dimension == "n"


@pytest.mark.parametrize("label", ["s", '"p + 1"', '"s + 7"'])
def test_a_wrongly_named_mask(label):
    case = Case(
        f"(float[s] x, float[p] c, float[{label}] m) => (float[] y) {{ k = Concat<axis = 0>(c, x)  y = Mul(k, m) }}"
    )
    inputs = arrays(x=3, c=2, m=5)
    assert_close(evaluate_graph(import_model(case.model()), inputs), case.expected(inputs))


def test_a_narrowed_range_names_its_node():
    case = Case("(float[n] x, float[5] z) => (float[] y) { y = Add(x, z) }")
    (line,) = import_model(case.model()).narrowed.values()
    assert line.startswith("The dimension n must be exactly 5, for the node 'y'")


SQUEEZE_AS_IF = """k = Shape(x)  d = Gather(k, a2)  is_one = Equal(d, a1)
    s = If(is_one) <then_branch = t () => (float[] p) { p = Squeeze(x, a2) },
                    else_branch = e () => (float[] q) { q = Identity(x) }>"""


@pytest.mark.parametrize(
    "body", ["s = Squeeze(x)  t = Softmax(s)  y = MatMul(t, w)", f"{SQUEEZE_AS_IF}  t = Relu(s)  y = MatMul(t, w)"]
)
def test_an_output_has_the_rank_that_the_model_gives_it(body):
    case = Case(
        f"(float[n, 1, t, 4] x) => (float[] y) {{ {body} }}".replace(" t = ", " u = ").replace("(t, w)", "(u, w)"),
        NUMBERS | {"w": (4, 3)},
    )
    with built(case).load() as model:
        for n, t in itertools.product((1, 2), (1, 5)):
            assert_close(model.run(inputs := arrays(x=(n, 1, t, 4))), case.expected(inputs))


def test_a_size_at_which_a_squeeze_changes_the_meaning_is_refused():
    graph = import_model(Case("(float[n, 1, 4] x) => (float[] y) { s = Squeeze(x)  y = Softmax<axis = 0>(s) }").model())
    with pytest.raises(ValueError, match="n must not be 1"):
        evaluate_graph(graph, arrays(x=(1, 1, 4)))


def test_a_squeeze_that_the_model_needs():
    case = Case("(float[2, 4, t] x) => (float[] y) { s = Squeeze(x)  y = Gemm(s, w) }", {"w": (4, 3)}, opset=17)
    assert_close(evaluate_graph(import_model(case.model()), inputs := arrays(x=(2, 4, 1))), case.expected(inputs))


def test_weights_that_are_listed_as_inputs_stay_constants():
    model = Case("(float[n, 300] x, float[300, 300] w) => (float[] y) { y = MatMul(x, w) }", {"w": (300, 300)}).model()
    assert not import_model(model).leeway.defaults
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(1), "not_an_input"))
    assert list(import_model(model).leeway.defaults) == ["w"]


@pytest.mark.parametrize(
    ("inputs", "body", "shapes"),
    [
        ("float[n, 1, s, s] x", "y = Conv<pads = [1, 1, 1, 1]>(x, k)", dict(x=(2, 1, 3, 5))),
        ("float[d, d, d] x", "y = MatMul(x, w)", dict(x=(2, 5, 4))),
        ('float["1", 4] x', "y = Relu(x)", dict(x=(3, 4))),
        (
            "float[n, s, 4] q, float[n, 4, s] x, float[n, 1, s] m",
            "p = MatMul(q, x)  y = Add(p, m)",
            dict(q=(2, 3, 4), x=(2, 4, 5), m=(2, 1, 5)),
        ),
        ("float[n, 4] x, float[m, 3] c", "y = Gemm(x, w, c)", dict(x=(5, 4), c=(1, 3))),
    ],
)
def test_shapes_that_the_names_do_not_foresee(inputs, body, shapes):
    case = Case(f"({inputs}) => (float[] y) {{ {body} }}", NUMBERS | {"w": (4, 3), "k": (2, 1, 3, 3)})
    assert_close(evaluate_graph(import_model(case.model()), arrays(**shapes)), case.expected(arrays(**shapes)))


def test_a_one_way_broadcast_repeats_only_its_own_side():
    case = Case("(float[n, 4] x, float[m, 3] c) => (float[] y) { y = Gemm(x, w, c) }", {"w": (4, 3)})
    assert import_model(case.model()).leeway.stretches == {("c", 0): 0}


def test_a_squeeze_of_an_extent_that_is_a_formula():
    case = Case("(float[1, 1, t] x) => (float[] y) { c = Conv(x, k)  s = Squeeze(c)  y = Relu(s) }", {"k": (2, 1, 3)})
    with built(case).load() as model:
        for length in (3, 6):
            assert_close(model.run(inputs := arrays(x=(1, 1, length))), case.expected(inputs))


def test_lengths_from_data_do_not_define_an_inputs_extent():
    case = Case("(float[n] x, int64[2] parts) => (float[] y, float[] z) { y, z = Split(x, parts) }")
    with built(case).load() as model:
        inputs = arrays(x=5) | {"parts": np.array([2, 3])}
        assert_close(model.run(inputs), case.expected(inputs))
        with pytest.raises(buildsys_runtime.Error, match="the sum of the parts"):
            model.run(inputs | arrays(x=6))


def test_a_failed_survey_names_its_node():
    case = Case(
        """(float[n] a, float[n] b) => (float[] y)
        { p = Shape(a)  q = Shape(b)  axes = Sub(p, q)  s = Add(a, b)  y = Unsqueeze(s, axes) }"""
    )
    (line,) = import_model(case.model()).fallbacks
    assert line.startswith("No dynamic axis broadcasts at run time") and "'y' (Unsqueeze)" in line


def test_a_refusal_that_names_no_input_says_which_defaults_it_costs():
    case = Case("(float[k, k] w) => (float[] y) { y = Det(w) }", {"w": (2, 2)})
    (line,) = import_model(case.model()).fallbacks
    assert line.startswith("The input 'w' is fixed at its default") and "'y' (Det)" in line


@pytest.mark.parametrize(
    ("count", "step", "stretches"),
    [
        ("", "new = Add(old, old)", {"a": 1, "b": 1, "c": 0}),
        ("", "new = Add(old, b)", {"a": 0, "c": 0}),
        ("", "new = CumSum(old, zero)", {"a": 1, "b": 1, "c": 0}),
        ("k = Shape(a)  rows = Gather(k, zero)", "new = Add(old, old)", {"b": 0, "c": 0}),
    ],
)
def test_axes_broadcast_around_a_loop(count, step, stretches):
    case = Case(
        f"""{THREE} {{ s = Add(a, b)  {count or "rows = Constant<value = int64 {9}>()"}
        t = Loop(rows, , s) <body = g (int64 i, bool go, float[] old) => (bool on, float[] new)
            {{ on = Identity(go)  {step} }}>
        y = Mul(t, c) }}""",
        NUMBERS,
    )
    graph = import_model(case.model())
    assert graph.loops and {name: group for (name, _), group in graph.leeway.stretches.items()} == stretches
    with built(case).load() as model:
        for short in stretches:
            inputs = arrays(**{name: (1 if name == short else 3, 4) for name in "abc"})
            assert_close(model.run(inputs), case.expected(inputs))
