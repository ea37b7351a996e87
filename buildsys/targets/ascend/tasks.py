"""What the cube and the vector template share: the loop over a core's tasks, and fitting tiles to the chip."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from buildsys.ir.block import DefineIndex, Dispatch, For, Function, Kernel, Record, Statement
from buildsys.ir.symbolic import Index, Symbol, ceil_divide, coordinate, minimum
from buildsys.ir.target import TilingError
from buildsys.ir.tile import Program, Schedule
from buildsys.passes.block import whole_tiles
from buildsys.passes.block.kernel import make_kernel
from buildsys.targets.ascend.chips import Chip


@dataclass(frozen=True)
class CoreRecord(Record):
    chip: str


@dataclass(frozen=True)
class Work:
    """`body` does the task numbered `task`."""

    task: Symbol
    count: Index
    body: Sequence[Statement]

    def on_core(self, core: Symbol, cores: int) -> list[Statement]:
        """The loop is IR rather than template text, so that buffering and flags reach from one task into the next."""
        turn = coordinate("turn", ceil_divide(self.count, cores))
        body = (DefineIndex(self.task, turn * cores + core), *self.body)
        return [For(turn, ceil_divide(self.count - core, cores), "serial", body)]


def first_that_fits(schedules: Iterable[Schedule], work: Callable[[Schedule], Work], chip: Chip) -> Schedule:
    problem = "no tile is small enough"
    for schedule in schedules:
        body = work(schedule).on_core(coordinate("core", 2), 2)
        needed = whole_tiles.footprint(whole_tiles.place_tiles(body, chip.machine, schedule.options["buffers"])[1])
        overfull = [level for level, size in needed.items() if size > chip.machine.levels[level].bytes]
        if not overfull:
            return replace(schedule, footprint=needed)
        level, tile = overfull[0], " x ".join(map(str, schedule.tile.values()))
        room, buffers = chip.machine.levels[level].bytes, schedule.options["buffers"]
        problem = (
            f"a tile of {tile} with {buffers} buffers needs {needed[level]} bytes of {level}, which has {room}; "
            f"the nearest legal tile is {-(-needed[level] // room)} times smaller"
        )
    raise TilingError(problem)


def make_core_kernel(program: Program, schedule: Schedule, name: str, work: Work, chip: Chip, cores: int) -> Kernel:
    core = coordinate("core", cores)
    body = whole_tiles.finish(work.on_core(core, cores), chip.machine, schedule.options["buffers"])
    functions = [Function("run_core", (core,), (), body)]
    record = CoreRecord(f"ascend/{schedule.template}.cpp.j2", chip.name)
    return make_kernel(program, schedule, name, record, functions, Dispatch(minimum(work.count, cores)))
