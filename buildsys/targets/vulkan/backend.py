"""Renders Vulkan kernels, compiles them to SPIR-V, and lists what each module needs of a device."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import util
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.ir.block import Kernel
from buildsys.ir.execute import Module
from buildsys.ir.target import Compiled, Job, RunJobs
from buildsys.targets.rendering import read_headers, render_kernel
from buildsys.targets.vulkan import spirv
from buildsys.targets.vulkan.printer import SlangPrinter
from buildsys.targets.vulkan.record import VulkanRecord

_LIBRARY = "libslang-compiler.so.0."
_FLAGS = ("-target", "spirv", "-O2", "-g0", "-fvk-use-scalar-layout", "-I.")


class VulkanBackend:
    def render(self, kernels: Sequence[Kernel]) -> dict[str, str]:
        sources = {f"{stem}.slang": render_kernel(each, SlangPrinter(each)) for stem, each in _variants(kernels)}
        return sources | read_headers("vulkan/include")

    def toolchain(self, compiler: str | None) -> str:
        return f"slang {_find_library(compiler).name.removeprefix(_LIBRARY)}"

    def compile(
        self, kernels: Sequence[Kernel], sources: Mapping[str, str], compiler: str | None, run: RunJobs
    ) -> Compiled:
        toolchain = self.toolchain(compiler)
        program = (sys.executable, "-I", "-S", str(Path(__file__).with_name("slang.py")), str(_find_library(compiler)))
        headers = {name: sources[name] for name in read_headers("vulkan/include")}
        variants, jobs = list(_variants(kernels)), []
        for stem, _ in variants:
            file = f"{stem}.slang"
            files = {file: sources[file], **headers}
            jobs.append(Job(toolchain, program, ("kernel.spv", file, *_FLAGS), files, "kernel.spv"))
        modules = (
            Module(f"{stem}.spv", code, (x.name,), spirv.needs(code, x.dispatch.threads, x.dispatch.shared_bytes))
            for (stem, x), code in zip(variants, map(spirv.finished, run(jobs)), strict=True)
        )
        return Compiled(toolchain, tuple(modules))


def _variants(kernels: Sequence[Kernel]) -> Iterator[tuple[str, Kernel]]:
    """The stem of each module's files, and its kernel. The runtime takes a kernel's first that the device can run."""
    for kernel in kernels:
        for suffix, better in kernel.record.preferred if isinstance(kernel.record, VulkanRecord) else ():
            dispatch = replace(better.dispatch, members=kernel.dispatch.members)
            yield f"{kernel.name}_{suffix}", replace(better, dispatch=dispatch)
        yield kernel.name, kernel


def _find_library(compiler: str | None) -> Path:
    """`compiler` is a folder that holds Slang's libraries, in place of the pinned package."""
    package = util.find_spec("slangpy")
    folder = Path(compiler) if compiler else Path(package.origin).parent if package and package.origin else None
    library = max(folder.glob(f"{_LIBRARY}*"), default=None) if folder else None
    if library is None:
        place = f"there is no {_LIBRARY}* in '{compiler}'" if compiler else "install buildsys with its `vulkan` extra"
        raise BuildError(f"the Vulkan target needs the Slang compiler: {place}")
    return library.resolve()
