"""Measures the ranges of tensors on the recipe's samples, unless the lock file has pinned them."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import bounds
from buildsys.ir.tensor import Graph
from buildsys.passes.tensor.sampling import evaluate_samples
from buildsys.progress import step
from buildsys.recipe.options import TargetOptions

_LEVELS_AN_OCTAVE, _LEVELS = 4, 16
_SMALLEST_RANGE, _LARGEST_RANGE = 1e-30, 1e40  # Past these, a scale or its reciprocal may not fit a float.


@dataclass(frozen=True)
class Span:
    """A tensor, once each channel is divided by its share, lies between `low` and `high`.

    A few channels of a transformer are many times larger than the rest. As in SmoothQuant, shares move half of that
    difference into the weights, so that the small channels keep their precision.
    """

    low: float
    high: float
    levels: str  # a hexadecimal digit for each channel, or nothing if all are 0

    @staticmethod
    def of(lows: Array, highs: Array) -> Span:
        sizes = np.maximum(np.maximum(-lows, highs), _SMALLEST_RANGE)
        levels = np.minimum(np.log2(sizes.max() / sizes) * _LEVELS_AN_OCTAVE / 2, _LEVELS - 1).astype(int)
        shares = _shares(levels)
        digits = "".join(f"{level:x}" for level in levels) if levels.any() else ""
        return Span((lows / shares).min(), (highs / shares).max(), digits)

    @staticmethod
    def parse(name: str, text: str, channels: int) -> Span:
        number = r"([-+]?\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)"
        match = re.fullmatch(rf"{number} +{number}(?: +([0-9a-f]{{{channels}}}))?", text.strip())
        low, high = (float(match[1]), float(match[2])) if match else (0, 0)
        if not match or not (-_LARGEST_RANGE <= low <= 0 <= high <= _LARGEST_RANGE and high - low >= _SMALLEST_RANGE):
            digits = ", and then a hexadecimal digit for each channel or for none" if channels else ""
            raise BuildError(
                f"the lock file's range of '{name}' is damaged: it must be two numbers with 0 between them{digits}; "
                "remove it to have it measured again"
            )
        return Span(low, high, match[3] or "")

    @property
    def shares(self) -> Array:
        return _shares(np.array([int(digit, 16) for digit in self.levels or "0"]))

    def __str__(self) -> str:
        return f"-{abs(self.low):.4e} {abs(self.high):.4e} {self.levels}".strip()


def _shares(levels: Array) -> Array:
    return np.array([2 ** (-level / _LEVELS_AN_OCTAVE) for level in range(_LEVELS)], np.float32)[levels]


def calibrated_ranges(
    graph: Graph, by_channel: dict[Value, bool], options: TargetOptions, key: str, clips: bool = True
) -> dict[Value, Span]:
    """Those that `options.calibration` lacks are added to it. `key` is the recipe's setting that asks for them.

    Unless the setting `clips` values to their ranges, a tensor may be zero in every sample, or not finite.
    """
    keys, known = _keys(graph, by_channel), options.calibration.ranges
    if missing := {value: by_channel[value] for value, name in keys.items() if name not in known}:
        known |= {keys[value]: str(each) for value, each in _measure(graph, missing, options, key, clips).items()}
    options.calibration.used.update(keys.values())
    channels = {value: bounds(value.shape[-1])[1] if each else 0 for value, each in by_channel.items()}
    return {value: Span.parse(name, known[name], channels[value]) for value, name in keys.items()}


def _keys(graph: Graph, by_channel: dict[Value, bool]) -> dict[Value, str]:
    """What the lock file calls each range. A key means the same whichever other layers a recipe quantises."""
    keys, seen = {}, Counter[str]()
    for value in dict.fromkeys((*graph.inputs, *(node.output for node in graph.nodes), *by_channel)):
        seen[value.name] += 1  # Passes need not keep names distinct.
        if value in by_channel:
            number = f" {seen[value.name]}" if seen[value.name] > 1 else ""
            keys[value] = value.name + number + (f", {value.shape[-1]} channels" if by_channel[value] else "")
    return keys


def _measure(
    graph: Graph, by_channel: dict[Value, bool], options: TargetOptions, key: str, clips: bool
) -> dict[Value, Span]:
    lows, highs = ({value: np.zeros(1) for value in by_channel} for _ in range(2))
    with step("Calibrating"):
        for path, arrays in evaluate_samples(graph, options, key):
            for value, has_channels in by_channel.items():
                table = arrays[value].astype(np.float32).reshape(-1, arrays[value].shape[-1] if has_channels else 1)
                if not clips:
                    table = np.where(np.isfinite(table), table, 0)
                elif not np.isfinite(table).all():
                    raise BuildError(f"cannot calibrate with {path}: {_why_not_finite(value, graph, arrays)}")
                lows[value] = np.minimum(lows[value], table.min(0, initial=0))
                highs[value] = np.maximum(highs[value], table.max(0, initial=0))
    for value in (each for each in by_channel if max(-lows[each].min(), highs[each].max()) < _SMALLEST_RANGE):
        if clips:
            raise BuildError(
                f"cannot calibrate: '{value.name}' is zero or empty in every sample, so any real value would be "
                "clipped; give real inputs as samples, or keep the layer that reads it in fp32 with a precision rule"
            )
        highs[value] += 1
    return {value: Span.of(lows[value], highs[value]) for value in by_channel}


def _why_not_finite(value: Value, graph: Graph, arrays: dict[Value, Array]) -> str:
    inputs = (each for each in graph.inputs if each.dtype.is_float and not np.isfinite(arrays[each]).all())
    suspects = "".join(f", and its input '{each.name}' has such a value" for each in inputs if each is not value)
    return f"it makes '{value.name}' infinite or NaN{suspects}"
