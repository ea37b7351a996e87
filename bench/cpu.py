"""Times recipes' CPU bundles beside ONNX Runtime, with the same threads and inputs, after comparing their outputs."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import buildsys_runtime
import click
import onnxruntime

from bench import ROOT
from bench.method import OURS, Result, checked_error, interleave, report
from buildsys import BuildError
from buildsys.bundle.writer import write_bundle
from buildsys.commands.samples import generate_sample
from buildsys.frontend import fetch_model, import_model
from buildsys.pipeline import compile_graph
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.lock import lock_path, pinned_model, read_lock
from buildsys.recipe.options import TargetOptions

PEER = "onnxruntime"
SECONDS_A_ROUND = 0.4
SECONDS_TO_SETTLE = 0.2


def milliseconds(run: Callable[[], object]) -> float:
    time.sleep(SECONDS_TO_SETTLE)  # The other contender's threads spin for a while after its last run.
    run()
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS_A_ROUND:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def measure(path: Path, batch: int | None, threads: int, cpu_level: str | None, rounds: int) -> Result:
    recipe = load_recipe(path)
    model_file = fetch_model(pinned_model(recipe.model, read_lock(lock_path(path))))
    graph = import_model(model_file, recipe.interface)
    sizes = dict(graph.dimensions)
    if batch and graph.inputs[0].shape[0] in sizes:
        sizes[graph.inputs[0].shape[0]] = batch
    sample = generate_sample(graph, sizes)
    options = next((each for each in recipe.targets if each.arch == "cpu"), TargetOptions())
    with tempfile.TemporaryDirectory() as folder:
        write_bundle(Path(folder, "bundle"), [compile_graph(graph, replace(options, precision=None))])
        model = buildsys_runtime.load(Path(folder, "bundle"), threads=threads, cpu_level=cpu_level)

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(model_file, settings, providers=["CPUExecutionProvider"])
    names = [output.name for output in model.outputs]
    runs = {OURS: partial(model.run, sample.inputs), PEER: partial(session.run, names, sample.inputs)}

    result = Result(f"{path.stem} ({sample.label})", model.manifest["targets"][model.target]["launches"])
    try:
        pairs = zip(runs[OURS]().values(), runs[PEER](), strict=True)
        result.errors[OURS] = max(checked_error(ours, theirs, 1e-4) for ours, theirs in pairs)
    except ValueError as error:
        result.failures[OURS] = str(error)
        del runs[OURS]
    result.rounds = interleave({name: partial(milliseconds, run) for name, run in runs.items()}, rounds)
    return result


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "this CPU")


@click.command(help=__doc__)
@click.argument("recipes", type=Path, nargs=-1)
@click.option("--batch", type=click.IntRange(1), help="The first input's first extent.  [default: the typical one]")
@click.option("--threads", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), show_default=True)
@click.option("--cpu-level", type=click.Choice(["avx512", "avx2", "baseline"]), help="Caps the bundle, not the peer.")
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
def main(recipes: tuple[Path, ...], batch: int | None, threads: int, cpu_level: str | None, rounds: int) -> None:
    try:
        results = [
            measure(path, batch, threads, cpu_level, rounds) for path in recipes or sorted(ROOT.glob("recipes/*.yaml"))
        ]
    except (BuildError, buildsys_runtime.Error) as error:
        raise click.ClickException(str(error)) from None
    title = f"{processor_name()}, {threads} threads, ONNX Runtime {onnxruntime.__version__}, median of {rounds} rounds"
    sys.exit(0 if report(title, results, [PEER]) else 1)


if __name__ == "__main__":
    main()
