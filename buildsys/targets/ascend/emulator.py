"""Compiles rendered kernels for the host, into a library that stands in for ACL."""

from __future__ import annotations

from collections.abc import Mapping

from buildsys.ir.target import RunJobs
from buildsys.targets.host_library import build_host_library
from buildsys.targets.rendering import read_headers


def build_emulator(sources: Mapping[str, str], run: RunJobs) -> bytes:
    """`sources` are a bundle's, and are used as they are: only the `pto/pto-inst.hpp` that they include is our own."""
    own = read_headers("ascend/emulator")
    headers = {name: text for name, text in {**sources, **own}.items() if name.endswith(".h")}
    headers["pto/pto-inst.hpp"] = headers.pop("instructions.h")
    machine = {name: text for name, text in own.items() if name.endswith(".cpp")}
    kernels = {name: text for name, text in sources.items() if name.endswith(".cpp")}
    return build_host_library(machine, kernels, headers, run)
