"""Embeds and reranks with real models on the CPU in fp32, beside sentence-transformers.

FOLDER gets the exports and the bundles.
"""

from __future__ import annotations

import ast
import os
import sys
import sysconfig
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import buildsys_runtime
import click
import numpy as np
from buildsys_runtime.timing.clients import Remote, Requests

import buildsys
from bench.embeddings import sentences
from bench.generation import cpu_time_option, peers_option, timed
from bench.servers import HOST, Server
from bench.text_peers import Peer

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
@cpu_time_option
@click.pass_obj
def speed(folder: Path, python: str, name: str, rounds: int, cpu_time: bool) -> None:
    """Sentences a second: the best of interleaved rounds. The served figure is of 32 clients on the same cores."""
    texts, best, threads = natural_sentences(2000), Counter[str](), 1 if cpu_time else 2
    with Peer(python, threads) as peer:
        bundle, theirs = bundle_of(folder, name, peer), partial(peer.call, "embed_in_batches", MODELS[name][1])
        with (
            buildsys_runtime.load(bundle, threads=threads) as model,
            Server.of_bundle(bundle, "--threads", threads, triton=False) as server,
            ThreadPoolExecutor(32) as clients,
        ):
            print(f"{np.mean([len(each.ids) for each in model.tokenizer.encode(texts)]):.1f} tokens on average")
            remote = Remote(f"{HOST}:{server.http}", name, None)

            def send(text: str) -> None:
                list(remote.text(Requests("embed", [text], None, 0))())

            ways = {
                "model.embed": (os.getpid(), model.embed),
                "served": (server.process.pid, lambda given: list(clients.map(send, given))),
                "sentence-transformers, PyTorch": (peer.process.pid, partial(theirs, "torch")),
                "sentence-transformers, ONNX": (peer.process.pid, partial(theirs, "onnx")),
            }
            for _ in range(rounds):
                for title, (pid, embed) in ways.items():
                    embed(texts[:32])
                    best[title] = max(best[title], len(texts) / timed(pid, cpu_time, embed, texts))
                    print(f"{title}: {best[title]:.0f} so far", file=sys.stderr)
    for title, rate in best.items():
        print(f"{title:30} {rate:6.0f}")


if __name__ == "__main__":
    main()
