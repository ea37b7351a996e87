"""Embeds and reranks with real models on the CPU in fp32, beside sentence-transformers.

FOLDER gets the exports and the bundles.
"""

from __future__ import annotations

import ast
import json
import sysconfig
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import buildsys_runtime
import click
import numpy as np
from buildsys_runtime.timing.clients import Remote, Requests
from buildsys_runtime.timing.load import measure

import buildsys
from bench.embeddings import sentences
from bench.generation import peers_option
from bench.servers import HOST, Server
from bench.text_peers import THREADS, Peer

MODELS = {
    "minilm": ("embed", "sentence-transformers/all-MiniLM-L6-v2"),
    "mpnet": ("embed", "sentence-transformers/all-mpnet-base-v2"),
    "e5": ("embed", "intfloat/e5-small-v2"),
    "marco": ("rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}
_SCRIPTS = (
    "The quick brown fox jumps over the lazy dog.",
    "Größere Äpfel fallen näher am Stamm, naïve café.",
    "Съешь же ещё этих мягких французских булок.",
    "東京の天気は晴れです。我们明天去北京。",
    "الطقس جميل اليوم في المدينة",
    "आज मौसम अच्छा है 😀 한국어 문장",
)
_QUERY, _TOLERANCE = "What is the weather like in 東京?", 1e-4


@click.group(help=__doc__)
@click.argument("folder", type=Path)
@click.pass_context
def main(context: click.Context, folder: Path) -> None:
    context.obj = folder


def bundle_of(folder: Path, name: str, peer: Peer) -> Path:
    task, repository = MODELS[name]
    if not (folder / f"{name}.onnx").exists():
        peer.call("export_encoder", repository, folder / f"{name}.onnx", task == "rerank")
    (folder / f"{name}.yaml").write_text(f"model: {name}.onnx\ntask: {task}\ntokenizer: {{hub: {repository}}}\n")
    return buildsys.build(folder / f"{name}.yaml", folder / f"{name}.bundle")


@main.command()
@peers_option
@click.argument("names", nargs=-1, type=click.Choice(MODELS))
@click.pass_obj
def values(folder: Path, python: str, names: tuple[str, ...]) -> None:
    """Compares texts in six scripts, from empty to past the limit: alone, in one call, and from many threads."""
    texts = ["", "a", *((script + " ") * copies for script in _SCRIPTS for copies in (1, 4, 11, 60))]
    worst = 0.0
    for name in names or MODELS:
        task, repository = MODELS[name]
        query = (_QUERY,) if task == "rerank" else ()
        with Peer(python) as peer:
            bundle, wanted = bundle_of(folder, name, peer), np.array(peer.call(task, repository, *query, texts))
        with buildsys_runtime.load(bundle) as model, ThreadPoolExecutor(8) as pool:

            def run(given: list[str], call=getattr(model, task), query=query) -> np.ndarray:  # noqa: B008
                return call(*query, given, truncate=True)

            alone, threaded = (np.concatenate([*each(run, ([text] for text in texts))]) for each in (map, pool.map))
            errors = [np.abs(each - wanted).max() for each in (alone, run(texts), threaded)]
            print(f"{name}, up to {model.encoder(task).max_length} tokens:", *(f"{each:.1e}" for each in errors))
        worst = max(worst, *errors)
    raise SystemExit(bool(worst > _TOLERANCE))


def natural_sentences(count: int) -> list[str]:
    """From the docstrings of Python's library."""
    found: dict[str, None] = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        nodes = (
            each for each in ast.walk(ast.parse(path.read_bytes())) if isinstance(each, ast.FunctionDef | ast.ClassDef)
        )
        found |= dict.fromkeys(sentences(" ".join(filter(None, map(ast.get_docstring, nodes))), count))
    return list(found)[:: len(found) // count][:count]


@main.command()
@peers_option
@click.argument("name", default="minilm", type=click.Choice(MODELS))
@click.option("--rounds", default=3, show_default=True)
@click.pass_obj
def speed(folder: Path, python: str, name: str, rounds: int) -> None:
    """Sentences a second: the best of interleaved rounds. The served figure is of 32 clients on the same cores."""
    texts, best = natural_sentences(2000), Counter[str]()
    with Peer(python) as peer:
        bundle = bundle_of(folder, name, peer)
        with (
            buildsys_runtime.load(bundle, threads=THREADS) as model,
            Server.of_bundle(bundle, "--threads", THREADS, triton=False) as server,
        ):
            print(f"{np.mean([len(each.ids) for each in model.tokenizer.encode(texts)]):.1f} tokens on average")
            send = Remote(f"{HOST}:{server.http}", name, None).text(Requests("embed", texts, None, 0))
            for _ in range(rounds):
                start = time.perf_counter()
                model.embed(texts)
                rates = {"model.embed": len(texts) / (time.perf_counter() - start)}
                rates["served"] = measure(send, 32, 4)["requests_per_second"]
                for backend in ("torch", "onnx"):
                    seconds = peer.call("time_embedding", MODELS[name][1], backend, texts, 32)
                    rates[f"sentence-transformers, {backend}"] = len(texts) / seconds
                best |= Counter(rates)
                print(json.dumps({title: round(rate) for title, rate in rates.items()}), flush=True)
    for title, rate in best.items():
        print(f"{title:30} {rate:6.0f}")


if __name__ == "__main__":
    main()
