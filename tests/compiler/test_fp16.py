"""fp16 with no samples and no rules: what stays wide, what is proved to fit, and what fails a run."""

import re

import numpy as np
import pytest
import yaml
from buildsys_runtime import Error

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_values
from buildsys.passes.tensor.attention import fuse_attention
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.simplify import fold_constants, inline_views
from buildsys.recipe.options import PrecisionRule
from tests.cases import CASES, each, integers, number
from tests.support import Case, assert_close

CUDA = "cuda:sm_90a"
TARGETS = ("cpu", CUDA, "cuda:sm_80", "vulkan", "ascend:a2")


@pytest.fixture
def arch(request):
    if request.param == "vulkan":
        request.getfixturevalue("vulkan_device")
    return request.param


def on(*targets):
    return pytest.mark.parametrize("arch", targets, indirect=True)


def normal(scale, *shape):
    return (scale * np.random.default_rng(shape).standard_normal(shape)).astype(np.float32)


def run(case, inputs, **options):
    with case.build(precision=DType.FLOAT16, **options).load() as model:
        return model.run(inputs)


def check(case, inputs, **options):
    assert_close(run(case, inputs, **options), case.expected(inputs), "float16")


def narrowing(case):
    return case.tiles(arch=CUDA, precision=DType.FLOAT16).source.narrowing


def checks(case, **options):
    groups = case.tiles(arch=CUDA, **{"precision": DType.FLOAT16} | options).groups
    return sum(len(region.checks) for group in groups for region in group.program.regions.values())


def block(up, down):
    """A pre-norm block, whose weights have these sizes."""
    return Case(
        """(float[rows, 64] x) => (float[rows, 64] y) {
             n = LayerNormalization(x, positive)  u = MatMul(n, up)  h = Relu(u)  d = MatMul(h, down)  s = Add(x, d)
             y = LayerNormalization<epsilon = 1e-20>(s, positive)
           }""",
        {"positive": (64,), "up": normal(up, 64, 96), "down": normal(down, 96, 64)},
        each("rows", 9),
    )


@on(*TARGETS)
def test_a_residual_stream_that_the_weights_take_past_the_limit_stays_wide(arch):
    case = block(20, 300)
    check(case, case.inputs({"rows": 9}), arch=arch)
    assert all("the weights allow" in reason for reason in narrowing(case).kept_wide.values())


@on(*TARGETS[:2])
@pytest.mark.parametrize(("up", "down"), [(8e3, 1e-4), (1e-8, 1e4), (1e4, 1e-9)])
def test_an_operand_out_of_range_is_scaled_and_stays_on_the_tensor_cores(arch, up, down):
    case = block(up, down)
    check(case, {"x": normal(1e-3 if up < 1 else 1, 9, 64)}, arch=arch)
    assert not narrowing(case).multiplied_wide


def test_an_operand_whose_bound_overflows_float64_is_scaled():
    """A softmax of one element has no sum left to recognise it by, so its bound is a quotient of two exponentials."""
    case = Case(
        """(float[1, 64] x) => (float[1, 64] y) {
             n = LayerNormalization(x, gain)  s = Softmax<axis = 0>(n)  y = MatMul(s, w)
           }""",
        {"gain": np.full(64, 30, np.float32), "w": (64, 64)},
    )
    check(case, {"x": normal(1, 1, 64)}, arch=CUDA)


def test_an_operand_that_no_scale_saves_is_multiplied_in_fp32():
    case = Case(
        """(float[8, 64] x) => (float[8, 64] y) {
             n = LayerNormalization(x, positive)  a = MatMul(n, w)  b = MatMul(a, w)  y = MatMul(b, w)
           }""",
        {"positive": (64,), "w": normal(4e3, 64, 64)},
    )
    check(case, case.inputs({}), arch=CUDA)
    assert [value.name for value in narrowing(case).multiplied_wide] == ["y.1"]


def test_attention_takes_scaled_operands():
    case = Case(
        """(float[1, 24, 32] x) => (float[1, 24, 32] y) {
             n = LayerNormalization(x, positive)  q = MatMul(n, wq)  k = MatMul(n, wk)  v = MatMul(n, wv)
             t = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)
           }""",
        {"positive": (32,), "wq": normal(1e4, 32, 32) + 1, "wk": normal(1e-6, 32, 32), "wv": normal(9e3, 32, 32)},
    )
    check(case, case.inputs({}), arch=CUDA, disabled_passes=frozenset({"merge_contractions"}))
    check(case, case.inputs({}), arch=CUDA)


def test_an_ordinary_block_is_proved_to_fit():
    case = Case(
        """(int64[rows] ids) => (float[rows, 64] y) {
             x = Gather(table, ids)  n = LayerNormalization(x, positive, bias)  u = MatMul(n, up)  h = Gelu(u)
             d = MatMul(h, down)  s = Add(n, d)  y = LayerNormalization(s, positive)
           }""",
        {"table": (50, 64), "positive": (64,), "bias": (64,), "up": (64, 256), "down": (256, 64)},
        each("rows", 128),
    )
    assert not narrowing(case).kept_wide and checks(case) == 0


SPECTRUM = """(float[frames, 64] x) => (float[frames, 16] y) {{
    {before}  re = MatMul(signal, basis)  power = Mul(re, re)  bands = MatMul(power, positive)  {after}
}}"""


@on(*TARGETS[:2])
@pytest.mark.parametrize(
    "after",
    [
        "c = Max(bands, tiny)  y = Log(c)",
        "y = Sqrt(bands)",
        "y = Pow(bands, third)",
        "total = ReduceSum(bands, last)  y = Div(bands, total)",
        "gained = Div(bands, small)  y = Tanh(gained)",
        "y = MatMul(bands, huge)",
    ],
)
def test_what_a_quiet_input_sends_to_what_amplifies_it_stays_wide(arch, after):
    constants = {"tiny": number(1e-12), "third": number(1 / 3), "last": integers(-1)}
    constants |= {"small": number(1e-8), "huge": normal(2e4, 16, 16)}
    text = SPECTRUM.format(before="signal = Identity(x)", after=after)
    case = Case(text, {"basis": (64, 48), "positive": (48, 16), **constants}, each("frames", 20))
    check(case, {"x": normal(1e-5, 20, 64)}, arch=arch)


@pytest.mark.parametrize("after", ["y = Log(sums)", "y = Sqrt(sums)", "mixed = MatMul(e, w)  y = Div(mixed, sums)"])
def test_sums_of_small_exponentials_stay_wide_before_a_logarithm_root_or_divisor(after):
    case = Case(
        f"""(float[4, 32] x) => (float[4, 32] y) {{
              scores = Gemm(x, w, bias)  e = Exp(scores)  sums = MatMul(e, positive)  {after}
            }}""",
        {"w": (32, 32), "bias": np.full(32, -22, np.float32), "positive": (32, 32)},
    )
    check(case, case.inputs({}))
    assert not any(value.name.startswith("scores") for value in narrowing(case).multiplied_wide)


def test_a_quiet_passage_of_a_normalised_signal_keeps_its_logarithm():
    before = "signal = LayerNormalization<axis = 0>(x, one)"
    text = SPECTRUM.format(before=before, after="y = Log(bands)").replace("frames", "20")
    case = Case(text, {"basis": (64, 48), "positive": (48, 16), "one": np.ones((20, 64), np.float32)})
    signal = normal(1, 20, 64) * np.logspace(0, -5, 20, dtype=np.float32)[:, None]
    check(case, {"x": signal - signal.mean(1, keepdims=True)}, arch=CUDA)


def test_a_norm_with_an_epsilon_leaves_the_gemm_before_it_on_the_tensor_cores():
    text = "(float[8, 64] x) => (float[8, 64] y) { p = MatMul(x, w)  y = LayerNormalization(p, positive) }"
    assert not narrowing(Case(text, {"w": (64, 64), "positive": (64,)})).multiplied_wide


@on(*TARGETS[:2])
def test_coordinates_keep_their_resolution(arch):
    across = np.linspace(-1, 1, 3000, dtype=np.float32)
    corners = np.stack(np.broadcast_arrays(across, np.linspace(-1, 1, 6, dtype=np.float32)[:, None], 1), -1)
    case = Case(
        """(float[1, 1, 6, 3000] x, float[3, 2] theta) => (float[1, 1, 6, 3000] y) {
             moved = MatMul(corners, theta)  grid = Add(moved, shift)  y = GridSample<align_corners = 1>(x, grid)
           }""",
        {"corners": corners[None].astype(np.float32), "shift": normal(1e-3, 1, 6, 3000, 2)},
    )
    theta = np.array([[0.9, 0.01], [0.02, 0.9], [0.03, 0]], np.float32)
    check(case, {"x": normal(1, 1, 1, 6, 3000), "theta": theta}, arch=arch)


@on(*TARGETS[:2])
def test_a_detectors_boxes_keep_their_resolution(arch):
    case = Case(
        """(float[50, 32] x) => (float[] y) {
             a = MatMul(x, w)  s = Sigmoid(a)  cell = Add(s, grid)  pixel = Mul(cell, stride)  t = Transpose(pixel)
             low, high = Split<axis = 0, num_outputs = 2>(t)  y = Sub(high, low)
           }""",
        {"w": (32, 4), "grid": np.arange(0, 500, 10, dtype=np.float32)[:, None], "stride": number(8)},
    )
    check(case, case.inputs({}), arch=arch)


def test_phases_keep_their_resolution():
    case = Case(
        """(float[rows, 1] time) => (float[rows, 32] y) {
             phase = MatMul(time, positive)  wave = Sin(phase)  y = MatMul(wave, w)
           }""",
        {"positive": (1, 32), "w": (32, 32)},
        each("rows", 5),
    )
    check(case, {"time": normal(3000, 5, 1)}, arch=CUDA)


@on("cpu", CUDA, "ascend:a2")
def test_an_additive_mask_from_the_caller_does_not_overflow(arch):
    case = Case(
        """(float[8, 32] x, float[8, 32] bias) => (float[8, 32] y) {
             s = MatMul(x, w)  t = Add(s, bias)  y = Softmax(t)
           }""",
        {"w": (32, 32)},
    )
    bias = np.where(normal(1, 8, 32) < 0, np.finfo(np.float32).min, 0).astype(np.float32)
    check(case, case.inputs({}) | {"bias": bias}, arch=arch)


TWO_LAYERS = Case(
    """(float[rows, 64] x) => (float[rows, 32] y) {
         first = MatMul(x, up)  hidden = Relu(first)  y = MatMul(hidden, down)
       }""",
    {"up": normal(2, 64, 128), "down": (128, 32)},
    each("rows", 300, 1),
)


def with_cure(error, rules=()):
    found = yaml.safe_load(re.search("`(rules: .*)` under", str(error))[1])["rules"]
    assert all(rule["precision"] == "fp32" for rule in found)
    return (*rules, *(PrecisionRule(rule["match"], DType.FLOAT32) for rule in found))


@on(*TARGETS)
@pytest.mark.parametrize("stitch", ["graph", "persistent"])
def test_an_overflow_fails_the_run_and_names_the_tensor_and_its_cure(arch, stitch):
    if stitch == "persistent" and arch not in ("cpu", CUDA):
        pytest.skip("it has no persistent kernels")
    with TWO_LAYERS.build(arch=arch, precision=DType.FLOAT16, stitch=stitch).load() as model:
        for rows in (300, 1):
            ordinary = TWO_LAYERS.inputs({"rows": rows})
            loud = {"x": ordinary["x"].copy()}
            loud["x"][-1] *= 5000
            with pytest.raises(Error, match="the tensor 'hidden' overflows fp16") as failure:
                model.run(loud)
            assert_close(model.run(ordinary), TWO_LAYERS.expected(ordinary), "float16")
    check(TWO_LAYERS, loud, arch=arch, precision_rules=with_cure(failure.value))


@on(*TARGETS[1:])
def test_an_input_that_overflows_as_an_operand_is_named(arch):
    inputs = TWO_LAYERS.inputs({"rows": 5})
    inputs["x"][3, 7] = -65520
    with pytest.raises(Error, match=r"the tensor 'x' overflows fp16.*\"first\""):
        run(TWO_LAYERS, inputs, arch=arch)


@on(*TARGETS)
def test_an_infinity_or_a_nan_that_comes_in_is_no_overflow(arch):
    inputs = TWO_LAYERS.inputs({"rows": 5})
    inputs["x"][1, 0], inputs["x"][3, 5] = np.inf, np.nan
    finite = np.isfinite(run(TWO_LAYERS, inputs, arch=arch)["y"])
    assert finite.all(1).tolist() == finite.any(1).tolist() == [True, False, True, False, True]


def test_layers_that_share_a_kernel_are_told_apart():
    layers = "  ".join(f"p{n} = MatMul(x{n}, w)  x{n + 1} = Abs(p{n})" for n in range(6))
    case = Case(f"(float[4, 32] x0) => (float[4, 32] x6) {{ {layers} }}", {"w": 10 * np.eye(32, dtype=np.float32)})
    with case.build(precision=DType.FLOAT16).load() as model:
        for layer in (2, 3, 5):
            with pytest.raises(Error, match=f"'x{layer}' overflows"):
                model.run({"x0": np.full((4, 32), 10.0 ** (5 - layer), np.float32)})


def test_types_that_the_model_gives_are_not_checked():
    case = Case("(float16[4, 8] x) => (float16[4, 8] y) { y = Mul(x, x) }")
    assert checks(case) == checks(case, precision=None) == 0
    assert np.isinf(run(case, {"x": np.full((4, 8), 300, np.float16)})["y"]).all()


def test_explain_gives_the_reasons(cli, tmp_path):
    (tmp_path / "model.onnx").write_bytes(block(20, 300).model().SerializeToString())
    (tmp_path / "recipe.yaml").write_text("model: model.onnx\ndims: {rows: 8}\nprecision: fp16\n")
    assert re.search(r"kept wide +d, s: the weights allow values up to", cli("explain", tmp_path / "recipe.yaml"))


NORMS = {
    "rms": "q = Mul(x, x)  m = ReduceMean(q, last)  e = Add(m, tiny)  r = Sqrt(e)  y = Div(x, r)",
    "inverse_root": "q = Pow(x, two)  m = ReduceMean(q, last)  e = Add(m, tiny)  r = Pow(e, root)  y = Mul(r, x)",
    "l2": "r = ReduceL2(x, last)  c = Clip(r, tiny)  y = Div(x, c)",
    "columns": "r = ReduceL2(x, first)  i = Reciprocal(r)  y = Mul(x, i)",
    "softmax": "y = Softmax(x)",
    "slice": "a, b = Split<axis = 1, num_outputs = 2>(x)  r = ReduceL2(b, last)  n = Div(b, r) "
    "y = Concat<axis = 1>(n, n)",
}
NEAR_MISSES = {
    "another_row": "r = ReduceL2(x, last)  t = Transpose(r)  y = Div(x, t)",
    "another_slice": "a, b = Split<axis = 1, num_outputs = 2>(x)  r = ReduceL2(b, last)  y = Div(x, r)",
    "another_tensor": "h = Tanh(x)  r = ReduceL2(h, last)  y = Div(x, r)",
    "less_an_epsilon": "r = ReduceL2(x, last)  c = Sub(r, tiny)  y = Div(x, c)",
    "no_root": "q = Mul(x, x)  m = ReduceSum(q, last)  y = Div(x, m)",
    "signed_sum": "m = ReduceSum(x, last)  y = Div(x, m)",
    "capped": "r = ReduceL2(x, last)  c = Min(r, two)  y = Div(x, c)",
}


@pytest.mark.parametrize("name", NORMS | NEAR_MISSES)
def test_norms_are_bounded_however_they_are_spelled(name):
    constants = {"tiny": number(1e-6), "two": number(2), "root": number(-0.5)}
    text = f"(float[16, 16] x) => (float[16, 16] y) {{ {(NORMS | NEAR_MISSES)[name]} }}"
    graph = inline_views(Case(text, constants | {"last": integers(-1), "first": integers(0)}).graph())
    magnitude = Ranges(graph).of_value(graph.outputs["y"]).magnitude
    assert magnitude <= 4.001 if name in NORMS else magnitude == np.inf


@pytest.mark.parametrize("name", CASES)
def test_no_value_leaves_its_bounds(name):
    case = CASES[name]
    graph = fuse_attention(inline_views(fold_constants(inline_views(case.graph()))))
    ranges, random = Ranges(graph), np.random.default_rng(0)
    for scale in (1e-4, 1, 1e4):
        inputs = case.inputs(case.shapes[0])
        for array in (x for x in inputs.values() if x.dtype == np.float32):
            array *= scale * random.standard_cauchy(array.shape)
        for value, array in evaluate_values(graph, inputs).items():
            found, finite = ranges.of_value(value), array[np.isfinite(array)].astype(float)
            slack = 1e-3 * np.abs(finite)
            assert (found.low <= finite + slack).all() and (finite - slack <= found.high).all(), value.name
