"""The schedules of Vulkan's templates. Their cost models imagine a large desktop GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from buildsys.ir import tile
from buildsys.ir.block import Kernel, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import TRANSCENDENTAL
from buildsys.ir.symbolic import Symbol, bounds, evaluate
from buildsys.ir.target import TileRequest, TilingError, choose
from buildsys.ir.tile import Program, Schedule
from buildsys.passes.block.generic_template import GenericTemplate
from buildsys.targets.portable import TILE_K, Gpu, PortableAttention, PortableGemm

# Every desktop driver offers this much, and most mobile ones.
SHARED_BYTES = 32 << 10
_GEMM_SIDES = (64, 128)
_GEMM_KS = (16, 32, 64)
_COOPERATIVE_K = 32
_STAGING_BYTES = 8 * 16 * 9 * 16  # as in cooperative_matrix.slang.j2
_ATTENTION_SIDES = (64, 32, 16, 8)
_VALUE_COLUMNS = 128  # a wider head may be split among tasks, to spare registers and shared memory


@dataclass(frozen=True, kw_only=True)
class PortableRecord(Record):
    cooperative_k: int = 0  # the K tile of a second module, which uses cooperative matrices; 0 if there is none
    cooperative_bytes: int = 0  # of shared memory in that module


GPU = Gpu(PortableRecord("vulkan/portable.slang.j2"), 128, 1750, SHARED_BYTES, warp=128, exchange_bytes=4)


class _InSpirv:
    def refusal(self, program: Program) -> str | None:
        for each in program.operations:
            if isinstance(each, tile.Apply) and each.operation in TRANSCENDENTAL and each.dtype is DType.FLOAT64:
                return f"SPIR-V has no {each.operation} for float64"
        return None


class VulkanGeneric(_InSpirv, GenericTemplate):
    pass


class VulkanGemm(_InSpirv, PortableGemm):
    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        for key, size in request.inner.items():
            choose(f"the inner {key}", size, (16,), (), "a cooperative matrix is 16 x 16")
        choose("k", request.k, _GEMM_KS, (), f"a tile's K is one of {_GEMM_KS}")
        tile_k, buffers = request.k or TILE_K, request.buffers or 1
        found = [
            self.schedule(rows, columns, tile_k, buffers=buffers, cooperative_depth=request.k or _COOPERATIVE_K)
            for rows in choose("m", request.m, _GEMM_SIDES, _GEMM_SIDES, "a side is 64 or 128")
            for columns in choose("n", request.n, _GEMM_SIDES, _GEMM_SIDES, "a side is 64 or 128")
        ]
        if (needed := found[0].footprint["shared"]) > SHARED_BYTES:
            rows, columns, _ = found[0].tile.values()
            most = SHARED_BYTES // (4 * (rows + columns))
            raise TilingError(
                f"{buffers} buffers of ({rows} + {columns}) x {tile_k} floats are {needed} bytes, and shared memory "
                f"has {SHARED_BYTES}; the nearest legal k times buffers is {most // 16 * 16}"
            )
        return [each for each in found if each.footprint["shared"] <= SHARED_BYTES]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        """Loading the operands weighs more than in the portable model, since matrix units may do the multiplying."""
        rows, columns = schedule.tile["row"], schedule.tile["column"]
        waves = math.ceil(evaluate(schedule.tasks(program), sizes) / self.gpu.sm_count)
        return float(
            waves * (evaluate(program.extent("depth"), sizes) + 64) * (rows * columns + 96 * (rows + columns)) / 2e6
        )

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        kernel = super().lower(program, schedule, name)
        if program.operand_type is not DType.FLOAT16:
            return kernel
        assert isinstance(kernel.record, PortableRecord)
        (rows, columns, _), (buffers, tile_k) = schedule.tile.values(), schedule.options.values()
        shared_bytes = buffers * (rows + columns) * (2 * tile_k + 16) + _STAGING_BYTES
        return replace(kernel, record=replace(kernel.record, cooperative_k=tile_k, cooperative_bytes=shared_bytes))


class VulkanAttention(_InSpirv, PortableAttention):
    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        choose("buffers", request.buffers, (1,), (), "keys have one buffer")
        head = math.ceil(bounds(program.extent("column"))[1] / 4) * 4
        found = [
            self.schedule(row=rows, key=keys, column=columns)
            for rows in choose("queries", request.m, _ATTENTION_SIDES, _ATTENTION_SIDES, "a tile has 8 to 64")
            # With up to 32 keys, eight threads share a row, and so shuffles serve in subgroups of eight.
            for keys in choose("keys", request.k, _ATTENTION_SIDES, _ATTENTION_SIDES[1:], "a step has 8 to 64")
            for columns in sorted({head, min(head, _VALUE_COLUMNS)})
        ]
        if (needed := min(each.footprint["shared"] for each in found)) > SHARED_BYTES:
            raise TilingError(
                f"the tile needs {needed} bytes, and shared memory has {SHARED_BYTES}; "
                "the nearest legal tile has half the keys"
            )
        return [each for each in found if each.footprint["shared"] <= SHARED_BYTES]
