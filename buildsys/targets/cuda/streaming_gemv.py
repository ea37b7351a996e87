"""The record of the product of very few rows whose weights the copy engine streams. Each core gets an equal share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from buildsys.ir import tile
from buildsys.ir.block import Kernel
from buildsys.ir.indexing import strides_of
from buildsys.ir.symbolic import Symbol, bounds, substitute
from buildsys.ir.target import TileRequest
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, parameter_buffers
from buildsys.targets.cuda.chips import WARP, Chip
from buildsys.targets.cuda.fetches import epilogue_loads, lower_with_fetches
from buildsys.targets.cuda.gemv import Gemv, run_lanes
from buildsys.targets.cuda.generic import small_constants
from buildsys.targets.cuda.stream import READING_THREADS, USUAL_CHUNK, Needs, with_stream
from buildsys.targets.cuda.tiles import ceiling, extents_at, grid, not_wasteful

_ROWS = (1, 2)
_TEAM_WARPS = (1, 2, 4, 8)
_TEAM_COLUMNS = (1, 2, 4, 8)
# Runs of the left operand that a thread holds: teams grow until it is the first, and it may never exceed the second.
_USUAL_RUNS, _MOST_RUNS = 4, 8


@dataclass(frozen=True)
class StreamingGemv:
    chip: Chip
    name: str = "streaming_gemv"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        if refusal := Gemv(self.chip).refusal(program):
            return refusal
        if not program.operand_type.is_float or _pitch(program) is None:
            return "its right operand is not packed floating-point weights"
        return None if _steps(program, _TEAM_WARPS[-1]) <= _MOST_RUNS else "its left operand does not fit in registers"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        """None for a rule that sizes a tile: those are the sizes of the matrix templates."""
        if request != TileRequest(split_k=request.split_k):
            return []
        found = []
        for rows in not_wasteful(_ROWS, program.extent("row")):
            warps = next((w for w in _TEAM_WARPS if _steps(program, w) * rows <= _USUAL_RUNS), _TEAM_WARPS[-1])
            if _steps(program, warps) * rows > _MOST_RUNS:
                continue
            width = bounds(program.extent("column"))[1]
            cores = max(1, self.chip.cores // bounds(program.extent("batch"))[1])
            turns = ceiling(width, cores * (READING_THREADS // rows))  # A thread stores at most one result.
            for columns in dict.fromkeys(ceiling(width, cores * each) for each in (turns, 2 * turns)):
                sizes = {"row": rows, "column": columns, "depth": warps * WARP * run_lanes(program)}
                found.append(Schedule(self.name, sizes, {}, {"shared": 4 * warps * rows * columns}))
        return found

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        (rows, columns, _), extent = schedule.tile.values(), extents_at(program, sizes)
        tasks = extent("batch") * ceiling(extent("row"), rows) * ceiling(extent("column"), columns)
        task_bytes = columns * extent("depth") * program.operand_type.bytes
        # One core cannot take much more than twice its share of the memory's bandwidth.
        reading = task_bytes * max(tasks, self.chip.cores / 2) / self.chip.bytes_per_microsecond
        return 1.1 + reading + 0.1 * rows * ceiling(tasks, self.chip.cores)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        (rows, columns, depth), lanes = schedule.tile.values(), run_lanes(program)
        warps, weights, pitch = depth // lanes // WARP, program.plain_load("right"), _pitch(program)
        assert weights and pitch
        teams, column_bytes = READING_THREADS // WARP // warps, pitch * program.operand_type.bytes
        useful = not_wasteful(_TEAM_COLUMNS, ceiling(columns, teams))
        team_columns = max((each for each in useful if teams * each * column_bytes <= USUAL_CHUNK), default=1)
        chunk = teams * team_columns
        needs = Needs(READING_THREADS, schedule.footprint["shared"], chunk * column_bytes, ceiling(columns, chunk))
        tasks, corner = grid(program, rows, columns)
        dispatch, values = with_stream(needs, tasks, self.chip)
        ahead = epilogue_loads(program)
        fetches, functions = lower_with_fetches(program, "store", 1, ahead, [1] * len(ahead))
        values |= {
            "constants": {
                "THREADS": READING_THREADS,
                "ROWS": rows,
                "COLUMNS": columns,
                "LANES": lanes,
                "STEPS": _steps(program, warps),
                "TEAM_WARPS": warps,
                "TEAM_COLUMNS": team_columns,
                "PITCH": pitch,
            },
            "operand_type": program.operand_type,
            "corner": corner,
            "weights": parameter_buffers(program)[weights.parameter].name,
            "column_start": substitute(weights.offset, {program.axes["depth"].symbol: 0}),
            "fetches": fetches,
            "small_constants": small_constants(program),
        }
        functions.append(lower_hook(program, "left", lanes, dtype=program.operand_type))
        return make_kernel(program, name, "cuda/streaming_gemv.cu.jinja", functions, dispatch, values)


def _steps(program: Program, warps: int) -> int:
    return ceiling(bounds(program.extent("depth"))[1], warps * WARP * run_lanes(program))


def _pitch(program: Program) -> int | None:
    """How far apart the columns of packed weights lie. Packing fills the gap with zeros."""
    load = program.plain_load("right")
    if program.panel != 1 or not isinstance(load, tile.Load) or load.type is not program.operand_type:
        return None
    affine = strides_of(load.offset, [program.axes[axis].symbol for axis in ("column", "depth")])
    pitch, step = affine[0] if affine else (None, None)
    return pitch if isinstance(pitch, int) and pitch > 0 and step == 1 else None
