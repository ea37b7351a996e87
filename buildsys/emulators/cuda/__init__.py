"""Compiles rendered kernels for the host, into a library that stands in for the CUDA driver."""

from __future__ import annotations

from collections.abc import Mapping

from buildsys.emulators.host_library import build_host_library, sources_beside
from buildsys.ir.target import RunJobs


def build_emulator(sources: Mapping[str, str], run: RunJobs) -> bytes:
    """`sources` are a bundle's: `NAME.cu` for each kernel, and their headers, of which `ptx.cuh` alone is replaced."""
    own = sources_beside(__file__)
    headers = {name: text for name, text in {**sources, **own}.items() if name.endswith((".h", ".cuh"))}
    machine = {name: text for name, text in own.items() if name.endswith(".cpp")}
    kernels = {name: text for name, text in sources.items() if name.endswith(".cu")}
    return build_host_library(machine, kernels, headers, run)
