"""ONNX's element types. Those narrower than the IR knows are held as bit patterns, one element to a byte."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper

from buildsys.frontend.refusal import Refusal
from buildsys.ir.dtypes import DType

# A `DType`, or NumPy's name for a low-bit type.
ElementType: TypeAlias = "DType | str"

LOW_BIT_TYPES = (
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn", "int4", "uint4", "int2", "uint2"),
)


def element_type(code: int) -> ElementType:
    if code not in TensorProto.DataType.values() or code == TensorProto.UNDEFINED:
        raise Refusal(f"{code} is not an element type")
    name = numpy_type(code).name
    if name in LOW_BIT_TYPES:
        return name
    try:
        return DType(name)
    except ValueError:
        raise Refusal(f"the element type {TensorProto.DataType.Name(code).lower()} is not supported") from None


def plain_type(code: int) -> DType:
    found = element_type(code)
    if not isinstance(found, DType):
        raise Refusal(f"cannot compute in {found}")
    return found


def storage_of(element: ElementType) -> DType:
    return element if isinstance(element, DType) else DType.UINT8


def type_code(element: ElementType) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(str(element))))


def numpy_type(code: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))
