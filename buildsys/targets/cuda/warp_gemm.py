"""The `mma.sync` GEMM for GPUs without wgmma: its legal schedules, and the constants of its template."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from buildsys.ir.block import Ability, Dispatch, Kernel
from buildsys.ir.symbolic import Symbol
from buildsys.ir.target import TakesGates, TileRequest, TilingError, choose
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.fetches import lower_epilogue, pieces_ahead
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.cuda.chips import WARP, Chip, Feature
from buildsys.targets.cuda.operands import UNIT, operand_hooks, plan_copied_operand
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import (
    ceiling,
    check_inner,
    extents_at,
    not_wasteful,
    tensor_core_refusal,
)

_SIDES = (32, 64, 128)
_DEPTH_BYTES = (64, 128)
_SLICED_AREA, _SLICED_DEPTH_BYTES, _SLICED_THREADS = 64 * 64, 256, 256
_LOADED_BYTES, _STORED = 42, 8  # in a cycle of one SM, from L2 and of results. They are fitted to an H100.
_PAIRS = 4  # of adjacent columns in each thread, which make one 16-byte store
_FETCHED_REGISTERS = 44  # for the epilogue's prefetched loads


@dataclass(frozen=True)
class WarpGemm(TakesGates):
    chip: Chip
    name: str = "warp_gemm"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        return tensor_core_refusal(program)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        size = program.operand_type.bytes
        check_inner(request, {"m": (16,), "n": (8,), "k": (32 // size,)}, f"one MMA is 16 x 8 x {32 // size}")
        depths = tuple(each // size for each in _DEPTH_BYTES)
        schedules = [
            Schedule(
                self.name,
                {"row": rows, "column": columns, "depth": depth},
                {"stages": stages},
                {"shared": stages * (rows + columns) * size * depth},
            )
            for rows, columns, depth, stages in product(
                choose("m", request.m, _SIDES, not_wasteful(_SIDES, program.extent("row")), f"M is in {_SIDES}"),
                choose("n", request.n, _SIDES, not_wasteful(_SIDES, program.extent("column")), f"N is in {_SIDES}"),
                choose("k", request.k, depths, depths, f"a tile's K is in {depths}"),
                choose(
                    "buffers",
                    request.buffers,
                    range(2, 9),
                    (3, 5) if self.chip.has(Feature.CP_ASYNC) else (2,),
                    "a pipeline has 2 to 8 stages",
                ),
            )
        ]
        if request.k is None and request.buffers is None:
            tiles = dict.fromkeys((each.tile["row"], each.tile["column"]) for each in schedules)
            schedules += (
                self._sliced(rows, columns, size) for rows, columns in tiles if rows * columns <= _SLICED_AREA
            )
        fitting = [each for each in schedules if each.footprint["shared"] <= self.chip.shared_limit()]
        if not fitting:
            least = min(each.footprint["shared"] for each in schedules)
            raise TilingError(f"the buffers need {least} bytes, and shared memory has {self.chip.shared_limit()}")
        return fitting

    def _sliced(self, rows: int, columns: int, size: int) -> Schedule:
        stage_bytes = (rows + columns) * _SLICED_DEPTH_BYTES
        stages = max(2, min(5, self.chip.shared_limit() // stage_bytes)) if self.chip.has(Feature.CP_ASYNC) else 2
        options = {"stages": stages, "slices": _SLICED_THREADS // _threads(rows, columns)}
        tile = {"row": rows, "column": columns, "depth": _SLICED_DEPTH_BYTES // size}
        return Schedule(self.name, tile, options, {"shared": stages * stage_bytes})

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        (rows, columns, depth), extent = schedule.tile.values(), extents_at(program, sizes)
        tasks = extent("batch") * ceiling(extent("row"), rows) * ceiling(extent("column"), columns)
        per_sm, steps = ceiling(tasks, self.chip.sm_count), ceiling(extent("depth"), depth)
        threads = _threads(rows, columns) * schedule.options.get("slices", 1)
        registers = rows * columns // _threads(rows, columns) + 80
        resident = self.chip.blocks_per_sm(threads, registers, schedule.footprint["shared"])
        # Cycles of one K step: loads and MMAs overlap, though not wholly.
        depth_bytes = depth * program.operand_type.bytes
        loading = depth_bytes * (rows + columns) / _LOADED_BYTES
        step = 20 + math.hypot(loading, depth_bytes / 2 * rows * columns / self.chip.macs_per_cycle)
        # A block that is alone waits for memory, and for its own threads to issue the loads.
        issuing = depth_bytes * (rows + columns) / 16 / threads * (36 if program.window else 18)
        storing = rows * columns / _STORED
        latency = (
            1500 + storing + steps * max(step + 60, 60 + issuing + step / 3, 800 / (schedule.options["stages"] - 1))
        )
        cycles = max(ceiling(per_sm, resident) * latency, per_sm * (steps * step + storing / min(resident, 3)))
        weights = extent("batch") * extent("column") * extent("depth") * program.operand_type.bytes
        return 2 + max(cycles / self.chip.cycles_per_microsecond, weights / self.chip.bytes_per_microsecond)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        (rows, columns, depth), slices = schedule.tile.values(), schedule.options.get("slices", 1)
        operands = [
            plan_copied_operand(program, "left", rows, depth),
            plan_copied_operand(program, "right", columns, depth, _PAIRS),
        ]
        fetches, epilogue = lower_epilogue(program, UNIT)
        warp_rows, warp_columns = _warp_tile(rows, columns)
        pieces, sharers = warp_rows * warp_columns // (WARP * UNIT), warp_rows // 8
        grid = tile_grid(program, schedule.tile, schedule.reuse)
        constants = {
            "ROWS": rows,
            "COLUMNS": columns,
            "DEPTH": depth,
            "DEPTH_BYTES": depth * program.operand_type.bytes,
            "WARP_ROWS": warp_rows,
            "WARP_COLUMNS": warp_columns,
            "SPAN": operands[0].span,
            "STAGES": schedule.options["stages"],
            "CP_ASYNC": self.chip.has(Feature.CP_ASYNC),
            "SLICES": slices,
            "LANES": UNIT,
            "PIECES": pieces,
            "SHARERS": sharers,
            "AHEAD": pieces_ahead(fetches, _FETCHED_REGISTERS, pieces, sharers),
            "ROW_RESIDUE": program.extent("row") % rows != 0,
            "COLUMN_RESIDUE": program.extent("column") % columns != 0,
        }
        record = CudaRecord(
            "cuda/warp_gemm.cu.j2",
            abilities=Ability.STORES_IN_PLACE,
            constants=constants,
            grid=grid,
            operands=operands,
            fetches=fetches,
            is_fp8=program.is_fp8,
        )
        dispatch = Dispatch(grid.tasks, _threads(rows, columns) * slices, schedule.footprint["shared"])
        functions = [*operand_hooks(program, operands), *epilogue]
        return make_kernel(program, schedule, name, record, functions, dispatch)


def _warp_tile(rows: int, columns: int) -> tuple[int, int]:
    return rows // 2, max(32, columns // 2)


def _threads(rows: int, columns: int) -> int:
    warp_rows, warp_columns = _warp_tile(rows, columns)
    return WARP * rows // warp_rows * columns // warp_columns
