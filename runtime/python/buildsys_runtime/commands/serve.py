"""`buildsys serve`."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import click

from buildsys_runtime import Error, Status
from buildsys_runtime.commands.flags import (
    api_key_option,
    entry_option,
    limit_options,
    load_options,
    take_limits,
    together,
)
from buildsys_runtime.serving import server
from buildsys_runtime.serving.options import DEFAULT_QUEUE, ServeOptions, Server, check_name
from buildsys_runtime.terminal import echo_table, size

PORT = click.IntRange(1, 65535)

serve_options = together(
    click.argument("paths", type=Path, nargs=-1, required=True, metavar="BUNDLE..."),
    click.option("--name", "names", multiple=True, metavar="NAME", help="One for each.  [default: the file's stem]"),
    entry_option,
    click.option("--host", default="127.0.0.1", metavar="ADDRESS", help="Where to listen; 0.0.0.0 is everywhere."),
    click.option("--port", type=PORT, default=8000, metavar="N", help="For HTTP."),
    api_key_option,
    click.option(
        "--queue", type=click.IntRange(1, 10**6), default=DEFAULT_QUEUE, metavar="N", help="Waiting requests."
    ),
    click.option("--max-request-mib", type=click.IntRange(1, 2047), default=64, metavar="N", help="Larger ones fail."),
    limit_options,
    load_options,
)


@click.command("serve", context_settings={"show_default": True})
@serve_options
def command(**flags: Any) -> None:
    """Serve bundles over OpenAI's API and the Open Inference Protocol, and take up any that is rebuilt in place."""
    bundles, options = read_flags(**flags)
    serve_until_stopped(server.serving(bundles, options), bundles, options)


def read_flags(
    paths: Sequence[Path], names: Sequence[str], max_request_mib: int, **flags: Any
) -> tuple[dict[str, Path], ServeOptions]:
    if names and len(names) != len(paths):
        raise Error(f"give --name once for each of the {len(paths)} bundles, or not at all")
    if flags["api_key"] is not None and not flags["api_key"].strip():
        raise Error("--api-key is empty")
    names = names or [path.stem for path in paths]
    for name in names:
        check_name(name)
        if names.count(name) > 1:
            raise Error(f"two bundles would be called {name}: give --name for each")
    limits = take_limits(flags)
    return dict(zip(names, paths, strict=True)), ServeOptions(
        request_bytes=max_request_mib << 20, limits=limits, **flags
    )


def serve_until_stopped(
    starting: AbstractContextManager[Server], names: Mapping[str, Path], options: ServeOptions
) -> None:
    with _stopped_by_signals(), starting as started, suppress(KeyboardInterrupt):
        echo_table([*started.facts, ("limits", f"{size(options.request_bytes)} a request, {options.queue} waiting")])
        click.echo(f"Serving {', '.join(names)}; Ctrl-C stops it")
        raise Error(started.wait(), Status.SYSTEM_ERROR)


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
