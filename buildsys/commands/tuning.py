"""Tunes a recipe's targets, a few groups at a time. Each winner is saved at once, so an interruption loses little."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import buildsys_runtime
import click

from buildsys.bundle.jobs import parallel_jobs
from buildsys.bundle.locking import Lock
from buildsys.bundle.writer import write_bundle
from buildsys.commands.comparison import coarsest_type, compare
from buildsys.commands.samples import generate_sample, read_sample
from buildsys.errors import BuildError
from buildsys.frontend import fetch_model, import_model
from buildsys.ir.operations import Array
from buildsys.ir.symbolic import evaluate
from buildsys.ir.tensor import Graph
from buildsys.passes.dump import Dump
from buildsys.passes.order import bound_options, lower_to_tiles
from buildsys.passes.tile.schedule import choose_schedules
from buildsys.pipeline import compile_graph, update_lock
from buildsys.progress import step
from buildsys.recipe.lock import pinned_model, tuned_schedules
from buildsys.recipe.options import Recipe, TargetOptions
from buildsys.targets import find_target, select_targets
from buildsys.tuning.devices import device_of, has_events, turn_at_the_device
from buildsys.tuning.modes import MODES, faster_mode, time_modes
from buildsys.tuning.search import Outcome, Search
from buildsys.tuning.trial import Contest, build_trial, list_contests

# The budget is checked between batches and between groups. A batch has this many kernels for each compiler job.
_KERNELS_PER_JOB = 32


class Tuning:
    def __init__(self, recipe: Recipe, budget: float, candidates: int, sample: Path | None, again: bool) -> None:
        self.recipe, self.candidates, self.sample, self.again = recipe, candidates, sample, again
        self.deadline = time.monotonic() + budget

    def run(self, wanted: str | None, verbose: bool) -> None:
        targets = self._targets(wanted)
        if Lock(self.recipe.path, frozen=False).pins is None:
            update_lock(self.recipe.path)
        pins = Lock(self.recipe.path, frozen=False).pins
        with step("Reading the model"):
            graph = import_model(
                fetch_model(pinned_model(self.recipe.model, pins, self.recipe.name)), self.recipe.interface
            )
        if graph.measured or graph.loops:
            raise BuildError("a model with loops, or with shapes from its data, cannot be tuned; give it tiling rules")
        graph = replace(graph, feedback={})  # Timing repeats one run, which state would make another each time.
        inputs = self._inputs(graph)
        for options in targets:
            name = find_target(options.arch).name
            if name.startswith("cuda") and not has_events():
                click.echo(f"{name}: timing by the host's clock; with buildsys[pycuda], short kernels are timed better")
            # A trial picks among its candidates launch by launch, which a persistent kernel does not have.
            apart = replace(options.in_separate_launches(), tuned=tuned_schedules(pins, name))
            for outcome in self._tune(graph, apart, inputs):
                Lock(self.recipe.path, frozen=False).save_winner(name, outcome.contest.key, str(outcome.winner))
                _report(name, outcome, verbose)
            if options.stitch_is_open and find_target(options.arch).persistence:
                self._choose_mode(graph, options, inputs)
        update_lock(self.recipe.path)

    def _choose_mode(self, graph: Graph, options: TargetOptions, inputs: dict[str, Array]) -> None:
        lock, name = Lock(self.recipe.path, frozen=False), find_target(options.arch).name
        winners, precision = tuned_schedules(lock.pins, name), coarsest_type(graph, options.coarsest_precision)
        if time.monotonic() >= self.deadline or ("stitch" in winners and not self.again):
            return
        with tempfile.TemporaryDirectory(prefix="buildsys-") as folder:
            bundles = {mode: Path(folder, mode) for mode in MODES}
            try:
                for mode, bundle in bundles.items():
                    write_bundle(bundle, [compile_graph(graph, replace(options, tuned=winners, stitch=mode))])
            except BuildError as error:
                click.echo(f"{name} stitch: stays a graph, because {error}")
                return
            times = time_modes(bundles, name, inputs, lambda a, b: compare(a, b, precision).agrees)
        lock.save_winner(name, "stitch", winner := faster_mode(times))
        medians = ", ".join(f"{statistics.median(each):.1f} us as {mode}" for mode, each in times.items())
        click.echo(f"{name} stitch: {winner} ({medians})")

    def _targets(self, wanted: str | None) -> list[TargetOptions]:
        """Those asked for that have a device here."""
        named = {find_target(options.arch).name: options for options in self.recipe.targets}
        asked = select_targets(named, wanted, "the recipe")
        devices = buildsys_runtime.devices()
        missing = {name: why for name in asked if isinstance(why := devices[name.partition(":")[0]], str)}
        if len(missing) == len(asked):
            raise BuildError("; ".join(f"{name} cannot be tuned here: {why}" for name, why in missing.items()))
        for name, why in missing.items():
            click.echo(f"{name}: skipped, {why}")
        return [named[name] for name in asked if name not in missing]

    def _inputs(self, graph: Graph) -> dict[str, Array]:
        if self.sample is None:
            return generate_sample(graph, graph.dimensions).inputs
        inputs = read_sample(self.sample).inputs
        for value in graph.inputs:
            typical = tuple(evaluate(extent, graph.dimensions) for extent in value.shape)
            if value.name in inputs and inputs[value.name].shape != typical:
                raise BuildError(f"{self.sample}: input {value.name!r} must have the typical shape, {list(typical)}")
        return inputs

    def _tune(self, graph: Graph, options: TargetOptions, inputs: dict[str, Array]) -> Iterator[Outcome]:
        target, winners, decided = find_target(options.arch), dict(options.tuned), set[str]()
        precision = coarsest_type(graph, options.coarsest_precision)
        tiles = lower_to_tiles(graph, target, options, Dump(None, target.name))
        options = bound_options(graph, target, options)
        while True:
            tiles = choose_schedules(tiles, target, options.tiling, winners)
            waiting = [
                contest
                for contest in list_contests(tiles, target, options, self.candidates)
                if contest.key not in decided and (self.again or winners.get(contest.key) != str(contest.candidates[0]))
            ]
            if not waiting or time.monotonic() >= self.deadline:
                break
            trial, contests = build_trial(tiles, target, options, _first_batch(waiting))
            with tempfile.TemporaryDirectory(prefix="buildsys-") as folder:
                write_bundle(Path(folder, "trial.bundle"), [trial])
                with (
                    turn_at_the_device(),
                    buildsys_runtime.load(Path(folder, "trial.bundle"), target.name) as model,
                    device_of(model) as device,
                ):
                    search = Search(device, inputs, contests, lambda a, b: compare(a, b, precision).agrees)
                    for outcome in self._decide(search, contests):
                        decided.add(outcome.contest.key)
                        winners[outcome.contest.key] = str(outcome.winner)
                        yield outcome
                    del search, device  # and with them the device's memory, before the next turn begins
        left = f"; the budget ran out with {len(waiting)} left, which the next run takes up" if waiting else ""
        click.echo(f"{target.name}: tuned {len(decided)} groups{left}")

    def _decide(self, search: Search, contests: list[Contest]) -> Iterator[Outcome]:
        for contest in (each for each in contests if time.monotonic() < self.deadline):
            try:
                yield search.decide(contest)
            except buildsys_runtime.Error as error:
                # The process cannot use the device again, and the next must not meet the same fault.
                yield Outcome(contest, contest.candidates[0], 0, ())
                raise BuildError(
                    f"the device failed while timing {contest.candidates[search.choices[contest.switch]]} "
                    f"for {contest.key}: {error}. That group keeps its schedule; tune again for the rest"
                ) from None


def _report(target: str, outcome: Outcome, verbose: bool) -> None:
    click.echo(f"{target} {outcome.contest.key}: {outcome.winner}, {outcome.saved_microseconds:.1f} us saved")
    if verbose:
        for schedule, microseconds in zip(outcome.contest.candidates, outcome.microseconds, strict=False):
            click.echo(f"{microseconds:12.1f} us with {schedule}")


def _first_batch(contests: list[Contest]) -> list[Contest]:
    return contests[: max(1, _KERNELS_PER_JOB * parallel_jobs() // max(len(each.candidates) for each in contests))]
