"""The records of the templates in templates/vulkan/. Their cost models imagine a large desktop GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping

from buildsys.ir import tile
from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import TRANSCENDENTAL
from buildsys.ir.symbolic import Symbol, bounds, evaluate
from buildsys.ir.target import TileRequest, TilingError
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.generic_template import GenericTemplate
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, task_origin

# Every desktop driver offers this much, and most mobile ones.
SHARED_BYTES = 32 << 10
_CORES = 128
_GEMM_SIDES = (64, 128)


def _missing_function(program: Program) -> str | None:
    for each in program.operations:
        if isinstance(each, tile.Apply) and each.operation in TRANSCENDENTAL and each.dtype is DType.FLOAT64:
            return f"SPIR-V has no {each.operation} for float64"
    return None


class VulkanGeneric(GenericTemplate):
    def refusal(self, program: Program) -> str | None:
        return _missing_function(program)


class GemmTemplate:
    name = "gemm"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        return _missing_function(program)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        for name, size in (("m", request.m), ("n", request.n)):
            if size not in (None, *_GEMM_SIDES):
                nearest = min(_GEMM_SIDES, key=lambda side: abs(side - (size or 0)))
                raise TilingError(f"{name} is {size}, but must be 64 or 128; the nearest is {nearest}")
        for name, size, fixed in (("k", request.k, 32), ("buffers", request.buffers, 1)):
            if size not in (None, fixed):
                raise TilingError(f"{name} is {size}, but this target has only {fixed}")
        return [
            Schedule(self.name, {"row": rows, "column": columns}, footprint={"shared": (rows + columns) * 16 * 4})
            for rows in ([request.m] if request.m else _GEMM_SIDES)
            for columns in ([request.n] if request.n else _GEMM_SIDES)
        ]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        rows, columns = schedule.tile["row"], schedule.tile["column"]
        waves = math.ceil(evaluate(schedule.tasks(program), sizes) / _CORES)
        # A step's time goes to its products, and to bringing in each line of its operands.
        return float(
            waves * (evaluate(program.extent("depth"), sizes) + 64) * (rows * columns + 96 * (rows + columns)) / 2e6
        )

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        rows, columns = schedule.tile["row"], schedule.tile["column"]
        cooperative = program.operand_type is DType.FLOAT16
        values = {
            **task_origin(program, schedule),
            "tile_rows": rows,
            "tile_columns": columns,
            "operand_type": program.operand_type,
            "cooperative": cooperative,
            "cooperative_shared_bytes": (rows + columns) * 5 * 16 + 8 * 16 * 9 * 16 if cooperative else 0,
        }
        hooks = [lower_hook(program, side, 8, dtype=program.operand_type) for side in ("left", "right")]
        dispatch = Dispatch(schedule.tasks(program), 256, schedule.footprint["shared"])
        return make_kernel(
            program, name, "vulkan/gemm.slang.j2", [*hooks, lower_hook(program, "store", 8)], dispatch, values
        )


class AttentionTemplate:
    name = "attention"
    kind: Kind = "attention"

    def refusal(self, program: Program) -> str | None:
        return _missing_function(program)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        depth, width = _runs(program, "depth"), _runs(program, "column")
        footprints = {side: side * ((2 * depth + 2 + width) * 16 + (side + 1) * 4) + 128 * 4 for side in (32, 16, 8)}
        side = next(side for side, size in footprints.items() if size <= SHARED_BYTES)
        return [
            Schedule(self.name, {"row": side, "key": side, "column": width * 4}, footprint={"shared": footprints[side]})
        ]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        waves = math.ceil(evaluate(schedule.tasks(program), sizes) / _CORES)
        return float(waves * evaluate(program.extent("key"), sizes) * schedule.tile["column"] / 2e3)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        values = {
            **task_origin(program, schedule),
            "tile": schedule.tile["row"],
            "depth_runs": _runs(program, "depth"),
            "width_runs": _runs(program, "column"),
            "nan_rows_are_zero": program.nan_rows_are_zero,
            "exchanges": (DType.FLOAT32,),
        }
        hooks = [lower_hook(program, region, 1 if region == "score" else 4) for region in program.regions]
        dispatch = Dispatch(schedule.tasks(program), 128, schedule.footprint["shared"])
        return make_kernel(program, name, "vulkan/attention.slang.j2", hooks, dispatch, values)


def _runs(program: Program, axis: str) -> int:
    return math.ceil(bounds(program.extent(axis))[1] / 4)
