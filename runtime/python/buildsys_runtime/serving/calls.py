"""One HTTP request, as a route's function gets it, and the ways in which it can fail."""

from __future__ import annotations

import asyncio
import json
import re
import time
import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from buildsys_runtime.library import Error, Status
from buildsys_runtime.serving.metrics import Metrics
from buildsys_runtime.serving.options import ServeOptions
from buildsys_runtime.serving.served import Served, Version

Result = TypeVar("Result")

_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32
_SMALL_BODY = 4096
_TOO_LONG = re.compile(r"ha(s|ve) \d+ (tokens|characters), and")
_STATUSES = {
    Status.INVALID_INPUT: (400, "invalid"),
    Status.INVALID_ARGUMENT: (400, "invalid"),
    Status.BUSY: (503, "busy"),
    Status.OUT_OF_MEMORY: (503, "out_of_memory"),
}
_OPENAI_TYPES = {401: "authentication_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {"unauthorized": "invalid_api_key", "busy": "queue_full"}


class Refusal(Exception):
    """`cause` is one of the metrics' `CAUSES`. `param` and `code` are as in OpenAI's errors."""

    def __init__(self, status: int, cause: str, message: str, param: str | None = None, code: str = "") -> None:
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.cause, self._param, self._code = status, cause, param, code

    @staticmethod
    def of(error: Error) -> Refusal:
        is_too_long = _TOO_LONG.search(str(error)) and error.status == Status.INVALID_INPUT
        code = "context_length_exceeded" if is_too_long else ""
        return Refusal(*_STATUSES.get(error.status, (500, "internal")), str(error), code=code)

    def for_openai(self) -> dict[str, Any]:
        kind, code = _OPENAI_TYPES.get(self.status, "invalid_request_error"), _OPENAI_CODES.get(self.cause)
        return {"error": {"message": str(self), "type": kind, "param": self._param, "code": self._code or code}}

    def response(self, path: str) -> Response:
        headers = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}.get(self.status)
        return json_response(
            self.for_openai() if path.startswith("/v1/") else {"error": str(self)}, self.status, headers
        )


class Call:
    def __init__(self, request: Request, models: Mapping[str, Served], options: ServeOptions, metrics: Metrics) -> None:
        self.request, self.models, self.options, self.metrics = request, models, options, metrics
        self.start, self.body = time.perf_counter(), b""
        self.cleanup = ExitStack()  # once the answer has been sent, or the client has gone
        self.name = ""  # of the model, once it is known
        self.version: Version | None = None
        self.failure: str | None = None

    async def read(self) -> None:
        """Stops as soon as the body is over the limit, before and after decompression."""
        chunks, size, limit = [], 0, self.options.request_bytes
        async for chunk in self.request.stream():
            chunks.append(chunk)
            if (size := size + len(chunk)) > limit:
                break
        self.body = b"".join(chunks)
        if size <= limit and self.request.headers.get("content-encoding") in ("gzip", "deflate"):
            try:
                self.body = zlib.decompressobj(_GZIP_OR_ZLIB).decompress(self.body, limit + 1)
            except zlib.error as error:
                raise Refusal(400, "invalid", f"the body cannot be decompressed: {error}") from None
        if len(self.body) > limit:
            raise Refusal(413, "too_large", f"the request is over the limit of {limit} bytes")

    def find(self, name: str) -> Served:
        if name not in self.models:
            message = f"there is no model {name[:200]!r}; there are {', '.join(self.models)}"
            raise Refusal(404, "not_found", message, "model", "model_not_found")
        return self.models[name]

    def use(self, name: str | None, task: str | None) -> Version:
        """The name may be left out if only one model has the task."""
        able = [each.name for each in self.models.values() if each.live.task == task]
        if not name and len(able) != 1:
            raise Refusal(400, "invalid", f"name a model; those that {task} are: {', '.join(able) or 'none'}", "model")
        served = self.find(name or able[0])
        self.name, self.version = served.name, self.cleanup.enter_context(served.current())
        if self.version.task != task and (task or self.version.task == "generate"):
            has = f"has the task {self.version.task}" if self.version.task else "has no task"
            raise Refusal(400, "invalid", f"{self.name} {has}, and does not answer at {self.request.url.path}", "model")
        if task != "generate" and self.version.users > self.options.queue + 1:  # The engine has a bound of its own.
            raise Refusal(503, "busy", f"the queue is full, with {self.options.queue} requests")
        return self.version

    async def compute(self, work: Callable[[], Result]) -> Result:
        """Work that grows with the body leaves the event loop, unless it costs less than the change of thread."""
        return work() if len(self.body) <= _SMALL_BODY else await asyncio.to_thread(work)

    def failed(self, error: Error | Refusal) -> Refusal:
        if self.version and isinstance(error, Error) and error.status == Status.DEVICE_ERROR:
            self.version.device_error = error
        refusal = Refusal.of(error) if isinstance(error, Error) else error
        self.failure = refusal.cause
        return refusal


def to_json(content: object) -> bytes:
    return json.dumps(content, ensure_ascii=False, separators=(",", ":")).encode()


def json_response(content: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")
