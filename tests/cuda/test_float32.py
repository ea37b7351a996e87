"""Float32 GEMMs on the tensor cores."""

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.recipe.options import TilingRule
from tests.cases import CASES, each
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


def test_each_row_keeps_it_too_however_far_below_the_norms_epsilon():
    case = layer()
    inputs = {"x": case.inputs({"rows": 21})["x"] * np.logspace(-20, 0, 21, dtype="f")[:, None]}
    with build(case, precision=None).load() as model:
        got, wanted = model.run(inputs)["y"], case.expected(inputs)["y"]
    assert (np.abs(got - wanted).max(1) < 1e-5 * np.abs(wanted).max(1)).all()


def test_what_has_no_bound_or_feeds_a_logarithm_or_has_a_rule_is_not_split():
    assert operand_types(layer(before="n = Relu(x)")) == [DType.FLOAT32]
    assert operand_types(layer(after="q = Mul(p, p)  y = Log(q)")) == [DType.FLOAT32]
    assert operand_types(layer(), tiling=(TilingRule("p", TileRequest(m=32)),)) == [DType.FLOAT32]


@pytest.mark.parametrize("arch", [HOPPER, AMPERE])
@pytest.mark.parametrize("name", ["matmul_with_prologue_and_odd_sizes", "batched_matmul_of_two_inputs", "convolutions"])
def test_tf32_multiplies_on_the_tensor_cores(name, arch):
    template = "warpgroup_gemm" if arch == HOPPER else "warp_gemm"
    built = build(CASES[name], DType.TFLOAT32, template, arch=arch)
    assert template in built.templates
    CASES[name].check(built)


@pytest.mark.parametrize("arch", [HOPPER, AMPERE])
def test_tf32_has_float32s_range_and_ten_bits_of_fraction(arch):
    case = layer(before="n = Identity(x)")
    inputs = {"x": case.inputs({"rows": 256})["x"] * np.float32(1e20)}
    with build(case, DType.TFLOAT32, arch=arch).load() as model:
        got, wanted = model.run(inputs)["y"], case.expected(inputs)["y"]
    errors = np.abs(got - wanted).max(0) / np.abs(wanted).max(0)
    assert errors.min() > 1e-5 and errors.max() < 2e-3


def test_under_tf32_attention_takes_fp16_only_where_its_operands_fit():
    def attention_type(before):
        body = "k = Transpose(n)  s = MatMul(n, k)  p = Softmax(s)  y = MatMul(p, n)"
        case = Case(f"(float[70, 64] x) => (float[70, 64] y) {{ {before}  {body} }}", {"positive": (64,)})
        case.check(build(case, DType.TFLOAT32))
        return case.tiles(arch=HOPPER, precision=DType.TFLOAT32).groups[-1].program.operand_type

    assert attention_type("n = LayerNormalization(x, positive)") is DType.FLOAT16
    assert attention_type("n = Relu(x)") is DType.FLOAT32


def test_tf32_spares_what_feeds_a_logarithm_and_is_float32_on_other_targets():
    groups = layer("n = Relu(x)", "q = Mul(p, p)  y = Log(q)").tiles(arch=HOPPER, precision=DType.TFLOAT32).groups
    assert not any(group.program.is_tf32 for group in groups)
    built = layer().build(arch="cpu", precision=DType.TFLOAT32)
    assert built.executable.precision == "float32"
    layer().check(built)
