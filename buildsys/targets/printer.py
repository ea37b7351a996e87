"""Prints Block IR as C. Targets whose languages are like C subclass it."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from types import MappingProxyType

import numpy as np

from buildsys.ir import block
from buildsys.ir.block import Buffer, Expression, Function, Kernel, Statement
from buildsys.ir.dtypes import FP16_OVERFLOW, DType
from buildsys.ir.symbolic import Atom, Compound, Expr, Index, Symbol, bounds, coordinate, nonnegative, terms
from buildsys.ir.tile import Pick

_INFIX = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"equal": "==", "less": "<", "less_equal": "<="}
_LIBRARY_NAMES = {"abs": "fabs", "rem": "fmod", "round": "rint"}


class Printer:
    """The target's header supplies `INFINITY`, `NAN`, the integer types, C's math functions, and:

    - `float16` and `bfloat16`, each with `widen_TYPE(stored)` and `narrow_TYPE(float)`;
    - `reinterpret_TYPE(value)` for the 32- and 64-bit types.
    """

    function_prefix = "static inline"
    arguments_parameter = "const Arguments* arguments"
    arguments_member = "arguments->"
    local_prefix = "_Alignas(64) "
    indent = "  "
    derived: Mapping[Compound, Symbol] = MappingProxyType({})  # of the kernel that is being printed

    def type(self, dtype: DType) -> str:
        names = {DType.BOOL: "bool", DType.FLOAT32: "float", DType.FLOAT64: "double"}
        return names.get(dtype, f"{dtype}_t" if dtype.is_integer else str(dtype))

    def stored_type(self, dtype: DType) -> str:
        # A caller's Boolean may be any byte, which a C bool may not.
        return self.type(DType.UINT8 if dtype is DType.BOOL else dtype)

    def pointer(self, buffer: Buffer) -> str:
        return f"{'' if buffer.written else 'const '}{self.stored_type(buffer.dtype)}*"

    def index_helpers(self, signed: str) -> dict[str, str]:
        """The bodies of the functions of `a` and `b` that indices are printed with."""
        return {
            "quotient": f"(index_t)((u{signed})a / (u{signed})b)",
            "modulo": f"(index_t)((u{signed})a % (u{signed})b)",
            "floor_quotient": f"a / b - ({self.remainder('a', 'b')} < 0 ? 1 : 0)",
            "floor_modulo": "a - floor_quotient(a, b) * b",
            "lesser": "a < b ? a : b",
            "greater": "a > b ? a : b",
        }

    def prelude(self, kernel: Kernel) -> str:
        """The kernel's index type, its argument block, and the arithmetic that printed indices use."""
        signed, prefix = self.type(kernel.index_type), self.function_prefix
        members = [f"{self.pointer(buffer)} {buffer.name};" for buffer in kernel.parameters]
        members += [f"{self.type(DType.INT64)} {size.name};" for size in kernel.sizes]
        helpers = self.index_helpers(signed)
        lines = [f"typedef {signed} index_t;", *self.structure("Arguments", members), ""]
        lines += [
            f"{prefix} index_t {name}(index_t a, index_t b) {{ return {body}; }}" for name, body in helpers.items()
        ]
        return "\n".join(lines)

    def structure(self, name: str, members: list[str]) -> list[str]:
        return ["typedef struct {", *self.indented(members), f"}} {name};"]

    def size_declarations(self, sizes: Iterable[Symbol]) -> list[str]:
        return [f"const index_t {size.name} = (index_t){self.arguments_member}{size.name};" for size in sizes]

    def buffer_parameter(self, buffer: Buffer) -> str:
        return f"{self.pointer(buffer)} {buffer.name}"

    def function(self, function: Function, kernel: Kernel) -> str:
        parts = list(block.parts(function.body))
        used = frozenset().union(*(part.symbols for part in parts if isinstance(part, Expr)))
        parameters = [self.arguments_parameter, *(f"index_t {index.name}" for index in function.indices)]
        parameters += map(self.buffer_parameter, function.buffers)
        # A buffer's own size is never printed, so it may name sizes that the function does not need.
        body = self.statements(function.body)
        sizes = [size for size in kernel.sizes if size in used and any(size.name in line for line in body)]
        header = f"{self.function_prefix} void {function.name}({', '.join(parameters)})"
        return "\n".join(self.braced(header, [*self.size_declarations(sizes), *body]))

    def indented(self, lines: Iterable[str]) -> list[str]:
        return [self.indent + line for line in lines]

    def braced(self, header: str, lines: Iterable[str]) -> list[str]:
        return [f"{header} {{".lstrip(), *self.indented(lines), "}"]

    def statements(self, statements: Iterable[Statement]) -> list[str]:
        return [line for statement in statements for line in self.statement(statement)]

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case block.Define(variable, value):
                return [f"{self.type(variable.dtype)} {variable.name} = {self.expression(value)};"]
            case block.DefineIndex(symbol, index):
                return [f"const index_t {symbol.name} = {self.index(index)};"]
            case block.Allocate():
                return self.allocate(statement)
            case block.Assign(block.Variable(name), value):
                return [f"{name} = {self.expression(value)};"]
            case block.Assign(block.Element() as target, value):
                return [f"{self.place(target)} = {self.narrow(self.expression(value), target.buffer.dtype)};"]
            case block.For():
                return self.loop(statement)
            case block.If(condition, body, otherwise):
                lines = self.braced(f"if ({self.expression(condition)})", self.statements(body))
                return lines[:-1] + self.braced("} else", self.statements(otherwise)) if otherwise else lines
            case block.Copy():
                return self.copy(statement)
            case block.Exchange():
                return self.exchange(statement)
            case block.Check():
                return self.check(statement)
            case block.Verbatim(text):
                return text.splitlines()
            case block.Barrier():
                return self.barrier()
        raise NotImplementedError(type(statement).__name__)

    def allocate(self, statement: block.Allocate) -> list[str]:
        buffer = statement.buffer
        if buffer.space == "shared":
            return [f"{self.pointer(buffer)} {buffer.name} = ({self.pointer(buffer)})(shared + {statement.offset});"]
        return [f"{self.local_prefix}{self.stored_type(buffer.dtype)} {buffer.name}[{buffer.size}];"]

    def loop(self, loop: block.For) -> list[str]:
        """Unrolls to a constant bound, so that local buffers stay in registers."""
        name, body = loop.symbol.name, self.statements(loop.body)
        if loop.count == 1:
            return self.braced("", [f"const index_t {name} = 0;", *body])
        if loop.kind == "serial":
            return self.counted(name, loop.count, body)
        if isinstance(loop.count, Expr):
            body = self.braced(f"if ({name} < {self.index(loop.count)})", body)
        return [self.unroll_hint(), *self.counted(name, bounds(loop.count)[1], body)]

    def counted(self, name: str, count: Index, body: list[str]) -> list[str]:
        return self.braced(f"for (index_t {name} = 0; {name} < {self.index(count)}; ++{name})", body)

    def unroll_hint(self) -> str:
        return "#pragma unroll"

    def check(self, check: block.Check) -> list[str]:
        """The lanes only count, so that their loop has no branch and can be vectorised."""
        values, infinity = check.values, self.number(math.inf, DType.FLOAT32)
        lane = coordinate("lane", values.size)
        x = self.expression(block.Element(values, lane))
        failing = f"!(size < {infinity})"
        if check.kind == "fp16":
            failing = f"(size >= {self.number(FP16_OVERFLOW, DType.FLOAT32)}) && (size < {infinity})"
        step = block.Verbatim(f"const float size = {x} < 0 ? -{x} : {x};\nfailures += {failing} ? 1 : 0;", ())
        counting = self.loop(block.For(lane, values.size, "lanes", (step,)))
        report = self.statement(block.Assign(block.Element(block.STATUS, 0), check.code))
        return self.braced("", ["int failures = 0;", *counting, *self.braced("if (failures > 0)", report)])

    def copy(self, copy: block.Copy) -> list[str]:
        raise NotImplementedError

    def exchange(self, exchange: block.Exchange) -> list[str]:
        raise NotImplementedError

    def barrier(self) -> list[str]:
        raise NotImplementedError

    def expression(self, expression: Expression) -> str:
        match expression:
            case block.Number(value, dtype):
                return self.number(value, dtype)
            case block.Variable(name):
                return name
            case block.Integer(index, DType.BOOL):
                return self.condition(index)
            case block.Integer(index):
                return self.index(index)
            case block.Element(buffer, _, _, guard):
                read = self.widen(self.place(expression), buffer.dtype)
                return f"{self.operand(guard)} ? {read} : {self.number(0, expression.dtype)}" if guard else read
            case block.Apply(operation, operands, dtype):
                return self.apply(operation, [self.operand(each) for each in operands], operands[-1].dtype, dtype)

    def operand(self, expression: Expression) -> str:
        text = self.expression(expression)
        is_plain_read = isinstance(expression, block.Element) and expression.guard is None
        return text if is_plain_read or (" " not in text and text[0] != "-") else f"({text})"

    def place(self, element: block.Element) -> str:
        owner = self.arguments_member if element.buffer.space == "global" else ""
        displacement = f" + {self.displacement(element.displacement)}" if element.displacement else ""
        return f"{owner}{element.buffer.name}[{self.index(element.index)}{displacement}]"

    def displacement(self, value: block.Expression) -> str:
        return self.operand(value)

    def widen(self, text: str, dtype: DType) -> str:
        if dtype is DType.BOOL:
            return f"({text} != 0)"
        return text if dtype.arithmetic is dtype else f"widen_{dtype}({text})"

    def narrow(self, text: str, dtype: DType) -> str:
        return text if dtype.arithmetic is dtype else f"narrow_{dtype}({text})"

    def number(self, value: float, dtype: DType) -> str:
        if dtype is DType.BOOL:
            return "true" if value else "false"
        if dtype.is_integer:
            suffix = ("" if dtype.is_signed else "u") + ("ll" if dtype.bytes == 8 else "")
            # The lowest value has no literal: its magnitude does not fit.
            return f"({value + 1}{suffix} - 1)" if value == dtype.lowest != 0 else f"{value}{suffix}"
        if not math.isfinite(value):
            return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "-INFINITY"
        return repr(float(value)) if dtype is DType.FLOAT64 else f"{np.float32(value)!s}f"

    def apply(self, operation: str, operands: list[str], operand_type: DType, dtype: DType) -> str:
        """An operand may be printed twice: each is a variable, a number or a plain read."""
        a, b = operands[0], operands[-1]
        if operation in _INFIX:
            return f"{a} {_INFIX[operation]} {b}"
        match operation:
            case "select":
                return f"{a} ? {operands[1]} : {b}"
            case "cast":
                return self.cast(a, operand_type, dtype)
            case "bitcast":
                return self.bitcast(a, operand_type, dtype)
            case "saturate":
                above = f"(0.0f < {a} ? {a} : 0.0f)"
                return self.cast(f"({above} < 255.0f ? {above} : 255.0f)", operand_type, dtype)
            case "neg":
                return f"-{a}"
            case "not":
                return f"!{a}" if dtype is DType.BOOL else f"~{a}"
            case "is_nan":
                return f"{a} != {a}"
            case "min" | "max":
                unordered = f" || {a} != {a}" if dtype.is_float else ""
                return f"{a} {'<' if operation == 'min' else '>'} {b}{unordered} ? {a} : {b}"
        if dtype.is_float:
            return f"{a} / {b}" if operation == "div" else self.math(operation, operands, dtype)
        return self.integer_operation(operation, a, b, dtype)

    def cast(self, operand: str, source: DType, dtype: DType) -> str:
        if dtype is DType.BOOL:
            return f"{operand} != 0"
        return self.widen(self.narrow(f"({self.type(dtype.arithmetic)}){operand}", dtype), dtype)

    def bitcast(self, operand: str, source: DType, dtype: DType) -> str:
        if source.is_float:
            return f"({self.type(dtype)})reinterpret_uint{dtype.bytes * 8}({operand})"
        return f"reinterpret_{dtype}({operand})" if dtype.is_float else f"({self.type(dtype)}){operand}"

    def math(self, operation: str, operands: list[str], dtype: DType) -> str:
        name = _LIBRARY_NAMES.get(operation, operation)
        return f"{name}{'f' if dtype is DType.FLOAT32 else ''}({', '.join(operands)})"

    def integer_operation(self, operation: str, a: str, b: str, dtype: DType) -> str:
        """Spells out the cases that C leaves undefined, and that would stop the process."""
        bits, signed = dtype.bytes * 8, dtype.is_signed
        in_width = f"({self.type(DType.UINT64)}){b} < {bits}"
        return {
            "abs": f"{a} < 0 ? -{a} : {a}" if signed else a,
            "div": f"{b} == 0 ? 0 : {f'{b} == -1 ? -{a} : ' if signed else ''}{a} / {b}",
            "rem": f"{b} == 0{f' || {b} == -1' if signed else ''} ? 0 : {self.remainder(a, b)}",
            "shift_left": f"{in_width} ? {a} << {b} : 0",
            "shift_right": f"{in_width} ? {a} >> {b} : {f'{a} >> {bits - 1}' if signed else 0}",
        }[operation]

    def remainder(self, a: str, b: str) -> str:
        return f"{a} % {b}"

    def condition(self, index: Index) -> str:
        """`index >= 0`, with the negative terms moved to the right."""
        sides = (
            {atoms: sign * factor for atoms, factor in terms(index).items() if sign * factor > 0} for sign in (1, -1)
        )
        return " >= ".join(self._sum(side) for side in sides)

    def index(self, index: Index) -> str:
        return self._sum(terms(index))

    def _sum(self, summed: dict[tuple[Atom, ...], int]) -> str:
        text = ""
        for atoms, factor in sorted(summed.items(), key=lambda term: (term[1] < 0, not term[0], -abs(term[1]))):
            factors = [*map(self._atom, atoms), *([str(abs(factor))] if abs(factor) != 1 or not atoms else [])]
            text += (" - " if factor < 0 else " + ") + " * ".join(factors)
        return ("-" + text[3:] if text.startswith(" - ") else text[3:]) or "0"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Pick):
            return f"greater({self.arguments_member}tensor{atom.parameter}[batch], 0)"
        if isinstance(atom, Symbol):
            return atom.name
        assert isinstance(atom, Compound)
        if atom in self.derived:
            return f"(index_t){self.arguments_member}{self.derived[atom].name}"
        left, right = self.index(atom.left), self.index(atom.right)
        if atom.operator in ("min", "max"):
            return f"{'lesser' if atom.operator == 'min' else 'greater'}({left}, {right})"
        # Only an empty tensor has a divisor of zero, but an index may be computed ahead of the loop that never runs.
        divisor = right if bounds(atom.right)[0] > 0 else f"greater({right}, 1)"
        name = ("" if nonnegative(atom.left) else "floor_") + ("quotient" if atom.operator == "//" else "modulo")
        return f"{name}({left}, {divisor})"
