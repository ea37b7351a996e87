"""Measures the time that each GEMM adds to a model on a GPU, and writes it with all that the cost model is told."""

from __future__ import annotations

import csv
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import buildsys_runtime

from buildsys.passes.dump import Dump
from buildsys.passes.execute.plan import kernel_name
from buildsys.passes.order import lower_to_tiles
from buildsys.passes.tile.schedule import typical_sizes, typical_variant
from buildsys.pipeline import LockedEntry
from buildsys.recipe.loader import load_recipe
from buildsys.targets import find_target
from buildsys.targets.cuda.gemm_cost import Facts, Work
from buildsys.targets.cuda.gemm_shape import GemmShape
from buildsys.targets.cuda.warpgroup_gemm import shape_of, work_of

_REPLAYS = 5
_EXTENTS = ("batch", "rows", "columns", "depth")

Gemm = tuple[Work, GemmShape]


def gemms_of(recipe: Path) -> dict[str, Gemm]:
    """By kernel, for those that run at one size and have their launches to themselves."""
    entry = LockedEntry(load_recipe(recipe).entries[0], None)
    options = entry.recipe.targets[0]
    tiles = lower_to_tiles(entry.read(), find_target(options.arch), options, Dump(None, ""))
    found: dict[str, set[Gemm]] = defaultdict(set)
    for group in tiles.groups:
        schedule = typical_variant(group, tiles).schedule
        if schedule.template == "warpgroup_gemm" and not group.siblings:
            work = work_of(group.program, typical_sizes(group, tiles))
            found[kernel_name(group, schedule)].add((work, shape_of(group.program, schedule).as_fp16()))
    return {name: each.pop() for name, each in found.items() if len(each) == 1}


def added_microseconds(context: buildsys_runtime.Context) -> dict[str, float]:
    """By kernel, the median time from the end of the kernel before it to its own end, within the model's graph."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_REPLAYS):
            context.submit()
        context.wait()
    times = defaultdict(list)
    for (before, _), (end, name) in pairwise(sorted((each.time_range.end, each.name) for each in profile.events())):
        times[name].append(end - before)
    return {name: statistics.median(each) for name, each in times.items()}


def append_rows(path: Path, family: str, gemms: dict[str, Gemm], times: dict[str, float]) -> None:
    with path.open("a", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        for name in (each for each in gemms if each in times):
            work, shape = gemms[name]
            row = {name: getattr(work, name) for name in _EXTENTS} | asdict(work.facts)
            row |= {f"tile_{key}": value for key, value in asdict(shape).items()}
            if not file.tell():
                writer.writerow(["family", "microseconds", *row])
            writer.writerow([family, f"{times[name]:.2f}", *map(int, row.values())])


def read_rows(path: Path) -> Iterable[tuple[str, float, Gemm]]:
    """Each GEMM's family and microseconds."""

    def record(kind: Any, row: dict[str, str], prefix: str = "") -> Any:
        return kind(*(int(row[prefix + each.name]) for each in fields(kind)))

    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            work = Work(*(int(row[name]) for name in _EXTENTS), record(Facts, row))
            yield row["family"], float(row["microseconds"]), (work, record(GemmShape, row, "tile_"))
