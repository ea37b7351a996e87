"""Rounds float weights to a format of weight-only quantisation."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from buildsys.ir.operations import Array
from buildsys.ir.weight_formats import QuantisedMatrix, WeightFormat
from buildsys.passes.tensor.large_constants import in_pieces

# Of a block's range. Clipping its ends makes every step finer, and any change moves the steps to other weights.
_SHARES = (1.0, 0.94, 0.88, 1.03, 0.97, 0.91, 0.85, 0.82)
_LEAST_IMPORTANCE = 1e-4


def rounded(weights: Array, form: WeightFormat, importance: Array | None = None) -> QuantisedMatrix:
    """`weights` is [batch, N, K], and finite. `importance` weighs the squared errors of each K."""

    def round_rows(piece: Array) -> tuple[Array, Array, Array]:
        blocks = piece.reshape(-1, form.block)
        if not form.zero_type:
            return _symmetric(form.bits, blocks)
        if importance is None:
            return _with_zero_points(form.bits, blocks, np.ones((form.block, 1), np.float32), _SHARES[:3])
        return _with_zero_points(form.bits, blocks, np.tile(_by_block(importance, form.block), len(piece)), _SHARES)

    results = in_pieces(round_rows, weights.reshape(-1, weights.shape[-1]))
    fields, scales, zeros = (each.reshape(*weights.shape[:2], -1) for each in results)
    return QuantisedMatrix(form, fields, scales, zeros if form.zero_type else None)


def _by_block(importance: Array, block: int) -> Array:
    """A column for each block, relative to its largest. No outlier in the samples makes the rest negligible."""
    columns = importance.reshape(-1, block).T.astype(np.float64) + np.finfo(np.float64).tiny
    return np.asarray(np.maximum(columns / columns.max(0), _LEAST_IMPORTANCE), np.float32)


def _symmetric(bits: int, blocks: Array) -> tuple[Array, Array, Array]:
    """The weight of the largest magnitude becomes the lowest integer, which has no positive twin."""
    half = 1 << bits - 1
    scales = np.take_along_axis(blocks, np.abs(blocks).argmax(-1, keepdims=True), -1) / np.float32(-half)
    fields = np.minimum(np.rint(blocks / np.where(scales == 0, 1, scales)), half - 1) + half
    return fields.astype(np.uint8), scales, np.full(scales.shape, half, np.uint8)


def _with_zero_points(
    bits: int, blocks: Array, importance: Array, shares: Sequence[float]
) -> tuple[Array, Array, Array]:
    """Tries a few ranges for each block, fits a scale to each by least squares, and keeps the closest."""
    top = np.float32(2**bits - 1)
    columns = np.ascontiguousarray(blocks.T)  # NumPy is slow to reduce short rows.
    size = np.abs(columns).max(0)
    columns = columns / np.where(size == 0, 1, size)
    low, high = np.minimum(columns.min(0), 0), np.maximum(columns.max(0), 0)
    whole = np.where(size == 0, 1, high - low) / top
    tries = []
    for share in shares:
        step = whole * np.float32(share)
        zeros = np.clip(np.rint(top / 2 - (low + high) / 2 / step), 0, top)
        centred = np.clip(np.rint(columns / step), -zeros, top - zeros)
        weighted = centred * importance
        scales = (weighted * columns).sum(0) / np.maximum((weighted * centred).sum(0), 1e-30)
        # Summed term by term: as a difference of two sums, the errors of unimportant weights would cancel away.
        errors = (np.square(centred * scales - columns) * importance).sum(0)
        tries.append((errors, centred + zeros, scales * size, zeros))
    errors, *candidates = map(np.stack, zip(*tries, strict=True))
    fields, scales, zeros = (each[errors.argmin(0), ..., np.arange(len(blocks))] for each in candidates)
    return fields.astype(np.uint8), scales, zeros.astype(np.uint8)
