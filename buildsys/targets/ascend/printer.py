"""Prints Block IR as CCE C++ with PTO's tile instructions."""

from __future__ import annotations

from buildsys.ir import block
from buildsys.ir.block import Buffer, Element, Statement
from buildsys.ir.block_tiles import (
    GlobalView,
    Instruction,
    Operand,
    Part,
    PipeBarrier,
    Place,
    SetFlag,
    Tile,
    TileView,
    WaitFlag,
)
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import bounds
from buildsys.targets.printer import Printer

_INSTRUCTIONS = {
    **{
        name: f"T{name.upper()}"
        for name in ("add", "sub", "mul", "div", "min", "max", "neg", "abs", "exp", "log", "sqrt")
    },
    "row_add": "TROWSUM",
    "row_min": "TROWMIN",
    "row_max": "TROWMAX",
    "expand_rows": "TROWEXPAND",
    "expand_columns": "TCOLEXPAND",
    "fill": "TEXPANDS",
    "convert": "TCVT",
    "compare": "TCMP",
    "select": "TSEL",
    "matmul": "multiply",
}
_MOVES = {"MTE2": "TLOAD", "MTE1": "TEXTRACT", "MTE3": "TSTORE", "FIX": "TSTORE"}
_TILE_TYPES = {"UB": "UbTile", "L1": "L1Tile", "L0A": "LeftTile", "L0B": "RightTile", "L0C": "SumTile"}
_LONGEST_STRIDE = 65535  # of a load that reorders into fractals, in elements
_MODES = {"equal": "EQ", "not_equal": "NE", "less": "LT", "less_equal": "LE"}


class AscendPrinter(Printer):
    function_prefix = "INLINE"
    arguments_parameter = "const Arguments& arguments"
    arguments_member = "arguments."

    def pointer(self, buffer: Buffer) -> str:
        # PTO's tensors take no pointer to const.
        return f"__gm__ {self.stored_type(buffer.dtype)}*"

    def statement(self, statement: Statement) -> list[str]:
        match statement:
            case Place(tile, level, offset, copies, counter):
                kind = "L1TransposedTile" if tile.transposed else _TILE_TYPES[level]
                address = self.index(offset + counter % copies * tile.bytes if counter else offset)
                shape = f"{self.stored_type(tile.dtype)}, {tile.rows}, {tile.columns}"
                return [f"const Place<{kind}<{shape}>> {tile.name}({address});"]
            case SetFlag(source, destination, event) | WaitFlag(source, destination, event):
                verb = "set" if isinstance(statement, SetFlag) else "wait"
                return [f"{verb}_flag(PIPE_{source}, PIPE_{destination}, event({self.index(event)}));"]
            case PipeBarrier(pipe):
                return [f"pipe_barrier(PIPE_{pipe});"]
            case Instruction(guard=guard):
                return [f"{f'if ({self.expression(guard)}) ' if guard else ''}{self._instruction(statement)};"]
            case block.Assign(Element(Tile() as tile, index), value):
                return [f"{tile.name}.set({self.index(index)}, {self.narrow(self.expression(value), tile.dtype)});"]
            case block.Assign(Element(block.STATUS), value):
                return [f"report(arguments.{block.STATUS.name}, {self.expression(value)});"]
        return super().statement(statement)

    def place(self, element: Element) -> str:
        if isinstance(element.buffer, Tile):
            return f"{element.buffer.name}.get({self.index(element.index)})"
        return f"read(&{super().place(element)})"

    def cast(self, operand: str, source: DType, dtype: DType) -> str:
        """bisheng rejects a cast between a float and a bool or an unsigned type, so those go through a signed one."""
        if source.is_float and dtype is DType.UINT64:
            return f"uint64_of({operand})"
        if dtype.is_float and source is DType.UINT64:
            return super().cast(f"float_of({operand})", DType.FLOAT32, dtype)
        other = dtype if source.is_float else source
        if source.is_float != dtype.is_float and not other.is_signed and dtype is not DType.BOOL:
            operand = f"({self.type(DType.INT64 if other is DType.UINT32 else DType.INT32)}){operand}"
        return super().cast(operand, source, dtype)

    def math(self, operation: str, operands: list[str], dtype: DType) -> str:
        return f"scalar_{operation}({', '.join(operands)})"

    def _instruction(self, instruction: Instruction) -> str:
        name, (result, *sources) = instruction.name, instruction.operands
        operands = [self._tile_operand(each) for each in (result, *sources, instruction.scratch) if each is not None]
        if name == "move":
            return f"{_MOVES[instruction.pipe]}({', '.join(operands)})"
        if name == "convert" and isinstance(result, TileView):
            operands.append("RoundMode::CAST_NONE" if result.tile.dtype is DType.FLOAT32 else "RoundMode::CAST_RINT")
        takes_number = name not in ("fill", "matmul") and isinstance(sources[-1], block.Number)
        return f"{_INSTRUCTIONS[name]}{'S' if takes_number else ''}({', '.join(operands)})"

    def _tile_operand(self, operand: Operand) -> str:
        match operand:
            case TileView(tile, rows, columns, None):
                return f"*{tile.name}({self.index(rows)}, {self.index(columns)})"
            case TileView(tile, _, columns, row):
                return f"*{tile.name}.row({self.index(row or 0)}, {self.index(columns)})"
            case GlobalView(start, rows, columns, stride, _, transposed):
                sizes = ", ".join(map(self.index, (rows, columns, stride)))
                return f"*{'by_columns' if transposed else 'by_rows'}(&{super().place(start)}, {sizes})"
            case str():
                return f"CmpMode::{_MODES[operand]}"
            case block.Number(value, dtype) if dtype.arithmetic is not dtype:
                return self.narrow(self.number(value, dtype.arithmetic), dtype)
        assert not isinstance(operand, Part)
        return self.expression(operand)


class CubePrinter(AscendPrinter):
    def _instruction(self, instruction: Instruction) -> str:
        match instruction.operands:
            case (TileView(tile), GlobalView() as view) if bounds(view.stride)[1] > _LONGEST_STRIDE:
                sizes = ", ".join(map(self.index, (view.rows, view.columns, view.stride)))
                function = "load_far_columns" if view.transposed else "load_far_rows"
                return f"{function}({tile.name}, &{Printer.place(self, view.start)}, {sizes})"
        return super()._instruction(instruction)
