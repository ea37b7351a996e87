"""The GEMM and the attention that CUDA and Vulkan share, in templates/portable/.

They take every operand through a hook, and so can run any program. A target's subclass gives the name, the refusal and
the schedules, since recipes and lock files hold those.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

from buildsys.ir.block import Dispatch, Kernel, Layout, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Symbol, evaluate
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.buffers import place_buffers
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid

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
        waves = -(-evaluate(schedule.tasks(program), sizes) // self.gpu.sm_count)
        busy = TILE_K * (rows * columns / 100 + (rows + columns) / 6)
        return float(2 + k_tiles * max(waves * busy, 600 + busy) / self.gpu.cycles_per_microsecond)

    def _kernel(
        self, program: Program, schedule: Schedule, name: str, dtype: DType, threads: int, shared: Layout, **more: int
    ) -> Kernel:
        """The operands' hooks give 16 bytes of `dtype`."""
        lanes, grid = 16 // dtype.bytes, tile_grid(program, schedule.tile, schedule.reuse)
        hooks = [
            lower_hook(program, region, lanes, dtype=DType.FLOAT32 if region == "store" else dtype)
            for region in program.regions
        ]
        constants = {"TILE_M": schedule.tile["row"], "LANES": lanes, **more}
        record = replace(self.gpu.record, constants=constants, grid=grid, shared=shared)
        dispatch = Dispatch(grid.tasks, threads, schedule.footprint["shared"])
        return make_kernel(program, schedule, name, record, hooks, dispatch)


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
        constants = {"TILE_N": columns, "FMA_TILE_K": tile_k, "STAGES": stages, "PADDING": padding}
        return self._kernel(program, schedule, name, program.operand_type, min(256, rows * 4), shared, **constants)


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
        constants = {"TILE_N": tile["key"], "FMA_TILE_K": TILE_K, "STAGES": 1, "PADDING": _PADDING}
        constants |= {"VALUE_COLUMNS": tile["column"], "NAN_IS_ZERO": program.nan_rows_are_zero}
        constants |= {"HAS_SINK": "sink" in program.regions}
        return self._kernel(program, schedule, name, DType.FLOAT32, self._threads(tile), shared, **constants)

    def _threads(self, tile: Mapping[str, int]) -> int:
        """Each has four keys of four queries, or of fewer queries if that is needed to fill a warp."""
        scores = tile["row"] * tile["key"]
        return min(max(scores // 16, self.gpu.warp), scores // 4)


def _tiles(program: Program, axis: str, sizes: Mapping[Symbol, int], size: int) -> int:
    return -(-int(evaluate(program.extent(axis), sizes)) // size)


def _stage_bytes(rows: int, columns: int, tile_k: int, padding: int) -> int:
    return 4 * tile_k * (rows + columns + 2 * padding)


def _attention_layout(tile: Mapping[str, int]) -> Layout:
    rows, keys = tile["row"], tile["key"]
    tiles = max(_stage_bytes(rows, keys, TILE_K, _PADDING), 4 * keys * tile["column"])
    return place_buffers(tiles=tiles, probabilities=4 * keys * (rows + _PADDING))
