"""Times a BERT-base shape on padded batches beside full ones, and `model.embed` beside sentence-transformers.

Lengths are uniform from 8 to 256 tokens. `--peer` is a Python with PyTorch and sentence-transformers, which exports
the model. It runs apart, since it needs an older `tokenizers`.
"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import buildsys_runtime
import click
import numpy as np
import yaml
from huggingface_hub import hf_hub_download

from bench import ROOT
from bench.method import checked_error, interleave

SHORTEST, LONGEST = 8, 256


def build(folder: Path, name: str, target: str, batch: int, **keys: object) -> Path:
    dims = {"batch": {"min": 1, "max": 1024, "typical": batch}, "length": {"min": 1, "max": 512, "typical": LONGEST}}
    recipe = {"model": "bert.onnx", "dims": dims, "target": target} | ({"precision": "fp16"} if target != "cpu" else {})
    (folder / f"{name}.yaml").write_text(yaml.safe_dump(recipe | keys))
    command = [sys.executable, "-m", "buildsys", "build", f"{name}.yaml", "-o", f"{name}.bundle"]
    subprocess.run(command, cwd=folder, check=True)
    return folder / f"{name}.bundle"


def milliseconds(
    run: Callable[[], object], seconds: float = 0.3, clock: Callable[[], float] = time.perf_counter
) -> float:
    """The first half of the time lets a card settle at its power limit."""
    for _ in range(2):
        start, count = clock(), 0
        while not count or clock() - start < seconds / 2:
            run()
            count += 1
    return (clock() - start) / count * 1e3


def time_batches(skipping: Path, plain: Path, batch: int, rounds: int) -> None:
    random = np.random.default_rng(0)
    lengths = np.append(LONGEST, random.integers(SHORTEST, LONGEST + 1, batch - 1))
    ids, mask = random.integers(5, 28000, (batch, LONGEST)), (np.arange(LONGEST) < lengths[:, None]).astype(np.int64)
    cases = {"padded": (skipping, mask), "full": (skipping, np.ones_like(mask))}
    cases |= {"padded, not skipped": (plain, mask), "full, no skip_padding": (plain, np.ones_like(mask))}
    timers, results = {}, {}
    for name, (bundle, given) in cases.items():
        model = buildsys_runtime.load(bundle)
        context, inputs = model.context(), {"input_ids": ids, "attention_mask": given}
        results[name], outputs = model.run(inputs)["last_hidden_state"], None
        if model.target != "cpu":
            inputs = {key: buildsys_runtime.DeviceArray(model, array) for key, array in inputs.items()}  # type: ignore[misc]
            outputs = {"last_hidden_state": buildsys_runtime.DeviceArray(model, results[name])}
        context.bind(inputs, outputs)
        timers[name] = partial(milliseconds, partial(_run, context))
    checked_error(results["padded"], results["padded, not skipped"] * mask[..., None], 1e-2)
    times = {name: statistics.median(each) for name, each in interleave(timers, rounds).items()}
    print(f"{model.device}: {batch} x {LONGEST}, of which {mask.mean():.1%} are real tokens")
    for name, each in times.items():
        print(f"  {name:24}{each:9.3f} ms {each / times['full']:7.1%}")


def _run(context: buildsys_runtime.Context) -> None:
    context.submit()
    context.wait()


def make_texts(tokenizer: Path, count: int) -> list[str]:
    """Each word is one token, and the tokenizer adds two."""
    words = [word for word in json.loads(tokenizer.read_text())["model"]["vocab"] if word.isascii() and word.isalpha()]
    random = np.random.default_rng(0)
    lengths = random.integers(SHORTEST, LONGEST + 1, count)
    return [" ".join(words[n] for n in random.integers(0, len(words), length - 2)) for length in lengths]


@click.command(help=__doc__)
@click.option("--peer", default=sys.executable, help="The other Python.")
@click.option("--target", default="cpu", show_default=True)
@click.option("--batch", default=32, show_default=True)
@click.option("--texts", "count", default=8192, show_default=True, help="For `model.embed`; 0 leaves that out.")
@click.option("--tokenizer", type=Path, help="BERT's tokenizer.json.  [default: from the hub]")
@click.option("--rounds", default=5, show_default=True)
@click.option("--folder", type=Path, default=ROOT / "build" / "padding")
def main(peer: str, target: str, batch: int, count: int, tokenizer: Path | None, rounds: int, folder: Path) -> None:
    tokenizer = tokenizer or Path(hf_hub_download("google-bert/bert-base-uncased", "tokenizer.json"))
    folder.mkdir(parents=True, exist_ok=True)
    texts = make_texts(tokenizer, count)
    (folder / "tokenizer.json").write_bytes(tokenizer.read_bytes())
    (folder / "texts.json").write_text(json.dumps(texts))
    command, apart = [peer, "-P", ROOT / "bench" / "padding_peer.py", folder], os.environ | {"PYTHONPATH": ""}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=apart) as other:

        def ask(line: object) -> float:
            assert other.stdin and other.stdout
            print(line, file=other.stdin, flush=True)
            return float(other.stdout.readline())

        ask("export")
        with ThreadPoolExecutor() as pool:
            skipping = pool.submit(build, folder, "skipping", target, batch, skip_padding="attention_mask")
            plain = pool.submit(build, folder, "plain", target, batch)
            embedder = count and pool.submit(
                build, folder, "embedder", target, 128, task="embed", tokenizer=".", pooling="mean"
            )
            sizes = {size: ask(size) for size in (32, 32, 128, 512) if count}  # It gets its fastest batch size.
        time_batches(skipping.result(), plain.result(), batch, rounds)
        if not embedder:
            return
        model, best = buildsys_runtime.load(embedder.result()), min(sizes, key=sizes.__getitem__)
        error = checked_error(model.embed(texts), np.load(folder / "vectors.npy"), 2e-2, 0.999)
        timers = {"model.embed": partial(milliseconds, partial(model.embed, texts), 0)}
        timers[f"sentence-transformers, batches of {best}"] = partial(ask, best)
        tokens = sum(len(text.split()) + 2 for text in texts)
        print(f"{count} texts, {tokens} tokens; the vectors differ by {error:.1e} of the largest value")
        for name, each in interleave(timers, min(rounds, 3)).items():
            print(f"  {name:40}{tokens / statistics.median(each) / 1e3:7.3f} million tokens a second")


if __name__ == "__main__":
    main()
