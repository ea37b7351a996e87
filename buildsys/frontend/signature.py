"""A model's inputs and outputs, with the recipe's overrides."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, ValueInfoProto

from buildsys.errors import BuildError
from buildsys.frontend.dimensions import DeclaredShape
from buildsys.frontend.element_types import ElementType, element_type
from buildsys.frontend.refusal import Refusal
from buildsys.recipe.options import Interface
from buildsys.recipe.suggestions import suggest

_FIRST_IR_WITH_DEFAULTS = 4
_MOST_DEFAULT_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class DeclaredInput:
    type: ElementType
    shape: DeclaredShape


def declared_inputs(graph: GraphProto, interface: Interface) -> dict[str, DeclaredInput]:
    """Those that must be given. One with a default is among them only if the recipe names it."""
    names = [info.name for info in graph.input]
    for name in interface.inputs:
        if name not in names:
            raise BuildError(f"inputs: the model has no input {name!r}{suggest(name, names)}")
    defaults = {tensor.name for tensor in graph.initializer} | {s.values.name for s in graph.sparse_initializer}
    return {
        info.name: _declare(info, interface.inputs.get(info.name))
        for info in graph.input
        if info.name not in defaults or info.name in interface.inputs
    }


def optional_inputs(model: ModelProto, interface: Interface) -> dict[str, DeclaredInput]:
    """The inputs that have a default, unless they are the weights, which some exporters list as inputs too."""
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    listed = [info for info in model.graph.input if info.name in stored]
    is_large = sum(math.prod(stored[info.name].dims) for info in listed) > _MOST_DEFAULT_ELEMENTS
    if model.ir_version < _FIRST_IR_WITH_DEFAULTS or (is_large and len(listed) == len(stored)):
        return {}
    return {
        info.name: _declare(info, None if info.type.tensor_type.HasField("shape") else tuple(stored[info.name].dims))
        for info in listed
        if info.name not in interface.inputs
    }


def output_names(graph: GraphProto, interface: Interface) -> list[str]:
    tensors = {name for node in graph.node for name in node.output if name}
    tensors |= {info.name for info in graph.input} | {tensor.name for tensor in graph.initializer}
    for name in interface.outputs:
        if name not in tensors:
            raise BuildError(f"outputs: the model has no tensor {name!r}{suggest(name, sorted(tensors))}")
    names = list(dict.fromkeys(interface.outputs or (info.name for info in graph.output)))
    if not names:
        raise BuildError("the model has no outputs")
    return names


def expect_tensor(info: ValueInfoProto) -> None:
    if not info.type.HasField("tensor_type"):
        raise BuildError(f"the model's input {info.name!r} is not a tensor; only tensors are supported as inputs")


def _declare(info: ValueInfoProto, override: DeclaredShape | None) -> DeclaredInput:
    expect_tensor(info)
    tensor = info.type.tensor_type
    try:
        element = element_type(tensor.elem_type)
    except Refusal as refusal:
        raise BuildError(f"the model's input {info.name!r}: {refusal}") from None
    if override is not None:
        if tensor.HasField("shape") and len(override) != len(tensor.shape.dim):
            raise BuildError(f"inputs: {info.name!r} has {len(tensor.shape.dim)} axes, not {len(override)}")
        return DeclaredInput(element, override)
    if not tensor.HasField("shape"):
        raise BuildError(f"the model gives no shape for its input {info.name!r}; give one under `inputs` in the recipe")
    shape: list[int | str] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            shape.append(dim.dim_value)
        else:
            # A name that is a number is most often the size that the exporter traced.
            is_unnamed = dim.dim_param in ("", "?", "None", "-1") or dim.dim_param.isdigit()
            shape.append(f"{info.name}_{axis}" if is_unnamed else dim.dim_param)
    return DeclaredInput(element, tuple(shape))
