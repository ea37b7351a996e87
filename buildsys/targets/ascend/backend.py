"""Renders Ascend kernels and, where CANN is installed, compiles each into a device ELF with bisheng."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.ir.block import Kernel
from buildsys.ir.execute import Module
from buildsys.ir.target import Compiled, Job, RunJobs
from buildsys.targets.ascend.chips import Chip
from buildsys.targets.ascend.printer import AscendPrinter, CubePrinter
from buildsys.targets.rendering import read_headers, render_kernel

SOURCE_ONLY = "none (source only)"
_USUAL_HOME = "/usr/local/Ascend/ascend-toolkit/latest"
_LLVM_OPTIONS = (
    "-cce-aicore-stack-size=0x8000",
    "-cce-aicore-function-stack-size=0x8000",
    "-cce-aicore-record-overflow=true",
    "-cce-aicore-addr-transform",
    "-cce-aicore-dcci-insert-for-scalar=false",
)


@dataclass(frozen=True)
class AscendBackend:
    chip: Chip

    def render(self, kernels: Sequence[Kernel]) -> dict[str, str]:
        sources = {
            f"{each.name}.cpp": render_kernel(each, CubePrinter() if each.kind == "contract" else AscendPrinter())
            for each in kernels
        }
        return sources | read_headers("ascend/include")

    def toolchain(self, compiler: str | None) -> str:
        bisheng = _find_bisheng(compiler)
        if bisheng is None:
            return SOURCE_ONLY
        try:
            banner = subprocess.run([bisheng, "--version"], capture_output=True, text=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError) as error:
            raise BuildError(f"cannot run {bisheng}: {error}") from None
        return "bisheng " + " ".join(banner.splitlines()[:1])

    def compile(
        self, kernels: Sequence[Kernel], sources: Mapping[str, str], compiler: str | None, run: RunJobs
    ) -> Compiled:
        bisheng, toolchain = _find_bisheng(compiler), self.toolchain(compiler)
        if bisheng is None:
            return Compiled(toolchain, ())
        roots = [Path(root) for root in (os.environ.get("PTO_LIB_PATH"), cann_home()) if root]
        folders = [root / "include" for root in roots] + [
            Path(cann_home(), "pkg_inc", each) for each in ("", "runtime", "profiling")
        ]
        program = (str(bisheng), *(f"-I{folder}" for folder in folders))
        headers = {name: text for name, text in sources.items() if name.endswith(".h")}
        jobs = []
        for kernel in kernels:
            file, unit = f"{kernel.name}.cpp", "cube" if kernel.kind == "contract" else "vec"
            arguments = (
                *(
                    "-xcce",
                    "-O2",
                    "-fwrapv",  # Integers wrap, as the IR says and as they do in the emulator.
                    *self.chip.flags,
                    f"--cce-aicore-arch={self.chip.architecture}-{unit}",
                    "--cce-aicore-only",
                ),
                *(word for option in _LLVM_OPTIONS for word in ("-mllvm", option)),
                *("-Wno-ignored-attributes", "-c", file, "-o", "kernel.o"),
            )
            jobs.append(Job(toolchain, program, arguments, {file: sources[file], **headers}, "kernel.o"))
        linker, link = (
            (str(bisheng.with_name("ld.lld")),),
            ("-m", "aicorelinux", "-Ttext", "0", "kernel.o", "-static", "-o", "kernel.elf"),
        )
        binaries = run([Job(toolchain, linker, link, {"kernel.o": each}, "kernel.elf") for each in run(jobs)])
        needs = (self.chip.architecture,)
        modules = (
            Module(f"{each.name}.elf", data, (each.name,), needs) for each, data in zip(kernels, binaries, strict=True)
        )
        return Compiled(toolchain, tuple(modules))


def cann_home() -> str:
    return os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME") or _USUAL_HOME


def _find_bisheng(compiler: str | None) -> Path | None:
    if compiler:
        return Path(shutil.which(compiler) or compiler)
    places = (
        Path(cann_home(), folder, "bisheng")
        for folder in ("bin", "compiler/ccec_compiler/bin", "tools/bisheng_compiler/bin")
    )
    return next((place.resolve() for place in places if place.is_file()), None)
