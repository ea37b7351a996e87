"""`verify` of a quantised bundle that generates."""

import pytest

import buildsys
from buildsys.errors import CheckFailed
from buildsys.recipe.loader import load_recipe
from buildsys.verification.targets import GeneratorVerification
from tests.cases import number
from tests.generation.decoders import DEPTH, POISON, decoder, write_recipe


def without_poison():
    case = decoder(layers=1)
    case.weights["words"][POISON] = 1
    return case


def verify(recipe, bundle=None):
    GeneratorVerification(load_recipe(recipe).entries[0], None, (), emulate=False).check(None, bundle)


@pytest.mark.parametrize("dims", ["{past: {max: 255}}", "{batch: {max: 2}, seq: {max: 48}, past: {max: 255}}"])
def test_the_loss_is_reported_apart_from_the_kernels_errors(dims, tmp_path, capsys):
    verify(write_recipe(tmp_path, without_poison(), "precision: {weights: int4}", dims))
    loss, kernels = capsys.readouterr().out.split("against its quantised graph: matches")
    assert "top-1 agreement with the original model" in loss and "(limit 1e-04)" in kernels


def test_an_error_that_is_smaller_than_the_loss_fails(tmp_path):
    case, wrong = without_poison(), without_poison()
    wrong.weights["scale"] = number(1.02 * DEPTH**-0.5)
    bundle = buildsys.build(write_recipe(tmp_path, wrong, "precision: {weights: int8}"), tmp_path / "b", lock=False)
    with pytest.raises(CheckFailed):
        verify(write_recipe(tmp_path, case, "precision: {weights: int8}"), bundle)


def test_a_setting_that_no_layer_takes_loosens_no_limit(tmp_path, capsys):
    rule = "rules: [{match: '*', precision: fp32}]"
    verify(write_recipe(tmp_path, without_poison(), f"precision: {{weights: int4, {rule}}}"))
    assert "(limit 1e-04)" in capsys.readouterr().out
