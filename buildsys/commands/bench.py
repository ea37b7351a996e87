"""`buildsys bench`."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
from buildsys_runtime import Context

from buildsys.commands.flags import Seconds, input_options, load_options
from buildsys.running.opening import open_bundle
from buildsys.running.runs import Runs
from buildsys.terminal import echo_table, printable

_FEWEST_RUNS = 5


@click.command("bench")
@click.argument("bundle", type=Path)
@input_options
@load_options
@click.option("--seconds", type=Seconds(), default=2.0, show_default=True, help="How long to measure.")
@click.option("--launches", is_flag=True, help="Also time each kernel by itself.")
def command(
    bundle: Path,
    input_files: tuple[Path, ...],
    dims: tuple[str, ...],
    entry: str | None,
    seconds: float,
    launches: bool,
    **options: Any,
) -> None:
    """Time a bundle, from the start of a run to its end."""
    with open_bundle(bundle, **options) as model:
        runs = Runs(model.entry(entry), input_files, dims)
        click.echo(f"{model.target} on {model.device}")
        click.echo(printable(runs.label))
        _echo_times("in host memory", _measure(runs, seconds))
        if model.target.startswith("cuda"):
            runs.move_to_device()
            _echo_times("on the device", _measure(runs, seconds))
        if launches:
            _echo_launches(runs, seconds)


def _time(context: Context, launch: int | None = None) -> float:
    start = time.perf_counter()
    context.submit(launch)
    context.wait()
    return (time.perf_counter() - start) * 1e3


def _measure(runs: Runs, seconds: float) -> list[float]:
    for _ in range(3):
        _time(runs.ready())
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < end:
        times.append(_time(runs.ready()))
    return sorted(times)


def _echo_times(place: str, times: Sequence[float]) -> None:
    spread = f"fastest {times[0]:.3f}, 90% under {times[len(times) * 9 // 10]:.3f}, {len(times)} runs"
    click.echo(f"{statistics.median(times):.3f} ms a run with inputs and outputs {place} ({spread})")


def _echo_launches(runs: Runs, seconds: float) -> None:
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
    rows = [
        (f"{sum(each):8.3f}", len(each), name, nodes[name])
        for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]
    click.echo("\nEach launch was submitted and waited for by itself, which its time includes.")
    echo_table([("total ms", "launches", "kernel", "first node"), *rows])
