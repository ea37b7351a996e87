"""One target's groups and winners, from one trial bundle to the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import buildsys_runtime

from buildsys.bundle.writer import write_bundle
from buildsys.errors import Refused
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Executable
from buildsys.ir.operations import Array
from buildsys.ir.tensor import Graph
from buildsys.ir.tile import TileGraph
from buildsys.passes.dump import Dump
from buildsys.passes.execute.plan import choices_behind
from buildsys.passes.order import bound_options, lower_tiles, lower_to_tiles
from buildsys.passes.tensor.precision_in_effect import coarsest_in_effect
from buildsys.passes.tile.schedule import choose_schedules
from buildsys.pipeline import compile_lowered
from buildsys.recipe.options import TargetOptions
from buildsys.system.scratch import temporary_folder
from buildsys.targets import find_target
from buildsys.tuning.devices import device_of, turn_at_the_device
from buildsys.tuning.modes import time_bundles
from buildsys.tuning.search import Search
from buildsys.tuning.trial import Contest, build_trial, list_contests


class Session:
    def __init__(
        self,
        graph: Graph,
        options: TargetOptions,
        inputs: Mapping[str, Array],
        agreement_at: Callable[[DType | None], Callable[[Array, Array], bool]],
    ) -> None:
        self.target, self.winners = find_target(options.arch), dict(options.tuned)
        self.inputs = inputs
        # A trial picks among its candidates launch by launch, which a persistent kernel does not have.
        options = options.in_separate_launches()
        self.tiles = lower_to_tiles(graph, self.target, options, Dump(None, self.target.name))
        self.options = bound_options(graph, self.target, options)
        self.agrees = agreement_at(coarsest_in_effect(self.tiles.source, options))

    def contests(self, most: int) -> list[Contest]:
        return list_contests(self._scheduled(self.winners), self.target, self.options, most)

    def changed(self) -> dict[str, str]:
        """For each structure where the winner is another: the cost model's choice."""
        before, after = (list_contests(self._scheduled(w), self.target, self.options, 1) for w in ({}, self.winners))
        pairs = zip(before, after, strict=True)
        return {old.key: str(old.candidates[0]) for old, new in pairs if old.candidates != new.candidates}

    def build(self, contests: Sequence[Contest]) -> tuple[Executable, list[Contest]] | None:
        """None if a schedule that was in use has had to be given up, as a build would: the contests are then others."""
        try:
            return build_trial(self._scheduled(self.winners), self.target, self.options, contests)
        except Refused as error:
            self._give_up(error, map(str, error.culprits))
            return None

    def time_whole(self) -> dict[str, list[float]]:
        """Rounds of microseconds of the builds `untuned` and `tuned`; the latter only if its results agree."""
        with temporary_folder() as folder:
            bundles = {name: Path(folder, name) for name in ("untuned", "tuned")}
            for bundle, winners in zip(bundles.values(), ({}, self.winners), strict=True):
                write_bundle(bundle, [self._whole(winners)])
            return time_bundles(bundles, self.target.name, self.inputs, self.agrees)

    @contextmanager
    def searching(self, trial: Executable, contests: Sequence[Contest]) -> Iterator[Search]:
        with temporary_folder() as folder:
            write_bundle(Path(folder, "trial.bundle"), [trial])
            with (
                turn_at_the_device(),
                buildsys_runtime.load(Path(folder, "trial.bundle"), self.target.name) as model,
                device_of(model) as device,
            ):
                search = Search(device, self.inputs, contests, self.agrees)
                yield search
                search.release()

    def _scheduled(self, winners: Mapping[str, str]) -> TileGraph:
        return choose_schedules(self.tiles, self.target, self.options.tiling, winners, self.options.refused)

    def _whole(self, winners: Mapping[str, str]) -> Executable:
        while True:
            lowered = lower_tiles(self._scheduled(winners), self.target, self.options, Dump(None, ""))
            sources = self.target.backend.render(list(lowered.kernels.values()))
            try:
                return compile_lowered(lowered, sources, self.target, self.options)
            except Refused as error:
                self._give_up(error, choices_behind(lowered.tiles, error.culprits))

    def _give_up(self, error: Refused, choices: Iterable[str]) -> None:
        refused = self.options.refused.union(choices)
        if refused == self.options.refused:
            raise error
        self.options = replace(self.options, refused=refused)
