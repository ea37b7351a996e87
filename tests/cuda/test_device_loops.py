"""Branches and loops that the GPU decides by itself."""

import buildsys_runtime
import numpy as np
import pytest

from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target
from tests.cuda.devices import HOPPER, OnBestDevice
from tests.frontend.models import floats, imported
from tests.frontend.test_control_flow import EXAMPLES, HEAD, Example

BRANCH = """If(large) <then_branch = a () => (float[n,4] p) {{ p = Softmax({0}) }},
                       else_branch = b () => (float[n,4] q) {{ q = MatMul({0}, w) }}>"""
DECIDED = {
    "branch": Example(
        f"""(float[n,4] x) => (float[n,4] y) {{
            top = ReduceMax<keepdims=0>(x)  large = Greater(top, one)  z = {BRANCH.format("x")}  y = Add(z, x) }}""",
        [{"x": floats(n, 4) * scale} for n, scale in ((2, 9), (2, 0.01), (30, 9))],
        {"w": floats(4, 4), "one": np.float32(1)},
    ),
    "a branch in a loop that reads by its counter": Example(
        f"""(float[n,4] x, float[6,4] steps, int64 m, bool go) => (float[n,4] y, float[n,4] z) {{
            y, z = Loop(m, go, x, x) <body = b {HEAD}, float[n,4] s, float[n,4] t) =>
                    (bool d, float[n,4] u, float[n,4] v) {{
                step = Gather(steps, i)  moved = Add(t, step)
                top = ReduceMax<keepdims=0>(moved)  large = Greater(top, one)
                u = {BRANCH.format("moved")}  v = Add(s, one)  d = Less(top, limit) }}> }}""",
        [
            {"x": floats(n, 4) + shift, "steps": floats(6, 4), "m": m, "go": go}
            for n, shift, m, go in ((2, -3, 5, True), (2, -3, 0, True), (2, 0, 3, False), (9, 50, 6, True))
        ],
        {"w": floats(4, 4), "one": np.float32(1), "limit": np.float32(40)},
    ),
}


def lowered(example, **options):
    return lower(imported(example.model()), find_target(HOPPER), TargetOptions(HOPPER, **options), Dump(None, ""))


@pytest.mark.parametrize("name", DECIDED)
def test_the_host_takes_no_part(name):
    example = DECIDED[name]
    built = OnBestDevice(compile_graph(imported(example.model()), TargetOptions(HOPPER)))
    plan = built.executable.plan
    assert not plan.measures and all(loop.copies and not loop.ends_segments for loop in plan.loops)
    example.check(built.load().run)
    example.check(built.load(stitch="off").run)


def test_a_counter_out_of_range_ends_the_loop_with_an_error():
    example = DECIDED["a branch in a loop that reads by its counter"]
    run = OnBestDevice(compile_graph(imported(example.model()), TargetOptions(HOPPER))).load().run
    inputs = {"x": floats(2, 4) * 0, "steps": floats(6, 4) * 0, "m": np.array(7), "go": np.array(True)}
    with pytest.raises(buildsys_runtime.Error, match="out of range"):
        run(inputs)
    example.check(run)


def test_an_error_ends_a_loop_that_would_never_end_and_profile_shows_the_steering(tmp_path, cli):
    search = Example(
        f"""(int64[4] x) => (int64 y) {{ y = Loop("", yes, zero) <body = b {HEAD}, int64 j) => (bool d, int64 k) {{
            found = Gather(x, j)  d = Less(found, one)  k = Add(j, one) }}> }}""",
        [{"x": np.array([0, 0, 1, 0])}],
        {"yes": True, "zero": 0, "one": 1},
    )
    built = OnBestDevice(compile_graph(imported(search.model()), TargetOptions(HOPPER)))
    for run in (built.load().run, built.load(stitch="off").run):
        with pytest.raises(buildsys_runtime.Error, match="out of range"):
            run({"x": np.zeros(4, np.int64)})
        search.check(run)
    np.savez(tmp_path / "in.npz", **search.runs[0])
    assert "steer_loop_2" in cli("profile", built.path, "--emulate", "-i", tmp_path / "in.npz")


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_loop_that_sets_a_shape_stays_with_the_host_and_every_graph_keeps_its_meaning(name):
    result = lowered(EXAMPLES[name])
    assert not any(loop.copies and loop.ends_segments for loop in result.plan.loops)
    EXAMPLES[name].check(lambda inputs: evaluate_graph(result.tiles.source, inputs))


def test_without_stitching_the_host_drives():
    assert not any(loop.copies for loop in lowered(DECIDED["branch"], stitch="off").plan.loops)
