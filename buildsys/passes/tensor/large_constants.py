"""Goes through weights a few rows at a time, on all cores, and never widens a whole matrix."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array

_ELEMENTS_AT_ONCE = 1 << 17  # They stay in the cache through several steps.


def in_pieces(function: Callable[[Array], tuple[Array, ...]], rows: Array) -> list[Array]:
    """Joins each of the results along the first axis. NumPy is slow on 16-bit floats, so `function` gets float32."""
    dtype = DType.of(rows).arithmetic.numpy
    first, *rest = np.array_split(rows, max(1, min(len(rows), -(-rows.size // _ELEMENTS_AT_ONCE))))
    with ThreadPoolExecutor() as pool:
        later = pool.map(lambda piece: function(piece.astype(dtype, copy=False)), rest)
        return [np.concatenate(each) for each in zip(function(first.astype(dtype, copy=False)), *later, strict=True)]


def is_finite(rows: Array) -> bool:
    return bool(in_pieces(lambda piece: (np.isfinite(piece).all().reshape(1),), rows)[0].all())
