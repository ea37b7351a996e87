"""Installs outside the checkout, with no network: dependencies come from the environment that runs the tests."""

import json
import os
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np

import buildsys
from bench.servers import Server, free_ports
from tests.project.conftest import ROOT, SCALE, Project
from tests.support import assert_close
from tests.text.bundles import build, vector_of, write_encoder

SHIPPED = ("buildsys", "runtime", "templates", "pyproject.toml", "setup.py", "MANIFEST.in", "LICENSE")
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check", "--no-cache-dir")
OFFLINE = ("--no-deps", "--no-index", "--no-build-isolation")


def run(*command, **options):
    process = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def copy_sources(folder):
    def ignore(parent, names):
        return [name for name in names if name in ("build", "__pycache__") or name.endswith(".egg-info")]

    folder.mkdir()
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def installed(site, folder, *arguments):
    """`-S` skips the hook through which a development install would lend the checkout's files."""
    paths = os.pathsep.join((str(site), str(Path(np.__file__).parents[1])))
    return "env", "-C", folder, f"PYTHONPATH={paths}", "CC=false", sys.executable, "-S", *arguments


def run_installed(site, folder, *arguments):
    return run(*installed(site, folder, *arguments))


def assert_licensed(site):
    (package,) = metadata.distributions(path=[str(site)])
    assert package.metadata["License-Expression"] == "Apache-2.0"
    assert package.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()


def test_a_wheel_made_from_a_git_url_builds_and_runs(tmp_path):
    source, site = copy_sources(tmp_path / "source"), tmp_path / "site"
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
    for arguments in (("init",), ("add", "."), ("commit", "-m", "Sources")):
        run(*git, *arguments)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, f"git+{source.as_uri()}")
    (wheel,) = tmp_path.glob("buildsys-*-py3-none-linux_*.whl")
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, wheel)
    assert_licensed(site)

    def templates(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    assert templates(site / "buildsys" / "templates") == templates(source / "templates")
    project = Project(tmp_path / "project", SCALE)
    uses = ("run build/net.bundle --input in.npz --output out.npz", "deploy build/net.bundle --triton models")
    for arguments in ("build net.yaml", *uses):
        run_installed(site, project.folder, site / "bin" / "buildsys", *arguments.split())
    assert_close(dict(np.load(project.folder / "out.npz")), SCALE.expected(project.inputs))
    buildsys.build(project.recipe, tmp_path / "from the checkout.bundle", frozen=True)


def test_the_runtime_installs_alone(tmp_path):
    source, site = copy_sources(tmp_path / "source"), tmp_path / "site"
    run(*PIP, "install", *OFFLINE, "--no-compile", "--target", site, source / "runtime")
    assert_licensed(site)
    project = Project(tmp_path / "project", SCALE)
    buildsys.build(project.recipe, project.bundle)
    script = """
import sys, numpy, buildsys_runtime
numpy.savez("out.npz", **buildsys_runtime.load("build/net.bundle").run(numpy.load("in.npz")))
print(*{name.partition(".")[0] for name in sys.modules if name[0] != "_"} - set(sys.stdlib_module_names))
"""
    imported = set(run_installed(site, project.folder, "-c", script).split())
    assert imported - {"cython_runtime"} == {"numpy", "buildsys_runtime"} and not (site / "buildsys").exists()
    assert_close(dict(np.load(project.folder / "out.npz")), SCALE.expected(project.inputs))
    program, ports = site / "bin" / "buildsys", free_ports(3)
    for arguments in (
        "run build/net.bundle -i in.npz",
        "inspect build/net.bundle",
        "bench build/net.bundle --seconds 0",
    ):
        run_installed(site, project.folder, program, *arguments.split())
    serve = (program, "serve", build(write_encoder(tmp_path / "text", "embed")), "--port", ports[0])
    with Server(installed(site, tmp_path, *serve), ports).once_it_prints("Serving embed") as server:
        (found,) = json.loads(server.request("/v1/embeddings", b'{"input": "a text"}')[1])["data"]
    np.testing.assert_allclose(found["embedding"], vector_of("a text"), atol=1e-5)
