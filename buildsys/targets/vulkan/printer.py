"""Prints Block IR as Slang."""

from __future__ import annotations

import math
from dataclasses import replace

from buildsys.ir import block
from buildsys.ir.block import Buffer, Function, Kernel, Statement
from buildsys.ir.dtypes import DType
from buildsys.targets.printer import Printer

_CARRIERS = {2: "uint16_t", 4: "uint", 8: "uint2", 16: "uint4"}
# The rest are in functions.slang.
_FUNCTIONS = {"round": "round_even", **{name: name for name in ("abs", "floor", "ceil", "exp")}}
_ROUNDINGS = ("floor", "ceil", "round", "rem")


def rounds_to_integers(kernel: Kernel) -> bool:
    """Whether an error in the last bit of a float can become an error of one."""
    return any(
        part.operands[-1].dtype.is_float
        and (part.operation in _ROUNDINGS or (part.operation == "cast" and part.type.is_integer))
        for part in block.parts(kernel.functions)
        if isinstance(part, block.Apply)
    )


class SlangPrinter(Printer):
    function_prefix = "[ForceInline]"
    arguments_parameter = "Arguments arguments"
    arguments_member = "arguments."
    local_prefix = ""

    def __init__(self, kernel: Kernel) -> None:
        self.division = "exact_div" if rounds_to_integers(kernel) else "ieee_div"

    def exchanged_types(self, kernel: Kernel) -> list[str]:
        dtypes = [part.variable.dtype for part in block.parts(kernel.functions) if isinstance(part, block.Exchange)]
        dtypes += [DType.FLOAT32] * (kernel.kind == "attention")  # for the softmax
        return sorted(set(map(self.type, dtypes)))

    def pointer(self, buffer: Buffer) -> str:
        return f"{self.stored_type(buffer.dtype)}*"

    def structure(self, name: str, members: list[str]) -> list[str]:
        return [f"struct {name} {{", *self.indented(members), "};"]

    def function(self, function: Function, kernel: Kernel) -> str:
        # Shared memory cannot be passed, and a task needs none: its threads meet in exchanges alone.
        return super().function(
            replace(function, buffers=tuple(b for b in function.buffers if b.space != "shared")), kernel
        )

    def buffer_parameter(self, buffer: Buffer) -> str:
        return f"{'inout ' if buffer.written else ''}{self.stored_type(buffer.dtype)} {buffer.name}[{buffer.size}]"

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case block.Define(variable, value) if variable.dtype.is_integer:
                kind = self.type(variable.dtype)
                return [f"{kind} {variable.name} = ({kind})({self.expression(value)});"]
        return super().statement(statement)

    def expression(self, expression: block.Expression) -> str:
        text = super().expression(expression)
        return (
            f"to_int64({text})" if isinstance(expression, block.Integer) and expression.dtype is DType.INT64 else text
        )

    def cast(self, operand: str, source: DType, dtype: DType) -> str:
        if source is DType.INT32 and dtype in (DType.INT64, DType.UINT64):
            operand = f"to_int64({operand})"
        return super().cast(operand, source, dtype)

    def unroll_hint(self) -> str:
        return "[ForceUnroll]"

    def copy(self, copy: block.Copy) -> list[str]:
        target, source, count = copy.target, copy.source, copy.count
        size, array = count * source.buffer.dtype.bytes, f"{self.stored_type(source.buffer.dtype)}[{count}]"
        local, remote = (target, source) if source.buffer.space == "global" else (source, target)
        address = f"({_CARRIERS[size]}*)&{self.place(remote)}"
        lanes = [self.place(replace(local, index=local.index + lane)) for lane in range(count)]
        if local is source:
            lines = [f"{array} moved = {{{', '.join(lanes)}}};"]
            return self.braced("", [*lines, f"storeAligned<{size}>({address}, bit_cast<{_CARRIERS[size]}>(moved));"])
        unpack = " ".join(f"{lane} = moved[{number}];" for number, lane in enumerate(lanes))
        return self.braced("", [f"let moved = bit_cast<{array}>(loadAligned<{size}>({address}));", unpack])

    def exchange(self, exchange: block.Exchange) -> list[str]:
        name, dtype = exchange.variable.name, exchange.variable.dtype
        combined = self.apply(exchange.combiner, [name, "other"], dtype, dtype)
        header = f"[ForceUnroll] for (uint distance = 1; distance < {exchange.threads}; distance *= 2)"
        return self.braced(header, [f"let other = from_partner({name}, thread, distance);", f"{name} = {combined};"])

    def narrow(self, text: str, dtype: DType) -> str:
        return f"(uint8_t)({text})" if dtype is DType.BOOL else super().narrow(text, dtype)

    def number(self, value: float, dtype: DType) -> str:
        text = super().number(value, dtype)
        if dtype is DType.FLOAT64:
            return f"{text}l" if text[-1].isdigit() else f"(double)({text})"
        return f"({self.type(dtype)}){text}" if dtype.is_integer and dtype.bytes < 4 else text

    def apply(self, operation: str, operands: list[str], operand_type: DType, dtype: DType) -> str:
        if operation in ("sub", "div") and dtype.is_float and operands[0] == operands[1]:
            # A driver may fold these to 0 and 1, even for a NaN. A softmax over one element has both.
            a, is_quotient = operands[0], operation == "div"
            is_undefined = f"isnan({a}) || isinf({a})" + f" || {a} == 0" * is_quotient
            return f"({is_undefined}) ? {self.number(math.nan, dtype)} : {self.number(int(is_quotient), dtype)}"
        # A plain reciprocal, as in a sigmoid, is flushed only where it is subnormal anyway.
        is_plain_reciprocal = operands[0] == self.number(1, DType.FLOAT32) and self.division == "ieee_div"
        if operation == "div" and dtype is DType.FLOAT32 and not is_plain_reciprocal:
            return f"{self.division}({', '.join(operands)})"
        # A driver may fold `a != a` away, but must answer `isnan`.
        return (
            super()
            .apply(operation, operands, operand_type, dtype)
            .replace(f"{operands[0]} != {operands[0]}", f"isnan({operands[0]})")
        )

    def bitcast(self, operand: str, source: DType, dtype: DType) -> str:
        return f"bit_cast<{self.type(dtype)}>({operand})"

    def math(self, operation: str, operands: list[str], dtype: DType) -> str:
        return f"{_FUNCTIONS.get(operation, f'ieee_{operation}')}({', '.join(operands)})"

    def remainder(self, a: str, b: str) -> str:
        # Vulkan leaves the remainder of a negative number undefined.
        return f"{a} - {a} / {b} * {b}"
