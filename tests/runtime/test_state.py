"""State on every target, against a reference that is handed its own outputs."""

import buildsys_runtime
import numpy as np
import pytest

from buildsys import BuildError
from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Interface, TargetOptions
from tests.cuda.devices import OnBestDevice
from tests.support import Built, Case, assert_close

DECODER = Case(
    """(float[batch, 2, seq, 16] x, float[batch, 2, past, 16] past_k, float[batch, 2, past, 16] past_v)
       => (float[batch, 2, seq, 16] y, float[batch, 2, total, 16] present_k, float[batch, 2, total, 16] present_v) {
         k = MatMul(x, wk)  v = MatMul(x, wv)
         present_k = Concat<axis = 2>(past_k, k)  present_v = Concat<axis = 2>(past_v, v)
         turned = Transpose<perm = [0, 1, 3, 2]>(present_k)
         s = MatMul(x, turned)  p = Softmax(s)  y = MatMul(p, present_v)
       }""",
    {"wk": (16, 16), "wv": (16, 16)},
)
RECURRENT = Case(
    """(int64[batch] i, float[batch, 5] past_h) => (float[batch, 5] y, float[batch, 5] present_h) {
         x = Gather(table, i)  m = MatMul(past_h, w)  a = Add(m, x)  present_h = Tanh(a)  y = Add(present_h, past_h)
       }""",
    {"table": (2, 5), "w": (5, 5)},
)
STATE = {"present_*": "past_*"}


def build(case, arch="cpu", precision=None, state=STATE, **dims):
    graph = import_model(case.model(), Interface(dims={k: Dimension(0, v) for k, v in dims.items()}, state=state))
    return (OnBestDevice if "cuda" in arch else Built)(compile_graph(graph, TargetOptions(arch, precision)))


def check_sequence(case, run, steps, precision="model"):
    state = {}
    for sizes in steps:
        inputs = case.inputs({"past": 0, **sizes})
        state = state or {name: 0 * each for name, each in inputs.items() if name.startswith("past_")}
        expected = case.expected(inputs | state)
        given = {name: each for name, each in inputs.items() if name not in state}
        state = {name: expected.pop(name.replace("past", "present")) for name in state}
        assert_close(run(given), expected, precision)


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a", "vulkan", "ascend:a2"])
@pytest.mark.parametrize("case", [DECODER, RECURRENT], ids=["appended", "replaced"])
def test_each_run_sees_what_the_one_before_left(case, arch, request):
    if arch == "vulkan":
        request.getfixturevalue("vulkan_device")
    precision = None if arch == "cpu" else DType.FLOAT16
    built = build(case, arch, precision, **({"batch": 4, "seq": 64, "past": 256} if case is DECODER else {"batch": 4}))
    with built.load() as model:
        assert len(model.inputs) == len(model.outputs) == 1 and model.manifest["state"]
        for batch in (3, 1):
            steps = [{"batch": batch, "seq": seq} for seq in (5, 1, 1, 40, 1)]
            check_sequence(case, model.run, steps, built.executable.precision)
            model.reset()


def test_a_cache_is_appended_to_in_place():
    plan = build(DECODER).executable.plan
    written = [plan.buffers[buffer] for launch in plan.launches for buffer in launch.writes]
    assert len(plan.launches) == 2 and not any("past" in str(each.shape) for each in written)


@pytest.mark.parametrize("precision", [DType.TFLOAT32, DType.FLOAT8], ids=str)
def test_a_cache_is_not_stored_in_a_type_that_only_operands_have(precision):
    built = build(DECODER, "cuda:sm_90a", precision, batch=4, seq=64, past=256)
    with built.load() as model:
        check_sequence(DECODER, model.run, [{"batch": 2, "seq": seq} for seq in (5, 1)], "float16")


def test_contexts_keep_their_own_state():
    with build(RECURRENT).load() as model:
        first, second, inputs = model.context(), model.context(), {"i": np.array([1])}
        once = first.run(inputs)["y"]
        assert not np.array_equal(first.run(inputs)["y"], once)
        np.testing.assert_array_equal(second.run(inputs)["y"], once)


def test_a_run_that_fails_leaves_the_state_as_it_was():
    with build(RECURRENT).load() as model:

        def run_after_failures(inputs):
            with pytest.raises(buildsys_runtime.Error, match="out of range"):
                model.run({"i": inputs["i"] + 9})
            return model.run(inputs)

        check_sequence(RECURRENT, run_after_failures, [{"batch": 2}] * 3)
        with pytest.raises(buildsys_runtime.Error, match="another batch; reset the context"):
            model.run({"i": np.array([1])})


def test_a_failure_among_several_submitted_runs_resets_the_state():
    with build(RECURRENT).load() as model, model.context() as context:
        context.bind({"i": np.array([7])})
        context.submit(), context.submit()
        with pytest.raises(buildsys_runtime.Error, match="the state was reset"):
            context.wait()
        check_sequence(RECURRENT, context.run, [{"batch": 2}] * 2)


def test_a_full_state_is_refused():
    with build(DECODER, past=4).load() as model:
        check_sequence(DECODER, model.run, [{"batch": 1, "seq": 4}, {"batch": 1, "seq": 1}])
        with pytest.raises(buildsys_runtime.Error, match=r"^(?!.*state:).*the state is full: past may be at most 4"):
            model.run({"x": np.zeros((1, 2, 1, 16), np.float32)})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"presnt_h": "past_h"}, "matches no output of the model; did you mean"),
        ({"present_*": "pst_*"}, "no input 'pst_h'"),
        ({"present_*": "past_h"}, "same number of stars"),
        ({"present_h": "past_h", "y": "past_h"}, "paired twice"),
        ({"present_h": "i"}, r"'present_h' is float32\[batch, 5\], but 'i' is int64\[batch\]"),
    ],
)
def test_a_wrong_pairing_is_refused(state, message):
    with pytest.raises(BuildError, match=message):
        build(RECURRENT, state=state)


def test_inspect_shows_how_far_the_state_may_grow(cli):
    built = build(DECODER, batch=4, seq=64, past=256)
    printed = cli("inspect", built.path)
    assert "grows with the state, up to 256" in printed and "state:started" not in printed
