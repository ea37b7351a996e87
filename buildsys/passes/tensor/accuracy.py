"""Holds a graph at a lower precision against the same graph in fp32, on the recipe's samples."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Value
from buildsys.ir.tensor import Graph
from buildsys.ir.tensor_evaluator import dimensions_of, evaluate_node
from buildsys.passes.tensor.sampling import evaluate_samples
from buildsys.progress import step
from buildsys.recipe.options import TargetOptions

_NAMED_LAYERS = 5
_LEAST_SHARE = 1e-3  # of the worst layer's loss, for another to be worth naming


def key_of(options: TargetOptions) -> str:
    return "precision: {agreement}" if options.least_cosine is None else "precision: {cosine}"


def logits_among(outputs: Mapping[str, Array], or_any: bool) -> list[str]:
    """The outputs whose last axis has a score for each answer: those named so, or else perhaps any that could be."""
    scores = [name for name, x in outputs.items() if DType.of(x).is_float and x.ndim and x.shape[-1] > 1]
    return [name for name in scores if "logit" in name.lower()] or scores * or_any


def agreeing_rows(actual: Array, wanted: Array) -> list[bool]:
    """Whether each row's top answer is the wanted one."""
    if actual.shape != wanted.shape:
        return [False]
    return list(np.equal(*(each.astype(np.float32).argmax(-1).reshape(-1) for each in (actual, wanted))).tolist())


def check_accuracy(lowered: Graph, exact: Graph, layered: Callable[[], Graph], options: TargetOptions) -> None:
    """`layered` gives `lowered` with every layer's result still in a tensor of its own, to find those at fault."""
    least, key = options.least_cosine, key_of(options)
    pairs = zip(evaluate_samples(lowered, options, key), evaluate_samples(exact, options, key), strict=True)
    has_compared, rows = False, dict[str, list[bool]]()

    def failure(text: str, wanted: Mapping[Value, Array]) -> BuildError:
        losses = sorted(_own_losses(layered(), wanted).items(), key=lambda item: -item[1])
        losses[1:] = [each for each in losses[1:_NAMED_LAYERS] if each[1] > losses[0][1] * _LEAST_SHARE]
        lines = "".join(f"\n  {layer}: {1 - loss:.6f}" for layer, loss in losses)
        advice = "Keep some in fp32, with `rules` under `precision`."
        return BuildError(f"{text}. These layers lose most, each when given exact inputs:{lines}\n{advice}")

    with step("Checking the accuracy"):
        for (path, actual), (_, wanted) in pairs:
            outputs = {name: actual[value] for name, value in lowered.outputs.items() if name not in lowered.feedback}
            for name, array in outputs.items():
                has_compared |= bool(array.size)
                if least is not None and (cosine := _cosine(array, wanted[exact.outputs[name]])) < least:
                    found = f"on {path}, the output '{name}' for {options.arch} has a cosine of {cosine:.6f} with fp32"
                    raise failure(f"{found}, and the recipe needs {least}", wanted)
            for name in logits_among(outputs, or_any=True):
                rows.setdefault(name, []).extend(agreeing_rows(outputs[name], wanted[exact.outputs[name]]))
        if not has_compared:
            raise BuildError(f"`{key}` cannot be checked: every output is empty on every sample")
        if options.least_agreement is not None and not any(rows.values()):
            raise BuildError("`precision: {agreement}` cannot be checked: no output has scores along its last axis")
        for name, agreed in rows.items():
            if sum(agreed) < (options.least_agreement or 0) * len(agreed):
                count = f"{sum(agreed)} of {len(agreed)} rows"
                found = f"the output '{name}' for {options.arch} keeps fp32's top answer in {count}"
                raise failure(f"{found}, and the recipe needs a share of {options.least_agreement}", wanted)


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
