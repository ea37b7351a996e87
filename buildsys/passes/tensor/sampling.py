"""Evaluates a graph on the recipe's samples, for the passes that need real data."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from buildsys_runtime import Error
from buildsys_runtime.samples import in_types

from buildsys.errors import BuildError
from buildsys.ir.operations import Array, RequirementError
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Symbol, evaluate
from buildsys.ir.tensor import Custom, Graph
from buildsys.ir.tensor_evaluator import as_declared, evaluate_values
from buildsys.recipe.options import TargetOptions
from buildsys.recipe.sample_files import expand_samples, read_arrays


def obstacle_to_evaluation(graph: Graph) -> str | None:
    obstacles = {
        "a loop or a branch": graph.loops,
        "operators of the recipe's own": any(isinstance(node, Custom) for node in graph.nodes),
    }
    return next((name for name, is_there in obstacles.items() if is_there), None)


def require_evaluable(graph: Graph, key: str) -> None:
    """`key` is the recipe's setting that asks for it."""
    if found := obstacle_to_evaluation(graph):
        raise BuildError(f"`{key}` runs the model on samples during the build, which cannot be done with {found}")


def evaluate_samples(graph: Graph, options: TargetOptions, key: str) -> Iterator[tuple[Path, dict[Value, Array]]]:
    """With state, the samples are runs in a row."""
    if not options.samples:
        raise BuildError(f"`{key}` needs typical inputs: name .npz files of them under `samples`")
    state: dict[str, Array] = {}
    for path in expand_samples(options.samples):
        try:
            given = read_arrays(path)
            arrays = evaluate_values(graph, _checked(graph, given | (state or _first_state(graph, given))))
        except (ValueError, Error, RequirementError) as error:
            raise BuildError(f"the sample {path} does not fit: {str(error) or 'an index is out of range'}") from None
        state = {name: arrays[graph.outputs[output]] for output, name in graph.feedback.items()}
        yield path, arrays


def _first_state(graph: Graph, given: dict[str, Array]) -> dict[str, Array]:
    """Zeros, and as short as may be where no input gives the extent."""
    fed = [value for value in graph.inputs if value.name in graph.feedback.values()]
    axes = (zip(x.shape, given[x.name].shape, strict=False) for x in graph.inputs if x.name in given and x not in fed)
    sizes = {each: each.low for each in graph.dimensions}
    sizes |= {extent: size for pairs in axes for extent, size in pairs if isinstance(extent, Symbol)}
    return {x.name: np.zeros([evaluate(extent, sizes) for extent in x.shape], x.dtype.numpy) for x in fed}


def _checked(graph: Graph, arrays: dict[str, Array]) -> dict[str, Array]:
    arrays = in_types(arrays, {value.name: value.dtype.numpy for value in graph.inputs})
    sizes: dict[Symbol, int] = {}
    arrays = as_declared(graph, arrays)
    for value in graph.inputs:
        if (array := arrays.get(value.name)) is None:
            raise ValueError(f"it lacks the input '{value.name}'")
        fits = array.dtype == value.dtype.numpy and array.ndim == len(value.shape)
        for extent, actual in zip(value.shape, array.shape, strict=False):
            if isinstance(extent, Symbol):
                fits &= extent.low <= actual <= extent.high and sizes.setdefault(extent, actual) == actual
            else:
                fits &= extent == actual
        if not fits:
            ranges = (f"{e} from {e.low} to {e.high}" if isinstance(e, Symbol) else str(e) for e in value.shape)
            raise ValueError(
                f"'{value.name}' is {array.dtype} {list(array.shape)}, not {value.dtype} [{', '.join(ranges)}]"
            )
    return arrays
