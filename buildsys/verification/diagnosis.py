"""After a mismatch: finds where the results first go wrong, with the kernels left exactly as they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from buildsys.bundle.writer import write_bundle
from buildsys.frontend.attempts import import_with_tensors
from buildsys.frontend.heads import without_head
from buildsys.frontend.reference import Reference
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Value
from buildsys.ir.tensor import Graph, Origin
from buildsys.ir.tensor_evaluator import evaluate_graph, evaluate_values
from buildsys.ir.tile import TileGraph
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower_to_tiles
from buildsys.passes.tensor.precision_in_effect import coarsest_in_effect
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import EIGHT_BITS, CustomOperator, Interface, TargetOptions
from buildsys.running.comparison import coarsest_type, compare
from buildsys.running.opening import open_bundle
from buildsys.targets import find_target
from buildsys.verification.isolation import Stored, run_in_isolation

_SHOWN_NODES = 8
_ONE_STEP = 1e-2  # as a share of the largest byte, in a tensor that fills half of its range
_SHARING_PASSES = frozenset(("reuse_memory", "parallel_branches"))


@dataclass(frozen=True)
class Cause:
    text: str
    nodes: tuple[Origin, ...] = ()


def quantised_graph(graph: Graph, options: TargetOptions) -> Graph:
    """What a quantised build's kernels are meant to compute."""
    return lower_to_tiles(graph, find_target(options.arch), options, Dump(None, "")).source


def arithmetic_type(graph: Graph, options: TargetOptions) -> DType:
    """What limits how close kernels come to their quantised graph. Rounded weights do not, since it has the same."""
    return coarsest_type(graph, replace(options, weight_format=None).coarsest_precision)


class Diagnosis:
    """One model on one input. `folder` takes temporary files."""

    def __init__(
        self,
        model: Path,
        interface: Interface,
        options: TargetOptions,
        inputs: Mapping[str, Array],
        emulate: bool,
        folder: Path,
    ) -> None:
        self.model, self.interface, self.options = model, interface, options.in_separate_launches()
        self.stitched_options = options
        self.inputs, self.emulate, self.folder = inputs, emulate, folder
        self.graph, self.tensors = import_with_tensors(model, interface)

    @cached_property
    def optimised(self) -> Graph:
        return quantised_graph(self.graph, self.options)

    @cached_property
    def precision(self) -> DType:
        asked = self.options.coarsest_precision
        built = coarsest_in_effect(self.optimised, self.options) if self.options.is_quantised else asked
        return arithmetic_type(self.graph, self.options) if built in EIGHT_BITS else coarsest_type(self.graph, built)

    @cached_property
    def arrays(self) -> dict[Value, Array]:
        """Every tensor of the model as imported."""
        constants = {value: value.data for value in self.tensors.values() if value.data is not None}
        return constants | evaluate_values(self.graph, self.inputs)

    @cached_property
    def expected(self) -> dict[str, Array]:
        return Reference(self.model, self.interface).run(self.inputs)

    @cached_property
    def intended(self) -> dict[str, Array]:
        """What a bundle is held to."""
        if not self.options.is_quantised:
            return self.expected
        return evaluate_graph(self.optimised, self.inputs)

    def agrees(self, results: Mapping[str, Array], wanted: Mapping[str, Array]) -> bool:
        return all(compare(results[name], each, self.precision).agrees for name, each in wanted.items())

    def fresh_build_agrees(self) -> bool:
        return self.agrees(self._run_build(self.options), self.intended)

    def _run_build(self, options: TargetOptions) -> dict[str, Array]:
        write_bundle(self.folder / "fresh.bundle", [compile_graph(self.graph, options)])
        with open_bundle(self.folder / "fresh.bundle", emulate=self.emulate) as model:
            return model.run(self.inputs)

    @cached_property
    def isolated(self) -> tuple[TileGraph, list[Stored]]:
        executable = compile_graph(self.graph, self.options)
        options = replace(self.options, refused=executable.refused)
        tiles = lower_to_tiles(self.graph, find_target(options.arch), options, Dump(None, ""))
        return tiles, run_in_isolation(tiles, executable, self.inputs, self.emulate, self.folder / "apart.bundle")

    def only_roundings_differ(self, results: Mapping[str, Array]) -> bool:
        """Whether each kernel alone is right to a step, and `results` are just what they give one after another."""
        if any(compare(each.actual, each.defined, self.precision).error > _ONE_STEP for each in self.isolated[1]):
            return False
        plain = replace(self.options, disabled_passes=self.options.disabled_passes | _SHARING_PASSES)
        chained = self._run_build(plain)
        return all(np.array_equal(each, chained[name], equal_nan=True) for name, each in results.items())

    def cause(self, left_out: Sequence[CustomOperator] = ()) -> Cause:
        """`left_out` are the recipe's own templates, which this model was imported without."""
        if not self.agrees({name: self.arrays[value] for name, value in self.graph.outputs.items()}, self.expected):
            return self._first_node()
        if self.fresh_build_agrees():
            for rule in left_out:
                interface = replace(self.interface, operators=(rule,))
                other = Diagnosis(self.model, interface, self.options, self.inputs, self.emulate, self.folder)
                if not other.fresh_build_agrees():
                    return Cause(f"the template of the operator rule '{rule.match}' ({rule.place}) is at fault")
            stitched = self.stitched_options
            if stitched != self.options and not self.agrees(self._run_build(stitched), self.intended):
                return Cause("it matches with `stitch: graph`, so the persistent kernel is at fault")
            return Cause("a fresh build matches, so the bundle is out of date")
        tiles, stored = self.isolated
        for each in stored:
            origins = each.group.origins
            nodes = ", ".join(origin.name for origin in origins[:_SHOWN_NODES]) + ", ..." * (
                len(origins) > _SHOWN_NODES
            )
            place = f"launch {each.launch} ({each.group.id}; nodes {nodes})"
            if not (verdict := compare(each.actual, each.defined, self.precision)).agrees:
                return Cause(f"the first kernel that differs is {place}: {verdict.text}", origins)
        if not self.agrees(evaluate_graph(tiles.source, self.inputs), self.intended):
            return Cause("every kernel does what it is meant to; try a finer `precision`, or switching off `passes`")
        return Cause("each kernel is right alone, so rounding adds up, or `reuse_memory` or `chain_launches` is wrong")

    def _first_node(self) -> Cause:
        """Compares every tensor that the model names."""
        graph = self.graph
        plain = {name: x for name, x in self.tensors.items() if x in graph.producers and x.dtype is not DType.BFLOAT16}
        wanted = Reference(self.model, replace(without_head(self.interface), outputs=tuple(plain))).run(self.inputs)
        largest = 0.0
        for name, value in plain.items():
            verdict = compare(self.arrays[value], wanted[name], self.precision)
            if not verdict.agrees:
                origin = graph.producers[value].origins[-1]
                text = f"no kernel is at fault: the model as imported first differs at node {origin.name}"
                return Cause(f"{text} ({origin.operator}): {verdict.text}, after at most {largest:.1e}", (origin,))
            largest = max(largest, verdict.error)
        return Cause("no kernel is at fault: the model as imported differs")
