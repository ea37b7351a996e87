"""What `buildsys serve` asks of a server, and gets back."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from buildsys_runtime.library import Error

DEFAULT_QUEUE = 256
RAY_PREFIX = "buildsys-"  # of the Serve applications that hold models
DRAIN_SECONDS = 30  # for requests in flight when a server is told to stop


@dataclass(frozen=True)
class ServeOptions:
    entry: str | None = None
    host: str = "127.0.0.1"
    port: int = 8000
    queue: int = DEFAULT_QUEUE
    request_bytes: int = 64 << 20
    api_key: str | None = field(default=None, repr=False)
    target: str | None = None
    device: int = 0
    threads: int | None = None
    limits: Mapping[str, Any] = field(default_factory=dict)  # as `Limits`


@dataclass(frozen=True)
class Server:
    facts: list[tuple[str, str]]
    wait: Callable[[], str]  # returns only if the server ends by itself, with the reason


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise Error(f"a model cannot be called {name!r}: give --name, of letters, digits, '_', '.' and '-'")


def keeps_state(manifest: Mapping[str, Any]) -> bool:
    """Whether its clients send sequences of requests. The cache of one that generates is the engine's own."""
    return bool(manifest.get("state")) and manifest.get("task") != "generate"


def routes_of(name: str, manifest: Mapping[str, Any]) -> str:
    routes = {"generate": "/v1/completions and /v1/chat/completions", "embed": "/v1/embeddings", "rerank": "/v1/rerank"}
    return routes.get(manifest.get("task", ""), f"/v2/models/{name}")


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
