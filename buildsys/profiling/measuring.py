"""Traces runs, and works out each launch's time from where and when its tasks ran."""

from __future__ import annotations

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import buildsys_runtime
import numpy as np
from buildsys_runtime.timing.runs import Runs

from buildsys.bundle.reader import read_sources
from buildsys.cache.jobs import run_jobs
from buildsys.errors import BuildError
from buildsys.ir.operations import Array
from buildsys.profiling.limits import Limits
from buildsys.running.opening import open_bundle
from buildsys.system.scratch import temporary_folder
from buildsys.targets.cuda.backend import CudaBackend

_FIRST_CAPACITY = 1 << 16
_MOST_TASKS = 1 << 23
_MOST_TRACES = 64
_MOST_TEXT_LANES = 8
_PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")


@dataclass(frozen=True)
class Cost:
    microseconds: float
    operations: int
    bytes: int


@dataclass
class Profile:
    """`tasks` has a row of launch, lane, start and end for each task of one run, in nanoseconds from its start."""

    tasks: Array
    lanes: list[str]
    method: str
    kernels: list[str | None]
    launches: dict[int, Cost]
    limits: Limits | None = None

    def hold_against(self, limits: Limits) -> None:
        self.limits = limits

    @property
    def nanoseconds(self) -> int:
        return int(self.tasks[:, 3].max(initial=1))

    @property
    def summary(self) -> str:
        text = f"The run took {self.nanoseconds / 1e3:.1f} us"
        if self.limits is None:
            return f"{text} of emulated time, which is no measurement."
        rates = f"{self.limits.operations / 1e3:.0f} GFLOP/s and {self.limits.bytes / 1e3:.1f} GB/s"
        return f"{text}. The limits are what a large GEMM and a large copy reach here: {rates}."

    def share(self, cost: Cost) -> str:
        """Of whichever limit is nearer. Data that stays in a cache can pass the limit of memory."""
        if self.limits is None or not cost.microseconds:
            return "-"
        least, name = max(
            (cost.operations / self.limits.operations, "compute"), (cost.bytes / self.limits.bytes, "memory")
        )
        return f"{least / cost.microseconds:4.0%} {name}"

    def by_kernel(self) -> dict[str, tuple[list[int], Cost]]:
        """Each kernel's launches and their sum, the slowest first."""
        numbers: dict[str, list[int]] = {}
        for number in self.launches:
            numbers.setdefault(self.kernels[number] or "", []).append(number)
        sums = {
            kernel: (each, Cost(*map(sum, zip(*(vars(self.launches[n]).values() for n in each), strict=True))))
            for kernel, each in numbers.items()
        }
        return dict(sorted(sums.items(), key=lambda item: -item[1][1].microseconds))

    def busy(self, slices: int) -> Iterator[tuple[str, Array]]:
        """The share of each slice in which a lane had a task. Many lanes are shown a few together."""
        moments = (np.arange(slices * 16) + 0.5) * self.nanoseconds / (slices * 16)
        together = -(-len(self.lanes) // _MOST_TEXT_LANES)
        for first in range(0, len(self.lanes), together):
            names, shares = self.lanes[first : first + together], []
            for lane in range(first, first + len(names)):
                starts, ends = np.sort(self.tasks[self.tasks[:, 1] == lane, 2:], axis=0).T
                shares.append(np.searchsorted(starts, moments) > np.searchsorted(ends, moments))
            label = names[0] + f" to {names[-1].split()[-1]}" * (len(names) > 1)
            yield label, np.mean(shares, axis=0).reshape(slices, 16).mean(axis=1)

    def for_page(self) -> dict[str, Any]:
        launches = {
            number: {"kernel": self.kernels[number], "microseconds": cost.microseconds, "share": self.share(cost)}
            for number, cost in self.launches.items()
        }
        return {"method": self.method, "lanes": self.lanes, "tasks": self.bars().ravel().tolist(), "launches": launches}

    def bars(self) -> Array:
        """The tasks, with a launch's that follow closely in one lane joined, so that a page or a viewer stays quick."""
        tasks = self.tasks[np.lexsort((self.tasks[:, 2], self.tasks[:, 0], self.tasks[:, 1]))]
        if len(tasks) <= _FIRST_CAPACITY:
            return tasks
        gaps = tasks[1:, 2] - tasks[:-1, 3]
        is_apart = (tasks[1:, :2] != tasks[:-1, :2]).any(axis=1) | (gaps > self.nanoseconds // _FIRST_CAPACITY)
        firsts = np.flatnonzero([True, *is_apart])
        return np.column_stack((tasks[firsts, :3], np.maximum.reduceat(tasks[:, 3], firsts)))


def open_traced(bundle: Path, emulate: bool, target: str | None, **options: Any) -> buildsys_runtime.Model:
    """CUDA kernels are compiled again from the bundle's sources, so that those that ship pay nothing for this."""
    if emulate:
        return open_bundle(bundle, target, emulate=True, traced=True, **options)
    model = open_bundle(bundle, target, **options)
    if not model.target.startswith("cuda"):
        return model
    with model, temporary_folder() as folder:
        name, sources = model.target, read_sources(bundle, model.target)
        cubins = CudaBackend(name.partition(":")[2]).compile_traced(sources, run_jobs)
        for entry in (model.manifest, *model.manifest.get("entries", {}).values()):
            for file in (Path(folder, each["file"]) for each in _modules(entry["targets"][name])):
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(cubins[file.name])
        model.close()
        return open_bundle(bundle, name, module_folder=folder, **options)


def _modules(target: dict[str, Any]) -> Iterator[dict[str, str]]:
    for module in target["modules"]:
        path = f"{target['folder']}/modules/{module['file']}"
        if Path(path).is_absolute() or ".." in path:
            raise BuildError("the bundle is damaged: it names a file outside itself")
        yield {"file": path}


def profile_runs(runs: Runs, seconds: float, emulated: bool) -> Profile:
    family = runs.model.target.partition(":")[0]
    traces = list(_traces(runs, seconds)) if family != "ascend" or emulated else []
    if family == "vulkan" and (len(traces[0]) or not any(runs.context.kernels())):
        names, method = ["queue"], "From the device's timestamp after each launch"
    elif family in ("cpu", "cuda") or emulated:
        lanes = int(max(each[:, 1].max(initial=0) for each in traces)) + 1
        noun = "thread" if family == "cpu" else "multiprocessor"
        names, method = [f"{noun} {n}" for n in range(lanes)], f"A lane for each {noun}, from timestamps taken there"
        if emulated and family == "ascend":
            names, method = list(_PIPES), "The pipes of each launch's first core: modelled, not measured"
        elif emulated:
            method = "The emulator's order of blocks: not measured"
    else:
        traces, names = list(_launch_by_launch(runs, seconds)), ["queue"]
        method = "This device has no timestamps: each launch was submitted, waited for and timed by the host"
    kernels = runs.context.kernels()
    times = np.median([own_times(each, len(kernels)) for each in traces], axis=0)
    typical = sorted(traces, key=lambda tasks: tasks[:, 3].max(initial=0))[len(traces) // 2]
    launches = {n: Cost(float(times[n]) / 1e3, *runs.context.work(n)) for n in map(int, np.unique(typical[:, 0]))}
    kernels = [name or step["kernels"][-1] for name, step in zip(kernels, runs.steps, strict=True)]
    return Profile(typical, names, method, kernels, launches)


def _traces(runs: Runs, seconds: float) -> Iterator[Array]:
    capacity, end = _FIRST_CAPACITY, None
    for _ in range(_MOST_TRACES):
        tasks, needed = runs.ready().trace(capacity)
        if needed > _MOST_TASKS:
            raise BuildError(f"the run has {needed} tasks, and a profile holds {_MOST_TASKS}; use smaller inputs")
        if needed > capacity:
            capacity = needed
        elif end is None and seconds:  # The first run faults its memory in.
            end = time.perf_counter() + seconds
        else:
            tasks[:, 2:] -= tasks[:, 2].min() if len(tasks) else 0
            yield tasks.copy()
            if time.perf_counter() > (end or 0) or not len(tasks):  # Without timestamps, every trace is empty.
                return


def _launch_by_launch(runs: Runs, seconds: float) -> Iterator[Array]:
    context = runs.ready()
    context.submit()
    context.wait()
    numbers, end = [n for n, kernel in enumerate(context.kernels()) if kernel], time.perf_counter() + seconds
    for _ in range(_MOST_TRACES):
        moments = [time.perf_counter_ns()]
        for number in numbers:
            context.submit(number)
            context.wait()
            moments.append(time.perf_counter_ns())
        edges = np.array(moments) - moments[0]
        yield np.column_stack((numbers, np.zeros(len(numbers)), edges[:-1], edges[1:])).astype(np.int64)
        if time.perf_counter() > end:
            return


def own_times(tasks: Array, launches: int) -> Array:
    """A launch's time is by how much it lengthens the run, since it may start early and wait for the one before it."""
    if not len(tasks):
        return np.zeros(launches)
    by_end = tasks[np.argsort(tasks[:, 3], kind="stable")]
    added = by_end[:, 3] - np.append(0, by_end[:-1, 3])
    return np.bincount(by_end[:, 0], added, launches)
