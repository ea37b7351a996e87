"""`buildsys tune`, on the CPU. Which candidate wins depends on the machine, so no test depends on that."""

import itertools

import buildsys_runtime
import numpy as np
import onnx
import pytest
import yaml
from click.testing import CliRunner

import buildsys
from buildsys.bundle.reader import read_manifest
from buildsys.commands.main import cli
from buildsys.errors import Refused
from buildsys.ir.target import TileRequest
from buildsys.passes.tile.schedule import candidate_schedules, tuning_key
from buildsys.targets import find_target
from buildsys.targets.cpu.backend import CpuBackend
from buildsys.tuning.modes import time_bundles
from buildsys.tuning.search import Search
from buildsys.tuning.session import Session
from buildsys.tuning.turns import is_steadily_faster, take_turns
from tests.cases import each
from tests.runtime.test_state import DECODER
from tests.support import Case, assert_close

CASE = Case(
    "(float[rows, 96] x) => (float[rows, 160] y) { product = MatMul(x, w)  y = Softmax(product) }",
    {"w": (96, 160)},
    each("rows", 70, 3),
)


@pytest.fixture
def recipe(tmp_path):
    onnx.save(CASE.model(), tmp_path / "net.onnx")
    path = tmp_path / "net.yaml"
    path.write_text("model: net.onnx\ndims: {rows: {min: 1, max: 500, typical: 70}}\nstitch: graph\n")
    return path


def slant(monkeypatch, whole=9.0):
    """Later candidates seem faster, and the model with all its winners takes `whole` where it took 10."""

    def slanted(*arguments):
        assert time_bundles(*arguments).keys() == {"untuned", "tuned"}
        return {"untuned": [10.0] * 10, "tuned": [whole] * 10}

    monkeypatch.setattr(Search, "microseconds", lambda self, contest, candidate: 10.0 - candidate)
    monkeypatch.setattr("buildsys.tuning.session.time_bundles", slanted)


def tune(recipe, *flags):
    return CliRunner().invoke(cli, ["tune", str(recipe), "--candidates", "3", *flags])


def lock_of(recipe):
    return yaml.safe_load(recipe.with_suffix(".lock").read_text())


def winners(recipe):
    tuned = next(iter(lock_of(recipe).get("tuned", {"": {}}).values()))
    return {key: text for key, text in tuned.items() if key != "whole model"}


def built_schedules(recipe):
    return set(next(iter(lock_of(recipe)["outputs"]["targets"].values()))["kernels"].values())


def test_winners_reach_later_builds_and_outlive_new_weights(recipe, monkeypatch):
    untuned = buildsys.build(recipe, recipe.with_suffix(".bundle")) and built_schedules(recipe)
    slant(monkeypatch)
    assert "tuned 2 groups" in tune(recipe).output
    chosen = {text.partition(" ")[2] for text in winners(recipe).values()}
    assert chosen == built_schedules(recipe) != untuned
    with buildsys_runtime.load(buildsys.build(recipe, recipe.with_suffix(".bundle"), frozen=True)) as model:
        for inputs in map(CASE.inputs, CASE.shapes):
            assert_close(model.run(inputs), CASE.expected(inputs))

    retrained = CASE.model()
    weights = retrained.graph.initializer[0]
    weights.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(weights), weights.name))
    onnx.save(retrained, recipe.parent / "net.onnx")
    buildsys.build(recipe, recipe.with_suffix(".bundle"))
    assert built_schedules(recipe) == chosen
    assert "tuned 0 groups" in tune(recipe).output


def test_winners_that_slow_the_whole_model_are_dropped_even_after_an_interruption(recipe, monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    untuned = buildsys.build(recipe, recipe.with_suffix(".bundle")) and built_schedules(recipe)
    slant(monkeypatch, whole=10.5)
    with monkeypatch.context() as patch:
        patch.setattr(Session, "time_whole", interrupt)
        assert tune(recipe).exit_code == 130
    assert {text.partition(" ")[2] for text in winners(recipe).values()} != untuned
    assert "10.0 us untuned, 10.5 us tuned; that is no steady gain" in tune(recipe).output
    assert built_schedules(recipe) == untuned
    output = tune(recipe).output
    assert "tuned 0 groups" in output and "whole model" not in output


def test_a_device_that_slows_as_it_goes_favours_neither_side():
    clock = itertools.count(1000)
    times = take_turns({name: lambda repeats: next(clock) for name in "ab"})
    assert not is_steadily_faster(times["a"], times["b"]) and not is_steadily_faster(times["b"], times["a"])


def test_a_refused_schedule_gives_way_in_every_command(recipe, monkeypatch, cli):
    def refusing(self, kernels, *rest):
        if refused := favourites & {each.name for each in kernels}:
            raise Refused("it spills", refused)
        return compile_kernels(self, kernels, *rest)

    recipe.write_text("{model: net.onnx, dims: {rows: 70}, stitch: graph}")
    buildsys.build(recipe, recipe.with_suffix(".bundle"))
    favourites = set(next(iter(lock_of(recipe)["outputs"]["targets"].values()))["kernels"])
    before, compile_kernels = built_schedules(recipe), CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", refusing)
    recipe.with_suffix(".lock").unlink()
    with buildsys_runtime.load(buildsys.build(recipe, recipe.with_suffix(".bundle"))) as model:
        assert_close(model.run(inputs := CASE.inputs({"rows": 70})), CASE.expected(inputs))
    buildsys.build(recipe, recipe.with_suffix(".bundle"), frozen=True)
    assert not before & built_schedules(recipe)
    assert all(each in cli("explain", recipe) for each in built_schedules(recipe))
    pins = lock_of(recipe)
    assert len(next(iter(pins["outputs"]["targets"].values())).pop("refused")) == 2
    recipe.with_suffix(".lock").write_text(yaml.safe_dump(pins))
    assert "tuned 2 groups" in tune(recipe).output
    assert not before & built_schedules(recipe)


@pytest.mark.parametrize(("persistent", "winner"), [(8.0, "persistent"), (9.9, "graph")])
def test_the_faster_mode_is_kept_where_the_recipe_names_none(recipe, monkeypatch, persistent, winner):
    def slanted(*arguments):
        assert time_bundles(*arguments).keys() == {"graph", "persistent"}
        return {"graph": [10.0] * 7, "persistent": [persistent] * 7}

    def built_mode():
        (target,) = read_manifest(buildsys.build(recipe, recipe.with_suffix(".bundle")))["targets"].values()
        return target["stitch"]

    named = recipe.read_text()
    recipe.write_text(named.replace("stitch: graph\n", ""))
    monkeypatch.setattr("buildsys.tuning.targets.time_bundles", slanted)
    assert f"stitch: {winner}" in tune(recipe).output
    assert built_mode() == winner
    recipe.write_text(named)
    assert built_mode() == "graph"


@pytest.mark.parametrize(
    ("arch", "stitch", "is_taken"),
    [("cpu", "persistent", True), ("cuda:sm_90a", "graph", True), ("cuda:sm_90a", "persistent", False)],
)
def test_only_a_persistent_kernel_on_cuda_passes_winners_over(arch, stitch, is_taken):
    tiles = CASE.tiles(arch=arch, stitch=stitch)
    group = tiles.groups[-1]
    chosen = [each.schedule for each in group.variants]
    candidates = candidate_schedules(group.program, find_target(arch).as_persistent(), TileRequest())
    winner = next(each for each in candidates if each not in chosen)
    tuned = CASE.tiles(arch=arch, stitch=stitch, tuned={tuning_key(group, tiles): str(winner)})
    assert (winner in [each.schedule for each in tuned.groups[-1].variants]) == is_taken


def test_a_target_that_would_use_no_winner_is_not_tuned(recipe, monkeypatch):
    recipe.write_text("model: net.onnx\ndims: {rows: 1}\ntarget: cuda:sm_90a\nstitch: persistent\n")
    monkeypatch.setattr(buildsys_runtime, "devices", lambda: {"cuda": ["a card"]})
    result = tune(recipe)
    assert result.exit_code == 0 and "cuda:sm_90a: skipped" in result.output


def test_the_modes_are_timed_with_the_state_and_never_overfill_it(tmp_path):
    onnx.save(DECODER.model(), tmp_path / "net.onnx")
    recipe = tmp_path / "net.yaml"
    dims = "{batch: 1, seq: 2, past: {min: 0, max: 9, typical: 8}}"
    recipe.write_text(f"model: net.onnx\ndims: {dims}\nstate: {{present_*: past_*}}\n")
    np.savez(tmp_path / "in.npz", x=np.ones((1, 2, 2, 16), np.float32))
    result = tune(recipe, "--candidates", "2", "--input", str(tmp_path / "in.npz"))
    assert result.exit_code == 0 and "us as persistent" in result.output, result.output


def test_an_interrupted_run_keeps_its_winners_and_the_next_does_the_rest(recipe, monkeypatch):
    decide = Search.decide

    def once(self, contest):
        monkeypatch.setattr(Search, "decide", interrupt)
        return decide(self, contest)

    def interrupt(self, contest):
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, "decide", once)
    assert tune(recipe).exit_code == 130
    assert len(winners(recipe)) == 1
    monkeypatch.setattr(Search, "decide", decide)
    assert "tuned 1 groups" in tune(recipe).output
    assert len(winners(recipe)) == 2


def test_a_fast_candidate_with_other_results_never_wins(recipe, monkeypatch):
    untuned = buildsys.build(recipe, recipe.with_suffix(".bundle")) and built_schedules(recipe)
    run = buildsys_runtime.Context.run

    def wrong_unless_first(self, inputs, stream):
        switched = any(len(array) > 1 for name, array in inputs.items() if name != "x")
        return {name: array + switched for name, array in run(self, inputs).items()}

    monkeypatch.setattr(buildsys_runtime.Context, "run", wrong_unless_first)
    slant(monkeypatch)
    assert tune(recipe).exit_code == 0
    assert built_schedules(recipe) == untuned


def test_a_device_fault_names_the_candidate_and_is_not_met_again(recipe, monkeypatch):
    def fault(self, launches, repeats):
        raise buildsys_runtime.Error("launch failure")

    with monkeypatch.context() as patch:
        patch.setattr(Search, "_seconds", fault)
        output = tune(recipe).output
    (schedule,) = winners(recipe).values()
    assert f"the device failed while timing {schedule}" in output
    assert "tuned 1 groups" in tune(recipe).output


def test_it_keeps_to_the_budget(recipe):
    assert "the budget ran out with 2 left" in tune(recipe, "--budget", "0").output
    assert not winners(recipe)
    assert "keep any winner" in tune(recipe, "--budget", "0", "--again").output
    assert "nan is not a number of seconds" in tune(recipe, "--budget", "nan").output
    assert "tuned 2 groups" in tune(recipe, "--budget", "inf").output


def test_a_winner_that_is_no_longer_legal_is_passed_over(recipe):
    tune(recipe)
    pins = lock_of(recipe)
    pins["tuned"] = {name: dict.fromkeys(found, "gone row=7") for name, found in pins["tuned"].items()}
    recipe.with_suffix(".lock").write_text(yaml.safe_dump(pins))
    assert "tuned 2 groups" in tune(recipe).output


def test_refusals(recipe):
    assert "has no target 'cuda'" in tune(recipe, "--target", "cuda").output
    buildsys.build(recipe, recipe.with_suffix(".bundle"))
    recipe.with_suffix(".lock").write_text(yaml.safe_dump(lock_of(recipe) | {"tuned": ["x"]}))
    assert "is damaged" in tune(recipe).output
