"""The Open Inference Protocol's HTTP routes, as classes for Ray Serve to deploy. They need Starlette, as Ray does."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from buildsys_runtime import Error, Status, __version__, load
from buildsys_runtime.batching import Batcher
from buildsys_runtime.protocol import HEADER_LENGTH, VERSION, decode_request, describe_model, encode_response

_CODES = {Status.INVALID_INPUT: 400, Status.INVALID_ARGUMENT: 400, Status.OUT_OF_MEMORY: 503}
_GZIP_OR_ZLIB = zlib.MAX_WBITS | 32


class ServerEndpoint:
    """Answers under /v2 for whatever no model does."""

    async def __call__(self, request: Request) -> Response:
        path = request.url.path.rstrip("/")
        if path in ("/v2/health/live", "/v2/health/ready"):
            return Response()
        if path == "/v2":
            return JSONResponse({"name": "buildsys", "version": __version__, "extensions": ["binary_tensor_data"]})
        return _failure(404, f"there is no model or route at {path}")


class ModelEndpoint:
    """Answers under /v2/models/NAME."""

    def __init__(
        self, fetch: Callable[[], bytes], name: str, request_bytes: int, entry: str | None, **options: Any
    ) -> None:
        """`options` are those of `load`."""
        self._model = load(fetch(), **options).entry(entry)
        self._batcher = Batcher(self._model)
        self._name, self._request_bytes = name, request_bytes
        self._device_error: Error | None = None

    async def describe(self) -> str:
        return f"{self._model.target} on {self._model.device}"

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._device_error:
            raise self._device_error

    async def __call__(self, request: Request) -> Response:
        route = request.url.path.removeprefix(f"/v2/models/{self._name}").removeprefix(f"/versions/{VERSION}")
        method = {"": "GET", "/ready": "GET", "/infer": "POST"}.get(route)
        if method is None:
            return _failure(404, f"there is no version or route at {request.url.path}")
        if request.method != method:
            return _failure(405, f"{request.url.path} takes {method}")
        if route != "/infer":
            return Response() if route else JSONResponse(describe_model(self._model, self._name))
        try:
            return await self._infer(request)
        except Error as error:
            if error.status == Status.DEVICE_ERROR:
                self._device_error = error
            return _failure(_CODES.get(error.status, 500), str(error))

    async def _infer(self, request: Request) -> Response:
        body = await self._read(request)
        if len(body) > self._request_bytes:
            return _failure(413, f"the request is over the limit of {self._request_bytes} bytes")
        decoded = decode_request(self._model, body, request.headers.get(HEADER_LENGTH))
        content, headers = encode_response(self._name, decoded, await self._batcher.run(decoded.inputs))
        return Response(content, headers=headers)

    async def _read(self, request: Request) -> bytes:
        """Stops as soon as the body is over the limit, before and after decompression."""
        chunks, size = [], 0
        async for chunk in request.stream():
            chunks.append(chunk)
            size += len(chunk)
            if size > self._request_bytes:
                return b"".join(chunks)
        if request.headers.get("content-encoding") not in ("gzip", "deflate"):
            return b"".join(chunks)
        try:
            return zlib.decompressobj(_GZIP_OR_ZLIB).decompress(b"".join(chunks), self._request_bytes + 1)
        except zlib.error as error:
            raise Error(f"the body cannot be decompressed: {error}", Status.INVALID_INPUT) from None


def _failure(code: int, message: str) -> Response:
    return JSONResponse({"error": message.encode(errors="backslashreplace").decode()}, code)
