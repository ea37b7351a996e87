"""Conversions between element types."""

from __future__ import annotations

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, operator
from buildsys.frontend.element_types import plain_type
from buildsys.ir.scalar import Value, cast


@operator("Cast", "CastLike")
def cast_operator(graph: Builder, call: Call) -> Value:
    dtype = plain_type(call.need("to")) if call.operator == "Cast" else call[1].dtype
    return graph.elementwise(lambda x: cast(x, dtype), call[0], dtype=dtype)
