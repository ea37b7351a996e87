"""Runs programs that end with this process, together with all that they start, even if it is killed outright."""

from __future__ import annotations

import os
import signal
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

# It leads the program's process group, and its input is a pipe that ends when this process does.
_WATCHER = ("/bin/sh", "-c", "read -r _; kill -s KILL 0")
_was_stopped: dict[int, bool] = {}  # by process group
_lock = threading.Lock()


def run_in(folder: Path, command: Sequence[str], environment: Mapping[str, str]) -> tuple[int, str]:
    """The exit status and all that was printed. The program's own temporary files go to `folder` too."""
    with subprocess.Popen(_WATCHER, stdin=subprocess.PIPE, process_group=0) as watcher:
        try:
            with _lock:
                _was_stopped[watcher.pid] = False
            process = subprocess.run(
                command,
                cwd=folder,
                env={**environment, "TMPDIR": str(folder)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=watcher.pid,
                check=False,
            )
        finally:
            _kill(watcher.pid)
            with _lock:
                was_stopped = _was_stopped.pop(watcher.pid, False)
    if was_stopped:
        raise KeyboardInterrupt  # Its failure is no fault of the program.
    return process.returncode, process.stdout.decode(errors="replace")


def stop_children() -> None:
    """A terminal's Ctrl-C does not reach their process groups, so whoever is interrupted calls this."""
    with _lock:
        for group in _was_stopped:
            _was_stopped[group] = True
            _kill(group)


def _kill(group: int) -> None:
    with suppress(ProcessLookupError):
        os.killpg(group, signal.SIGKILL)
