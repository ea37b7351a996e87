"""Loads a server with 16 `tritonclient` clients on MiniLM, and checks every answer and the server's memory.

Triton then gets new versions under that load. For Ray, which loses a replica instead, run it beside the sealed cluster:
`python -m bench.sealed_ray python -m bench.soak`, once `make model` has downloaded the model.
"""

from __future__ import annotations

import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import numpy as np

import buildsys
from bench import ROOT
from bench.sealed_ray import ADDRESS_VARIABLE
from bench.servers import Server, ray_replicas, resident_bytes, wait_until
from bench.traffic import Traffic
from buildsys.frontend import fetch_model
from buildsys.frontend.reference import Reference
from buildsys.lock.file import lock_path, pinned_model, read_lock
from buildsys.recipe.loader import load_recipe
from buildsys.serving.repository import add_version

RECIPE, NAME, VERSIONS = ROOT / "recipes" / "minilm.yaml", "minilm", 5


def sentences(batch: int, tokens: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng([batch, tokens]).integers(1000, 30000, (batch, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def make_traffic(model: Path) -> Callable[[], Traffic]:
    reference = Reference(model, load_recipe(RECIPE).interface)
    good = [sentences(batch, tokens) for batch in (1, 2, 3) for tokens in (1, 3, 7, 8, 13)]
    bad = [
        (sentences(2, 7) | {"input_ids": np.full((2, 7), 10**6)}, "out of range"),
        (sentences(2, 7) | {"attention_mask": np.ones((2, 6), np.int64)}, "sequence_length"),
        (sentences(2, 7) | {"input_ids": np.ones((2, 7), np.float32)}, "INT64"),
        (sentences(1, 600), "512"),
    ]
    checked = [(inputs, reference.run(inputs)) for inputs in good]
    return lambda: Traffic(NAME, checked, bad)


def report(title: str, traffic: Traffic) -> bool:
    print(f"{title}: {traffic.answers} right answers, {traffic.refusals} refusals, {len(traffic.faults)} faults")
    for fault in sorted({fault[:200] for fault in traffic.faults})[:5]:
        print("  " + fault)
    return not traffic.faults


def soak(server: Server, traffic: Traffic, ways: Sequence[str], requests: int, pids: Sequence[int]) -> bool:
    memory, start = [], time.perf_counter()
    for fifth in range(1, 6):
        traffic.run(server, ways, lambda goal=requests * fifth // 5: traffic.answers >= goal)
        memory.append(sum(map(resident_bytes, pids)) / 2**20)
    print(f"{time.perf_counter() - start:.0f} s; MiB resident after each fifth:", *(f"{each:.1f}" for each in memory))
    return report("steady", traffic) and memory[-1] < 1.05 * memory[0]


def under_load(server: Server, traffic: Traffic, ways: Sequence[str], disturb: Callable[[], None]) -> None:
    done = False
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(traffic.run, server, ways, lambda: done)
        try:
            wait_until(lambda: traffic.answers > 50, "answers")
            disturb()
        finally:
            done = True
        running.result()


def on_triton(bundle: Path, new_traffic: Callable[[], Traffic], requests: int) -> bool:
    ways = ("binary", "grpc") * 3 + ("grpc", "json")
    with Server.of_bundle(bundle) as server:
        passed = soak(server, new_traffic(), ways, requests, server.children())
    folder, traffic = bundle.parent / "models" / NAME, new_traffic()

    def deploy() -> None:
        for _ in range(VERSIONS):
            version = str(add_version(bundle, folder, None))
            wait_until(lambda version=version: traffic.versions[version] > 50, f"version {version}")

    add_version(bundle, folder, None)
    with Server.of_repository(folder.parent) as server:
        under_load(server, traffic, ways, deploy)
    return report(f"{VERSIONS} new versions", traffic) and passed


def on_ray(bundle: Path, new_traffic: Callable[[], Traffic], requests: int) -> bool:
    ways, during, after = ("binary",) * 7 + ("json",), new_traffic(), new_traffic()

    def kill() -> None:
        before, start = ray_replicas(NAME), time.perf_counter()
        os.kill(before[0], signal.SIGKILL)
        wait_until(lambda: {*ray_replicas(NAME)} - {*before}, "a new replica")
        print(f"a new replica had started {time.perf_counter() - start:.0f} s after the kill")

    with Server.of_bundle(bundle, ray=os.environ[ADDRESS_VARIABLE]) as server:
        passed = soak(server, new_traffic(), ways, requests, ray_replicas(NAME))
        under_load(server, during, ways, kill)
        after.run(server, ways, lambda: after.answers >= 500)
    report("while a replica died, with the requests that it held", during)
    return report("afterwards", after) and passed


@click.command(help=__doc__)
@click.option("--requests", default=10_000, show_default=True)
def main(requests: int) -> None:
    model = fetch_model(pinned_model(load_recipe(RECIPE).model, read_lock(lock_path(RECIPE))))
    with tempfile.TemporaryDirectory() as folder:
        recipe = Path(folder, f"{NAME}.yaml")
        recipe.write_text(f"extends: {RECIPE}\nmodel: {model}\ntargets: [cpu]")
        bundle = buildsys.build(recipe, recipe.with_suffix(".bundle"))
        run = on_ray if ADDRESS_VARIABLE in os.environ else on_triton
        raise SystemExit(not run(bundle, make_traffic(model), requests))


if __name__ == "__main__":
    main()
