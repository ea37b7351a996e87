"""Results that a persistent kernel's tasks post to each other, and the counters that remain beside them."""

from itertools import combinations, pairwise

import numpy as np
import onnx
import pytest

from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import evaluate
from buildsys.passes.dump import Dump
from buildsys.passes.execute import persistent
from buildsys.passes.execute.calls import typical_call
from buildsys.passes.order import lower
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Fusion, Interface, TargetOptions
from buildsys.targets import find_target
from tests.cases import integers
from tests.cuda.devices import HOPPER, OnBestDevice
from tests.cuda.test_decoding import LAYER, layer
from tests.runtime.test_state import STATE, check_sequence
from tests.support import Case

UNPOSTED = {"disabled_passes": frozenset({"post_results"})}


def options(precision=DType.FLOAT16, **more):
    return TargetOptions(HOPPER, precision, stitch="persistent", **more)


def lowered(graph, **more):
    return lower(graph, find_target(HOPPER), options(**more), Dump(None, ""))


def tables_of(built):
    return next(kernel.record.tables for name, kernel in built.kernels.items() if name.startswith("persistent"))


def perceptron(*widths):
    layers = " ".join(f"p{n} = MatMul(x{n}, w{n})  x{n + 1} = Sin(p{n})" for n in range(len(widths) - 1))
    return Case(
        f"(float[1, {widths[0]}] x0) => (float[1, {widths[-1]}] x{len(widths) - 1}) {{ {layers} }}",
        {f"w{number}": shape for number, shape in enumerate(pairwise(widths))},
    )


def test_a_decoder_counts_only_what_it_cannot_post():
    """That is the layer's widest result, whose 600 bytes are no whole number of units."""
    posted, counted = (tables_of(lowered(layer(), **more)) for more in ({}, UNPOSTED))
    assert len(posted.waits) == 1 < len(counted.waits)
    assert posted.posted_copies and not counted.posted_copies


@pytest.mark.parametrize("precision", [DType.BFLOAT16, DType.FLOAT32])
def test_posting_changes_no_bit(precision):
    steps, results = [LAYER.inputs({"seq": seq, "past": 0}) for seq in (1, 3, 1, 1)], []
    for more in ({}, UNPOSTED):
        with OnBestDevice(compile_graph(layer(), options(precision, **more))).load() as model:
            results.append([model.run({name: each[name] for name in ("x", "cosine", "sine")}) for each in steps])
    np.testing.assert_equal(*results)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_result_that_looks_like_the_sentinel_arrives(dtype):
    """The reversal copies bits, and two GEMMs far apart read it."""
    kind = {np.float16: "float16", np.float32: "float"}[dtype]
    case = Case(
        f"""({kind}[1, 64] x) => ({kind}[1, 64] y) {{
              r = Slice(x, last, before, axis, last)
              a = MatMul(r, w)  b = MatMul(a, w)  c = MatMul(b, w)  y = Add(c, r)
            }}""",
        {"w": np.eye(64, dtype=dtype), "last": integers(-1), "before": integers(-99), "axis": integers(1)},
    )
    built = OnBestDevice(compile_graph(case.graph(), options(None)))
    assert len(tables_of(built.executable).posted_copies) >= 2
    with built.load() as model:
        assert np.isnan(model.run({"x": np.full(64 * dtype().itemsize, 0xFF, np.uint8).view(dtype)[None]})["y"]).all()
        np.testing.assert_equal(model.run({"x": np.ones((1, 64), dtype)})["y"], 2)


BITS = Case(
    """(float[1, 32] x, int32[1, 8] i) => (float[1, 32] y, float[1, 8] f, int32[1, 8] back) {
         a = MatMul(x, w)  y = MatMul(a, w)  f = BitCast<to = 1>(i)  r = Gather<axis = 1>(f, order)
         back = BitCast<to = 6>(r)
       }""",
    {"w": (32, 32), "order": np.arange(7, -1, -1)},
    opset=26,
)
LIKE_SENTINELS = {"x": np.ones((1, 32), np.float32), "i": np.array([[-1, -2, -65536, -65537, 0, 1, 5, 7]], np.int32)}


def test_integers_keep_their_bits_on_their_way_through_floats():
    with OnBestDevice(compile_graph(BITS.graph(), options(None, fusion=Fusion(depth=False)))).load() as model:
        np.testing.assert_equal(model.run(LIKE_SENTINELS)["back"], LIKE_SENTINELS["i"][:, ::-1])


def recipe_of(case, folder, more=""):
    onnx.save(case.model(), folder / "net.onnx")
    (folder / "net.yaml").write_text(f"model: net.onnx\ntarget: {HOPPER}\nstitch: persistent\n{more}")
    return folder / "net.yaml"


def test_verify_blames_the_persistent_kernel_for_a_fault_that_only_it_has(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(persistent, "shows_bits_of_floats", lambda groups: False)
    np.savez(tmp_path / "in.npz", **LIKE_SENTINELS)
    recipe = recipe_of(BITS, tmp_path, "fusion: {depth: false}")
    printed = cli("verify", recipe, "--emulate", "--input", tmp_path / "in.npz", status=1)
    assert "the persistent kernel is at fault" in printed


@pytest.mark.parametrize(("rows", "posted"), [(2, 1), (2048, 0)])
def test_explain_shows_a_result_as_posted_unless_too_many_tasks_read_it(rows, posted, tmp_path, cli):
    case = Case(
        f"(float[1, 64] x, float[{rows}, 4096] z) => (float[{rows}, 4096] y) {{ a = MatMul(x, w)  y = Mul(z, a) }}",
        {"w": (64, 4096)},
    )
    assert cli("explain", recipe_of(case, tmp_path)).count("posted to its readers") == posted


def test_results_that_fill_no_whole_unit_or_overfill_a_receive_buffer_are_counted():
    case = perceptron(16, 8200, 61, 64, 11000, 8, 24)
    built = OnBestDevice(compile_graph(case.graph(), options(DType.FLOAT32, workspace=0)))
    tables = tables_of(built.executable)
    assert tables.posted_copies and len(tables.waits) >= 2
    case.check(built)


@pytest.mark.parametrize("seed", range(6))
def test_counters_order_all_subgrids_that_share_the_arena(seed):
    """Though a posted result had the slot in between, and its edges are gone."""
    widths = np.random.default_rng(seed).choice([61, 64, 64], 12).tolist()
    built = lowered(perceptron(*widths).graph(), workspace=0)
    plan, tables = built.plan, tables_of(built)
    buffers = [plan.buffers[each] for each in typical_call(plan, plan.launches[-1]).buffers]
    touched, finished = [], []
    for subgrid in tables.subgrids:
        words = tables.argument_words[subgrid.first_argument :][: subgrid.argument_count]
        given = (buffers[word] for word in words if word < len(buffers))
        touched.append({evaluate(each.offset, plan.dimensions) for each in given if each.place == "arena"})
        awaited = [wait.subgrid for wait in tables.waits[subgrid.first_wait : subgrid.end_wait]]
        assert all(tables.subgrids[each].is_awaited for each in awaited)
        finished.append(set(awaited).union(*(finished[each] for each in awaited)))
    sharing = [pair for pair in combinations(range(len(touched)), 2) if touched[pair[0]] & touched[pair[1]]]
    assert sharing and tables.posted_copies
    assert all(earlier in finished[later] for earlier, later in sharing)


def test_state_that_a_later_subgrid_reads_reaches_its_place():
    case = Case(
        """(float[1, 32] x, float[1, 32] past_h) => (float[1, 32] y, float[1, 32] present_h) {
             m = MatMul(past_h, w)  a = Add(m, x)  present_h = Tanh(a)  b = MatMul(present_h, v)  y = MatMul(b, w)
           }""",
        {"w": (32, 32), "v": (32, 32)},
    )
    built = OnBestDevice(compile_graph(import_model(case.model(), Interface(state=STATE)), options(DType.FLOAT32)))
    assert not tables_of(built.executable).waits
    with built.load() as model:
        check_sequence(case, model.run, [{}] * 4)


def test_a_result_whose_size_varies_does_not_tie_the_kernel_to_one_shape():
    case = Case(
        """(float[1, 2, 1, 64] q, float[1, 2, keys, 64] k, float[keys] z) => (float[1, 2, 1, 64] y) {
             bias = Softmax(z)  columns = Transpose<perm = [0, 1, 3, 2]>(k)  a = MatMul(q, w)
             r = MatMul(a, columns)  s = Add(r, bias)  p = Softmax(s)  b = MatMul(p, k)  y = MatMul(b, w)
           }""",
        {"w": (64, 64)},
    )
    graph = import_model(case.model(), Interface(dims={"keys": Dimension(1, 1024, 512)}))
    plans = [lowered(graph, **more).plan for more in ({}, UNPOSTED)]
    (keys,) = plans[0].input_dimensions
    served = [[evaluate(each.launches[-1].calls[0].guard, {keys: n}) >= 0 for n in range(500, 525)] for each in plans]
    assert served[0] == served[1] and sum(served[0]) > 1
    assert tables_of(lowered(graph)).posted_copies
