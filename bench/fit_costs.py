"""Fits the constants of Hopper's GEMM cost model to measured times, and gives its error on unseen families.

`python -m bench.zoo --kernel-times FILE` measures the times. This needs no GPU.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click
import numpy as np
from scipy.optimize import least_squares

from bench import ROOT
from bench.kernel_times import Gemm, read_rows
from buildsys.targets.cuda.chips import CHIPS
from buildsys.targets.cuda.gemm_cost import Constants, microseconds

_FOLDS = 5
_OUTLIER = 0.15  # A larger error counts less: a kernel on a parallel branch can seem to add almost nothing.


def log_errors(constants: Constants, timed: Sequence[tuple[float, Gemm]]) -> np.ndarray:
    return np.log([microseconds(CHIPS["sm_90a"], *gemm, constants) / time for time, gemm in timed])


def fit(timed: Sequence[tuple[float, Gemm]]) -> Constants:
    """Starts from the shipped constants, and keeps near them those that the times say little about."""

    def scaled(logs: np.ndarray) -> Constants:
        return Constants(*(np.exp(logs) * Constants()).tolist())

    def residuals(logs: np.ndarray) -> np.ndarray:
        return np.concatenate([log_errors(scaled(logs), timed), logs / 2])

    start = np.zeros(len(Constants()))
    return scaled(least_squares(residuals, start, loss="soft_l1", f_scale=_OUTLIER, ftol=1e-3).x)


def summary(errors: np.ndarray) -> str:
    median, worst = np.expm1(np.percentile(np.abs(errors), (50, 90)))
    return f"median error {median:.0%}, 90th percentile {worst:.0%}, bias {np.expm1(np.median(errors)):+.0%}"


@click.command(help=__doc__)
@click.argument("times", type=Path, default=ROOT / "bench" / "gemm_times.csv")
def main(times: Path) -> None:
    rows = [row for row in read_rows(times) if row[1] > 0]
    families = sorted({family for family, _, _ in rows})

    def of(names: Sequence[str]) -> list[tuple[float, Gemm]]:
        return [(time, gemm) for family, time, gemm in rows if family in names]

    print(f"{len(rows)} GEMMs of {len(families)} families")
    print("The shipped constants:", summary(log_errors(Constants(), of(families))))
    folds = [families[first::_FOLDS] for first in range(_FOLDS)]
    unseen = [log_errors(fit(of([each for each in families if each not in fold])), of(fold)) for fold in folds]
    print("Fitted, on the families that each fit left out:", summary(np.concatenate(unseen)))
    fitted = fit(of(families))
    print("Fitted to all:", summary(log_errors(fitted, of(families))))
    for name, shipped, value in zip(Constants._fields, Constants(), fitted, strict=True):
        print(f"  {name}: {value:.3g}, shipped {shipped:g}")


if __name__ == "__main__":
    main()
