"""Times a step of recipes/smollm2.yaml on a GPU in each stitching mode, after checking it against ONNX Runtime."""

from __future__ import annotations

import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import buildsys_runtime
import click
import onnxruntime
import torch

from bench import ROOT
from bench.decoder import LONGEST_CACHE, OTHER_MODES, Contest
from bench.decoding import with_cache
from bench.gpu import SPAWN
from bench.method import OURS, report
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import fetch_model, import_model
from buildsys.pipeline import compile_graph
from buildsys.recipe.loader import load_recipe
from buildsys.tuning.devices import turn_at_the_device

RECIPE = ROOT / "recipes" / "smollm2.yaml"
COUNTERS = "counters"  # a persistent kernel that posts nothing


def build(folder: str, contender: str) -> Path:
    recipe, bundle = load_recipe(RECIPE), Path(folder, contender)
    options = next(each for each in recipe.targets if each.arch.startswith("cuda"))
    options = replace(options, stitch={OURS: "graph", COUNTERS: "persistent"}.get(contender, contender))
    if contender == COUNTERS:
        options = replace(options, disabled_passes=frozenset({"post_results"}))
    write_bundle(bundle, [compile_graph(import_model(fetch_model(recipe.model), recipe.interface), options)])
    return bundle


@click.command(help=__doc__)
@click.argument("cached", type=click.IntRange(1, LONGEST_CACHE // 2), nargs=-1)
def main(cached: tuple[int, ...]) -> None:
    others, stream, results = (*OTHER_MODES, COUNTERS), torch.cuda.Stream(), []
    torch.cuda.set_stream(stream)
    torch.manual_seed(0)
    session = onnxruntime.InferenceSession(fetch_model(load_recipe(RECIPE).model), providers=["CPUExecutionProvider"])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(mp_context=SPAWN) as pool:
        bundles = pool.map(partial(build, folder), (OURS, *others))
        models = {each.name: buildsys_runtime.load(each, "cuda") for each in bundles}
    for length in cached or (128, 512, 2048):
        tokens, positions = torch.randint(1000, 20000, (length + 1,)), torch.arange(length + 1)
        reference = with_cache(session)({"input_ids": tokens[None].numpy(), "position_ids": positions[None].numpy()})
        steps, expected = torch.stack((tokens, positions), 1).cuda(), torch.tensor(reference)
        contest = Contest(f"{length} cached", steps, expected.cuda(), expected, stream)
        with turn_at_the_device():
            for contender, model in models.items():
                contest.admit_model(contender, model)
            results.append(contest.run())
    sys.exit(0 if report(f"{torch.cuda.get_device_name()}, fp16; {OURS} is `graph`", results, others) else 1)


if __name__ == "__main__":
    main()
