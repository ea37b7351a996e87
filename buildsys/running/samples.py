"""Inputs to check and time a model with: read from files, or generated so that they are valid."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from buildsys_runtime import Error
from buildsys_runtime.samples import in_types

from buildsys.errors import BuildError
from buildsys.ir.interning import postorder
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Scalar, Value, loads
from buildsys.ir.symbolic import Index, Symbol, evaluate, symbols
from buildsys.ir.tensor import Graph
from buildsys.recipe.sample_files import read_arrays

Sizes = Mapping[Symbol, int]

_FARTHEST_REPAIR = 1024


@dataclass(frozen=True)
class Sample:
    label: str
    inputs: dict[str, Array]


def read_sample(path: Path, graph: Graph) -> Sample:
    try:
        return Sample(path.name, in_types(read_arrays(path), {value.name: value.dtype.numpy for value in graph.inputs}))
    except Error as error:
        raise BuildError(f"the sample {path} does not fit: {error}") from None


def generate_samples(graph: Graph) -> list[Sample]:
    """The typical shape, then an odd one, then a small one."""
    typical = graph.input_dimensions
    odd = {symbol: 3 if size < 3 else size * 2 // 7 | 1 for symbol, size in typical.items()}
    small = {symbol: 2 if size < 3 else min(size, 5) for symbol, size in typical.items()}
    found = [sizes for wanted in (typical, odd, small) if (sizes := nearest_valid_sizes(graph, wanted)) is not None]
    if not found:
        raise BuildError("found no input shapes that the model accepts; give inputs under `samples` in the recipe")
    distinct = [sizes for position, sizes in enumerate(found) if sizes not in found[:position]]
    return [generate_sample(graph, sizes, seed) for seed, sizes in enumerate(distinct)]


def nearest_valid_sizes(graph: Graph, wanted: Sizes) -> Sizes | None:
    """Moves one dimension at a time until every requirement holds."""
    sizes = {symbol: min(max(size, symbol.low), symbol.high) for symbol, size in wanted.items()}
    needed = [*(each.condition for each in graph.requirements), *graph.sample_rules.conditions]

    def broken(sizes: Sizes) -> list[Index]:
        return [each for each in needed if symbols(each) <= sizes.keys() and evaluate(each, sizes) < 0]

    while conditions := broken(sizes):
        candidates = (
            sizes | {symbol: size}
            for distance in range(1, _FARTHEST_REPAIR)
            for symbol in sorted(symbols(conditions[0]), key=lambda symbol: symbol.name)
            for size in (sizes[symbol] + distance, sizes[symbol] - distance)
            if max(symbol.low, 1) <= size <= symbol.high
        )
        sizes = next((candidate for candidate in candidates if len(broken(candidate)) < len(conditions)), {})
        if not sizes:
            return None
    return sizes


def generate_sample(graph: Graph, sizes: Sizes, seed: int = 0) -> Sample:
    """Floats are normal; indices lie within what they index; an input called a mask pads every row but the first."""
    random, limits, inputs = np.random.default_rng(seed), _index_limits(graph, sizes), {}
    totals = _evaluated(graph.sample_rules.totals, sizes)
    for value in graph.inputs:
        shape = tuple(int(evaluate(extent, sizes)) for extent in value.shape)
        is_mask = "mask" in value.name.lower() and shape
        if (default := graph.leeway.defaults.get(value.name)) is not None:
            if _default_fits(graph, value, shape):
                continue
            data: Array = np.resize(default, shape)
        elif value in totals:
            data = np.diff(np.linspace(0, totals[value], int(np.prod(shape)) + 1).astype(int)).reshape(shape)
        elif value in limits and not is_mask:
            data = random.integers(0, max(1, min(limits[value], int(value.dtype.highest))), shape)
        elif is_mask:
            lengths = np.linspace(shape[-1], (shape[-1] + 1) // 2, int(np.prod(shape[:-1])))
            # Where positions are counted from a mask, as for GroupQueryAttention, results at padding are unspecified.
            data = (np.arange(shape[-1]) < lengths.reshape(*shape[:-1], 1)) | (value in limits)
        elif value.dtype.is_float:
            data = random.standard_normal(shape)
        else:
            data = random.integers(1, 4, shape) if value.dtype.is_integer else random.integers(0, 2, shape)
        inputs[value.name] = np.asarray(data).astype(value.dtype.numpy)
    return Sample(", ".join(f"{symbol}={size}" for symbol, size in sizes.items()) or "generated", inputs)


def _default_fits(graph: Graph, value: Value, shape: tuple[int, ...]) -> bool:
    """An input can be left out unless the others settle one of its axes at a size that its default lacks."""
    defaults = graph.leeway.defaults
    settled = {x for other in graph.inputs if other.name not in defaults for e in other.shape for x in symbols(e)}
    return all(
        stored == shape[axis]
        or settled.isdisjoint(symbols(value.shape[axis]))
        or (stored == 1 and (value.name, axis) in graph.leeway.stretches)
        for axis, stored in enumerate(defaults[value.name].shape)
    )


def _evaluated(rules: Mapping[Value, Index], sizes: Sizes) -> dict[Value, int]:
    return {value: int(evaluate(index, sizes)) for value, index in rules.items() if symbols(index) <= sizes.keys()}


def _index_limits(graph: Graph, sizes: Sizes) -> dict[Value, int]:
    """For each integer input that indices are computed from, the shortest axis that they index."""

    def integer_operands(value: Value) -> list[Value]:
        reads = graph.producers[value].loads if value in graph.producers else ()
        indices = {part.value for load in reads for part in loads(*load.children)}
        return [load.value for load in reads if load.value.dtype.is_integer and load.value not in indices]

    limits = _evaluated(graph.sample_rules.limits, sizes)
    for load in (load for node in graph.nodes for load in node.loads):
        for index, extent in zip(load.indices, load.value.shape, strict=True):
            roots = [part.value for part in loads(index)] if isinstance(index, Scalar) else []
            for value in postorder(roots, integer_operands):
                if value in graph.inputs and value.dtype.is_integer:
                    size = int(evaluate(extent, {**graph.dimensions, **sizes}))
                    limits[value] = min(limits.get(value, size), size)
    return limits
