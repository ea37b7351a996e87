"""What quantisation loses is reported apart from the kernels' errors, and a recipe can limit it."""

import numpy as np
import onnx
import pytest

import buildsys
from buildsys.errors import BuildError, CheckFailed
from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.recipe.loader import load_recipe
from buildsys.verification.targets import Verification
from tests.cases import each
from tests.support import Case

# All logits are close to one large bias, so the cosine is high whatever becomes of their order.
CLASSIFIER = Case(
    "(float[n, 64] x) => (float[n, 200] logits) { a = MatMul(x, w)  logits = Add(a, bias) }",
    {"w": (64, 200), "bias": np.float32([100])},
    each("n", 200),
)
RUNNING_SUM = Case(
    """(float[1, 64] x, float[1, 64] before) => (float[1, 32] y, float[1, 64] after) {
         a = MatMul(x, u)  after = Add(a, before)  y = MatMul(after, v)
       }""",
    {"u": (64, 64), "v": (64, 32)},
)


def recipe_of(case, folder, text, samples):
    onnx.save(case.model(), folder / "model.onnx")
    for number, sample in enumerate(samples):
        np.savez(folder / f"{number}.npz", **sample)
    (path := folder / "recipe.yaml").write_text(f"model: model.onnx\nsamples: '*.npz'\n{text}\n")
    return path


def verify(recipe):
    Verification(load_recipe(recipe), (), emulate=False).check(None, None)


def test_verify_tells_the_loss_from_kernel_errors_and_counts_changed_answers(tmp_path, capsys):
    verify(recipe_of(CLASSIFIER, tmp_path, "precision: {weights: int4}", [CLASSIFIER.inputs({"n": 200})]))
    loss, kernels = capsys.readouterr().out.split("against its quantised graph")
    assert "cosine 1.000000" in loss and "(limit 1e-04)" in kernels
    assert 60 < float(loss.split("top-1 agreement with the original model ")[1].split("%")[0]) < 95


def test_a_recipe_can_demand_an_agreement(tmp_path):
    samples = [CLASSIFIER.inputs({"n": 200})]
    recipe = recipe_of(CLASSIFIER, tmp_path, "precision: {weights: int4, cosine: 0.9999, agreement: 0.96}", samples)
    with pytest.raises(BuildError, match=r"keeps fp32's top answer in 1\d\d of 200 rows.* needs a share of 0\.96"):
        buildsys.build(recipe, tmp_path / "bundle")
    lossy = buildsys.build(recipe_of(CLASSIFIER, tmp_path, "precision: {weights: int4}", samples), tmp_path / "bundle")
    recipe = recipe_of(CLASSIFIER, tmp_path, "precision: {weights: int8, agreement: 0.96}", samples)
    verify(recipe)
    with pytest.raises(CheckFailed):
        Verification(load_recipe(recipe), (), emulate=False).check(None, lossy)


def test_a_model_with_state_is_calibrated_on_runs_in_a_row(tmp_path, capsys):
    # The state grows to four times the first run's, which would be clipped if each sample started afresh.
    samples = [{"x": RUNNING_SUM.inputs({})["x"]}] * 4
    verify(
        recipe_of(RUNNING_SUM, tmp_path, "state: {after: before}\nprecision: {default: int8, cosine: 0.999}", samples)
    )
    assert "what quantisation loses: matches" in capsys.readouterr().out


def test_samples_keep_the_weights_of_large_activations_closer(tmp_path):
    inputs = CLASSIFIER.inputs({"n": 200})
    inputs["x"][:, ::16] *= 20
    np.savez(tmp_path / "a.npz", **inputs)
    np.savez(tmp_path / "b.npz", x=np.full_like(inputs["x"], np.inf))  # Samples are for `verify` too.
    graphs = (
        CLASSIFIER.tiles(weight_format="int4", precision=DType.FLOAT32, samples=x).source for x in ((), (tmp_path,))
    )
    plain, weighted = (
        np.std(evaluate_graph(x, inputs)["logits"] - CLASSIFIER.expected(inputs)["logits"]) for x in graphs
    )
    assert weighted < 0.6 * plain


def test_verify_holds_the_loss_to_the_recipes_own_cosine(tmp_path, capsys):
    # One huge weight in each block leaves the rest no bits, and its input is zero.
    weights = np.random.default_rng(0).normal(size=(64, 32)).astype("f")
    weights[::32] = 20
    case = Case("(float[n, 64] x) => (float[n, 32] y) { y = MatMul(x, w) }", {"w": weights}, each("n", 50))
    x = case.inputs({"n": 50})["x"]
    x[:, ::32] = 0
    with pytest.raises(CheckFailed):
        verify(recipe_of(case, tmp_path, "precision: {weights: int4}", [{"x": x}]))
    verify(recipe_of(case, tmp_path, "precision: {weights: int4, cosine: 0.8}", [{"x": x}]))
    assert "(limit 0.8)" in capsys.readouterr().out
