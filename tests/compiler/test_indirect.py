"""Operands whose rows an index tensor picks are read where they lie."""

from dataclasses import replace

import buildsys_runtime
import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import evaluate
from buildsys.ir.tile import Indirect
from tests.cuda import devices
from tests.support import Case, assert_close

PAGED = Case(
    """(float[batch, 2, queries, 32] q, float[40, 16, 2, 32] k, float[40, 16, 2, 32] v, int64[batch, pages] table)
       => (float[batch, 2, queries, 32] y) {
         kp = Gather(k, table)  kf = Reshape(kp, flat)  kt = Transpose<perm = [0, 2, 3, 1]>(kf)
         vp = Gather(v, table)  vf = Reshape(vp, flat)  vt = Transpose<perm = [0, 2, 1, 3]>(vf)
         s = MatMul(q, kt)  scaled = Mul(s, scale)  p = Softmax(scaled)  y = MatMul(p, vt)
       }""",
    {"flat": np.array([0, -1, 2, 32]), "scale": np.array(0.125, np.float32)},
    ({"batch": 2, "queries": 1, "pages": 21}, {"batch": 1, "queries": 70, "pages": 5}),
    integers_below=40,
    least_size=1,
)
EXPERTS = Case(
    "(float[n, 1, 64] x, int64[n] chosen) => (float[n, 1, 96] y) { own = Gather(w, chosen)  y = MatMul(x, own) }",
    {"w": (8, 64, 96)},
    ({"n": 2}, {"n": 5}),
    integers_below=8,
)
SETTINGS = [("cpu", None), ("cuda:sm_90a", None), ("cuda:sm_90a", DType.FLOAT16), ("cuda:sm_80", DType.FLOAT16)]


def build(case, arch, precision):
    return case.build(arch=arch) if arch == "cpu" else devices.build(case, precision, arch=arch)


@pytest.mark.parametrize("shapes", [PAGED.shapes, PAGED.shapes[::-1]], ids=["decoding", "prompt"])
@pytest.mark.parametrize(("arch", "precision"), SETTINGS)
def test_attention_through_a_block_table_copies_no_keys(arch, precision, shapes):
    case = replace(PAGED, shapes=shapes)
    accesses = case.tiles(arch=arch, precision=precision).groups[-1].program.accesses
    assert isinstance(accesses["key"], Indirect) and isinstance(accesses["value"], Indirect)
    built = build(case, arch, precision)
    plan = built.executable.plan
    assert evaluate(plan.arena_bytes, plan.dimensions) <= case.inputs(shapes[0])["q"].nbytes
    case.check(built)


def test_without_tma_half_precision_pages_are_copied_asynchronously():
    case = replace(PAGED, text=PAGED.text.replace("float[", "float16["), shapes=PAGED.shapes[::-1])
    case = replace(case, weights=case.weights | {"scale": np.array(0.125, np.float16)})
    built = devices.build(case, arch=devices.AMPERE)
    assert "key_row_hook" in devices.source_of(built, "warp_attention")
    case.check(built)


@pytest.mark.parametrize(("arch", "precision"), SETTINGS[::2])
def test_only_the_pages_in_the_table_are_read_and_a_bad_one_fails_the_run(arch, precision):
    inputs = PAGED.inputs(PAGED.shapes[0])
    with build(PAGED, arch, precision).load() as model:
        clean, free = model.run(inputs)["y"], np.setdiff1d(np.arange(40), inputs["table"])
        inputs["k"][free] = inputs["v"][free] = np.nan
        np.testing.assert_array_equal(model.run(inputs)["y"], clean)
        inputs["table"][1, 20] = 40
        with pytest.raises(buildsys_runtime.Error, match="index"):
            model.run(inputs)


@pytest.mark.parametrize(("arch", "precision"), SETTINGS)
def test_a_token_reads_its_expert_s_weights_in_place(arch, precision):
    built = build(EXPERTS, arch, precision)
    written = {buffer for launch in built.executable.plan.launches for buffer in launch.writes}
    assert not any({64, 96} <= set(built.executable.plan.buffers[buffer].shape) for buffer in written)
    EXPERTS.check(built)


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a"])
def test_indices_that_all_heads_share_are_checked_once_in_the_order_of_the_result(arch):
    text = """(float[n, k, 9] x, int64[k, k] places) => (float[n, k, k] y) {
        heads = Shape<end = 2>(x)  keys = Shape<start = 1>(places)  shape = Concat<axis = 0>(heads, keys)
        two = Mul(places, places)  wrapping = Sub(two, places)  negative = Neg(wrapping)  all = Expand(negative, shape)
        picked = GatherElements<axis = 2>(x, all)  turned = Transpose<perm = [0, 2, 1]>(picked)  y = Relu(turned)
    }"""
    case = Case(text, {}, ({"n": 16, "k": 256},), integers_below=4, least_size=1)
    assert any(node.output.name.endswith(".indices") for node in case.tiles(arch=arch).source.nodes)
    with case.build(arch=arch).load() as model:
        for length in (131, 1):
            inputs = case.inputs({"n": 2, "k": length})
            assert_close(model.run(inputs), case.expected(inputs))
        with pytest.raises(buildsys_runtime.Error, match="index"):
            model.run(inputs | {"places": inputs["places"] + 5})
