"""The formats of weight-only quantisation, a row each. `precision: {weights: NAME}` takes any of them.

A new element type also needs `unpack_ELEMENT` in templates/cpu/include/weight_formats.h and in
templates/cuda/include/common.cuh, for the GEMV loops. Every other kernel's unpacking is generated from `unpack`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Scalar
from buildsys.ir.symbolic import Index


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `(unpack(word, position, bits) - zero_point) * scale`. Each int32 word holds fields, lowest first."""

    name: str
    element: str
    bits: int  # 2, 4 or 8
    block: int  # weights along K that share a float32 scale; a multiple of 32
    zero_point: int
    quantise: Callable[[Array, int], tuple[Array, Array]] = field(repr=False)  # rows of blocks, bits -> fields, scales
    unpack: Callable[[Scalar, Index, int], Scalar] = field(repr=False)

    @property
    def bytes(self) -> float:
        """Of one weight, with its share of a scale."""
        return self.bits / 8 + 4 / self.block


def _quantise_signed(blocks: Array, bits: int) -> tuple[Array, Array]:
    """The weight of the largest magnitude becomes the lowest integer, which has no positive twin."""
    half = 1 << bits - 1
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / np.float32(-half)
    return np.minimum(np.rint(blocks / np.where(scales == 0, 1, scales)), half - 1).astype(np.int8), scales


def _unpack_signed(word: Scalar, position: Index, bits: int) -> Scalar:
    above = scalar.cast(scalar.integer(32 - bits * (position + 1)), DType.INT32)
    return scalar.cast(scalar.apply("shift_right", scalar.apply("shift_left", word, above), 32 - bits), DType.FLOAT32)


WEIGHT_FORMATS = {
    each.name: each
    for each in (
        WeightFormat("int8", "signed", 8, 32, 0, _quantise_signed, _unpack_signed),
        WeightFormat("int4", "signed", 4, 32, 0, _quantise_signed, _unpack_signed),
    )
}
