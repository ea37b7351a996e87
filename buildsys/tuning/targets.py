"""Tunes a recipe's targets, a few groups at a time. Each winner is saved at once, so an interruption loses little."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import buildsys_runtime
import click

from buildsys.bundle.writer import write_bundle
from buildsys.cache.jobs import parallel_jobs
from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.symbolic import evaluate
from buildsys.ir.tensor import Graph
from buildsys.lock.check import Lock
from buildsys.lock.file import tuned_schedules
from buildsys.pipeline import LockedEntry, compile_graph, update_lock
from buildsys.recipe.options import Recipe, TargetOptions
from buildsys.running.comparison import coarsest_type, compare
from buildsys.running.samples import generate_sample, read_sample
from buildsys.system.scratch import temporary_folder
from buildsys.targets import find_target, select_targets
from buildsys.tuning.devices import has_events
from buildsys.tuning.modes import MODES, faster_mode, runs_to_typical_state, time_bundles
from buildsys.tuning.search import Outcome, Search
from buildsys.tuning.session import Session
from buildsys.tuning.trial import Contest
from buildsys.tuning.turns import is_steadily_faster

# The budget is checked between batches and between groups. A batch has this many kernels for each compiler job.
_KERNELS_PER_JOB = 32


class Tuning:
    def __init__(self, recipe: Recipe, budget: float, candidates: int, sample: Path | None, again: bool) -> None:
        self.recipe, self.candidates, self.sample, self.again = recipe, candidates, sample, again
        self.deadline = time.monotonic() + budget
        # It stands among the winners until they have been timed together, so that an interruption cannot skip that.
        self.mark = f"whole model {recipe.name}".strip()

    def run(self, wanted: str | None, verbose: bool) -> None:
        if self.recipe.interface.task == "generate":
            click.echo("`task: generate` is not tuned: its steps take every size, and the tuner times only one")
            return
        targets = self._targets(wanted)
        if Lock(self.recipe.path, frozen=False).pins is None:
            update_lock(self.recipe.path)
        entry = LockedEntry(self.recipe, Lock(self.recipe.path, frozen=False).pins)
        graph = with_state = entry.read()
        if graph.measured or graph.loops:
            raise BuildError(
                "a model with loops (If, Loop, Scan or a recurrent layer), or with shapes from its data, "
                "cannot be tuned; give it tiling rules"
            )
        graph = replace(graph, feedback={})  # Timing repeats one run, which state would make another each time.
        inputs = self._inputs(graph, with_state.feedback.values())
        for options in map(entry.options, targets):
            name = (target := find_target(options.arch)).name
            if not (options.stitch_is_open or target.takes_winners(options.stitch)):
                click.echo(f"{name}: skipped, since its persistent kernel keeps the cost model's schedules")
                continue
            if name.startswith("cuda") and not has_events():
                click.echo(f"{name}: timing by the host's clock; with buildsys[pycuda], short kernels are timed better")
            session = Session(graph, options, inputs, partial(_agreement_at, graph))
            for outcome in self._tune(session):
                self._save(session, {outcome.contest.key: str(outcome.winner), self.mark: "unchecked"})
                _report(name, outcome, verbose)
            if self.mark in session.winners:
                self._check_whole(session)
            if options.stitch_is_open and session.target.persistence:
                self._choose_mode(with_state, options, session)
        update_lock(self.recipe.path)

    def _save(self, session: Session, changes: Mapping[str, str | None]) -> None:
        lock = Lock(self.recipe.path, frozen=False)
        lock.save_winners(session.target.name, changes)
        session.winners = tuned_schedules(lock.pins, session.target.name)

    def _check_whole(self, session: Session) -> None:
        """Winners are found one at a time and in short bursts. Together, and kept busy, they must still be faster."""
        dropped = session.changed()
        if dropped:
            times = session.time_whole()
            report = ", ".join(f"{statistics.median(each):.1f} us {name}" for name, each in times.items())
            if "tuned" in times and is_steadily_faster(times["tuned"], times["untuned"]):
                dropped = {}
            else:
                why = "that is no steady gain" if "tuned" in times else "the tuned one's results differ"
                report += f"; {why}, so the cost model's choices stay"
            click.echo(f"{session.target.name} whole model: {report}")
        self._save(session, {**dropped, self.mark: None})

    def _choose_mode(self, graph: Graph, options: TargetOptions, session: Session) -> None:
        name, winners = session.target.name, session.winners
        if time.monotonic() >= self.deadline or ("stitch" in winners and not self.again):
            return
        with temporary_folder() as folder:
            bundles = {mode: Path(folder, mode) for mode in MODES}
            try:
                for mode, bundle in bundles.items():
                    write_bundle(bundle, [compile_graph(graph, replace(options, tuned=winners, stitch=mode))])
            except BuildError as error:
                click.echo(f"{name} stitch: stays a graph, because {error}")
                return
            inputs = {key: array for key, array in session.inputs.items() if key not in graph.feedback.values()}
            times = time_bundles(bundles, name, inputs, session.agrees, runs_to_typical_state(graph))
        self._save(session, {"stitch": (winner := faster_mode(times))})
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

    def _inputs(self, graph: Graph, state: Collection[str]) -> dict[str, Array]:
        """The state is generated, since no file of inputs has it."""
        generated = generate_sample(graph, graph.dimensions).inputs if self.sample is None or state else {}
        if self.sample is None:
            return generated
        inputs = {name: generated[name] for name in state} | read_sample(self.sample, graph).inputs
        for value in graph.inputs:
            typical = tuple(evaluate(extent, graph.dimensions) for extent in value.shape)
            if value.name not in inputs:
                raise BuildError(f"{self.sample}: the input {value.name!r} is missing")
            if inputs[value.name].shape != typical:
                raise BuildError(f"{self.sample}: input {value.name!r} must have the typical shape, {list(typical)}")
        return inputs

    def _tune(self, session: Session) -> Iterator[Outcome]:
        decided: set[str] = set()
        while True:
            waiting = [
                each
                for each in session.contests(self.candidates)
                if each.key not in decided and (self.again or session.winners.get(each.key) != str(each.candidates[0]))
            ]
            if not waiting or time.monotonic() >= self.deadline:
                break
            if built := session.build(_first_batch(waiting)):
                with session.searching(*built) as search:
                    for outcome in self._decide(search, built[1]):
                        decided.add(outcome.contest.key)
                        yield outcome
        fate = "which keep any winner that they had" if self.again else "which the next run takes up"
        left = f"; the budget ran out with {len(waiting)} left, {fate}" if waiting else ""
        click.echo(f"{session.target.name}: tuned {len(decided)} groups{left}")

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


def _agreement_at(graph: Graph, precision: DType | None) -> Callable[[Array, Array], bool]:
    coarsest = coarsest_type(graph, precision)
    return lambda actual, expected: compare(actual, expected, coarsest).agrees


def _report(target: str, outcome: Outcome, verbose: bool) -> None:
    click.echo(f"{target} {outcome.contest.key}: {outcome.winner}, {outcome.saved_microseconds:.1f} us saved")
    if verbose:
        for schedule, microseconds in zip(outcome.contest.candidates, outcome.microseconds, strict=False):
            click.echo(f"{microseconds:12.1f} us with {schedule}")


def _first_batch(contests: list[Contest]) -> list[Contest]:
    return contests[: max(1, _KERNELS_PER_JOB * parallel_jobs() // max(len(each.candidates) for each in contests))]
