"""Loops whose iterations are unrolled together give the same answers, within the memory that the recipe allows."""

import numpy as np
import pytest

from buildsys.ir.execute import IN_SLOTS
from buildsys.ir.symbolic import evaluate
from buildsys.ir.tensor_evaluator import evaluate_graph
from tests.cases import each
from tests.support import Case, assert_close

STEPS = each("steps", 37, 1, 10)
MAPPING = Case(
    """(float[steps, 3, 24] x) => (float[steps, 3, 10] y) {
         y = Scan<num_scan_inputs = 1, body = b (float[3, 24] row) => (float[3, 10] out) {
           m = MatMul(row, w)  out = Softmax(m)
         }>(x)
       }""",
    {"w": (24, 10)},
    STEPS,
)
SPELLED_OUT = Case(
    """(float[steps, 2, 24] x, float[2, 10] h) => (float[2, 10] last, float[steps, 2, 10] y, float[steps, 2, 10] z) {
         last, y, z = Scan<num_scan_inputs = 1, body = b (float[2, 10] old, float[2, 24] row)
                                                    => (float[2, 10] new, float[2, 10] out, float[2, 10] free) {
           bias = Exp(h)  m = MatMul(row, w)  free = Add(m, bias)  r = MatMul(old, u)  s = Add(r, free)
           new = Tanh(s)  out = Mul(new, bias)
         }>(h, x)
       }""",
    {"w": (24, 10), "u": (10, 10)},
    STEPS,
)
LSTM = Case(
    """(float[steps, 2, 24] x) => (float[steps, 2, 2, 8] y) {
         y = LSTM<hidden_size = 8, direction = "bidirectional">(x, w, r)
       }""",
    {"w": (2, 32, 24), "r": (2, 32, 8)},
    STEPS,
)
CASES = {"mapping": MAPPING, "spelled_out": SPELLED_OUT, "lstm": LSTM}


def memory(plan, steps):
    sizes = {symbol: steps if symbol.name == "steps" else 0 for symbol in plan.dimensions}
    slots = {}
    for buffer in (buffer for buffer in plan.buffers if buffer.place in IN_SLOTS):
        slot = evaluate(buffer.slot, sizes)
        slots[slot] = max(slots.get(slot, 0), evaluate(buffer.bytes, sizes))
    return evaluate(plan.arena_bytes, sizes) + sum(slots.values())


@pytest.mark.parametrize("name", CASES)
def test_unrolling_keeps_the_answer_and_stays_inside_the_workspace(name):
    case, limit = CASES[name], 16 << 10
    apart, unrolled, bounded = (
        case.build(**options) for options in ({"stitch_depth": 0}, {"stitch_depth": 8}, {"workspace": limit})
    )
    for built in (apart, unrolled, bounded):
        case.check(built)
    used = [memory(built.executable.plan, 37) for built in (apart, unrolled, bounded)]
    assert used[0] < used[1] and used[0] < used[2] <= used[0] + limit * len(apart.executable.plan.loops)
    inputs = case.inputs(STEPS[0])
    assert_close(evaluate_graph(case.tiles(stitch_depth=8).source, inputs), case.expected(inputs))


@pytest.mark.parametrize("arch", ["cuda:sm_90a", "vulkan", "ascend:a2"])
def test_work_ahead_on_the_other_targets(arch, request):
    if arch == "vulkan":
        request.getfixturevalue("vulkan_device")
    SPELLED_OUT.check(SPELLED_OUT.build(arch=arch, stitch_depth=8))


def test_no_steps_and_spare_places_raise_no_error():
    case = Case(
        """(int64[steps] i) => (float[steps, 4] y) {
             y = Scan<num_scan_inputs = 1, body = b (int64 k) => (float[4] out) {
               j = Sub(k, three)  out = Gather(table, j)
             }>(i)
           }""",
        {"table": (2, 4), "three": np.array(3)},
        STEPS,
    )
    with case.build(stitch_depth=8).load() as model:
        for steps in (11, 0):
            inputs = {"i": np.full(steps, 4)}
            assert model.run(inputs)["y"].shape == (steps, 4)
