"""Cuts a few nodes out of a model, as a model of their own."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

import onnx
from onnx import NodeProto, ValueInfoProto, helper, numpy_helper

from buildsys.frontend.dimensions import DeclaredShape
from buildsys.frontend.model_reader import all_nodes, load_external_tensors, node_name, read_model, tensors_read
from buildsys.ir.operations import Array

_FIRST_WITH_PLAIN_INITIALIZERS = 4


class Excerpt:
    """The outermost nodes that are or hold the named ones, and those within `distance` tensors of them."""

    def __init__(self, path: Path, names: Collection[str], distance: int, tensors: Collection[str]) -> None:
        """An excerpt begins and ends only at one of `tensors`; the nodes that make any other come along."""
        self._path, self._model = path, read_model(path)
        nodes = list(self._model.graph.node)
        reads = [set(tensors_read(node)) for node in nodes]
        producers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
        chosen = {position for position, node in enumerate(nodes) if _holds(node, names)}
        for _ in range(distance):
            read = set().union(*(reads[position] for position in chosen))
            chosen |= {p for p in range(len(nodes)) if any(producers.get(name) in chosen for name in reads[p])}
            chosen |= {producers[name] for name in read if name in producers}
        while (
            missing := {producers[x] for p in chosen for x in reads[p] if x in producers and x not in tensors} - chosen
        ):
            chosen |= missing
        self.nodes = [nodes[position] for position in sorted(chosen)]
        made = [name for node in self.nodes for name in node.output if name in tensors]
        inside = set().union(*(reads[position] for position in chosen))
        outside = {info.name for info in self._model.graph.output}
        outside.update(*(read for position, read in enumerate(reads) if position not in chosen))
        self.operands = sorted(name for name in inside - set(made) if name in tensors)
        self.results = [name for name in made if name in outside or name not in inside]

    def write(self, path: Path, arrays: Mapping[str, Array], shapes: Mapping[str, DeclaredShape]) -> None:
        """The operands that have `shapes` become inputs, and the others constants."""
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(arrays[name].dtype), shape)
            for name, shape in shapes.items()
        ]
        constants = [numpy_helper.from_array(arrays[name], name) for name in self.operands if name not in shapes]
        outputs = [ValueInfoProto(name=name) for name in self.results]
        model = helper.make_model(
            helper.make_graph(self.nodes, "excerpt", inputs, outputs, constants),
            opset_imports=self._model.opset_import,
            ir_version=max(self._model.ir_version, _FIRST_WITH_PLAIN_INITIALIZERS),
            functions=self._model.functions,
        )
        load_external_tensors(model, self._path)
        onnx.save(model, path)


def _holds(node: NodeProto, names: Collection[str]) -> bool:
    """A node within a local function is named after the node that calls it."""
    own = [node_name(each) for each in all_nodes([node])]
    return any(name == each or (node.domain and name.startswith(f"{each}/")) for name in names for each in own)
