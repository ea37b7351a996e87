"""The C compiler: clang from the pinned `ziglang` package, or a system compiler that the recipe names."""

from __future__ import annotations

import platform
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib import metadata, util
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.ir.target import Job, RunJobs
from buildsys.targets.cpu.host_library import FUNCTIONS
from buildsys.targets.cpu.machine import Architecture, Level
from buildsys.targets.includes import files_of

_FLAGS = (
    *("-std=gnu11", "-O2", "-ftree-vectorize", "-fPIC", "-fvisibility=hidden", "-fno-stack-protector", "-fno-ident"),
    # Integers wrap, as the IR says; floats follow IEEE, apart from fused multiply-adds.
    *("-fwrapv", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"),
    "-fno-asynchronous-unwind-tables",
)
# A loop that calls the math library cannot be vectorised, which is no cause for a warning.
_CLANG_FLAGS = ("-fno-strict-float-cast-overflow", "-Wno-pass-failed")


@dataclass(frozen=True)
class Toolchain:
    identity: str
    compiler: tuple[str, ...]
    flags: tuple[str, ...]
    linker: tuple[str, ...] | None = None  # None if the compiler links

    def compile_job(self, unit: str, sources: Mapping[str, str], level: Level) -> Job:
        arguments = (*self.flags, *level.flags, "-c", unit, "-o", "unit.o")
        return Job(self.identity, self.compiler, arguments, files_of(unit, sources), "unit.o")

    def link(self, libraries: Sequence[Mapping[str, bytes]], run: RunJobs, is_checked: bool) -> list[bytes]:
        """A shared object from each set of object files. Each needs the host's libm, and through it the C library.

        If it `is_checked`, a call of a function that neither has is an error now, rather than when it is loaded.
        """
        output = ("-shared", "-s", "-o", "linked.so", *["-z", "defs"] * is_checked)
        if self.linker is None:
            return run(
                [Job(self.identity, self.compiler, (*each, *output, "-lm"), each, "linked.so") for each in libraries]
            )
        # Linking against a hollow library of the right name records the need without any system's files.
        hollow = "".join(f"void {name}(void) {{}}\n" for name in (*FUNCTIONS, "sched_yield") if is_checked)
        arguments = (*self.flags, "-fno-builtin", "-fvisibility=default", "-c", "empty.c")
        compile_nothing = Job(self.identity, self.compiler, arguments, {"empty.c": hollow}, "empty.o")
        files = {"empty.o": run([compile_nothing])[0]}
        libm = {
            "libm.so": run(
                [Job(self.identity, self.linker, (*files, *output, "-soname=libm.so.6"), files, "linked.so")]
            )[0]
        }
        return run(
            [
                Job(self.identity, self.linker, (*each, *libm, *output), {**each, **libm}, "linked.so")
                for each in libraries
            ]
        )


@cache
def find_toolchain(command: str | None, architecture: Architecture) -> Toolchain:
    return _system_toolchain(command, architecture) if command else _pinned_toolchain(architecture)


def _pinned_toolchain(architecture: Architecture) -> Toolchain:
    package = util.find_spec("ziglang")
    if package is None or package.origin is None:
        raise BuildError("the CPU target needs the package ziglang: install it, or put `compiler: cc` in the recipe")
    folder = Path(package.origin).parent
    compiler = (str(folder / "zig"), "clang", "-nostdinc", "-isystem", str(folder / "lib" / "include"))
    flags = (f"--target={architecture.name}-linux-gnu", "-ffreestanding", "-fbuiltin", *_FLAGS, *_CLANG_FLAGS)
    return Toolchain(f"ziglang {metadata.version('ziglang')}", compiler, flags, (str(folder / "zig"), "ld.lld"))


def _system_toolchain(command: str, architecture: Architecture) -> Toolchain:
    try:
        compiler = tuple(shlex.split(command))
        version, triple = (
            subprocess.run([*compiler, flag], capture_output=True, text=True, check=True).stdout.partition("\n")[0]
            for flag in ("--version", "-dumpmachine")
        )
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise BuildError(f"cannot run the compiler '{command}': {error}") from None
    if not (triple or platform.machine()).startswith(architecture.name):
        raise BuildError(f"the compiler '{command}' makes code for {triple}, but the target is {architecture.name}")
    identity = " ".join((version, *compiler[1:]))
    return Toolchain(identity, compiler, _FLAGS + (_CLANG_FLAGS if "clang" in version else ()))
