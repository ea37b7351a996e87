"""The classes that `buildsys serve --ray` deploys. Each replica runs the application that serves one machine."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
from ray import serve
from starlette.requests import Request
from starlette.responses import Response

from buildsys_runtime.library import Error
from buildsys_runtime.serving.application import Application
from buildsys_runtime.serving.metrics import CONTENT_TYPE, exposition
from buildsys_runtime.serving.nodes import device_number
from buildsys_runtime.serving.options import RAY_PREFIX, ServeOptions
from buildsys_runtime.serving.watching import Watcher

if TYPE_CHECKING:
    from prometheus_client import Metric
    from starlette.types import Receive, Scope, Send

_SECONDS_TO_ANSWER = 5


class Shelf:
    """An actor that has the newest bundle of each model, for replicas that start later or take it up."""

    def __init__(self) -> None:
        self._bundles: dict[str, tuple[str, list[Any]]] = {}

    def put(self, name: str, sha256: str, bundle: list[Any]) -> None:
        """Ray leaves a reference in a list as it is, so the bytes stay in the object store."""
        self._bundles[name] = sha256, bundle

    def get(self, name: str) -> tuple[str, list[Any]]:
        return self._bundles[name]


class Replica:
    def __init__(self, shelf: Any, families: Mapping[str, Sequence[str]], options: ServeOptions) -> None:
        """`families` has, for each model, those of the targets that it may run."""
        self._shelf, self._watching = shelf, ExitStack()
        watchers = {name: Watcher(name, partial(self._hash, name), 0.5) for name in families}
        gpus = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        devices = {name: device_number(each, gpus) for name, each in families.items()}
        self._application = Application({name: self._fetch(name) for name in families}, options, devices)
        for name, watcher in watchers.items():
            self._watching.enter_context(watcher.calling(partial(self._take_up, name)))

    async def __call__(self, request: Request) -> Response:
        return _Delegated(self._application)

    async def describe(self, name: str) -> str:
        model = self._application.models[name].live.model
        return f"{model.target} on {model.device}"

    async def take_up(self, name: str, bundle: list[Any]) -> str | None:
        """Why it keeps the old one, if it does."""
        try:
            await asyncio.to_thread(self._application.models[name].take_up, await bundle[0])
        except Error as error:
            return str(error)
        return None

    async def collect(self) -> tuple[str, list[Metric]]:
        families = self._application.metrics.collect(self._application.models.values())
        return serve.get_replica_context().replica_id.unique_id, families

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        for served in self._application.models.values():
            if served.live.device_error:
                raise served.live.device_error

    def _hash(self, name: str) -> str | None:
        with suppress(ray.exceptions.RayError):  # The command that deployed this may have ended.
            return str(ray.get(self._shelf.get.remote(name))[0])
        return None

    def _fetch(self, name: str) -> bytes:
        _, (bundle,) = ray.get(self._shelf.get.remote(name))
        return bytes(ray.get(bundle))

    def _take_up(self, name: str) -> str | None:
        return self._application.models[name].take_up(self._fetch(name))


class Front:
    """Answers for the server as a whole: under /v2 for whatever no model does, and with every replica's metrics."""

    def __init__(self) -> None:
        self._application = Application({}, ServeOptions())

    async def __call__(self, request: Request) -> Response:
        if request.url.path != "/metrics":
            return _Delegated(self._application)
        names = [name for name in (await asyncio.to_thread(serve.status)).applications if name.startswith(RAY_PREFIX)]
        found = [each for answers in await asyncio.gather(*map(_collect, names)) for each in answers]
        return Response(exposition(dict(each for each in found if isinstance(each, tuple))), media_type=CONTENT_TYPE)


async def _collect(application: str) -> list[Any]:
    """A replica that is starting or has died is left out."""
    with suppress(TimeoutError, ray.exceptions.RayError, serve.exceptions.RayServeException):
        handle = await asyncio.to_thread(serve.get_app_handle, application)
        answers = handle.broadcast("collect").results_async(return_exceptions=True)
        return list(await asyncio.wait_for(answers, _SECONDS_TO_ANSWER))
    return []


class _Delegated(Response):
    """Ray calls a response as an ASGI application."""

    def __init__(self, application: Application) -> None:
        self._application = application

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._application(scope, receive, send)
