"""What `buildsys serve` asks of either server, and gets back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ServeOptions:
    bundle: Path
    name: str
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


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
