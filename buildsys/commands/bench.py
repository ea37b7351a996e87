"""`buildsys bench`."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np
from buildsys_runtime import Context, DeviceArray, Model

from buildsys.commands.opening import load_options, open_bundle, with_model_types
from buildsys.commands.samples import read_sample
from buildsys.commands.text import echo_table, printable
from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array

_FEWEST_RUNS = 5


@click.command("bench")
@click.argument("bundle", type=Path)
@click.option("-i", "--input", "input_file", type=Path, metavar="IN.npz", help="[default: generated]")
@click.option("--dim", "dims", multiple=True, metavar="NAME=SIZE", help="Generate at this size, not the typical one.")
@load_options
@click.option("--seconds", type=click.FloatRange(0), default=2.0, show_default=True, help="How long to measure.")
@click.option("--launches", is_flag=True, help="Also time each kernel by itself.")
def command(
    bundle: Path, input_file: Path | None, dims: tuple[str, ...], seconds: float, launches: bool, **options: Any
) -> None:
    """Time a bundle, from the start of a run to its end."""
    if input_file and dims:
        raise BuildError("--dim is for generated inputs, so it cannot go with --input")
    with open_bundle(bundle, **options) as model, model.context() as context:
        inputs = with_model_types(read_sample(input_file).inputs, model) if input_file else _generate(model, dims)
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        click.echo(f"{model.target} on {model.device}")
        click.echo(printable(f"{input_file or 'generated inputs'}: {shapes}"))
        outputs = context.bind(inputs)
        _echo_times("in host memory", _measure(context, seconds))
        if model.target.startswith("cuda"):
            on_device = [{name: DeviceArray(model, each) for name, each in side.items()} for side in (inputs, outputs)]
            context.bind(on_device[0], on_device[1])
            _echo_times("on the device", _measure(context, seconds))
        if launches:
            _echo_launches(model, context, seconds)


def _generate(model: Model, dims: Sequence[str]) -> dict[str, Array]:
    """Floats are normal. Everything else is 1, which keeps a mask open and is an index into any table of two rows."""
    sizes = {}
    for name, _, size in (text.rpartition("=") for text in dims):
        if not name or not size.isdecimal():
            raise BuildError("--dim takes NAME=SIZE, as in batch=8")
        if name not in (known := model.manifest["dims"]):
            raise BuildError(f"the model has no dimension {name!r}; it has {', '.join(known) or 'none'}")
        if not known[name]["min"] <= int(size) <= known[name]["max"]:
            raise BuildError(f"{name} is {size}, but must be from {known[name]['min']} to {known[name]['max']}")
        sizes[name] = int(size)
    random, inputs = np.random.default_rng(0), {}
    for tensor in model.manifest["inputs"]:
        axes = zip(tensor["shape"], tensor["typical_shape"], strict=True)
        shape, dtype = [sizes.get(extent, typical) for extent, typical in axes], DType(tensor["dtype"])
        inputs[tensor["name"]] = np.asarray(
            random.standard_normal(shape) if dtype.is_float else np.ones(shape), dtype.numpy
        )
    return inputs


def _time(context: Context, launch: int | None = None) -> float:
    start = time.perf_counter()
    context.submit(launch)
    context.wait()
    return (time.perf_counter() - start) * 1e3


def _measure(context: Context, seconds: float) -> list[float]:
    for _ in range(3):
        _time(context)
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _FEWEST_RUNS or time.perf_counter() < end:
        times.append(_time(context))
    return sorted(times)


def _echo_times(place: str, times: Sequence[float]) -> None:
    spread = f"fastest {times[0]:.3f}, 90% under {times[len(times) * 9 // 10]:.3f}, {len(times)} runs"
    click.echo(f"{statistics.median(times):.3f} ms a run with inputs and outputs {place} ({spread})")


def _echo_launches(model: Model, context: Context, seconds: float) -> None:
    """Launches run in order, so that each reads what it would in a whole run."""
    kernels = {position: name for position, name in enumerate(context.kernels()) if name}
    rounds: list[Mapping[int, float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _FEWEST_RUNS or time.perf_counter() < end:
        rounds.append({position: _time(context, position) for position in kernels})
    times = defaultdict(list)
    nodes: dict[str, str] = {}
    for position, name in kernels.items():
        times[name].append(statistics.median(each[position] for each in rounds))
        nodes.setdefault(name, "".join(model.manifest["targets"][model.target]["steps"][position]["nodes"][:1]))
    rows = [
        (f"{sum(each):8.3f}", len(each), name, nodes[name])
        for name, each in sorted(times.items(), key=lambda item: -sum(item[1]))
    ]
    click.echo("\nEach launch was submitted and waited for by itself, which its time includes.")
    echo_table([("total ms", "launches", "kernel", "first node"), *rows])
