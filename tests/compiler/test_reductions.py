"""Reductions of any shape and layout use the whole device, and windows share their loads."""

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import evaluate, product
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.block.generic import task_count
from buildsys.passes.tile.schedule import typical_sizes
from tests.cases import each, integers
from tests.support import Case, assert_close

CUDA = "cuda:sm_90a"
IMAGES = ({"n": 2, "h": 48, "w": 40}, {"n": 1, "h": 7, "w": 5}, {"n": 1, "h": 1, "w": 1}, {"n": 0, "h": 3, "w": 3})


def after_convolution(nodes, result="float[n, 40, h, w]", **weights):
    """The convolution stores its result with channels last."""
    text = f"(float[n, 8, h, w] x) => ({result} y) {{ c = Conv(x, f)  {nodes} }}"
    return Case(text, {"f": (40, 8, 1, 1), **weights}, IMAGES)


SPLIT = {
    "group_norm": after_convolution(
        """g = Reshape<allowzero = 0>(c, groups)  i = InstanceNormalization(g, ones, zeros)  s = Shape(c)
           r = Reshape<allowzero = 1>(i, s)  m = Mul(r, positive)  y = Conv(m, back)""",
        groups=integers(0, 4, -1),
        ones=np.ones(4, np.float32),
        zeros=np.zeros(4, np.float32),
        positive=(40, 1, 1),
        back=(40, 40, 1, 1),
    ),
    "instance_norm": after_convolution("y = InstanceNormalization(c, positive, b)", positive=(40,), b=(40,)),
    "global_pools": after_convolution(
        "a = GlobalAveragePool(c)  m = GlobalMaxPool(c)  y = Add(a, m)", "float[n, 40, 1, 1]"
    ),
    "wide_softmax": Case("(float[3, k] x) => (float[3, k] y) { y = Softmax(x) }", {}, each("k", 40001, 8192, 5)),
    "long_layer_norm": Case(
        "(float[2, 40960] x) => (float[2, 40960] y) { y = LayerNormalization(x, positive) }", {"positive": (40960,)}
    ),
    "columns": Case(
        "(int32[k, 24] x) => (int32[1, 24] y) { y = ReduceSum(x, first) }",
        {"first": integers(0)},
        each("k", 3001, 16, 0),
        integers_below=1000,
    ),
    "arg_max": Case("(float[2, k] x) => (int64[2, 1] y) { y = ArgMax<axis = 1>(x) }", {}, each("k", 50000, 9)),
}
# ONNX Runtime takes no empty batch in these.
SPLIT = {name: Case(**vars(case) | {"shapes": case.shapes[:3]}) for name, case in SPLIT.items()}


@pytest.mark.parametrize("arch", ["cpu", CUDA, "vulkan"])
@pytest.mark.parametrize("name", SPLIT)
def test_a_split_reduction_matches_the_reference(name, arch, request):
    if arch == "vulkan":
        request.getfixturevalue("vulkan_device")
    case = SPLIT[name]
    assert any(getattr(node, "split_step", None) for node in case.tiles(arch=arch).source.nodes)
    case.check(case.build(arch=arch))


@pytest.mark.parametrize("arch", ["cpu", CUDA])
def test_a_split_reduction_runs_in_a_persistent_kernel(arch):
    SPLIT["group_norm"].check(SPLIT["group_norm"].build(arch=arch, precision=DType.FLOAT16, stitch="persistent"))


def test_a_group_norm_reads_its_input_twice_and_transposes_nothing():
    groups = SPLIT["group_norm"].tiles(arch=CUDA, precision=DType.FLOAT16).groups
    first, last = (number for number, group in enumerate(groups) if group.program.kind == "contract")
    image = groups[first].written[0]
    assert [image in group.arguments for group in groups[first + 1 : last]] == [True, False, True]


@pytest.mark.parametrize("name", ["instance_norm", "long_layer_norm"])
def test_a_split_variance_survives_a_large_mean_and_an_outlier_at_the_start(name):
    case = SPLIT[name]
    inputs = case.inputs(case.shapes[0])
    inputs["x"] += 30
    inputs["x"][..., 0] *= 5
    assert_close(evaluate_graph(case.tiles(arch=CUDA).source, inputs), evaluate_graph(case.graph(), inputs))
    inputs["x"][:] = 12345.678
    assert np.isfinite(evaluate_graph(case.tiles(arch=CUDA).source, inputs)["y"]).all()


@pytest.mark.parametrize("shape", [(1, 1, 1 << 22), (4, 1 << 16, 16), (2, 1 << 12, 512), (64, 1 << 15, 3)])
@pytest.mark.parametrize("axes", [(1,), (2,), (0, 1), (1, 2), (0, 2), (0, 1, 2)])
def test_no_reduction_leaves_a_thread_a_long_serial_loop(shape, axes):
    text = f"(float{list(shape)} x) => (float[] y) {{ y = ReduceSum(x, axes) }}"
    tiles = Case(text, {"axes": integers(*axes)}).tiles(arch=CUDA)
    for group in tiles.groups:
        program, schedule = group.program, group.variants[0].schedule
        threads = evaluate(task_count(program, schedule), typical_sizes(group, tiles))
        threads *= schedule.options["row_threads"] * schedule.options["column_threads"]
        assert threads >= 16384 or program.parameters[0].size / threads <= 1024


def depthwise(taps, stride, side, channels_last):
    window = f"group = 16, strides = [{stride}, {stride}], pads = {[taps // 2] * 4}"
    before, after = ("Conv(x, f)", "Conv(r, f)") if channels_last else ("Identity(x)", "Identity(r)")
    text = f"""(float[n, 16, {side}, {side}] x) => (float[] y) {{
        c = {before}  d = Conv<{window}>(c, w, b)  r = Relu(d)  y = {after}
    }}"""
    return Case(text, {"f": (16, 16, 1, 1), "w": (16, 1, taps, taps), "b": (16,)}, each("n", 512, 3))


@pytest.mark.parametrize(
    ("taps", "stride", "side", "channels_last"),
    [(7, 1, 14, True), (3, 1, 16, True), (5, 2, 16, True), (7, 1, 8, False)],
)
def test_a_depthwise_convolution_shares_loads_between_rows(taps, stride, side, channels_last):
    case = depthwise(taps, stride, side, channels_last)
    built = case.build(arch=CUDA, precision=DType.FLOAT16)
    assert any("together" in schedule for schedule in built.executable.schedules.values())
    Case(**vars(case) | {"shapes": each("n", 20, 3)}).check(built)


@pytest.mark.parametrize("dtype", ["float", "int32"])
def test_top_k_of_a_long_row_sorts_only_the_best_chunks(dtype):
    case = Case(
        f"({dtype}[3, n] x) => ({dtype}[3, 20] y, int64[3, 20] at) {{ y, at = TopK(x, k) }}",
        {"k": integers(20)},
        each("n", 50001, 1000, 21, 20),
        integers_below=3000,  # so that there are ties
        least_size=20,
    )
    graph = case.graph()
    work = sum(evaluate(product(node.output.shape + node.inner_extents), graph.dimensions) for node in graph.nodes)
    assert work < 40 * 3 * 50001
    case.check(case.build())


def test_heads_that_are_merged_with_the_batch_multiply_their_weights_in_place():
    case = Case(
        """(float[n, 5, 48] x) => (float[] y) {
             a = Reshape(x, heads)  b = Transpose<perm = [0, 2, 1, 3]>(a)  c = Reshape(b, merged)
             n = Shape<end = 1>(x)  repeats = Concat<axis = 0>(n, ones)  tiled = Tile(w, repeats)  y = MatMul(c, tiled)
           }""",
        {"heads": integers(0, 5, 3, 16), "merged": integers(-1, 5, 16), "ones": integers(1, 1), "w": (3, 16, 24)},
        each("n", 4, 1),
        least_size=1,
    )
    assert [group.program.kind for group in case.tiles(arch=CUDA).groups] == ["contract"]
    case.check(case.build())


def test_a_long_serial_sum_of_equal_terms_does_not_drift():
    case = Case(
        "(float[k, 16] x) => (float[1, 16] y) { y = ReduceSum(x, first) }", {"first": integers(0)}, each("k", 1000)
    )
    x = np.full((1000, 16), 0.1, np.float32)
    with case.build().load() as model:
        np.testing.assert_allclose(model.run({"x": x})["y"], 1000 * np.float64(x[0, 0]), rtol=1e-6)


def test_a_long_row_of_equal_terms_adds_up_to_float32s_accuracy():
    case = Case(
        "(float[2, k] x) => (float[2, 1] y) { y = ReduceSum(x, last) }", {"last": integers(1)}, each("k", 9, 60001)
    )
    with case.build().load() as model:
        total = model.run({"x": np.full((2, 60001), 0.1, np.float32)})["y"]
    np.testing.assert_allclose(total, 6000.1, rtol=1e-6)


def test_squared_distances_from_a_given_centre_keep_their_bits_and_infinities():
    case = Case(
        "(float[20000, 5] x) => (float[1, 5] y) { d = Sub(x, centre)  s = Mul(d, d)  y = ReduceSum(s, rows) }",
        {"centre": np.full(5, 1000, np.float32), "rows": np.array([0])},
    )
    inputs = {"x": case.inputs({})["x"] / 100 + 1000}
    inputs["x"][0, 1] = np.inf
    built = case.build()
    assert len(built.templates) == 2
    with built.load() as model:
        assert_close(model.run(inputs), case.expected(inputs))
