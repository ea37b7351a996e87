"""Runs each of a build's own kernels on operands that are known to be right, so that no fault hides or spreads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from buildsys.bundle.writer import write_bundle
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Executable
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Symbol
from buildsys.ir.tensor import Graph
from buildsys.ir.tensor_evaluator import evaluate_values
from buildsys.ir.tile import Group, TileGraph
from buildsys.passes.execute.arena import in_one_line
from buildsys.passes.execute.plan import list_launches
from buildsys.running.opening import open_bundle


@dataclass(frozen=True)
class Stored:
    """One tensor that a kernel writes."""

    launch: int
    group: Group
    actual: Array
    defined: Array


def run_in_isolation(
    tiles: TileGraph, executable: Executable, inputs: Mapping[str, Array], emulate: bool, bundle: Path
) -> list[Stored]:
    """In the order of the launches. A loop's body is run as its last iteration, or not at all if it had none."""
    latest: dict[int, tuple[dict[Value, Array], dict[Symbol, int]]] = {}

    def remember(graph: Graph, arrays: Mapping[Value, Array], sizes: Mapping[Symbol, int]) -> None:
        latest[id(graph)] = {value: arrays[value] for value in graph.consumers if value in arrays}, dict(sizes)

    def run(graph: Graph, arrays: dict[Value, Array], sizes: dict[Symbol, int]) -> Iterator[Stored]:
        own = {number: group for number, group in enumerate(tiles.groups) if group.written[0] in graph.producers}
        # An aliased store writes only a part of its output, and the rest would have to be there already.
        own = {number: group for number, group in own.items() if not group.aliased}
        apart, fed = _apart(list(own.values()), arrays, sizes)
        plan = in_one_line(list_launches(apart, dict(executable.kernels)))
        write_bundle(bundle, [replace(executable, plan=plan)])
        with open_bundle(bundle, emulate=emulate) as model:
            results = model.run(fed)
        actual = {value: results[name] for name, value in apart.source.outputs.items()}
        for number, group in own.items():
            yield from (Stored(number, each, actual[x], arrays[x]) for each in group.members for x in each.written)

    evaluate_values(tiles.source, inputs, remember)
    reached = (graph for graph in tiles.source.nested() if id(graph) in latest)
    return sorted((each for graph in reached for each in run(graph, *latest[id(graph)])), key=lambda each: each.launch)


def _apart(
    groups: list[Group], arrays: Mapping[Value, Array], sizes: Mapping[Symbol, int]
) -> tuple[TileGraph, dict[str, Array]]:
    """The groups, with all that they read as inputs and all that they write as outputs; and those inputs."""
    # An empty input gives each dimension its size, whatever sets it in the model.
    fed: dict[Value, Array] = {
        Value(f"size {number}", DType.UINT8, (symbol, 0)): np.zeros((size, 0), np.uint8)
        for number, (symbol, size) in enumerate(sizes.items())
    }
    twins: dict[Value, Value] = {}

    def twin(value: Value) -> Value:
        if value not in twins:
            twins[value] = Value(f"operand {len(twins)}", value.dtype, value.shape)
            fed[twins[value]] = arrays[value]
        return twins[value]

    def detached(group: Group) -> Group:
        arguments = tuple(x if x.data is not None or x in group.written else twin(x) for x in group.arguments)
        return replace(group, arguments=arguments, siblings=tuple(map(detached, group.siblings)))

    separate = tuple(map(detached, groups))
    outputs = {f"result {number}": x for number, x in enumerate(x for group in groups for x in group.written)}
    return TileGraph(Graph(tuple(fed), outputs, (), sizes), separate), {value.name: x for value, x in fed.items()}
