"""Runs two bundles on the same samples, and measures what the new one loses in accuracy and in speed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from buildsys_runtime import Model
from buildsys_runtime.engine import MOST_LOGPROBS
from buildsys_runtime.samples import as_arrays, read_arrays, read_texts, with_model_types
from buildsys_runtime.timing.runs import generate_inputs

from buildsys.errors import BuildError
from buildsys.ir.operations import Array

Results: TypeAlias = list[tuple[str, Mapping[str, Any]]]  # each sample's label and outputs

_NEW_TOKENS, _FEWEST_ROUNDS = 16, 5


@dataclass(frozen=True)
class Loss:
    """`error` is a share of the old output's largest magnitude, and `scale` the ratio of the two norms.

    For integers, the error and the cosine go by the share that differs.
    """

    sample: str
    output: str
    error: float
    cosine: float
    scale: float = 1.0


class Samples:
    def __init__(self, model: Model, files: Sequence[Path], texts: Path | None) -> None:
        """They are of the kind that `model` takes."""
        if (texts and (files or not model.task)) or (model.task and not texts and not files):
            raise BuildError("give --texts for bundles with a task, and --input for the others")
        if files and model.task == "generate":
            raise BuildError("a bundle that generates takes --texts, not --input")
        self._texts = {f"text {number}": text for number, text in enumerate(read_texts(texts), 1)} if texts else {}
        self._arrays = [(file.name, with_model_types(read_arrays(file), model)) for file in files]
        if not texts and not files:
            for each in (each for each in model.inputs if "float" not in each.dtype):
                raise BuildError(f"give samples with --input: generated values of {each.name!r} would test too little")
            self._arrays = [("generated", generate_inputs(model.interface, ()))]

    def run(self, model: Model) -> Results:
        """A bundle with state takes them as one sequence. For reranking, the first text is the query."""
        if self._arrays:
            model.reset()
            return [(label, as_arrays(model.run(inputs))) for label, inputs in self._arrays]
        texts = list(self._texts.values())
        if model.task == "rerank":
            # Scores that lie close together have a high cosine in any order, unless their mean is taken off.
            scores = model.rerank(texts[0], texts, truncate=True)
            return [("the texts", {"scores": scores, "centred scores": scores - scores.mean()})]
        if model.task == "embed":
            outputs: list[Mapping[str, Any]] = [{"vector": row} for row in model.embed(texts, truncate=True)]
        else:
            outputs = [{"probabilities": _greedy(model, text)} for text in texts]
        return list(zip(self._texts, outputs, strict=True))


def losses(old: Results, new: Results) -> Iterator[Loss]:
    for (label, before), (_, after) in zip(old, new, strict=True):
        yield from (Loss(label, name, np.inf, -1.0) for name in sorted(before.keys() - after.keys()))
        for name, wanted in ((name, each) for name, each in before.items() if name in after):
            pair = _probabilities(wanted, after[name]) if isinstance(wanted, list) else (wanted, after[name])
            yield Loss(label, name, *_distance(*pair))


def time_in_turns(samples: Samples, old: Model, new: Model, seconds: float) -> dict[str, float]:
    """Each goes first in every other round, so that both meet the same load on the machine."""
    times: dict[Model, list[float]] = {old: [], new: []}
    end = time.perf_counter() + seconds
    for number in count(1):
        for model in (old, new) if number % 2 else (new, old):
            start = time.perf_counter()
            samples.run(model)
            times[model].append((time.perf_counter() - start) * 1e3)
        if number >= _FEWEST_ROUNDS and time.perf_counter() > end:
            break
    ratio = statistics.median(after / before for before, after in zip(times[old], times[new], strict=True))
    return {"old_ms": statistics.median(times[old]), "new_ms": statistics.median(times[new]), "slowdown": ratio}


def _greedy(model: Model, prompt: str) -> list[tuple[int, dict[int, float]]]:
    generation = model.generate(prompt, max_tokens=_NEW_TOKENS, ignore_eos=True, top_logprobs=MOST_LOGPROBS)
    list(generation)
    return list(zip(generation.tokens, generation.top_logprobs, strict=True))


def _probabilities(old: list[Any], new: list[Any]) -> tuple[Array, Array]:
    """Of the likeliest tokens, up to the first that the bundles choose differently: after it their contexts differ."""
    pairs: list[tuple[float, float]] = []
    for (old_token, before), (new_token, after) in zip(old, new, strict=False):
        # A token that one does not list is at most as likely as its last.
        floor = min(*before.values(), *after.values())
        pairs += ((before.get(token, floor), after.get(token, floor)) for token in before.keys() | after.keys())
        if old_token != new_token:
            break
    both = np.exp(pairs)
    return both[:, 0], both[:, 1]


def _distance(old: Array, new: Array) -> tuple[float, ...]:
    if old.shape != new.shape:
        return np.inf, -1.0
    if old.dtype.kind in "biu":
        differing = np.count_nonzero(old != new) / max(1, old.size)
        return float(differing), float(1 - differing)
    old, new = old.astype(np.float64).ravel(), new.astype(np.float64).ravel()
    finite = np.isfinite(old) & np.isfinite(new)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return np.inf, -1.0
    if np.array_equal(old := old[finite], new := new[finite]):
        return 0.0, 1.0
    largest = np.abs(old).max() or 1.0
    old, new = old / largest, new / largest
    before, after = float(np.linalg.norm(old)), float(np.linalg.norm(new))
    return float(np.abs(new - old).max()), float(old @ new / (before * after or 1)), after / (before or 1)
