"""Times SmolLM2 on the CPU with its weights in fp32, int8 and int4, and scores each on the same English text."""

from __future__ import annotations

import math
import os
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import buildsys_runtime
import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from bench import ROOT
from bench.cpu import processor_name
from bench.decoding import decode, milliseconds_a_token
from bench.embeddings import sentences
from bench.method import interleave
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import fetch_model, import_model
from buildsys.pipeline import compile_graph
from buildsys.recipe.loader import load_recipe
from recipes.generate import REPOSITORY

SCORED_TOKENS, CACHED_TOKENS, ROUNDS = 256, 128, 15


def perplexity(model: buildsys_runtime.Model, tokens: list[int]) -> float:
    surprise = 0.0
    for position, token in enumerate(tokens[:-1]):
        logits = model.run({"input_ids": np.array([[token]]), "position_ids": np.array([[position]])})["logits"][0, -1]
        surprise += np.logaddexp.reduce(logits) - logits[tokens[position + 1]]
    model.reset()
    return math.exp(surprise / (len(tokens) - 1))


def main() -> None:
    recipe, threads = load_recipe(ROOT / "recipes" / "smollm2.yaml"), len(os.sched_getaffinity(0))
    graph = import_model(fetch_model(recipe.model), recipe.interface)
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    tokens = list(tokenizer.encode(" ".join(sentences(topics["execmodel"], 64))).ids)[:SCORED_TOKENS]
    facts, timers = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for name, stored in (("fp32", None), ("int8", "int8"), ("int4", "int4")):
            write_bundle(
                path := Path(folder, name), [compile_graph(graph, replace(recipe.targets[0], weight_format=stored))]
            )
            model = buildsys_runtime.load(path, threads=threads)
            facts[name] = f"{path.stat().st_size / 2**20:.0f} MiB, perplexity {perplexity(model, tokens):.2f}"
            decoder = decode(lambda inputs, model=model: model.run(inputs)["logits"], tokens[:CACHED_TOKENS])
            timers[name] = partial(milliseconds_a_token, decoder, 8, [])
    print(f"{processor_name()}, {threads} threads, median of {ROUNDS} rounds")
    for name, times in interleave(timers, ROUNDS).items():
        print(f"{name}: {np.median(times):.1f} ms a token, {facts[name]}")


if __name__ == "__main__":
    main()
