"""The GEMM and the attention that CUDA and Vulkan share, in templates/portable/.

They take every operand through a hook, and so can run any program. A target's subclass gives the name, the refusal and
the schedules, since recipes and lock files hold those.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from buildsys.ir.block import DefineIndex, Dispatch, Function, Kernel, Layout, Needs, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import extent_of
from buildsys.ir.symbolic import Symbol, coordinate, evaluate, maximum, substitute
from buildsys.ir.tile import Axis, Kind, Program, Schedule
from buildsys.passes.block.buffers import place_buffers
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.indirect import lower_row_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.passes.tile.attention import find_mask

TILE_K = 16
_PADDING = 4  # floats in a row of an operand's tile


@dataclass(frozen=True)
class Gpu:
    record: Record  # its file defines the primitives in the target's language
    sm_count: int
    cycles_per_microsecond: float
    shared_bytes: int
    warp: int  # the most threads that one may have; a smaller block cannot count on shuffles
    exchange_bytes: int = 0  # of shared memory for each thread, if a warp may be too narrow for attention's shuffles


@dataclass(frozen=True)
class _Portable:
    name: str
    gpu: Gpu

    def _time(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int], k_tiles: int) -> float:
        # Fewer rows than keep one warp busy save no time.
        rows, columns = max(schedule.tile["row"], self.gpu.warp // 4), schedule.tile["column"]
        waves = -(-evaluate(schedule.tasks(program) * program.sequences, sizes) // self.gpu.sm_count)
        busy = TILE_K * (rows * columns / 100 + (rows + columns) / 6)
        return float(2 + k_tiles * max(waves * busy, 600 + busy) / self.gpu.cycles_per_microsecond)


class PortableGemm(_Portable):
    kind: ClassVar[Kind] = "contract"

    def schedule(self, rows: int, columns: int, tile_k: int, **options: int) -> Schedule:
        """The option `buffers` is the number of stages in shared memory. Padding is left out where it does not fit."""
        padded, bare = (options.get("buffers", 1) * _stage_bytes(rows, columns, tile_k, each) for each in (_PADDING, 0))
        footprint = {"shared": padded if padded <= self.gpu.shared_bytes else bare}
        return Schedule(self.name, {"row": rows, "column": columns, "depth": tile_k}, options, footprint)

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        return self._time(program, schedule, sizes, _tiles(program, "depth", sizes, TILE_K) + 1)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        (rows, columns, tile_k), stages = schedule.tile.values(), schedule.options.get("buffers", 1)
        shared = place_buffers(tiles=schedule.footprint["shared"])
        padding = _PADDING * (shared.bytes > stages * _stage_bytes(rows, columns, tile_k, 0))
        dtype, grid = program.operand_type, tile_grid(program, schedule.tile, schedule.reuse)
        lanes = 16 // dtype.bytes
        hooks = [lower_hook(program, x, lanes, dtype=DType.FLOAT32 if x == "store" else dtype) for x in program.regions]
        constants = {"TILE_M": rows, "LANES": lanes, "TILE_N": columns, "FMA_TILE_K": tile_k, "STAGES": stages}
        record = replace(self.gpu.record, constants=constants | {"PADDING": padding}, grid=grid, shared=shared)
        # Every thread gets as many rows, and as many groups of columns.
        threads = rows * max(x for x in (1, 2, 4) if rows * x <= 256 and columns // lanes % x == 0)
        dispatch = Dispatch(grid.tasks, threads, schedule.footprint["shared"])
        return make_kernel(program, schedule, name, record, hooks, dispatch)


class PortableAttention(_Portable):
    kind: ClassVar[Kind] = "attention"

    def schedule(self, **tile: int) -> Schedule:
        """`tile` has `row`, `key` and `column`. Lock files hold them in the order given."""
        exchanged = self._threads(tile) * self.gpu.exchange_bytes
        return Schedule(self.name, tile, footprint={"shared": _attention_layout(tile).bytes + exchanged})

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        keys = schedule.tile["key"]
        k_tiles = _tiles(program, "depth", sizes, TILE_K) + 1 + -(-keys // TILE_K)
        return self._time(program, schedule, sizes, _tiles(program, "key", sizes, keys) * k_tiles)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        tile, shared = schedule.tile, _attention_layout(schedule.tile)
        constants = {"TILE_M": tile["row"], "TILE_N": tile["key"], "VALUE_COLUMNS": tile["column"], "LANES": 4}
        constants |= {"FMA_TILE_K": TILE_K, "STAGES": 1, "PADDING": _PADDING}
        record = replace(self.gpu.record, constants=constants, shared=shared)
        needs = Needs(self._threads(tile), schedule.footprint["shared"])
        return attention_kernel(program, schedule, name, record, needs, self.heads(program), 4, DType.FLOAT32, 4)

    def heads(self, program: Program) -> int:
        """How many heads have their queries in one tile."""
        return 1

    def _threads(self, tile: Mapping[str, int]) -> int:
        """Each has four keys of four queries, or of fewer queries if that is needed to fill a warp."""
        scores = tile["row"] * tile["key"]
        return min(max(scores // 16, self.gpu.warp), scores // 4)


def attention_kernel(
    program: Program,
    schedule: Schedule,
    name: str,
    record: Record,
    needs: Needs,
    heads: int,
    operand_lanes: int,
    operand_type: DType,
    score_lanes: int,
    given_rows: Collection[str] = (),
) -> Kernel:
    """With the hooks of any attention template. The store's has as many lanes as the score's.

    The template itself looks up the rows of the indirect operands in `given_rows`.
    """
    mask = find_mask(program)
    program, end = (program, program.extent("key")) if mask.has_ranges else (mask.within, mask.end)
    hooks = [
        lower_hook(program, each, operand_lanes, dtype=operand_type, takes_row=each in given_rows)
        for each in ("query", "key", "value")
    ]
    hooks += (lower_row_hook(program, each) for each in given_rows)
    hooks += (lower_hook(program, each, score_lanes) for each in ("score", "store"))
    hooks += [lower_hook(program, "sink", 1)] if "sink" in program.regions else []
    if heads > 1:
        batch, row = (program.axes[each].symbol for each in ("batch", "row"))
        program = with_heads_as_rows(program, heads)
        hooks = [_for_head_groups(each, batch, row, heads) for each in hooks]
        end = substitute(end, {row: program.axes["row"].symbol // heads})
    constants = {**record.constants, "NAN_IS_ZERO": program.nan_rows_are_zero, "HAS_SINK": "sink" in program.regions}
    grid = tile_grid(program, schedule.tile, schedule.reuse)
    record = replace(record, constants=constants, grid=grid, visible_keys=maximum(0, end))
    return make_kernel(program, schedule, name, record, hooks, Dispatch(grid.tasks, needs.threads, needs.shared_bytes))


def with_heads_as_rows(program: Program, heads: int) -> Program:
    """Its axes, once each token has a row for each of `heads` that share their keys. Its regions do not change."""
    extents = {"batch": program.extent("batch") // heads, "row": program.extent("row") * heads}
    return replace(program, axes={**program.axes, **{n: Axis(coordinate(n, x), (x,)) for n, x in extents.items()}})


def _for_head_groups(hook: Function, batch: Symbol, row: Symbol, heads: int) -> Function:
    group, both = coordinate("head_group", extent_of(batch) // heads), coordinate("group_row", extent_of(row) * heads)
    if hook.indices[1] is not row:
        return replace(hook, indices=(group, *hook.indices[1:]), body=(DefineIndex(batch, group * heads), *hook.body))
    places = DefineIndex(batch, group * heads + both % heads), DefineIndex(row, both // heads)
    return replace(hook, indices=(group, both, hook.indices[2]), body=(*places, *hook.body))


def _tiles(program: Program, axis: str, sizes: Mapping[Symbol, int], size: int) -> int:
    return -(-int(evaluate(program.extent(axis), sizes)) // size)


def _stage_bytes(rows: int, columns: int, tile_k: int, padding: int) -> int:
    return 4 * tile_k * (rows + columns + 2 * padding)


def _attention_layout(tile: Mapping[str, int]) -> Layout:
    rows, keys = tile["row"], tile["key"]
    tiles = max(_stage_bytes(rows, keys, TILE_K, _PADDING), 4 * keys * tile["column"])
    return place_buffers(tiles=tiles, probabilities=4 * keys * (rows + _PADDING))
