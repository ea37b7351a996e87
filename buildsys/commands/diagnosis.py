"""After a mismatch: finds where the results first go wrong, with the kernels left exactly as they are."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from buildsys.bundle.writer import write_bundle
from buildsys.commands.comparison import compare
from buildsys.commands.opening import open_bundle
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.tensor import Graph
from buildsys.ir.tensor_evaluator import evaluate_graph, evaluate_values
from buildsys.passes.dump import Dump
from buildsys.passes.execute.plan import list_launches
from buildsys.passes.order import lower_to_tiles
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target

_SHOWN_NODES = 8


def diagnose(
    graph: Graph,
    options: TargetOptions,
    inputs: Mapping[str, Array],
    expected: Mapping[str, Array],
    precision: DType,
    emulate: bool,
    folder: Path,
) -> str:
    def agrees(results: Mapping[str, Array]) -> bool:
        return all(compare(results[name], wanted, precision).agrees for name, wanted in expected.items())

    if not agrees(evaluate_graph(graph, inputs)):
        return "the model as imported differs, so no kernel is at fault; cut it short with `outputs` to find the node"
    if graph.measured or graph.loops:
        return "kernels cannot be checked one by one in a model with loops, or whose shapes depend on data"
    tiles = lower_to_tiles(graph, find_target(options.arch), options, Dump(None, ""))
    executable = compile_graph(graph, options)
    names = {value: str(n) for n, value in enumerate(value for group in tiles.groups for value in group.written)}
    exposed = replace(tiles, source=replace(tiles.source, outputs={name: value for value, name in names.items()}))
    plan = list_launches(exposed, dict(executable.kernels))
    in_order = tuple(replace(launch, after=(n - 1,) * (n > 0)) for n, launch in enumerate(plan.launches))
    write_bundle(folder / "exposed.bundle", [replace(executable, plan=replace(plan, launches=in_order))])
    with open_bundle(folder / "exposed.bundle", emulate=emulate) as model:
        stored = model.run(inputs)
    defined = evaluate_values(tiles.source, inputs)
    for number, group in ((n, each) for n, launch in enumerate(tiles.groups) for each in launch.members):
        nodes = ", ".join(origin.name for origin in group.origins[:_SHOWN_NODES])
        place = f"launch {number} ({group.id}; nodes {nodes}{', ...' * (len(group.origins) > _SHOWN_NODES)})"
        for value in group.written:
            actual = stored[names[value]]
            if not (verdict := compare(actual, defined[value], precision)).agrees:
                return f"the first kernel that differs is {place}: {verdict.text}"
            if value.dtype is DType.FLOAT16 and (np.isposinf(actual) | np.isnan(actual)).any():
                return f"fp16 first overflows in {place}; try precision bf16 or fp32"
    if agrees({name: stored[names[value]] for name, value in tiles.source.outputs.items()}):
        return "a fresh build matches when no memory is reused: the bundle is out of date, or reuse is at fault"
    return "every kernel does what it is meant to; try a finer `precision`, or switching off `passes`"
