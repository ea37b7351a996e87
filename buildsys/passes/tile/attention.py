"""Finds what any target's attention can use: the keys that each query sees, a plain scale, and shared KV heads."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from buildsys.ir import tile
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Index, coordinate, linear_in, minimum, nonnegative, substitute, symbols
from buildsys.ir.tile import Program, Region

_TRUE, _FALSE = tile.Splat(True, DType.BOOL), tile.Splat(False, DType.BOOL)
_BELOW_ANY_PRODUCT = -1e38


@dataclass(frozen=True)
class Mask:
    """The keys that a query sees: those before `end`, which is over the row's symbol and never falls as the row rises.

    If the program `has_ranges`, its regions narrow them further during a run, as `tensor.MaskedAttention` describes.
    """

    within: Program  # with the score that it has at those keys
    end: Index
    has_ranges: bool

    @property
    def hides_keys(self) -> bool:
        return self.has_ranges or self.end != self.within.extent("key")


def find_mask(program: Program) -> Mask:
    if "unmasked" in program.regions:
        return Mask(unmasked(program), program.extent("key"), has_ranges=True)
    return Mask(*_without_causal_mask(program), has_ranges=False)


def unmasked(program: Program) -> Program:
    """With the score that it has within its key ranges."""
    region = program.regions.get("unmasked")
    return replace(program, regions={**program.regions, "score": region}) if region else program


def sharing_heads(program: Program, most: int) -> int:
    """How many neighbouring heads, up to `most`, have the same keys and values."""
    batch = program.axes["batch"]
    indices = [
        index for name in ("key", "value") for each in program.regions[name].operations for index in each.indices
    ]
    for heads in range(most, 1, -1):
        if batch.extent % heads == 0:
            head = coordinate("head", heads)
            split = {batch.symbol: coordinate("shared", batch.extent // heads) * heads + head}
            if not any(head in symbols(substitute(index, split)) for index in indices):
                return heads
    return 1


def _without_causal_mask(program: Program) -> tuple[Program, Index]:
    """The program less a mask that gives minus infinity to all keys from some point on, and that point.

    With no such mask, the point is the number of keys. A mask of the lowest finite float is one only if it is the whole
    mask and every row sees a key: a row that is masked altogether then weighs every key.
    """
    region, key, row = program.regions["score"], program.axes["key"], program.axes["row"].symbol
    for test in region.operations:
        if not isinstance(test, tile.Iota) or test.type is not DType.BOOL:
            continue
        # The test may hold for the keys that are seen, or for those that are hidden.
        for end, seen, hidden in (
            (test.index + key.symbol + 1, _TRUE, _FALSE),
            (key.symbol - test.index, _FALSE, _TRUE),
        ):
            line = linear_in(end, row)
            is_causal = line and nonnegative(line[0]) and (symbols(line[0]) | symbols(line[1])) <= set(program.sizes)
            if not is_causal:
                continue
            rest, masked = _assuming(region, test, seen), _assuming(region, test, hidden)
            if _is(masked, -math.inf) or (nonnegative(end - 1) and _is_outweighed(masked, rest)):
                return replace(program, regions={**program.regions, "score": Region(rest)}), minimum(end, key.extent)
    return program, key.extent


def plain_scale(score: tile.Operation | None) -> float | None:
    """The factor, if the score is nothing but the dot product times a moderate positive number."""
    if isinstance(score, tile.Accumulator):
        return 1.0
    if not isinstance(score, tile.Apply) or score.operation not in ("mul", "div"):
        return None
    inner, number = score.operands
    if score.operation == "mul" and isinstance(inner, tile.Splat):
        inner, number = number, inner
    scale = plain_scale(inner)
    if scale is None or not isinstance(number, tile.Splat) or not 1e-3 < number.value < 1e3:
        return None
    return scale * number.value if score.operation == "mul" else scale / number.value


def _is_outweighed(masked: tile.Operation | None, seen: tile.Operation | None) -> bool:
    """Whether a masked score lies so far below any that is seen that its weight is exactly zero."""
    parts = masked.operands if isinstance(masked, tile.Apply) and masked.operation == "add" else (masked,)
    others = [each for each in parts if not (isinstance(each, tile.Splat) and each.value <= _BELOW_ANY_PRODUCT)]
    return len(others) < len(parts) and all(plain_scale(each) or _is_capped(each) for each in (seen, *others))


def _is_capped(score: tile.Operation | None) -> bool:
    """Whether it is a soft cap: a tanh times a moderate number."""
    factors = score.operands if isinstance(score, tile.Apply) and score.operation == "mul" else ()
    has_tanh = any(isinstance(each, tile.Apply) and each.operation == "tanh" for each in factors)
    return has_tanh and any(isinstance(each, tile.Splat) and abs(each.value) < 1e6 for each in factors)


def _is(operation: tile.Operation | None, value: float) -> bool:
    return isinstance(operation, tile.Splat) and operation.value == value


def _assuming(region: Region, test: tile.Operation, outcome: tile.Operation) -> tile.Operation | None:
    done = {test: outcome}
    for each in region.operations:
        if isinstance(each, tile.Apply):
            done[each] = _folded(each, tuple(done.get(operand, operand) for operand in each.operands))
    return region.result and done.get(region.result, region.result)


def _folded(apply: tile.Apply, operands: tuple[tile.Operation, ...]) -> tile.Operation:
    if apply.operation == "select" and isinstance(operands[0], tile.Splat):
        return operands[1 if operands[0].value else 2]
    if apply.operation == "cast" and apply.type.is_float and (_is(operands[0], 0) or _is(operands[0], -math.inf)):
        return tile.Splat(0.0 if _is(operands[0], 0) else -math.inf, apply.dtype)
    for number, other in (operands, operands[::-1]) if apply.operation in ("add", "and") else ():
        if apply.operation == "add" and (_is(number, -math.inf) or _is(number, 0)):
            return other if _is(number, 0) else number
        if apply.operation == "and" and apply.type is DType.BOOL and isinstance(number, tile.Splat):
            return other if number.value else number
    return tile.Apply(apply.operation, operands, apply.type)
