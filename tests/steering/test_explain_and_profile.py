"""What `explain` and `profile` print and write."""

import json
from itertools import pairwise

import numpy as np

from buildsys.profiling.limits import Limits
from buildsys.profiling.measuring import Cost, Profile
from tests.cuda.devices import has_hopper
from tests.project.conftest import NETWORK, Project
from tests.runtime.test_state import RECURRENT


def test_explain_tells_each_group_and_why_it_stands_alone(tmp_path, cli):
    project = Project(tmp_path, NETWORK, "targets: [cpu, {arch: sm90, precision: fp16}, 'ascend:a2']")
    text = cli("explain", project.recipe, "--target", "cuda")
    assert "hidden, active" in text and "multiplies float16" in text and "bytes of shared" in text
    assert "the GEMM's tile does not span the reduced axis" in text and "cpu:" not in text
    launches = json.loads(cli("explain", project.recipe, "--json"))
    assert [each["nodes"] for each in launches["cpu"]] == [["hidden", "active"], ["scores"], ["y"]]
    assert all(each["microseconds"] > 0 for each in launches["cpu"])
    assert {each["microseconds"] for each in launches["ascend:a2"]} == {None}

    project.configure(f"tiling: [{{match: {launches['cpu'][1]['group']}, cube: {{m: 5}}}}]")
    assert "row=5 " in cli("explain", project.recipe)
    assert "it has cpu" in cli("explain", project.recipe, "--target", "vulkan", status=2)


def test_a_profile_has_every_launch_in_order(arch, tmp_path, cli):
    project = Project(tmp_path, NETWORK, f"target: {arch}\ndims: {{batch: {{max: 512, typical: 300}}}}")
    cli("build", project.recipe, "-o", project.bundle)
    emulate = arch.startswith("ascend") or (arch.startswith("cuda") and not has_hopper())
    flags = ["--emulate"] * emulate + ["--seconds", 0.01, "--trace", tmp_path / "t.json"]
    text = cli("profile", project.bundle, *flags)
    assert ("% compute" in text or "% memory" in text) != emulate
    assert ("modelled, not measured" in text) == arch.startswith("ascend")

    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tasks = [each for each in events if each["ph"] == "X"]
    count = json.loads(cli("inspect", project.bundle, "--json"))["targets"][arch]["launches"]
    ends = [max(each["ts"] + each["dur"] for each in tasks if each["args"]["launch"] == n) for n in range(count)]
    assert ends == sorted(ends) and all(each["name"] in text for each in tasks)
    for track in {each["tid"] for each in tasks}:
        spans = [(each["ts"], each["ts"] + each["dur"]) for each in tasks if each["tid"] == track]
        assert all(end <= start + 1e-6 for (_, end), (start, _) in pairwise(spans))
    if arch.startswith("ascend"):
        assert {"M", "V", "MTE1", "MTE2", "FIX"} <= {each["args"]["name"] for each in events if each["ph"] == "M"}


def test_a_share_is_of_the_nearer_limit():
    profile = Profile(np.zeros((0, 4), np.int64), [], "", [], {}, Limits(operations=100, bytes=10))
    assert profile.share(Cost(10, 500, 20)) == " 50% compute" and profile.share(Cost(10, 100, 80)) == " 80% memory"


def test_a_bundle_with_state_is_timed_after_the_runs_that_lead_up_to_it(tmp_path, cli):
    project = Project(tmp_path, NETWORK, "state: {present_h: past_h}")
    project.save_model(RECURRENT.model())
    np.savez(tmp_path / "step.npz", i=np.array([1, 0]))
    cli("build", project.recipe, "-o", project.bundle)
    assert "ms a run" in cli("bench", project.bundle, *["-i", tmp_path / "step.npz"] * 2, "--seconds", 0)
    assert cli("verify", project.recipe).count("ok ") == 3
