"""Winograd's algorithm and explicit im2col, for convolutions that would otherwise be implicit GEMMs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, coordinates_in, extent_of, strides_of
from buildsys.ir.scalar import Scalar, Value
from buildsys.ir.symbolic import Index, Shape, ceil_divide, minimum
from buildsys.ir.target import Rates
from buildsys.ir.tensor import Contract, Graph, Map, Node, Origin, Recompute, Reduce
from buildsys.passes.tensor.rewriting import Rewriter, evaluate_over, is_constant
from buildsys.recipe.options import TargetOptions, TilingRule

_PATCHES = Origin("im2col", "")
# Winograd's F(2 x 2, 3 x 3) multiplies 16 times for four pixels, where the definition does 36 times.
_FILTER_TRANSFORM = ((2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2))  # doubled


class _Line(NamedTuple):
    """One axis of an image, in tiles of two outputs. Those lie `dilation` apart, so that they share two pixels."""

    output: Index
    tap: Index
    dilation: int

    @property
    def tiles(self) -> Index:
        return ceil_divide(extent_of(self.output), 2 * self.dilation) * self.dilation

    @property
    def tile(self) -> Index:
        return self.output // (2 * self.dilation) * self.dilation + self.output % self.dilation

    @property
    def place(self) -> Index:
        """Of the output in its tile."""
        return self.output // self.dilation % 2

    def first_of(self, tile: Index) -> Index:
        return tile // self.dilation * 2 * self.dilation + tile % self.dilation


def is_convolution(node: Node) -> bool:
    return isinstance(node, Contract) and len(node.inner) > 1


def choose_algorithms(graph: Graph, options: TargetOptions, rates: Rates | None) -> Graph:
    """A rule that asks for Winograd's algorithm is for those of its convolutions that can use it.

    A convolution in fp32 that no rule names gets that algorithm where `rates` say that it is faster.
    """
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        rules = [rule for rule in options.tiling if rule.matches(node.origins)]
        rule = next((rule for rule in reversed(rules) if rule.algorithm), None)
        if not isinstance(node, Contract) or not is_convolution(node):
            rewriter.nodes.append(node)
        elif not rule:
            is_free = not rules and (options.precision_of(node.origins) or node.output.dtype) is DType.FLOAT32
            is_free &= not options.weight_format
            is_faster = rates and is_free and fits_winograd(node) and _winograd_pays(node, graph, rates)
            rewriter.nodes += _winograd(node) if is_faster else [node]
        elif rule.algorithm == "direct":
            rewriter.nodes.append(Reduce(node.output, node.origins, "add", node.extents, node.term))
        elif rule.algorithm == "im2col":
            copy, plain = as_patch_matrix(node, node.left.dtype)
            # The cut after it keeps fusion from folding the copy straight back into the GEMM.
            rewriter.nodes += [replace(copy, origins=(*node.origins, _PATCHES)), plain]
        else:
            rewriter.nodes += _winograd(node) if rule.algorithm == "winograd" and fits_winograd(node) else [node]
    return replace(rewriter.finish(), cuts=replace(graph.cuts, after=graph.cuts.after | {_PATCHES}))


def check_algorithm(rule: TilingRule, convolutions: Sequence[Contract]) -> None:
    if rule.algorithm == "winograd" and not any(map(fits_winograd, convolutions)):
        raise BuildError(
            f"{rule.place}: the tiling rule '{rule.match}' does not fit '{convolutions[0].origins[0].name}': winograd "
            "needs constant 3 x 3 filters, one group, and a stride of 1; the nearest legal value is implicit"
        )


def as_patch_matrix(node: Contract, dtype: DType) -> list[Node]:
    """Stores the patches, so that the convolution becomes a plain GEMM."""
    axes = (*node.roles[0], *node.roles[1], *node.inner)
    patches = Value(f"{node.output.name}.patches", dtype, tuple(map(extent_of, axes)))
    copy = Map(patches, node.origins, scalar.substitute(node.left, bind(axes, coordinates(patches.shape))))
    return [copy, replace(node, left=scalar.load(patches, axes))]


def fits_winograd(node: Contract) -> bool:
    return bool(_lines(node))


def _lines(node: Contract) -> list[_Line]:
    """The two axes of the image, if a pixel on each is found by the output's coordinate and the filter's tap alone."""
    image, (batch, rows, columns) = node.left, node.roles
    if not isinstance(image, scalar.Load) or image.position is None or batch or len(columns) != 1:
        return []
    if len(node.inner) != 3 or node.left.dtype is not DType.FLOAT32 or not is_constant(node.right):
        return []
    lines = [
        _Line(row, tap, dilation)
        for index in image.position
        for row in rows
        for tap in node.inner
        if extent_of(tap) == 3
        and {row, tap} == coordinates_in(index)
        and isinstance(dilation := (strides_of(index, [tap]) or [[0]])[0][0], int)
        and dilation > 0
        and not coordinates_in(index - row - dilation * tap)
    ]
    used = [axis for index in image.position for axis in coordinates_in(index)]
    return lines if len(lines) == 2 and len(used) == len(set(used)) else []


def _winograd_pays(node: Contract, graph: Graph, rates: Rates) -> bool:
    """At the typical shape. Its weights are larger, and both transformed images are written and read again."""
    lines = _lines(node)
    area, tiles = graph.typical(extent_of(x.output) for x in lines), graph.typical(x.tiles for x in lines)
    pixels, filters, depth = (graph.typical(map(extent_of, axes)) for axes in (*node.roles[1:], node.inner))
    channels, points = depth // 9, 16 * pixels // max(1, area) * tiles

    def microseconds(products: int, floats: int) -> float:
        return products / rates.macs + 4 * floats / rates.bytes

    transformed = microseconds(points * channels * filters, 16 * channels * filters + 2 * points * (channels + filters))
    return transformed < microseconds(pixels * depth * filters, depth * filters)


def _winograd(node: Contract) -> list[Node]:
    down, across = _lines(node)
    (filters,), name = node.roles[2], node.output.name
    others = tuple(axis for axis in node.roles[1] if axis not in (down.output, across.output))
    channel = next(axis for axis in node.inner if axis not in (down.tap, across.tap))
    tiles = (*map(extent_of, others), down.tiles, across.tiles)

    spread = Value(f"{name}.spread", DType.FLOAT32, (4, 4, *tiles, extent_of(channel)))
    i, j, *outer, tile_down, tile_across, depth = coordinates(spread.shape)

    def pixel(y: Index, x: Index) -> Scalar:
        old = (*others, down.output, across.output, down.tap, across.tap, channel)
        new = (*outer, down.first_of(tile_down), across.first_of(tile_across), y, x, depth)
        return scalar.substitute(node.left, bind(old, new))

    def line(y: Index) -> Scalar:
        return pixel(y, _first(j)) + pixel(y, _second(j)) * _sign(j)

    spreading = Map(spread, node.origins, line(_first(i)) + line(_second(i)) * _sign(i))

    # Element by element, so that no host's way of summing shows in the result.
    weights = evaluate_over(node.right, (down.tap, across.tap, filters, channel)).astype(np.float64)
    for _ in range(2):
        weights = np.stack([sum(weights[t] * row[t] for t in range(3)) for row in _FILTER_TRANSFORM], axis=1) / 2
    table = scalar.constant(f"{name}.filters", weights.astype(np.float32))
    products = Value(f"{name}.products", DType.FLOAT32, (*spread.shape[:-1], extent_of(filters)))
    at, (summed,) = coordinates(products.shape), coordinates(spread.shape[-1:], "k")
    left, right = scalar.load(spread, (*at[:-1], summed)), scalar.load(table, (*at[:2], at[-1], summed))
    multiplying = Contract(products, node.origins, spread.shape[-1:], left, right)

    def gathered(y: int) -> Scalar:
        place: Shape = (*others, down.tile, across.tile, filters)
        a, b, c = (scalar.load(products, (down.place + y, across.place + x, *place)) for x in range(3))
        return a + (b + c) * _parity(across.place)

    result = gathered(0) + (gathered(1) + gathered(2)) * _parity(down.place)
    # The transforms subtract pixels, so an infinity would become a NaN, and a huge sum could overflow.
    return [spreading, multiplying, Recompute(node.output, node.origins, result, node.extents, node.term)]


# The four points of a line of pixels are d0 - d2, d1 + d2, d2 - d1 and d1 - d3.
def _first(point: Index) -> Index:
    return minimum(point, 4 - point)


def _second(point: Index) -> Index:
    return 2 - point // 2 + 2 * (point // 3)


def _sign(point: Index) -> Scalar:
    return scalar.select(scalar.holds(point - 1, 1 - point), scalar.literal(1, DType.FLOAT32), -1)


def _parity(index: Index) -> Scalar:
    return scalar.select(scalar.holds(-index), scalar.literal(1, DType.FLOAT32), -1)
