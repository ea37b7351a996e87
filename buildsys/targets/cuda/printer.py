"""Prints Block IR as CUDA C++, over the names in templates/cuda/include."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from typing import TypeGuard

from buildsys.ir import block
from buildsys.ir.block import Buffer, Expression, Function, Kernel, Statement
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import CONVERSIONS, PREDICATES, ROUNDINGS, TRANSCENDENTAL
from buildsys.targets.printer import Printer

HALF_TYPE_NAMES = {DType.FLOAT16: "Half", DType.BFLOAT16: "BFloat"}
POSTED_TYPES = (DType.FLOAT32, *HALF_TYPE_NAMES)
# The C library's functions that kernels call, and how many operands each takes.
MATH_FUNCTIONS = dict.fromkeys([*sorted(TRANSCENDENTAL), "sqrt", "floor", "ceil", "rint", "fabs"], 1)
MATH_FUNCTIONS |= {"pow": 2, "fmod": 2, "fmax": 2}

_QUICK_FUNCTIONS = ("exp", "erf", "tanh", "sqrt")
_DISCONTINUOUS = frozenset({"floor", "ceil", "round", "rem", "bitcast"}) | PREDICATES - {"is_nan"}
_ORDINARY_NUMBER = re.compile(r"\(?-?(?!0\.0f)\d+\.\d+f\)?")


class CudaPrinter(Printer):
    function_prefix = "DEVICE"
    arguments_parameter = "const Arguments& arguments"
    arguments_member = "arguments."
    local_prefix = "alignas(16) "

    def __init__(self, kernel: Kernel) -> None:
        self.quick = _rounding_hides_quick_functions(kernel)
        # The quick erf is a few per cent off in a GELU's far tail. Only beside tensor cores is its speed worth that.
        self.exact_functions = ("erf",) if kernel.kind == "generic" else ()
        self.unrounded: dict[Expression, Expression] = {}
        self.packed: dict[Buffer, str] = {}  # with the operation that rounds each
        # A persistent kernel may post what a stitched one stores.
        self.results = {each.name for each in kernel.parameters if kernel.is_stitched and each.dtype in POSTED_TYPES}

    def function(self, function: Function, kernel: Kernel) -> str:
        """`cvt.pack` saturates and packs two values at once, so a uint8 array that is only stored stays in floats."""
        parts = list(block.parts(function.body))
        self.unrounded = {
            part.variable: part.value.operands[0]
            for part in parts
            if isinstance(part, block.Define) and _is_rounding(part.value)
        }
        staging = [part.target for part in parts if isinstance(part, block.Assign) and part.value in self.unrounded]
        staging += [
            part.source for part in parts if isinstance(part, block.Copy) and part.target.buffer.space == "global"
        ]
        other_uses = Counter(part.buffer for part in parts if isinstance(part, block.Element))
        other_uses.subtract(part.buffer for part in staging if isinstance(part, block.Element))
        allocated = (part.buffer for part in parts if isinstance(part, block.Allocate))
        operations = {
            x.variable: x.value.operation for x in parts if isinstance(x, block.Define) and _is_rounding(x.value)
        }
        roundings = {
            part.target.buffer: operations[part.value]
            for part in parts
            if isinstance(part, block.Assign) and isinstance(part.target, block.Element)
            if isinstance(part.value, block.Variable) and part.value in operations
        }
        self.packed = {each: roundings[each] for each in allocated if each in roundings and not other_uses[each]}
        return super().function(function, kernel)

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case block.Allocate(buffer) if buffer in self.packed:
                return self.allocate(replace(statement, buffer=replace(buffer, dtype=DType.FLOAT32)))
            case block.Assign(block.Element(buffer) as target, value) if buffer in self.packed:
                return [f"{self.place(target)} = {self.expression(self.unrounded[value])};"]
            case block.Copy(target, source, count) if source.buffer in self.packed:
                function = f"store_rounded<{count}, {self.packed[source.buffer]}_four>"
                return [f"{function}(&{self.place(target)}, &{self.place(source)});"]
            case block.Assign(block.Element(buffer) as target, value) if buffer.name in self.results:
                return [f"store_result(&{self.place(target)}, {self.narrow(self.expression(value), buffer.dtype)});"]
            case block.Copy(target, source, count) if target.buffer.name in self.results:
                return [f"store_results<{count}>(&{self.place(target)}, &{self.place(source)});"]
        return super().statement(statement)

    def expression(self, expression: Expression) -> str:
        match expression:
            case block.Apply("cast", (block.Element(buffer, index, None, None),), DType.FLOAT32) if _is_words(buffer):
                return f"widen_byte({buffer.name}, {self.index(index)})"
        return super().expression(expression)

    def type(self, dtype: DType) -> str:
        return HALF_TYPE_NAMES.get(dtype) or super().type(dtype)

    def pointer(self, buffer: Buffer) -> str:
        if buffer.space != "global":
            return super().pointer(buffer)
        element = self.stored_type(buffer.dtype)
        return f"Constant<{element}>" if buffer.constant else f"Global<{'' if buffer.written else 'const '}{element}>"

    def widen(self, text: str, dtype: DType) -> str:
        return f"widen({text})" if dtype in HALF_TYPE_NAMES else super().widen(text, dtype)

    def narrow(self, text: str, dtype: DType) -> str:
        return f"narrow<{self.type(dtype)}>({text})" if dtype in HALF_TYPE_NAMES else text

    def copy(self, copy: block.Copy) -> list[str]:
        size = copy.count * copy.target.buffer.dtype.bytes
        function = "copy_constant" if copy.source.buffer.constant and size == 16 else f"copy_vector<{size}>"
        return [f"{function}(&{self.place(copy.target)}, &{self.place(copy.source)});"]

    def check(self, check: block.Check) -> list[str]:
        test = "overflows_fp16" if check.kind == "fp16" else "has_nonfinite"
        report = self.statement(block.Assign(block.Element(block.STATUS, 0), check.code))
        return self.braced(f"if ({test}({check.values.name}))", report)

    def exchange(self, exchange: block.Exchange) -> list[str]:
        name, dtype = exchange.variable.name, exchange.variable.dtype
        body = [
            f"const {self.type(dtype)} other = exchange({name}, distance);",
            f"{name} = {self.apply(exchange.combiner, [name, 'other'], dtype, dtype)};",
        ]
        loop = f"for (int distance = 1; distance < {exchange.threads}; distance *= 2)"
        return [self.unroll_hint(), *self.braced(loop, body)]

    def barrier(self) -> list[str]:
        return ["sync_block();"]

    def apply(self, operation: str, operands: list[str], operand_type: DType, dtype: DType) -> str:
        a, b = operands[0], operands[-1]
        if operation in CONVERSIONS:
            return f"{operation}({a})"
        if dtype is DType.FLOAT32 and operation in ("min", "max"):
            return f"{operation}imum({a}, {b})"
        if dtype is DType.FLOAT32 and operation == "div" and self.quick:
            return f"{a} * (1 / {b})" if _ORDINARY_NUMBER.fullmatch(b) else f"quick_divide({a}, {b})"
        if dtype.is_integer and dtype.is_signed and operation in ("add", "sub", "mul", "neg"):
            # nvcc has no switch that makes signed integers wrap.
            unsigned = [f"(uint{max(32, 8 * dtype.bytes)}_t){operand}" for operand in operands]
            return f"({self.type(dtype)})({super().apply(operation, unsigned, operand_type, dtype)})"
        return super().apply(operation, operands, operand_type, dtype)

    def bitcast(self, operand: str, source: DType, dtype: DType) -> str:
        return f"reinterpret<{self.type(dtype)}>(({self.type(source)}){operand})"

    def math(self, operation: str, operands: list[str], dtype: DType) -> str:
        if (
            self.quick
            and dtype is DType.FLOAT32
            and operation in _QUICK_FUNCTIONS
            and operation not in self.exact_functions
        ):
            return f"quick_{operation}({operands[0]})"
        name, _, rest = super().math(operation, operands, dtype).partition("(")
        return f"MATH({name})({rest}"


def _is_words(buffer: Buffer) -> bool:
    """Whether it is a uint8 array that fills whole registers."""
    return buffer.space == "local" and buffer.dtype is DType.UINT8 and buffer.size % 4 == 0


def _is_rounding(expression: Expression) -> TypeGuard[block.Apply]:
    return isinstance(expression, block.Apply) and expression.operation in ROUNDINGS


def _rounding_hides_quick_functions(kernel: Kernel) -> bool:
    """Whether the kernel stores only fp16, bf16 or uint8, and nothing in it can make a small error a large one.

    A cast from float to integer can, since it is the model's own. `saturate`, which quantises, does not count.
    """
    coarse = (*HALF_TYPE_NAMES, DType.UINT8)
    is_cell = kernel.gates > 1  # Even the float32 state of a recurrent cell has only 16 bits' accuracy.
    if not is_cell and any(x.written and x.dtype not in coarse for x in kernel.parameters if x != block.STATUS):
        return False
    return not any(
        part.operands[-1].dtype.is_float
        and (part.operation in _DISCONTINUOUS or (part.operation == "cast" and not part.type.is_float))
        for part in block.parts(kernel.functions)
        if isinstance(part, block.Apply)
    )
