"""ONNX's standard backend interface: `prepare(model).run(inputs)`.

A model is built at its first run. An input that the compiler needs as a constant, such as a list of axes, is bound
to the value given, and the model is built again whenever that value changes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import buildsys_runtime
import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, helper, numpy_helper
from onnx.backend import base

from buildsys.bundle.writer import write_bundle
from buildsys.errors import BuildError
from buildsys.frontend import import_model
from buildsys.frontend.refusal import UnsupportedModel
from buildsys.frontend.signature import expect_tensor
from buildsys.ir.operations import Array
from buildsys.ir.tensor import Graph
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Interface, TargetOptions
from buildsys.running.opening import open_bundle
from buildsys.system.scratch import temporary_folder

_TARGETS = {"CPU": "cpu", "CUDA": "cuda:sm_90a"}


class PreparedModel(base.BackendRep):
    def __init__(self, model: ModelProto, target: str = "cpu", emulate: bool = False, device: int = 0) -> None:
        self.model, self.target, self.emulate, self.device = model, target, emulate, device
        self.bound: frozenset[str] = frozenset()  # the inputs that have become constants
        self._key: object = None
        self._graph: Graph | None = None
        self._loaded: buildsys_runtime.Model | None = None

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a mapping by name, or one array."""
        arrays = self._by_name(inputs)
        if self._graph is None or self._key != self._key_of(arrays):
            graph = self._import(arrays)
            self.close()
            self._graph, self._key = graph, self._key_of(arrays)
        low_bit = self._graph.low_bit_types
        fed = {name: x.view(np.uint8) if x.dtype.name == low_bit.get(name) else x for name, x in arrays.items()}
        results = self.execute(self._graph, {name: x for name, x in fed.items() if name not in self.bound})
        names = [info.name for info in self.model.graph.output]
        outputs = (results[name].view(low_bit[name]) if name in low_bit else results[name] for name in names)
        return base.namedtupledict("Outputs", names)(*outputs)

    def execute(self, graph: Graph, inputs: Mapping[str, Array]) -> Mapping[str, Array]:
        if self._loaded is None:
            with temporary_folder() as folder:
                path = Path(folder, "model.bundle")
                write_bundle(path, [compile_graph(graph, TargetOptions(self.target))])
                self._loaded = open_bundle(path, emulate=self.emulate, device=self.device)
        return self._loaded.run(inputs)

    def close(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
        self._loaded = None

    def _by_name(self, inputs: Any) -> dict[str, Array]:
        for info in self.model.graph.input:
            expect_tensor(info)
        if not isinstance(inputs, Mapping):
            defaults = {tensor.name for tensor in self.model.graph.initializer}
            names = [info.name for info in self.model.graph.input if info.name not in defaults]
            inputs = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(inputs) != len(names):
                raise BuildError(f"the model takes {len(names)} inputs, not {len(inputs)}")
            inputs = dict(zip(names, inputs, strict=True))
        return {name: as_array(value) for name, value in inputs.items()}

    def _given_shapes(self, arrays: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
        """For the inputs that have no shape in the model, or that override a default value."""
        names = {info.name for info in self.model.graph.input if not info.type.tensor_type.HasField("shape")}
        names |= {tensor.name for tensor in self.model.graph.initializer}
        return {name: x.shape for name, x in arrays.items() if name in names and name not in self.bound}

    def _key_of(self, arrays: Mapping[str, Array]) -> object:
        return self._given_shapes(arrays), {
            name: (x.shape, x.tobytes()) for name, x in arrays.items() if name in self.bound
        }

    def _import(self, arrays: Mapping[str, Array]) -> Graph:
        while True:
            model = ModelProto()
            model.CopyFrom(self.model)
            # Of two initializers with one name, the first counts.
            for name in sorted(self.bound & arrays.keys()):
                model.graph.initializer.insert(0, numpy_helper.from_array(arrays[name], name))
            try:
                return import_model(model, Interface(inputs=self._given_shapes(arrays)))
            except UnsupportedModel as error:
                if error.needed_inputs <= self.bound:
                    raise
                self.bound |= error.needed_inputs


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **options: Any) -> PreparedModel:
        """`target` replaces the device's usual target; `emulate` runs it on the host."""
        kind, _, number = device.upper().partition(":")
        if kind not in _TARGETS:
            raise BuildError(f"there is no device {device!r}; the devices are {', '.join(_TARGETS)}")
        return PreparedModel(
            model, options.get("target", _TARGETS[kind]), options.get("emulate", False), int(number or 0)
        )

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(as_array, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        graph = helper.make_graph([node], "node", declared, [ValueInfoProto(name=name) for name in node.output if name])
        opsets = {node.domain: 1, "": options.get("opset_version", defs.onnx_opset_version())}
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(*each) for each in opsets.items()])
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.upper().partition(":")[0]
        return kind in _TARGETS and isinstance(buildsys_runtime.devices().get(kind.lower()), list)


def as_array(value: Any) -> Array:
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
