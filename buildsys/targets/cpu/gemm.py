"""The CPU's GEMM, in templates/cpu/gemm.c.j2. It runs convolutions too, which differ only in their left hook.

As in BLIS, a micro-kernel multiplies a *strip* of a few rows of A by a *panel* of columns of B.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from buildsys.ir.block import Ability, Dispatch, Kernel, Layout, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import flatten, strides_of
from buildsys.ir.operations import TRANSCENDENTAL
from buildsys.ir.symbolic import (
    Expr,
    Index,
    Shape,
    Symbol,
    bounds,
    ceil_divide,
    coordinate,
    evaluate,
    round_up,
    substitute,
    symbols,
    terms,
)
from buildsys.ir.target import TileRequest, choose, require_multiple
from buildsys.ir.tile import REGION_AXES, Apply, Kind, Packed, Program, Read, Schedule, Strided, Windowed
from buildsys.ir.weight_formats import WeightFormat
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.cpu import machine, shortcuts
from buildsys.targets.cpu.machine import GROUP_COLUMNS, LINE_BYTES, PANEL_COLUMNS, STRIP_ROWS, TILE_STRIP_ROWS
from buildsys.targets.cpu.prefetch import panel_lines

# With this much K a strip fills half of L1, and a panel half of a small L2.
_DEEPEST_TILE_BYTES = 4096
# Neighbouring tasks read the same rows, which should stay in the L2 of a processor with dot-product instructions.
_MOST_LEFT_BYTES = 1 << 20
_MOST_UNROLLED_RUNS = 32
_SHORTEST_RUN = 8
_SHORTEST_SKIPPED = 256  # A shorter step of K loses more by reloading its accumulators.


@dataclass(frozen=True)
class _Direct:
    """An operand that the micro-kernel reads in place, with no packing."""

    tensor: str
    start: Index
    stride: Index
    group: Index = GROUP_COLUMNS  # from one group of columns to the next


@dataclass(frozen=True)
class _Quantised:
    """Weight-only quantised weights, and the group of columns that the template's `column` is in."""

    format: WeightFormat
    words: str
    scales: str
    zeros: str | None
    group: Index
    rounds_left: bool


@dataclass(frozen=True, kw_only=True)
class _Gemm(Record):
    left: _Direct | None  # or else its hook packs it
    right: _Direct | None
    quantised: _Quantised | None
    left_type: DType
    right_type: DType
    accumulator_type: DType
    int16_terms: int | None  # as in `Contract`, for int8
    depth_lanes: int  # of the operands' hooks
    store_lanes: int
    packed_stride: int
    pads_left: bool
    in_image: Shape  # for `row` and `first_step`: none is negative, unless all of that step of K is padding
    keeps_left: bool  # from one panel to the next
    keeps_accumulators: bool  # from one step of K to the next
    unroll_packing: bool  # With constant steps, the divisions that find a window's taps fold away.
    is_coarse: bool
    has_whole_panels: bool
    is_packed: bool
    picks: str | None  # of a grouped GEMM
    store_lines: list[tuple[str, Index]]
    options: Mapping[str, int]


class GemmTemplate:
    name = "gemm"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        return None

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        lanes = _depth_lanes(program)
        require_multiple("n", request.n, PANEL_COLUMNS)
        unit = math.lcm(lanes, _steps_at_once(program))
        require_multiple("k", request.k, unit)
        require_multiple("the inner k", request.inner.get("k"), _steps_at_once(program))
        choose("the inner m", request.inner.get("m"), range(1, STRIP_ROWS + 1), (), "the registers hold up to 6 rows")
        choose("the inner n", request.inner.get("n"), (16, 32, 64), (), "the registers hold 16, 32 or 64 columns")
        if not _direct_right(program):
            choose("buffers", request.buffers, (1,), (), "an operand that has to be gathered has one buffer")
        choose("buffers", request.buffers, range(1, 9), (), "at most 8 panels are fetched at a time")
        options = {f"inner_{key}": size for key, size in sorted(request.inner.items())}
        options |= {"buffers": request.buffers} if request.buffers else {}
        depth = max(1, bounds(program.extent("depth"))[1])
        pieces = math.ceil(depth * (1 if _rounds_left(program) else _operand_type(program).bytes) / _DEEPEST_TILE_BYTES)
        whole = round_up(round_up(depth, lanes), _steps_at_once(program))
        steps = request.k or (math.ceil(depth / pieces / unit) * unit if pieces > 1 else bounds(whole)[1])
        steps = request.k or _steps_within_a_tap(program) or steps
        heights = [request.m] if request.m else _heights(program, depth if _left_is_direct(program) else steps)
        widths = [request.n] if request.n else [PANEL_COLUMNS * count for count in (1, 2, 4)]
        tiles = [{"row": rows, "column": columns, "depth": steps} for rows in heights for columns in widths]
        found = [Schedule(self.name, tile, options, {"scratch": _scratch(program, tile).bytes}) for tile in tiles]
        machine.require_scratch(found[0].footprint["scratch"])
        return [each for each in found if each.footprint["scratch"] <= machine.SCRATCH_BYTES]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        rows, columns, depth = (evaluate(program.extent(axis), sizes) for axis in ("row", "column", "depth"))
        height, width = min(rows, schedule.tile["row"]), min(columns, schedule.tile["column"])
        # The time to load one element of each operand, in multiply-adds.
        left, right = _left_cost(program), (24 if program.panel else 60)
        if _is_in_words(program):  # Dot-product instructions are faster, and AMX much faster.
            left, right = 24 * left, 32
        speed = machine.INT8_SPEEDUP[program.int16_terms] if _is_int8_gemm(program) else 1
        step = depth / machine.MACS_PER_MICROSECOND / speed
        task = step * (height * width + height * left + width * right)
        # A tile at the edge has fewer multiply-adds, but still loads all of one operand.
        down, across = math.ceil(rows / schedule.tile["row"]), math.ceil(columns / schedule.tile["column"])
        whole = rows * columns + rows * left * across + columns * right * down
        everything = step * whole * evaluate(program.extent("batch"), sizes)
        # A launch ends with its last task, so large tasks leave cores idle. Between equally fast tiles, a taller one
        # reads the weights fewer times when there are more rows.
        prefers_tall = _is_in_words(program) or program.weight_format
        ties = 1e-3 / schedule.tile["row"] if prefers_tall else 1e-6 * schedule.footprint["scratch"]
        return float(everything / machine.CORES + task / 2 + ties)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        tile, program = schedule.tile, shortcuts.without_divisions(program)
        grid = tile_grid(program, tile, schedule.reuse)
        left, right = _direct_left(program), _direct_right(program)
        quantised = _quantised_right(program)
        lanes, store_lanes = _depth_lanes(program), _store_lanes(program)
        operand, summed = _left_type(program), program.accumulator_type
        hooks = [
            lower_hook(program, region, lanes, 0, operand)
            for region, direct in (("left", left), ("right", right or quantised))
            if not direct
        ]
        depth = program.extent("depth")
        record = _Gemm(
            "cpu/gemm.c.j2",
            abilities=Ability.STORES_IN_PLACE,
            grid=grid,
            left=left,
            right=right,
            quantised=quantised,
            left_type=operand,
            right_type=_operand_type(program),
            accumulator_type=summed,
            int16_terms=program.int16_terms if _is_int8_gemm(program) else None,
            depth_lanes=lanes,
            store_lanes=store_lanes,
            shared=_scratch(program, tile),
            packed_stride=_packed_stride(program, tile),
            pads_left=operand is DType.BFLOAT16 and depth % _steps_at_once(program) != 0,
            in_image=_in_image(program, tile),
            keeps_left=tile["column"] > PANEL_COLUMNS,
            keeps_accumulators=bounds(depth)[1] > tile["depth"],
            unroll_packing=isinstance(depth, int) and depth <= min(tile["depth"], _MOST_UNROLLED_RUNS * lanes),
            is_coarse=shortcuts.is_coarse(program),
            has_whole_panels=program.extent("column") % PANEL_COLUMNS == 0,
            is_packed=bool(program.panel and right),
            picks=f"tensor{program.pick.parameter}" if program.pick else None,
            store_lines=panel_lines(program, "store"),
            options=schedule.options,
        )
        functions = [*hooks, lower_hook(program, "store", store_lanes, 0, summed)]
        return make_kernel(program, schedule, name, record, functions, Dispatch(grid.tasks, 1, record.shared.bytes))


def _left_cost(program: Program) -> int:
    access = program.accesses["left"]
    is_transposed = isinstance(access, Read) and _is_across(program, access.load.offset, "depth")
    return 2 if _left_is_direct(program) else 60 if is_transposed else 8


def _is_across(program: Program, offset: Index, axis: str) -> bool:
    """Whether each step along the axis is to another cache line."""
    affine = strides_of(offset, [program.axes[axis].symbol])
    return affine is not None and bounds(affine[0][0])[1] >= GROUP_COLUMNS


def _is_int8_gemm(program: Program) -> bool:
    return program.operand_type is DType.INT8


def _is_in_words(program: Program) -> bool:
    """Whether the weights are packed in 32-bit words for dot-product instructions. Two bf16 activations are not."""
    return bool(program.panel) and not program.weight_format and program.operand_type in (DType.INT8, DType.BFLOAT16)


def _operand_type(program: Program) -> DType:
    return program.operand_type if _is_in_words(program) else DType.FLOAT32


def _left_type(program: Program) -> DType:
    return DType.UINT8 if _is_int8_gemm(program) else _operand_type(program)


def _steps_at_once(program: Program) -> int:
    if _is_in_words(program):
        return LINE_BYTES // program.operand_type.bytes
    return program.weight_format.block if program.weight_format else 1


def _strip_rows(program: Program) -> int:
    """The most on any processor."""
    return TILE_STRIP_ROWS if _is_in_words(program) else STRIP_ROWS


def _heights(program: Program, depth: int) -> list[int]:
    rows, strip = program.extent("row"), _strip_rows(program)
    heights = [strip * strips for strips in (4, 8, 12, 22, 33, 44)]
    if _is_in_words(program):
        most = max(4 * strip, _MOST_LEFT_BYTES // (depth * program.operand_type.bytes))
        heights = [strip * strips for strips in (1, 2, 3, 4, 7, 8, 16) if strip * strips <= most]
    if isinstance(rows, Expr):
        return heights
    return sorted({math.ceil(max(rows, 1) / math.ceil(max(rows, 1) / each) / strip) * strip for each in heights})


def _run_within(extent: Index, longest: int, shortest: int) -> int:
    """The longest run that divides `extent`; 16 if that is shorter than `shortest`."""
    factor = math.gcd(*terms(extent).values())
    return max(
        (lanes for lanes in range(shortest, longest + 1) if factor % lanes == 0),
        key=lambda n: (n % 16 == 0, n),
        default=16,
    )


def _depth_lanes(program: Program) -> int:
    """A hook's vectors stay within the innermost part of K (an image's channels), where they are contiguous."""
    parts = [part for part in program.axes["depth"].parts if part != 1]
    if len(parts) > 2 and bounds(parts[-1])[1] < _SHORTEST_RUN:
        parts[-2:] = [parts[-2] * parts[-1]]  # a window's row of pixels
    return _run_within(parts[-1], 64, 2 if len(parts) > 1 else 16)


def _steps_within_a_tap(program: Program) -> int | None:
    """For a deep dilated convolution. Many of its taps fall on padding, and such a step of K can then be skipped."""
    access = program.accesses["left"]
    if not isinstance(access, Windowed) or not program.panel or _is_in_words(program) or program.weight_format:
        return None
    channels, most = access.window.channels, _DEEPEST_TILE_BYTES // DType.FLOAT32.bytes
    lengths = range(most, _SHORTEST_SKIPPED - 1, -PANEL_COLUMNS) if max(access.window.dilations) > 1 else ()
    return next((each for each in lengths if channels % each == 0), None)


def _in_image(program: Program, tile: Mapping[str, int]) -> Shape:
    access = program.accesses["left"]
    if not isinstance(access, Windowed) or tile["depth"] != _steps_within_a_tap(program):
        return ()
    first, within = _local("first_step", program, "depth"), coordinate("within", tile["depth"])
    step = {program.axes["depth"].symbol: first // tile["depth"] * tile["depth"] + within}
    return tuple(each for each in (substitute(x, step) for x in access.load.valid) if within not in symbols(each))


def _store_lanes(program: Program) -> int:
    """1 for a short epilogue that transposes, which is quicker a column at a time than by scatter instructions."""
    parts, store = program.axes["column"].parts, program.regions["store"]
    is_short = not any(isinstance(each, Apply) and each.operation in TRANSCENDENTAL for each in store.operations)
    if is_short and all(_is_across(program, each.offset, "column") for each in store.stores):
        return 1
    return next((lanes for lanes in (64, 32) if parts[-1] % lanes == 0), 16)


def _packed_stride(program: Program, tile: Mapping[str, int]) -> int:
    # An odd number of cache lines keeps a strip's rows out of each other's cache sets.
    line = LINE_BYTES // _operand_type(program).bytes
    return (math.ceil(tile["depth"] / line) | 1) * line


def _scratch(program: Program, tile: Mapping[str, int]) -> Layout:
    keeps_accumulators = bounds(program.extent("depth"))[1] > tile["depth"]
    strip = _strip_rows(program)
    # One strip's accumulators may wait to be stored while the next strip is multiplied.
    floats = {
        "acc": tile["row"] * tile["column"]
        if keeps_accumulators
        else (1 + _is_in_words(program)) * strip * PANEL_COLUMNS
    }
    if not _left_is_direct(program):
        floats["left"] = (
            (tile["row"] if tile["column"] > PANEL_COLUMNS else strip)
            * _packed_stride(program, tile)
            * _operand_type(program).bytes
            // 4
        )
    if not _direct_right(program):
        floats["right"] = tile["depth"] * PANEL_COLUMNS
    if _rounds_left(program):  # a byte for each step, and two floats for each block
        floats["rounded"] = tile["row"] * (tile["depth"] // 4 + 2 * tile["depth"] // _steps_at_once(program))
    return machine.place_floats(**floats)


def _local(name: str, program: Program, axis: str) -> Symbol:
    """A variable of the template, so that Python can write indices that use it."""
    return coordinate(name, program.extent(axis))


def _strided(program: Program, region: str, contiguous: str, other: str, first: Symbol) -> _Direct | None:
    """From `first` on the region's outer axis."""
    access = program.accesses[region]
    if not isinstance(access, Strided) or access.load.type is not _left_type(program):
        return None
    if access.strides[contiguous] != 1 or program.extent("depth") % _steps_at_once(program) != 0:
        return None
    start = access.base + first * access.strides[REGION_AXES[region][1]]
    return _Direct(f"tensor{access.load.parameter}", start, access.strides[other])


def _left_is_direct(program: Program) -> bool:
    return _direct_left(program) is not None


def _direct_left(program: Program) -> _Direct | None:
    return _strided(program, "left", "depth", "row", _local("first_row", program, "row"))


def _quantised_right(program: Program) -> _Quantised | None:
    access = program.accesses["right"]
    if not (isinstance(access, Packed) and access.scales and program.weight_format):
        return None
    words, scales = (f"tensor{each.parameter}" for each in (access.words, access.scales))
    zeros = f"tensor{access.zeros.parameter}" if access.zeros else None
    return _Quantised(program.weight_format, words, scales, zeros, _group_number(program), _rounds_left(program))


def _rounds_left(program: Program) -> bool:
    return program.may_round_left and program.weight_format is not None and not program.weight_format.codes


def _group_number(program: Program) -> Index:
    position = (program.pick or _local("batch", program, "batch"), _local("column", program, "column") // GROUP_COLUMNS)
    return flatten(position, (program.extent("batch"), ceil_divide(program.extent("column"), GROUP_COLUMNS)))


def _direct_right(program: Program) -> _Direct | None:
    column = _local("column", program, "column")
    if isinstance(access := program.accesses["right"], Packed) and not access.scales:
        group = round_up(program.extent("depth"), _steps_at_once(program)) * GROUP_COLUMNS
        return _Direct(f"tensor{access.words.parameter}", _group_number(program) * group, GROUP_COLUMNS, group)
    # The micro-kernel reads whole vectors, which must not run past the tensor's end.
    return _strided(program, "right", "column", "depth", column) if program.extent("column") % 16 == 0 else None
