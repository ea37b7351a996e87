"""Makes a trial that fails as small as it can be while it fails in the same way."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from fuzz.graphs import MASKED
from fuzz.oracle import Oracle
from fuzz.trials import Trial
from fuzz.worker import Outcome


def shrink(trial: Trial, outcome: Outcome, examine: Callable[[Trial], Outcome], attempts: int) -> tuple[Trial, Outcome]:
    """Each attempt costs a build, so no change is tried twice."""
    tried: set[str] = set()
    while True:
        for change, candidate in _candidates(trial, outcome):
            if change in tried:
                continue
            if len(tried) == attempts:
                return trial, outcome
            tried.add(change)
            result = examine(candidate)
            if (result.fault, result.stage.name) == (outcome.fault, outcome.stage.name):
                trial, outcome = candidate, result
                break
        else:
            return trial, outcome


def _candidates(trial: Trial, outcome: Outcome) -> Iterator[tuple[str, Trial]]:
    graph, failing = trial.graph, outcome.stage.run or 0
    if trial.precision == "int8":  # The other runs are its samples.
        kept = tuple(run for number, run in enumerate(trial.runs) if run.is_ordinary or number == failing)
    else:
        kept = trial.runs[failing : failing + 1]
    if len(kept) < len(trial.runs):
        yield "one run", replace(trial, runs=kept)
    tensors = [node.output for node in graph.nodes if node.output in graph.shapes]
    tensors = [name for name in tensors if not name.startswith(MASKED)]
    for name in graph.outputs if len(graph.outputs) > 1 else ():
        yield f"end at {name}", _cut(trial, (name,))
    # Coarse to fine, as in a binary search: first the positions that the highest power of two divides.
    for _, name in sorted(enumerate(tensors, 1), key=lambda pair: -(pair[0] & -pair[0])):
        if graph.outputs != (name,):
            yield f"end at {name}", _cut(trial, (name,))
        if name not in graph.outputs:
            yield f"start at {name}", _cut(trial, graph.outputs, (name,))
    for key in ("stitch", "tiling", "fusion", "precision"):
        if key in trial.target:
            yield f"no {key}", replace(trial, target={k: v for k, v in trial.target.items() if k != key})
    if trial.load_options:
        yield "no load options", replace(trial, load_options={})
    if len(trial.runs) == 1 and graph.dimensions:
        fixed = {name: each.shape for name, each in trial.runs[0].inputs.items()}
        yield "static shapes", replace(trial, graph=replace(graph, shapes={**graph.shapes, **fixed}))


def _cut(trial: Trial, outputs: tuple[str, ...], fed: tuple[str, ...] = ()) -> Trial:
    graph, oracle, runs = trial.graph.cut(outputs, fed), Oracle(trial), []
    for run in trial.runs:
        values = oracle.evaluate(run.inputs) if fed else run.inputs
        runs.append(replace(run, inputs={name: values[name].astype(np.float32) for name in graph.inputs}))
    # A tensor that has become an input keeps the least extents that the nodes after it count on.
    least = {
        extent: {"min": min(1, *(run.inputs[name].shape[axis] for run in runs))}
        for name in graph.inputs
        for axis, extent in enumerate(graph.shapes[name])
        if isinstance(extent, str)
    }
    rules = [rule for rule in trial.target.get("tiling", ()) if any(n.output == rule["match"] for n in graph.nodes)]
    target = {key: value for key, value in trial.target.items() if key != "tiling" or rules}
    return replace(trial, graph=graph, dims=least | dict(trial.dims), target=target, runs=tuple(runs))
