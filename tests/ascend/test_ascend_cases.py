"""The shared table in the Ascend emulator, which also checks every access and flag."""

import pytest

from buildsys.ir.dtypes import DType
from tests.cases import CASES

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
