"""The calls to bisheng and ACL, against recording fakes. These show what is asked for, not that CANN accepts it."""

import os
import re
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import buildsys_runtime
import pytest

from buildsys import BuildError
from tests.ascend.report import isolated
from tests.cases import each
from tests.support import Case

CASE = Case(
    "(float[rows, 32] x) => (float[rows, 16] y) { p = MatMul(x, w)  y = Relu(p) }", {"w": (32, 16)}, each("rows", 300)
)
FAKE_TOOL = """#!/bin/sh
[ "$1" = --version ] && echo "recording fake in $0" && exit
echo "$(basename "$0") $*" >> "$(dirname "$0")/calls"
for last; do :; done
printf 'made by %s' "$(basename "$0")" > "$last"
"""


@pytest.fixture(autouse=True)
def cann_home(tmp_path, monkeypatch):
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    return tmp_path / "cann"


@pytest.fixture
def recording_fake_bisheng(cann_home):
    (cann_home / "bin").mkdir(parents=True)
    for name in ("bisheng", "ld.lld"):
        (cann_home / "bin" / name).write_text(FAKE_TOOL)
        (cann_home / "bin" / name).chmod(0o755)
    return cann_home / "bin" / "calls"


@pytest.fixture
def recording_fake_acl(tmp_path, monkeypatch):
    library = tmp_path / "libascendcl.so"
    source = Path(__file__).with_name("recording_fake_acl.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wall", "-Werror", source, "-o", library], check=True)
    monkeypatch.setenv("FAKE_ACL_LOG", str(tmp_path / "acl.log"))
    monkeypatch.setenv("FAKE_ACL_CHIP", "Ascend910B3")
    return library


def test_without_cann_the_bundle_is_source_only_and_says_how_to_finish_it():
    built = CASE.build(arch="ascend:a2")
    assert not built.executable.modules and "source only" in built.executable.toolchain
    with pytest.raises(buildsys_runtime.Error, match=r"only its kernels' sources.*where CANN is installed"):
        buildsys_runtime.load(built.path, "ascend")


@pytest.mark.parametrize(
    ("chip", "core", "define"), [("a2", "dav-c220", "-DMEMORY_BASE"), ("a5", "dav-c310", "-DREGISTER_BASE")]
)
def test_each_kernel_is_compiled_for_its_kind_of_core(recording_fake_bisheng, cann_home, chip, core, define):
    built = CASE.build(arch=f"ascend:{chip}")
    calls = [line.split() for line in recording_fake_bisheng.read_text().splitlines()]
    for kernel in built.executable.kernels:
        (call,) = (call for call in calls if f"{kernel}.cpp" in call)
        unit = "cube" if kernel.startswith("cube") else "vec"
        assert {
            "-xcce",
            define,
            f"--cce-aicore-arch={core}-{unit}",
            "--cce-aicore-only",
            f"-I{cann_home}/include",
        } <= set(call)
    assert calls[-1][:5] == ["ld.lld", "-m", "aicorelinux", "-Ttext", "0"]
    assert [(module.data, module.needs) for module in built.executable.modules] == [(b"made by ld.lld", (core,))] * 2


@pytest.mark.usefixtures("recording_fake_bisheng")
def test_a_run_copies_launches_waits_and_gives_everything_back(recording_fake_acl, tmp_path):
    built = CASE.build(arch="ascend:a2")
    with buildsys_runtime.load(built.path, "ascend", driver_library=recording_fake_acl) as model:
        model.run(CASE.inputs({"rows": 300}))
    calls = (tmp_path / "acl.log").read_text().splitlines()
    counts = Counter(call.split()[0] for call in calls)
    assert calls[:2] == ["init 0", "set_device 0"]
    loads = [call for call in calls if call.startswith("load")]
    assert loads == [f"load made by ld.lld, option 2 is {magic}" for magic in ("0x41494343", "0x41415246")]
    for taken, given in (
        ("allocate", "free"),
        ("load", "unload"),
        ("set_device", "reset_device"),
        ("create_stream", "destroy_stream"),
    ):
        assert counts[taken] == counts[given] > 0
    cube, vector = built.executable.kernels
    run = [call for call in calls if call.startswith(("copy", "launch", "synchronise"))][-6:]
    assert run == [
        f"copy {300 * 32 * 4} 1",
        f"launch {cube} 3 32 300",
        f"launch {vector} 2 24 300",
        "synchronise 1",
        "copy 4 2",
        f"copy {300 * 16 * 4} 2",
    ]


@pytest.mark.usefixtures("recording_fake_bisheng")
def test_another_chip_and_a_failing_device_are_named(recording_fake_acl, monkeypatch):
    for_a5 = CASE.build(arch="ascend:a5")
    with pytest.raises(buildsys_runtime.Error, match="needs dav-c310, and the device is Ascend910B3"):
        buildsys_runtime.load(for_a5.path, "ascend", driver_library=recording_fake_acl)
    monkeypatch.setenv("FAKE_ACL_FAIL", "1")
    built = CASE.build(arch="ascend:a2")
    model = buildsys_runtime.load(built.path, "ascend", driver_library=recording_fake_acl)
    with model, pytest.raises(buildsys_runtime.Error, match="aclrtSynchronizeStream failed: the fake was told to fail"):
        model.run(CASE.inputs({"rows": 1}))


def test_a_type_that_the_chip_lacks_is_refused():
    with pytest.raises(BuildError, match=r"ascend:a2 cannot run the group of 'y'.*no float64"):
        Case("(double[4] x) => (double[4] y) { y = Sin(x) }").build(arch="ascend:a2")


def report(*arguments, **environment):
    command = (sys.executable, "-m", "tests.ascend.report", "--timeout=100", *arguments)
    process = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=os.environ | environment, capture_output=True, text=True
    )
    return process.returncode, process.stdout + process.stderr


def test_the_report_passes_in_the_emulator():
    status, text = report("scalar_unit", "--precision=fp32", "--emulate")
    assert status == 0 and text.endswith("scalar_unit, fp32\n1 passed\n"), text


@pytest.mark.usefixtures("recording_fake_bisheng")
def test_the_report_quotes_each_failure_and_goes_on(recording_fake_acl, cann_home):
    refusal = """case "$*" in *-cube*) echo "error: no cube today" >&2; exit 1;; esac\nfor last"""
    (cann_home / "bin" / "bisheng").write_text(FAKE_TOOL.replace("for last", refusal))
    fakes = {"LD_LIBRARY_PATH": str(recording_fake_acl.parent), "FAKE_ACL_CHIP": "Ascend950PR", "FAKE_ACL_FAIL": "1"}
    status, text = report("matmul_with_epilogue", "scalar_unit", "--precision=fp16", **fakes)
    expected = (
        "compiler +bisheng recording fake.*device +Ascend950PR.*target +ascend:a5.*"
        "failed to build +matmul_with_epilogue, fp16.*error: no cube today.*"
        "failed to run +scalar_unit, fp16.*the fake was told to fail.*1 failed to build, 1 failed to run"
    )
    assert status == 1 and re.search(expected, text, re.DOTALL), text


def test_the_report_outlives_a_crash_and_a_hang():
    assert isolated(lambda: os.kill(os.getpid(), signal.SIGKILL), 60) == (False, "died of SIGKILL")
    assert isolated(signal.pause, 0.2) == (False, "no end in 0.2 s")
