"""Times whole builds of a model against each other: tuned and untuned, or as a graph and as a persistent kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import buildsys_runtime

from buildsys.ir.operations import Array
from buildsys.ir.symbolic import bounds, evaluate
from buildsys.ir.tensor import Graph
from buildsys.tuning.devices import Device, device_of, turn_at_the_device
from buildsys.tuning.turns import is_steadily_faster, take_turns

MODES = ("graph", "persistent")
# The default mode stays unless the other is steadily faster by more than a quiet machine's noise.
_LEAST_GAIN = 1.02
# A state that grows is timed over the last runs before it has its typical size, a few at a time.
_LAST_RUNS, _RUNS_AT_A_TIME = 112, 4


def time_bundles(
    bundles: Mapping[str, Path],
    target: str,
    inputs: Mapping[str, Array],
    agrees: Callable[[Array, Array], bool],
    most_runs: int | None = None,
) -> dict[str, list[float]]:
    """Each round's microseconds, by name. A bundle whose results differ from the first one's is left out."""
    with turn_at_the_device(), ExitStack() as stack:
        models = {name: stack.enter_context(buildsys_runtime.load(each, target)) for name, each in bundles.items()}
        outputs = {name: model.run(inputs) for name, model in models.items()}
        first, expected = next(iter(outputs.items()))
        sound = [name for name, own in outputs.items() if all(agrees(own[key], expected[key]) for key in expected)]
        device = stack.enter_context(device_of(models[first]))
        timers = {
            name: _timer(models[name], device.shared_with(models[name]), inputs, outputs[name], most_runs)
            for name in sound
        }
        times = take_turns(timers)
        del timers, device  # The device's memory goes before the device does.
    return times


def runs_to_typical_state(graph: Graph) -> int | None:
    """How many typical runs there are, up to the one that has a typical state; None if that never grows."""
    pasts = {value.name: value for value in graph.inputs}
    extents = (
        (evaluate(before, graph.dimensions), evaluate(after, graph.dimensions), bounds(before)[0])
        for present, past in graph.feedback.items()
        for before, after in zip(pasts[past].shape, graph.outputs[present].shape, strict=False)
    )
    return min(
        ((before - low) // (after - before) + 1 for before, after, low in extents if after > before), default=None
    )


def faster_mode(microseconds: Mapping[str, list[float]]) -> str:
    default, other = MODES
    wins = other in microseconds and is_steadily_faster(microseconds[other], microseconds[default], _LEAST_GAIN)
    return other if wins else default


def _timer(
    model: buildsys_runtime.Model,
    device: Device,
    inputs: Mapping[str, Array],
    outputs: Mapping[str, Array],
    most_runs: int | None,
) -> Callable[[int], float]:
    context = model.context()
    placed = [{name: device.put(array) for name, array in arrays.items()} for arrays in (inputs, outputs)]
    context.bind(*placed, stream=device.stream)
    runs = 0

    def submit(count: int) -> None:
        nonlocal runs
        for _ in range(count):
            if runs == most_runs:
                runs = 0
                context.reset()
                context.bind(*placed, stream=device.stream)
            context.submit()
            runs += 1

    def seconds(repeats: int) -> float:
        repeats = min(repeats, _RUNS_AT_A_TIME) if most_runs else repeats
        submit(repeats)  # The first runs capture the graph, and bring this bundle's weights into the caches.
        return device.seconds(context, partial(submit, repeats)) / repeats

    submit(max(0, (most_runs or 0) - _LAST_RUNS))
    return seconds
