"""A recurrent layer's step is one kernel: the GEMM of the state, with the cell as its epilogue."""

from dataclasses import replace

import buildsys_runtime
import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.recipe.options import Fusion
from tests.cuda.devices import AMPERE, HOPPER, build, source_of
from tests.support import Case


def layer(operator, hidden, attributes="", directions=1, lengths=False, peepholes=False):
    width = {"LSTM": 4, "GRU": 3, "RNN": 1}[operator] * hidden
    direction = "bidirectional" if directions == 2 else "forward"
    text = f"""(float[9, n, 8] x, float[{directions}, n, {hidden}] first {", int32[n] lengths" * lengths})
        => (float[9, {directions}, n, {hidden}] y, float[{directions}, n, {hidden}] last) {{
        y, last = {operator}<hidden_size = {hidden}, direction = "{direction}" {attributes}>
            (x, w, r, b, {"lengths" if lengths else '""'}, first {", first, p" * peepholes})
    }}"""
    shapes = {"w": (width, 8), "r": (width, hidden), "b": (2 * width,)} | ({"p": (3 * hidden,)} if peepholes else {})
    random = np.random.default_rng(0)
    weights = {name: random.normal(0, 0.2, (directions, *shape)).astype("f") for name, shape in shapes.items()}
    return Case(text, weights, ({"n": 3}, {"n": 17}), integers_below=10, least_size=1)


def step_of(tiles):
    """The launches of each iteration, without those that work ahead."""
    loop, *ahead = tiles.loops
    return [tiles.groups[n] for n in loop.span if not any(n in each.span for each in ahead)]


@pytest.mark.parametrize(
    ("case", "arch"),
    [
        (layer("LSTM", 24, lengths=True, peepholes=True), HOPPER),
        (layer("GRU", 16, ", linear_before_reset = 1", directions=2), HOPPER),
        (layer("LSTM", 12), AMPERE),
        (layer("RNN", 16), HOPPER),
    ],
    ids=["lstm", "both ways", "no wgmma", "rnn"],
)
def test_a_step_is_one_launch(case, arch):
    assert len(step_of(case.tiles(arch=arch, precision=DType.FLOAT16))) == 1
    case.check(build(case, arch=arch))


def test_a_cell_follows_a_split_of_k():
    case = replace(layer("LSTM", 64), shapes=({"n": 2},))
    case = replace(case, text=case.text.replace("n, 8]", "n, 64]"), weights=case.weights | {"w": case.weights["r"]})
    case.check(build(case, template="warpgroup_gemm", request=TileRequest(m=64, n=32, k=16), split=2))


def test_a_persistent_kernel_runs_cells():
    case = layer("LSTM", 12)
    case.check(case.build(arch=HOPPER, precision=DType.FLOAT16, stitch="persistent"))


def test_gates_that_are_read_apart_are_stored():
    case, apart = layer("GRU", 16, ", linear_before_reset = 1"), {"fusion": Fusion(depth=False)}
    assert all(each.program.gates == 1 for each in case.tiles(arch=HOPPER, precision=DType.FLOAT16, **apart).groups)
    case.check(build(case, settings=apart))


def test_a_state_that_overflows_fp16_fails_the_run():
    case = layer("RNN", 16, ', activations = ["Relu"]')
    inputs = case.inputs({"n": 3})
    with build(case).load() as model, pytest.raises(buildsys_runtime.Error, match="overflows fp16"):
        model.run(inputs | {"first": inputs["first"] * 1e6})


def test_the_host_divides_sizes_so_that_no_step_does():
    built = build(layer("LSTM", 16), settings={"workspace": 1 << 14})
    (step,) = (each for each in built.executable.kernels.values() if each.gates > 1)
    assert step.derived and "modulo(size1" not in source_of(built, step.name)
    layer("LSTM", 16).check(built)
