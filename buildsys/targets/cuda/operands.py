"""How an operand's tile reaches shared memory: by TMA (tiled or im2col), by `cp.async`, or through its hook."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from buildsys.ir import tile
from buildsys.ir.block import Function, TensorMap
from buildsys.ir.dtypes import HALF_TYPES, DType
from buildsys.ir.indexing import strides_of, unflatten
from buildsys.ir.operations import ROUNDINGS, TRANSCENDENTAL
from buildsys.ir.symbolic import (
    Index,
    Shape,
    Symbol,
    bounds,
    coordinate,
    divide,
    nonnegative,
    product,
    round_up,
    substitute,
    symbols,
)
from buildsys.ir.tile import REGION_AXES, Indirect, Program, Read, Strided, Window, Windowed
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.indirect import lower_row_hook
from buildsys.passes.block.kernel import parameter_buffers
from buildsys.passes.block.lanes import known_factor
from buildsys.targets.cuda.tiles import per_program

ALIGNMENT = 16  # bytes, of addresses and strides
UNIT = ALIGNMENT // 2  # fp16 or bf16 elements
_LARGEST_COORDINATE = 2**31 - 1
_CORNER_BITS = {1: 16, 2: 8, 3: 5}  # by the number of spatial axes; a tap has as many
_LARGEST_STEP = 8
_LONGEST_SEQUENCE = 1 << 17
_SPANS = (128, 64, 32)  # the swizzle modes, in bytes


@dataclass(frozen=True)
class Matrix:
    """An operand whose rows are contiguous and aligned. `base`, in elements, may depend on the symbol `batch`."""

    parameter: int
    base: Index
    stride: Index


@dataclass(frozen=True)
class Patches:
    """A convolution's left operand. `strides` and `corners` are the im2col map's, innermost axis first."""

    window: Window
    groups: Index
    strides: Shape
    corners: tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Copied:
    """The source of one 16-byte `cp.async`, over the symbols `batch`, `wanted` and `position` (in 16-byte units)."""

    buffer: str
    offset: Index
    conditions: Shape
    is_indirect: bool  # if so, `NAME_row_hook` gives what to add to the offset, or -1 for a row that is not there


@dataclass(frozen=True)
class Operand:
    """A tile in shared memory, of `rows` along the outer axis (M or N) by `width` along the inner one (K).

    A swizzled row spans at most 128 bytes, so a wider tile is cut into slabs of `slab_width`, one after another.
    `at` is a TMA load's coordinates and `tap` its im2col offsets. They and `position` are over the symbols `batch`,
    `outer` and `inner`.
    """

    name: str
    dtype: DType
    rows: int
    width: int
    outer_extent: Index
    inner_extent: Index
    position: Index  # on the inner axis; it is not `inner` where each of a filter's taps is padded to whole slabs
    pairs: int  # if above 1, rows are interleaved so that a thread accumulates this many adjacent pairs of columns
    multicast: int  # blocks of a cluster that each load a part for all
    map: TensorMap | None = None
    constant: bool = False
    at: Shape = ()
    tap: Shape = ()
    copied: Copied | None = None
    runs_along_inner: bool = True
    is_cheap: bool = True
    may_stream: bool = False  # whether its TMA loads are told if no other block reads the same

    @property
    def slab_width(self) -> int:
        return slab_width(self.width, self.dtype.bytes)

    @property
    def unit(self) -> int:
        return unit_of(self.dtype)

    @property
    def slabs(self) -> int:
        return self.width // self.slab_width

    @property
    def span(self) -> int:
        return self.dtype.bytes * self.slab_width

    @property
    def slab_bytes(self) -> int:
        return self.rows * self.span

    @property
    def bytes(self) -> int:
        return self.slabs * self.slab_bytes


def slab_width(width: int, element_bytes: int = 2) -> int:
    return next(span for span in _SPANS if width * element_bytes % span == 0) // element_bytes


def unit_of(dtype: DType) -> int:
    """The elements in 16 bytes."""
    return ALIGNMENT // dtype.bytes


def type_of(program: Program, region: str) -> DType:
    """What the tile of an operand, or of a result, holds."""
    if region == "store":
        return program.parameters[program.regions[region].stores[0].parameter].dtype
    return DType.UINT8 if region == "left" and program.operand_type is DType.INT8 else program.operand_type


def as_matrix(program: Program, region: str) -> Matrix | None:
    """The operand as a tiled tensor map describes it, if one can."""
    access, (_, outer, inner) = program.accesses[region], REGION_AXES[region]
    if not isinstance(access, Strided) or access.load.type is not type_of(program, region):
        return None
    if program.ragged and not _is_one_sequence(program.ragged, access, outer, program.extent(outer)):
        return None
    load, base, inner_stride, unit = access.load, access.base, access.strides[inner], unit_of(access.load.type)
    stride = unit if program.extent(outer) == 1 else access.strides[outer]
    aligned = inner_stride == 1 and stride % unit == 0 and base % unit == 0 and stride != 0 and nonnegative(stride)
    in_reach = bounds(program.parameters[load.parameter].size)[1] // unit <= _LARGEST_COORDINATE
    has_elements = all(_is_never_read_empty(program, axis) for axis in REGION_AXES[region][1:])
    if aligned and has_elements and (in_reach or isinstance(base, int) or _batch_stride(program, base)):
        return Matrix(load.parameter, base, stride)
    return None


def _is_one_sequence(ragged: tile.Ragged, access: Strided, outer: str, rows: Index) -> bool:
    """Whether the operand's rows are just the task's tokens, so that `_ragged_axes` can describe it."""
    rest = access.base - ragged.start * access.strides[outer]
    is_same_for_all = symbols(rest).isdisjoint((ragged.start, ragged.length, ragged.number))
    return rows == ragged.length and ragged.length.high <= _LONGEST_SEQUENCE and is_same_for_all


@per_program
def as_patches(program: Program) -> Patches | None:
    """A convolution's left operand as an im2col tensor map describes it, if one can."""
    access = program.accesses.get("left")
    if not isinstance(access, Windowed) or len(access.window.kernel) not in _CORNER_BITS:
        return None
    window, groups, dtype = access.window, program.extent("batch"), type_of(program, "left")
    unit, pixel_bytes = unit_of(dtype), window.channels * dtype.bytes
    if groups != 1 and pixel_bytes % min(_SPANS):
        return None
    extents = (window.channels * groups, *window.input[::-1], window.images)
    strides = [product(extents[:axis]) for axis in range(1, len(extents))]
    has_short_taps = groups == 1 and pixel_bytes < max(_SPANS) and window.channels * window.kernel[-1] % unit == 0
    if has_short_taps and _has_unbroken_rows(window):
        # A row of taps is contiguous, so it counts as the channels of one wide pixel, and those pixels overlap.
        strides[0] *= window.strides[-1]
        window = replace(
            window,
            channels=window.channels * window.kernel[-1],
            input=(*window.input[:-1], window.output[-1]),
            kernel=(*window.kernel[:-1], 1),
            strides=(*window.strides[:-1], 1),
        )
    aligned = all(each % unit == 0 for each in (window.channels, *strides))
    corners = [pair for axis in reversed(range(len(window.kernel))) if (pair := _corners(window, axis))]
    if aligned and len(corners) == len(window.kernel):
        return Patches(window, groups, tuple(strides), tuple(corners)) if access.load.type is dtype else None
    return None


def _has_unbroken_rows(window: Window) -> bool:
    last = (window.output[-1] - 1) * window.strides[-1] + window.kernel[-1]
    return window.dilations[-1] == 1 and window.padding[-1] == 0 and nonnegative(window.input[-1] - last)


def _corners(window: Window, axis: int) -> tuple[int, int] | None:
    """TMA steps along an axis from the lower corner, until it reaches the extent plus the upper corner."""
    extent, stride, padding = window.input[axis], window.strides[axis], window.padding[axis]
    reach = (window.kernel[axis] - 1) * window.dilations[axis]
    limit = min(128, 1 << _CORNER_BITS[len(window.kernel)] - 1)
    if not isinstance(padding, int) or max(abs(padding), reach) >= limit or stride > _LARGEST_STEP:
        return None
    uppers = sorted(range(-limit, limit), key=lambda upper: abs(upper + reach - padding))
    fitting = (upper for upper in uppers if (extent + upper + padding - 1) // stride + 1 == window.output[axis])
    upper = next(fitting, None)
    return None if upper is None or bounds(extent)[0] < 1 else (-padding, upper)


def padded_depth(program: Program, slab: int) -> Index:
    """The K that the main loop covers. An im2col load brings one filter tap, so each tap is padded to whole slabs."""
    patches = as_patches(program)
    if patches is None:
        return program.extent("depth")
    return product(patches.window.kernel) * round_up(patches.window.channels, slab)


def can_step_by(program: Program, depth: int) -> bool:
    """Past a tap's last channel TMA reads zeros, unless the next group's channels lie there."""
    patches, slab = as_patches(program), slab_width(depth, program.operand_type.bytes)
    if patches is None:
        return True
    stays_in_group = patches.groups == 1 or patches.window.channels % slab == 0
    return stays_in_group and (depth == slab or padded_depth(program, slab) % depth == 0)


def most_pairs(program: Program, columns: int, limit: int = 4) -> int:
    """How far B's rows can be interleaved. That takes three of a tensor map's five axes, and leaves none for batch."""
    matrix = as_matrix(program, "right")
    if matrix and not isinstance(matrix.base, int) and not _is_stacked(program, matrix, program.extent("column")):
        return 1
    fits = (p for p in (8, 4, 2) if columns % (8 * p) == 0 and (not matrix or program.extent("column") % (8 * p) == 0))
    return min(limit, next(fits, 1))


def result_operand(program: Program, rows: int, width: int) -> Operand | None:
    """The output's tile, if the program has just one output and TMA can store it."""
    if not as_matrix(program, "store") or program.extent("column") % (2 * UNIT) != 0:
        return None
    can_pack = type_of(program, "store") in HALF_TYPES or rounding_of(program.regions["store"].stores[0])
    return plan_operand(program, "store", rows, width) if can_pack else None


def rounding_of(store: tile.Store) -> str | None:
    """The operation by which it quantises floats to bytes, if it does."""
    value = store.value
    return value.operation if isinstance(value, tile.Apply) and value.operation in ROUNDINGS else None


def plan_operand(program: Program, region: str, rows: int, width: int, pairs: int = 1, multicast: int = 1) -> Operand:
    _, outer_axis, inner_axis = REGION_AXES[region]
    outer_extent, inner_extent, dtype = program.extent(outer_axis), program.extent(inner_axis), type_of(program, region)
    slab = slab_width(width, dtype.bytes)
    span = slab * dtype.bytes
    outer = coordinate("outer", outer_extent + rows)
    inner = coordinate("inner", (padded_depth(program, slab) if inner_axis == "depth" else inner_extent) + width)
    position: Index = inner
    patches = as_patches(program) if inner_axis == "depth" else None
    if patches:
        tap, channel = divide(inner, round_up(patches.window.channels, slab))
        position = tap * patches.window.channels + channel
    common = (region, dtype, rows, width, outer_extent, inner_extent, position, pairs, multicast)
    if patches and region == "left":
        tensor_map, at = _im2col(patches, rows, slab, span, coordinate("outer", outer_extent))
        taps = zip(unflatten(tap, patches.window.kernel), patches.window.dilations, strict=True)
        offsets = tuple(index * dilation for index, dilation in taps)[::-1]
        channel += patches.window.channels * coordinate("batch", patches.groups) if patches.groups != 1 else 0
        return Operand(*common, tensor_map, program.parameters[tensor_map.parameter].constant, (channel, *at), offsets)
    if matrix := as_matrix(program, region):
        base, axes = _box_axes(program, matrix, outer_extent, outer, rows // multicast, pairs)
        extents, strides, box, at = zip(*axes, strict=True)
        tensor_map = TensorMap(matrix.parameter, base, (inner_extent, *extents), strides, (slab, *box), span)
        return Operand(*common, tensor_map, program.parameters[matrix.parameter].constant, (position, *at))
    return _through_hook(program, Operand(*common))


def plan_copied_operand(program: Program, region: str, rows: int, width: int, pairs: int = 1) -> Operand:
    """For a chip without TMA: threads copy the operand by `cp.async`, if it is made of aligned 16-byte vectors."""
    _, outer_extent, inner_extent = map(program.extent, REGION_AXES[region])
    inner = coordinate("inner", inner_extent + width)
    operand = Operand(region, type_of(program, region), rows, width, outer_extent, inner_extent, inner, pairs, 1)
    copied = as_runs(program, region)
    return replace(operand, copied=copied) if copied else _through_hook(program, operand)


def as_runs(program: Program, region: str) -> Copied | None:
    access, (_, outer, inner) = program.accesses[region], (program.axes[name] for name in REGION_AXES[region])
    unit = unit_of(type_of(program, region))
    if not isinstance(access, Read | Indirect) or access.load.type is not type_of(program, region):
        return None
    is_aligned = isinstance(access, Read) or (
        access.along == REGION_AXES[region][2] and known_factor(access.load.gather[0]) % unit == 0
    )
    if not is_aligned or inner.extent % unit != 0:
        return None
    load, lane = access.load, coordinate("lane", unit)
    names = {
        outer.symbol: coordinate("wanted", outer.extent),
        inner.symbol: coordinate("position", inner.extent // unit) * unit + lane,
    }
    affine = strides_of(substitute(load.offset, names), [lane])
    conditions = tuple(substitute(condition, names) for condition in load.valid)
    if (
        affine is None
        or affine[0] != (1,)
        or affine[1] % unit != 0
        or any(lane in symbols(each) for each in conditions)
    ):
        return None
    return Copied(parameter_buffers(program)[load.parameter].name, affine[1], conditions, isinstance(access, Indirect))


def _through_hook(program: Program, operand: Operand) -> Operand:
    region, (_, outer, inner) = operand.name, REGION_AXES[operand.name]
    along_inner = runs_along(program, region, inner) or not runs_along(program, region, outer)
    return replace(operand, runs_along_inner=along_inner, is_cheap=along_inner and is_light(program, region))


def operand_hooks(program: Program, operands: Iterable[Operand]) -> Iterator[Function]:
    for each in operands:
        if not (each.map or each.copied):
            yield lower_hook(program, each.name, each.unit, dtype=each.dtype)
        elif isinstance(program.accesses[each.name], Indirect):
            yield lower_row_hook(program, each.name)


def is_light(program: Program, region: str) -> bool:
    """Whether a region needs few registers beside the values that it works on."""
    operations = program.regions[region].operations
    slow = TRANSCENDENTAL - {"exp", "erf", "tanh"} | {"rem"}
    return (
        len(operations) <= 32
        and sum(isinstance(each, tile.Load) for each in operations) <= 4
        and not any(isinstance(each, tile.Apply) and each.operation in slow for each in operations)
        and not any(each.dtype.is_float and each.dtype.bytes == 8 for each in operations)
    )


def has_wide_indices(program: Program) -> bool:
    """Whether its kernel is likely to index in 64 bits, which takes twice the registers."""
    return any(bounds(parameter.size)[1] >= 2**29 for parameter in program.parameters)


def _is_never_read_empty(program: Program, axis: str) -> bool:
    """An empty tensor has no tensor map. With no rows, columns or keys nothing is loaded; with K = 0, one step is."""
    extent = program.extent(axis)
    return axis != "depth" or any(nonnegative(extent - least) for least in (1, *map(program.extent, ("row", "column"))))


def _batch_stride(program: Program, base: Index) -> tuple[Index, Index] | None:
    """`(stride, start)` if `base` simply steps forward with the batch."""
    affine = strides_of(base, [coordinate("batch", program.extent("batch"))])
    return (affine[0][0], affine[1]) if affine and affine[0][0] != 0 and nonnegative(affine[0][0]) else None


def _is_stacked(program: Program, matrix: Matrix, rows: Index) -> bool:
    """Whether each batch's rows follow those of the one before, as in one tall matrix."""
    if program.pick and matrix.base == program.pick * rows * matrix.stride:
        return True
    return _batch_stride(program, matrix.base) == (rows * matrix.stride, 0)


def _box_axes(
    program: Program, matrix: Matrix, extent: Index, outer: Index, rows: int, pairs: int
) -> tuple[Index, list[tuple[Index, Index, int, Index]]]:
    """A tensor map's base, and (extent, stride, box, coordinate) for each axis after the first."""
    base, stride = matrix.base, matrix.stride
    if pairs > 1:
        group, batches = 8 * pairs, program.pick.high + 1 if program.pick else program.extent("batch")
        if _is_stacked(program, matrix, extent):
            base, outer, extent = 0, (program.pick or coordinate("batch", batches)) * extent + outer, batches * extent
        within: list[tuple[Index, Index, int, Index]]
        within = [(2, stride, 2, 0), (4, stride * 2 * pairs, 4, 0), (pairs, stride * 2, pairs, 0)]
        return base, [*within, (extent // group, stride * group, rows // group, outer // group)]
    axes, shift = [(extent, stride, rows, outer)], 0 * stride
    if ragged := program.ragged:
        axes, shift = _ragged_axes(ragged, stride, rows, outer)
        base -= ragged.start * stride
    if isinstance(base, int):
        return base + shift, axes
    if steady := _batch_stride(program, base):
        return steady[1] + shift, [
            *axes,
            (program.extent("batch"), steady[0], 1, coordinate("batch", program.extent("batch"))),
        ]
    # However heads are laid out or shared, each starts at some multiple of 16 bytes.
    parameter = program.parameters[matrix.parameter]
    unit = unit_of(parameter.dtype)
    return shift, [*axes, ((parameter.size + unit - 1) // unit, unit, 1, base // unit)]


def _ragged_axes(
    ragged: tile.Ragged, stride: Index, rows: int, outer: Index
) -> tuple[list[tuple[Index, Index, int, Index]], Index]:
    """The axes that stand for a sequence's rows, and how far the map then starts before its tensor.

    The host encodes the map, and does not know where sequences end. So one axis picks the token at which a sequence
    ends, and the other spans the longest that could end there. TMA then reads zeros past the end, as for any matrix.
    """
    longest, end = ragged.length.high, ragged.start + ragged.length
    return [
        (longest, stride, rows, longest - ragged.length + outer),
        (ragged.tokens + 1, stride, 1, end),
    ], -longest * stride


def _im2col(patches: Patches, rows: int, slab: int, span: int, row: Index) -> tuple[TensorMap, Shape]:
    window, strides, corners = patches.window, patches.strides, patches.corners
    extents = (window.channels * patches.groups, *window.input[::-1], window.images)
    image, *pixel = unflatten(row, (window.images, *window.output))
    first = [index * step - before for index, step, before in zip(pixel, window.strides, window.padding, strict=True)]
    steps = (1, *window.strides[::-1], 1)
    tensor_map = TensorMap(window.parameter, 0, extents, strides, (slab, rows), span, steps, corners)
    return tensor_map, (*first[::-1], image)


def runs_along(program: Program, region: str, axis: str) -> bool:
    """Whether some load of the region has a stride of 1 or 2 along the axis."""
    start: dict[Symbol, Index] = {each.symbol: 0 for each in program.axes.values()}
    loads = (each for each in program.regions[region].operations if isinstance(each, tile.Load))
    moves = (
        substitute(load.offset, start | {program.axes[axis].symbol: 1}) - substitute(load.offset, start)
        for load in loads
    )
    return any(move in (1, 2) for move in moves)
