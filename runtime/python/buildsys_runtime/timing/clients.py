"""The requests of a load, sent to a model in this process or to a server."""

from __future__ import annotations

import http.client
import json
import random
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, TypeAlias
from urllib.parse import quote, urlsplit

from buildsys_runtime.arrays import Array
from buildsys_runtime.engine import Event
from buildsys_runtime.library import Error, Status
from buildsys_runtime.model import Model
from buildsys_runtime.protocol import DATATYPES, HEADER_LENGTH
from buildsys_runtime.terminal import printable

# Makes a request, and yields as each token of its answer comes. Any number of threads may call it.
Send: TypeAlias = Callable[[], Iterator[object]]

_WORDS = ("the", "of", "and", "to", "in", "is", "was", "for", "with", "people", "time", "year", "way", "day", "world")
_DOCUMENTS = 8  # of each query
_ROUTES: dict[str, tuple[str, dict[str, Any]]] = {
    "generate": ("completions", {"stream": True, "logprobs": 0}),  # With logprobs, each token is a chunk.
    "embed": ("embeddings", {"encoding_format": "base64"}),
    "rerank": ("rerank", {"return_documents": False}),
}


@dataclass(frozen=True)
class Requests:
    """Without `texts`, each is made up anew, so that no prefix is found in the cache."""

    task: str
    texts: Sequence[str]
    length: int | None
    max_tokens: int

    def body(self) -> dict[str, Any]:
        if self.task == "generate":
            prompt = random.choice(self.texts) if self.texts else random.choices(range(3, 50), k=self.length or 128)
            return {"prompt": prompt, "max_tokens": self.max_tokens, "temperature": 0, "ignore_eos": True}
        if self.task == "embed":
            return {"input": self._text(), "truncate": True}
        return {"query": self._text(), "documents": [self._text() for _ in range(_DOCUMENTS)], "truncate": True}

    def _text(self) -> str:
        return random.choice(self.texts) if self.texts else " ".join(random.choices(_WORDS, k=self.length or 16))


def to_model(model: Model, requests: Requests) -> Send:
    def send() -> Iterator[object]:
        body: Any = requests.body()
        if requests.task == "embed":
            model.embed([body["input"]], truncate=True)
        elif requests.task == "rerank":
            model.rerank(**body)
        else:
            generator, events = model.generator(), SimpleQueue[Event]()
            answer = generator.start(*generator.encode(body.pop("prompt")), events.put, body)
            while not answer.finish_reason:
                yield answer.take(events.get())

    return send


class Remote:
    """Each thread keeps its connection."""

    def __init__(self, url: str, name: str, api_key: str | None) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            self._address = parts.hostname or "", parts.port
        except ValueError as error:
            raise Error(f"--url is {url!r}: {error}") from None
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise Error(f"--url is {url!r}, but must be like http://127.0.0.1:8000")
        self._kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        self._url, self._name, self._root = url, name, parts.path.rstrip("/").removesuffix("/v1")
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._own = threading.local()

    def tensors(self, inputs: Mapping[str, Array]) -> Send:
        described = [
            {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape or [1]}
            | {"parameters": {"binary_data_size": array.nbytes}}
            for name, array in inputs.items()
        ]
        head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
        body = b"".join((head, *(array.tobytes() for array in inputs.values())))
        return lambda: self._post(f"/v2/models/{quote(self._name)}/infer", body, {HEADER_LENGTH: str(len(head))})

    def text(self, requests: Requests) -> Send:
        route, more = _ROUTES[requests.task]

        def send() -> Iterator[object]:
            body = json.dumps({"model": self._name, **requests.body(), **more}).encode()
            return self._post(f"/v1/{route}", body, {"content-type": "application/json"})

        return send

    def _post(self, path: str, body: bytes, headers: dict[str, str]) -> Iterator[object]:
        link = vars(self._own).setdefault("link", self._kind(*self._address, timeout=600))
        try:
            link.request("POST", self._root + path, body, self._headers | headers)
            response = link.getresponse()
            is_stream = "event-stream" in response.getheader("content-type", "")
            for line in response if is_stream else ():
                if line.startswith(b'data: {"error"'):
                    raise http.client.HTTPException(line.decode(errors="replace"))
                if line.startswith(b"data: {"):
                    yield line
            rest = response.read()
        except (OSError, http.client.HTTPException) as error:
            link.close()
            raise Error(f"a request to {self._url} failed: {error}", Status.SYSTEM_ERROR) from None
        if response.status != 200:
            raise Error(f"{self._url} answered {response.status}: {printable(rest[:400].decode(errors='replace'))}")
