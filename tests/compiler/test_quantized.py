"""Integer kernels, calibration, weight-only quantisation, and the accuracy that a recipe asks for."""

import re

import numpy as np
import onnx
import pytest
import yaml
from buildsys_runtime import Error, load

import buildsys
from buildsys import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from tests.compiler.integer_cases import CONVOLUTIONS, GEMMS, RESIDUAL_BLOCK, weights
from tests.support import Case, assert_close

LEVELS = ("amx", "avx512_vnni", "avx512", "avx_vnni", "avx2", "baseline")


def gemms(case, **options):
    return [group.program for group in case.tiles(**options).groups if group.program.kind == "contract"]


def cosine(a, b):
    return float((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))


@pytest.mark.parametrize("name", GEMMS)
def test_integer_gemms_are_exact(name):
    int16_terms, case = GEMMS[name]
    assert [(each.operand_type, each.int16_terms) for each in gemms(case)] == [(DType.INT8, int16_terms)]
    built, tables = case.build(), {name: table.astype(np.int64) for name, table in case.weights.items()}
    for level in LEVELS:
        with built.load(cpu_level=level) as model:
            for inputs in map(case.inputs, case.shapes):
                wanted = (np.concatenate([tables["top"], inputs["x"]]) - tables["az"]) @ (tables["w"] - tables["wz"])
                np.testing.assert_array_equal(model.run(inputs)["y"], wanted)


def test_integer_convolutions_pad_with_the_zero_point():
    assert [each.operand_type for each in gemms(CONVOLUTIONS)] == [DType.INT8] * 2
    built = CONVOLUTIONS.build()
    for level in LEVELS:
        CONVOLUTIONS.check(built, cpu_level=level)


def test_dequantised_operands_are_multiplied_in_int8():
    case = Case(
        """(uint8[n, 8, 6, 6] x, uint8[n, 40] a) => (float[n, 20, 6, 6] y, float[n, 24] z) {
             image = DequantizeLinear(x, s, o)  filters = DequantizeLinear<axis = 0>(f, positive)
             y = Conv<pads = [1, 1, 1, 1]>(image, filters)
             rows = DequantizeLinear(a, s, o)  matrix = DequantizeLinear(w, s)  z = Gemm<transB = 1>(rows, matrix)
           }""",
        {"s": np.array(0.02, np.float32), "o": np.array(90, np.uint8), "positive": (20,)}
        | {"f": weights(-127, 127, 20, 8, 3, 3), "w": weights(-127, 127, 24, 40)},
        ({"n": 3},),
        integers_below=256,
    )
    assert [each.operand_type for each in gemms(case)] == [DType.INT8] * 2
    case.check(case.build())


def test_a_quantised_file_keeps_one_copy_of_each_tensor_in_uint8():
    written = [[each.dtype for each in program.parameters if each.written] for program in gemms(RESIDUAL_BLOCK)]
    assert written == [[DType.UINT8]] * 2
    RESIDUAL_BLOCK.check(RESIDUAL_BLOCK.build())


NETWORK = Case(
    """(float[n, 16, 6, 6] x) => (float[n, 40] y) {
         first = Conv<pads = [1, 1, 1, 1]>(x, f, b)  r = Relu(first)  second = Conv<group = 2>(r, g)
         flat = Flatten(second)  third = MatMul(flat, u)  t = Tanh(third)  y = MatMul(t, v)
       }""",
    {"f": (32, 16, 3, 3), "b": (32,), "g": (16, 16, 3, 3), "u": (256, 50), "v": (50, 40)},
    ({"n": 40},),
)


def write_recipe(folder, settings, case=NETWORK):
    onnx.save(case.model(), folder / "net.onnx")
    shape = case.inputs({"n": 40})["x"].shape
    np.savez(folder / "a.npz", x=np.random.default_rng(7).standard_normal(shape, np.float32))
    (folder / "net.yaml").write_text(f"model: net.onnx\nsamples: '*.npz'\n{settings}")
    return folder / "net.yaml"


def test_a_calibrated_bundle_is_close_on_other_inputs_and_rounds_in_its_producers(tmp_path):
    recipe, inputs = write_recipe(tmp_path, "precision: {default: int8, cosine: 0.995}"), NETWORK.inputs({"n": 9})
    for level in LEVELS:
        with load(buildsys.build(recipe, tmp_path / "bundle"), cpu_level=level) as model:
            assert 0.995 < cosine(model.run(inputs)["y"], NETWORK.expected(inputs)["y"]) < 1 - 1e-6
    found = gemms(NETWORK, precision=DType.INT8, samples=(tmp_path,))
    assert [(each.operand_type, each.int16_terms) for each in found] == [(DType.INT8, 4)] * 4
    for program in found[:-1]:
        assert [each.dtype for each in program.parameters if each.written] == [DType.UINT8]


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_int8_refuses_what_is_not_finite(arch, bad, tmp_path):
    write_recipe(tmp_path, "")
    inputs = NETWORK.inputs({"n": 9})
    damaged = {"x": inputs["x"].copy()}
    damaged["x"][4, 3, 2, 1] = bad
    with NETWORK.build(arch=arch, precision=DType.INT8, samples=(tmp_path,)).load() as model:
        with pytest.raises(Error, match="has a NaN or an infinity, which int8 cannot hold"):
            model.run(damaged)
        assert cosine(model.run(inputs)["y"], NETWORK.expected(inputs)["y"]) > 0.995


def test_int8_refuses_a_nan_where_the_gemm_itself_quantises(tmp_path):
    case = Case("(float[4, 65] x) => (float[4, 32] y) { y = MatMul(x, w) }", {"w": (65, 32)})
    inputs = case.inputs({})
    np.savez(tmp_path / "sample.npz", **inputs)
    built = case.build(arch="cpu", precision=DType.INT8, samples=(tmp_path,))
    assert built.templates == ["gemm"]
    inputs["x"][2, 64] = np.nan
    with built.load() as model, pytest.raises(Error, match="has a NaN or an infinity"):
        model.run(inputs)


def test_verify_holds_kernels_to_the_quantised_graph_and_reports_the_loss_apart(tmp_path, cli):
    case = Case("(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", {"w": (64, 64)}, ({"n": 40},))
    recipe, inputs = write_recipe(tmp_path, "precision: int8", case), case.inputs({"n": 400})
    inputs["x"][0, 0] = 14  # far past what calibration saw
    with (clipped := tmp_path / "clipped").open("wb") as file:
        np.savez(file, **inputs)
    loss, kernels = map(float, re.findall(r"error (\S+?),? ", cli("verify", recipe, "--input", clipped)))
    assert loss > 0.1 and kernels < 0.01

    bundle = buildsys.build(recipe, tmp_path / "bundle")
    change_ranges(tmp_path / "net.lock", lambda _: "-1.0000e-01 1.0000e-01")
    assert "quantisation loses: DIFFERS" in cli("verify", recipe, status=1)
    printed = cli("verify", recipe, "--bundle", bundle, status=1)
    assert "quantised graph: DIFFERS" in printed and "out of date" in printed


@pytest.mark.parametrize("is_the_kernels", [True, False])
def test_a_spread_rounding_passes_only_if_the_kernels_explain_the_bundle(is_the_kernels, tmp_path, cli, monkeypatch):
    def spread(graph, inputs):
        y = evaluate_graph(graph, inputs)["y"].copy()
        y[0, 0] += 0.2 * np.abs(y).max()
        return {"y": y}

    recipe = write_recipe(tmp_path, "precision: int8")
    bundle = buildsys.build(recipe, tmp_path / "bundle")
    monkeypatch.setattr("buildsys.verification.targets.evaluate_graph", spread)
    if not is_the_kernels:
        change_ranges(tmp_path / "net.lock", lambda text: re.sub(r"(?<=\.\d)\d", "0", text))
    printed = cli("verify", recipe, "--bundle", bundle, status=0 if is_the_kernels else 1)
    assert ("each kernel is right to a step" in printed) == is_the_kernels


def change_ranges(lock, change):
    pins = yaml.safe_load(lock.read_text())
    pins["ranges"]["cpu"] = {name: change(text) for name, text in pins["ranges"]["cpu"].items()}
    lock.write_text(yaml.safe_dump(pins))


@pytest.mark.parametrize("command", ["explain", "tune --budget 0", "verify"])
def test_every_command_follows_the_pinned_ranges(command, tmp_path, cli, monkeypatch):
    recipe = write_recipe(tmp_path, "precision: int8")
    buildsys.build(recipe, tmp_path / "bundle")
    monkeypatch.setattr("buildsys.passes.tensor.calibration.evaluate_samples", lambda *_: pytest.fail("it calibrated"))
    cli(*command.split(), recipe)


def test_ranges_are_pinned_until_the_samples_change(tmp_path):
    recipe, lock = write_recipe(tmp_path, "precision: int8"), tmp_path / "net.lock"
    first = buildsys.build(recipe, tmp_path / "bundle").read_bytes()
    assert buildsys.build(recipe, tmp_path / "bundle", frozen=True).read_bytes() == first

    pins = yaml.safe_load(lock.read_text())
    ranges = pins["ranges"]["cpu"]
    assert len(ranges) == 4
    ranges[min(ranges)] = "-9 9.5"
    lock.write_text(yaml.safe_dump(pins))
    assert buildsys.build(recipe, tmp_path / "bundle").read_bytes() != first
    lock.write_text(lock.read_text().replace("-9 9.5", "wide"))
    with pytest.raises(BuildError, match=r"range of .* is damaged"):
        buildsys.build(recipe, tmp_path / "bundle")

    np.savez(tmp_path / "b.npz", **NETWORK.inputs({"n": 1}))
    with pytest.raises(BuildError, match="samples"):
        buildsys.build(recipe, tmp_path / "bundle", frozen=True)
    buildsys.build(recipe, tmp_path / "bundle")
    assert "wide" not in lock.read_text()


READ_BOTH_WAYS = Case(
    """(float[n, 64, 64] x) => (float[n, 64, 40] y, float[n, 64, 40] z) {
         r = Relu(x)  y = MatMul(r, u)  t = Transpose<perm = [0, 2, 1]>(r)  z = MatMul(t, v)
       }""",
    {"u": (64, 40), "v": (64, 40)},
    ({"n": 40},),
)


@pytest.mark.parametrize(
    ("case", "other"),
    [
        (READ_BOTH_WAYS, "precision: {default: int8, rules: {match: z, precision: fp32}}"),
        (NETWORK, "precision: int8\npasses: {choose_layouts: false}"),
    ],
)
def test_a_bundle_does_not_depend_on_what_the_lock_was_made_for(case, other, tmp_path):
    def build(settings):
        recipe = write_recipe(tmp_path, settings, case)
        x = np.load(tmp_path / "a.npz")["x"]
        np.savez(tmp_path / "a.npz", x=x * np.linspace(0.1, 3, x.shape[-1], dtype="f"))  # so that channels differ
        return buildsys.build(recipe, tmp_path / "bundle").read_bytes()

    first, second = build("precision: int8"), build(other)
    assert build("precision: int8") == first
    (tmp_path / "net.lock").unlink()
    assert build(other) == second != first


@pytest.mark.parametrize("setting", ["int8", "{weights: int4}"])
def test_a_precision_that_no_layer_takes_is_told_and_loosens_nothing(setting, tmp_path, cli):
    shallow = Case("(float[n, 16] x) => (float[n, 40] y) { y = MatMul(x, w) }", {"w": (16, 40)}, ({"n": 40},))
    recipe = write_recipe(tmp_path, f"precision: {setting}", shallow)
    assert "no layer takes" in cli("build", recipe, "-o", tmp_path / "bundle")
    assert "cpu: float32" in cli("inspect", tmp_path / "bundle")
    assert "(limit 1e-04)" in cli("verify", recipe, "--bundle", tmp_path / "bundle")


def test_a_missed_accuracy_names_the_layer_and_a_rule_mends_it(tmp_path):
    """The signal that `frail` reads rides on a large constant, which it then takes away."""
    u = np.random.default_rng(0).standard_normal((64, 64), np.float32)
    case = Case(
        """(float[n, 64] x) => (float[n, 64] y) {
             a = MatMul(x, w)  b = Add(a, large)  frail = MatMul(b, u)  t = Relu(frail)  y = MatMul(t, w)
           }""",
        {"w": (64, 64), "u": u - u.mean(0), "large": np.array(300, np.float32)},
        ({"n": 9},),
    )
    recipe = write_recipe(tmp_path, "precision: {default: int8, cosine: 0.99}", case)
    with pytest.raises(BuildError, match=r"a\.npz, the output 'y' .* needs 0\.99\. .*:\n  frail: 0\.[0-8]"):
        buildsys.build(recipe, tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()
    recipe.write_text(recipe.read_text().replace("}", ", rules: {match: frail, precision: fp32}}"))
    buildsys.build(recipe, tmp_path / "bundle")


@pytest.mark.parametrize(
    ("settings", "sample", "message"),
    [
        ("precision: int8\ntarget: vulkan", None, "vulkan has no integer kernels"),
        ("precision: {weights: int4}\ntarget: ascend:a2", None, "a2 has no kernels for `weights: int4`"),
        ("precision: {default: bf16, cosine: 0.9999999}", None, "These layers lose most"),
        ("precision: int4", None, "with `precision: {weights: int4}`"),
        ("precision: {cosine: 1.5}", None, "a number from 0 to 1"),
        ("precision: int8\ntiling: {match: third, split_k: 2}", None, "split_k does not apply"),
        ("precision: int8", {"z": np.zeros(1)}, r"b\.npz does not fit: it lacks the input 'x'"),
        ("precision: int8", {"x": np.zeros((1, 16, 6, 5), "f")}, r"'x' is float32 \[1, 16, 6, 5\], not float32 \[n"),
        (
            "precision: int8",
            {"x": np.full((1, 16, 6, 6), np.nan, "f")},
            r"b\.npz: it makes .* infinite or NaN, .* input 'x'",
        ),
    ],
)
def test_what_cannot_be_done_is_refused(settings, sample, message, tmp_path):
    if sample:
        np.savez(tmp_path / "b.npz", **sample)
    with pytest.raises(BuildError, match=message):
        buildsys.build(write_recipe(tmp_path, settings), tmp_path / "bundle")


@pytest.mark.parametrize("value", [0, 1e-38])
def test_samples_that_measure_no_range_are_refused(value, tmp_path):
    recipe = write_recipe(tmp_path, "precision: int8")
    for path in tmp_path.glob("*.npz"):
        np.savez(path, x=np.full((1, 16, 6, 6), value, "f"))
    with pytest.raises(BuildError, match="zero or empty in every sample"):
        buildsys.build(recipe, tmp_path / "bundle")


def test_an_accuracy_is_not_met_by_empty_samples(tmp_path):
    recipe = write_recipe(tmp_path, "precision: {weights: int4, cosine: 0.99999}\ndims: {n: {min: 0, typical: 4}}")
    np.savez(tmp_path / "a.npz", x=np.zeros((0, 16, 6, 6), "f"))
    with pytest.raises(BuildError, match="every output is empty"):
        buildsys.build(recipe, tmp_path / "bundle")


def test_calibration_needs_samples():
    with pytest.raises(BuildError, match="under `samples`"):
        NETWORK.tiles(precision=DType.INT8)


@pytest.mark.parametrize(("bits", "least"), [(8, 0.9999), (4, 0.99)])
def test_quantised_weights_are_small_and_close_and_computed_as_defined(bits, least):
    case = Case(
        "(float[n, 1120] x) => (float[n, 23] y) { a = MatMul(x, u)  r = Relu(a)  y = MatMul(r, v) }",
        {"u": (1120, 96), "v": (96, 23)},
        ({"n": 31}, {"n": 1}, {"n": 2}),
    )
    built, defined = case.build(weight_format=f"int{bits}"), case.tiles(weight_format=f"int{bits}").source
    stored = sum(value.data.nbytes for value in defined.consumers if value.data is not None)
    assert stored == (1120 * 96 + 96 * 32) * {8: 36, 4: 21}[bits] // 32
    for level in LEVELS:
        with built.load(cpu_level=level) as model:
            for inputs in map(case.inputs, case.shapes):
                assert_close(model.run(inputs), evaluate_graph(defined, inputs))
    inputs = case.inputs(case.shapes[0])
    assert cosine(evaluate_graph(defined, inputs)["y"], case.expected(inputs)["y"]) > least


def test_residual_sums_and_pooling_stay_in_int8_unless_a_norm_follows(tmp_path):
    case = Case(
        """(float[n, 32, 9, 9] x) => (float[n, 32, 5, 5] y) {
             stem = Conv(x, f, b)  pool = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(stem)
             main = Conv(pool, g)  side = Conv(pool, h, b)  first = Add(main, side)  r = Relu(first)
             again = Conv(r, f)  second = Add(again, r)  six = Clip(second, low, high)
             last = Conv(six, g)  third = Add(last, six)  normed = InstanceNormalization(third, positive, b)
             y = Conv(normed, h)
           }""",
        dict.fromkeys("fgh", (32, 32, 1, 1))
        | {"b": (32,), "positive": (32,), "low": np.array(-1, "f"), "high": np.array(6, "f")},
        ({"n": 50},),
    )
    np.savez(tmp_path / "a.npz", **case.inputs({"n": 50}))
    options = {"precision": DType.INT8, "samples": (tmp_path,)}
    written = [sorted(str(each.dtype) for each in p.parameters if each.written) for p in gemms(case, **options)]
    assert written[:4] == [["uint8"]] * 3 + [["float32", "uint8"]]
    inputs = {"x": np.random.default_rng(5).standard_normal((3, 32, 9, 9), np.float32)}
    with case.build(**options).load() as model:
        actual = model.run(inputs)["y"]
    assert cosine(actual, case.expected(inputs)["y"]) > 0.998
    unfolded = case.tiles(**options, disabled_passes=frozenset({"fold_rounding"})).source
    assert cosine(actual, evaluate_graph(unfolded, inputs)["y"]) > 0.9999


@pytest.mark.parametrize("compiler", [None, "cc"])
def test_a_gelu_is_rounded_and_saturated_as_defined(compiler, tmp_path):
    """Its bytes come out through an identity. Some inputs are far beyond what was calibrated."""
    case = Case(
        """(float[n, 64] x, float[n, 64] extra) => (float[n, 64] y) {
             a = MatMul(x, w)  b = Add(a, extra)  g = Gelu(b)  y = MatMul(g, identity)
           }""",
        {"w": (64, 64), "identity": np.eye(64, dtype="f")},
        ({"n": 90},),
    )
    inputs = case.inputs(case.shapes[0])
    np.savez(tmp_path / "a.npz", **inputs)
    inputs["extra"][:8] = np.resize([3e9, 1e20, 70000, 9, -9, -3.1, -1e20, 2.9, 300], (8, 64))
    options = {"precision": DType.INT8, "samples": (tmp_path,)}
    built, wanted = case.build(**options, compiler=compiler), evaluate_graph(case.tiles(**options).source, inputs)["y"]
    assert any(
        "store_saturated(&" in text and "#define COARSE_ERF" in text for text in built.executable.sources.values()
    )
    for level in LEVELS:
        with built.load(cpu_level=level) as model:
            steps = np.abs(model.run(inputs)["y"] - wanted) / np.ptp(wanted, axis=0) * 255
        assert steps.max() < 1.01
        assert (steps > 0.01).mean() < 0.01
