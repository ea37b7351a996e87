"""The record of templates/ascend/vector.cpp.j2: maps, reductions, softmax and norms in the unified buffer."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from buildsys.ir.block import Kernel
from buildsys.ir.symbolic import Symbol, bounds, coordinate, evaluate
from buildsys.ir.target import TileRequest, TilingError
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.generic import row_reductions, task_count
from buildsys.passes.block.whole_tiles.abilities import missing_ability
from buildsys.passes.block.whole_tiles.vector import VectorLowering
from buildsys.targets.ascend.chips import Chip
from buildsys.targets.ascend.tasks import Work, first_that_fits, make_core_kernel

# One repeat of a vector instruction covers this many floats, and an instruction has at most 255 repeats.
_REPEAT = 64
_MOST_ROWS = 255
_WIDEST_TILE = 4096


@dataclass(frozen=True)
class VectorTemplate:
    chip: Chip
    name: str = "vector"
    kind: Kind = "generic"

    def refusal(self, program: Program) -> str | None:
        return missing_ability(program)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        if request.vec:
            rows, columns = request.vec
            if columns % _REPEAT or rows > _MOST_ROWS:
                nearest = [min(rows, _MOST_ROWS), max(1, round(columns / _REPEAT)) * _REPEAT]
                raise TilingError(
                    f"vec takes up to {_MOST_ROWS} rows and a multiple of {_REPEAT} columns; the nearest is {nearest}"
                )
            shapes = [(rows, columns)]
        else:
            widest = min(_WIDEST_TILE, -(-max(1, bounds(program.extent("column"))[1]) // _REPEAT) * _REPEAT)
            most = min(2 * _WIDEST_TILE // widest, bounds(program.extent("row"))[1])
            shapes = [(rows, widest) for rows in (64, 32, 16, 8, 4, 2, 1) if rows <= max(most, 1)]
            shapes += [(1, columns) for columns in (2048, 1024, 512, 256, 128, 64) if columns < widest]
        options = {"buffers": request.buffers or 2}
        candidates = (Schedule(self.name, {"row": rows, "column": columns}, options) for rows, columns in shapes)
        return [first_that_fits(candidates, partial(_work, program), self.chip)]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        """Unmeasured: it only counts tasks."""
        return float(evaluate(task_count(program, schedule), sizes))

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        return make_core_kernel(program, schedule, name, _work(program, schedule), self.chip, 2 * self.chip.cube_cores)


def _work(program: Program, schedule: Schedule) -> Work:
    count, rows, columns = task_count(program, schedule), schedule.tile["row"], schedule.tile["column"]
    task = coordinate("task", count)
    across = 1 if row_reductions(program) else schedule.tiles_along(program, "column")
    return Work(
        task, count, VectorLowering(program, rows, columns, task // across * rows).lower(task % across * columns)
    )
