"""A GEMM of very few rows, which is bound by memory and has no use for tensor cores."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from buildsys.ir import tile
from buildsys.ir.block import Ability, Dispatch, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Symbol, bounds
from buildsys.ir.target import TakesGates, TileRequest
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.cuda.chips import WARP, Chip
from buildsys.targets.cuda.operands import runs_along
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import ceiling, extents_at, not_wasteful

_FEW_ROWS = 16
_ROWS = (1, 2, 4)
_COLUMNS = (1, 2, 4, 8)
_THREADS = (32, 64, 128, 256)


@dataclass(frozen=True)
class Gemv(TakesGates):
    chip: Chip
    name: str = "gemv"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        if bounds(program.extent("row"))[0] > _FEW_ROWS:
            return f"it has more than {_FEW_ROWS} rows"
        if program.operand_type is DType.INT8:
            return "it has no int8 form"
        if program.window:
            return "it is a convolution"
        if program.weight_format and program.weight_format.layout == "tiles":
            return "its weights are in the tensor cores' order"
        is_along_depth = program.weight_format or runs_along(program, "right", "depth")
        return None if is_along_depth else "its right operand is not K-major"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        """None if a rule gives a tile size, which is meant for the GEMM templates."""
        if request != TileRequest(split_k=request.split_k):
            return []
        depths = not_wasteful([threads * run_lanes(program) for threads in _THREADS], program.extent("depth"))
        return [
            Schedule(self.name, {"row": rows, "column": columns, "depth": depth}, {}, {"shared": 4 * max(_THREADS)})
            for rows, columns, depth in product(not_wasteful(_ROWS, program.extent("row")), _COLUMNS, depths)
            if columns % program.gates == 0
        ]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        (rows, columns, depth), extent = schedule.tile.values(), extents_at(program, sizes)
        tasks = extent("batch") * ceiling(extent("row"), rows) * ceiling(extent("column"), columns)
        per_sm, steps = ceiling(tasks, self.chip.sm_count), ceiling(extent("depth"), depth)
        warps, lanes = depth // run_lanes(program) // WARP, run_lanes(program)
        step = lanes * (rows * columns + rows + columns) + 30  # instructions of a warp
        issuing = per_sm * warps * (steps * step + 4 * rows * columns + 150) / 3
        waves = ceiling(per_sm, self.chip.blocks_per_sm(warps * WARP, 8 * columns + rows * columns + 32, 0))
        latency = waves * (600 + steps * (700 + step))
        weights = extent("batch") * extent("column") * extent("depth") * program.bytes_per_weight
        working = math.hypot(issuing / 2, latency) / self.chip.cycles_per_microsecond
        microseconds = 1 + math.hypot(weights / self.chip.bytes_per_microsecond, working)
        # On Hopper, twice as many columns as rows is fastest at every size.
        microseconds *= 1 + 0.1 * abs(math.log2(columns / (2 * rows)))
        # Each tile of rows reads the weights again, which the tensor cores' templates are built to avoid.
        return microseconds * max(1, extent("row") / _ROWS[-1])

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        (rows, columns, depth), lanes = schedule.tile.values(), run_lanes(program)
        grid = tile_grid(program, schedule.tile)
        loads = [each for each in program.regions["right"].operations if isinstance(each, tile.Load)]
        constants = {
            "ROWS": rows,
            "COLUMNS": columns,
            "LANES": lanes,
            "GATES": program.gates,
            "CONSTANT_WEIGHTS": all(program.parameters[each.parameter].constant for each in loads),
        }
        hooks = [lower_hook(program, region, lanes, dtype=program.operand_type) for region in ("left", "right")]
        record = CudaRecord("cuda/gemv.cu.j2", abilities=Ability.STORES_IN_PLACE, constants=constants, grid=grid)
        dispatch = Dispatch(grid.tasks, depth // lanes, schedule.footprint["shared"])
        functions = [*hooks, lower_hook(program, "store", program.gates)]
        return make_kernel(program, schedule, name, record, functions, dispatch)


def run_lanes(program: Program) -> int:
    return 16 // program.operand_type.bytes
