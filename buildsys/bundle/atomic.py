"""Files that appear whole or not at all."""

from __future__ import annotations

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from buildsys.errors import BuildError


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` if the block succeeds. `durable` makes that survive a power cut."""
    try:
        if path.exists() and not path.is_file():
            raise BuildError(f"cannot write {path}: it exists and is not a regular file")
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        prefix = "." + hashlib.sha256(os.fsencode(real.name)).hexdigest()[:12]
        _remove_abandoned(real.parent, prefix)
        partial = real.with_name(f"{prefix}.{secrets.token_hex(6)}.partial")
        try:
            with partial.open("xb") as file:
                with suppress(OSError):  # Some network file systems have no locks.
                    fcntl.flock(file, fcntl.LOCK_EX)
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise BuildError(f"cannot write {path}: {error.strerror or error}") from error


def _remove_abandoned(folder: Path, prefix: str) -> None:
    """Removes what killed writers left. A live writer holds its lock from before its first byte."""
    for partial in folder.glob(f"{prefix}.*.partial"):
        with suppress(OSError), partial.open("rb") as file:
            if partial.stat().st_size:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                partial.unlink()
