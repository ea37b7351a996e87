"""Holds a graph at a lower precision against the same graph in fp32, on the recipe's samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Value
from buildsys.ir.tensor import Graph
from buildsys.ir.tensor_evaluator import dimensions_of, evaluate_node
from buildsys.passes.tensor.sampling import evaluate_samples
from buildsys.progress import step
from buildsys.recipe.options import TargetOptions

KEY = "precision: {cosine}"
_NAMED_LAYERS = 5
_LEAST_SHARE = 1e-3  # of the worst layer's loss, for another to be worth naming


def check_accuracy(lowered: Graph, exact: Graph, layered: Callable[[], Graph], options: TargetOptions) -> None:
    """`layered` gives `lowered` with every layer's result still in a tensor of its own, to find those at fault."""
    least = options.least_cosine or 0
    pairs = zip(evaluate_samples(lowered, options, KEY), evaluate_samples(exact, options, KEY), strict=True)
    has_compared = False
    with step("Checking the accuracy"):
        for (path, actual), (_, wanted) in pairs:
            for name, value in lowered.outputs.items():
                has_compared |= bool(actual[value].size)
                if (cosine := _cosine(actual[value], wanted[exact.outputs[name]])) < least:
                    losses = sorted(_own_losses(layered(), wanted).items(), key=lambda item: -item[1])
                    losses[1:] = [each for each in losses[1:_NAMED_LAYERS] if each[1] > losses[0][1] * _LEAST_SHARE]
                    lines = (f"\n  {layer}: {1 - loss:.6f}" for layer, loss in losses)
                    raise BuildError(
                        f"on {path}, the output '{name}' for {options.arch} has a cosine of {cosine:.6f} with fp32, "
                        f"and the recipe needs {least}. These layers lose most, each when given exact inputs:"
                        f"{''.join(lines)}\nKeep some in fp32, with `rules` under `precision`."
                    )
    if not has_compared:
        raise BuildError(f"`{KEY}` cannot be checked: every output is empty on every sample")


def _cosine(actual: Array, wanted: Array) -> float:
    if actual.shape != wanted.shape:
        return 0
    got, right = (each.astype(np.float64).reshape(-1) for each in (actual, wanted))
    finite = np.isfinite(got) & np.isfinite(right)
    if not np.array_equal(got[~finite], right[~finite], equal_nan=True):
        return 0
    if np.array_equal(got[finite], right[finite]):
        return 1
    return float(got[finite] @ right[finite] / (np.linalg.norm(got[finite]) * np.linalg.norm(right[finite]) or 1))


def _own_losses(graph: Graph, exact: Mapping[Value, Array]) -> dict[str, float]:
    """One less the cosine, by layer. Each tensor that both graphs have is then put right, so no error is inherited."""
    named = {value.name: array for value, array in exact.items()}
    arrays = {value: named[value.name] for value in graph.inputs}
    sizes = dimensions_of(arrays)
    losses: dict[str, float] = {}
    for node in graph.nodes:
        result = arrays[node.output] = evaluate_node(node, arrays, sizes)
        if (wanted := named.get(node.output.name)) is not None and wanted.shape == result.shape:
            layer = node.origins[0].name
            losses[layer] = max(losses.get(layer, 0), 1 - _cosine(result, wanted))
            arrays[node.output] = wanted.astype(result.dtype) if result.dtype.kind != "f" else wanted
        sizes |= {symbol: int(arrays[value]) for symbol, value in graph.measured.items() if value is node.output}
    return losses
