import hashlib
import os
import shutil
import types

import buildsys_runtime
import huggingface_hub
import numpy as np
import pytest
import yaml

from buildsys.cache import jobs
from buildsys.targets import FAMILIES
from buildsys.targets.cpu.backend import CpuBackend
from tests.project.conftest import SCALE, Project, finish
from tests.support import Case

TARGETS = {"cpu": "cpu", "cuda": "cuda:sm_90a", "vulkan": "vulkan", "ascend": "ascend:a2"}
# Its weights come from folding functions whose vector forms differ between hosts.
FOLDED = Case(
    """(float[3, 16] x) => (float[3, 32] y) {
         power = Pow(positive, exponents)
         curve = Tanh(power)
         grown = Exp(curve)
         w = MatMul(grown, mix)
         y = MatMul(x, w)
       }""",
    {"positive": (16, 64), "exponents": (16, 64), "mix": (64, 32)},
)


def test_two_hosts_build_the_same_bytes(tmp_path):
    settings = f"precision: fp16\ntargets: [{', '.join(TARGETS[family] for family in FAMILIES)}]"
    first, second = (Project(tmp_path / name, FOLDED, settings) for name in ("a", "somewhere/élse"))
    found = " ".join(np.show_config("dicts")["SIMD Extensions"].get("found", ()))
    processes = [
        first.start(
            "build", "net.yaml", BUILDSYS_CACHE=tmp_path / "one", PYTHONHASHSEED=1, BUILDSYS_JOBS=1, LC_ALL="C"
        ),
        second.start(
            *("build", second.recipe),
            BUILDSYS_CACHE=tmp_path / "two",
            PYTHONHASHSEED=2,
            BUILDSYS_JOBS=3,
            LC_ALL="C.UTF-8",
            TZ="Asia/Tokyo",
            NPY_DISABLE_CPU_FEATURES=found,
            OPENBLAS_CORETYPE="Nehalem",
        ),
    ]
    for process in processes:
        finish(process)
    data = first.bundle.read_bytes()
    assert first.lock.read_text() == second.lock.read_text()
    assert data == second.bundle.read_bytes()
    assert os.fsencode(tmp_path) not in data and b"site-packages" not in data
    assert yaml.safe_load(first.lock.read_text())["outputs"]["bundle"]["sha256"] == hashlib.sha256(data).hexdigest()


def test_every_thread_count_gives_the_same_bits(project, cli):
    cli("build", "net.yaml")
    inputs = project.case.inputs({"batch": 333})
    results = {buildsys_runtime.load(project.bundle, threads=n).run(inputs)["y"].tobytes() for n in (1, 2, 3, 7)}
    assert len(results) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("weight", "model.external.net.data: "),
        ("option", "targets.cpu.options.stitch: graph -> off"),
        ("dimension", "interface.dims"),
        ("toolchain", "-> ziglang 99"),
        ("result", "its result differs"),
    ],
)
def test_frozen_names_the_cause_and_a_plain_build_accepts_it(project, cli, monkeypatch, change, cause):
    assert "does not exist" in cli("build", "net.yaml", "--frozen", status=2)
    assert "Wrote net.lock" in cli("build", "net.yaml")
    cli("build", "net.yaml", "--frozen")
    if change == "weight":
        project.change_one_weight()
    elif change == "toolchain":
        monkeypatch.setattr(CpuBackend, "toolchain", lambda self, compiler: "ziglang 99")
    elif change == "result":
        project.lock.write_text(project.lock.read_text().replace("-O2", "-O3"))
    else:
        project.configure("stitch: {mode: off}" if change == "option" else "dims: {batch: {max: 8}}")
    before = project.lock.read_bytes(), project.bundle.stat().st_mtime_ns

    printed = cli("build", "net.yaml", "--frozen", status=1)
    assert cause in printed and "buildsys lock net.yaml" in printed
    assert (project.lock.read_bytes(), project.bundle.stat().st_mtime_ns) == before
    assert "Updated net.lock" in cli("build", "net.yaml")
    cli("build", "net.yaml", "--frozen")


@pytest.mark.parametrize("text", ["", "<<<<<<< ours\na: [", "[" * 5000, "inputs: &a {}\noutputs: *a", "format: 2"])
def test_a_damaged_or_later_lock_is_refused_and_kept(project, cli, text):
    project.lock.write_text(text)
    assert "net.lock" in cli("build", "net.yaml", status=2)
    assert project.lock.read_text() == text


def test_only_what_changed_is_built_again(project, cli, monkeypatch):
    cli("build", "net.yaml")
    good = project.bundle.read_bytes()
    assert "Nothing changed" in cli("build", "net.yaml")
    project.bundle.write_bytes(bytes(len(good)))
    cli("build", "net.yaml")
    assert project.bundle.read_bytes() == good

    compiled, run = [], jobs._run
    monkeypatch.setattr(jobs, "_run", lambda job: compiled.append(job) or run(job))
    times = (project.folder / "net.data").stat()
    project.change_one_weight()
    os.utime(project.folder / "net.data", ns=(times.st_atime_ns, times.st_mtime_ns))
    cli("build", "net.yaml")
    assert project.bundle.read_bytes() != good and not compiled

    monkeypatch.setattr(jobs.Cache, "put", lambda *arguments: None)  # so that the new kernel is new on every run
    project.configure("tiling: [{match: y, vec: [7, 32]}]")
    cli("build", "net.yaml")
    assert len({name for job in compiled for name in job.files if name.endswith(".c")}) == 1


def test_the_hub_commit_stays_until_it_is_updated(tmp_path, cli, monkeypatch):
    commits, newest = ("a" * 40, "b" * 40), ["a" * 40]
    for commit in commits:
        snapshot = Project(tmp_path / "snapshots" / commit, SCALE)
    snapshot.change_one_weight()

    def cached(repository, file, revision):
        return str(tmp_path / "snapshots" / (revision or newest[0]) / file)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", lambda url: types.SimpleNamespace(commit_hash=newest[0])
    )
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.yaml").write_text("model: {hub: someone/net, file: net.onnx}")
    cli("build", "net.yaml")
    newest[0] = commits[1]
    shutil.rmtree("build")
    cli("build", "net.yaml", "--frozen")
    assert "Updated" not in cli("lock", "net.yaml")
    assert f"model.commit: {commits[0]} -> {commits[1]}" in cli("lock", "--update", "net.yaml")
    cli("build", "net.yaml", "--frozen")
