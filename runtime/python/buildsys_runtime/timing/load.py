"""Throughput and latency under clients that each send a request as soon as their last is answered."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np

from buildsys_runtime.library import Error
from buildsys_runtime.timing.clients import Send

_COLUMNS, _ROWS = 60, 12


def measure(send: Send, clients: int, seconds: float) -> dict[str, Any]:
    """Requests that began in time are waited for, and their time counts."""
    answered: list[list[float]] = []  # each one's start, tokens and end
    failures: list[str] = []
    stopped, start = threading.Event(), time.perf_counter()

    def client(number: int) -> None:
        while not stopped.is_set():
            try:
                answered.append([time.perf_counter(), *(time.perf_counter() for _ in send()), time.perf_counter()])
            except Error as error:
                failures.append(str(error))
            if time.perf_counter() - start >= seconds:
                return

    with ThreadPoolExecutor(clients) as pool:
        try:
            list(pool.map(client, range(clients)))
        finally:
            stopped.set()
    elapsed = time.perf_counter() - start
    if not answered:
        raise Error(failures[0])
    point: dict[str, Any] = {"clients": clients, "requests": len(answered), "failed": len(failures)}
    point |= {"requests_per_second": len(answered) / elapsed}
    times = {"latency_ms": [each[-1] - each[0] for each in answered]}
    if tokens := sum(len(each) - 2 for each in answered):
        point["tokens_per_second"] = tokens / elapsed
        times["first_token_ms"] = [each[1] - each[0] for each in answered]
        times["between_tokens_ms"] = [b - a for each in answered for a, b in pairwise(each[1:-1])] or [0]
    percentiles = {
        key: {f"p{p}": float(np.percentile(each, p)) * 1e3 for p in (50, 90, 99)} for key, each in times.items()
    }
    return point | percentiles | ({"first_failure": failures[0]} if failures else {})


def table(points: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    rates = [key for key in points[0] if key.endswith("_per_second")]
    times = [key for key in points[0] if key.endswith("_ms")]
    head = [key.replace("_per_second", "/s") for key in rates] + [
        f"{key.replace('_', ' ')}, p50 / p99" for key in times
    ]
    return [["clients", *head, "failed"]] + [
        [
            str(point["clients"]),
            *(f"{point[key]:.1f}" for key in rates),
            *(f"{point[key]['p50']:.2f} / {point[key]['p99']:.2f}" for key in times),
            str(point["failed"]),
        ]
        for point in points
    ]


def plot(points: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    """Lines of text. Each point is drawn as its number of clients."""
    rate = "tokens_per_second" if "tokens_per_second" in points[0] else "requests_per_second"
    fastest, slowest = max(each[rate] for each in points), max(each["latency_ms"]["p99"] for each in points)
    rows = [""] * (_ROWS + 1)
    for point in sorted(points, key=lambda each: each[rate]):
        row = round(point["latency_ms"]["p99"] / slowest * _ROWS)
        rows[row] = f"{rows[row]:{round(point[rate] / fastest * _COLUMNS)}} {point['clients']}"
    yield "p99 latency in ms, by clients"
    for row in range(_ROWS, -1, -1):
        yield (f"{slowest * row / _ROWS:9.1f}" if row % 3 == 0 else " " * 9) + f" |{rows[row]}"
    yield " " * 10 + "+" + "-" * (_COLUMNS + 2)
    yield f"{0:12}{fastest / 2:{_COLUMNS // 2 + 3}.1f}{fastest:{_COLUMNS // 2}.1f} {rate.replace('_per_second', '/s')}"
