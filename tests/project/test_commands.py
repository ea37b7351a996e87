import json
import shutil
import sys

import numpy as np
import onnx
import pytest

import buildsys
from buildsys.commands.main import COMMANDS
from tests.project.conftest import NETWORK, finish
from tests.support import Case, assert_close


def test_build_run_inspect_and_bench(project, cli):
    assert "build/net.bundle" in cli("build", "net.yaml", "--dump", "dump")
    assert any((project.folder / "dump").rglob("*.c"))
    assert "float32 [3, 32]" in cli("run", project.bundle, "--input", "in.npz", "--output", "out.npz")
    assert_close(dict(np.load("out.npz")), NETWORK.expected(project.inputs))

    manifest = json.loads(cli("inspect", project.bundle, "--json"))
    target = manifest["targets"]["cpu"]
    assert manifest["format_version"] == 1 and target["launches"] == len(target["steps"]) > 0
    assert {node for kernel in target["kernels"] for node in kernel["nodes"]} == {"hidden", "active", "scores", "y"}
    assert all(kernel["name"] in cli("inspect", project.bundle) for kernel in target["kernels"])

    printed = cli("bench", project.bundle, "--seconds", "0.01", "--dim", "batch=5", "--launches")
    assert "x [5, 24]" in printed and "generated" in printed and target["kernels"][0]["name"] in printed


def test_emulate_runs_the_cuda_target(project, cli):
    project.configure("dims: {batch: 3}\ntargets: [cpu, cuda:sm_90a]")
    cli("build", "net.yaml")
    assert "Ran cuda:sm_90a" in cli("run", project.bundle, "--input", "in.npz", "--output", "out.npz", "--emulate")
    assert_close(dict(np.load("out.npz")), NETWORK.expected(project.inputs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("build nothing.yaml", "nothing.yaml"),
        ("build net.yaml -o build", "is not a regular file"),
        ("build net.yaml -o net.onnx", "is an input of the build"),
        ("build net.yaml -o net.yaml/net.bundle", "cannot write net.yaml/net.bundle"),
        ("inspect net.onnx", "net.onnx is damaged or is not a bundle"),
        ("inspect in.npz", "manifest.json"),
        ("inspect nothing", "No such file"),
        ("run net.onnx --input in.npz", "cannot load net.onnx: damaged or not a bundle"),
        ("run build/net.bundle --input net.yaml", "net.yaml"),
        ("run build/net.bundle --input wrong.npz", "axis 1 is 5, but must be 24"),
        ("run build/net.bundle --input in.npz --target cuda", "no target 'cuda'; it has cpu"),
        ("run build/net.bundle --input in.npz --emulate", "not for cpu"),
        ("bench build/net.bundle --dim rows=2", "no dimension 'rows'; it has batch"),
        ("biuld", "No such command"),
    ],
)
def test_bad_input_is_named_with_status_2(project, cli, arguments, message):
    cli("build", "net.yaml")
    np.savez("wrong.npz", x=np.zeros((2, 5), np.float32))
    assert message in cli(*arguments.split(), status=2)


def test_a_failed_build_leaves_the_bundle_and_the_lock(project, cli):
    cli("build", "net.yaml")
    before = project.bundle.read_bytes(), project.lock.read_bytes()
    project.configure("compiler: cc -include nothing.h")
    assert "nothing.h" in cli("build", "net.yaml", status=2)
    assert (project.bundle.read_bytes(), project.lock.read_bytes()) == before
    assert list(project.bundle.parent.iterdir()) == [project.bundle]


def test_diff_tells_what_differs(project, cli):
    cli("build", "net.yaml")
    shutil.copy(project.bundle, "old.bundle")
    assert "the same" in cli("diff", "old.bundle", project.bundle)
    project.change_one_weight()
    cli("build", "net.yaml")
    printed = cli("diff", "old.bundle", project.bundle, status=1)
    assert "model.external.net.data" in printed and "cpu weights changed: " in printed and "kernels" not in printed
    project.configure("tiling: [{match: y, vec: [2, 32]}]")
    cli("build", "net.yaml")
    printed = cli("diff", "old.bundle", project.bundle, "--sources", status=1)
    assert "cpu kernels added" in printed and "row=2" in printed and "+++ new/cpu/" in printed


def test_programs_get_json(project, cli):
    cli("build", "net.yaml")
    assert json.loads(cli("bench", project.bundle, "--seconds", 0, "--json"))["host"]["runs"] == 5
    assert json.loads(cli("profile", project.bundle, "--seconds", 0, "--json"))["kernels"][0]["launches"]
    assert json.loads(cli("diff", project.bundle, project.bundle, "--json")) == {"same": True, "differences": []}
    assert {"build", "run"} <= {each["purpose"] for each in json.loads(cli("doctor", "--json"))["findings"]}
    (summary,) = json.loads(cli("explain", "net.yaml", "--summary", "--json")).values()
    assert "GEMMs" in summary["time"] and any("batch: {typical: N}" in line for line in summary["advice"])


def test_diff_fails_on_a_bound_or_a_broken_interface(project, cli):
    cli("build", "net.yaml", "-o", "old.bundle")
    project.shift_weights()
    cli("build", "net.yaml", "-o", "new.bundle")
    both = ("diff", "old.bundle", "new.bundle", "--seconds", 0)
    assert "Within the bounds" in cli(*both, "--min-cosine", -1)
    assert "FAILED: y of in.npz has the error" in cli(*both, "-i", "in.npz", "--max-error", 0, status=1)
    assert "times as long, over 0" in cli(*both, "--min-cosine", -1, "--max-slowdown", 0, status=1)
    project.configure("dims: {batch: {max: 2}}")
    cli("build", "net.yaml", "-o", "new.bundle")
    assert "it would break clients: axis 0" in cli(*both, "--min-cosine", -1, status=1)


def test_diff_sees_a_scale_and_sequences_and_generates_no_integers(tmp_path, cli):
    def bundle(name, text, **weights):
        onnx.save(Case(text, weights).model(), tmp_path / f"{name}.onnx")
        (tmp_path / f"{name}.yaml").write_text(f"model: {name}.onnx")
        return buildsys.build(tmp_path / f"{name}.yaml", tmp_path / f"{name}.bundle")

    text = "(float[8] x) => (seq(float[8]) y) { p = Mul(x, w)  y = SequenceConstruct(x, p) }"
    old, new = (bundle(str(factor), text, w=np.full(8, factor, np.float32)) for factor in (2, 8))
    assert "y.1 of generated is 4 times as large" in cli(
        "diff", old, new, "--min-cosine", 0.9, "--seconds", 0, status=1
    )
    np.savez(tmp_path / "in.npz", x=np.ones(8, np.float32))
    assert "y.1" in cli("run", old, "-i", tmp_path / "in.npz")
    ids = bundle("ids", "(int64[8] x) => (int64[8] y) { y = Neg(x) }")
    assert "give samples with --input" in cli("diff", ids, ids, "--max-error", 0, status=2)


def test_doctor_names_toolchains_and_devices(cli):
    printed = cli("doctor")
    assert "ziglang" in printed and "nvcc" in printed and "device 0" in printed


def test_every_command_has_help(cli):
    assert all(f"buildsys {name}" in cli(name, "--help") for name in COMMANDS)


def test_other_systems_are_refused(cli, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    assert "only on Linux, not on darwin" in cli("doctor", status=2)
    with pytest.raises(buildsys.BuildError, match="only on Linux"):
        buildsys.build("net.yaml")


def test_a_build_with_nothing_to_do_does_not_import_the_compiler(project, cli):
    cli("build", "net.yaml")
    printed = finish(project.start("build", "net.yaml", PYTHONPROFILEIMPORTTIME=1))
    assert "Nothing changed" in printed and "buildsys.pipeline" in printed
    assert "buildsys.frontend" not in printed and "ml_dtypes" not in printed
