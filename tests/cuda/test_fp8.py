"""GEMMs in E4M3 on the tensor cores: beside their definition, the original model, and files with fp8 pairs."""

import ml_dtypes
import numpy as np
import pytest

from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import to_fp8
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.running.comparison import coarsest_type
from tests.cases import each, number
from tests.compiler.quantised_files import formats
from tests.cuda.devices import HOPPER, build, source_of
from tests.cuda.graphs import convolution
from tests.cuda.test_int8 import cosine
from tests.support import Case, assert_close

ADA = "cuda:sm_89"
BLOCK = Case(
    """(float[n, 96] x) => (float[n, 48] y) {
         normed = LayerNormalization(x, positive)  a = MatMul(normed, u)  g = Gelu(a)  y = MatMul(g, v)
       }""",
    {"positive": (96,), "u": (96, 128), "v": (128, 48)},
    each("n", 140, 1),
)


def fp8_gemms(graph):
    return sum(getattr(node, "is_fp8", False) for node in graph.nodes)


def pairs(is_stored):
    """As TensorRT Model Optimizer writes them: with the weights in fp8, or in floats with a pair of their own."""
    random, zero = np.random.default_rng(0), np.zeros((), ml_dtypes.float8_e4m3fn)
    weights = {"s": number(0.005), "t": random.uniform(0.01, 0.02, 40).astype("f"), "z": zero, "zs": zero.repeat(40)}
    weights["w"] = random.normal(0, 30 if is_stored else 1, (64, 40)).astype(zero.dtype if is_stored else "f")
    text = f"""(float[n, 64] x) => (float[n, 40] y) {{
        q = QuantizeLinear(x, s, z)  a = DequantizeLinear(q, s, z)
        {"" if is_stored else "r = QuantizeLinear<axis = 1>(w, t, zs)"}
        b = DequantizeLinear<axis = 1>({"w" if is_stored else "r"}, t, zs)  y = MatMul(a, b)
    }}"""
    return Case(text, weights, each("n", 70, 1), opset=21)


@pytest.mark.parametrize(("arch", "has_samples"), [(HOPPER, True), (ADA, False)])
def test_fp8_is_computed_as_defined_and_is_close(arch, has_samples, tmp_path):
    np.savez(tmp_path / "a.npz", **(inputs := BLOCK.inputs(BLOCK.shapes[0])))
    built = build(BLOCK, DType.FLOAT8, arch=arch, settings={"samples": (tmp_path,) * has_samples})
    assert fp8_gemms(built.graph) == 2 and len(built.templates) == (3 if has_samples else 4)
    with built.load() as model:
        actual = model.run(inputs)["y"]
        inputs["x"][3, 5] = np.inf
        spoilt = model.run(inputs)["y"]
    assert np.isnan(spoilt[3]).all() and np.array_equal(spoilt[4:], actual[4:])
    inputs = BLOCK.inputs(BLOCK.shapes[0])
    assert cosine(actual, evaluate_graph(built.graph, inputs)["y"]) > 0.9999
    assert cosine(actual, BLOCK.expected(inputs)["y"]) > 0.998


def test_fp8_results_leave_by_tma():
    text = """(float[n, 64] x) => (uint8[n, 128] y) {
        a = MatMul(x, u)  q = QuantizeLinear(a, s, z)  y = BitCast<to = 2>(q)
    }"""
    weights = {"u": np.eye(64, 128, dtype="f"), "s": number(2**-8), "z": np.zeros((), ml_dtypes.float8_e4m3fn)}
    case = Case(text, weights, each("n", 130), opset=26)
    built = build(case, DType.FLOAT16, "warpgroup_gemm", posts=1)
    x = case.inputs(case.shapes[0])["x"].astype("e").astype("f")
    with built.load() as model:
        assert np.array_equal(model.run({"x": x})["y"][:, :64], to_fp8(x * 256))


def test_a_convolution_needs_samples(tmp_path):
    case = convolution(32, (6, 5), 16, (3, 3), "pads = [1, 1, 1, 1]")
    np.savez(tmp_path / "a.npz", **(inputs := case.inputs(case.shapes[1])))
    assert not fp8_gemms(case.tiles(arch=HOPPER, precision=DType.FLOAT8).source)
    built = build(case, DType.FLOAT8, settings={"samples": (tmp_path,)})
    with built.load() as model:
        assert fp8_gemms(built.graph) and cosine(model.run(inputs)["y"], case.expected(inputs)["y"]) > 0.998


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_files_pairs_run_on_the_tensor_cores(is_stored):
    case = pairs(is_stored)
    built, inputs = build(case, None), case.inputs(case.shapes[0])
    assert fp8_gemms(built.graph) == 1 and "to_fp8" in source_of(built, "generic")
    with built.load() as model:
        # Hopper adds fp8 products with about 14 bits.
        assert_close(model.run(inputs), case.expected(inputs), "float16")
    assert_close(evaluate_graph(built.graph, inputs), case.expected(inputs))


def test_a_files_fp8_activations_are_held_to_the_tolerance_of_fp8():
    assert coarsest_type(pairs(True).graph(), None) is DType.FLOAT8
    assert coarsest_type(BLOCK.graph(), None) is DType.FLOAT32


def test_other_targets_keep_the_weights_of_a_file_and_refuse_the_precision():
    case = pairs(True)
    assert formats(case.tiles().source) == [("fp8", 64)]
    case.check(case.build())
    with pytest.raises(BuildError, match="has no fp8 tensor cores"):
        BLOCK.tiles(arch="cuda:sm_80", precision=DType.FLOAT8)
