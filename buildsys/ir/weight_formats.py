"""The formats of weight-only quantisation, a row each. Files bring any of them, in blocks of any size."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

import numpy as np

from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array

# See ir/weight_layouts.py.
WeightLayout: TypeAlias = Literal["columns", "panels", "tiles"]
BLOCKS = (128, 64, 32, 16)  # A file's larger block repeats its scale.


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `(field - zero point) * scale`, for an unsigned field; or with `codes`, `codes[field] * scale`."""

    name: str
    bits: int  # 2, 4 or 8
    zero_point: int | DType  # of all blocks; or the type in which each has its own, uint8 or float32
    codes: tuple[float, ...] = field(default=(), repr=False, compare=False)
    block: int = 32  # weights along K that share a scale and a zero point
    layout: WeightLayout = "columns"

    @property
    def zero_type(self) -> DType | None:
        return self.zero_point if isinstance(self.zero_point, DType) else None

    @property
    def bytes(self) -> float:
        """Of one weight, with its share of a scale and a zero point."""
        scale = 2 if self.layout == "tiles" else 4
        return self.bits / 8 + (scale + (self.zero_type.bytes if self.zero_type else 0)) / self.block


@dataclass(frozen=True, eq=False)
class QuantisedMatrix:
    """`fields` is [batch, N, K], in uint8. The other two have an element for each block of K."""

    format: WeightFormat
    fields: Array
    scales: Array
    zeros: Array | None


# bitsandbytes' two: the quantiles of a normal distribution, and a float with two bits of exponent.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_FP4 = tuple(sign * each / 12 for sign in (1, -1) for each in (0, 1 / 16, 8, 12, 4, 6, 2, 3))
_E4M3 = tuple(
    sign * (math.nan if code == 127 else (code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 10))
    for sign in (1, -1)
    for code in range(128)
)

WEIGHT_FORMATS = {
    each.name: each
    for each in (
        WeightFormat("int8", 8, 128),
        WeightFormat("int4", 4, DType.UINT8),
        WeightFormat("int2", 2, DType.UINT8),
        WeightFormat("nf4", 4, 0, _NF4),
        WeightFormat("fp4", 4, 0, _FP4),
        WeightFormat("fp8", 8, 0, _E4M3),
    )
}
ROUNDED_FORMATS = ("int8", "int4")  # those that `precision: {weights}` rounds floats to


def kind_of(matrix: QuantisedMatrix) -> tuple[str, int]:
    """Matrices of one kind can be joined."""
    return matrix.format.name, matrix.format.block


def joined(matrices: Sequence[QuantisedMatrix], is_interleaved: bool = False) -> QuantisedMatrix:
    """With one's columns after another's, or with a column of each in turn."""

    def join(tables: list[Array]) -> Array:
        return np.concatenate(tables, 2 if is_interleaved else 1).reshape(1, -1, tables[0].shape[2])

    zeros = [np.full(x.scales.shape, x.format.zero_point) if x.zeros is None else x.zeros for x in matrices]
    fields, scales = join([each.fields for each in matrices]), join([each.scales for each in matrices])
    return _with_zeros(matrices[0].format, fields, scales, join(zeros))


def in_fewest_bits(fields: Array, zeros: Array, scales: Array, block: int) -> QuantisedMatrix | None:
    """In the fewest bits that hold them. Signed ones are shifted, along with their zero points."""
    low, high = int(fields.min()), int(fields.max())
    for bits in (2, 4, 8):
        shift = 2 ** (bits - 1) if low < 0 else 0
        if low + shift >= 0 and high + shift < 2**bits:
            form = replace(WEIGHT_FORMATS[f"int{bits}"], block=block)
            return _with_zeros(form, fields.astype(np.uint8) + np.uint8(shift), scales, zeros + shift)
    return None


def _with_zeros(form: WeightFormat, fields: Array, scales: Array, zeros: Array) -> QuantisedMatrix:
    is_field = np.array_equal(zeros, np.clip(np.rint(zeros), 0, 2**form.bits - 1))
    if is_field and zeros.min() == zeros.max():
        return QuantisedMatrix(replace(form, zero_point=int(zeros.min())), fields, scales, None)
    dtype = DType.UINT8 if is_field else DType.FLOAT32
    return QuantisedMatrix(replace(form, zero_point=dtype), fields, scales, zeros.astype(dtype.numpy))
