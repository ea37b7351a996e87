"""The schedules of the portable GEMM and attention, which run by FMA what the tensor cores cannot."""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product

from buildsys.ir.block import Ability
from buildsys.ir.target import Template, TileRequest, choose
from buildsys.ir.tile import Program, Schedule
from buildsys.targets.cuda.chips import WARP, Chip
from buildsys.targets.cuda.operands import is_light
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import check_inner, not_wasteful
from buildsys.targets.portable import TILE_K, Gpu, PortableAttention, PortableGemm

_KEYS = 64
_ROWS = (16, 32, 64, 128)
_COLUMNS = (64, 128)


def plain_templates(chip: Chip, gemm: Template, attention: Template) -> tuple[Template, Template]:
    """Each takes what its counterpart on the tensor cores refuses."""
    record = CudaRecord("cuda/portable.cu.j2")
    gpu = Gpu(record, chip.sm_count, chip.cycles_per_microsecond, chip.shared_limit(), WARP)
    in_place = replace(gpu, record=replace(record, abilities=Ability.STORES_IN_PLACE))
    return _Gemm("plain_gemm", in_place, gemm), _Attention("plain_attention", gpu, attention)


@dataclass(frozen=True)
class _Fallback:
    faster: Template

    def refusal(self, program: Program) -> str | None:
        """Else a tiling rule that only this template could meet would make a GEMM a hundred times slower."""
        return "it belongs on the tensor cores" if self.faster.refusal(program) is None else None


@dataclass(frozen=True)
class _Gemm(_Fallback, PortableGemm):
    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        choose("k", request.k, (TILE_K,), (), f"a float32 tile's K is {TILE_K}")
        return [self.schedule(rows, columns, TILE_K) for rows, columns in _tiles(program, request, _ROWS)]


@dataclass(frozen=True)
class _Attention(_Fallback, PortableAttention):
    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        choose("k", request.k, (_KEYS,), (), f"float32 attention takes {_KEYS} keys at a time")
        tiles = _tiles(program, request, _ROWS[:3])
        return [self.schedule(row=rows, column=columns, key=_KEYS, depth=TILE_K) for rows, columns in tiles]


def _tiles(program: Program, request: TileRequest, rows: tuple[int, ...]) -> list[tuple[int, int]]:
    check_inner(request, dict.fromkeys("mnk", (4,)), "a float32 thread works on vectors of 4")
    choose("buffers", request.buffers, (2,), (), "a float32 tile has one buffer in shared memory and one in registers")
    light = is_light(program, "store")
    heights = not_wasteful(rows if light else rows[:3], program.extent("row"))
    widths = not_wasteful(_COLUMNS if light else _COLUMNS[:1], program.extent("column"))
    return list(
        product(
            choose("m", request.m, rows, heights, f"a float32 tile has one of {rows} rows"),
            choose("n", request.n, _COLUMNS, widths, f"a float32 tile has one of {_COLUMNS} columns"),
        )
    )
