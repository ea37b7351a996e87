"""The shared table in the Ascend emulator, which also checks every access and flag."""

import pytest

from buildsys.ir.dtypes import DType
from tests.cases import CASES, each
from tests.support import Case

MODELS = ("residual_network", "attention_masked_by_the_lowest_float")


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    CASES[name].check(CASES[name].build(arch="ascend:a2"))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("chip", "precision"), [("a3", DType.FLOAT16), ("a5", DType.FLOAT16), ("a2", DType.BFLOAT16)])
def test_narrow_precisions(name, chip, precision):
    built = CASES[name].build(arch=f"ascend:{chip}", precision=precision)
    assert set(built.templates) == {"cube", "vector"}
    CASES[name].check(built)


@pytest.mark.parametrize("stride", [1, 3])
def test_a_convolution_of_images_whose_width_is_dynamic(stride):
    """The output's width is a sum, which the index algebra cannot divide out of a count of pixels."""
    call = f"Conv<pads = [2, 2, 2, 2], strides = [{stride}, {stride}]>"
    text = f"(float[2, 6, 7, n] x) => (float[a, b, c, d] y) {{ y = {call}(x, w) }}"
    case = Case(text, {"w": (16, 6, 4, 4)}, each("n", 8, 1, 21))
    case.check(case.build(arch="ascend:a3"))


def test_a_scalar_input_meets_a_value_that_varies_only_along_the_columns():
    text = "(float[5, 40] x, float[40] c, float[1] s) => (float[5, 40] y) { e = Exp(x)  m = Max(c, s)  y = Add(e, m) }"
    Case(text).check(Case(text).build(arch="ascend:a2"))
