"""Runs the requests of an asyncio server on one context, several at a time where the manifest allows it."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import accumulate
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np

from buildsys_runtime.arrays import Array
from buildsys_runtime.model import Model

# Tokens in one run. A CPU is fastest while a layer's activations stay in its cache.
CPU_TOKENS, DEVICE_TOKENS = 2048, 32768


class _Job(NamedTuple):
    inputs: Mapping[str, Array]
    rows: int  # 0 if it must run alone
    result: Future[dict[str, Array]]
    length: int = 0  # of the dimension that may be padded; 0 if it can share a run only with requests of its own shape
    may_grow: bool = False  # whether padding leaves its results as they are


class _Padding:
    """The manifest's `padding`. A tensor that has the dimension has it as its second axis."""

    def __init__(self, model: Model, found: Mapping[str, Any]) -> None:
        self._mask, self._takes_padded = found["mask"], found["takes_padded"]
        self.inputs, self.outputs = (
            {each["name"] for each in model.interface[kind] if each["shape"][1:2] == [found["dimension"]]}
            for kind in ("inputs", "outputs")
        )
        self._most_tokens = CPU_TOKENS if model.target.startswith("cpu") else DEVICE_TOKENS
        # Padding that is skipped still takes memory. Padding that is computed must cost less than a run of its own.
        self._most_added = 3 * self._most_tokens if found["is_skipped"] else self._most_tokens // 16

    def with_length(self, job: _Job) -> _Job:
        mask = job.inputs.get(self._mask)
        if mask is None or mask.ndim != 2 or not mask.size:
            return job
        if any(array.shape[:2] != mask.shape for name, array in job.inputs.items() if name in self.inputs):
            return job
        checked = mask[:, 0] if self._takes_padded else mask
        return job._replace(length=mask.shape[1], may_grow=bool((checked == 1).all()))

    def allows(self, jobs: Sequence[_Job]) -> bool:
        longest, tokens = max(job.length for job in jobs), sum(job.rows * job.length for job in jobs)
        added = sum(job.rows for job in jobs) * longest - tokens
        may_grow = all(job.may_grow or job.length == longest for job in jobs)
        return not added or (may_grow and tokens <= self._most_tokens and added <= self._most_added)

    def lengthened(self, name: str, array: Array, length: int) -> Array:
        """Inputs but the mask repeat their last token. Zeros could make a NaN, which no weight of zero would hide."""
        if name not in self.inputs or array.shape[1] == length:
            return array
        longer: Array = array[:, np.minimum(np.arange(length), array.shape[1] - 1)]
        if name == self._mask:
            longer[:, array.shape[1] :] = 0
        return longer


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
        self._rows_input: str | None = batching.get(
            "request_rows"
        )  # It takes one number, so requests must agree in it.
        found = interface["targets"][model.target].get("padding")
        self._padding = _Padding(model, found) if found else None

    @property
    def waiting(self) -> int:
        return self._waiting.qsize()

    def close(self) -> None:
        self._thread.shutdown()
        self._context.close()

    async def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        rows = {len(array) if array.ndim else 0 for array in inputs.values()}
        job = _Job(inputs, rows.pop() if len(rows) == 1 else 0, Future())
        self._waiting.put(self._padding.with_length(job) if self._padding else job)
        self._thread.submit(self._run_waiting)
        return await asyncio.wrap_future(job.result)

    def _run_waiting(self) -> None:
        in_order: list[list[_Job]] = []
        batches: dict[Hashable, list[list[_Job]]] = defaultdict(list)
        for _ in range(self._waiting.qsize()):
            job = self._waiting.get()
            if not job.result.set_running_or_notify_cancel():  # Its client has gone.
                continue
            free = self._padding.inputs if self._padding and job.length else ()
            kind = frozenset(
                (name, x.dtype, x.shape[1 + (name in free) :], name in free) for name, x in job.inputs.items()
            )
            batch = next((each for each in batches[kind] if self._may_join([*each, job])), None)
            if batch:
                batch.append(job)
            else:
                batches[kind].append([job])
                in_order.append(batches[kind][-1])
        for batch in in_order:
            self._run(batch)

    def _may_join(self, jobs: Sequence[_Job]) -> bool:
        fits = all(job.rows for job in jobs) and sum(job.rows for job in jobs) <= self._most_rows
        fits &= not self._rows_input or jobs[0].rows == jobs[-1].rows
        return fits and (self._padding is None or self._padding.allows(jobs))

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
        longest = max(job.length for job in jobs)
        padding = self._padding if longest else None

        def joined(name: str) -> Array:
            arrays = (job.inputs[name] for job in jobs)
            return np.concatenate([padding.lengthened(name, x, longest) if padding else x for x in arrays])

        def share(job: _Job, name: str, rows: Array) -> Array:
            return rows[:, : job.length] if padding and name in padding.outputs else rows

        rows = {self._rows_input: np.array(jobs[0].rows, np.int64)} if self._rows_input else {}
        outputs = self._context.run({name: joined(name) for name in jobs[0].inputs} | rows)
        ends = zip(jobs, accumulate(job.rows for job in jobs), strict=True)
        return [{name: share(job, name, x[end - job.rows : end]) for name, x in outputs.items()} for job, end in ends]
