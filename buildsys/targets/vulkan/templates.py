"""The records of the templates in templates/vulkan/. Their cost models imagine a large desktop GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from buildsys.ir import tile
from buildsys.ir.block import Dispatch, Kernel, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import TRANSCENDENTAL
from buildsys.ir.symbolic import Symbol, bounds, evaluate
from buildsys.ir.target import TileRequest, TilingError, choose
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.generic_template import GenericTemplate
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid

# Every desktop driver offers this much, and most mobile ones.
SHARED_BYTES = 32 << 10
_CORES = 128
_GEMM_SIDES = (64, 128)
_GEMM_DEPTHS = (16, 32, 64)
_PLAIN_DEPTH, _COOPERATIVE_DEPTH = 16, 32
_ATTENTION_SIDES = (32, 16, 8)


def _missing_function(program: Program) -> str | None:
    for each in program.operations:
        if isinstance(each, tile.Apply) and each.operation in TRANSCENDENTAL and each.dtype is DType.FLOAT64:
            return f"SPIR-V has no {each.operation} for float64"
    return None


@dataclass(frozen=True)
class GemmRecord(Record):
    buffers: int
    cooperative_depth: int
    cooperative_bytes: int  # of shared memory in the variant for cooperative matrices; 0 if there is none


@dataclass(frozen=True)
class AttentionRecord(Record):
    depth_runs: int
    nan_rows_are_zero: bool


class VulkanGeneric(GenericTemplate):
    def refusal(self, program: Program) -> str | None:
        return _missing_function(program)


class GemmTemplate:
    name = "gemm"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        return _missing_function(program)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        for key, size in request.inner.items():
            choose(f"the inner {key}", size, (16,), (), "a cooperative matrix is 16 x 16")
        choose("k", request.k, _GEMM_DEPTHS, (), f"a tile's depth is one of {_GEMM_DEPTHS}")
        depth, buffers = request.k or _PLAIN_DEPTH, request.buffers or 1
        options = {"buffers": buffers, "cooperative_depth": request.k or _COOPERATIVE_DEPTH}
        found = [
            Schedule(
                self.name,
                {"row": rows, "column": columns, "depth": depth},
                options,
                {"shared": buffers * (rows + columns) * depth * 4},
            )
            for rows in choose("m", request.m, _GEMM_SIDES, _GEMM_SIDES, "a side is 64 or 128")
            for columns in choose("n", request.n, _GEMM_SIDES, _GEMM_SIDES, "a side is 64 or 128")
        ]
        if (needed := found[0].footprint["shared"]) > SHARED_BYTES:
            rows, columns, _ = found[0].tile.values()
            most = SHARED_BYTES // (4 * (rows + columns))
            raise TilingError(
                f"{buffers} buffers of ({rows} + {columns}) x {depth} floats are {needed} bytes, and shared memory "
                f"has {SHARED_BYTES}; the nearest legal k times buffers is {most // 16 * 16}"
            )
        return [each for each in found if each.footprint["shared"] <= SHARED_BYTES]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        rows, columns = schedule.tile["row"], schedule.tile["column"]
        waves = math.ceil(evaluate(schedule.tasks(program), sizes) / _CORES)
        # A step's time goes to its products, and to bringing in each line of its operands.
        return float(
            waves * (evaluate(program.extent("depth"), sizes) + 64) * (rows * columns + 96 * (rows + columns)) / 2e6
        )

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        buffers, depth = schedule.options["buffers"], schedule.options["cooperative_depth"]
        cooperative_bytes = (schedule.tile["row"] + schedule.tile["column"]) * buffers * (
            2 * depth + 16
        ) + 8 * 16 * 9 * 16
        cooperative_bytes *= program.operand_type is DType.FLOAT16
        grid = tile_grid(program, schedule.tile, schedule.reuse)
        record = GemmRecord("vulkan/gemm.slang.j2", buffers, depth, cooperative_bytes, grid=grid)
        hooks = [lower_hook(program, side, 8, dtype=program.operand_type) for side in ("left", "right")]
        dispatch = Dispatch(grid.tasks, 256, schedule.footprint["shared"])
        return make_kernel(program, schedule, name, record, [*hooks, lower_hook(program, "store", 8)], dispatch)


class AttentionTemplate:
    name = "attention"
    kind: Kind = "attention"

    def refusal(self, program: Program) -> str | None:
        return _missing_function(program)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        depth, width = _runs(program, "depth"), _runs(program, "column")
        choose("buffers", request.buffers, (1,), (), "keys have one buffer")
        footprints = {
            (rows, keys): (rows * (depth + 1) + keys * (depth + 1 + width)) * 16 + rows * (keys + 1) * 4 + 128 * 4
            for rows in choose("queries", request.m, _ATTENTION_SIDES, _ATTENTION_SIDES, "a tile has 8, 16 or 32")
            for keys in choose("keys", request.k, (64, *_ATTENTION_SIDES), _ATTENTION_SIDES, "a step has 8 to 64")
        }
        fitting = [sides for sides, size in footprints.items() if size <= SHARED_BYTES]
        if not fitting:
            raise TilingError(
                f"the tile needs {min(footprints.values())} bytes, and shared memory has {SHARED_BYTES}; "
                "the nearest legal tile has half the queries or keys"
            )
        rows, keys = max(fitting, key=lambda sides: (min(sides), sides))
        tile = {"row": rows, "key": keys, "column": width * 4}
        return [Schedule(self.name, tile, footprint={"shared": footprints[rows, keys]})]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        waves = math.ceil(evaluate(schedule.tasks(program), sizes) / _CORES)
        return float(waves * evaluate(program.extent("key"), sizes) * schedule.tile["column"] / 2e3)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        grid = tile_grid(program, schedule.tile, schedule.reuse)
        record = AttentionRecord(
            "vulkan/attention.slang.j2", _runs(program, "depth"), program.nan_rows_are_zero, grid=grid
        )
        hooks = [lower_hook(program, region, 1 if region == "score" else 4) for region in program.regions]
        dispatch = Dispatch(grid.tasks, 128, schedule.footprint["shared"])
        return make_kernel(program, schedule, name, record, hooks, dispatch)


def _runs(program: Program, axis: str) -> int:
    return math.ceil(bounds(program.extent(axis))[1] / 4)
