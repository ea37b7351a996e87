"""What ONNX's own definitions say of an operator: its attributes, its operands' types, and its function body."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

from onnx import FunctionProto, NodeProto, TypeProto, defs, helper

from buildsys.frontend.element_types import ElementType, type_code
from buildsys.frontend.refusal import expect

OLDEST_OPSET = 7
NEWEST_OPSET = defs.onnx_opset_version()


@cache
def find_schema(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    return defs.get_schema(name, opset, domain) if defs.has(name, opset, domain) else None


def check_node(schema: defs.OpSchema, node: NodeProto, types: Sequence[ElementType | None]) -> None:
    """`types` has None for an operand that is absent or not a tensor."""
    expect(schema.min_input <= len(node.input) <= schema.max_input, f"it cannot take {len(node.input)} inputs")
    expect(len(node.output) <= schema.max_output, f"it cannot have {len(node.output)} outputs")
    declared: dict[str, Any] = schema.attributes
    for attribute in node.attribute:
        expect(attribute.name in declared, f"the attribute {attribute.name!r} is not defined in this opset")
        expect(
            attribute.type == declared[attribute.name].type.value, f"the attribute {attribute.name} has a wrong type"
        )
    given = {attribute.name for attribute in node.attribute}
    for name in declared:
        expect(name in given or not declared[name].required, f"the attribute {name} is missing")
    bound: dict[str, ElementType] = {}
    formals = schema.inputs
    for position, element in enumerate(types):
        formal = formals[min(position, len(formals) - 1)]
        if element is not None and formal.is_homogeneous:
            first = bound.setdefault(formal.type_str, element)
            expect(first == element, f"its inputs must have one type, but are {first} and {element}")


def function_body(
    schema: defs.OpSchema, node: NodeProto, opset: int, operands: Sequence[tuple[ElementType, Sequence[object]] | None]
) -> FunctionProto | None:
    """The operator in terms of others, for operands of these types and shapes."""
    fixed = [version for version in schema.function_opset_versions if version <= opset]  # type: ignore[attr-defined]
    dependent = [v for v in schema.context_dependent_function_opset_versions if v <= opset]  # type: ignore[attr-defined]
    if dependent:
        types = [TypeProto() if operand is None else _tensor_type(*operand) for operand in operands]
        content = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(dependent), node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    else:
        content = schema.get_function_with_opset_version(max(fixed)) if fixed else b""  # type: ignore[attr-defined]
    return FunctionProto.FromString(content) if content else None


def has_function_body(schema: defs.OpSchema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)  # type: ignore[attr-defined]


def _tensor_type(element: ElementType, shape: Sequence[object]) -> TypeProto:
    extents = [extent if isinstance(extent, int) else str(extent) for extent in shape]
    return helper.make_tensor_type_proto(type_code(element), extents)
