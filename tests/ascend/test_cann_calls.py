"""The calls to bisheng and ACL, against recording fakes. These show what is asked for, not that CANN accepts it."""

import subprocess
from collections import Counter
from pathlib import Path

import buildsys_runtime
import pytest

from buildsys import BuildError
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
    library = tmp_path / "libfake_acl.so"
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
