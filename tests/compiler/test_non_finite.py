"""A NaN or an infinity reaches just the outputs that the plain operator carries it to, whatever a kernel pads."""

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.ir.tensor import Recompute
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.recipe.options import Fusion, TilingRule
from tests.cuda.devices import AMPERE, HOPPER, build
from tests.support import Case, assert_close


def convolution(call, image, weights, result="[a, b, c, d]"):
    """With an epilogue, which has to take the recomputed accumulators."""
    return Case(f"(float{image} x) => (float{result} y) {{ s = {call}(x, w)  y = Neg(s) }}", {"w": weights})


TRANSPOSED = convolution("ConvTranspose<strides = [2, 2]>", [1, 16, 5, 6], (16, 8, 3, 3))
DILATED = convolution("ConvTranspose<strides = [3], dilations = [2], group = 2>", [2, 4, 9], (4, 3, 3), "[a, b, c]")
IN_GROUPS = convolution("ConvTranspose<strides = [2, 2], group = 4>", [1, 32, 5, 6], (32, 8, 3, 3))
STEM = convolution("Conv<strides = [2, 2], pads = [3, 3, 3, 3]>", [1, 3, 20, 20], (16, 3, 7, 7))
GROUPED = convolution("Conv<group = 8, pads = [1, 1, 1, 1]>", [1, 64, 6, 6], (64, 8, 3, 3))
PLAIN = convolution("Conv<pads = [1, 1, 1, 1]>", [1, 8, 7, 7], (16, 8, 3, 3))
ATROUS = convolution("Conv<pads = [2, 3, 2, 3], dilations = [2, 3]>", [1, 8, 7, 7], (16, 8, 3, 3))
WINOGRAD = (TilingRule("s", TileRequest(), section="conv", algorithm="winograd"),)


def spoiled(case, name, value):
    inputs = case.inputs({})
    inputs[name].flat[[inputs[name].size // 3, -3]] = value, -value
    return inputs


def check(case, built, name="x"):
    with built.load() as model:
        for inputs in (spoiled(case, name, value) for value in (np.nan, np.inf)):
            expected = case.expected(inputs)
            assert 0 < np.isfinite(expected["y"]).mean() < 1
            assert_close(model.run(inputs), expected, built.executable.precision)


@pytest.mark.parametrize("arch", ["cpu", "ascend:a2"])
@pytest.mark.parametrize("case", [TRANSPOSED, DILATED, IN_GROUPS], ids=["strided", "dilated", "grouped"])
def test_transposed(case, arch):
    check(case, case.build(arch=arch))


def test_transposed_on_vulkan(vulkan_device):
    check(TRANSPOSED, TRANSPOSED.build(arch="vulkan"))


def test_transposed_with_no_fusion():
    check(TRANSPOSED, TRANSPOSED.build(fusion=Fusion(depth=False)))


def test_a_transposed_filter_does_not_meet_pixels_outside_the_image():
    case = Case("(float[1, 4, 5] x, float[4, 3, 4] w) => (float[a, b, c] y) { y = ConvTranspose<strides = [2]>(x, w) }")
    check(case, case.build(), "w")


@pytest.mark.parametrize(
    ("case", "arch"),
    [(STEM, HOPPER), (STEM, AMPERE), (GROUPED, HOPPER), (TRANSPOSED, HOPPER), (IN_GROUPS, HOPPER)],
    ids=["stem", "stem on Ampere", "merged groups", "transposed", "transposed in merged groups"],
)
def test_on_cuda(case, arch):
    built = build(case, arch=arch)
    check(case, built)
    groups = case.tiles(arch=arch, precision=DType.FLOAT16).groups
    assert [each.program.kind for each in groups if Recompute in map(type, each.nodes)] == ["contract"]


@pytest.mark.parametrize("case", [PLAIN, ATROUS], ids=["plain", "dilated"])
def test_winograd(case):
    check(case, built := case.build(tiling=WINOGRAD))
    assert [each.name for each in built.executable.plan.buffers if each.role == "fallback"] == ["w"]


def test_the_evaluator_agrees():
    inputs = spoiled(TRANSPOSED, "x", np.inf)
    for graph in (TRANSPOSED.graph(), TRANSPOSED.tiles().source):
        assert_close(evaluate_graph(graph, inputs), TRANSPOSED.expected(inputs))


def test_nothing_is_tested_where_no_tap_is_padded():
    whole = convolution("ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>", [1, 16, 5, 6], (16, 8, 4, 4))
    for case in (whole, PLAIN):
        nodes = case.tiles(arch=HOPPER, precision=DType.FLOAT16).source.nodes
        assert not any(isinstance(node, Recompute) for node in nodes)


def check_attention(queries, build_case):
    """The last key's value is infinite, and is what a kernel may read again to fill its tile."""
    case = Case(
        f"""(float[2, {queries}, 32] q, float[2, 32, 37] k, float[2, 37, 32] v) => (float[2, {queries}, 32] y) {{
              s = MatMul(q, k)  t = Tanh(s)  p = Softmax(t)  y = MatMul(p, v)
            }}"""
    )
    built, inputs = build_case(case), case.inputs({})
    inputs["v"][0, -1, 3] = np.inf
    with built.load() as model:
        assert_close(model.run(inputs), case.expected(inputs), built.executable.precision)


@pytest.mark.parametrize("queries", [1, 20])
def test_attention_does_not_weigh_padded_keys(queries):
    check_attention(queries, Case.build)


@pytest.mark.parametrize("template", ["query_attention", "plain_attention", "warp_attention", "warpgroup_attention"])
def test_attention_does_not_weigh_padded_keys_on_cuda(template):
    precision = DType.FLOAT32 if template == "plain_attention" else DType.FLOAT16
    arch = AMPERE if template == "warp_attention" else HOPPER
    check_attention(
        1 if template == "query_attention" else 20, lambda case: build(case, precision, template, arch=arch)
    )


def test_a_vulkan_driver_cannot_fold_a_nan_away(vulkan_device):
    case = Case("(float[5, 1] x) => (float[5, 1] y, float[5, 1] z) { y = Softmax(x)  z = Div(x, x) }")
    inputs = {"x": np.array([[np.nan], [np.inf], [-np.inf], [0], [2]], np.float32)}
    with case.build(arch="vulkan").load() as model:
        assert_close(model.run(inputs), case.expected(inputs))


def test_identities_of_real_numbers_are_not_applied_to_floats(arch):
    names = ("restored", "cancelled", "unscaled", "zeroed", "shifted", "overflowed")
    case = Case(
        f"""(float[6] x, float[6] u) => ({", ".join(f"float[6] {name}" for name in names)})
            <float zero = {{0}}, float large = {{1e8}}, float huge = {{1e30}}, float tiny = {{1e-30}}> {{
              a = Sub(x, u)  restored = Add(a, u)
              cancelled = Sub(u, u)
              b = Mul(x, u)  unscaled = Div(b, u)
              zeroed = Mul(u, zero)
              c = Add(x, large)  shifted = Sub(c, large)
              d = Mul(u, huge)  overflowed = Mul(d, tiny)
            }}"""
    )
    inputs = {"x": np.arange(1, 7, dtype=np.float32), "u": np.array([np.nan, np.inf, 0, 1e10, -2, 3], np.float32)}
    with case.build(arch=arch).load() as model:
        outputs = model.run(inputs)
    for name, expected in case.expected(inputs).items():
        np.testing.assert_allclose(outputs[name], expected, rtol=1e-6, err_msg=name)
