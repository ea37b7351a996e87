"""Which operations a vector unit does on whole tiles, and which are left to the scalar unit or to nobody."""

from __future__ import annotations

from buildsys.ir import tile
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates_in, strides_of
from buildsys.ir.operations import TRANSCENDENTAL
from buildsys.ir.symbolic import Symbol

COMPARISONS = {"equal": "equal", "less": "less", "less_equal": "less_equal", "is_nan": "not_equal"}
_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "min", "max", "neg", "abs", "exp", "log", "sqrt"})
# The scalar unit has sin and cos, since reducing a large angle takes integer arithmetic.
LACKING_FUNCTIONS = tuple(sorted(TRANSCENDENTAL - _ARITHMETIC - {"sin", "cos"}))


def is_tile_work(operation: tile.Operation, column: Symbol) -> bool:
    if isinstance(operation, tile.Load):
        affine = strides_of(operation.offset, [column])
        per_row = all(column not in coordinates_in(each) for each in operation.valid)
        per_row = per_row and all(column not in each.axes for each in operation.gather)
        return operation.dtype is DType.FLOAT32 and affine is not None and affine[0] == (1,) and per_row
    if not isinstance(operation, tile.Apply) or operation.operands[-1].dtype is not DType.FLOAT32:
        return False
    if operation.operation == "cast":
        return operation.dtype is DType.FLOAT32
    if operation.operation == "select" or operation.operation in COMPARISONS:
        # Choosing between two numbers by a scalar condition is as quick where the condition is made.
        return column in operation.axes and any(
            each.dtype is DType.FLOAT32 and not isinstance(each, tile.Splat) for each in operation.operands
        )
    return operation.operation in _ARITHMETIC


def missing_ability(program: tile.Program) -> str | None:
    for operation in program.operations:
        if operation.dtype is DType.FLOAT64:
            return "it has no float64"
        if isinstance(operation, tile.Apply) and operation.operation in LACKING_FUNCTIONS:
            return f"it has no instruction for {operation.operation}"
    return None
