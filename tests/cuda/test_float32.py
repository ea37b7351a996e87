"""Float32 GEMMs on the tensor cores."""

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.recipe.options import TilingRule
from tests.cases import each
from tests.cuda.devices import AMPERE, HOPPER, build
from tests.support import Case


def layer(before="n = LayerNormalization(x, positive)", after="y = Identity(p)"):
    """Its columns' weights differ by twelve orders of magnitude."""
    weights = np.random.default_rng(0).standard_normal((256, 128)) * np.logspace(-6, 6, 128)
    text = f"(float[rows, 256] x) => (float[rows, 128] y) {{ {before}  p = MatMul(n, w)  {after} }}"
    return Case(text, {"positive": (256,), "w": weights.astype(np.float32)}, each("rows", 256))


def operand_types(case, **options):
    groups = case.tiles(arch=HOPPER, **options).groups
    return [group.program.operand_type for group in groups if group.program.kind == "contract"]


@pytest.mark.parametrize("arch", [HOPPER, AMPERE])
def test_each_column_keeps_float32s_accuracy(arch):
    case = layer()
    assert operand_types(case) == [DType.FLOAT16]
    inputs = case.inputs({"rows": 70})
    inputs["x"][3, 5] = np.inf
    with build(case, precision=None, arch=arch).load() as model:
        got, wanted = model.run(inputs)["y"], case.expected(inputs)["y"]
    np.testing.assert_array_equal(np.isnan(got), np.isnan(wanted))
    assert (np.nanmax(np.abs(got - wanted), 0) < 3e-6 * np.nanmax(np.abs(wanted), 0)).all()


def test_what_has_no_bound_or_feeds_a_logarithm_or_has_a_rule_is_not_split():
    assert operand_types(layer(before="n = Relu(x)")) == [DType.FLOAT32]
    assert operand_types(layer(after="q = Mul(p, p)  y = Log(q)")) == [DType.FLOAT32]
    assert operand_types(layer(), tiling=(TilingRule("p", TileRequest(m=32)),)) == [DType.FLOAT32]
