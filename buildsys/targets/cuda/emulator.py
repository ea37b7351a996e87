"""Compiles rendered kernels for the host, into a library that stands in for the CUDA driver."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Mapping
from functools import cache

from buildsys.errors import BuildError
from buildsys.ir.target import Job, RunJobs
from buildsys.targets.rendering import read_headers

_FLAGS = ("-std=c++17", "-fPIC", "-fvisibility=hidden", "-fwrapv", "-fno-strict-aliasing", "-w")


def build_emulator(sources: Mapping[str, str], run: RunJobs) -> bytes:
    """`sources` are a bundle's: `NAME.cu` for each kernel, and their headers, of which `ptx.cuh` alone is replaced."""
    compiler, toolchain = _host_compiler()
    own = read_headers("cuda/emulator")
    headers = {name: text for name, text in {**sources, **own}.items() if name.endswith((".h", ".cuh"))}
    machine = {name: text for name, text in own.items() if name.endswith(".cpp")}
    kernels = {
        name: f"{text}\nEXPORT_KERNEL({name.removesuffix('.cu')})\n"
        for name, text in sources.items()
        if name.endswith(".cu")
    }
    jobs = [
        Job(
            toolchain,
            (compiler,),
            (*_FLAGS, level, "-c", "-x", "c++", name, "-o", "unit.o"),
            {name: text, **headers},
            "unit.o",
        )
        for level, units in (("-O3", machine), ("-O1", kernels))
        for name, text in units.items()
    ]
    objects = {f"unit{number}.o": data for number, data in enumerate(run(jobs))}
    link = Job(toolchain, (compiler,), ("-shared", *objects, "-o", "emulator.so"), objects, "emulator.so")
    return run([link])[0]


@cache
def _host_compiler() -> tuple[str, str]:
    compiler = next(filter(None, map(shutil.which, ("c++", "g++", "clang++"))), None)
    if compiler is None:
        raise BuildError("emulating CUDA kernels needs a C++ compiler on PATH: c++, g++ or clang++")
    banner = subprocess.run([compiler, "--version"], capture_output=True, text=True, check=False).stdout
    return compiler, banner.partition("\n")[0]
