"""Prints Tensor IR."""

from __future__ import annotations

from collections import Counter
from textwrap import indent

from buildsys.ir import scalar
from buildsys.ir.indexing import extent_of
from buildsys.ir.scalar import Apply, Holds, Integer, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import Symbol
from buildsys.ir.tensor import Custom, Graph, Loop, Node, PagedAttention, RaggedAttention, Reduce

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "less": "<", "less_equal": "<=", "equal": "==", "and": "&"}


def format_graph(graph: Graph) -> str:
    lines = [
        f"dimension {symbol}: {symbol.low}..{symbol.high}, typically {n}" for symbol, n in graph.dimensions.items()
    ]
    return "\n".join([*lines, *_format_contents(graph)]) + "\n"


def _format_contents(graph: Graph) -> list[str]:
    lines = [f"require {requirement.condition} >= 0" for requirement in graph.requirements]
    lines += [f"input {format_value(value)}" for value in graph.inputs]
    lines += [f"constant {format_value(value)}" for value in graph.consumers if value.data is not None]
    ended = 0
    for node in graph.nodes:
        due = graph.loops_before(node)[ended:]
        lines += [*map(_format_loop, due), format_node(node)]
        ended += len(due)
    lines += [f"measure {symbol} = %{value.name}" for symbol, value in graph.measured.items()]
    lines += [f"output {name} = %{value.name}" for name, value in graph.outputs.items()]
    return lines


def _format_loop(loop: Loop) -> str:
    lines = [
        f"carry %{each.current.name} from %{each.initial.name}, then %{each.next.name}, into {format_value(each.final)}"
        for each in loop.carries
    ]
    lines += [f"collect %{row.name} into {format_value(rows)}" for row, rows in loop.collected.items()]
    lines += [f"measure first {symbol} = %{value.name}" for symbol, value in loop.measured.items()]
    body = indent("\n".join([*lines, *_format_contents(loop.body)]), "    ")
    condition = f"%{loop.flag.name}" if loop.flag else f"{loop.condition} >= 0"
    return f"loop over {loop.counter} while {condition}  # {loop.origin.name}\n{body}"


def format_value(value: Value) -> str:
    return f"%{value.name}: {value.dtype}[{', '.join(map(str, value.shape))}]"


def format_node(node: Node) -> str:
    kind = f"reduce {node.combiner}" if isinstance(node, Reduce) else type(node).__name__.lower()
    inner = ", ".join(f"{axis} < {extent_of(axis)}" for axis in node.inner if isinstance(axis, Symbol))
    kind += f"({', '.join(f'%{each.name}' for each in node.operands)})" if isinstance(node, Custom) else ""
    kind += f" within %{node.offsets.name}, at most {node.longest}," if isinstance(node, RaggedAttention) else ""
    kind += f" of {node.count} segments, each with {node.seen} keys," if isinstance(node, PagedAttention) else ""
    origins = ", ".join(origin.name for origin in node.origins)
    lines = [f"{format_value(node.output)} = {kind}{f' over {inner}' if inner else ''}  # {origins}"]
    parts = scalar.walk(*node.bodies)
    uses = Counter(child for part in parts for child in part.children)
    texts: dict[Scalar, str] = {}
    for part in parts:
        texts[part] = _format_part(part, texts)
        if uses[part] > 1 and part.children:
            lines.append(f"    t{len(lines)} = {texts[part]}")
            texts[part] = f"t{len(lines) - 1}"
    lines += [f"    {name}: {texts[body]}" for name, body in zip(node.body_fields, node.bodies, strict=True)]
    return "\n".join(lines)


def _format_part(part: Scalar, texts: dict[Scalar, str]) -> str:
    if isinstance(part, Literal):
        return f"{part.value:.9g}" if part.dtype.is_float else str(part.value)
    if isinstance(part, Integer | Holds):
        return f"({part.index}{' >= 0' if isinstance(part, Holds) else ''})"
    if isinstance(part, Load):
        return f"%{part.value.name}[{', '.join(texts[i] if isinstance(i, Scalar) else str(i) for i in part.indices)}]"
    if not isinstance(part, Apply):
        return "product"
    operands = [texts[operand] for operand in part.operands]
    if part.operation in _INFIX:
        return f"({operands[0]} {_INFIX[part.operation]} {operands[1]})"
    return f"{part.type if part.operation == 'cast' else part.operation}({', '.join(operands)})"
