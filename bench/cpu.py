"""Times recipes' CPU bundles beside ONNX Runtime and OpenVINO, with equal threads and inputs, after checking them."""

from __future__ import annotations

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import buildsys_runtime
import click
import numpy as np
import onnxruntime

from bench import ROOT, cpu_peers
from bench.method import OURS, Result, interleave, report
from buildsys import BuildError
from buildsys.bundle.writer import write_bundle
from buildsys.commands.comparison import coarsest_type, compare
from buildsys.commands.profiling.limits import measure_limits
from buildsys.commands.samples import generate_sample
from buildsys.frontend import fetch_model, import_model
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import evaluate, product
from buildsys.ir.tensor import Contract
from buildsys.pipeline import compile_graph
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.lock import lock_path, pinned_model, read_lock
from buildsys.recipe.options import Recipe, TargetOptions

PEER, OPENVINO, INT8 = "onnxruntime", "openvino", "int8"
SECONDS_A_ROUND = 0.2
SECONDS_TO_SETTLE = 0.2
CALIBRATION_SAMPLES = 2


@dataclass
class CpuResult(Result):
    operations: int = 0  # of the model's products, as they are defined
    mebibytes: dict[str, float] = field(default_factory=dict)
    int8_verdict: str = ""


def milliseconds(run: Callable[[], object]) -> float:
    time.sleep(SECONDS_TO_SETTLE)  # The other contender's threads spin for a while after its last run.
    times: list[float] = []
    while sum(times) < SECONDS_A_ROUND:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times) * 1e3


@cache
def peak_probe() -> Callable[[ctypes.c_long], float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")
        subprocess.run(["cc", *flags, ROOT / "bench" / "peak.c", "-o", f"{folder}/peak.so"], check=True)
        probe = ctypes.CDLL(f"{folder}/peak.so").multiply_and_add
    probe.restype = ctypes.c_double
    return probe


def peak_operations(threads: int) -> float:
    """In a microsecond; the best of 15 tries."""
    probe, rates = peak_probe(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(15):
            start = time.perf_counter()
            done = sum(pool.map(probe, [ctypes.c_long(20_000_000)] * threads))
            rates.append(done / (time.perf_counter() - start) / 1e6)
    return max(rates)


def measure(
    recipe: Recipe, batches: tuple[int, ...], threads: int, cpu_level: str | None, rounds: int, int8: bool, folder: Path
) -> list[CpuResult]:
    model_file = fetch_model(pinned_model(recipe.model, read_lock(lock_path(recipe.path))))
    graph = import_model(model_file, recipe.interface)
    options = replace(next((each for each in recipe.targets if each.arch == "cpu"), TargetOptions()), precision=None)
    builds, precision = {OURS: options}, coarsest_type(graph, None)
    if int8 and precision is DType.FLOAT32:
        for seed in range(1, CALIBRATION_SAMPLES + 1):  # The timed inputs have seed 0.
            np.savez(folder / f"{seed}.npz", **generate_sample(graph, graph.dimensions, seed).inputs)
        builds[INT8] = replace(options, precision=DType.INT8, samples=(folder,))
    executables = {name: compile_graph(graph, each) for name, each in builds.items()}
    for name, executable in executables.items():
        write_bundle(folder / name, [executable])
    loaders = {name: partial(cpu_peers.load_bundle, folder / name, cpu_level=cpu_level) for name in builds}
    loaders[PEER] = partial(cpu_peers.load_onnxruntime, model_file)
    if cpu_peers.HAS_OPENVINO and precision is DType.FLOAT32:
        loaders[OPENVINO] = partial(cpu_peers.load_openvino, model_file)

    results, leading = [], graph.inputs[0].shape[0]
    for sizes in [{**graph.dimensions, leading: each} for each in batches] if leading in graph.dimensions else [{}]:
        sample = generate_sample(graph, sizes or graph.dimensions)
        result = CpuResult(f"{recipe.path.stem} ({sample.label})", len(executables[OURS].plan.launches))
        products = (node.output.size * product(node.extents) for node in graph.nodes if isinstance(node, Contract))
        result.operations = 2 * sum(evaluate(each, sizes or graph.dimensions) for each in products)
        loads = {name: partial(load, sample.inputs, list(graph.outputs), threads) for name, load in loaders.items()}
        result.mebibytes = {name: cpu_peers.peak_mebibytes(load) for name, load in loads.items()}
        runs = {name: load() for name, load in loads.items()}
        expected = runs[PEER]()
        for name in [each for each in runs if each != PEER]:
            pairs = zip(runs[name](), expected, strict=True)
            verdicts = (compare(*pair, DType.INT8 if name == INT8 else precision) for pair in pairs)
            worst = max(verdicts, key=lambda each: (not each.agrees, each.error))
            result.errors[name] = worst.error
            if name == INT8:  # It is meant to differ, so the table says by how much.
                result.int8_verdict = worst.text
            elif not worst.agrees:
                result.failures[name] = f"wrong output: {worst.text}"
                del runs[name]
        result.rounds = interleave({name: partial(milliseconds, run) for name, run in runs.items()}, rounds)
        results.append(result)
    return results


def report_the_rest(results: list[CpuResult], peak: float) -> None:
    for result in (each for each in results if OURS in each.rounds):
        memory = ", ".join(f"{name} {size:.0f}" for name, size in result.mebibytes.items())
        share = result.operations / result.median(OURS) / 1e3 / peak
        print(f"{result.case}: {share:.0%} of the peak; MiB: {memory}")
        if INT8 in result.rounds:
            speed_up = result.median(OURS) / result.median(INT8)
            print(f"  int8: {result.median(INT8):.1f} ms, {speed_up:.2f} times as fast; {result.int8_verdict}")


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "this CPU")


@click.command(help=__doc__)
@click.argument("paths", type=Path, nargs=-1, metavar="[RECIPES]...")
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=(1, 8), show_default=True)
@click.option("--threads", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), show_default=True)
@click.option("--cpu-level", type=click.Choice(["avx512", "avx2", "baseline"]), help="Caps the bundle, not the peers.")
@click.option("--rounds", type=click.IntRange(1), default=15, show_default=True)
@click.option("--int8", is_flag=True, help="Also time a bundle that is calibrated on generated inputs.")
def main(
    paths: tuple[Path, ...], batches: tuple[int, ...], threads: int, cpu_level: str | None, rounds: int, int8: bool
) -> None:
    results: list[CpuResult] = []
    try:
        peak = peak_operations(threads)
        large = max(measure_limits("cpu", "model", {"threads": threads}).operations for _ in range(3))
        for recipe in map(load_recipe, paths or sorted(ROOT.glob("recipes/*.yaml"))):
            if recipe.interface.state:
                print(f"Skipped {recipe.path.name}, which keeps state: bench.decoding times that.")
                continue
            with tempfile.TemporaryDirectory() as folder:
                results += measure(recipe, batches, threads, cpu_level, rounds, int8, Path(folder))
            peak = max(peak, peak_operations(threads))
    except (BuildError, buildsys_runtime.Error) as error:
        raise click.ClickException(str(error)) from None
    peers = [PEER, *[OPENVINO] * any(OPENVINO in each.mebibytes for each in results)]
    other = (
        f"OpenVINO {cpu_peers.openvino.__version__}" if cpu_peers.HAS_OPENVINO else "no OpenVINO (the extra `bench`)"
    )
    title = f"{processor_name()}, {threads} threads, ONNX Runtime {onnxruntime.__version__}, {other}, {rounds} rounds"
    succeeded = report(title, results, peers)
    print(f"Multiply-adds alone reach {peak / 1e3:.0f} GFLOP/s, and a large product {large / peak:.0%} of that.")
    report_the_rest(results, peak)
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
