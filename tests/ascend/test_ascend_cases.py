"""The shared table in the Ascend emulator, which also checks every access and flag."""

import re

import numpy as np
import onnx
import pytest

from buildsys.ir.dtypes import DType
from tests.cases import CASES, each
from tests.support import Case, assert_close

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


def test_rows_that_overlap_in_memory():
    pooling = "y = MaxPool<kernel_shape = [5]>(x)"
    frames = "y = STFT(x, step, window)"
    for case in (
        Case(f"(float[1, 1, 90] x) => (float[a, b, c] y) {{ {pooling} }}"),
        Case(f"(float[1, 90, 1] x) => (float[a, b, c, d] y) {{ {frames} }}", {"step": np.array(4), "window": (16,)}),
    ):
        case.check(case.build(arch="ascend:a2"))


def test_a_flag_of_the_scalar_unit_is_held_across_a_row_expansion():
    """The cast's flag is set before the maximum is expanded, and awaited after it."""
    nodes = "m = Cast<to = 1>(on)  top = ReduceMax(x, last)  y = Sub(m, top)"
    case = Case(f"(float[9, 70] x, bool[9, 70] on) => (float[9, 70] y) {{ {nodes} }}", {"last": np.array([1])})
    case.check(case.build(arch="ascend:a2"))


@pytest.mark.parametrize("transposed", [0, 1])
def test_rows_too_far_apart_for_one_load(transposed):
    shape = "n, depth" if transposed else "depth, n"
    text = f"(float[m, depth] a, float[{shape}] b) => (float[m, n] y) {{ y = Gemm<transB = {transposed}>(a, b) }}"
    far = {"m": 2, "depth": 65540, "n": 18} if transposed else {"m": 1, "depth": 18, "n": 65540}
    case = Case(text, shapes=({"m": 3, "depth": 20, "n": 5}, far))
    case.check(case.build(arch="ascend:a2"))


@pytest.mark.parametrize("name", ["bool", "uint8", "uint32", "uint64"])
def test_no_float_is_cast_to_or_from_an_unsigned_type(name):
    number = onnx.TensorProto.DataType.Value(name.upper())
    case = Case(
        f"({name}[3] x, float[3] f) => (float[3] y, {name}[3] z) {{ y = Cast<to = 1>(x)  z = Cast<to = {number}>(f) }}"
    )
    built, largest = case.build(arch="ascend:a2"), 1 if name == "bool" else np.iinfo(name).max
    kernels = "".join(text for file, text in built.executable.sources.items() if file.endswith(".cpp"))
    assert not re.search(r"\((float|uint\d+_t)\)v\d", kernels)
    inputs = {"x": np.array([0, 1, largest], name), "f": np.array([0, 1.5, largest * 0.75], np.float32)}
    with built.load() as model:
        np.testing.assert_equal(model.run(inputs), case.expected(inputs))


@pytest.mark.parametrize("function", ["Abs", "Exp", "Log", "Sqrt"])
def test_the_scalar_unit_has_the_functions_that_a_recomputed_convolution_needs(function):
    """Outputs that only a padded tap carries the NaN to are computed again, with `f` inlined if it is cheap."""
    case = Case(
        f"""(float[2, 16, 200] x) => (float[a, b, c] y) {{
              f = {function}(x)  y = ConvTranspose<strides = [2], pads = [0, 380]>(f, w)
            }}""",
        {"w": (16, 2, 3)},
    )
    x = case.inputs({})["x"]
    inputs = {"x": np.exp(x * 3) if function in ("Log", "Sqrt") else x}
    inputs["x"][:, 1, ::3] = np.nan
    with case.build(arch="ascend:a5").load() as model:
        assert_close(model.run(inputs), case.expected(inputs))
