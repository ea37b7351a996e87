"""Repacks a convolution's input so that TMA can gather its patches, where it could not otherwise.

TMA moves aligned 16-byte units. An image of three channels has none, and gathering it element by element takes many
times longer than multiplying it. A CPU needs no alignment, and only wants the channels last.
"""

from __future__ import annotations

import math
from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, coordinates_in, extent_of, strides_of
from buildsys.ir.scalar import Load, Value
from buildsys.ir.symbolic import Index, Shape, round_up, substitute
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.passes.tensor.convolutions import as_patch_matrix
from buildsys.passes.tensor.rewriting import Rewriter, is_constant, static_extents


def repack_images(graph: Graph, target: Target) -> Graph:
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        dtype = (DType.TFLOAT32 if node.is_tf32 else node.operand_type) if isinstance(node, Contract) else None
        run = target.copy_alignment.get(dtype) if dtype else None
        rewriter.nodes += _staged(node, run) if isinstance(node, Contract) and run else [node]
    return rewriter.finish()


def _staged(node: Contract, run: int) -> list[Node]:
    image, (batch, rows, _), extents = node.left, node.roles, static_extents(node.inner)
    if not isinstance(image, Load) or image.position is None or batch or not extents or not is_constant(node.right):
        return [node]
    position, shape = image.position, image.value.shape
    if len(shape) != len(extents) + 1 or len(shape) < 3:
        return [node]
    whole = (axis for axis in (len(shape) - 1, 1) if position[axis] in node.inner)
    channel = next((axis for axis in whole if extent_of(position[axis]) == shape[axis]), None)
    if channel is None:
        return [node]
    if channel != 1 and (run == 1 or (shape[channel] % run == 0 and image.value.dtype is _stored_type(node))):
        return [node]
    spatial = [axis for axis in range(1, len(shape)) if axis != channel]
    lines = [line for axis in spatial if (line := _line(position[axis], rows, node.inner))]
    if len(lines) != len(spatial) or math.prod(extents) != math.prod(line[2] for line in lines) * shape[channel]:
        return [node]
    if all(stride >= taps for _, _, taps, stride, _ in lines) and math.prod(extents) % run == 0:
        return as_patch_matrix(node, _stored_type(node))  # Patches that do not overlap are no larger than the image.
    return _as_padded_image(node, image, channel, lines, run)


def _stored_type(node: Contract) -> DType:
    return DType.UINT8 if node.operand_type is DType.INT8 else node.operand_type


def _line(index: Index, rows: Shape, inner: Shape) -> tuple[Index, Index, int, int, int] | None:
    """`(output, tap, taps, stride, dilation)` if `index` is `output * stride + tap * dilation` and a constant."""
    output, tap = (next((axis for axis in axes if axis in coordinates_in(index)), 0) for axes in (rows, inner))
    affine, taps = strides_of(index, (output, tap)), extent_of(tap)
    if affine is None or coordinates_in(affine[1]) or not isinstance(taps, int):
        return None
    stride, dilation = affine[0]
    if not isinstance(stride, int) or not isinstance(dilation, int) or min(stride, dilation) < 0:
        return None
    return output, tap, taps, stride or taps, dilation or 1


def _as_padded_image(
    node: Contract, image: Load, channel: int, lines: list[tuple[Index, Index, int, int, int]], run: int
) -> list[Node]:
    """Channels last, with enough zero columns, channels and taps that a row of taps is contiguous and aligned."""
    position, shape = image.position or (), image.value.shape
    spatial = [axis for axis in range(1, len(shape)) if axis != channel]
    output, tap, taps, stride, dilation = lines[-1]
    step = run // math.gcd(run, stride) if dilation == 1 else run
    channels = -(-(static_extents(position[channel : channel + 1]) or [1])[0] // step) * step
    pixels_in_run = run // math.gcd(run, channels)
    taps = -(-taps // pixels_in_run) * pixels_in_run
    width = round_up((extent_of(output) - 1) * stride + (taps - 1) * dilation + 1, pixels_in_run)
    staged_shape = (shape[0], *(shape[axis] for axis in spatial[:-1]), width, channels)
    staged = Value(f"{image.value.name}.padded", _stored_type(node), staged_shape)

    source = dict(zip((0, *spatial, channel), coordinates(staged_shape), strict=True))
    source[spatial[-1]] += position[spatial[-1]] - output * stride - tap * dilation
    copy = Map(staged, node.origins, scalar.load(image.value, (source[axis] for axis in range(len(shape)))))

    old = (*(line[1] for line in lines), position[channel])
    extents = (*(line[2] for line in lines[:-1]), taps, channels)
    new = coordinates(extents, "k")
    mapping = bind(old, new)
    outer = (substitute(position[axis], mapping) for axis in (0, *spatial[:-1]))
    left = scalar.load(staged, (*outer, output * stride + new[-2] * dilation, new[-1]))
    right = scalar.select(scalar.inside(new, map(extent_of, old)), scalar.substitute(node.right, mapping), 0)
    terms = node.terms and scalar.substitute(node.terms, mapping)
    # A padded channel holds zeros, but a padded tap meets a real pixel.
    is_tap = scalar.holds(lines[-1][2] - 1 - new[-2])
    return [copy, replace(node, extents=extents, left=left, right=right, terms=terms).with_padding(is_tap)]
