"""Runs the requests of an asyncio server on one context, several at a time where the manifest allows it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from buildsys_runtime.arrays import Array
from buildsys_runtime.model import Model


class _Job(NamedTuple):
    inputs: Mapping[str, Array]
    rows: int  # 0 if it must run alone
    result: Future[dict[str, Array]]


class Batcher:
    """It never waits for company: a batch is whatever arrived during the run before it."""

    def __init__(self, model: Model) -> None:
        self._context, self._thread = model.context(), ThreadPoolExecutor(1)
        self._waiting: SimpleQueue[_Job] = SimpleQueue()
        self.on_run: Callable[[int, float], None] = lambda rows, seconds: None
        interface = model.interface
        batching = interface.get("batching", {})
        self._most_rows = 0
        if batching.get("independent_rows"):
            self._most_rows = interface["targets"][model.target]["dims"][batching["dim"]]["max"]

    @property
    def waiting(self) -> int:
        return self._waiting.qsize()

    def close(self) -> None:
        self._thread.shutdown()
        self._context.close()

    async def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        rows = {len(array) if array.ndim else 0 for array in inputs.values()}
        job = _Job(inputs, rows.pop() if len(rows) == 1 else 0, Future())
        self._waiting.put(job)
        self._thread.submit(self._run_waiting)
        return await asyncio.wrap_future(job.result)

    def _run_waiting(self) -> None:
        batches: list[list[_Job]] = []
        latest: dict[Hashable, list[_Job]] = {}
        for _ in range(self._waiting.qsize()):
            job = self._waiting.get()
            if not job.result.set_running_or_notify_cancel():  # Its client has gone.
                continue
            kind = frozenset((name, array.dtype, array.shape[1:]) for name, array in job.inputs.items())
            batch = latest.get(kind, [])
            if batch and batch[0].rows and job.rows and sum(each.rows for each in batch) + job.rows <= self._most_rows:
                batch.append(job)
            else:
                batches.append([job])
                latest[kind] = batches[-1]
        for batch in batches:
            self._run(batch)

    def _run(self, jobs: Sequence[_Job]) -> None:
        """A batch that fails is halved until the faulty requests stand alone."""
        start = time.perf_counter()
        try:
            results = self._run_together(jobs) if len(jobs) > 1 else [self._context.run(jobs[0].inputs)]
        except Exception as error:
            if len(jobs) == 1:
                jobs[0].result.set_exception(error)
            else:
                self._run(jobs[: len(jobs) // 2])
                self._run(jobs[len(jobs) // 2 :])
        else:
            self.on_run(sum(job.rows for job in jobs) or 1, time.perf_counter() - start)
            for job, result in zip(jobs, results, strict=True):
                job.result.set_result(result)

    def _run_together(self, jobs: Sequence[_Job]) -> list[dict[str, Array]]:
        outputs = self._context.run(
            {name: np.concatenate([job.inputs[name] for job in jobs]) for name in jobs[0].inputs}
        )
        ends = zip(jobs, accumulate(job.rows for job in jobs), strict=True)
        return [{name: array[end - job.rows : end] for name, array in outputs.items()} for job, end in ends]
