"""Renders kernels, and compiles each to a cubin with nvcc."""

from __future__ import annotations

import re
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path

import jinja2

from buildsys.errors import BuildError, Refused
from buildsys.ir.block import Ability, Kernel
from buildsys.ir.execute import Module
from buildsys.ir.target import Compiled, Job, RunJobs
from buildsys.targets.cuda.printer import MATH_FUNCTIONS, CudaPrinter
from buildsys.targets.includes import files_of
from buildsys.targets.rendering import read_headers, render_kernel

_OLDEST_RELEASE = (12, 3)
_SERIALISED_WGMMA = r"wgmma\S* instructions are serialized|warpgroup\.wait is injected"
_IGNORED_REGISTER_COUNTS = r"'setmaxnreg' ignored"
_SPILLS = r"\d{3,} bytes spill stores"  # a few words cost nothing measurable, and are no reason to refuse a model


@dataclass(frozen=True)
class CudaBackend:
    architecture: str

    def render(self, kernels: Sequence[Kernel]) -> dict[str, str]:
        capability = self.architecture.removeprefix("sm_").removesuffix("a")
        # A bundle's sources are all that the emulator is built from, and it has to claim the right device.
        architecture = {"architecture.cuh": f"constexpr int CAPABILITY = {capability};\n"}
        rendered = {
            f"{kernel.name}.cu{'h' * kernel.is_stitched}": render_kernel(kernel, CudaPrinter(kernel))
            for kernel in kernels
        }
        return rendered | _headers() | architecture

    def toolchain(self, compiler: str | None) -> str:
        return find_nvcc(compiler)[1]

    def compile(
        self, kernels: Sequence[Kernel], sources: Mapping[str, str], compiler: str | None, run: RunJobs
    ) -> Compiled:
        def forbidden(kernel: Kernel) -> tuple[str, ...]:
            spills = [_SPILLS] if kernel.can(Ability.NEVER_SPILLS) else []
            return (_SERIALISED_WGMMA, _IGNORED_REGISTER_COUNTS, *spills)

        kernels = [each for each in kernels if not each.is_stitched]
        jobs = [replace(self._job(f"{each.name}.cu", sources, compiler), forbidden=forbidden(each)) for each in kernels]
        try:
            cubins = run(jobs)
        except Refused as error:
            names = (kernel.name for number, kernel in enumerate(kernels) if number in error.culprits)
            raise Refused(str(error), frozenset(names)) from None
        modules = (
            Module(f"{kernel.name}.cubin", cubin, (kernel.name,), (self.architecture,))
            for kernel, cubin in zip(kernels, cubins, strict=True)
        )
        return Compiled(self.toolchain(compiler), tuple(modules))

    def compile_traced(self, sources: Mapping[str, str], run: RunJobs) -> dict[str, bytes]:
        """A bundle's kernels again, by their modules' names, with each block noting where and when it ran."""
        files = [name for name in sources if name.endswith(".cu")]
        cubins = run([self._job(name, sources, None, "-DTRACED") for name in files])
        return {f"{name}bin": cubin for name, cubin in zip(files, cubins, strict=True)}

    def _job(self, file: str, sources: Mapping[str, str], compiler: str | None, *flags: str) -> Job:
        program, toolchain = find_nvcc(compiler)
        arguments = (
            "-cubin",
            "-std=c++17",
            f"-gencode=arch={self.architecture.replace('sm', 'compute')},code={self.architecture}",
            "-D__CUDA_RUNTIME_H__",  # the guard of the header that nvcc includes unasked; ptx.cuh does its work
            "-Xptxas=-warn-spills",
            "-diag-suppress=177,186,550",  # a template declares what only some of its renderings use
            "-o",
            "kernel.cubin",
        )
        return Job(toolchain, program, (*arguments, *flags, file), files_of(file, sources), "kernel.cubin")


@cache
def find_nvcc(compiler: str | None = None) -> tuple[tuple[str, ...], str]:
    """The command, and its name and version: the recipe's choice, else the pinned package's, else the one on PATH."""
    command = shlex.split(compiler) if compiler else [_packaged_nvcc() or "nvcc"]
    found = shutil.which(command[0]) if command else None
    if found is None:
        raise BuildError(
            f"the compiler '{compiler}' was not found"
            if compiler
            else "CUDA targets need nvcc: install buildsys[cuda], or put a CUDA toolkit's nvcc on PATH"
        )
    program = (found, *command[1:])
    banner = subprocess.run([*program, "--version"], capture_output=True, text=True, check=False).stdout
    version = re.search(r"release (\d+)\.(\d+), V(\S+)", banner)
    if version is None:
        raise BuildError(f"'{compiler or found}' is not nvcc: it does not give a CUDA release as its version")
    if (int(version[1]), int(version[2])) < _OLDEST_RELEASE:
        raise BuildError(f"{found} is nvcc {version[3]}, and CUDA targets need {'.'.join(map(str, _OLDEST_RELEASE))}")
    return program, " ".join([f"nvcc {version[3]}", *command[1:]])


def _packaged_nvcc() -> str | None:
    try:
        files = metadata.files("nvidia-cuda-nvcc") or []
    except metadata.PackageNotFoundError:
        return None
    return next((str(Path(file.locate())) for file in files if file.parts[-2:] == ("bin", "nvcc")), None)


@cache
def _headers() -> dict[str, str]:
    headers = read_headers("cuda/include")
    template = jinja2.Template(
        headers.pop("ptx.cuh.j2"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    operand_types = {"Half": "f16", "BFloat": "bf16"}
    return headers | {"ptx.cuh": template.render(math_functions=MATH_FUNCTIONS, operand_types=operand_types)}
