"""Prints Block IR."""

from __future__ import annotations

from collections.abc import Iterable

from buildsys.ir import block, block_tiles
from buildsys.ir.block import Buffer, Expression, Kernel, Statement


def format_kernels(kernels: Iterable[Kernel]) -> str:
    return "\n\n".join(map(format_kernel, kernels)) + "\n"


def format_kernel(kernel: Kernel) -> str:
    dispatch = kernel.dispatch
    lines = [f"template {kernel.record.file}, {kernel.index_type} indices"]
    lines.append(f"{dispatch.blocks} blocks of {dispatch.threads} threads, {dispatch.shared_bytes} shared bytes")
    lines += [f"for each of {dispatch.members} members"] * (dispatch.members > 1)
    lines += [*map(_format_buffer, kernel.parameters), *map(str, dispatch.tensor_maps)]
    values = {"extents": kernel.extents, **vars(kernel.record)}
    lines += [f"{name} = {value}" for name, value in values.items() if value and name != "file"]
    for function in kernel.functions:
        parameters = [*map(str, function.indices), *map(_format_buffer, function.buffers)]
        lines += _nested(f"function {function.name}({', '.join(parameters)})", function.body)
    return "\n    ".join([f"kernel {kernel.name}({', '.join(map(str, kernel.sizes))}):", *lines])


def _format_buffer(buffer: Buffer) -> str:
    return f"{buffer.name}: {buffer.space} {buffer.dtype}[{buffer.size}]"


def _nested(header: str, body: Iterable[Statement]) -> list[str]:
    return [f"{header}:", *(f"    {line}" for statement in body for line in _format_statement(statement))]


def _format_statement(statement: Statement) -> list[str]:
    match statement:
        case block.Define(variable, value):
            return [f"{variable.name}: {variable.dtype} = {_format(value)}"]
        case block.DefineIndex(symbol, index):
            return [f"{symbol} = {index}"]
        case block.Allocate(buffer, offset):
            return [_format_buffer(buffer) + (f" at byte {offset}" if buffer.space != "local" else "")]
        case block.Assign(target, value):
            return [f"{_format(target)} = {_format(value)}"]
        case block.Copy(target, source, count):
            return [f"copy {count} from {_format(source)} to {_format(target)}"]
        case block.For(symbol, count, kind, body):
            return _nested(f"{kind} for {symbol} < {count}", body)
        case block.If(condition, body, otherwise):
            return _nested(f"if {_format(condition)}", body) + (_nested("else", otherwise) if otherwise else [])
        case block.Exchange(variable, combiner, threads):
            return [f"exchange {combiner} {variable.name} among {threads} threads"]
        case block.Check(kind, values, code):
            return [f"check {kind} {values.name} else {_format(code)}"]
        case block.Verbatim(text):
            return text.splitlines()
        case block.Barrier():
            return ["barrier"]
        case block_tiles.Instruction(name, operands, _, guard, pipe):
            suffix = f" if {_format(guard)}" if guard else ""
            return [f"{pipe}: {name} {', '.join(map(_format_operand, operands))}{suffix}"]
        case block_tiles.Place(tile, level, offset, copies):
            return [f"{tile.name}: {copies} x {tile.dtype}[{tile.rows}, {tile.columns}] in {level} at byte {offset}"]
        case block_tiles.SetFlag(source, destination, event) | block_tiles.WaitFlag(source, destination, event):
            return [
                f"{'set' if isinstance(statement, block_tiles.SetFlag) else 'wait'} {source} -> {destination}, {event}"
            ]
        case block_tiles.PipeBarrier(pipe):
            return [f"barrier {pipe}"]
    raise NotImplementedError(type(statement).__name__)


def _format_operand(operand: block_tiles.Operand) -> str:
    match operand:
        case block_tiles.TileView(tile, rows, columns, row):
            return f"{tile.name}[{f':{rows}' if row is None else row}, :{columns}]"
        case block_tiles.GlobalView(start, rows, columns, stride):
            return f"({rows} x {columns} from {_format(start)}, stride {stride})"
        case block_tiles.Part() | str():
            return str(operand)
    return _format(operand)


def _format(expression: Expression) -> str:
    match expression:
        case block.Number(value):
            return f"{value:.9g}" if isinstance(value, float) else str(value)
        case block.Variable(name):
            return name
        case block.Integer(index, dtype):
            return f"{index}{'' if dtype.is_integer else ' >= 0'}"
        case block.Element(buffer, index, displacement, guard):
            place = f"{buffer.name}[{index}{f' + {_format(displacement)}' if displacement else ''}]"
            return f"{place} where {_format(guard)}" if guard else place
        case block.Apply(operation, operands, dtype):
            return f"{dtype if operation == 'cast' else operation}({', '.join(map(_format, operands))})"
