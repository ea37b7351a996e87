"""Times a trial bundle's candidates, one group at a time, with the winners so far in place."""

from __future__ import annotations

import logging
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import buildsys_runtime
import numpy as np

from buildsys.ir.operations import Array
from buildsys.ir.tile import Schedule
from buildsys.tuning.devices import Device
from buildsys.tuning.trial import Contest

_SAMPLE_SECONDS = 0.001
_FINALISTS = 3
_FINAL_ROUNDS = 5


@dataclass(frozen=True)
class Outcome:
    contest: Contest
    winner: Schedule
    saved_microseconds: float  # in one run of the model, against the contest's first candidate
    microseconds: Sequence[float]  # of each candidate's first timing, which includes other launches


class Search:
    """`agrees` says whether a candidate's outputs are near enough to those of the schedules that a build would use."""

    def __init__(
        self,
        device: Device,
        inputs: Mapping[str, Array],
        contests: Sequence[Contest],
        agrees: Callable[[Array, Array], bool],
    ) -> None:
        self.device, self.context, self.agrees = device, device.model.context(), agrees
        self.choices = {contest.switch: 0 for contest in contests}
        most = max((len(contest.candidates) for contest in contests), default=0)
        self.switches = [device.put(np.zeros(length, np.uint8)) for length in range(1, most + 2)]
        self.inputs = {name: device.put(array) for name, array in inputs.items()}
        self.reversed_inputs = {name: device.put(np.flip(array).copy()) for name, array in inputs.items()}
        self.expected = self.context.run(self._arguments(), stream=self.device.stream)
        self.outputs = {name: device.put(array) for name, array in self.expected.items()}

    def decide(self, contest: Contest) -> Outcome:
        """Times each candidate once, and then the best few in turns with the first, which they must steadily beat."""
        once = [self.microseconds(contest, number) for number in range(len(contest.candidates))]
        ranked = sorted(range(1, len(once)), key=once.__getitem__)
        savings: dict[int, list[float]] = {number: [] for number in ranked[:_FINALISTS] if once[number] < once[0]}
        for _ in range(_FINAL_ROUNDS):
            first = self.microseconds(contest, 0) if savings else 0
            for number, each in savings.items():
                each.append(first - self.microseconds(contest, number))
            savings = {number: each for number, each in savings.items() if sum(saved <= 0 for saved in each) < 2}
        steady = {0: 0.0} | {number: statistics.median(each) for number, each in savings.items()}
        fastest_first = sorted(steady, key=steady.__getitem__, reverse=True)
        best = next(number for number in fastest_first if number == 0 or self._is_sound(contest, number))
        self.choices[contest.switch] = best
        saved = steady[best] * (len(contest.launches) if contest.is_timed_apart else 1)
        return Outcome(contest, contest.candidates[best], saved, once)

    def release(self) -> None:
        """Frees its arrays, which must go before the device does."""
        del self.switches, self.inputs, self.reversed_inputs, self.outputs, self.context, self.device

    def microseconds(self, contest: Contest, candidate: int) -> float:
        self.choices[contest.switch] = candidate
        self.context.bind(self._arguments(), self.outputs, stream=self.device.stream)
        launch = contest.launches[len(contest.launches) // 2]
        timed = range(max(0, launch - 1), launch + 1) if contest.is_timed_apart else (None,)
        if not contest.is_timed_apart:
            self.context.submit()  # The first two runs capture graphs.
        # Whatever disturbs a timing makes it longer.
        rough = self._seconds(timed, 1)
        repeats = max(1, round(_SAMPLE_SECONDS / rough))
        seconds = min(rough, self._seconds(timed, repeats))
        self.device.cool_down((repeats + 4) * seconds)
        return seconds * 1e6

    def _seconds(self, launches: Sequence[int | None], repeats: int) -> float:
        def submit() -> None:
            for _ in range(repeats):
                for launch in launches:
                    self.context.submit(launch)

        self.context.submit()  # It leaves real inputs for a launch that is timed apart, and lets the host get ahead.
        return self.device.seconds(self.context, submit) / repeats

    def _is_sound(self, contest: Contest, candidate: int) -> bool:
        self.choices[contest.switch] = candidate
        # Other inputs first, or a kernel that writes nothing would pass on what earlier candidates have left.
        with suppress(buildsys_runtime.Error):
            self.context.bind(self._arguments() | self.reversed_inputs, self.outputs, stream=self.device.stream)
            self.context.submit()
            self.context.wait()
        actual = self.context.run(self._arguments(), stream=self.device.stream)
        pairs = ((actual[name], expected) for name, expected in self.expected.items())
        if all(ours.tobytes() == theirs.tobytes() or self.agrees(ours, theirs) for ours, theirs in pairs):
            return True
        schedule = contest.candidates[candidate]
        logging.getLogger("buildsys").warning("warning: left out %s for %s: its results differ", schedule, contest.key)
        return False

    def _arguments(self) -> dict[str, Any]:
        return self.inputs | {switch: self.switches[choice] for switch, choice in self.choices.items()}
