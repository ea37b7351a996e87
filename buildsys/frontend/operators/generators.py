"""Tensors made from attributes, shapes and coordinates."""

from __future__ import annotations

import numpy as np

from buildsys.frontend.builder import Builder, number, relu
from buildsys.frontend.call import Call, operator
from buildsys.frontend.element_types import plain_type
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir import symbolic
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, holds, integer, load, select
from buildsys.ir.symbolic import Index

_CONSTANT_TYPES = {
    "value": None,
    "sparse_value": None,
    "value_int": np.int64,
    "value_ints": np.int64,
    "value_float": np.float32,
    "value_floats": np.float32,
}


def only_element(value: Value) -> Scalar:
    expect(value.size == 1, f"{value.name!r} must have one element, but has the shape {list(value.shape)}")
    return load(value, [0] * len(value.shape))


def only_integer(graph: Builder, value: Value, role: str) -> Index:
    expect(value.size == 1, f"{role} must have one element")
    return graph.integers(value, role)[0]


@operator("Constant")
def constant(graph: Builder, call: Call) -> Value:
    for name, dtype in _CONSTANT_TYPES.items():
        if call.get(name) is not None:
            return graph.constant(np.asarray(call.get(name), dtype))
    raise Refusal("only numeric constants are supported")


@operator("ConstantOfShape")
def constant_of_shape(graph: Builder, call: Call) -> Value:
    fill = graph.constant(call.get("value", np.zeros(1, np.float32)).reshape(()))
    return graph.view(fill, graph.integers(call[0], "the shape"), lambda at: ())


@operator("Shape", low_bit=True)
def shape_of(graph: Builder, call: Call) -> Value:
    return graph.vector(call[0].shape[call.get("start") : call.get("end")])


@operator("Size", low_bit=True)
def size_of(graph: Builder, call: Call) -> Value:
    return graph.map((), lambda at: integer(call[0].size))


@operator("Range")
def range_operator(graph: Builder, call: Call) -> Value:
    dtype = call[0].dtype
    call.choice("stash_type", 1)
    start, limit, delta = map(only_element, call.values)
    first, last, step = map(graph.index, (start, limit, delta))
    if first is not None and last is not None and isinstance(step, int):
        expect(step != 0, "delta is zero")
        count = symbolic.maximum(symbolic.ceil_divide(last - first if step > 0 else first - last, abs(step)), 0)
        return graph.map([count], lambda at: number(first + at[0] * step, dtype), dtype)
    graph.measured_operands += call.values
    if dtype.is_float:
        steps = apply("min", relu(apply("ceil", (limit - start) / delta)), 2.0**32)
    else:
        span, stride = cast(limit, DType.INT64) - cast(start, DType.INT64), cast(delta, DType.INT64)
        steps = relu((span + stride + select(apply("less", stride, 0), integer(1), -1)) / stride)
    return graph.map([graph.measure(steps)], lambda at: start + number(at[0], dtype) * delta, dtype)


@operator("EyeLike")
def eye_like(graph: Builder, call: Call) -> Value:
    expect(len(call[0].shape) == 2, "the input must be a matrix")
    dtype: DType = call[0].dtype if call.get("dtype") is None else plain_type(call.get("dtype"))
    k = call.get("k", 0)
    return graph.map(
        call[0].shape, lambda at: cast(holds(at[1] - at[0] - k, at[0] + k - at[1]), dtype.arithmetic), dtype
    )
