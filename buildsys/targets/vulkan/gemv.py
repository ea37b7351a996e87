"""A GEMM of very few rows, which is bound by memory and has no use for cooperative matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Symbol, bounds, ceil_divide, evaluate
from buildsys.ir.target import TakesGates, TileRequest
from buildsys.ir.tile import Kind, Packed, Program, Schedule, Strided
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.vulkan.record import (
    BYTES_PER_MICROSECOND,
    GPU,
    LANES,
    LAUNCH_MICROSECONDS,
    InSpirv,
    VulkanRecord,
    epilogue,
)

_THREADS = 128
_FEW_ROWS = 16
_ROWS = (1, 2, 4)
_COLUMNS = (1, 2, 4)  # of one team
_WIDTHS = (32, 64, 128)
_LOADS = 8  # of weights, that a thread has in flight
_LEAST_SUBGROUP = 4


@dataclass(frozen=True)
class Gemv(InSpirv, TakesGates):
    name: str = "gemv"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        if bounds(program.extent("row"))[0] > _FEW_ROWS:
            return f"it has more than {_FEW_ROWS} rows"
        if program.window:
            return "it is a convolution"
        right = program.accesses["right"]
        is_k_major = isinstance(right, Packed) or (isinstance(right, Strided) and right.strides["depth"] == 1)
        return super().refusal(program) if is_k_major else "its right operand is not K-major"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        """None if a rule gives a tile size, which is meant for the GEMM."""
        if request != TileRequest(split_k=request.split_k):
            return []
        most_rows, vectors = bounds(program.extent("row"))[1], bounds(ceil_divide(program.extent("depth"), LANES))[1]
        return [
            self.schedule(rows, columns, width, _steps(vectors, width, _LOADS // max(rows, columns)))
            for rows, columns, width in product(_ROWS, _COLUMNS, _WIDTHS)
            if rows // 2 < max(1, most_rows) and _THREADS // width * columns % program.gates == 0
        ]

    def schedule(self, rows: int, columns: int, width: int, steps: int) -> Schedule:
        tile = {"row": rows, "column": _THREADS // width * columns, "depth": width * steps * LANES}
        return Schedule(self.name, tile, {"width": width}, {"shared": 4 * _THREADS // _LEAST_SUBGROUP * rows * columns})

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        rows, columns, depth = schedule.tile.values()
        tasks, steps = (
            evaluate(schedule.tasks(program), sizes),
            evaluate(ceil_divide(program.extent("depth"), depth), sizes),
        )
        size = program.bytes_per_weight
        loads = columns * depth / (_THREADS * LANES)  # of weights, in each thread and step
        # Each team reads the left operand again, from the caches.
        again = rows * _THREADS / schedule.options["width"] / columns
        reading = tasks * steps * columns * depth * size * (1 + 0.03 * again) / BYTES_PER_MICROSECOND
        latency = math.ceil(tasks / (12 * GPU.sm_count)) * (0.4 + steps * (0.4 + 0.06 * loads * rows))
        microseconds = LAUNCH_MICROSECONDS + math.hypot(reading, latency)
        return float(microseconds * max(1, evaluate(program.extent("row"), sizes) / _ROWS[-1]))

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        (rows, columns, depth), width = schedule.tile.values(), schedule.options["width"]
        types = {
            "left": program.operand_type,
            "right": DType.FLOAT32 if program.weight_format else program.operand_type,
        }
        hooks = {side: lower_hook(program, side, LANES, dtype=dtype) for side, dtype in types.items()}
        fetches, functions = epilogue(program, program.gates)
        constants = {
            "ROWS": rows,
            "COLUMNS": columns * width // _THREADS,
            "WIDTH": width,
            "STEPS": depth // (width * LANES),
            "STORED": program.gates,
            "K_RESIDUE": program.extent("depth") % depth != 0,
        }
        grid = tile_grid(program, schedule.tile)
        vectors = [replace(hook.buffers[0], name=side) for side, hook in hooks.items()]
        record = VulkanRecord(
            "vulkan/gemv.slang.j2", constants=constants, grid=grid, packs_halves=True, fetches=fetches, vectors=vectors
        )
        dispatch = Dispatch(grid.tasks, _THREADS, schedule.footprint["shared"])
        return make_kernel(program, schedule, name, record, [*hooks.values(), *functions], dispatch)


def _steps(vectors: int, width: int, most: int) -> int:
    """Even shares of a row's vectors, in as few turns of the loop as `most` allows."""
    each_thread = max(1, math.ceil(vectors / width))
    return math.ceil(each_thread / math.ceil(each_thread / most))
