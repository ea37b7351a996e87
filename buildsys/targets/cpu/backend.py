"""Renders CPU kernels, and compiles them into one shared object for each instruction set."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import gcd

from buildsys.ir import block
from buildsys.ir.block import Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Module
from buildsys.ir.indexing import strides_of
from buildsys.ir.symbolic import Atom, Expr, Symbol, bounds, compounds, symbols
from buildsys.ir.target import Compiled, RunJobs
from buildsys.targets.cpu import lane_loops
from buildsys.targets.cpu.machine import Architecture
from buildsys.targets.cpu.toolchain import find_toolchain
from buildsys.targets.includes import includes
from buildsys.targets.printer import Printer
from buildsys.targets.rendering import read_headers, render_kernel

_OWN_FUNCTIONS = ("exp", "erf", "tanh")
_MOST_UNROLLED_LANES = 4  # The compiler is left to unroll so short a loop.
# A longer loop hides its own latency, and several vectors of it at a time would take seconds to compile.
_MOST_WIDENED_STATEMENTS = 256
_ZERO_LANES = 64  # as in kernel.h


class CpuPrinter(Printer):
    function_prefix = "INLINE"

    def __init__(self) -> None:
        self._hoisted: dict[Atom, str] = {}
        self._lane: Symbol | None = None
        self._sources: dict[block.Expression, block.Element] = {}
        self._padded: dict[block.Expression, str] = {}

    def index_helpers(self, signed: str) -> dict[str, str]:
        return super().index_helpers(signed) | {
            "quotient": f"(index_t)DIVIDE(u{signed}, a, b)",
            "modulo": "a - quotient(a, b) * b",
            "floor_quotient": "a < 0 ? ~quotient(~a, b) : quotient(a, b)",
        }

    def loop(self, loop: block.For) -> list[str]:
        if loop.kind == "serial" or loop.count == 1:
            return super().loop(loop)
        if loop.kind == "unrolled":
            lines = self.counted(loop.symbol.name, loop.count, self.statements(loop.body))
            return [("UNROLL " if isinstance(loop.count, int) else "") + lines[0], *lines[1:]]
        if not (usual := lane_loops.unguarded(loop)):
            return self._lanes(loop)
        lines = self.braced(f"if ({self.expression(usual[0])})", self._lanes(usual[1]))
        return lines[:-1] + self.braced("} else", self._lanes(loop))

    def _lanes(self, loop: block.For) -> list[str]:
        if ends := lane_loops.as_copy(loop):
            target, source = map(self.place, ends)
            return [
                f"__builtin_memcpy(&{target}, &{source}, {loop.count} * sizeof({self.type(ends[0].buffer.dtype)}));"
            ]
        if split := lane_loops.without_saturation(loop):
            rest, first, floats = split
            storing = f"store_saturated(&{self.place(first)}, {floats.name}, {loop.count});"
            return self.braced("", [*self.allocate(block.Allocate(floats)), *self._lanes(rest), storing])
        hoisted = [*self._hoist_divisions(loop), *self._point_at_padding(loop)]
        self._lane, self._sources = loop.symbol, lane_loops.sources(loop)
        lines = self.counted(loop.symbol.name, loop.count, self.statements(loop.body))
        self._lane, self._sources, self._hoisted, self._padded = None, {}, {}, {}
        if isinstance(loop.count, int) and loop.count % 16 == 0 and len(lines) <= _MOST_WIDENED_STATEMENTS:
            lines[0] = f"WHOLE_LANES({gcd(loop.count, 64)}) {lines[0]}"
        elif bounds(loop.count)[1] > _MOST_UNROLLED_LANES:
            lines[0] = f"LANES {lines[0]}"
        return self.braced("", hoisted + lines) if hoisted else lines

    def statement(self, statement: block.Statement) -> list[str]:
        """A 16-bit float that is only moved is not widened and rounded again."""
        if isinstance(statement, block.Assign) and isinstance(target := statement.target, block.Element):
            source = self._sources.get(statement.value)
            if source and source.buffer.dtype is target.buffer.dtype is not target.dtype and not source.buffer.written:
                read = (
                    f"{self.operand(source.guard)} ? {self.place(source)} : 0" if source.guard else self.place(source)
                )
                return [f"{self.place(target)} = {self._padded.get(source, read)};"]
        return super().statement(statement)

    def expression(self, expression: block.Expression) -> str:
        if isinstance(expression, block.Element) and expression in self._padded:
            return self.widen(self._padded[expression], expression.buffer.dtype)
        return super().expression(expression)

    def place(self, element: block.Element) -> str:
        """The lane is added in 64 bits, since the compiler must assume that a 32-bit index could wrap between lanes."""
        affine = strides_of(element.index, [self._lane]) if self._lane and not element.displacement else None
        if not affine or not self._lane or affine[0] == (0,) or affine[1] == 0:
            return super().place(element)
        owner = self.arguments_member if element.buffer.space == "global" else ""
        step = self.index(affine[0][0] * self._lane)
        return f"{owner}{element.buffer.name}[(int64_t)({self.index(affine[1])}) + {step}]"

    def displacement(self, value: block.Expression) -> str:
        """The model may have computed it as a remainder, which kernel.h explains."""
        return f"UNTRACED({self.operand(value)})"

    def _point_at_padding(self, loop: block.For) -> list[str]:
        """A masked load would do, but takes hundreds of cycles where its address is in no mapped page."""
        lines: list[str] = []
        for element, first in lane_loops.padded_runs(loop).items() if bounds(loop.count)[1] <= _ZERO_LANES else ():
            assert element.guard
            pointer, name = f"const {self.stored_type(element.buffer.dtype)}*", f"padded{len(lines)}"
            lines.append(f"{pointer} {name} = {self.operand(element.guard)} ? &{self.place(first)} : ({pointer})ZEROS;")
            self._padded[element] = f"{name}[{loop.symbol.name}]"
        return lines

    def _hoist_divisions(self, loop: block.For) -> list[str]:
        """kernel.h hides divisions from the compiler, which would then repeat them in each lane."""
        lines: list[str] = []
        parts = list(block.parts(loop.body))
        inner = {loop.symbol, *(part.symbol for part in parts if isinstance(part, block.For | block.DefineIndex))}
        for index in (part for part in parts if isinstance(part, Expr)):
            for atom in compounds(index):
                is_uniform = inner.isdisjoint(symbols(atom.left) | symbols(atom.right))
                if is_uniform and atom.operator not in ("min", "max") and atom not in self._hoisted:
                    lines.append(f"const index_t divided{len(lines)} = {self._atom(atom)};")
                    self._hoisted[atom] = f"divided{len(lines) - 1}"
        return lines

    def _atom(self, atom: Atom) -> str:
        return self._hoisted.get(atom) or super()._atom(atom)

    def apply(self, operation: str, operands: list[str], operand_type: DType, dtype: DType) -> str:
        if operation not in ("min", "max") or not dtype.is_float:
            return super().apply(operation, operands, operand_type, dtype)
        # The inner choice is one instruction, and there is no branch.
        a, b = operands
        return f"{a} != {a} ? {a} : {a} {'<' if operation == 'min' else '>'} {b} ? {a} : {b}"

    def cast(self, operand: str, source: DType, dtype: DType) -> str:
        is_short = source is DType.FLOAT32 and dtype.is_integer and dtype.bytes <= 2
        return super().cast(f"short_integer({operand})" if is_short else operand, source, dtype)

    def math(self, operation: str, operands: list[str], dtype: DType) -> str:
        if operation in _OWN_FUNCTIONS and dtype is DType.FLOAT32:
            return f"vector_{operation}({operands[0]})"
        return "__builtin_" + super().math(operation, operands, dtype)


@dataclass(frozen=True)
class CpuBackend:
    architecture: Architecture

    def render(self, kernels: Sequence[Kernel]) -> dict[str, str]:
        sources = {f"{kernel.name}.c": render_kernel(kernel, CpuPrinter()) for kernel in kernels}
        known = read_headers("cpu/include") | sources

        def needs(name: str) -> list[str]:
            definitions = name.removesuffix(".h") + ".c"
            return [each for each in (*includes(name, known), definitions) if each in known and each != name]

        # A header and its definitions need each other, so this is no tree.
        needed = list(sources)
        for name in needed:
            needed += [each for each in needs(name) if each not in needed]
        return {name: known[name] for name in needed}

    def toolchain(self, compiler: str | None) -> str:
        return find_toolchain(compiler, self.architecture).identity

    def compile(
        self, kernels: Sequence[Kernel], sources: Mapping[str, str], compiler: str | None, run: RunJobs
    ) -> Compiled:
        toolchain = find_toolchain(compiler, self.architecture)
        levels = [each for each in self.architecture.levels if not each.serves or each.serves & sources.keys()]
        units = [name for name in sources if name.endswith(".c")]
        objects = iter(
            run([toolchain.compile_job(unit, sources, level.for_unit(unit)) for level in levels for unit in units])
        )
        sets = [{f"{unit}.o": next(objects) for unit in units} for _ in levels]
        bodies = (statement for kernel in kernels for function in kernel.functions for statement in function.body)
        has_users_code = any(isinstance(statement, block.Verbatim) for statement in bodies)
        libraries = toolchain.link(sets, run, has_users_code) if units else []
        names = tuple(kernel.name for kernel in kernels)
        modules = (
            Module(f"kernels_{level.name}.so", data, names, level.needs)
            for level, data in zip(levels, libraries, strict=False)
        )
        return Compiled(toolchain.identity, tuple(modules))
