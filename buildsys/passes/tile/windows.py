"""Recognises a convolution's patch matrix, which some hardware can gather by itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from buildsys.ir.indexing import coordinates_in, extent_of, strides_of
from buildsys.ir.scalar import Load, Value
from buildsys.ir.symbolic import Index, Symbol
from buildsys.ir.tensor import Contract
from buildsys.ir.tile import Window
from buildsys.passes.tensor.rewriting import only_symbols


def find_window(node: Contract, parameters: Mapping[Value, int], rename: Callable[[Index], Index]) -> Window | None:
    image, (batch, rows, _) = node.left, node.roles
    if not isinstance(image, Load) or image.position is None or len(batch) > 1 or len(node.inner) < 2:
        return None
    shape, position = image.value.shape, image.position
    channels, group = node.extents[-1], batch[0] if batch else 0
    if len(shape) != len(node.inner) + 1 or not isinstance(channels, int):
        return None
    is_whole = channels * extent_of(group) == shape[-1] and extent_of(position[0]) == shape[0]
    if position[-1] != group * channels + node.inner[-1] or not is_whole or group == position[0] != 0:
        return None
    outputs: list[Index] = []
    taps: list[Index] = []
    lines: list[tuple[int, int, Index]] = []
    for index in position[1:-1]:
        outputs.append(_only_one(index, rows))
        taps.append(_only_one(index, node.inner[:-1]))
        affine = strides_of(index, (outputs[-1], taps[-1]))
        if affine is None or coordinates_in(affine[1]):
            return None
        stride, dilation = affine[0]
        if not (isinstance(stride, int) and isinstance(dilation, int)) or min(stride, dilation) < 0:
            return None
        lines.append((stride or 1, dilation or 1, rename(-affine[1])))
    kernel = tuple(extent for extent in map(extent_of, taps) if isinstance(extent, int))
    in_order = only_symbols((position[0], *outputs)) == rows and only_symbols(tuple(taps)) == only_symbols(
        node.inner[:-1]
    )
    if not in_order or len(kernel) != len(taps) or not (position[0] == 0 or isinstance(position[0], Symbol)):
        return None
    strides, dilations, padding = zip(*lines, strict=True)
    if max(dilations) > 1 and not all(np.isfinite(x.data).all() for x in node.inputs if x.data is not None):
        return None  # A kernel may skip the taps of such a window that are padding, but 0 times infinity is NaN.
    sizes, extents = tuple(map(rename, shape[1:-1])), tuple(rename(extent_of(axis)) for axis in outputs)
    return Window(
        parameters[image.value], rename(shape[0]), channels, sizes, extents, kernel, strides, dilations, padding
    )


def _only_one(index: Index, axes: tuple[Index, ...]) -> Index:
    return next((axis for axis in axes if axis in coordinates_in(index)), 0)
