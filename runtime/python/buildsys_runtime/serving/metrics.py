"""Prometheus's metrics. The Triton backend has the same names and buckets, in triton/metrics.c."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from copy import copy
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from buildsys_runtime.serving.served import Served

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
CAUSES = ("invalid", "too_large", "unauthorized", "not_found", "busy", "out_of_memory", "cancelled", "internal")
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60)
_SIZES = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_GAUGES = {
    "queue_length": "Requests that wait for their turn.",
    "running_sequences": "Sequences that are generating.",
    "cache_blocks": "Blocks of the KV cache.",
    "cache_free_blocks": "Those that no sequence holds.",
    "preemptions": "How often this bundle's cache has run out, so that a sequence was recomputed.",
    "shared_tokens": "Prompt tokens that this bundle has found in its cache.",
}


class Metrics:
    """Each has the label `model`."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self.request = self._histogram("request_seconds", "From a request's arrival to the end of its answer.")
        self.run = self._histogram("run_seconds", "One run of a batch.")
        self.batch = self._histogram("batch_size", "Rows, texts or sequences in one run.", _SIZES)
        self.first_token = self._histogram("first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = self._histogram("between_tokens_seconds", "From one token to the next.")
        self.errors = self._counter("errors", "Requests that failed.", "cause")
        self.tokens = self._counter("tokens", "Tokens that were read and generated.", "kind")
        self.reloads = self._counter("reloads", "New bundles that were taken up or refused.", "outcome")

    def collect(self, models: Iterable[Served]) -> list[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"buildsys_{name}", about, labels=["model"]) for name, about in _GAUGES.items()
        }
        bundles = GaugeMetricFamily("buildsys_bundle_info", "The bundle that is live.", labels=["model", "sha256"])
        for served in models:
            with served.current() as version:
                bundles.add_metric([served.name, version.sha256], 1)
                for name, value in version.gauges().items():
                    gauges[name].add_metric([served.name], value)
        counted = list(self._registry.collect())
        for family in counted:
            family.samples = [sample for sample in family.samples if not sample.name.endswith("_created")]
        return [*counted, bundles, *gauges.values()]

    def _histogram(self, name: str, about: str, buckets: tuple[float, ...] = _SECONDS) -> Histogram:
        return Histogram(f"buildsys_{name}", about, ["model"], registry=self._registry, buckets=buckets)

    def _counter(self, name: str, about: str, label: str) -> Counter:
        return Counter(f"buildsys_{name}", about, ["model", label], registry=self._registry)


def exposition(by_replica: Mapping[str, list[Metric]]) -> bytes:
    """A replica's name, unless it is empty, becomes a label."""
    return generate_latest(_Merged(by_replica))


class _Merged(Collector):
    def __init__(self, by_replica: Mapping[str, list[Metric]]) -> None:
        self._by_replica = by_replica

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for replica, families in self._by_replica.items():
            label = {"replica": replica} if replica else {}
            for family in families:
                earlier = merged[family.name].samples if family.name in merged else []
                merged[family.name] = copy(family)
                merged[family.name].samples = earlier + [s._replace(labels=s.labels | label) for s in family.samples]
        return merged.values()
