"""Compiles an emulator and a bundle's kernels into one shared object, with the host's C++ compiler."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path, PurePath

from buildsys.errors import BuildError
from buildsys.ir.target import Job, RunJobs
from buildsys.targets.includes import files_of

_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fwrapv", "-fno-strict-aliasing", "-w", "-I.")


def sources_beside(module: str) -> dict[str, str]:
    paths = sorted(Path(module).parent.iterdir())
    return {path.name: path.read_text("utf-8") for path in paths if path.suffix in (".h", ".cuh", ".cpp")}


def build_host_library(
    machine: Mapping[str, str], kernels: Mapping[str, str], headers: Mapping[str, str], run: RunJobs
) -> bytes:
    """Each kernel is in a file of its own name, and the headers define `EXPORT_KERNEL(name)`, which registers it."""
    compiler, toolchain = _host_compiler()
    exported = {name: f"{text}\nEXPORT_KERNEL({PurePath(name).stem})\n" for name, text in kernels.items()}
    jobs = [
        Job(
            toolchain,
            (compiler,),
            (*_FLAGS, level, "-c", "-x", "c++", name, "-o", "unit.o"),
            files_of(name, {name: text, **headers}),
            "unit.o",
        )
        for level, units in (("-O3", machine), ("-O1", exported))
        for name, text in units.items()
    ]
    objects = {f"unit{number}.o": data for number, data in enumerate(run(jobs))}
    return run([Job(toolchain, (compiler,), ("-shared", *objects, "-o", "emulator.so"), objects, "emulator.so")])[0]


@cache
def _host_compiler() -> tuple[str, str]:
    compiler = next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    if compiler is None:
        raise BuildError("emulating kernels needs a C++ compiler on PATH: c++, g++ or clang++")
    banner = subprocess.run([compiler, "--version"], capture_output=True, text=True, check=False).stdout
    return compiler, banner.partition("\n")[0]
