"""Serves bundles from this process, with uvicorn."""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from buildsys_runtime.contents import signature
from buildsys_runtime.library import Error, Status
from buildsys_runtime.serving.options import DRAIN_SECONDS, ServeOptions, Server, address, routes_of
from buildsys_runtime.serving.watching import Watcher

if TYPE_CHECKING:
    from buildsys_runtime.serving.served import Served

_IDLE_SECONDS = 75  # Longer than clients and load balancers keep a connection, so that they close it first.


@contextmanager
def serving(bundles: Mapping[str, Path], options: ServeOptions) -> Iterator[Server]:
    """Yields once every model is ready. On leaving, requests in flight finish."""
    try:
        import uvicorn

        from buildsys_runtime.serving.application import Application
    except ImportError as error:
        raise Error(f"serving needs the `serve` extra of this package ({error})", Status.UNAVAILABLE) from error
    watchers = {name: Watcher(name, partial(signature, path)) for name, path in bundles.items()}
    with ExitStack() as stack:
        listener = stack.enter_context(_listening(options.host, options.port))
        application = stack.enter_context(closing(Application(bundles, options)))
        for name, served in application.models.items():
            stack.enter_context(watchers[name].calling(partial(served.take_up, bundles[name])))
        quiet = {"log_level": "warning", "access_log": False, "server_header": False}
        timeouts = {"timeout_keep_alive": _IDLE_SECONDS, "timeout_graceful_shutdown": DRAIN_SECONDS}
        settings: dict[str, Any] = {"lifespan": "off", "ws": "none", "proxy_headers": False, **quiet, **timeouts}
        server = uvicorn.Server(uvicorn.Config(application, **settings))
        # On the main thread it would take the signals for itself.
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while thread.is_alive() and not server.started:
                time.sleep(0.005)
            url = f"http://{address(options.host, options.port)}"
            facts = [("HTTP", url + ", with an API key" * bool(options.api_key)), ("metrics", f"{url}/metrics")]
            yield Server([*map(_facts, application.models.values()), *facts], partial(_wait, thread))
        finally:
            server.should_exit = True
            thread.join()


def _facts(served: Served) -> tuple[str, str]:
    model = served.live.model
    return served.name, f"{model.target} on {model.device}, at {routes_of(served.name, model.interface)}"


def _wait(thread: threading.Thread) -> str:
    while thread.is_alive():  # An interrupted `join` would take the thread for ended.
        time.sleep(0.5)
    return "the server ended by itself; its log is above"


def _listening(host: str, port: int) -> socket.socket:
    try:
        family, *_, (found, *_) = min(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM))
        listener = socket.create_server((found, port), family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot listen on {address(host, port)} (--host, --port): {error}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    return listener
