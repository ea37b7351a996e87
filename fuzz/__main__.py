"""`python -m fuzz`."""

from __future__ import annotations

import multiprocessing
import os
import secrets
import shutil
import signal
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported.
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # The jobs fill the cores.

import click
import numpy as np

from buildsys.ir.operations import Array
from fuzz.devices import lavapipe
from fuzz.shrink import shrink
from fuzz.trials import TARGETS, draw_trial
from fuzz.worker import examine


def try_seed(family: str, seed: int, timeout: float, attempts: int, output: Path) -> tuple[Counter[str], str | None]:
    """What was counted, and the account of a finding."""
    trial = draw_trial(family, seed)
    outcome = examine(trial, timeout)
    if not outcome.fault:
        return outcome.counts, None
    trial, outcome = shrink(trial, outcome, partial(examine, timeout=timeout), attempts)
    folder = output / f"{family}-{seed}"
    shutil.rmtree(folder, ignore_errors=True)
    replay = f"buildsys verify {trial.write(folder)}" + " --emulate" * outcome.stage.is_emulated
    if len(trial.runs) > 1 and outcome.stage.run is not None:
        replay += "".join(f" --input {folder}/input{number}.npz" for number in range(outcome.stage.run + 1))
    lines = [
        f"{family} seed {seed}: {outcome.fault}: {outcome.detail}",
        f"nodes: {' '.join(node.operator for node in trial.graph.nodes)}",
        f"inputs: {'; '.join(_described(*each) for each in trial.runs[outcome.stage.run or 0].inputs.items())}",
        f"settings: {dict(trial.target) | dict(trial.load_options)}",
        f"replay: {replay}",
    ]
    (folder / "finding.txt").write_text("\n".join(lines) + "\n")
    return Counter([f"FAILED: {outcome.fault}"]), "\n  ".join(lines)


def _described(name: str, array: Array) -> str:
    extremes = np.unique(array[~((np.abs(array) > 1e-6) & (np.abs(array) < 1e4))])[:4]
    return f"{name} {list(array.shape)}" + "".join(f" with {each:g}" for each in extremes)


@click.command(context_settings={"show_default": True})
@click.option("--target", "families", type=click.Choice(list(TARGETS)), multiple=True, help="[default: all]")
@click.option("--count", type=click.IntRange(1), default=100, help="Graphs for each target.")
@click.option("--seed", type=click.IntRange(0), help="Of the first graph; the others follow it.  [default: fresh]")
@click.option("--jobs", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), help="Graphs tried at once.")
@click.option("--timeout", type=click.FloatRange(0, min_open=True), default=120, help="Seconds that a run may take.")
@click.option("--shrink", "attempts", type=click.IntRange(0), default=60, help="Builds spent on shrinking a finding.")
@click.option("--output", type=Path, default="build/fuzz", help="Where each finding gets a folder.")
def main(
    families: tuple[str, ...], count: int, seed: int | None, jobs: int, timeout: float, attempts: int, output: Path
) -> None:
    """Compare bundles of random graphs with a reference. The status is 1 if there is a finding."""
    seed = secrets.randbelow(10**9) if seed is None else seed
    counts = {family: Counter[str]() for family in families or TARGETS}
    if "vulkan" in counts and not os.environ.get("BUILDSYS_TEST_GPU"):
        if not (driver := lavapipe()):
            raise click.UsageError(
                "Vulkan needs `make lavapipe` or mesa-vulkan-drivers, or a GPU and BUILDSYS_TEST_GPU=1"
            )
        os.environ["VK_ICD_FILENAMES"] = str(driver)
    os.environ.setdefault("BUILDSYS_JOBS", str(max(1, 2 * len(os.sched_getaffinity(0)) // jobs)))
    click.echo(f"Seeds {seed} to {seed + count - 1} on {', '.join(counts)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the workers end, and the counts are printed
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("fork"))
    try:
        futures = {
            pool.submit(try_seed, family, each, timeout, attempts, output): family
            for each in range(seed, seed + count)
            for family in counts
        }
        for done, future in enumerate(as_completed(futures), 1):
            counted, finding = future.result()
            counts[futures[future]].update(counted, graphs=1)
            if finding:
                click.echo(finding)
            if done % 50 == 0:
                click.echo(f"{done} of {len(futures)} graphs")
    finally:
        pool.shutdown(cancel_futures=True)
        for family, counted in counts.items():
            click.echo("\n".join([family, *(f"{number:>13,}  {name}" for name, number in sorted(counted.items()))]))
    sys.exit(any(name.startswith("FAILED") for counted in counts.values() for name in counted))


if __name__ == "__main__":
    main()
