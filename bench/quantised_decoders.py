"""Times SmolLM2 on the CPU with quantised weights, and gives each contender's perplexity on Python's manual.

The contenders are recipes/smollm2.yaml in fp32 and with `weights`, and each of FILES both as a bundle and in ONNX
Runtime. FILES come from onnxruntime-genai's builder. Each time is the best of the rounds; with one thread and no
`--gguf` it is processor time, which other processes disturb less.
"""

from __future__ import annotations

import json
import os
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import buildsys_runtime
import click
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench import ROOT
from bench.cpu import SECONDS_TO_SETTLE, processor_name
from bench.embeddings import sentences
from bench.method import cosine_of, interleave
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import import_model
from buildsys.pipeline import compile_graph
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import Dimension, Interface, TargetOptions
from recipes.generate import REPOSITORY

TOPICS = ("execmodel", "exceptions", "objects", "import")
SCORED_TOKENS, PROMPT_TOKENS, DECODED_TOKENS = 256, 128, 16
_DIMS = {"batch_size": (1, 1, 1), "kv_cache_dim": (64, 64, 64), "sequence_length": (1, 512, 1)}
_DIMS |= {"past_sequence_length": (0, 2048, 128), "total_sequence_length": (1, 2560, 129)}

Step = Callable[[list[int], int], Any]  # from some tokens and the count of those before them, to logits


def feed(names: list[str], tokens: list[int], seen: int) -> dict[str, Any]:
    inputs = {"input_ids": np.array([tokens]), "position_ids": np.arange(seen, seen + len(tokens))[None]}
    inputs["attention_mask"] = np.ones((1, seen + len(tokens)), np.int64)
    return {name: each for name, each in inputs.items() if name in names}


def in_bundle(path: Path, threads: int) -> Step:
    model = buildsys_runtime.load(path, threads=threads)
    names = [each.name for each in model.inputs]

    def step(tokens: list[int], seen: int) -> Any:
        if not seen:
            model.reset()
        return model.run(feed(names, tokens, seen))["logits"][0]

    return step


def in_onnxruntime(path: Path, threads: int) -> Step:
    """Its cache is handed back to it with no copy."""
    settings, wrap = onnxruntime.SessionOptions(), onnxruntime.OrtValue.ortvalue_from_numpy
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session, cache = onnxruntime.InferenceSession(path, settings), []
    names = [each.name for each in session.get_inputs()]
    past = [each.name.replace("present", "past_key_values") for each in session.get_outputs()[1:]]

    def step(tokens: list[int], seen: int) -> Any:
        state = cache if seen else [wrap(np.zeros((1, 3, 0, 64), np.float32))] * len(past)
        given = {name: wrap(each) for name, each in feed(names, tokens, seen).items()}
        logits, *cache[:] = session.run_with_ort_values(None, given | dict(zip(past, state, strict=True)))
        return logits.numpy()[0]

    return step


def perplexity(step: Step, texts: list[list[int]]) -> float:
    surprises = []
    for tokens in texts:
        # The recipe's export gives only the last token's logits.
        logits = np.concatenate([step([token], seen) for seen, token in enumerate(tokens[:-1])])
        top = logits.max(-1)
        surprises += [*np.log(np.exp(logits - top[:, None]).sum(-1)) + top - logits[range(len(logits)), tokens[1:]]]
    return float(np.exp(np.mean(surprises)))


def milliseconds(step: Step, tokens: list[int], clock: Callable[[], float]) -> tuple[float, float]:
    """Of the prompt, and of the median token after it."""
    time.sleep(SECONDS_TO_SETTLE)
    moments = [clock()]
    for start, end in [(0, PROMPT_TOKENS), *((n, n + 1) for n in range(PROMPT_TOKENS, PROMPT_TOKENS + DECODED_TOKENS))]:
        step(tokens[start:end], start)
        moments.append(clock())
    prompt, *rest = np.diff(moments) * 1e3
    return prompt, float(np.median(rest))


def in_llama_cpp(file: Path, threads: int) -> tuple[float, float]:
    sizes = ["-p", "0", "-d", str(PROMPT_TOKENS), "-n", str(DECODED_TOKENS), "-t", str(threads), "-r", "1"]
    printed = subprocess.run(["llama-bench", "-m", file, *sizes, "-o", "json"], capture_output=True, check=True).stdout
    return np.nan, json.loads(printed)[0]["avg_ns"] / 1e6 / DECODED_TOKENS


@click.command(help=__doc__)
@click.argument("files", type=Path, nargs=-1)
@click.option("--weights", multiple=True, default=("fp32", "int8", "int4", "int4+samples"), show_default=True)
@click.option("--gguf", type=Path, help="Also time this file in llama-bench, which must be on the PATH.")
@click.option("--threads", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
@click.option("--score/--no-score", default=True, help="Whether to measure the perplexity.")
@click.option("--folder", type=Path, default=ROOT / "build" / "quantised", help="Its bundles are not built again.")
def main(
    files: tuple[Path, ...], weights: tuple[str, ...], gguf: Path, threads: int, rounds: int, score: bool, folder: Path
) -> None:
    recipe = load_recipe(ROOT / "recipes" / "smollm2.yaml")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    texts = [list(tokenizer.encode(" ".join(sentences(topics[x], 64))).ids)[:SCORED_TOKENS] for x in TOPICS]
    folder.mkdir(parents=True, exist_ok=True)
    unscored = list(tokenizer.encode(" ".join(sentences(topics["assignment"], 64))).ids)[:SCORED_TOKENS]
    np.savez(sample := folder / "sample.npz", **feed(["input_ids", "position_ids"], unscored, 0))
    steps: dict[str, Step] = {}

    def add(name: str, model: Any, interface: Interface, stored: str | None = None) -> None:
        if not (path := folder / f"{name}.bundle").exists():
            options = TargetOptions(weight_format=stored and stored[:4], samples=(sample,) * name.endswith("samples"))
            write_bundle(path, [compile_graph(import_model(model, interface), options)])
        steps[name] = in_bundle(path, threads)
        print(f"{name}: a bundle of {path.stat().st_size / 1e6:.1f} MB", flush=True)

    for name in weights:
        add(name, recipe.model, recipe.interface, None if name == "fp32" else name)
    for file in files:
        dims = {name: Dimension(*each) for name, each in _DIMS.items()}
        add(name := file.parent.name, file, replace(recipe.interface, dims=dims))
        steps[peer := f"{name} in ONNX Runtime"] = in_onnxruntime(file, threads)
        ours, theirs = (steps[each](texts[0], 0) for each in (name, peer))
        size = sum(each.stat().st_size for each in file.parent.glob(f"{file.name}*")) / 1e6
        agreement = (ours.argmax(-1) == theirs.argmax(-1)).mean()
        print(f"  of a file of {size:.1f}; cosine {cosine_of(ours, theirs):.5f}, top-1 agreement {agreement:.1%}")
    for name, step in steps.items() if score else ():
        print(f"{name}: perplexity {perplexity(step, texts):.2f}", flush=True)
    clock = time.process_time if threads == 1 and not gguf else time.perf_counter
    timers: dict[str, Any] = {name: partial(milliseconds, step, texts[0], clock) for name, step in steps.items()}
    timers |= {"llama.cpp": partial(in_llama_cpp, gguf, threads)} if gguf else {}
    print(f"{processor_name()}, {threads} threads, best of {rounds} rounds, load {os.getloadavg()[0]:.1f}")
    for name, times in interleave(timers, rounds).items():
        prompt, token = np.min(times, axis=0)
        print(f"{name}: {token:.2f} ms a token, {prompt:.0f} ms for a prompt of {PROMPT_TOKENS}")


if __name__ == "__main__":
    main()
