"""However a build is ended, nothing of it stays: no folder, no file and no compiler."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from bench.servers import wait_until
from buildsys.system.scratch import temporary_folder
from tests.project.conftest import SCALE, Project, finish

# As a real compiler does, it makes a temporary file and starts a child. That goes on until the file `go` exists.
COMPILER = """#!/bin/sh
case "$1" in --version|-dumpmachine) exec cc "$@";; esac
mktemp
sh -c 'echo $$ >> "$0/children"; until [ -e "$0/go" ]; do sleep 0.05; done' "{folder}"
exec cc "$@"
"""


def is_running(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Stalled(Project):
    def __init__(self, folder):
        super().__init__(folder / "project", SCALE, f"compiler: {folder}/compiler")
        self.outside, self.temporary = folder, folder / "tmp"
        self.temporary.mkdir()
        (folder / "compiler").write_text(COMPILER.format(folder=folder))
        (folder / "compiler").chmod(0o755)

    def start(self, *arguments, **options):
        return super().start(*arguments, TMPDIR=self.temporary, BUILDSYS_CACHE=self.outside / "cache", **options)

    def compiling(self, command="build", **options):
        process = self.start(command, "net.yaml", **options)
        wait_until(lambda: self.children() or process.poll() is not None, "the compiler")
        return process

    def children(self):
        path = self.outside / "children"
        return path.read_text().split() if path.exists() else []


@pytest.fixture
def stalled(tmp_path):
    yield Stalled(tmp_path)
    (tmp_path / "go").touch()


@pytest.mark.parametrize(
    ("command", "name"),
    [("build", "SIGTERM"), ("build", "SIGHUP"), ("build", "SIGINT"), ("build", "SIGKILL"), ("verify", "SIGTERM")],
)
def test_a_signal_to_the_command_alone_leaves_nothing(stalled, command, name):
    number = signal.Signals[name]
    before = set(stalled.folder.rglob("*"))
    process = stalled.compiling(command, prefix=("env", "--default-signal"))
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[0]
    assert process.returncode in (-number, 128 + number)  # A shell reports both alike.
    wait_until(lambda: not any(map(is_running, stalled.children())), "the compilers' end")
    if number == signal.SIGKILL:
        assert list(stalled.temporary.iterdir())
        finish(stalled.start("cache", "info"))
    assert not list(stalled.temporary.iterdir()) and set(stalled.folder.rglob("*")) == before


def test_a_sweep_spares_a_running_build_and_what_is_not_ours(stalled):
    mine = stalled.outside / "mine"
    mine.mkdir()
    (mine / "notes").write_text("mine")
    for name in ("buildsys-notes", "buildsys-abcd1234", f"buildsys-{'0' * 12}.{'0' * 12}"):
        (stalled.temporary / name).mkdir()
    (stalled.temporary / f"buildsys-{'1' * 12}.{'1' * 12}").symlink_to(mine)
    (stalled.temporary / f"buildsys-{'1' * 12}.{'1' * 12}.claim").touch()
    strangers = set(stalled.temporary.iterdir())
    process = stalled.compiling(prefix=("nohup",))
    process.send_signal(signal.SIGHUP)
    finish(stalled.start("cache", "info"))
    (stalled.outside / "go").touch()
    finish(process)
    assert set(stalled.temporary.iterdir()) == strangers and (mine / "notes").read_text() == "mine"


def test_a_process_that_is_stuck_in_native_code_still_ends_and_cleans_up(tmp_path):
    script = """if True:
        import ctypes
        from buildsys.system.scratch import temporary_folder
        from buildsys.system.termination import cleaning_up
        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
        with cleaning_up(), temporary_folder() as folder:
            libc.pthread_mutex_lock(mutex)
            (folder / "stuck").touch()
            libc.pthread_mutex_lock(mutex)"""
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"TMPDIR": str(tmp_path)}) as process:
        try:
            wait_until(lambda: any(tmp_path.glob("*/stuck")), "the folder")
            time.sleep(0.1)
            process.terminate()
            assert process.wait(60) in (128 + signal.SIGTERM, -signal.SIGTERM)
        finally:
            process.kill()
    assert not list(tmp_path.iterdir())


def test_a_folder_is_not_swept_by_its_own_process(tmp_path):
    with temporary_folder(tmp_path) as first, temporary_folder(tmp_path):
        assert first.is_dir()
    assert not list(tmp_path.iterdir())
