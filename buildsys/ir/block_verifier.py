"""Rejects Block IR that uses a name out of scope, writes what it may not, or leaves shared accesses unordered."""

from __future__ import annotations

from dataclasses import dataclass, field

from buildsys.errors import VerifierError
from buildsys.ir import block, block_tiles
from buildsys.ir.block import Buffer, Element, Kernel, Statement
from buildsys.ir.block_text import format_kernel
from buildsys.ir.symbolic import Expr, bounds, symbols
from buildsys.ir.tile import Pick


class _FaultError(Exception):
    pass


@dataclass
class _Scope:
    names: set[str]
    divergent: set[str]  # indices and variables that differ between the threads of a core
    diverged: bool = False
    # The shared buffers that were read, and written, since the last barrier. Nested scopes share these.
    read: set[str] = field(default_factory=set)
    written: set[str] = field(default_factory=set)

    def nested(self, diverges: bool) -> _Scope:
        return _Scope(set(self.names), self.divergent, self.diverged or diverges, self.read, self.written)


def verify_kernel(kernel: Kernel) -> None:
    for function in kernel.functions:
        names = {buffer.name for buffer in (*kernel.parameters, *function.buffers)}
        names |= {symbol.name for symbol in (*kernel.sizes, *function.indices)}
        try:
            _check(function.body, _Scope(names, {"thread"}))
        except _FaultError as fault:
            raise VerifierError(f"internal error: {fault} in {function.name} of {format_kernel(kernel)}") from None


def _check(statements: tuple[Statement, ...], scope: _Scope) -> None:
    for statement in statements:
        match statement:
            case block.Define(name, source) | block.DefineIndex(name, source):
                if _use(source, scope):
                    scope.divergent.add(name.name)
                scope.names.add(name.name)
            case block.Allocate(buffer) | block_tiles.Place(buffer):
                scope.names.add(buffer.name)
            case block.Assign(target, value) | block.Copy(target, value):
                _use(value, scope)
                _write(target, scope)
            case block.For(symbol, count, _, body):
                inner = scope.nested(_use(count, scope))
                inner.names.add(symbol.name)
                # A second turn shows what one iteration leaves unordered for the next.
                synchronises = bounds(count)[1] > 1 and block.Barrier() in body
                for _ in range(2 if synchronises else 1):
                    _check(body, inner)
            case block.If(condition, body, otherwise):
                diverges = _use(condition, scope)
                _check(body, scope.nested(diverges))
                _check(otherwise, scope.nested(diverges))
            case block.Check(_, values, code):
                for element in (Element(values, 0), code, Element(block.STATUS, 0)):
                    _locate(element, scope)
            case block.Barrier() | block.Exchange():
                if scope.diverged:
                    raise _FaultError("only some threads reach a barrier or an exchange")
                if isinstance(statement, block.Barrier):
                    scope.read.clear()
                    scope.written.clear()


def _use(expression: object, scope: _Scope) -> bool:
    """Checks a read, and tells whether its value may differ between threads."""
    names: set[str] = set()
    match expression:
        case Expr():
            names = {symbol.name for symbol in symbols(expression) if not isinstance(symbol, Pick)}
        case block.Variable(name):
            names = {name}
        case block.Integer(index):
            return _use(index, scope)
        case block.Apply(_, operands):
            return any([_use(operand, scope) for operand in operands])  # a list, so that each one is checked
        case Element(buffer):
            _locate(expression, scope)
            if buffer.name in scope.written:
                raise _FaultError(f"{buffer.name} is read with no barrier after a write")
            if buffer.space == "shared":
                scope.read.add(buffer.name)
            return True
    if missing := names - scope.names:
        raise _FaultError(f"{min(missing)} is not in scope")
    return not scope.divergent.isdisjoint(names)


def _locate(element: Element, scope: _Scope) -> Buffer:
    if element.buffer.name not in scope.names:
        raise _FaultError(f"{element.buffer.name} is not in scope")
    for part in (element.index, element.displacement, element.guard):
        _use(part, scope)
    return element.buffer


def _write(target: block.Variable | Element, scope: _Scope) -> None:
    if isinstance(target, block.Variable):
        _use(target, scope)
        return
    buffer = _locate(target, scope)
    if not buffer.written:
        raise _FaultError(f"{buffer.name} is read-only")
    if buffer.name in scope.read:
        raise _FaultError(f"{buffer.name} is written with no barrier after a read")
    if buffer.space == "shared":
        scope.written.add(buffer.name)
