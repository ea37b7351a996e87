"""Temporary files that show whether their maker is alive: it holds a lock on them, which ends when it does."""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


def new_name(prefix: str, suffix: str) -> str:
    return f"{prefix}{secrets.token_hex(6)}.{secrets.token_hex(6)}{suffix}"


def hold(file: BinaryIO) -> None:
    with suppress(OSError):  # Some network file systems have no locks, and then nothing there counts as abandoned.
        fcntl.flock(file, fcntl.LOCK_EX)


def claim(folder: Path, prefix: str, suffix: str) -> tuple[Path, BinaryIO]:
    """A new file, which is not abandoned as long as it is open."""
    while True:
        path = folder / new_name(prefix, suffix)
        file = path.open("xb")
        hold(file)
        if path.exists():  # Otherwise another process took it for abandoned just before it was locked.
            return path, file
        file.close()


def abandoned(folder: Path, prefix: str, suffix: str) -> Iterator[Path]:
    """This user's claimed files that no process holds. Each stays locked until the next is asked for."""
    pattern = re.compile(rf"{re.escape(prefix)}[0-9a-f]{{12}}\.[0-9a-f]{{12}}{re.escape(suffix)}")
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for path in (folder / name for name in names if pattern.fullmatch(name)):
        with suppress(OSError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid():
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    yield path
