"""The ASGI application: its routes, the API key, and the end of a request whose client has gone."""

from __future__ import annotations

import asyncio
import hmac
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from buildsys_runtime import __version__
from buildsys_runtime.library import Error
from buildsys_runtime.protocol import HEADER_LENGTH, VERSION, decode_request, describe_model, encode_response
from buildsys_runtime.serving.calls import Call, Refusal, json_response
from buildsys_runtime.serving.completions import chat, completions
from buildsys_runtime.serving.embeddings import embeddings, rerank
from buildsys_runtime.serving.metrics import CONTENT_TYPE, Metrics, exposition
from buildsys_runtime.serving.options import ServeOptions
from buildsys_runtime.serving.served import Served

if TYPE_CHECKING:
    from starlette.types import Receive, Scope, Send

Handler: TypeAlias = Callable[..., Awaitable[Response]]

_STARTED = int(time.time())


class Application:
    def __init__(
        self, bundles: Mapping[str, Path | bytes], options: ServeOptions, devices: Mapping[str, int] | None = None
    ) -> None:
        """`devices` gives each model a device of its own, in place of the options'."""
        self._options, self.metrics = options, Metrics()
        self.models = {
            name: Served(name, bundle, replace(options, device=devices[name]) if devices else options, self.metrics)
            for name, bundle in bundles.items()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        call = Call(Request(scope, receive), self.models, self._options, self.metrics)
        try:
            with call.cleanup:
                await self._answer(call, send)
        except (ClientDisconnect, asyncio.CancelledError) as error:
            call.failure = "cancelled"
            if isinstance(error, asyncio.CancelledError):
                raise
        except Exception:
            call.failure = "internal"
            raise
        finally:
            if call.failure:
                self.metrics.errors.labels(call.name, call.failure).inc()
            elif call.version:
                self.metrics.request.labels(call.name).observe(time.perf_counter() - call.start)

    def close(self) -> None:
        for served in self.models.values():
            served.live.close()

    async def _answer(self, call: Call, send: Send) -> None:
        request = call.request
        try:
            handler, arguments = self._route(request)
            await call.read()
        except Refusal as refusal:
            await call.failed(refusal).response(request.url.path)(request.scope, request.receive, send)
            return

        async def respond() -> None:
            try:
                response = await handler(call, *arguments)
            except (Error, Refusal) as error:
                response = call.failed(error).response(request.url.path)
            await response(request.scope, request.receive, send)

        # After the body, all that a client can do is leave.
        tasks = responding, _ = asyncio.ensure_future(respond()), asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            is_done = responding.done()
            for task in tasks:
                task.cancel()
        if not is_done:
            raise ClientDisconnect
        responding.result()

    def _route(self, request: Request) -> tuple[Handler, tuple[str, ...]]:
        path = request.scope["path"].rstrip("/")
        found = next(((route, match) for route in _ROUTES if (match := route[1].fullmatch(path))), None)
        if self._options.api_key and not (found and found[0][2] in (_health, _metrics)):
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._options.api_key.encode())
            if scheme.lower() != "bearer" or not is_right:
                raise Refusal(401, "unauthorized", "this server needs its API key, as `Authorization: Bearer KEY`")
        if not found:
            raise Refusal(404, "not_found", f"there is no model, version or route at {path[:200]}")
        (method, _, handler), match = found
        if request.method != method:
            raise Refusal(405, "invalid", f"{path[:200]} takes {method}")
        return handler, match.groups()


async def _health(call: Call) -> Response:
    """A device that has failed stays so until the process starts again."""
    errors = [error for served in call.models.values() if (error := served.live.device_error)]
    return json_response({"error": str(errors[0])}, 503) if errors else Response()


async def _metrics(call: Call) -> Response:
    return Response(exposition({"": call.metrics.collect(call.models.values())}), media_type=CONTENT_TYPE)


async def _server(call: Call) -> Response:
    return json_response({"name": "buildsys", "version": __version__, "extensions": ["binary_tensor_data"]})


def _card(served: Served) -> dict[str, Any]:
    own = {"task": served.live.task, "sha256": served.live.sha256}
    return {"id": served.name, "object": "model", "created": _STARTED, "owned_by": "buildsys", **own}


async def _cards(call: Call) -> Response:
    return json_response({"object": "list", "data": [_card(each) for each in call.models.values() if each.live.task]})


async def _one_card(call: Call, name: str) -> Response:
    return json_response(_card(call.find(name)))


async def _describe(call: Call, name: str) -> Response:
    return json_response(describe_model(call.find(name).live.model, name))


async def _ready(call: Call, name: str) -> Response:
    return Response(status_code=503 if call.find(name).live.device_error else 200)


async def _infer(call: Call, name: str) -> Response:
    version = call.use(name, None)
    decoded = decode_request(version.model, call.body, call.request.headers.get(HEADER_LENGTH))
    content, headers = encode_response(name, decoded, await version.batcher().run(decoded.inputs))
    return Response(content, headers=headers)


_MODEL = f"/v2/models/([^/]+)(?:/versions/{VERSION})?"
_PATTERNS: tuple[tuple[str, str, Handler], ...] = (
    ("POST", f"{_MODEL}/infer", _infer),
    ("POST", "/v1/embeddings", embeddings),
    ("POST", "/v1/chat/completions", chat),
    ("POST", "/v1/completions", completions),
    ("POST", "/v[12]/rerank", rerank),
    ("GET", "/v1/models", _cards),
    ("GET", "/v1/models/([^/]+)", _one_card),
    ("GET", "/v2", _server),
    ("GET", "/v2/health/(?:live|ready)", _health),
    ("GET", _MODEL, _describe),
    ("GET", f"{_MODEL}/ready", _ready),
    ("GET", "/metrics", _metrics),
)
_ROUTES = [(method, re.compile(pattern), handler) for method, pattern, handler in _PATTERNS]
