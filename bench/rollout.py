"""Disturbs a server under 32 clients that check every answer. Its tiny models come from the tests.

Alone, it rebuilds each bundle in place 20 times. As `python -m bench.sealed_ray python -m bench.rollout`, it kills a
replica of each kind of bundle, and then rebuilds on Ray.
"""

from __future__ import annotations

import http.client
import json
import os
import re
import shutil
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
from tritonclient.utils import InferenceServerException

import buildsys
from bench.sealed_ray import ADDRESS_VARIABLE
from bench.servers import Server, ray_replicas, wait_until
from bench.traffic import stream_tokens
from tests.serving.served import CENTRED, LOOKUP, lookup_inputs
from tests.text import bundles

CLIENTS, REBUILDS, DAMAGED, OTHER_INPUTS = 32, 20, 7, 13
_TOKENS = 40


@dataclass(frozen=True)
class Kind:
    write: Callable[[Path, int], tuple[Path, Any]]  # gives a recipe for that seed, and the answer that it must give
    ask: Callable[[Server], Any]


def _posting(path: str, body: dict[str, Any], read: Callable[[bytes], Any]) -> Callable[[Server], Any]:
    def ask(server: Server) -> Any:
        status, answer = server.request(path, json.dumps(body).encode())
        if status != 200:
            raise http.client.HTTPException(f"status {status}")
        return read(answer)

    return ask


def _write_plain(folder: Path, seed: int) -> tuple[Path, Any]:
    case = replace(LOOKUP, weights=LOOKUP.weights | {"w": np.random.default_rng(seed).random((4, 8), np.float32)})
    onnx.save(case.model(), folder / "plain.onnx")
    (folder / "plain.yaml").write_text("model: plain.onnx")
    return folder / "plain.yaml", case.expected(lookup_inputs(1, 5))["pooled"].ravel()


def _write_decoder(folder: Path, seed: int, part: int) -> tuple[Path, Any]:
    """The answer is the tokens, or their log-probabilities."""
    return bundles.write_decoder(folder, seed), bundles.greedy(b"a", _TOKENS, seed)[part]


def _write_embedder(folder: Path, seed: int) -> tuple[Path, Any]:
    return bundles.write_encoder(folder, "embed"), bundles.vector_of("a text")


def _events(answer: bytes) -> Iterator[Any]:
    return map(json.loads, re.findall(rb"^data: (\{.*)", answer, re.MULTILINE))


_TENSORS = [
    {"name": name, "datatype": datatype, "shape": array.shape, "data": array.ravel().tolist()}
    for (name, array), datatype in zip(lookup_inputs(1, 5).items(), ("INT64", "FP32"), strict=True)
]
_GREEDY = {"max_tokens": _TOKENS, "ignore_eos": True, "temperature": 0.0}
PLAIN = Kind(
    _write_plain,
    _posting(
        "/v2/models/net/infer",
        {"inputs": _TENSORS, "outputs": [{"name": "pooled"}]},
        lambda answer: json.loads(answer)["outputs"][0]["data"],
    ),
)
STREAMING = Kind(
    partial(_write_decoder, part=1),
    _posting(
        "/v1/completions",
        {"prompt": "a", "stream": True, "logprobs": 0, **_GREEDY},
        lambda answer: [each["choices"][0]["logprobs"]["token_logprobs"][0] for each in _events(answer)],
    ),
)
DECOUPLED = Kind(partial(_write_decoder, part=0), lambda server: list(stream_tokens(server, "net", b"a", **_GREEDY)))
EMBEDDING = Kind(
    _write_embedder,
    _posting("/v1/embeddings", {"input": "a text"}, lambda answer: json.loads(answer)["data"][0]["embedding"]),
)


class Load:
    def __init__(self, server: Server, kind: Kind, expected: list[Any]) -> None:
        self._server, self._kind, self._expected = server, kind, expected
        self.answers = [0] * CLIENTS, Counter[int]()  # by client, and by the bundle that gave them
        self.failures: list[tuple[float, float, str]] = []  # each one's start, end and cause
        self.wrong = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        stopped = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._send, number, stopped) for number in range(CLIENTS)]
            try:
                self.wait_for_all()
                yield
                self.wait_for_all()
            finally:
                stopped.set()
        for each in clients:
            each.result()

    def wait_for_all(self) -> None:
        before = list(self.answers[0])
        wait_until(lambda: all(np.greater(self.answers[0], before)), "an answer to every client")

    def _send(self, number: int, stopped: threading.Event) -> None:
        while not stopped.is_set():
            start = time.monotonic()
            try:
                got = np.array(self._kind.ask(self._server))
                if got.shape != np.shape(self._expected[0]):
                    raise http.client.HTTPException("it was cut short")
            except (OSError, http.client.HTTPException, InferenceServerException, KeyError) as error:
                self.failures.append((start, time.monotonic(), repr(error)[:60]))
                continue
            found = [n for n, each in enumerate(self._expected) if np.allclose(got, each, rtol=0, atol=1e-4)]
            self.answers[0][number] += 1
            self.answers[1].update(found[:1])
            self.wrong += not found

    def report(self, title: str) -> None:
        causes = dict(Counter(cause for *_, cause in self.failures))
        right = f"{self.answers[1].total()} right answers from {len(self.answers[1])} bundles"
        print(f"{title}: {right}, {self.wrong} wrong, {len(self.failures)} failed", causes or "", flush=True)


def _build_all(kind: Kind, folder: Path) -> tuple[list[Path], list[Any]]:
    """The first bundle and each rebuild, with their answers. Under load, building would wait for the GIL."""
    built, expected = [], []
    for number in range(REBUILDS + 1):
        recipe, answer = kind.write(folder, number)
        if number == OTHER_INPUTS:
            onnx.save(CENTRED.model(), folder / "other.onnx")
            (recipe := folder / "other.yaml").write_text("model: other.onnx")
        built.append(buildsys.build(recipe, folder / f"{number}.bundle"))
        expected.append(np.full(np.shape(answer), np.nan) if number in (DAMAGED, OTHER_INPUTS) else answer)
    with built[DAMAGED].open("r+b") as file:
        file.seek(built[DAMAGED].stat().st_size // 2)
        file.write(b"damage" * 200)
    return built, expected


def rebuild(kind: Kind, title: str, folder: Path, **where: Any) -> bool:
    built, expected = _build_all(kind, folder)
    live = built[0].rename(folder / "net.bundle")
    with Server.of_bundle(live, **where) as server, (load := Load(server, kind, expected)).running():
        for number in range(1, REBUILDS + 1):
            refusals = server.log.count("kept the old")
            (shutil.copy if number % 2 else os.replace)(built[number], live)  # as `cp` and `build` do
            if number in (DAMAGED, OTHER_INPUTS):
                wait_until(lambda refusals=refusals: server.log.count("kept the old") > refusals, "the refusal")
                load.wait_for_all()
            else:
                wait_until(lambda number=number: load.answers[1][number], "an answer of the new bundle")
    load.report(f"{title}, {REBUILDS} rebuilds")
    return not load.wrong and not load.failures


def kill(title: str, folder: Path, ray: str) -> bool:
    """The bundles with a task share their replicas, which have the first one's name."""
    kinds, paths, answers = {"net": PLAIN, "chat": STREAMING, "embed": EMBEDDING}, [], []
    for name, kind in kinds.items():
        (folder / name).mkdir()
        recipe, answer = kind.write(folder / name, 0)
        paths.append(buildsys.build(recipe, folder / name / f"{name}.bundle"))
        answers.append(answer)
    with Server.of_bundle(*paths, ray=ray) as server:
        with ExitStack() as stack:
            loads = [Load(server, kind, [answer]) for kind, answer in zip(kinds.values(), answers, strict=True)]
            for load in loads:
                stack.enter_context(load.running())
            before = {name: ray_replicas(name) for name in ("net", "chat")}
            for pids in before.values():
                os.kill(pids[0], signal.SIGKILL)
            killed = time.monotonic()
            wait_until(lambda: all({*ray_replicas(name)} - {*pids} for name, pids in before.items()), "new replicas")
        later = [start - killed for load in loads for start, *_ in load.failures if start > killed]
        for name, load in zip(kinds, loads, strict=True):
            load.report(f"{name}, {title}")
        print(f"{len(later)} of those were sent after the kill" + f", up to {max(later or [0]):.3f} s" * bool(later))
    return not later and not any(load.wrong for load in loads)


@click.command(help=__doc__)
@click.option("--only", default="", help="Words that a case's title must hold.")
def main(only: str) -> None:
    cases = {
        "plain": partial(rebuild, PLAIN, triton=False),
        "streaming": partial(rebuild, STREAMING, triton=False),
        "plain on Triton": partial(rebuild, PLAIN),
        "streaming on Triton": partial(rebuild, DECOUPLED),
    }
    if cluster := os.environ.get(ADDRESS_VARIABLE):
        kinds = {"plain": PLAIN, "streaming": STREAMING}
        cases = {"a replica killed": partial(kill, ray=cluster)}
        cases |= {f"{name} on Ray": partial(rebuild, kind, ray=cluster) for name, kind in kinds.items()}
    with tempfile.TemporaryDirectory() as folder:
        passed = [case(title, Path(folder)) for title, case in cases.items() if only in title]
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
