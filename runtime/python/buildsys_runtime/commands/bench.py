"""`buildsys bench`."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from buildsys_runtime import Context, Error, load
from buildsys_runtime.arrays import numpy_dtype
from buildsys_runtime.commands import flags
from buildsys_runtime.contents import entry_manifest, read_manifest
from buildsys_runtime.samples import in_types, read_arrays, read_texts
from buildsys_runtime.terminal import echo_json, echo_table, printable
from buildsys_runtime.timing.clients import Remote, Requests, Send, to_model
from buildsys_runtime.timing.load import measure, plot, table
from buildsys_runtime.timing.runs import Runs, generate_inputs

_FEWEST_RUNS = 5
_MOST_CLIENTS = 4096
_PLACES = {"host": "in host memory", "on_device": "on the device"}


@click.command("bench")
@click.argument("bundle", type=Path)
@flags.input_options
@flags.load_options
@click.option("--seconds", type=flags.Seconds(), default=2.0, show_default=True, help="How long to measure.")
@click.option("--launches", is_flag=True, help="Also time each kernel by itself.")
@click.option("--url", metavar="URL", help="Load the server there, which serves this bundle.")
@click.option("--name", metavar="NAME", help="The model's name on it.  [default: the file's stem]")
@flags.api_key_option
@click.option("--clients", metavar="N,N...", help="How many send at once, for each measurement.  [default: 1,4,16]")
@flags.texts_option
@click.option(
    "--length", type=click.IntRange(1, 1 << 20), metavar="N", help="Of made-up prompts in tokens, or texts in words."
)
@click.option(
    "--max-tokens", type=click.IntRange(1), default=32, show_default=True, metavar="N", help="Of each answer."
)
@flags.limit_options
@flags.json_option
def command(
    bundle: Path,
    input_files: tuple[Path, ...],
    dims: tuple[str, ...],
    entry: str | None,
    seconds: float,
    launches: bool,
    url: str | None,
    name: str | None,
    api_key: str | None,
    clients: str | None,
    texts_file: Path | None,
    length: int | None,
    max_tokens: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Time a bundle's runs; or, with a task or a --url, its throughput and latency under load."""
    limits, manifest = flags.take_limits(options), entry_manifest(read_manifest(bundle), entry)
    task = None if input_files or dims or launches else manifest.get("task")
    if not task and (texts_file or length or (clients and not url)):
        raise Error("--texts and --length are for a task, and --clients for a task or a --url; none goes with tensors")
    requests = task and Requests(task, read_texts(texts_file) if texts_file else (), length, max_tokens)
    if url:
        remote = Remote(url, name or bundle.stem, api_key)
        send = remote.text(requests) if requests else remote.tensors(_inputs(manifest, input_files, dims))
        result = {"url": url, "load": _sweep(send, clients, seconds)}
    else:
        with load(bundle, **options, **limits) as whole:
            model = whole.entry(entry)
            result = {"target": model.target, "device": model.device}
            if requests:
                result["load"] = _sweep(to_model(model, requests), clients, seconds)
            else:
                result |= _time_runs(Runs(model, input_files, dims), seconds, launches)
    (echo_json if as_json else _echo)(result)


def _inputs(manifest: Mapping[str, Any], files: Sequence[Path], dims: Sequence[str]) -> dict[str, Any]:
    if len(files) + bool(dims) > 1:
        raise Error("with --url, give one --input, or --dim")
    types = {tensor["name"]: numpy_dtype(tensor["dtype"]) for tensor in manifest["inputs"]}
    return in_types(read_arrays(files[0]), types) if files else generate_inputs(manifest, dims)


def _sweep(send: Send, clients: str | None, seconds: float) -> Any:
    counts = [int(each) if each.strip().isdecimal() else 0 for each in (clients or "1,4,16").split(",")]
    if not all(0 < count <= _MOST_CLIENTS for count in counts):
        raise Error(f"--clients takes numbers from 1 to {_MOST_CLIENTS}, as in 1,4,16")
    measure(send, 1, 0)
    return [measure(send, count, seconds) for count in counts]


def _time_runs(runs: Runs, seconds: float, launches: bool) -> dict[str, Any]:
    result: dict[str, Any] = {"inputs": runs.label, "host": _measure(runs, seconds)}
    if runs.model.target.startswith("cuda"):
        runs.move_to_device()
        result["on_device"] = _measure(runs, seconds)
    return result | ({"kernels": _time_launches(runs, seconds)} if launches else {})


def _echo(result: Mapping[str, Any]) -> None:
    click.echo(printable(result.get("url") or f"{result['target']} on {result['device']}"))
    if points := result.get("load"):
        echo_table(table(points))
        for failure in [each["first_failure"] for each in points if each["failed"]][:1]:
            click.echo(f"The first failure: {failure}")
        if len(points) > 1:
            click.echo("\n".join(["", *plot(points)]))
        return
    click.echo(printable(result["inputs"]))
    for key, place in _PLACES.items():
        if times := result.get(key):
            spread = f"fastest {times['fastest_ms']:.3f}, 90% under {times['p90_ms']:.3f}, {times['runs']} runs"
            click.echo(f"{times['median_ms']:.3f} ms a run with inputs and outputs {place} ({spread})")
    if "kernels" in result:
        rows = [(f"{each['ms']:8.3f}", each["launches"], each["kernel"], each["node"]) for each in result["kernels"]]
        click.echo("\nEach launch was submitted and waited for by itself, which its time includes.")
        echo_table([("total ms", "launches", "kernel", "first node"), *rows])


def _time(context: Context, launch: int | None = None) -> float:
    start = time.perf_counter()
    context.submit(launch)
    context.wait()
    return (time.perf_counter() - start) * 1e3


def _measure(runs: Runs, seconds: float) -> dict[str, float]:
    for _ in range(3):
        _time(runs.ready())
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < end:
        times.append(_time(runs.ready()))
    times.sort()
    return {
        "median_ms": statistics.median(times),
        "fastest_ms": times[0],
        "p90_ms": times[len(times) * 9 // 10],
        "runs": len(times),
    }


def _time_launches(runs: Runs, seconds: float) -> list[dict[str, Any]]:
    """Launches run in order, so that each reads what it would in a whole run."""
    context = runs.context
    kernels = {position: name for position, name in enumerate(context.kernels()) if name}
    rounds: list[Mapping[int, float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_RUNS or time.perf_counter() < end:
        rounds.append({position: _time(context, position) for position in kernels})
    times = defaultdict(list)
    nodes: dict[str, str] = {}
    for position, name in kernels.items():
        times[name].append(statistics.median(each[position] for each in rounds))
        nodes.setdefault(name, "".join(runs.steps[position]["nodes"][:1]))
    slowest_first = sorted(times.items(), key=lambda item: -sum(item[1]))
    return [
        {"kernel": name, "ms": sum(each), "launches": len(each), "node": nodes[name]} for name, each in slowest_first
    ]
