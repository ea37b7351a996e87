"""Times whole builds of a model against each other: tuned and untuned, or as a graph and as a persistent kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import buildsys_runtime

from buildsys.ir.operations import Array
from buildsys.tuning.devices import Device, device_of, turn_at_the_device
from buildsys.tuning.turns import is_steadily_faster, take_turns

MODES = ("graph", "persistent")
# The default mode stays unless the other is steadily faster by more than a quiet machine's noise.
_LEAST_GAIN = 1.02


def time_bundles(
    bundles: Mapping[str, Path], target: str, inputs: Mapping[str, Array], agrees: Callable[[Array, Array], bool]
) -> dict[str, list[float]]:
    """Each round's microseconds, by name. A bundle whose results differ from the first one's is left out."""
    with turn_at_the_device(), ExitStack() as stack:
        models = {name: stack.enter_context(buildsys_runtime.load(each, target)) for name, each in bundles.items()}
        outputs = {name: model.run(inputs) for name, model in models.items()}
        first, expected = next(iter(outputs.items()))
        sound = [name for name, own in outputs.items() if all(agrees(own[key], expected[key]) for key in expected)]
        device = stack.enter_context(device_of(models[first]))
        timers = {name: _timer(models[name], device.shared_with(models[name]), inputs, outputs[name]) for name in sound}
        times = take_turns(timers)
        del timers, device  # The device's memory goes before the device does.
    return times


def faster_mode(microseconds: Mapping[str, list[float]]) -> str:
    default, other = MODES
    wins = other in microseconds and is_steadily_faster(microseconds[other], microseconds[default], _LEAST_GAIN)
    return other if wins else default


def _timer(
    model: buildsys_runtime.Model, device: Device, inputs: Mapping[str, Array], outputs: Mapping[str, Array]
) -> Callable[[int], float]:
    context = model.context()
    placed = [{name: device.put(array) for name, array in arrays.items()} for arrays in (inputs, outputs)]
    context.bind(*placed, stream=device.stream)

    def seconds(repeats: int) -> float:
        def submit() -> None:
            for _ in range(repeats):
                context.submit()

        submit()  # The first runs capture the graph, and bring this bundle's weights into the caches.
        return device.seconds(context, submit) / repeats

    return seconds
