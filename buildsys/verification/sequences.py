"""Samples for a model with state: runs in a row, each given what the reference left in the one before."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir.operations import Array
from buildsys.ir.symbolic import Symbol, evaluate
from buildsys.ir.tensor import Graph
from buildsys.running.samples import Sample, generate_sample

_GENERATED_RUNS = 3


def run_in_sequence(
    graph: Graph, given: Sequence[Sample], reference: Callable[[Mapping[str, Array]], dict[str, Array]]
) -> Iterator[tuple[Sample, dict[str, Array]]]:
    """Each sample with its state among its inputs, and the reference's outputs that are not state."""
    fed = [value for value in graph.inputs if value.name in graph.feedback.values()]
    free = {extent for value in graph.inputs if value not in fed for extent in value.shape}
    carried = {e: e.low for value in fed for e in value.shape if isinstance(e, Symbol) and e not in free}
    shared = {extent for value in fed for extent in value.shape}
    state: dict[str, Array] = {}
    for number, sample in enumerate(given or [None] * _GENERATED_RUNS):
        # A prompt of several tokens, and then steps no longer than it, so that the state stays small.
        sizes = {
            symbol: size if symbol in shared else max(min(5, size if number else symbol.high), symbol.low)
            for symbol, size in graph.input_dimensions.items()
        }
        sample = sample or generate_sample(graph, sizes | carried, number)
        for value in (value for value in graph.inputs if value not in fed):
            if value.name not in sample.inputs:
                raise BuildError(f"{sample.label}: the input '{value.name}' is missing")
            sizes |= _sizes_of(value.shape, sample.inputs[value.name])
        state = state or {
            value.name: np.zeros([evaluate(extent, sizes | carried) for extent in value.shape], value.dtype.numpy)
            for value in fed
        }
        inputs = sample.inputs | state
        outputs = reference(inputs)
        state = {name: outputs.pop(output) for output, name in graph.feedback.items()}
        for value in fed:
            carried |= {key: size for key, size in _sizes_of(value.shape, state[value.name]).items() if key in carried}
        yield Sample(sample.label, inputs), outputs


def _sizes_of(shape: Sequence[object], array: Array) -> dict[Symbol, int]:
    return {extent: size for extent, size in zip(shape, array.shape, strict=False) if isinstance(extent, Symbol)}
