"""The algorithms and layouts that only a large typical shape gets give the right values at any shape."""

from dataclasses import replace

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor import Contract, Reduce
from buildsys.ir.tensor_evaluator import evaluate_graph
from tests.cases import each, integers
from tests.support import Case, assert_close

CUDA = "cuda:sm_90a"


def check(case, arch, **options):
    """The first shape is the typical one, and is not run."""
    replace(case, shapes=case.shapes[1:]).check(case.build(arch=arch, **options))


def after_convolution(nodes, **weights):
    """The convolution stores `c` with channels last."""
    text = f"(float[n, 8, 9, 12] x) => (float[] y) {{ c = Conv(x, f)  {nodes} }}"
    return Case(text, {"f": (32, 8, 1, 1), **weights}, each("n", 256, 2), least_size=1)


def on_image(nodes, channels=32, **weights):
    return Case(
        f"(float[n, {channels}, 9, 12] c) => (float[] y) {{ {nodes} }}", weights, each("n", 256, 2), least_size=1
    )


WINDOWS = {
    "max_pool": ("y = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)", {}),
    "wide_max_pool": ("y = MaxPool<kernel_shape = [7, 13], dilations = [2, 1], pads = [6, 6, 3, 5]>(c)", {}),
    "wide_average": (
        "y = AveragePool<kernel_shape = [9, 9], strides = [1, 2], pads = [4, 4, 4, 3], ceil_mode = 1>(c)",
        {},
    ),
    "cubic_resize": ('y = Resize<mode = "cubic">(c, , scales)', {"scales": np.array([1, 1, 2, 2], np.float32)}),
    "sum_of_each_image": ("y = ReduceSum(c, axes)", {"axes": integers(1, 2, 3)}),
    "layer_norm": ("y = LayerNormalization<axis = 1>(c, positive)", {"positive": (32, 9, 12)}),
    "transpose": ("y = Transpose<perm = [3, 2, 1, 0]>(c)", {}),
    "depthwise": ("y = Conv<group = 32, pads = [1, 1, 1, 1]>(c, w)", {"w": (32, 1, 3, 3)}),
    "groups_of_4": ("y = Conv<group = 8, pads = [1, 1, 1, 1]>(c, w)", {"w": (32, 4, 3, 3)}),
    "one_filter": ("y = Conv<pads = [2, 2, 2, 2]>(c, w)", {"w": (1, 32, 5, 5)}),
    "transposed": ("y = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(c, w)", {"w": (32, 16, 4, 4)}),
    "transposed_unevenly": ("y = ConvTranspose<strides = [2, 3], pads = [1, 0, 0, 2]>(c, w)", {"w": (32, 3, 3, 7)}),
    "transposed_groups": ("y = ConvTranspose<group = 2, strides = [2, 2]>(c, w)", {"w": (32, 16, 3, 4)}),
    "transposed_small_groups": ("y = ConvTranspose<group = 4, strides = [2, 3]>(c, w)", {"w": (32, 3, 4, 3)}),
    "transposed_depthwise": ("y = ConvTranspose<group = 32, strides = [2, 2]>(c, w)", {"w": (32, 1, 4, 3)}),
}


@pytest.mark.parametrize(("arch", "precision"), [("cpu", None), (CUDA, DType.FLOAT16)])
@pytest.mark.parametrize("layout", [on_image, after_convolution])
@pytest.mark.parametrize("name", WINDOWS)
def test_an_image_in_either_layout(name, layout, arch, precision):
    nodes, weights = WINDOWS[name]
    check(layout(nodes, **weights), arch, precision=precision)


@pytest.mark.parametrize("name", ["transposed", "transposed_groups", "transposed_small_groups"])
def test_a_transposed_convolution_has_patches_that_tma_can_gather(name):
    nodes, weights = WINDOWS[name]
    assert any(
        group.program.window for group in on_image(nodes, **weights).tiles(arch=CUDA, precision=DType.FLOAT16).groups
    )


@pytest.mark.parametrize("arch", ["cpu", CUDA])
def test_tokens_that_are_resized_as_an_image_keep_their_channels_last(arch):
    case = Case(
        """(float[n, 24, 16] x) => (float[] y) {
             p = MatMul(x, w)  b = Add(p, bias)  t = Transpose<perm = [0, 2, 1]>(b)  i = Reshape(t, image)
             r = Resize<mode = "linear">(i, , scales)  m = Neg(r)  j = Concat<axis = 1>(r, m)  y = Conv(j, f)
           }""",
        {
            "w": (16, 32),
            "bias": (32,),
            "image": integers(0, 32, 4, 6),
            "scales": np.array([1, 1, 2, 2], np.float32),
            "f": (8, 64, 1, 1),
        },
        each("n", 8, 2),
        least_size=1,
    )
    assert {value.shape[-1] for group in case.tiles(arch=arch).groups[:-1] for value in group.written} <= {32, 64}
    check(case, arch)


@pytest.mark.parametrize("arch", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("dtype", "axis", "attributes"), [("float", 0, ""), ("int32", 1, "<reverse = 1, exclusive = 1>")]
)
def test_a_long_cumsum_goes_by_blocks(dtype, axis, attributes, arch):
    shape = "[n, 3]" if axis == 0 else "[3, n]"
    text = f"({dtype}{shape} x) => ({dtype}{shape} y) {{ y = CumSum{attributes}(x, axis) }}"
    case = Case(text, {"axis": np.array(axis)}, each("n", 1 << 20, 4099, 64, 7, 1), integers_below=100)
    assert any(node.extents == (8,) for node in case.graph().nodes if isinstance(node, Reduce))
    check(case, arch)


def top_k(dtype, count, largest, length):
    text = f"({dtype}[n, {length}] x) => ({dtype}[] y, int64[] at) {{ y, at = TopK<largest = {largest}>(x, k) }}"
    return Case(text, {"k": integers(count)}, each("n", 4096, 3), integers_below=50)


@pytest.mark.parametrize("arch", ["cpu", CUDA])
@pytest.mark.parametrize(
    ("dtype", "count", "largest", "length"), [("float", 3, 0, 1001), ("int32", 5, 0, 333), ("int32", 70, 1, 150)]
)
def test_top_k_of_many_rows(dtype, count, largest, length, arch):
    check(top_k(dtype, count, largest, length), arch)


def test_the_least_elements_come_before_infinity_and_that_before_nan():
    x = np.full((3, 1001), np.nan, np.float32)
    x[0, [500, 900]], x[1, [1000, 40, 7]] = (np.inf, -1), (np.inf, np.inf, 2)
    found = evaluate_graph(top_k("float", 3, 0, 1001).graph(), {"x": x})
    np.testing.assert_array_equal(found["at"], np.argsort(x, kind="stable")[:, :3])


@pytest.mark.parametrize(("arch", "precision"), [("cpu", None), (CUDA, None), (CUDA, DType.FLOAT16)])
@pytest.mark.parametrize(("rows", "columns"), [(3, 2), (20, 9)])
def test_a_gemm_with_a_long_k_and_few_tiles_is_split(rows, columns, arch, precision):
    text = f"(float[{rows}, k] a, float[k, {columns}] b) => (float[] y) {{ y = MatMul(a, b) }}"
    case = Case(text, {}, each("k", 1 << 17, 4099, 5), least_size=1)
    assert not any(isinstance(x, Contract) and not x.roles[0] for x in case.tiles(arch=arch).source.nodes)
    check(case, arch, precision=precision)


@pytest.mark.parametrize(("arch", "precision"), [("cpu", None), (CUDA, DType.FLOAT16)])
@pytest.mark.parametrize("depth", [16384, 16411])
def test_weights_with_a_long_k_are_split(depth, arch, precision):
    case = Case(
        f"(float[n, {depth}] x) => (float[] y) {{ y = Gemm(x, w, b) }}", {"w": (depth, 10), "b": (10,)}, each("n", 4, 3)
    )
    check(case, arch, precision=precision)


def test_very_many_pieces_are_combined_in_two_steps():
    text = "(float[k, 3] x) => (float[k, 3] y) { y = MeanVarianceNormalization<axes = [0]>(x) }"
    case = Case(text, {}, each("k", 1 << 22, 70001, 9), least_size=1)
    inputs = case.inputs(case.shapes[1])
    assert_close(evaluate_graph(case.tiles(arch=CUDA).source, inputs), case.expected(inputs))
    check(case, "cpu")
