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
from typing import Any

import buildsys_runtime
import click
import numpy as np
import onnx
import onnxruntime

from bench import ROOT, cpu_peers
from bench.method import OURS, Result, interleave, report
from buildsys import BuildError
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import fetch_model, import_model
from buildsys.frontend.model_reader import TEXT_SUFFIX, read_model
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import evaluate, product
from buildsys.ir.tensor import Contract
from buildsys.lock.file import lock_path, pinned_model, read_lock
from buildsys.pipeline import compile_graph
from buildsys.profiling.limits import large_gemm
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import Recipe, TargetOptions
from buildsys.running.comparison import coarsest_type, compare
from buildsys.running.samples import generate_sample
from buildsys.targets.cpu.machine import ARCHITECTURES

PEER, OPENVINO, INT8, BF16, OPENVINO_BF16 = "onnxruntime", "openvino", "int8", "bf16", "openvino bf16"
# These are meant to differ from fp32, so the report says by how much.
ROUNDED = {INT8: DType.INT8, BF16: DType.BFLOAT16, OPENVINO_BF16: DType.BFLOAT16}
LEVELS = [level.name for level in ARCHITECTURES["cpu"].levels]
SECONDS_A_ROUND = 0.2
SECONDS_TO_SETTLE = 0.2
CALIBRATION_SAMPLES = 2


@dataclass
class CpuResult(Result):
    operations: int = 0  # of the model's GEMMs, as they are defined
    mebibytes: dict[str, float] = field(default_factory=dict)
    verdicts: dict[str, str] = field(default_factory=dict)
    device: str = ""


@dataclass(frozen=True)
class Settings:
    batches: tuple[int, ...]
    threads: int
    cpu_level: str | None
    rounds: int
    int8: bool
    bf16: bool
    memory: bool


def milliseconds(run: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> float:
    time.sleep(SECONDS_TO_SETTLE)  # The other contender's threads spin for a while after its last run.
    times: list[float] = []
    while sum(times) < SECONDS_A_ROUND:
        start = clock()
        run()
        times.append(clock() - start)
    return statistics.median(times[1:] or times) * 1e3


@cache
def peak_probe() -> Callable[[ctypes.c_long], float]:
    with tempfile.TemporaryDirectory() as folder:
        flags = ("-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC")
        subprocess.run(["cc", *flags, ROOT / "bench" / "peak.c", "-o", f"{folder}/peak.so"], check=True)
        probe = ctypes.CDLL(f"{folder}/peak.so").multiply_and_add
    probe.restype = ctypes.c_double
    return probe


def peak_operations(threads: int, tries: int = 15) -> float:
    """In a microsecond; the best of the tries."""
    probe, rates = peak_probe(), []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(tries):
            start = time.perf_counter()
            done = sum(pool.map(probe, [ctypes.c_long(20_000_000)] * threads))
            rates.append(done / (time.perf_counter() - start) / 1e6)
    return max(rates)


def peak_and_large_gemm(threads: int, rounds: int) -> tuple[list[float], list[float]]:
    """Each one's operations in a microsecond, round by round. A round has the best of three tries of each."""
    with large_gemm("cpu", DType.FLOAT32, {"threads": threads}) as measure_gemm:
        rates = interleave({"peak": partial(peak_operations, threads, 3), "product": measure_gemm}, rounds)
    return rates["peak"], rates["product"]


def measure(recipe: Recipe, settings: Settings, folder: Path) -> list[CpuResult]:
    model_file = fetch_model(pinned_model(recipe.model, read_lock(lock_path(recipe.path))))
    graph = import_model(model_file, recipe.interface)
    options = replace(next((each for each in recipe.targets if each.arch == "cpu"), TargetOptions()), precision=None)
    builds, precision = {OURS: options}, coarsest_type(graph, None)
    if settings.bf16 and precision is DType.FLOAT32:
        builds[BF16] = replace(options, precision=DType.BFLOAT16)
    if settings.int8 and precision is DType.FLOAT32:
        for seed in range(1, CALIBRATION_SAMPLES + 1):  # The timed inputs have seed 0.
            np.savez(folder / f"{seed}.npz", **generate_sample(graph, graph.dimensions, seed).inputs)
        builds[INT8] = replace(options, precision=DType.INT8, samples=(folder,))
    for name, each in builds.items():
        write_bundle(folder / name, [compile_graph(graph, each)])
    loaders = {name: partial(cpu_peers.load_bundle, folder / name, cpu_level=settings.cpu_level) for name in builds}
    if model_file.suffix == TEXT_SUFFIX:
        onnx.save(read_model(model_file), model_file := folder / "model.onnx")  # The peers read no text.
    loaders[PEER] = partial(cpu_peers.load_onnxruntime, model_file)
    if cpu_peers.HAS_OPENVINO and precision is DType.FLOAT32:
        loaders[OPENVINO] = partial(cpu_peers.load_openvino, model_file)
        if settings.bf16 and cpu_peers.openvino_has_bf16():
            loaders[OPENVINO_BF16] = partial(cpu_peers.load_openvino, model_file, precision="bf16")
    with buildsys_runtime.load(folder / OURS, cpu_level=settings.cpu_level) as model:
        device, launches = model.device, model.manifest["targets"]["cpu"]["launches"]

    results, leading, batches, threads = [], graph.inputs[0].shape[0], settings.batches, settings.threads
    for sizes in [{**graph.dimensions, leading: each} for each in batches] if leading in graph.dimensions else [{}]:
        sample = generate_sample(graph, sizes or graph.dimensions)
        result = CpuResult(f"{recipe.path.stem} ({sample.label})", launches, device=device)
        products = (node.output.size * product(node.extents) for node in graph.nodes if isinstance(node, Contract))
        result.operations = 2 * sum(evaluate(each, sizes or graph.dimensions) for each in products)
        loads = {name: partial(load, sample.inputs, list(graph.outputs), threads) for name, load in loaders.items()}
        result.mebibytes = {name: cpu_peers.peak_mebibytes(load) for name, load in loads.items() if settings.memory}
        runs = {name: load() for name, load in loads.items()}
        expected = runs[PEER]()
        for name in [each for each in runs if each != PEER]:
            pairs = zip(runs[name](), expected, strict=True)
            verdicts = (compare(*pair, ROUNDED.get(name, precision)) for pair in pairs)
            worst = max(verdicts, key=lambda each: (not each.agrees, each.error))
            result.errors[name] = worst.error
            if name in ROUNDED:
                result.verdicts[name] = worst.text
            elif not worst.agrees:
                result.failures[name] = f"wrong output: {worst.text}"
                del runs[name]
        clock = time.process_time if threads == 1 else time.perf_counter  # Other processes disturb the first less.
        result.rounds = interleave(
            {name: partial(milliseconds, run, clock) for name, run in runs.items()}, settings.rounds
        )
        results.append(result)
    return results


def report_the_rest(results: list[CpuResult], peak: float) -> None:
    for result in (each for each in results if OURS in each.rounds):
        memory = ", ".join(f"{name} {size:.0f}" for name, size in result.mebibytes.items())
        share = result.operations / result.median(OURS) / 1e3 / peak
        print(f"{result.case}: {share:.0%} of the peak on {result.device}" + f"; MiB: {memory}" * bool(memory))
        for name, verdict in result.verdicts.items():
            ratios = (
                f"{result.median(other) / result.median(name):.2f} times as fast as {other}"
                for other in (OURS, OPENVINO_BF16)[: 1 + (name == BF16)]
                if other in result.rounds
            )
            print(f"  {name}: {result.median(name):.2f} ms, {', '.join(ratios)}; {verdict}")


def processor_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), "this CPU")


@click.command(help=__doc__)
@click.argument("paths", type=Path, nargs=-1, metavar="[RECIPES]...")
@click.option("--batch", "batches", type=click.IntRange(1), multiple=True, default=(1, 8), show_default=True)
@click.option("--threads", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), show_default=True)
@click.option("--cpu-level", type=click.Choice(LEVELS), help="Caps the bundle, not the peers.")
@click.option("--rounds", type=click.IntRange(1), default=15, show_default=True)
@click.option("--int8", is_flag=True, help="Also time a bundle that is calibrated on generated inputs.")
@click.option("--bf16", is_flag=True, help="Also time a bundle in bf16, and OpenVINO's bf16 if the processor has it.")
@click.option("--memory/--no-memory", default=True, help="Measure each contender's memory, in a fresh process.")
def main(paths: tuple[Path, ...], **options: Any) -> None:
    settings = Settings(**options)
    threads, rounds = settings.threads, settings.rounds
    results: list[CpuResult] = []
    try:
        peaks, products = peak_and_large_gemm(threads, rounds)
        peak = max(peaks)
        for recipe in map(load_recipe, paths or sorted(ROOT.glob("recipes/*.yaml"))):
            if recipe.interface.state:
                print(f"Skipped {recipe.path.name}, which keeps state: bench.decoding times that.")
                continue
            if any(each.interface.task for each in recipe.entries):
                print(f"Skipped {recipe.path.name}, which has a task: bench.generation and bench.encoding time those.")
                continue
            with tempfile.TemporaryDirectory() as folder:
                results += measure(recipe, settings, Path(folder))
            peak = max(peak, peak_operations(threads))
    except (BuildError, buildsys_runtime.Error) as error:
        raise click.ClickException(str(error)) from None
    peers = [PEER, *[OPENVINO] * any(OPENVINO in each.errors for each in results)]
    other = (
        f"OpenVINO {cpu_peers.openvino.__version__}" if cpu_peers.HAS_OPENVINO else "no OpenVINO (the extra `bench`)"
    )
    title = f"{processor_name()}, {threads} threads, ONNX Runtime {onnxruntime.__version__}, {other}, {rounds} rounds"
    succeeded = report(title, results, peers)
    median, best = (each(products) / each(peaks) for each in (statistics.median, max))
    print(f"Multiply-adds alone reach {peak / 1e3:.0f} GFLOP/s.")
    print(f"A large GEMM has {median:.0%} of their speed by the median rounds, and {best:.0%} by the best.")
    report_the_rest(results, peak)
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
