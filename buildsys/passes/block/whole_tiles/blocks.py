"""Small helpers for building and walking a function's blocks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from buildsys.ir.block import DefineIndex, For, If, Statement
from buildsys.ir.symbolic import Index, Symbol, bounds

Block: TypeAlias = tuple[Statement, ...]


def named(name: str, index: Index, statements: list[Statement]) -> Index:
    """Computes `index` once, at the end of `statements`, so that the instructions that use it stay short."""
    if isinstance(index, int | Symbol):
        return index
    symbol = Symbol(name, *bounds(index))
    statements.append(DefineIndex(symbol, index))
    return symbol


def with_bodies(statement: Statement, change: Callable[[Sequence[Statement]], Block]) -> Statement:
    if isinstance(statement, If):
        return replace(statement, body=change(statement.body), otherwise=change(statement.otherwise))
    return replace(statement, body=change(statement.body)) if isinstance(statement, For) else statement
