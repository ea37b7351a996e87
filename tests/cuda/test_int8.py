"""int8 GEMMs on the tensor cores: exact beside ONNX Runtime, and calibrated beside the evaluator."""

import numpy as np
import pytest

from buildsys.ir.block import STATUS
from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.ir.tensor_evaluator import evaluate_graph
from tests.cases import each
from tests.compiler.integer_cases import CONVOLUTIONS, GEMMS, RESIDUAL_BLOCK, weights
from tests.cuda.devices import AMPERE, HOPPER, TURING, build, source_of
from tests.support import Case, assert_close

TEMPLATES = {HOPPER: "warpgroup_gemm", AMPERE: "warp_gemm", TURING: "warp_gemm"}


def cosine(a, b):
    a, b = a.astype(float), b.astype(float)
    return float((a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b))


def integer_matmul(depth, columns):
    """With signed weights, ONNX Runtime's own kernel would saturate on AVX2."""
    return Case(
        f"(uint8[rows, {depth}] x) => (int32[rows, {columns}] y) {{ y = MatMulInteger(x, w, zero, middle) }}",
        {"w": weights(0, 255, depth, columns, dtype=np.uint8), "zero": np.uint8([3]), "middle": np.uint8([128])},
        each("rows", 65, 0, 1, 129),
        integers_below=256,
    )


@pytest.mark.parametrize(
    ("arch", "depth", "columns", "tile", "options"),
    [
        (HOPPER, 400, 96, TileRequest(m=64, n=48, buffers=2), {"split": 1, "persistent": 0}),
        (HOPPER, 75, 41, TileRequest(m=64, n=16, k=32), {"split": 1, "persistent": 0}),
        (HOPPER, 4208, 64, TileRequest(m=64, n=64), {"split": 3}),  # Its results are past what a float holds exactly.
        (HOPPER, 272, 320, TileRequest(m=128, n=256, k=64), {"persistent": 1, "multicast": 2}),
        (AMPERE, 400, 96, TileRequest(m=64, n=64, k=128), {}),
        (AMPERE, 75, 41, TileRequest(m=32, n=32, k=64), {}),
        (TURING, 400, 96, TileRequest(m=32, n=64), {"slices": 2}),
    ],
)
def test_accumulators_are_exact(arch, depth, columns, tile, options):
    case = integer_matmul(depth, columns)
    case.check(build(case, None, TEMPLATES[arch], tile, arch, **options))


def test_weights_with_zero_points_are_exact():
    _, case = GEMMS["unsigned_with_zero_points"]
    built = build(case, None)
    assert "warpgroup_gemm" in built.templates
    case.check(built)


@pytest.mark.parametrize(
    ("channels", "image", "attributes", "arch", "copy"),
    [
        (48, (9, 7), "pads = [1, 2, 0, 1], dilations = [2, 1]", HOPPER, "tma_load_im2col"),
        (3, (13, 11), "pads = [1, 1, 1, 1], strides = [2, 2]", HOPPER, "tma_load_im2col"),
        (32, ("height", "width"), "pads = [1, 1, 1, 1]", HOPPER, "fill_left"),
        (32, (9, 7), "pads = [1, 1, 1, 1]", AMPERE, "copy_async"),
    ],
    ids=["plain", "stem", "any size", "by warps"],
)
def test_convolutions_pad_with_a_zero_point_that_is_an_input(channels, image, attributes, arch, copy):
    sizes = ({"height": 5, "width": 6}, {"height": 1, "width": 2}) if "height" in image else ({},)
    case = Case(
        f"""(uint8[2, {channels}, {image[0]}, {image[1]}] x, uint8 zero) => (int32[2, 32, ?, ?] y) {{
              y = ConvInteger<{attributes}>(x, f, zero, middle)
            }}""",
        {"f": weights(0, 255, 32, channels, 3, 3, dtype=np.uint8), "middle": np.array(128, np.uint8)},
        sizes,
        integers_below=256,
    )
    built = build(case, None, arch=arch)
    assert copy in source_of(built, TEMPLATES[arch])
    case.check(built)


def test_grouped_convolutions_and_those_whose_weights_have_zero_points():
    CONVOLUTIONS.check(build(CONVOLUTIONS, None))


def test_a_quantised_file_is_requantised_in_its_gemms():
    case = Case(
        """(uint8[n, 64] x) => (uint8[n, 48] y) {
             a = QLinearMatMul(x, s, o, u, s, none, t, o)  y = QLinearMatMul(a, t, o, v, s, none, large, o)
           }""",
        {"s": np.array(2**-6, "f"), "t": np.array(2**-2, "f"), "large": np.array(4, "f"), "o": np.array(90, np.uint8)}
        | {"none": np.array(0, np.int8), "u": weights(-64, 64, 64, 96), "v": weights(-64, 64, 96, 48)},
        ({"n": 70},),
        integers_below=256,
    )
    built = build(case, None)
    assert built.templates == ["warpgroup_gemm"] * 2
    case.check(built)


def test_a_quantised_residual_block_rounds_ties_as_the_file_says():
    RESIDUAL_BLOCK.check(build(RESIDUAL_BLOCK, None))


def check_calibrated(case, folder, *arguments, **options):
    """Beside the evaluator only a few roundings may fall the other way; beside fp32 the whole must be close."""
    np.savez(folder / "a.npz", **case.inputs(case.shapes[0]))
    built = build(case, DType.INT8, *arguments, settings={"samples": (folder,)}, **options)
    with built.load() as model:
        for inputs in map(case.inputs, case.shapes):
            actual, defined = model.run(inputs), evaluate_graph(built.graph, inputs)
            assert_close(actual, defined, str(DType.FLOAT16))
            assert cosine(actual["y"], defined["y"]) > 0.99995
            assert cosine(actual["y"], case.expected(inputs)["y"]) > 0.998
    return built


def written(built):
    kernels = (built.executable.kernels[each.calls[-1].kernel] for each in built.executable.plan.launches)
    return [
        sorted(str(each.dtype) for each in kernel.parameters if each.written and each.name != STATUS.name)
        for kernel in kernels
    ]


@pytest.mark.parametrize(
    ("arch", "tile", "options"),
    [
        (HOPPER, TileRequest(m=128, n=128), {"alternate": 1, "posts": 1}),
        (HOPPER, TileRequest(m=64, n=48), {"persistent": 0, "split": 1}),
        (AMPERE, TileRequest(m=64, n=64), {}),
    ],
    ids=str,
)
def test_a_residual_stream_stays_in_int8(arch, tile, options, tmp_path):
    case = Case(
        """(float[rows, 192] x) => (float16[rows, 192] y) {
             a = MatMul(x, u)  biased = Add(a, b)  r = Relu(biased)  c = MatMul(r, v)  sum = Add(c, r)  s = Relu(sum)
             d = MatMul(s, u)  y = Cast<to = 10>(d)
           }""",
        {"u": (192, 192), "v": (192, 192), "b": (192,)},
        each("rows", 300, 1, 129),
    )
    built = check_calibrated(case, tmp_path, TEMPLATES[arch], tile, arch, **options)
    assert written(built) == [["uint8"]] * 3 + [["float16"]]


def test_persistent_blocks_change_their_tables_from_tile_to_tile(tmp_path):
    """Five tiles across do not divide 132 blocks, so a consumer's next tile has other columns."""
    case = Case(
        "(float[rows, 32] x) => (float[rows, 320] y) { a = MatMul(x, u)  y = Add(a, b) }",
        {"u": (32, 320), "b": (320,)},
        each("rows", 64 * 56),
    )
    built = check_calibrated(case, tmp_path, "warpgroup_gemm", TileRequest(m=64, n=64), alternate=1)
    assert "write_tables" in source_of(built, "warpgroup_gemm")


def test_a_stem_stays_in_floats_and_is_rounded_before_its_pool(tmp_path):
    case = Case(
        """(float[n, 3, 20, 20] x) => (float[n, 32, 5, 5] y) {
             stem = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, f, b)  r = Relu(stem)
             pool = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(r)
             signed = Conv<pads = [1, 1, 1, 1]>(pool, g, b)  y = Conv<pads = [1, 1, 1, 1], group = 2>(signed, h)
           }""",
        {"f": (64, 3, 3, 3), "b": (64,), "g": (64, 64, 3, 3), "h": (32, 32, 3, 3)},
        each("n", 6, 1),
    )
    built = check_calibrated(case, tmp_path)
    assert written(built)[:4] == [["float16"]] + [["uint8"]] * 3
    assert "fill_left" not in source_of(built, "warpgroup_gemm")


def test_attention_and_norms_write_int8_themselves(tmp_path):
    case = Case(
        """(float[n, 40, 64] x) => (float[n, 40, 64] y) {
             normed = LayerNormalization(x, positive, b)  wide = MatMul(normed, u)  heads = Reshape(wide, apart)
             q = Transpose<perm = [0, 2, 1, 3]>(heads)  k = Transpose<perm = [0, 2, 3, 1]>(heads)
             raw = MatMul(q, k)  scores = Mul(raw, scale)  p = Softmax(scores)  mixed = MatMul(p, q)
             turned = Transpose<perm = [0, 2, 1, 3]>(mixed)  flat = Reshape(turned, together)
             out = MatMul(flat, u)  active = Gelu(out)  last = MatMul(active, u)  y = Add(last, normed)
           }""",
        {"positive": (64,), "b": (64,), "u": (64, 64), "scale": np.array(0.1, "f")}
        | {"apart": np.array([0, 0, 2, 32]), "together": np.array([0, 0, 64])},
        each("n", 4, 1),
    )
    built = check_calibrated(case, tmp_path)
    assert written(built) == [["float16", "uint8"], ["float16"], ["uint8"], ["uint8"], ["float32"]]
