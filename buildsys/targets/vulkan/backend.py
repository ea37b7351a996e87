"""Renders Vulkan kernels, compiles them to SPIR-V, and lists what each module needs of a device."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import util
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.ir.block import Kernel
from buildsys.ir.execute import Module
from buildsys.ir.target import Compiled, Job, RunJobs
from buildsys.targets.rendering import read_headers, render_kernel
from buildsys.targets.vulkan import spirv
from buildsys.targets.vulkan.printer import SlangPrinter, rounds_to_integers
from buildsys.targets.vulkan.templates import PortableRecord

_LIBRARY = "libslang-compiler.so.0."
_FLAGS = ("-target", "spirv", "-O2", "-g0", "-fvk-use-scalar-layout", "-I.")


class VulkanBackend:
    def render(self, kernels: Sequence[Kernel]) -> dict[str, str]:
        sources = {f"{kernel.name}.slang": render_kernel(kernel, SlangPrinter(kernel)) for kernel in kernels}
        return sources | read_headers("vulkan/include")

    def toolchain(self, compiler: str | None) -> str:
        return f"slang {_find_library(compiler).name.removeprefix(_LIBRARY)}"

    def compile(
        self, kernels: Sequence[Kernel], sources: Mapping[str, str], compiler: str | None, run: RunJobs
    ) -> Compiled:
        toolchain = self.toolchain(compiler)
        program = (sys.executable, "-I", "-S", str(Path(__file__).with_name("slang.py")), str(_find_library(compiler)))
        headers = {name: sources[name] for name in read_headers("vulkan/include")}
        variants = [(kernel, *variant) for kernel in kernels for variant in _variants(kernel)]
        jobs = []
        for kernel, _, flags, _ in variants:
            file = f"{kernel.name}.slang"
            jobs.append(
                Job(
                    toolchain,
                    program,
                    ("kernel.spv", file, *_FLAGS, *flags),
                    {file: sources[file], **headers},
                    "kernel.spv",
                )
            )
        modules = (
            Module(
                f"{kernel.name}{suffix}.spv",
                code,
                (kernel.name,),
                spirv.needs(code, kernel.dispatch.threads, shared_bytes),
            )
            for (kernel, suffix, _, shared_bytes), code in zip(variants, map(spirv.finished, run(jobs)), strict=True)
        )
        return Compiled(toolchain, tuple(modules))


def _variants(kernel: Kernel) -> Iterator[tuple[str, tuple[str, ...], int]]:
    """The file's suffix, the compiler's flags and the shared bytes; best first."""
    # This forbids the driver to reassociate, but also to fuse the multiply-adds that GEMM and attention live on.
    flags = ("-fp-mode", "precise") if rounds_to_integers(kernel) and kernel.kind == "generic" else ()
    if isinstance(kernel.record, PortableRecord) and kernel.record.cooperative_bytes:
        yield "_cooperative", ("-DCOOPERATIVE",), kernel.record.cooperative_bytes
    yield "", flags, kernel.dispatch.shared_bytes


def _find_library(compiler: str | None) -> Path:
    """`compiler` is a folder that holds Slang's libraries, in place of the pinned package."""
    package = util.find_spec("slangpy")
    folder = Path(compiler) if compiler else Path(package.origin).parent if package and package.origin else None
    library = max(folder.glob(f"{_LIBRARY}*"), default=None) if folder else None
    if library is None:
        place = f"there is no {_LIBRARY}* in '{compiler}'" if compiler else "install buildsys with its `vulkan` extra"
        raise BuildError(f"the Vulkan target needs the Slang compiler: {place}")
    return library.resolve()
