"""What runs a decoder's step: streamed GEMVs, attention for one query, and the chains that join them."""

import numpy as np
import pytest

from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.passes.dump import Dump
from buildsys.passes.execute.calls import is_skipping, typical_call
from buildsys.passes.order import lower
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Fusion, Interface, TargetOptions
from buildsys.targets import find_target
from tests.cases import integers, number
from tests.cuda.devices import AMPERE, HOPPER, OnBestDevice, build, working_kernels
from tests.cuda.graphs import attention, dense
from tests.runtime.test_state import STATE, check_sequence
from tests.support import Case, assert_close

LAYER = Case(
    """(float[1, seq, 64] x, float[seq, 1, 32] cosine, float[seq, 1, 32] sine,
        float[1, 2, past, 32] past_k, float[1, 2, past, 32] past_v)
       => (float[1, seq, 64] y, float[1, 2, total, 32] present_k, float[1, 2, total, 32] present_v) {
         n = RMSNormalization(x, positive_first)
         wide_q = MatMul(n, wq)  wide_k = MatMul(n, wk)  wide_v = MatMul(n, wv)
         q = Reshape(wide_q, heads)  k = Reshape(wide_k, heads)  v = Reshape(wide_v, heads)
         low, high = Split<axis = 3, num_outputs = 2>(k)  negated = Neg(high)  swapped = Concat<axis = 3>(negated, low)
         straight = Mul(k, cosine)  across = Mul(swapped, sine)  turned = Add(straight, across)
         queries = Transpose<perm = [0, 2, 1, 3]>(q)  keys = Transpose<perm = [0, 2, 1, 3]>(turned)
         values = Transpose<perm = [0, 2, 1, 3]>(v)
         present_k = Concat<axis = 2>(past_k, keys)  present_v = Concat<axis = 2>(past_v, values)
         columns = Transpose<perm = [0, 1, 3, 2]>(present_k)  raw = MatMul(queries, columns)  s = Mul(raw, scale)
         p = Softmax(s)  a = MatMul(p, present_v)  b = Transpose<perm = [0, 2, 1, 3]>(a)  c = Reshape(b, flat)
         o = MatMul(c, wo)  r = Add(x, o)  m = RMSNormalization(r, positive_second)
         gate = MatMul(m, wg)  open = Sigmoid(gate)  active = Mul(gate, open)  up = MatMul(m, wu)  h = Mul(active, up)
         down = MatMul(h, wd)  y = Add(r, down)
       }""",
    {
        **dict.fromkeys(("wq", "wk", "wv", "wo"), (64, 64)),
        **dict.fromkeys(("wg", "wu"), (64, 300)),
        **dict.fromkeys(("positive_first", "positive_second"), (64,)),
        "wd": (300, 64),
        "heads": integers(1, -1, 2, 32),
        "flat": integers(1, -1, 64),
        "scale": number(0.2),
    },
    opset=23,
)


def layer():
    dims = {"seq": Dimension(1, 64, 1), "past": Dimension(0, 1024, 512)}
    return import_model(LAYER.model(), Interface(dims=dims, state=STATE))


def launches_of(graph, **options):
    plan = lower(graph, find_target(HOPPER), TargetOptions(HOPPER, DType.FLOAT16, **options), Dump(None, "")).plan
    return sum(not is_skipping(typical_call(plan, launch)) for launch in plan.launches)


@pytest.mark.parametrize(
    ("precision", "depth", "columns", "rows"),
    [(DType.FLOAT16, 67, 43, 1), (DType.BFLOAT16, 600, 1500, 2), (DType.FLOAT32, 4200, 1100, 1)],
    ids=["odd", "two rows", "more chunks than slots"],
)
def test_streaming_gemv(precision, depth, columns, rows):
    case = dense(depth, columns, rows, 0, 2 * rows - 1)
    case.check(build(case, precision, "streaming_gemv", row=rows))


@pytest.mark.parametrize(
    ("arch", "precision", "depth", "columns", "split", "masked", "guarded"),
    [
        (HOPPER, DType.FLOAT16, 64, 64, 4, -np.inf, True),
        (HOPPER, DType.FLOAT32, 21, 40, 2, -3.4028235e38, True),
        (AMPERE, DType.BFLOAT16, 136, 8, 1, None, False),
    ],
)
def test_query_attention(arch, precision, depth, columns, split, masked, guarded):
    """With fewer keys than blocks, and a sequence that is masked altogether."""
    case = attention(depth, columns, [(2, 1, 530), (1, 2, 1), (3, 1, 67)], masked, guarded)
    case.check(build(case, precision, "query_attention", arch=arch, split=split))


@pytest.mark.parametrize(
    ("stitch", "kernels"),
    [
        ("graph", ["chain", "chain", "streaming_gemv", "chain", "streaming_gemv"]),
        ("persistent", ["zero_counters", "persistent"]),
    ],
)
def test_a_layer_is_stitched_for_one_token_and_right_for_any_number(stitch, kernels):
    built = OnBestDevice(compile_graph(layer(), TargetOptions(HOPPER, DType.FLOAT16, stitch=stitch)))
    assert working_kernels(built) == kernels
    with built.load() as model:
        check_sequence(LAYER, model.run, [{"seq": seq} for seq in (1, 20, 1, 2, 1)], "float16")


@pytest.mark.parametrize("bits", [8, 4])
def test_a_persistent_kernel_reads_quantised_weights_as_a_graph_does(bits):
    steps, results = [LAYER.inputs({"seq": seq, "past": 0}) for seq in (1, 5, 1)], {}
    for stitch in ("graph", "persistent"):
        options = TargetOptions(HOPPER, DType.FLOAT16, stitch=stitch, weight_format=f"int{bits}")
        built = OnBestDevice(compile_graph(layer(), options))
        assert ("persistent" in working_kernels(built)) == (stitch == "persistent")
        with built.load() as model:
            results[stitch] = [model.run({name: each[name] for name in ("x", "cosine", "sine")}) for each in steps]
    for actual, expected in zip(*results.values(), strict=True):
        assert_close(actual, expected, "float16")


def test_a_profile_has_every_kernel_though_an_earlier_run_captured_the_graph(tmp_path, cli):
    built = OnBestDevice(compile_graph(layer(), TargetOptions(HOPPER, DType.FLOAT16)))
    inputs = LAYER.inputs({"seq": 1, "past": 0})
    np.savez(tmp_path / "in.npz", **{name: each for name, each in inputs.items() if not name.startswith("past_")})
    printed = cli("profile", built.path, "--emulate", *["-i", tmp_path / "in.npz"] * 2)
    assert (printed.count(" chain_"), printed.count(" streaming_gemv_")) == (3, 2)


def test_the_recipe_can_keep_launches_apart():
    apart = launches_of(layer(), disabled_passes=frozenset({"chain_launches"}))
    assert launches_of(layer()) < launches_of(layer(), fusion=Fusion(breadth=False)) < apart


@pytest.mark.parametrize(
    ("arch", "template", "rows"),
    [(HOPPER, "streaming_gemv", 2), (HOPPER, "gemv", 3), (HOPPER, "warpgroup_gemm", 70), (AMPERE, "warp_gemm", 70)],
)
def test_a_gated_unit_is_one_gemm(arch, template, rows):
    case = Case(
        """(float[rows, 64] x) => (float[rows, 136] y) {
             a = MatMul(x, w)  gate = Add(a, bias)  open = Sigmoid(gate)  up = MatMul(x, v)  y = Mul(open, up)
           }""",
        {"w": (64, 136), "v": (64, 136), "bias": (136,)},
        shapes=({"rows": rows}, {"rows": 1}),
    )
    built = build(case, template=template, arch=arch)
    assert working_kernels(built) == ["generic", template]
    case.check(built)


def test_small_independent_kernels_share_a_launch():
    case = Case(
        """(float[rows, 700] x, float[rows, 24] z) => (float[rows, 700] a, float[rows, 24] b, float[24] c) {
             a = Softmax(x)  b = LayerNormalization(z, positive)  c = ReduceSum<keepdims = 0>(b, first)
           }""",
        {"positive": (24,), "first": integers(0)},
        shapes=({"rows": 5}, {"rows": 0}, {"rows": 900}),
    )
    built = OnBestDevice(compile_graph(case.graph(), TargetOptions(HOPPER)))
    assert working_kernels(built)[:2] == ["chain", "generic"]
    case.check(built)


@pytest.mark.parametrize(("other", "launches"), [("Identity(a)", 1), ("Slice(a, last, before, axis, last)", 2)])
def test_a_gemm_follows_another_only_if_each_block_reads_its_own_results(other, launches):
    case = Case(
        f"""(float[1, 64] x) => (float[1, 300] y) {{
              p = MatMul(x, w)  a = Tanh(p)  b = {other}  c = MatMul(x, v)  y = Mul(c, b)
            }}""",
        {"w": (64, 300), "v": (64, 300), "last": integers(-1), "before": integers(-999), "axis": integers(1)},
    )
    built = OnBestDevice(compile_graph(case.graph(), TargetOptions(HOPPER, DType.FLOAT32)))
    assert len(working_kernels(built)) == launches
    case.check(built)
