"""Compiles the C libraries: into the package when a wheel is made, and on demand in a source checkout.

It imports only the standard library, because `setup.py` runs it before anything is installed.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

LIBRARY, TRITON_BACKEND = "libbuildsys_runtime.so", "libtriton_buildsys.so"
LIBRARIES: dict[str, tuple[str, ...]] = {LIBRARY: (), TRITON_BACKEND: ("triton",)}  # the folders that each one adds
_FOLDERS = ("include", "src", "drivers")
_WORKSHOP = ".buildsys-compiling-"
RUNTIME = Path(__file__).resolve().parents[2]
FLAGS = ("-std=c11", "-D_GNU_SOURCE", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread")
WARNINGS = ("-Wall", "-Wextra", "-Wshadow", "-Wconversion", "-Werror")


def check_system() -> None:
    if sys.platform != "linux":
        raise OSError(f"buildsys runs only on Linux, not on {sys.platform}: use WSL 2 or a container")


def find_library(name: str = LIBRARY) -> Path:
    """`name` is one of `LIBRARIES`."""
    check_system()
    installed = Path(__file__).with_name(name)
    if installed.exists():
        return installed
    digest = hashlib.sha256(repr((FLAGS, platform.machine(), platform.libc_ver())).encode())
    for source in _sources("*.[ch]", (*_FOLDERS, *LIBRARIES[name])):
        digest.update(source.read_bytes())
    # A folder for each state of the sources, filled by a rename, so processes that share a checkout cannot collide.
    built = RUNTIME / "build" / digest.hexdigest()[:16] / name
    if not built.exists():
        compile_library(built)
    return built


def compile_library(path: Path, flags: Sequence[str] = ()) -> None:
    """The file's name tells which library it is."""
    # Bound to itself, so that two versions can live in one process.
    linking = ["-shared", f"-Wl,-soname,{path.name},-Bsymbolic"]
    compile_with_runtime(path, [*map(str, _sources("*.c", LIBRARIES[path.name])), *linking, *flags])


def compile_with_runtime(path: Path, arguments: Sequence[str]) -> None:
    """Links the runtime's sources, and whatever `arguments` adds, into `path`. Raises `OSError`."""
    check_system()
    compiler = shlex.split(os.environ.get("CC") or "cc")
    includes = [f"-I{RUNTIME / folder}" for folder in ("include", "src")]
    path.parent.mkdir(parents=True, exist_ok=True)
    with _workshop(path.parent) as folder:
        output = Path(folder, path.name)
        command = [*compiler, *FLAGS, *includes, *map(str, _sources("*.c")), *arguments, "-ldl", "-o", str(output)]
        try:
            process = subprocess.run(
                command, env=os.environ | {"TMPDIR": folder}, capture_output=True, text=True, errors="replace"
            )
        except FileNotFoundError:
            raise OSError(f"compiling the buildsys runtime needs a C compiler, and there is no {compiler[0]}") from None
        if process.returncode:
            raise OSError(f"the buildsys runtime did not compile:\n{process.stderr}")
        output.replace(path)


@contextmanager
def _workshop(parent: Path) -> Iterator[str]:
    """A temporary folder. Whoever gets the lock on `parent` alone removes those that killed processes left."""
    import fcntl  # Other systems lack it, and must get as far as `check_system`.

    descriptor = os.open(parent, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for left in parent.glob(f"{_WORKSHOP}*"):
                shutil.rmtree(left, ignore_errors=True)
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        with tempfile.TemporaryDirectory(prefix=_WORKSHOP, dir=parent.absolute()) as folder:
            yield folder
    finally:
        os.close(descriptor)


def _sources(pattern: str, folders: Sequence[str] = _FOLDERS) -> list[Path]:
    return sorted(path for folder in folders for path in (RUNTIME / folder).glob(pattern))
