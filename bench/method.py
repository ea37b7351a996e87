"""What both benchmarks do alike: check first, time in interleaved rounds, and show every result."""

from __future__ import annotations

import math
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import numpy.typing as npt
from rich.console import Console
from rich.table import Table

OURS = "buildsys"


@dataclass
class Result:
    case: str
    launches: int = 0
    errors: dict[str, float] = field(default_factory=dict)  # by contender, relative to the largest reference value
    rounds: dict[str, list[float]] = field(default_factory=dict)  # by contender, in milliseconds
    failures: dict[str, str] = field(default_factory=dict)  # by contender

    def median(self, contender: str) -> float:
        return statistics.median(self.rounds[contender])

    @contextmanager
    def recording_failure(self, contender: str) -> Iterator[None]:
        try:
            yield
        except Exception:
            self.failures[contender] = traceback.format_exc(limit=-2, chain=False)[-3500:]


def cosine_of(output: npt.ArrayLike, reference: npt.ArrayLike) -> float:
    actual, expected = np.asarray(output, np.float64), np.asarray(reference, np.float64)
    return float((actual * expected).sum() / math.sqrt((actual**2).sum() * (expected**2).sum()))


def checked_error(output: npt.ArrayLike, reference: npt.ArrayLike, tolerance: float, least: float = 0.9999) -> float:
    """The largest error over the largest reference value. Raises if it is past `tolerance`, or the cosine is low."""
    actual, expected = np.asarray(output, np.float64), np.asarray(reference, np.float64)
    if actual.shape != expected.shape:
        raise ValueError(f"wrong output: its shape is {actual.shape}, not {expected.shape}")
    error = float(np.abs(actual - expected).max() / np.abs(expected).max())
    cosine = cosine_of(actual, expected)
    if not (error <= tolerance and cosine >= least):
        raise ValueError(f"wrong output: error {error:.1e} of the largest value, cosine {cosine:.6f}")
    return error


def interleave(timers: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Calls each timer once a round, each round starting with another, after a round that is thrown away."""
    names = list(timers)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds + 1):
        for position in range(len(names)):
            name = names[(turn + position) % len(names)]
            times[name].append(timers[name]())
    return {name: values[1:] for name, values in times.items()}


def report(title: str, results: Sequence[Result], peers: Sequence[str]) -> bool:
    """Prints the table, and returns whether every contender was timed in every case."""
    columns = ["launches", "error", f"{OURS} ms", "spread", *(each for p in peers for each in (f"{p} ms", "speed-up"))]
    table = Table("case", box=None)
    for column in columns:
        table.add_column(column, justify="right")
    ratios: dict[str, list[float]] = {peer: [] for peer in peers}
    for result in results:
        ours = result.rounds.get(OURS)
        cells = [str(result.launches or "-"), f"{result.errors[OURS]:.1e}" if OURS in result.errors else "-"]
        cells += [f"{result.median(OURS):.3f}", f"{max(ours) / min(ours) - 1:.0%}"] if ours else ["failed", "-"]
        for peer in peers:
            cells.append(
                f"{result.median(peer):.3f}" if peer in result.rounds else "failed" if peer in result.failures else "-"
            )
            if ours and peer in result.rounds:
                ratios[peer].append(result.median(peer) / result.median(OURS))
            cells.append(f"{ratios[peer][-1]:.2f}" if ours and peer in result.rounds else "-")
        table.add_row(result.case, *cells)
    print(title)
    Console(width=200, markup=False).print(table)
    for peer, values in ratios.items():
        if len(values) == len(results) > 1:
            mean = math.prod(values) ** (1 / len(values))
            print(f"Speed-up over {peer}: geometric mean {mean:.2f}, least {min(values):.2f}")
    for result in results:
        for contender, reason in result.failures.items():
            print(f"\n{result.case}, {contender}: {reason}")
    return not any(result.failures for result in results)
