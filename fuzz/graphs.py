"""A small ONNX graph, in a form that is easy to grow, evaluate and cut."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import onnx
from onnx import helper

from buildsys.ir.operations import Array

Shape: TypeAlias = tuple[int | str, ...]  # a string names a dynamic extent
Arrays: TypeAlias = dict[str, Array]

# Tensors with this prefix hold a mask's huge negative numbers, which say nothing about the range of the data.
MASKED = "masked"


@dataclass(frozen=True)
class Node:
    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Graph:
    """`shapes` has the float32 tensors that vary from run to run. Only those can be inputs or outputs."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    nodes: tuple[Node, ...]
    weights: Arrays
    shapes: Mapping[str, Shape]

    @property
    def dimensions(self) -> list[str]:
        extents = (extent for name in self.inputs for extent in self.shapes[name])
        return list(dict.fromkeys(each for each in extents if isinstance(each, str)))

    def cut(self, outputs: Iterable[str], fed: Iterable[str] = ()) -> Graph:
        """What `outputs` need, if the tensors in `fed` are inputs too."""
        outputs, inputs = tuple(outputs), (*self.inputs, *fed)
        needed, nodes = set(outputs), list[Node]()
        for node in reversed(self.nodes):
            if node.output in needed and node.output not in inputs:
                needed.update(node.inputs)
                nodes.insert(0, node)
        weights = {name: data for name, data in self.weights.items() if name in needed}
        inputs = tuple(name for name in inputs if name in needed)
        return replace(self, inputs=inputs, outputs=outputs, nodes=tuple(nodes), weights=weights)

    def model(self) -> onnx.ModelProto:
        def declared(name: str, shape: Iterable[int | str | None]) -> onnx.ValueInfoProto:
            return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, list(shape))

        graph = helper.make_graph(
            [helper.make_node(n.operator, n.inputs, [n.output], n.output, **n.attributes) for n in self.nodes],
            "random",
            [declared(name, self.shapes[name]) for name in self.inputs],
            [declared(name, (None for _ in self.shapes[name])) for name in self.outputs],
            [onnx.numpy_helper.from_array(data, name) for name, data in self.weights.items()],
        )
        return helper.make_model(graph, ir_version=11, opset_imports=[helper.make_opsetid("", 23)])
