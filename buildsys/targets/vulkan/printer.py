"""Prints Block IR as Slang."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from itertools import permutations

from buildsys.ir import block
from buildsys.ir.block import Buffer, Function, Kernel, Statement
from buildsys.ir.dtypes import DType
from buildsys.targets.printer import Printer
from buildsys.targets.vulkan.record import LANES, VulkanRecord

_CARRIERS = {2: "uint16_t", 4: "uint", 8: "uint2", 16: "uint4"}
# The rest are in functions.slang.
_FUNCTIONS = {"round": "round_even", **{name: name for name in ("abs", "floor", "ceil", "exp")}}
_FINITE = re.compile(r"\(?-?\d+\.\d+f\)?")
_ROUNDINGS = ("floor", "ceil", "round", "rem")


def rounds_to_integers(kernel: Kernel) -> bool:
    """Whether an error in the last bit of a float can become an error of one."""
    return any(
        part.operands[-1].dtype.is_float
        and (part.operation in _ROUNDINGS or (part.operation == "cast" and part.type.is_integer))
        for part in block.parts(kernel.functions)
        if isinstance(part, block.Apply)
    )


def _products(function: Function) -> dict[block.Expression, tuple[block.Expression, ...]]:
    """Each float32 variable that is a product of values that never change, and its factors."""
    parts = list(block.parts(function.body))
    changing = {part.target for part in parts if isinstance(part, block.Assign)}
    return {
        part.variable: part.value.operands
        for part in parts
        if isinstance(part, block.Define) and isinstance(part.value, block.Apply)
        if part.value.operation == "mul" and part.value.type is DType.FLOAT32
        if all(isinstance(x, block.Variable | block.Number) for x in part.value.operands)
        if changing.isdisjoint((part.variable, *part.value.operands))
    }


def _is_only_copied(name: str, function: Function) -> bool:
    """Whether all that happens to the array is that it gets a whole vector, or zeros."""
    uses = 0
    for part in block.parts(function.body):
        match part:
            case block.Element(buffer) if buffer.name == name:
                uses += 1
            case block.Copy(target, _, count) if target.buffer.name == name and count == LANES:
                uses -= 1
            case block.For(_, count, _, (block.Assign(block.Element(buffer), block.Number(0)),)) if buffer.name == name:
                uses -= count == LANES
    return uses == 0


class SlangPrinter(Printer):
    function_prefix = "[ForceInline]"
    arguments_parameter = "Arguments arguments"
    arguments_member = "arguments."
    local_prefix = ""

    def __init__(self, kernel: Kernel) -> None:
        self.division = "exact_div" if rounds_to_integers(kernel) else "ieee_div"
        self.packs_halves = isinstance(kernel.record, VulkanRecord) and kernel.record.packs_halves
        # Under float controls NVIDIA's driver fuses no multiply-add by itself. These products may be fused.
        self.products: dict[block.Expression, tuple[block.Expression, ...]] = {}
        self.in_words: set[str] = set()  # the arrays that the function at hand fills only by whole vectors

    def shared_buffers(self, kernel: Kernel) -> list[Buffer]:
        """Slang declares them outside any function."""
        allocated = (part.buffer for part in block.parts(kernel.functions) if isinstance(part, block.Allocate))
        return [each for each in allocated if each.space == "shared"]

    def vector(self, buffer: Buffer, name: str) -> str:
        """Declares a local array as a hook takes it."""
        return f"uint4 {name}" if self._is_packed(buffer) else f"{self.stored_type(buffer.dtype)} {name}[{buffer.size}]"

    def _is_packed(self, buffer: Buffer) -> bool:
        return self.packs_halves and (buffer.dtype, buffer.size) == (DType.FLOAT16, LANES)

    def exchanged_types(self, kernel: Kernel) -> list[str]:
        dtypes = [part.variable.dtype for part in block.parts(kernel.functions) if isinstance(part, block.Exchange)]
        dtypes += [DType.FLOAT32] * (kernel.kind == "attention")  # for the softmax
        return sorted(set(map(self.type, dtypes)))

    def pointer(self, buffer: Buffer) -> str:
        return f"{self.stored_type(buffer.dtype)}*"

    def structure(self, name: str, members: list[str]) -> list[str]:
        return [f"struct {name} {{", *self.indented(members), "};"]

    def function(self, function: Function, kernel: Kernel) -> str:
        """A thread waits for a load only where it uses the result. So a vector that a hook only copies stays in its
        words, which lets the template overlap the load with other work."""
        buffers = tuple(each for each in function.buffers if each.space != "shared")
        packed = [each for each in buffers if self._is_packed(each)]
        self.in_words = {each.name for each in packed if each.written and _is_only_copied(each.name, function)}
        self.products = _products(function) if self.division == "ieee_div" else {}
        body = list(function.body)
        for each in (each for each in packed if each.name not in self.in_words):
            body.insert(0, block.Verbatim(f"var {each.name} = bit_cast<half[{LANES}]>({each.name}_words);", ()))
            body += [block.Verbatim(f"{each.name}_words = bit_cast<uint4>({each.name});", ())] * each.written
        return super().function(replace(function, buffers=buffers, body=tuple(body)), kernel)

    def buffer_parameter(self, buffer: Buffer) -> str:
        return "inout " * buffer.written + self.vector(buffer, buffer.name + "_words" * self._is_packed(buffer))

    def allocate(self, statement: block.Allocate) -> list[str]:
        return [] if statement.buffer.space == "shared" else super().allocate(statement)

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case block.Copy(target, source) if target.buffer.name in self.in_words:
                return [f"{target.buffer.name}_words = loadAligned<16>((uint4*)&{self.place(source)});"]
            case block.For(body=(block.Assign(block.Element(buffer)),)) if buffer.name in self.in_words:
                return [f"{buffer.name}_words = uint4(0);"]
            case block.Define(variable, value) if variable.dtype.is_integer:
                kind = self.type(variable.dtype)
                return [f"{kind} {variable.name} = ({kind})({self.expression(value)});"]
        return super().statement(statement)

    def expression(self, expression: block.Expression) -> str:
        if isinstance(expression, block.Apply) and expression.operation == "add":
            for product, other in permutations(expression.operands):
                if product in self.products:
                    return f"fma({', '.join(map(self.expression, (*self.products[product], other)))})"
        text = super().expression(expression)
        return (
            f"to_int64({text})" if isinstance(expression, block.Integer) and expression.dtype is DType.INT64 else text
        )

    def cast(self, operand: str, source: DType, dtype: DType) -> str:
        if source is DType.INT32 and dtype in (DType.INT64, DType.UINT64):
            operand = f"to_int64({operand})"
        return f"round_to_float16((float){operand})" if dtype is DType.FLOAT16 else super().cast(operand, source, dtype)

    def unroll_hint(self) -> str:
        return "[unroll]"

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
        if operation in ("min", "max") and dtype is DType.FLOAT32 and _FINITE.fullmatch(operands[1]):
            # A NaN fails the comparison, and so is kept.
            return f"{operands[1]} {'<=' if operation == 'min' else '>='} {operands[0]} ? {operands[1]} : {operands[0]}"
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
