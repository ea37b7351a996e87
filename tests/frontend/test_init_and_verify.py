import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from buildsys import onnx_backend
from buildsys.commands.main import cli
from buildsys.frontend import import_model
from buildsys.frontend.reference import Reference
from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import Interface
from buildsys.running.comparison import coarsest_type, compare
from buildsys.running.samples import generate_samples
from buildsys.verification.attention_lengths import with_true_lengths
from tests.frontend.models import floats, imported, parse
from tests.support import assert_close

EMBEDDING = """(int64[batch,"two: words"] ids, int64[batch,"two: words"] mask) => (float[batch,?] y) {
    e = Gather(table, ids) m = Cast<to=1>(mask) y = Mul(e, m) }"""


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def recipe(tmp_path):
    onnx.save(parse(EMBEDDING, table=floats(5)), tmp_path / "my né.onnx")
    path = tmp_path / "recipes" / "net.yaml"
    assert run("init", tmp_path / "my né.onnx", "-o", path).exit_code == 0
    return path


def test_init_writes_a_recipe_that_loads_and_replaces_nothing(recipe):
    options = load_recipe(recipe)
    assert options.model.is_file()
    assert list(options.interface.dims) == ["batch", "two: words"]
    again = run("init", options.model, "-o", recipe)
    assert (again.exit_code, "--force" in again.output) == (2, True)


@pytest.mark.parametrize("reference", ["ONNX Runtime", "reference evaluator"])
def test_verify_generates_inputs_and_says_so(recipe, monkeypatch, reference):
    if reference != "ONNX Runtime":
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = run("verify", recipe)
    assert result.exit_code == 0
    assert all(words in result.output for words in (reference, "generated inputs", "cpu: matches", "batch=3"))


def test_verify_follows_the_recipes_inputs_and_outputs(recipe):
    recipe.write_text("model: ../my né.onnx\noutputs: [e]\ninputs: {ids: [2, n], mask: [2, n]}")
    result = run("verify", recipe)
    assert (result.exit_code, " e " in result.output) == (0, True)


def test_verify_fails_a_bundle_of_other_weights(recipe, tmp_path):
    assert run("build", recipe, "-o", tmp_path / "old.bundle").exit_code == 0
    onnx.save(parse(EMBEDDING, table=floats(5) * np.float32(1.001)), tmp_path / "my né.onnx")
    result = run("verify", recipe, "--bundle", tmp_path / "old.bundle")
    assert (result.exit_code, "out of date" in result.output) == (1, True)


def test_the_reference_does_not_saturate_integer_gemms(tmp_path):
    text = "(uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, w, zero, origin) }"
    model = parse(text, w=np.full((64, 16), 127, np.int8), zero=np.uint8(0), origin=np.int8(0))
    onnx.save(model, tmp_path / "net.onnx")
    result = Reference(tmp_path / "net.onnx", Interface()).run({"x": np.full((4, 64), 255, np.uint8)})
    assert (result["y"] == 255 * 127 * 64).all()


def test_a_missing_bundle_is_an_error_even_without_its_device(recipe, tmp_path):
    (tmp_path / "ascend.yaml").write_text(f"extends: {recipe}\ntargets: [ascend:a2]")
    result = run("verify", tmp_path / "ascend.yaml", "--bundle", tmp_path / "nothing.bundle")
    assert (result.exit_code, "nothing.bundle" in result.output) == (2, True)


def test_verify_names_bad_input(recipe, tmp_path):
    np.savez(tmp_path / "in.npz", ids=np.full((1, 2), 0.5), mask=np.ones((1, 2), np.int64))
    for options, message in [
        (("--input", tmp_path / "in.npz"), "'ids' is int64, which cannot hold the value 0.5"),
        (("--input", recipe), "not a .npz"),
        (("--target", "cuda"), "no target 'cuda'"),
    ]:
        result = run("verify", recipe, *options)
        assert (result.exit_code, message in result.output) == (2, True)


def test_generated_inputs_meet_the_graphs_requirements():
    model = parse(
        "(int64[b,n] ids) => (float[?,?,?] y) { e = Gather(table, ids) y = Reshape(e, s) }",
        table=floats(5),
        s=[0, -1, 6],
    )
    samples = [sample.inputs["ids"] for sample in generate_samples(imported(model))]
    assert len(samples) == 3
    assert all(ids.shape[1] % 6 == 0 and ids.max() == 4 for ids in samples)


@pytest.mark.parametrize(
    ("actual", "precision", "agrees"),
    [
        ([100.009, 1, np.inf], DType.FLOAT32, True),
        ([100, 1.02, np.inf], DType.FLOAT32, False),
        ([100, 1.02, np.inf], DType.FLOAT16, True),
        ([100, np.nan, np.inf], DType.FLOAT16, False),
        ([100, 1, -np.inf], DType.FLOAT16, False),
        ([100, 1], DType.FLOAT16, False),
    ],
)
def test_the_comparison_has_its_stated_limits(actual, precision, agrees):
    assert compare(np.float32(actual), np.float32([100, 1, np.inf]), precision).agrees == agrees


@pytest.mark.parametrize(
    ("body", "coarsest"),
    [
        ("q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", DType.INT8),
        ("q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) y = Mul(x, d)", DType.FLOAT32),
        ("h = Cast<to=10>(x) y = Cast<to=1>(h)", DType.FLOAT16),
    ],
)
def test_only_quantised_activations_loosen_the_limits(body, coarsest):
    model = parse(f"(float[2] x) => (float[2] y) {{ {body} }}", s=np.float32(0.1), w=floats(2))
    assert coarsest_type(imported(model), None) is coarsest


def test_the_backend_builds_again_when_a_bound_operand_changes():
    x, node = floats(2, 3), onnx.helper.make_node("Neg", ["x"], ["y"])
    prepared = onnx_backend.prepare(parse("(float[2,3] x, int64[1] a) => (float[?,?,?] y) { y = Unsqueeze(x, a) }"))
    assert [prepared.run([x, np.array([axis])])["y"].shape for axis in (0, 2)] == [(1, 2, 3), (2, 3, 1)]
    np.testing.assert_array_equal(onnx_backend.run_node(node, [x])[0], -x)
    assert onnx_backend.supports_device("CPU")


def test_an_operator_that_onnx_runtime_has_only_for_gpus_is_checked_in_numpy(tmp_path):
    model = parse("(float[2, 3, 8] x) => (float[2, 3, 4] y) { y = com.microsoft.BiasSplitGelu(x, b) }", b=floats(8))
    onnx.save(model, tmp_path / "model.onnx")
    (tmp_path / "recipe.yaml").write_text("model: model.onnx")
    output = run("verify", tmp_path / "recipe.yaml").output
    assert "not how its operators were read" in output and "cpu: matches" in output


def initialised(folder, text, opset=20, **initializers):
    onnx.save(parse(text, opset, **initializers), folder / "net.onnx")
    assert "build it with" in run("init", folder / "net.onnx", "-o", folder / "net.yaml").output
    return folder / "net.yaml"


@pytest.mark.parametrize(("label", "most"), [("other", 8), ("s", None)])
def test_init_limits_only_what_the_graph_does_and_names_the_node(tmp_path, label, most):
    text = f"""(float[s] x, float[{label}] z) => (float[] y, float[] w) {{
        n = Shape(x)  p = Slice(table, start, n)  y = Add(x, p)  w = Relu(z) }}"""
    path = initialised(tmp_path, text, table=floats(8), start=[0])
    assert load_recipe(path).interface.dims["s"].max == most
    assert ("for the node 'y'" in path.read_text()) == bool(most)


def test_inits_ranges_leave_a_namesake_that_the_graph_fixes(tmp_path):
    recipe = load_recipe(initialised(tmp_path, "(float[d, d] x) => (float[] y) { y = MatMul(x, w) }", w=floats(4, 3)))
    rows, width = import_model(recipe.model, recipe.interface).inputs[0].shape
    assert (str(rows), width) == ("d", 4)


def test_verify_takes_random_numbers_on_trust_and_checks_the_rest(tmp_path):
    text = """(float[n] x) => (float[] y, seq(float[]) both) {
        a = Mul(x, w)  noise = RandomNormalLike(a)  y = Add(a, noise)  both = SequenceConstruct(a, y) }"""
    recipe = initialised(tmp_path, text, w=floats(1))
    assert run("build", recipe, "-o", tmp_path / "old.bundle").exit_code == 0
    result = run("verify", recipe, "--bundle", tmp_path / "old.bundle")
    assert (result.exit_code, "what RandomNormalLike computes was not compared" in result.output) == (0, True)
    onnx.save(parse(text, w=floats(1) * 2), tmp_path / "net.onnx")
    assert run("verify", recipe, "--bundle", tmp_path / "old.bundle").exit_code == 1


def test_verify_takes_a_sequence_among_the_recipes_outputs(tmp_path):
    recipe = initialised(
        tmp_path, "(float[n] x) => (float[] y, seq(float[]) s) { y = Neg(x)  s = SequenceConstruct(y) }"
    )
    recipe.write_text("model: net.onnx\noutputs: [s]")
    assert run("verify", recipe).exit_code == 0


def test_generated_lengths_are_those_of_the_attention(tmp_path):
    text = """(float[b, s, 64] q, float[b, 1, p, 16] k, float[b, 1, p, 16] v, int32[b] lasts, int32 all) => (float[] y)
        { y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>
            (q, , , k, v, lasts, all) }"""
    onnx.save(model := parse(text), path := tmp_path / "net.onnx")
    graph, reference = imported(model, s=(1, 9, 3), p=(0, 9, 4)), Reference(path, Interface())
    for sample in with_true_lengths(generate_samples(graph), path, Interface()):
        assert_close(evaluate_graph(graph, sample.inputs), reference.run(sample.inputs))


ROTARY = "(float[b, 2, n, 8] x, int64[{}] p) => (float[] y) {{ y = com.microsoft.RotaryEmbedding(x, p, table, table) }}"


@pytest.mark.parametrize(
    "text",
    [
        "(float[b, 3] x, float[b, 3] h) => (float[] y) { y = Concat<axis = 1>(x, h) }",
        "(float[n, 3] x, int64[k] parts) => (seq(float[]) y) { y = SplitToSequence(x, parts) }",
        "(float[n, 3] x, int64[3] parts) => (seq(float[]) y) { y = SplitToSequence(x, parts) }",
        "(float[2, n] x, int64[2] parts) => (float[] y, float[] z) { y, z = Split<axis = 1>(x, parts) }",
        ROTARY.format("b, n"),
        ROTARY.format(1),
    ],
)
def test_generated_inputs_are_valid(tmp_path, text):
    result = run("verify", initialised(tmp_path, text, h=floats(1, 3), table=floats(16, 4)))
    assert (result.exit_code, result.output.count(" ok ") > 1) == (0, True), result.output


def test_verify_asks_for_samples_when_the_reference_refuses_its_own(tmp_path):
    # ONNX Runtime needs a ratio below 1, and generated integers are 1 to 3.
    text = "(float[n] x, int64 k) => (float[] y) { r = Cast<to = 1>(k)  y = Dropout(x, r) }"
    result = run("verify", initialised(tmp_path, text))
    assert result.exit_code == 2
    assert all(words in result.output for words in ("refuses the generated inputs", "`samples`", "--input"))


def test_init_and_build_say_which_defaults_can_be_fed(tmp_path, caplog):
    caplog.set_level("INFO", "buildsys")
    text = "(float[n, 3] x, float[3] h, int64[1] ax) => (float[] y) { s = Add(x, h)  y = Unsqueeze(s, ax) }"
    recipe = initialised(tmp_path, text, h=floats(3), ax=[1])
    line = "The input 'ax' is fixed at its default and cannot be fed, for the node 'y' (Unsqueeze): axes must be known"
    assert "# Optional inputs, which have defaults: h\n" in recipe.read_text() and line in recipe.read_text()
    assert run("build", recipe, "-o", tmp_path / "net.bundle").exit_code == 0 and line in caplog.text
