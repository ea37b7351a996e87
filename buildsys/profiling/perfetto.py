"""Writes a profile in the Trace Event format, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from buildsys.outputs import TRACE, writing
from buildsys.profiling.measuring import Profile

_MOST_LAYERS = 64


def write_trace(path: Path, profile: Profile, launches: Sequence[Mapping[str, Any]], title: str) -> None:
    """Events of one track may not overlap, so a lane that runs several tasks at once gets further tracks."""
    events: list[dict[str, Any]] = [_named("process_name", 0, f"{title}. {profile.method}")]
    ends: dict[int, list[int]] = {}
    for launch, lane, start, end in sorted(profile.bars().tolist(), key=lambda task: task[2]):
        layers = ends.setdefault(lane, [])
        layer = next((number for number, busy_until in enumerate(layers) if busy_until <= start), len(layers))
        track = 1 + lane * _MOST_LAYERS + layer
        if layer == len(layers):
            events.append(_named("thread_name", track, profile.lanes[lane]))
        layers[layer : layer + 1] = [end]
        about = {"launch": launch, "node": "".join(launches[launch]["nodes"][:1])}
        times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
        events.append({"name": profile.kernels[launch], "ph": "X", "pid": 1, "tid": track, **times, "args": about})
    with writing(path, TRACE) as file:
        file.write(json.dumps({"displayTimeUnit": "ns", "traceEvents": events}).encode())


def _named(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"name": kind, "ph": "M", "pid": 1, "tid": track, "args": {"name": name}}
