"""Files that appear whole or not at all."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from buildsys.errors import BuildError
from buildsys.system.claims import abandoned, claim, hold, new_name

_PARTIAL = (".", ".partial")
_DESCRIPTORS = "/proc/self/fd"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yields a file that takes the place and permissions of `path` if the block succeeds.

    `durable` makes that survive a power cut.
    """
    with named_errors(path):
        require_regular(path)
        real = Path(os.path.realpath(path))
        real.parent.mkdir(parents=True, exist_ok=True)
        for left in abandoned(real.parent, *_PARTIAL):
            with suppress(OSError):
                left.unlink()
        nameless = _open_nameless(real.parent)
        partial, file = (real.with_name(new_name(*_PARTIAL)), nameless) if nameless else claim(real.parent, *_PARTIAL)
        try:
            with file:
                with suppress(OSError):
                    os.fchmod(file.fileno(), stat.S_IMODE(real.stat().st_mode))
                yield file
                file.flush()
                if durable:
                    os.fsync(file.fileno())
                if nameless:
                    # Only when it is given a folder's descriptor does Python call linkat, which follows the link.
                    os.link(f"{_DESCRIPTORS}/{file.fileno()}", partial, src_dir_fd=file.fileno())
                partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)


def require_regular(path: Path) -> None:
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(path.stat().st_mode):
            raise BuildError(f"cannot write {path}: it exists and is not a regular file")


@contextmanager
def named_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BuildError(f"cannot write {path}: {error.strerror or error}") from error


def _open_nameless(folder: Path) -> BinaryIO | None:
    """A file that is gone if its writer is killed. Not every file system has them."""
    if not os.path.isdir(_DESCRIPTORS):
        return None
    try:
        file = os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None
    hold(file)
    return file
