"""The sliced-K GEMM, for a few dozen rows and weights that fit in the SMs' registers, as in a recurrent step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from buildsys.ir.block import Ability, Dispatch, Kernel
from buildsys.ir.dtypes import HALF_TYPES
from buildsys.ir.symbolic import Symbol, bounds
from buildsys.ir.target import TakesGates, TileRequest
from buildsys.ir.tile import Kind, Program, Schedule, Strided
from buildsys.passes.block.fetches import lower_epilogue
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.cuda.chips import WARP, Chip
from buildsys.targets.cuda.operands import UNIT, runs_along
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import ceiling, extents_at, not_wasteful

_FEW_ROWS = 256
_ROWS, _COLUMNS, _WARPS = (16, 32), (8, 16, 32, 64), (2, 4, 8, 16)
_STEP = 32  # of K, which two MMAs take
_LANES = 4  # of a piece of the epilogue, which is also a cell's gates
_MOST_OPERAND_REGISTERS = 80
_MOST_PIECES = 2
# Bytes a cycle, for each SM. They rank 80 trials on an H100, on the scale of the warpgroup GEMM's model.
_SHARED_BYTES, _OWN_BYTES, _SM_BYTES = 13, 33, 44


@dataclass(frozen=True)
class SlicedGemm(TakesGates):
    chip: Chip
    name: str = "sliced_gemm"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        if program.operand_type not in HALF_TYPES:
            return f"it has no {program.operand_type} form"
        if bounds(program.extent("row"))[0] > _FEW_ROWS:
            return f"it has more than {_FEW_ROWS} rows"
        right = program.accesses["right"]
        if not isinstance(right, Strided) or program.pick or not program.parameters[right.load.parameter].constant:
            return "its right operand is not plain weights"
        is_along_depth = not program.window and all(runs_along(program, each, "depth") for each in ("left", "right"))
        return None if is_along_depth else "its operands are not K-major"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        """None if a rule gives a tile size, which is meant for the other GEMM templates."""
        if request != TileRequest(split_k=request.split_k):
            return []
        steps, schedules = max(1, ceiling(bounds(program.extent("depth"))[1], _STEP)), []
        sides = not_wasteful(_ROWS, program.extent("row")), not_wasteful(_COLUMNS, program.extent("column"))
        for rows, columns, warps in product(*sides, not_wasteful(_WARPS, steps)):
            own_steps, shared = ceiling(steps, warps), 4 * warps * rows * (columns + 8)
            fits = own_steps * (rows + columns) // 2 <= _MOST_OPERAND_REGISTERS and shared <= self.chip.shared_limit(2)
            if fits and _pieces(rows, columns, warps) <= _MOST_PIECES:
                tile = {"row": rows, "column": columns, "depth": warps * own_steps * _STEP}
                schedules.append(Schedule(self.name, tile, {"warps": warps}, {"shared": shared}))
        return schedules

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        (rows, columns, depth), extent = schedule.tile.values(), extents_at(program, sizes)
        tasks = extent("batch") * ceiling(extent("row"), rows) * ceiling(extent("column"), columns)
        left, right = 2 * min(rows, extent("row")) * extent("depth"), 2 * columns * extent("depth")
        # All SMs want the same lines of the left operand at once, which L2 serves more slowly.
        sharing = tasks * (left / _SHARED_BYTES + right / _OWN_BYTES) / self.chip.sm_count
        cycles = sharing + ceiling(tasks, self.chip.sm_count) * (left + right) / _SM_BYTES
        cycles += depth / schedule.options["warps"] / 2 + 8 * schedule.options["warps"]
        weights = extent("batch") * ceiling(extent("column"), columns) * right / self.chip.bytes_per_microsecond
        return 1.3 + max(weights, cycles / self.chip.cycles_per_microsecond)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        (rows, columns, depth), warps = schedule.tile.values(), schedule.options["warps"]
        fetches, epilogue = lower_epilogue(program, _LANES)
        grid = tile_grid(program, schedule.tile)
        constants = {
            "ROWS": rows,
            "COLUMNS": columns,
            "STEPS": depth // (warps * _STEP),
            "LANES": _LANES,
            "PIECES": _pieces(rows, columns, warps),
            "SHARERS": 1,
            "ROW_RESIDUE": program.extent("row") % rows != 0,
            "COLUMN_RESIDUE": program.extent("column") % columns != 0,
            "DEPTH_RESIDUE": program.extent("depth") != depth,
        }
        hooks = [lower_hook(program, region, UNIT, dtype=program.operand_type) for region in ("left", "right")]
        record = CudaRecord(
            "cuda/sliced_gemm.cu.j2", abilities=Ability.STORES_IN_PLACE, constants=constants, grid=grid, fetches=fetches
        )
        dispatch = Dispatch(grid.tasks, warps * WARP, schedule.footprint["shared"])
        return make_kernel(program, schedule, name, record, [*hooks, *epilogue], dispatch)


def _pieces(rows: int, columns: int, warps: int) -> int:
    return ceiling(rows * columns, warps * WARP * _LANES)
