"""Products and attention in true float32, by multiply-add. They read through hooks, and so can run any program."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from buildsys.ir.block import Dispatch, Kernel, Layout
from buildsys.ir.symbolic import Symbol
from buildsys.ir.target import Template, TileRequest, choose
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.buffers import place_buffers
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.cuda.chips import Chip
from buildsys.targets.cuda.operands import is_light
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import ceiling, check_inner, extents_at, not_wasteful

# As in plain_tiles.cu.j2.
_DEPTH = 16
_PADDING = 4
_LANES = 4
_KEYS = 64
_ROWS = (16, 32, 64, 128)
_COLUMNS = (64, 128)


@dataclass(frozen=True)
class _Plain:
    chip: Chip
    faster: Template
    name: str
    kind: Kind

    def refusal(self, program: Program) -> str | None:
        """Else a tiling rule that only this template could meet would make a product a hundred times slower."""
        return "it belongs on the tensor cores" if self.faster.refusal(program) is None else None

    def _tiles(self, program: Program, request: TileRequest, rows: tuple[int, ...]) -> list[tuple[int, int]]:
        check_inner(request, dict.fromkeys("mnk", (_LANES,)), f"a float32 thread works in runs of {_LANES}")
        choose(
            "buffers", request.buffers, (2,), (), "a float32 tile has one buffer in shared memory and one in registers"
        )
        light = is_light(program, "store")
        heights = not_wasteful(rows if light else rows[:3], program.extent("row"))
        widths = not_wasteful(_COLUMNS if light else _COLUMNS[:1], program.extent("column"))
        return list(
            product(
                choose("m", request.m, rows, heights, f"a float32 tile has one of {rows} rows"),
                choose("n", request.n, _COLUMNS, widths, f"a float32 tile has one of {_COLUMNS} columns"),
            )
        )

    def _time(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int], steps: int) -> float:
        rows, columns, extent = schedule.tile["row"], schedule.tile["column"], extents_at(program, sizes)
        tasks = extent("batch") * ceiling(extent("row"), rows) * ceiling(extent("column"), columns)
        busy = _DEPTH * (rows * columns / 100 + (rows + columns) / 6)
        cycles = steps * max(ceiling(tasks, self.chip.sm_count) * busy, 600 + busy)
        return 2 + cycles / self.chip.cycles_per_microsecond

    def _kernel(
        self, program: Program, schedule: Schedule, name: str, more: Mapping[str, int], shared: Layout
    ) -> Kernel:
        rows, columns = schedule.tile["row"], schedule.tile["column"]
        threads = min(256, rows * _LANES)
        grid = tile_grid(program, schedule.tile, schedule.reuse)
        hooks = [lower_hook(program, region, _LANES) for region in program.regions]
        record = CudaRecord(
            f"cuda/{self.name}.cu.j2", constants={"ROWS": rows, "COLUMNS": columns, **more}, grid=grid, shared=shared
        )
        dispatch = Dispatch(grid.tasks, threads, schedule.footprint["shared"])
        return make_kernel(program, schedule, name, record, hooks, dispatch)


@dataclass(frozen=True)
class PlainGemm(_Plain):
    name: str = "plain_gemm"
    kind: Kind = "contract"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        choose("k", request.k, (_DEPTH,), (), f"a float32 tile is {_DEPTH} deep")
        return [
            Schedule(
                self.name,
                {"row": rows, "column": columns, "depth": _DEPTH},
                footprint={"shared": _operand_bytes(rows, columns)},
            )
            for rows, columns in self._tiles(program, request, _ROWS)
        ]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        return self._time(program, schedule, sizes, ceiling(extents_at(program, sizes)("depth"), _DEPTH) + 1)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        return self._kernel(program, schedule, name, {}, Layout())


@dataclass(frozen=True)
class PlainAttention(_Plain):
    name: str = "plain_attention"
    kind: Kind = "attention"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        choose("k", request.k, (_KEYS,), (), f"float32 attention takes {_KEYS} keys at a time")
        return [
            Schedule(
                self.name,
                {"row": rows, "column": columns, "key": _KEYS, "depth": _DEPTH},
                footprint={"shared": _attention_layout(rows, columns).bytes},
            )
            for rows, columns in self._tiles(program, request, _ROWS[:3])
        ]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        extent = extents_at(program, sizes)
        steps = ceiling(extent("key"), _KEYS) * (ceiling(extent("depth"), _DEPTH) + 1 + _KEYS // _DEPTH)
        return self._time(program, schedule, sizes, steps)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        layout = _attention_layout(schedule.tile["row"], schedule.tile["column"])
        return self._kernel(program, schedule, name, {"KEYS": _KEYS, "NAN_IS_ZERO": program.nan_rows_are_zero}, layout)


def _operand_bytes(rows: int, columns: int) -> int:
    return 4 * _DEPTH * (rows + columns + 2 * _PADDING)


def _attention_layout(rows: int, columns: int) -> Layout:
    weights, values = (4 * _KEYS * (side + _PADDING) for side in (rows, columns))
    return place_buffers(operands=_operand_bytes(rows, _KEYS), weights=weights, values=values)
