"""The orders in which quantised weights are stored. Fields fill int32 words, lowest bits first.

| layout  | for                         | holds                                                                       |
|---------|-----------------------------|-----------------------------------------------------------------------------|
| columns | GEMV loops on a GPU         | a column's words, scales and zero points in one piece, padded to 16 bytes   |
| panels  | the CPU                     | 16 columns side by side; the bytes of a word have four consecutive K        |
| tiles   | `wgmma` from registers      | 128 columns by 128 of K, in the order in which threads hold them            |

An order is a list of the digits of a column's number and of K, the most significant first.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Scalar, Value
from buildsys.ir.weight_formats import QuantisedMatrix, WeightFormat

PANEL = 16
TILE = 128
_ALIGNED_WORDS = 4


class _Digit(NamedTuple):
    axis: int  # 0 for the column, 1 for K or for the block's number
    stride: int
    extent: int | None = None  # None for all that is left


class _Order(NamedTuple):
    words: list[_Digit]
    within_word: list[_Digit]
    blocks: list[_Digit]  # of the scales and of the zero points


def _order(form: WeightFormat) -> _Order:
    in_word = 32 // form.bits
    if form.layout == "columns":
        return _Order([_Digit(0, 1), _Digit(1, in_word)], [_Digit(1, 1, in_word)], [_Digit(0, 1), _Digit(1, 1)])
    if form.layout == "panels":
        panel, column = _Digit(0, PANEL), _Digit(0, 1, PANEL)
        within = [_Digit(1, 1, 4), _Digit(1, 4, in_word // 4)]
        return _Order([panel, _Digit(1, in_word), column], within, [panel, _Digit(1, 1), column])
    # Of every 16 K, a thread of `wgmma` holds two pairs in each of two columns. A pair's fields lie 16 bits apart, so
    # that one mask takes both. A thread's four columns are adjacent, for its stores; each half goes to one `wgmma`.
    half, threads, column = _Digit(0, 2, 2), _Digit(0, 4, TILE // 4), _Digit(0, 1, 2)
    pairs = [*(_Digit(1, stride, 2) for stride in (64, 32, 16, 8)), column]
    cut, blocks = form.bits.bit_length(), TILE // form.block
    words = [_Digit(0, TILE), _Digit(1, TILE), half, *pairs[: cut - 2], threads, _Digit(1, 2, 4), *pairs[cut - 2 : cut]]
    scales = [_Digit(0, TILE), _Digit(1, blocks), half, threads, _Digit(1, 1, blocks), column]
    return _Order(words, [_Digit(1, 1, 2), *pairs[cut:]], scales)


@dataclass(frozen=True)
class PackedMatrix:
    format: WeightFormat
    depth: int
    words: Value
    scales: Value | None  # None where they follow the words
    zeros: Value | None

    def element(self, batch: Scalar, column: Scalar, step: Scalar) -> Scalar:
        """One weight. Its loads are in the order that `tile.Packed` expects."""
        form, order = self.format, _order(self.format)
        place = reduce(
            lambda high, each: high * (each.extent or 1) + _digit(each, column, step), order.within_word, 0 * step
        )
        word = scalar.load(self.words, (batch, *(_digit(each, column, step) for each in order.words)))
        weight = _field(word, place, form.bits)
        if form.codes:
            weight = scalar.load(scalar.constant(form.name, np.array(form.codes, np.float32)), [weight])
        zero, scale = self._of_block(batch, column, step / form.block)
        return (scalar.cast(weight, DType.FLOAT32) - scalar.cast(zero, DType.FLOAT32)) * scale

    def _of_block(self, batch: Scalar, column: Scalar, block: Scalar) -> tuple[Scalar, Scalar]:
        form = self.format
        zero = scalar.literal(0 if form.zero_type else form.zero_point, DType.FLOAT32)
        if self.scales:
            position = (batch, *(_digit(each, column, block) for each in _order(form).blocks))
            return scalar.load(self.zeros, position) if self.zeros else zero, scalar.load(self.scales, position)

        def word(number: Scalar) -> Scalar:
            return scalar.load(self.words, (batch, column, number + self.depth * form.bits // 32))

        if form.zero_type is DType.UINT8:
            zero = _field(word(block / 4 + self.depth // form.block), scalar.apply("rem", block, 4), 8)
        elif form.zero_type:
            zero = scalar.bitcast(word(block + self.depth // form.block), DType.FLOAT32)
        return zero, scalar.bitcast(word(block), DType.FLOAT32)


def pack(name: str, matrix: QuantisedMatrix, operand_type: DType) -> PackedMatrix:
    """Tiles have their scales in the operands' type. Padding has a scale of zero."""
    form, order, depth = matrix.format, _order(matrix.format), matrix.fields.shape[-1]
    fields = _arranged(matrix.fields, order.words + order.within_word)
    shape, in_byte = fields.shape[: 1 + len(order.words)], 8 // form.bits
    fields = fields.reshape(-1, in_byte)
    packed = reduce(np.bitwise_or, (fields[:, each] << each * form.bits for each in range(in_byte)))
    words = packed.view("<i4").reshape(shape)
    scales = _arranged(matrix.scales.astype(operand_type.numpy if form.layout == "tiles" else np.float32), order.blocks)
    zeros = None if matrix.zeros is None else _arranged(matrix.zeros, order.blocks)
    if form.layout == "columns":
        parts = [_padded(each.view(np.uint8), (1, 1, 4)) for each in (words, scales, zeros) if each is not None]
        table = _padded(np.concatenate(parts, -1).view("<i4"), (1, 1, _ALIGNED_WORDS))
        return PackedMatrix(form, depth, scalar.constant(f"{name}.words", table), None, None)
    tables = (scalar.constant(f"{name}.words", words), scalar.constant(f"{name}.scales", scales))
    return PackedMatrix(form, depth, *tables, None if zeros is None else scalar.constant(f"{name}.zeros", zeros))


def _digit(digit: _Digit, *place: Scalar) -> Scalar:
    quotient = place[digit.axis] / digit.stride
    return scalar.apply("rem", quotient, digit.extent) if digit.extent else quotient


def _field(word: Scalar, number: Scalar, bits: int) -> Scalar:
    return scalar.apply("and", scalar.apply("shift_right", word, scalar.cast(number * bits, DType.INT32)), 2**bits - 1)


def _padded(array: Array, multiples: Sequence[int]) -> Array:
    gaps = [(0, -extent % multiple) for extent, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, gaps) if any(gap for _, gap in gaps) else array


def _arranged(array: Array, digits: Sequence[_Digit]) -> Array:
    """[batch, columns, K] as [batch, *digits]."""
    natural = sorted(digits, key=lambda each: (each.axis, -each.stride, bool(each.extent)))
    array = _padded(array, (1, *(each.stride for each in natural if not each.extent)))
    extents = (each.extent or math.ceil(array.shape[1 + each.axis] / each.stride) for each in natural)
    return np.ascontiguousarray(array.reshape(-1, *extents).transpose(0, *(1 + natural.index(x) for x in digits)))
