"""A reference for a model that has random operators, or ones which only the recipe's templates define."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from buildsys.bundle.writer import write_bundle
from buildsys.frontend import import_model
from buildsys.frontend.attempts import import_with_tensors
from buildsys.frontend.heads import without_head
from buildsys.frontend.model_reader import read_model
from buildsys.frontend.reference import Reference, nonstandard_nodes, random_nodes
from buildsys.frontend.signature import output_names
from buildsys.ir.operations import Array
from buildsys.ir.tensor import Custom
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Interface, TargetOptions
from buildsys.running.opening import open_bundle


class PartialReference:
    """Takes those operators' results on trust, from a build that shows them, and computes all else as usual.

    That build's operands for them stand in `operands`, run by run, each beside the reference's.
    """

    def __init__(self, model: Path, interface: Interface, options: TargetOptions, emulate: bool, bundle: Path) -> None:
        graph, tensors = import_with_tensors(model, interface)
        computed = {name: graph.producers[value] for name, value in tensors.items() if value in graph.producers}
        cut = nonstandard_nodes(model, {name for name, node in computed.items() if isinstance(node, Custom)})
        cut += (each for each in random_nodes(model) if not computed.keys().isdisjoint(each.outputs))
        self.operators = sorted({each.operator for each in cut})
        self.trusted = [name for each in cut for name in each.outputs if name in computed]
        read = (name for each in cut for name in each.inputs if name in computed and name not in self.trusted)
        # A head replaces the reference's outputs, and so would hide the operands.
        self.read, self.bundle, self.emulate = () if graph.head else tuple(read), bundle, emulate
        self.operands: list[dict[str, tuple[Array, Array]]] = []

        outputs = (*output_names(read_model(model).graph, interface), *graph.feedback)
        self.added = [name for name in (*self.read, *self.trusted) if name not in outputs]
        shown = replace(interface, state={}, outputs=tuple(dict.fromkeys((*outputs, *self.added))))
        self.reference = Reference(model, shown, {name: tensors[name].dtype for name in self.trusted})
        write_bundle(bundle, [compile_graph(import_model(model, without_head(shown)), options)])
        self.name = f"{self.reference.name}, but for {', '.join(self.operators)},"

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        with open_bundle(self.bundle, emulate=self.emulate) as model:
            ours = model.run(inputs)
        theirs = self.reference.run({**inputs, **{name: ours[name] for name in self.trusted}})
        self.operands.append({name: (ours[name], theirs[name]) for name in self.read})
        return {name: each for name, each in theirs.items() if name not in self.added}
