"""A bundle that holds every candidate schedule of a model, so that switching between them needs no build.

Each tuned group gets one more input, whose length the guards of its variants test. The runtime knows nothing of tuning.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from buildsys.cache.jobs import job_pool, run_jobs
from buildsys.errors import BuildError, Refused
from buildsys.ir.block import Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Executable
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Symbol, evaluate
from buildsys.ir.target import Target, TileRequest
from buildsys.ir.tile import Group, Schedule, TileGraph, Variant
from buildsys.passes.execute.arena import plan_arena
from buildsys.passes.execute.plan import choices_behind, kernel_name, list_launches, lower_kernels
from buildsys.passes.tile.schedule import candidate_schedules, choice_key, ruling_of, tuning_key, typical_sizes
from buildsys.progress import step
from buildsys.recipe.options import TargetOptions

# A launch's time depends on how it overlaps with its neighbours and on what they leave in the caches, so it is timed by
# running the whole model. Only where that would take too long is it timed beside its predecessor alone.
_LONG_RUN_MICROSECONDS = 10_000
# A candidate that the cost model puts this far behind its favourite is not worth compiling.
_HOPELESS_RATIO = 2


@dataclass(frozen=True)
class Contest:
    """The candidates for one structure of group. The first is what a build would use now."""

    key: str
    group: Group
    launches: tuple[int, ...]
    candidates: tuple[Schedule, ...]
    modelled_microseconds: float
    switch: str  # the input whose length is the number of the candidate to run
    is_timed_apart: bool = False


def list_contests(tiles: TileGraph, target: Target, options: TargetOptions, most: int) -> list[Contest]:
    """One for each structure that no tiling rule decides, those that take most of a run first."""
    launches: dict[str, list[int]] = {}
    for number, group in enumerate(tiles.groups):
        if ruling_of(group, options.tiling) is None:
            launches.setdefault(tuning_key(group, tiles), []).append(number)
    contests: list[Contest] = []
    for key, numbers in launches.items():
        group = tiles.groups[numbers[0]]
        program, sizes = group.program, typical_sizes(group, tiles)
        current = next(each.schedule for each in group.variants if evaluate(each.guard, sizes) >= 0)
        schedules = candidate_schedules(program, target, TileRequest())
        schedules = [each for each in schedules if choice_key(group, each) not in options.refused] or schedules
        costs = [target.template(each.template).cost(program, each, sizes) for each in schedules]
        ranked = sorted(zip(costs, schedules, strict=True), key=lambda pair: pair[0])
        others = [each for cost, each in ranked if each != current and cost <= _HOPELESS_RATIO * min(costs)]
        switch = f"buildsys.switch{len(contests)}"
        contests.append(Contest(key, group, tuple(numbers), (current, *others[: most - 1]), min(costs), switch))
    is_long_run = sum(map(_share, contests)) > _LONG_RUN_MICROSECONDS
    return [replace(each, is_timed_apart=is_long_run) for each in sorted(contests, key=_share, reverse=True)]


def build_trial(
    tiles: TileGraph, target: Target, options: TargetOptions, contests: Sequence[Contest]
) -> tuple[Executable, list[Contest]]:
    """Also returns the contests, less the candidates that failed to compile. `Refused` gives choices' keys."""
    kernels = lower_kernels(_with_switches(tiles, contests), target)
    sources = target.backend.render(list(kernels.values()))
    broken = _uncompilable(kernels, sources, target, options)
    contests = [
        replace(
            contest,
            candidates=tuple(
                each
                for number, each in enumerate(contest.candidates)
                if number == 0 or all(kernel_name(tiles.groups[n], each) not in broken for n in contest.launches)
            ),
        )
        for contest in contests
    ]
    # Launches that are timed apart run again and again, so none may overwrite another's input.
    reuse = not any(contest.is_timed_apart for contest in contests)
    plan = plan_arena(list_launches(_with_switches(tiles, contests), kernels), reuse)
    kernels = {call.kernel: kernels[call.kernel] for launch in plan.launches for call in launch.calls}
    try:
        compiled = target.backend.compile(list(kernels.values()), sources, options.compiler, run_jobs)
    except Refused as error:
        raise Refused(str(error), choices_behind(_with_switches(tiles, contests), error.culprits)) from None
    precision = str(options.precision or "model")
    trial = Executable(
        target.name, precision, options.stitch, plan, kernels, sources, compiled.modules, compiled.toolchain
    )
    return trial, contests


def _share(contest: Contest) -> float:
    return contest.modelled_microseconds * len(contest.launches)


def _with_switches(tiles: TileGraph, contests: Sequence[Contest]) -> TileGraph:
    groups, source = list(tiles.groups), tiles.source
    for contest in contests:
        length = Symbol(contest.switch, 1, len(contest.candidates) + 1)
        source = replace(
            source,
            inputs=(*source.inputs, Value(contest.switch, DType.UINT8, (length,))),
            dimensions={**source.dimensions, length: 1},
        )
        variants = [Variant(number - length, each) for number, each in enumerate(contest.candidates, 1)]
        for launch in contest.launches:
            groups[launch] = replace(groups[launch], variants=(*variants, Variant(0, contest.candidates[0])))
    return TileGraph(source, tuple(groups))


def _uncompilable(
    kernels: Mapping[str, Kernel], sources: Mapping[str, str], target: Target, options: TargetOptions
) -> set[str]:
    """Compiles each kernel by itself, so that one that the compiler refuses, for a spill say, drops out alone."""

    def fails(kernel: Kernel) -> bool:
        try:
            target.backend.compile([kernel], sources, options.compiler, run_jobs)
        except BuildError as error:
            logging.getLogger("buildsys").warning("warning: left out the candidate %s: %s", kernel.name, error)
            return True
        finally:
            advance()
        return False

    with step("Compiling candidates", len(kernels)) as advance, job_pool() as pool:
        return {name for name, failed in zip(kernels, pool.map(fails, kernels.values()), strict=True) if failed}
