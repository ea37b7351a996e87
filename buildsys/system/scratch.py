"""Temporary folders that do not outlive their process for long, however it ends.

Beside each lies a claimed file of the same name, which is made before it and removed after it.
"""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from buildsys.system.claims import abandoned, claim

_CLAIM = ("buildsys-", ".claim")
_own: set[Path] = set()


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    if parent:
        sweep(parent)
    path, file = claim(parent or Path(tempfile.gettempdir()), *_CLAIM)
    try:
        _own.add(path)
        path.with_suffix("").mkdir(0o700)
        yield path.with_suffix("")
    finally:
        with file:
            shutil.rmtree(path.with_suffix(""), ignore_errors=True)
        _remove(path)  # On NFS, a file that is removed while it is open lingers under another name.
        _own.discard(path)


def sweep(parent: Path | None = None) -> None:
    """Removes the folders of processes that were killed."""
    with suppress(FileNotFoundError):  # A machine with no temporary folder can still run a bundle.
        for path in abandoned(parent or Path(tempfile.gettempdir()), *_CLAIM):
            _remove(path)


def remove_own_folders() -> None:
    """For a process that is about to end."""
    for path in list(_own):
        _remove(path)


def _remove(claimed: Path) -> None:
    shutil.rmtree(claimed.with_suffix(""), ignore_errors=True)
    with suppress(OSError):
        if not claimed.with_suffix("").exists():  # Otherwise the claim stays, for the next sweep to try again.
            claimed.unlink()
