"""No output replaces an input, or a file of another kind."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest

import buildsys
from buildsys import pipeline
from buildsys.commands import explain, init, profile, run
from buildsys.lock.check import Lock
from tests.project.conftest import SCALE, Project

# Each command, the file that it wrote before, and those of its inputs that matter.
BUILD_INPUTS = ("net.yaml", "base.yaml", "net.lock", "net.onnx", "net.data", "in.npz")
WRITERS = {
    "build net.yaml -o": ("old.bundle", BUILD_INPUTS),
    "explain net.yaml --html": ("old.html", BUILD_INPUTS),
    "run build/net.bundle -i in.npz -o": ("old.npz", ("build/net.bundle", "in.npz")),
    "profile build/net.bundle --seconds 0.01 --input in.npz --html": ("old.html", ("build/net.bundle", "in.npz")),
    "profile build/net.bundle --seconds 0.01 --input in.npz --trace": ("old.json", ("build/net.bundle", "in.npz")),
    "init net.onnx --force -o": ("old.yaml", ("net.onnx", "net.data")),
}


@pytest.fixture
def built(tmp_path, monkeypatch, cli):
    project = Project(tmp_path / "project", SCALE, "extends: base.yaml")
    monkeypatch.chdir(project.folder)
    Path("base.yaml").write_text("samples: [in.npz]")
    cli("build", "net.yaml")
    return project


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def forbid_work(monkeypatch):
    def fail(*arguments, **options):
        pytest.fail("the refusal must come before the work")

    for owner, name in ((pipeline, "describe_model"), (explain, "lower"), (run, "open_bundle")):
        monkeypatch.setattr(owner, name, fail)
    monkeypatch.setattr(profile, "open_traced", fail)
    monkeypatch.setattr(init, "recipe_text", fail)


@pytest.mark.parametrize("command", WRITERS)
def test_an_input_is_refused_however_it_is_spelled(built, cli, monkeypatch, command):
    os.symlink(".", "here")
    forbid_work(monkeypatch)
    for number, name in enumerate(WRITERS[command][1]):
        os.symlink(name, f"soft{number}")
        os.link(name, f"hard{number}")
        before = contents()
        for spelling in (name, built.folder / name, f"no/../{name}", f"here/{name}", f"soft{number}", f"hard{number}"):
            assert "is an input of the" in cli(*command.split(), spelling, status=2)
        assert contents() == before


def test_only_a_file_of_the_same_kind_is_replaced(built, cli, monkeypatch):
    monkeypatch.setattr(profile, "measure_limits", lambda *arguments: None)
    monkeypatch.setattr(profile.Profile, "hold_against", lambda *arguments: None)
    for command, (own, _) in WRITERS.items():
        Path(own).write_bytes(b"")
        cli(*command.split(), own)
        os.chmod(own, 0o600)
        os.utime(own, (0, 0))
        cli(*command.split(), own)
        assert os.stat(own).st_mtime > 0 and os.stat(own).st_mode & 0o777 == 0o600
    Path("notes").write_text("a week's work")
    Path("tokenizer.json").write_text('{"version": "1.0", "model": {"vocab": {"traceEvents": 1}}}')
    with zipfile.ZipFile("other.zip", "w") as archive:
        archive.writestr("manifest.json", "{}")
    others = {"notes", "tokenizer.json", "other.zip", "net.onnx", "net.lock", *(own for own, _ in WRITERS.values())}
    forbid_work(monkeypatch)
    for command, (own, _) in WRITERS.items():
        for other in others - {own}:
            disguised = shutil.copy(other, Path(own).with_stem("disguised"))
            assert "of another kind" in cli(*command.split(), disguised, status=2)
            assert disguised.read_bytes() == Path(other).read_bytes()


def test_a_bundle_that_is_cut_short_and_a_recipe_with_a_typo_are_still_of_their_kinds(built, cli):
    good = built.bundle.read_bytes()
    built.bundle.write_bytes(good[:500])
    assert buildsys.build("net.yaml").read_bytes() == good
    Path("old.yaml").write_text("model: net.onnx\ndims: {batch: [\n")
    cli("init", "net.onnx", "--force", "-o", "old.yaml")


def test_paths_that_hold_nothing_yet_may_be_taken_too(built, cli):
    built.lock.unlink()
    assert "is an input of the build" in cli("build", "net.yaml", "-o", "net.lock", status=2)
    assert "where the web page goes" in cli("profile", built.bundle, "--html", "x", "--trace", "./x", status=2)
    zipfile.ZipFile(built.bundle).extractall("unpacked")
    assert "is an input" in cli("run", "unpacked", "-i", "in.npz", "-o", "unpacked/out.npz", status=2)
    assert "Not a directory" in cli("verify", "net.yaml", "--reproducer", "net.onnx", status=2)


def during_the_build(monkeypatch, action):
    compile_graph = pipeline.compile_graph
    monkeypatch.setattr(pipeline, "compile_graph", lambda *arguments: (action(), compile_graph(*arguments))[1])


def test_a_file_that_appears_during_the_build_is_kept(built, monkeypatch):
    during_the_build(monkeypatch, lambda: Path("late").write_text("mine"))
    with pytest.raises(buildsys.BuildError, match="of another kind"):
        buildsys.build("net.yaml", "late")
    assert Path("late").read_text() == "mine"


def test_winners_that_are_saved_during_a_build_are_kept(built, cli, monkeypatch):
    built.change_one_weight()
    during_the_build(monkeypatch, lambda: Lock(built.recipe, frozen=False).save_winners("cpu", {"group": "measured"}))
    assert "winners changed during the build" in cli("build", "net.yaml")
    assert Lock(built.recipe, frozen=False).pins["tuned"] == {"cpu": {"group": "measured"}}


def test_a_dump_replaces_only_an_earlier_dump(built, cli):
    Path("mine/cpu/sources").mkdir(parents=True)
    Path("mine/cpu/sources/kernel.c").write_text("mine")
    assert "no dump's" in cli("build", "net.yaml", "--dump", "mine", status=2)
    assert "is not a folder" in cli("build", "net.yaml", "--dump", "net.onnx", status=2)
    cli("build", "net.yaml", "--dump", "dump")
    first = next(Path("dump/cpu").glob("00_*"))
    for linked, status in (("net.yaml", 2), (built.bundle, 2), ("mine/cpu/sources/kernel.c", 0)):
        first.unlink()
        os.link(linked, first)
        before = Path(linked).read_bytes()
        cli("build", "net.yaml", "--dump", "dump", status=status)
        assert Path(linked).read_bytes() == before
