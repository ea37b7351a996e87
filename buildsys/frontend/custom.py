"""A node that the recipe binds to templates of its own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from buildsys.errors import BuildError
from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Operand
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.extents import unwrapped
from buildsys.ir.sandbox import Sandbox, TensorView, as_attributes, blaming
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Expr, Shape
from buildsys.ir.tensor import UserKernel
from buildsys.recipe.options import CustomOperator


def import_custom(
    graph: Builder, rule: CustomOperator, operands: Sequence[Operand], attributes: Mapping[str, Any], wanted: list[bool]
) -> list[Operand]:
    inputs = tuple(each for each in operands if isinstance(each, Value))
    expect(len(inputs) == len(operands) > 0, "a template takes only tensors, at least one, with none left out")
    expect(len(wanted) <= len(rule.outputs), f"it has {len(wanted)} outputs, and its rule gives {len(rule.outputs)}")
    plain = {name: tuple(value) if isinstance(value, list) else value for name, value in sorted(attributes.items())}
    for name, value in plain.items():
        items = value if isinstance(value, tuple) else (value,)
        expect(
            all(isinstance(each, int | float | str) for each in items), f"a template cannot take the attribute {name}"
        )
    names = {"inputs": [TensorView(each.shape, str(each.dtype)) for each in inputs], "attributes": as_attributes(plain)}
    results: list[Operand] = []
    for number, (output, is_wanted) in enumerate(zip(rule.outputs, wanted, strict=False)):
        shape = _shape(output.shape, names, rule.place)
        for extent in shape:
            graph.require(extent, "a shape rule must give no negative extent")
        kernel = UserKernel(rule.templates, plain, number)
        results.append(graph.custom(output.dtype or inputs[0].dtype, shape, inputs, kernel) if is_wanted else None)
    return results


def _shape(rule: str | tuple[str, ...], names: Mapping[str, Any], place: str) -> Shape:
    try:
        with blaming(f"its shape rule at {place}"):
            text = rule if isinstance(rule, str) else f"[{', '.join(f'({each})' for each in rule)}]"
            shape = tuple(map(unwrapped, Sandbox().compile_expression(text, undefined_to_none=False)(names) or ()))
    except BuildError as error:
        raise Refusal(str(error)) from None
    expect(all(type(e) is int or isinstance(e, Expr) for e in shape), f"its shape rule at {place} must give integers")
    return shape
