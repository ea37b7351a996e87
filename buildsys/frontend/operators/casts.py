"""Conversions between element types. The low-bit ones are plain operations on bits, which every target has."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, operator
from buildsys.frontend.element_types import ElementType, element_type, storage_of
from buildsys.frontend.operators.elementwise import clamp
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, bitcast, cast, literal, load, select

_EXPONENT_ONLY = "float8_e8m0fnu"
_MANTISSA_BITS, _BIAS = 23, 127  # of float32
_integer_info: Any = ml_dtypes.iinfo
_float_info: Any = ml_dtypes.finfo


def is_integer(element: ElementType) -> bool:
    return "int" in str(element)


def widen(graph: Builder, x: Value) -> Value:
    """A value of a low-bit type as int32 or float32; any other value as it is."""
    element = graph.type(x)
    if isinstance(element, DType):
        return x
    if is_integer(element):
        spare = 32 - _integer_info(element).bits

        def extend(bits: Scalar) -> Scalar:
            top = apply("shift_left", cast(bits, DType.UINT32), spare)
            return cast(apply("shift_right", top if "u" in element else bitcast(top, DType.INT32), spare), DType.INT32)

        return graph.elementwise(extend, x)
    with np.errstate(invalid="ignore"):
        table = graph.constant(np.arange(256, dtype=np.uint8).view(element).astype(np.float32))
    return graph.elementwise(lambda bits: load(table, [bits]), x)


def convert(graph: Builder, x: Value, element: ElementType, saturate: bool = True, rounding: str = "up") -> Value:
    if graph.type(x) == element:
        return x
    x = widen(graph, x)
    if isinstance(element, DType):
        return graph.elementwise(lambda number: cast(number, element), x, dtype=element)

    def encode(number: Scalar) -> Scalar:
        if is_integer(element):
            info = _integer_info(element)
            if number.dtype.is_float:  # out of range is undefined; ONNX's reference gives zero
                fits = apply("and", apply("less", info.min - 1, number), apply("less", number, info.max + 1))
                number = select(fits, number, 0)
            return apply("and", cast(number, DType.INT32), 2**info.bits - 1)
        if element == _EXPONENT_ONLY:
            return _encode_exponent(cast(number, DType.FLOAT32), saturate, rounding)
        return encode_float(cast(number, DType.FLOAT32), element, saturate)

    return graph.typed(graph.elementwise(lambda number: cast(encode(number), DType.UINT8), x), element)


def encode_float(x: Scalar, name: str, saturate: bool) -> Scalar:
    info = _float_info(name)

    def code_of(number: float) -> int:
        return int(np.array(number, np.float32).astype(name).view(np.uint8))

    magnitude = select(apply("is_nan", x), 0, apply("min", apply("abs", x), 2 * float(info.max)))
    biased = apply("shift_right", bitcast(magnitude, DType.INT32), _MANTISSA_BITS)
    exponent = apply("max", biased - _BIAS, info.minexp)
    inverse_step = bitcast(apply("shift_left", _BIAS + info.nmant - exponent, _MANTISSA_BITS), DType.FLOAT32)
    # The count of steps holds the leading one, which carries into the exponent field; subnormals have none.
    code = (exponent - info.minexp) * 2**info.nmant + cast(apply("round", magnitude * inverse_step), DType.INT32)
    largest = code_of(float(info.max))
    code = select(apply("less", largest, code), largest if saturate or info.bits < 8 else code_of(np.inf), code)
    is_negative = apply("less", bitcast(x, DType.INT32), 0)
    if name.endswith("uz"):  # its pattern for minus zero means NaN
        is_negative = apply("and", is_negative, apply("less", 0, code))
    code = select(apply("is_nan", x), code_of(np.nan), code)
    return select(is_negative, apply("or", code, 2 ** (info.bits - 1)), code)


def _encode_exponent(x: Scalar, saturate: bool, rounding: str) -> Scalar:
    bits = bitcast(apply("abs", x), DType.UINT32)
    half = 2 ** (_MANTISSA_BITS - 1)
    code = apply("shift_right", bits + {"up": 2 * half - 1, "nearest": half, "down": 0}[rounding], _MANTISSA_BITS)
    # The smallest value, 2**-127, is a subnormal float32 with the pattern `half`.
    code = select(apply("less_equal", bits, {"up": half, "nearest": half * 3 // 2 - 1, "down": 0}[rounding]), 0, code)
    return select(apply("is_nan", x), 255, apply("min", code, 254 if saturate else 255))


def round_and_saturate(x: Scalar, element: ElementType) -> Scalar:
    """The float nearest to `x` that an integer type holds."""
    info = _integer_info(str(element))
    return clamp(apply("round", x), literal(int(info.min), x.dtype), int(info.max))


@operator("Cast", "CastLike", low_bit=True)
def cast_operator(graph: Builder, call: Call) -> Value:
    element = element_type(call.need("to")) if call.operator == "Cast" else graph.type(call[1])
    return convert(graph, call[0], element, call.get("saturate", 1), call.choice("round_mode", "up", "down", "nearest"))


def _width(element: ElementType) -> int:
    if isinstance(element, DType):
        return element.bytes * 8
    return int((_integer_info if is_integer(element) else _float_info)(element).bits)


@operator("BitCast", low_bit=True)
def bit_cast(graph: Builder, call: Call) -> Value:
    x, element = call[0], element_type(call.need("to"))
    dtype = storage_of(element)
    expect(_width(graph.type(x)) == _width(element), f"{graph.type(x)} and {element} differ in width")

    def body(number: Scalar) -> Scalar:
        if x.dtype is dtype or DType.BOOL in (x.dtype, dtype):
            return cast(number, dtype.arithmetic)
        if x.dtype is not x.dtype.arithmetic:
            number = _half_to_bits(number, x.dtype)
        if dtype is not dtype.arithmetic:
            return _half_from_bits(cast(bitcast(number, DType.UINT16), DType.UINT32), dtype)
        return bitcast(number, dtype)

    return graph.typed(graph.elementwise(body, x, dtype=dtype), element)


def _half_to_bits(x: Scalar, dtype: DType) -> Scalar:
    """Kernels see a 16-bit float only as float32, so its bits are worked out from those."""
    bits = bitcast(cast(x, dtype), DType.UINT32)
    top = apply("shift_right", bits, 16)
    if dtype is DType.FLOAT16:
        size = apply("abs", cast(x, dtype))
        fields = apply("shift_right", apply("and", bits, 0x7FFFFFFF), 13)
        code = select(apply("less", size, 65536), fields - (112 << 10), apply("and", fields, 0x7FFF))
        code = select(apply("less", size, 2**-14), cast(apply("min", size, 1) * 2**24, DType.UINT32), code)
        top = apply("or", apply("and", top, 0x8000), code)
    return cast(top, DType.UINT16)


def _half_from_bits(bits: Scalar, dtype: DType) -> Scalar:
    wide = apply("shift_left", bits, 16)
    if dtype is DType.FLOAT16:
        code = apply("and", bits, 0x7FFF)
        fields = apply("shift_left", code, 13)
        size = select(apply("less", code, 0x7C00), fields + (112 << 23), apply("or", fields, 0x7F800000))
        size = select(apply("less", code, 0x400), bitcast(cast(code, DType.FLOAT32) * 2**-24, DType.UINT32), size)
        wide = apply("or", apply("and", wide, 0x80000000), size)
    return bitcast(wide, DType.FLOAT32)
