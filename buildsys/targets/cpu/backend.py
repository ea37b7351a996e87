"""Renders CPU kernels, and compiles them into one shared object for each instruction set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from buildsys.ir import block
from buildsys.ir.block import Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Module
from buildsys.ir.target import Compiled, RunJobs
from buildsys.targets.cpu.machine import Architecture
from buildsys.targets.cpu.toolchain import find_toolchain
from buildsys.targets.printer import Printer
from buildsys.targets.rendering import read_headers, render_kernel

_OWN_FUNCTIONS = ("exp", "erf", "tanh")


class CpuPrinter(Printer):
    function_prefix = "INLINE"

    def index_helpers(self, signed: str) -> dict[str, str]:
        return super().index_helpers(signed) | {
            "quotient": f"(index_t)DIVIDE(u{signed}, a, b)",
            "modulo": "a - quotient(a, b) * b",
            "floor_quotient": "a < 0 ? ~quotient(~a, b) : quotient(a, b)",
        }

    def loop(self, loop: block.For) -> list[str]:
        if loop.kind == "serial" or loop.count == 1:
            return super().loop(loop)
        lines = self.counted(loop.symbol.name, loop.count, self.statements(loop.body))
        hint = "LANES " if loop.kind == "lanes" else "UNROLL " if isinstance(loop.count, int) else ""
        return [hint + lines[0], *lines[1:]]

    def math(self, operation: str, operands: list[str], dtype: DType) -> str:
        if operation in _OWN_FUNCTIONS and dtype is DType.FLOAT32:
            return f"vector_{operation}({operands[0]})"
        return "__builtin_" + super().math(operation, operands, dtype)


@dataclass(frozen=True)
class CpuBackend:
    architecture: Architecture

    def render(self, kernels: Sequence[Kernel]) -> dict[str, str]:
        sources = {f"{kernel.name}.c": render_kernel(kernel, CpuPrinter()) for kernel in kernels}
        multiplies = any('"multiply.h"' in text for text in sources.values())
        shared = read_headers("cpu/include")
        return sources | {name: text for name, text in shared.items() if multiplies or not name.startswith("multiply")}

    def toolchain(self, compiler: str | None) -> str:
        return find_toolchain(compiler, self.architecture).identity

    def compile(
        self, kernels: Sequence[Kernel], sources: Mapping[str, str], compiler: str | None, run: RunJobs
    ) -> Compiled:
        toolchain = find_toolchain(compiler, self.architecture)
        levels = self.architecture.levels
        units = [name for name in sources if name.endswith(".c")]
        objects = iter(run([toolchain.compile_job(unit, sources, level) for level in levels for unit in units]))
        libraries = (
            toolchain.link([{f"{unit}.o": next(objects) for unit in units} for _ in levels], run) if units else []
        )
        names = tuple(kernel.name for kernel in kernels)
        modules = (
            Module(f"kernels_{level.name}.so", data, names, level.needs)
            for level, data in zip(levels, libraries, strict=False)
        )
        return Compiled(toolchain.identity, tuple(modules))
