"""Times whole runs against each other, as a busy server would see them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

_Name = TypeVar("_Name")

_SETTLING_ROUNDS = 2
_ROUNDS = 10
_SAMPLE_SECONDS = 0.02


def take_turns(timers: Mapping[_Name, Callable[[int], float]]) -> dict[_Name, list[float]]:
    """Each round's microseconds. A timer gives the seconds of one run out of so many, after as many that it drops.

    A device at its power limit slows down as it goes, so the first rounds are dropped, and every other is reversed.
    """
    repeats = max(1, round(_SAMPLE_SECONDS / min(timer(2) for timer in timers.values())))
    times: dict[_Name, list[float]] = {name: [] for name in timers}
    for number in range(_SETTLING_ROUNDS + _ROUNDS):
        for name in reversed(times) if number % 2 else times:
            times[name].append(timers[name](repeats) * 1e6)
    return {name: each[_SETTLING_ROUNDS:] for name, each in times.items()}


def is_steadily_faster(challenger: Sequence[float], holder: Sequence[float], least_gain: float = 1) -> bool:
    """In four rounds out of five, and by `least_gain` in the median one."""
    gains = sorted(theirs / ours for ours, theirs in zip(challenger, holder, strict=True))
    return gains[len(gains) // 5] > 1 and statistics.median(gains) > least_gain
