"""Times greedy decoding with SmolLM2 on the CPU, beside ONNX Runtime with its own cache handed back to it."""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import numpy as np
import onnxruntime

from bench import ROOT
from bench.cpu import PEER, SECONDS_TO_SETTLE, processor_name
from bench.method import OURS, Result, interleave, report
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import fetch_model, import_model
from buildsys.pipeline import compile_graph
from buildsys.profiling.measuring import own_times
from buildsys.recipe.loader import load_recipe

_LONGEST_RUN = 512
_TIMED_TOKENS, _PROFILED_TOKENS = 64, 25
_MOST_TASKS = 1 << 16


def decode(run: Any, prompt: list[int]) -> Iterator[int]:
    seen, waiting = 0, prompt
    while True:
        tokens, waiting = waiting[:_LONGEST_RUN], waiting[_LONGEST_RUN:]
        logits = run(
            {"input_ids": np.array([tokens]), "position_ids": np.arange(seen, seen := seen + len(tokens))[None]}
        )
        if not waiting:
            waiting = [int(logits[0, -1].argmax())]
            yield waiting[0]


def with_cache(session: onnxruntime.InferenceSession) -> Any:
    """Its outputs are bound as its next inputs, so that they are not copied."""
    names = [each.name for each in session.get_inputs()[2:]]
    empty = [np.zeros((1, each.shape[1], 0, each.shape[3]), np.float32) for each in session.get_inputs()[2:]]
    cache = list(map(onnxruntime.OrtValue.ortvalue_from_numpy, empty))

    def run(inputs: dict[str, Any]) -> Any:
        given = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in inputs.items()}
        logits, *cache[:] = session.run_with_ort_values(None, given | dict(zip(names, cache, strict=True)))
        return logits.numpy()

    return run


def milliseconds_a_token(tokens: Iterator[int], count: int, made: list[int]) -> float:
    time.sleep(SECONDS_TO_SETTLE)
    moments = [time.perf_counter()]
    for token in islice(tokens, count):
        made.append(token)
        moments.append(time.perf_counter())
    return statistics.median(np.diff(moments)) * 1e3


def attention_and_the_rest(context: buildsys_runtime.Context, position: int) -> tuple[float, float]:
    """The milliseconds of one more step, from the times of its tasks."""
    context.bind({"input_ids": np.array([[1000]]), "position_ids": np.array([[position]])})
    tasks, _ = context.trace(_MOST_TASKS)
    tasks[:, 2:] -= tasks[:, 2].min()
    kernels = context.kernels()
    times = own_times(tasks, len(kernels)) / 1e6
    attention = sum(each for each, name in zip(times, kernels, strict=True) if (name or "").startswith("attention"))
    return attention, times.sum() - attention


def report_profiles(contexts: dict[int, buildsys_runtime.Context]) -> None:
    """The lengths take turns, so that a change in the machine's speed is not taken for growth."""
    steps = [
        [attention_and_the_rest(context, length + _TIMED_TOKENS + step) for length, context in contexts.items()]
        for step in range(_PROFILED_TOKENS)
    ]
    print(f"From the profile, medians of {_PROFILED_TOKENS} more tokens:")
    for length, (attention, rest) in zip(contexts, np.median(steps, axis=0), strict=True):
        print(f"  {length} cached: attention {attention:.2f} ms, all else {rest:.2f} ms")


@click.command(help=__doc__)
@click.argument("cached", type=click.IntRange(1, 8000), nargs=-1)
@click.option("--threads", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), show_default=True)
@click.option("--stitch", type=click.Choice(["graph", "persistent"]), default="graph", show_default=True)
def main(cached: tuple[int, ...], threads: int, stitch: str) -> None:
    recipe = load_recipe(ROOT / "recipes" / "smollm2.yaml")
    file = fetch_model(recipe.model)
    with tempfile.TemporaryDirectory() as folder:
        options = replace(recipe.targets[0], stitch=stitch)
        write_bundle(Path(folder, "bundle"), [compile_graph(import_model(file, recipe.interface), options)])
        model = buildsys_runtime.load(Path(folder, "bundle"), threads=threads)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session, results = onnxruntime.InferenceSession(file, settings), []
    contexts = {}
    for length in cached or (128, 512, 2048):
        context = contexts[length] = model.context()
        prompt = np.random.default_rng(0).integers(1000, 20000, length).tolist()
        decoders = {
            OURS: decode(lambda x, c=context: c.run(x)["logits"], prompt),
            PEER: decode(with_cache(session), prompt),
        }
        made = {name: [next(tokens)] for name, tokens in decoders.items()}
        timers = {name: lambda n=name, d=decoders, m=made: milliseconds_a_token(d[n], 8, m[n]) for name in decoders}
        result = Result(f"{length} cached", model.manifest["targets"]["cpu"]["launches"], rounds=interleave(timers, 7))
        if made[OURS] != made[PEER]:
            result.failures[OURS] = f"its tokens are {made[OURS]}, not {made[PEER]}"
        results.append(result)
    title = (
        f"{processor_name()}, {threads} threads, ONNX Runtime {onnxruntime.__version__}, {_TIMED_TOKENS} tokens each"
    )
    succeeded = report(title, results, [PEER])
    if stitch == "graph":
        report_profiles(contexts)
    sys.exit(0 if succeeded else 1)


if __name__ == "__main__":
    main()
