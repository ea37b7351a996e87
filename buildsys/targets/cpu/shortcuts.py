"""Cheaper arithmetic, in the places where its error cannot matter."""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir.dtypes import DType
from buildsys.ir.tile import Accumulator, Apply, Operation, Program, Region, Splat


def without_divisions(program: Program) -> Program:
    """Multiplies by a constant's reciprocal, where the quotient is an attention's raw score or the operand of `erf`."""

    def rewritten(name: str, region: Region) -> Region:
        done: dict[Operation, Operation] = {}
        for old in region.operations:
            done[old] = old
            if isinstance(old, Apply):
                operands = tuple(done[each] for each in old.operands)
                new = Apply(
                    old.operation, tuple(map(_product, operands)) if old.operation == "erf" else operands, old.type
                )
                done[old] = _product(new) if name == "score" and isinstance(operands[0], Accumulator) else new
        return region.rewritten(done)

    return replace(program, regions={name: rewritten(name, region) for name, region in program.regions.items()})


def is_coarse(program: Program) -> bool:
    """Whether all that it stores is rounded to 8 significant bits, so that `erf` need only be within 3e-5."""
    return all(
        program.parameters[store.parameter].dtype is DType.BFLOAT16 is program.operand_type
        or (isinstance(store.value, Apply) and store.value.operation == "saturate")
        for store in program.regions["store"].stores
    )


def _product(quotient: Operation) -> Operation:
    if isinstance(quotient, Apply) and quotient.operation == "div" and quotient.type is DType.FLOAT32:
        dividend, divisor = quotient.operands
        if isinstance(divisor, Splat) and 1e-30 < abs(divisor.value) < 1e30:
            return Apply("mul", (dividend, Splat(1 / divisor.value, divisor.type)), quotient.type)
    return quotient
