"""What `buildsys serve` asks of either server, and gets back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ServeOptions:
    bundle: Path
    name: str
    entry: str | None
    host: str
    port: int
    grpc_port: int | None
    metrics_port: int | None
    replicas: int | None
    queue: int
    request_bytes: int
    target: str | None
    device: int
    threads: int | None


@dataclass(frozen=True)
class Server:
    facts: dict[str, str]
    wait: Callable[[], str]  # returns only if the server ends by itself, with the reason


def why_not_batched(manifest: Mapping[str, Any]) -> str | None:
    if manifest.get("state"):
        return "it keeps state, so each instance serves one sequence at a time"
    batching = manifest.get("batching", {})
    return None if batching.get("independent_rows") else batching.get("reason", "the bundle records no proof")


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
