"""`buildsys serve`."""

from __future__ import annotations

import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from buildsys.commands.flags import load_options
from buildsys.errors import BuildError
from buildsys.serving import ray_cluster, triton_server
from buildsys.serving.options import ServeOptions
from buildsys.serving.repository import read_servable
from buildsys.serving.triton_config import DEFAULT_QUEUE, IDLE_SECONDS
from buildsys.terminal import echo_table, size

_PORT = click.IntRange(1, 65535)


@click.command("serve", context_settings={"show_default": True})
@click.argument("bundle", type=Path)
@click.option("--name", metavar="NAME", help="The model's name.  [default: the file's stem]")
@click.option("--entry", metavar="NAME", help="One of its entry points.  [default: the first]")
@click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen; 0.0.0.0 is everywhere.")
@click.option("--port", type=_PORT, default=8000, metavar="N", help="For HTTP.")
@click.option("--grpc-port", type=_PORT, metavar="N", help="[default: the port plus 1]")
@click.option("--metrics-port", type=_PORT, metavar="N", help="[default: the port plus 2]")
@click.option("--ray", "cluster", metavar="ADDRESS", help="Run on this Ray cluster, not in Triton.")
@click.option("--replicas", type=click.IntRange(1, 4096), metavar="N", help="[default: 1, or one for each Ray node]")
@click.option("--queue", type=click.IntRange(1, 10**6), default=DEFAULT_QUEUE, metavar="N", help="Waiting requests.")
@click.option("--max-request-mib", type=click.IntRange(1, 2047), default=64, metavar="N", help="Larger ones fail.")
@load_options
def command(bundle: Path, name: str | None, cluster: str | None, max_request_mib: int, **flags: Any) -> None:
    """Serve a bundle over the Open Inference Protocol, until interrupted."""
    options = ServeOptions(bundle, bundle.stem if name is None else name, request_bytes=max_request_mib << 20, **flags)
    manifest = read_servable(bundle, options.name, options.target, options.entry)
    if cluster is None:
        starting = triton_server.serving(options, manifest)
    else:
        starting = ray_cluster.serving(options, manifest, cluster)
    with _stopped_by_signals(), starting as server, suppress(KeyboardInterrupt):
        queue = f"{options.queue} waiting"
        if manifest.get("state"):
            queue = f"{options.replicas or 1} sequences at once, each idle for at most {IDLE_SECONDS} s"
        echo_table([*server.facts.items(), ("limits", f"{size(options.request_bytes)} a request, {queue}")])
        click.echo(f"Serving {options.name}; Ctrl-C stops it")
        raise BuildError(server.wait())


@contextmanager
def _stopped_by_signals() -> Iterator[None]:
    """A supervisor's SIGTERM, and a closed terminal's SIGHUP, get the same orderly end as Ctrl-C."""
    numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * (signal.getsignal(signal.SIGHUP) != signal.SIG_IGN)
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
