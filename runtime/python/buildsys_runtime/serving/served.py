"""A model that is served under a name. Each request stays with the bundle that was live when it came."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from buildsys_runtime.batching import Batcher
from buildsys_runtime.contents import sha256_of, signature
from buildsys_runtime.library import Error, Status
from buildsys_runtime.model import load
from buildsys_runtime.serving.compatibility import check_successor
from buildsys_runtime.serving.metrics import CAUSES, Metrics
from buildsys_runtime.serving.options import ServeOptions, keeps_state


class Version:
    """One loaded bundle."""

    def __init__(self, name: str, bundle: Path | bytes, options: ServeOptions, metrics: Metrics) -> None:
        before = isinstance(bundle, Path) and signature(bundle)
        limits = {"max_waiting": options.queue, **options.limits}
        self._whole = load(bundle, options.target, device=options.device, threads=options.threads, **limits)
        self.sha256, self.model = sha256_of(bundle), self._whole.entry(options.entry)
        if isinstance(bundle, Path) and signature(bundle) != before:
            raise Error(f"{bundle} changed while it was being loaded", Status.INVALID_BUNDLE)
        if keeps_state(self.model.interface):
            raise Error(f"{name} keeps state between runs, which only Triton serves; a decoder needs `task: generate`")
        self.task, self.users = self.model.task, 0
        self.device_error: Error | None = None
        self._batch, self._run = metrics.batch.labels(name), metrics.run.labels(name)
        self._batcher: Batcher | None = None
        self._step = 0

    def start(self) -> None:
        """So that what can fail does so before the first request."""
        if self.task == "generate":
            self.model.generator()
        elif self.task:
            self.model.encoder(self.task).on_run = self._count_run
        else:
            self.batcher()

    def batcher(self) -> Batcher:
        if self._batcher is None:
            self._batcher = Batcher(self.model)
            self._batcher.on_run = self._count_run
        return self._batcher

    def count_step(self) -> None:
        """Call it when the engine has given a token."""
        statistics = self.model.generator().engine.statistics()
        if statistics.steps != self._step:
            self._step = statistics.steps
            self._batch.observe(max(1, statistics.running))

    def gauges(self) -> dict[str, int]:
        if self.task != "generate":
            tensors = self._batcher.waiting if self._batcher else 0
            return {"queue_length": tensors + (self.model.encoder(self.task).waiting if self.task else 0)}
        now = self.model.generator().engine.statistics()
        cache = {"cache_blocks": now.blocks, "cache_free_blocks": now.free_blocks, "shared_tokens": now.shared_tokens}
        return {"queue_length": now.waiting, "running_sequences": now.running, "preemptions": now.preemptions, **cache}

    def close(self) -> None:
        if self._batcher:
            self._batcher.close()
        self._whole.close()

    def _count_run(self, rows: int, seconds: float) -> None:
        self._batch.observe(rows)
        self._run.observe(seconds)


class Served:
    def __init__(self, name: str, bundle: Path | bytes, options: ServeOptions, metrics: Metrics) -> None:
        self.name, self._options, self._metrics = name, options, metrics
        self._lock = threading.Lock()
        self.live = Version(name, bundle, options, metrics)
        self.live.start()
        self._first = self.live.model.interface
        for cause in CAUSES:  # An alert on a rate needs the zero before the first error.
            metrics.errors.labels(name, cause)

    @contextmanager
    def current(self) -> Iterator[Version]:
        with self._lock:
            version = self.live
            version.users += 1
        try:
            yield version
        finally:
            with self._lock:
                version.users -= 1
                self._retire(version)

    def take_up(self, bundle: Path | bytes) -> str | None:
        """Returns its hash, unless it is live already. If this raises, the old bundle goes on."""
        try:
            if sha256_of(bundle) == self.live.sha256:
                return None
            new = Version(self.name, bundle, self._options, self._metrics)
            check_successor(self._first, self.live.model.interface, new.model.interface)
            new.start()
        except Exception:
            self._metrics.reloads.labels(self.name, "refused").inc()
            raise
        with self._lock:
            old, self.live = self.live, new
            self._retire(old)
        self._metrics.reloads.labels(self.name, "taken").inc()
        return new.sha256

    def _retire(self, version: Version) -> None:
        if version is not self.live and not version.users:
            threading.Thread(target=version.close).start()  # It waits for a run, which the event loop must not.
