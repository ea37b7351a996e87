"""A quantised file's weights stay as it has them."""

from dataclasses import replace

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.ir.weight_formats import WEIGHT_FORMATS
from buildsys.passes.tensor.weight_rounding import rounded
from tests.cases import each, integers
from tests.compiler import quantised_files as files
from tests.compiler.quantised_files import formats, stored_bytes
from tests.compiler.test_quantized import LEVELS
from tests.support import Case, assert_close

# Each with the formats of its GEMMs, and the most bytes that it may store.
FILES = {
    "4 bits": (files.n_bits(1120, 40, 9, 1), [("int4", 32)], 1120 * 48 * 20 // 32 + 160),
    "zero points": (files.n_bits(576, 70, 9, 2, block=128, zeros="packed"), [("int4", 64)], 576 * 80 * 37 // 64 + 280),
    "2 bits": (files.n_bits(96, 16, 7, 1, bits=2, block=16, zeros="packed"), [("int2", 16)], 96 * 9 + 64),
    "8 bits": (files.n_bits(256, 24, 7, 1, bits=8, block=256), [("int8", 128)], 264 * 32 + 96),
    "float zeros": (files.n_bits(64, 32, 7, 1, zeros="float"), [("int4", 32)], 48 * 32 + 128),
    "merged": (files.three_heads(64, 5), [("int4", 32), ("int8", 32)], 42 * 64 + 72 * 32),
    "tied": (files.tied(64, 48, 5, 1), [("int4", 32)], 42 * 48),
    "blocked pairs": (files.dequantised(64, 32, 5, 1, block=32), [("int4", 32)], 42 * 32 + 50 * 80),
    "by column": (files.dequantised(64, 32, 5), [("int8", 64)], 69 * 32 + 50 * 80),
    "nf4": (files.bitsandbytes(128, 32, 5, 1), [("nf4", 64)], 72 * 32 + 64),
    "fp4": (files.bitsandbytes(96, 32, 5, kind=0), [("fp4", 32)], 60 * 32 + 64),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_keeps_its_weights_in_every_layout(name):
    case, kept, most = FILES[name]
    inputs = case.inputs(case.shapes[0])
    graphs = [case.tiles(arch=arch).source for arch in ("cpu", "cuda:sm_80")]
    assert stored_bytes(graphs[0]) <= most
    for graph in graphs:
        assert formats(graph) == kept
        assert_close(evaluate_graph(graph, inputs), case.expected(inputs))


@pytest.mark.parametrize("name", ["zero points", "2 bits", "8 bits", "float zeros", "tied", "nf4"])
def test_the_cpu_computes_what_the_file_says(name):
    case = FILES[name][0]
    case.check(case.build())


@pytest.mark.parametrize(
    "options", [{"bits": 4, "zeros": "packed"}, {"bits": 8, "block": 64}, {"bits": 2, "block": 16}], ids=str
)
def test_activations_are_rounded_where_the_file_allows(options):
    case = files.n_bits(192, 88, 11, 1, level=4, **options)
    exact, built = files.n_bits(192, 88, 11, 1, **options), case.build(every_level=options["bits"] == 8)
    for level in LEVELS if options["bits"] == 8 else [None]:
        with built.load(**{"cpu_level": level} if level else {}) as model:
            for inputs in map(case.inputs, case.shapes):
                # Blocks whose largest value is 127 round to themselves.
                inputs["x"] = np.clip(np.rint(inputs["x"] * 40), -127, 127)
                inputs["x"][:, ::16] = 127
                assert_close(model.run(inputs), exact.expected(inputs))
            inputs = case.inputs(case.shapes[0])
            inputs["x"][3, 70] = np.nan
            assert_close(model.run(inputs), exact.expected(inputs), "bfloat16")


def test_a_file_is_rounded_again_only_to_fewer_bits(tmp_path):
    case = files.n_bits(128, 32, 5, block=128, zeros="packed")
    np.savez(tmp_path / "a.npz", **(inputs := case.inputs(case.shapes[0])))
    for options in ({"weight_format": "int4"}, {"weight_format": "int8"}, {"precision": DType.INT8}):
        assert_close(evaluate_graph(case.tiles(samples=(tmp_path,), **options).source, inputs), case.expected(inputs))
    assert formats(files.n_bits(128, 32, 5, bits=8).tiles(weight_format="int4").source) == [("int4", 32)]


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_zero_point_that_is_subtracted_in_8_bits_wraps(dtype):
    text = """(float[n, 64] x) => (float[n, 32] y) {
        centred = Sub(w, z)  wide = Cast<to = 1>(centred)  weights = Mul(wide, s)  y = MatMul(x, weights)
    }"""
    fields = np.random.default_rng(0).integers(0, 256, (64, 32)).astype(dtype)
    case = Case(text, {"w": fields, "z": np.array(100, dtype), "s": (32,)}, each("n", 5))
    graph, inputs = case.tiles().source, case.inputs({"n": 5})
    assert formats(graph) == [("int8", 64)]
    assert_close(evaluate_graph(graph, inputs), case.expected(inputs))


@pytest.mark.parametrize(
    ("view", "shape"), [("Transpose<perm = [1, 0, 2]>(table)", (6, 4, 32)), ("Reshape(table, stacked)", (24, 32))]
)
def test_matrices_are_gathered_through_a_view(view, shape):
    text = f"""(int64[n] ids) => (float[n, 6, 32] y) {{
        table = DequantizeLinear<axis = 0>(w, s)  matrices = {view}  y = Gather(matrices, ids)
    }}"""
    fields = np.random.default_rng(0).integers(-128, 128, shape, np.int8)
    case = Case(text, {"w": fields, "s": shape[:1], "stacked": integers(4, 6, 32)}, each("n", 5), integers_below=4)
    inputs = case.inputs({"n": 5})
    assert_close(evaluate_graph(case.tiles().source, inputs), case.expected(inputs))


def test_a_g_idx_that_reorders_nothing_keeps_the_weights():
    plain = files.n_bits(128, 32, 5, zeros="packed")
    owners = {"g_idx": np.arange(128, dtype=np.int32) // 32}
    case = replace(plain, text=plain.text.replace("s, z)", "s, z, g_idx)"), weights=plain.weights | owners)
    graph, inputs = case.tiles().source, case.inputs(case.shapes[0])
    assert formats(graph) == [("int4", 32)]
    assert_close(evaluate_graph(graph, inputs), plain.expected(inputs))


def test_a_tied_table_of_floats_is_rounded_and_stored_once():
    text = "(int64[n] ids) => (float[n, 48] y) { x = Gather(e, ids)  t = Transpose(e)  y = MatMul(x, t) }"
    case = Case(text, {"e": (48, 64)}, each("n", 5), integers_below=48)
    graph, inputs = case.tiles(weight_format="int8").source, case.inputs({"n": 5})
    assert stored_bytes(graph) == 48 * 72
    assert_close(evaluate_graph(graph, inputs), case.expected(inputs), "float16")


def test_rounding_to_4_bits_beats_the_plain_range():
    weights = np.random.default_rng(0).standard_normal((1, 64, 256), np.float32) + 0.5
    weights[0, 0] = 0
    matrix, blocks = rounded(weights, WEIGHT_FORMATS["int4"]), weights.reshape(-1, 32)
    ours = (matrix.fields.reshape(-1, 32) - matrix.zeros.reshape(-1, 1).astype("f")) * matrix.scales.reshape(-1, 1)
    step = np.ptp(blocks, axis=1, keepdims=True) / 15 + 1e-30
    assert matrix.fields.max() == 15
    assert np.linalg.norm(ours - blocks) < 0.97 * np.linalg.norm(np.rint(blocks / step) * step - blocks)


def test_an_exact_range_wins_though_only_an_unimportant_weight_tells():
    weights = np.random.default_rng(0).choice(np.float32([-8, 7]), (1, 200, 32))
    weights[..., 5] = 5
    matrix = rounded(weights, WEIGHT_FORMATS["int4"], np.where(np.arange(32) == 5, 0, np.linspace(0.5, 1, 32)))
    np.testing.assert_array_equal(matrix.fields - 8.0, weights)


def test_an_outlier_among_the_samples_spoils_no_weight():
    weights = np.random.default_rng(0).integers(-8, 8, (1, 5, 64)).astype(np.float32)
    weights[..., ::32], weights[..., 1::32] = -8, 7
    matrix = rounded(weights, WEIGHT_FORMATS["int4"], np.where(np.arange(64) == 3, 1, 1e-40))
    np.testing.assert_allclose(matrix.fields - 8.0, weights)
    np.testing.assert_allclose(matrix.scales, 1, rtol=1e-6)
