"""The elementwise operations that every level shares, and what each one computes.

Operands have one type, apart from `select`'s first and `require`'s second, which are Boolean. Integers wrap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from buildsys.ir.dtypes import DType

Array: TypeAlias = np.ndarray[Any, Any]

PREDICATES = frozenset({"equal", "less", "less_equal", "is_nan"})
ROUNDINGS = ("saturate", "to_fp8")
# The type of each one's operand, and of its result.
CONVERSIONS = dict.fromkeys(ROUNDINGS, (DType.FLOAT32, DType.UINT8)) | {"from_fp8": (DType.UINT8, DType.FLOAT32)}
FP8_LARGEST = 448.0
COMBINERS = ("add", "mul", "min", "max", "or")
_TRANSCENDENTAL: dict[str, Callable[..., Any]] = {
    "exp": np.exp,
    "log": np.log,
    "pow": np.power,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}
TRANSCENDENTAL = frozenset(_TRANSCENDENTAL)


class RequirementError(Exception):
    """The condition of a `require` was false: an index taken from data is out of range."""


def _divide(left: Array, right: Array) -> Any:
    """Integers round toward zero, and division by zero gives zero."""
    if left.dtype.kind == "f":
        return left / right
    return (left - np.fmod(left, right)) // right


def _require(value: Array, condition: Array) -> Array:
    if not condition.all():
        raise RequirementError
    return np.broadcast_arrays(value, condition)[0]


def to_fp8(numbers: Array) -> Array:
    """The bits of the nearest finite number of E4M3, or of a NaN."""
    codes = np.asarray(np.clip(numbers, -FP8_LARGEST, FP8_LARGEST)).astype(DType.FLOAT8.numpy).view(np.uint8)
    return np.where(np.isnan(numbers), np.uint8(0x7F), codes)


def from_fp8(codes: Array) -> Array:
    return np.arange(256, dtype=np.uint8).view(DType.FLOAT8.numpy).astype(np.float32)[codes.view(np.uint8)]


_EXACT: dict[str, Callable[..., Any]] = {
    "neg": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,  # halves go to the even neighbour
    "is_nan": np.isnan,
    "not": np.invert,  # logical on Booleans and bitwise on integers, like `and`, `or` and `xor`
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,  # has the dividend's sign; an integer remainder by zero is zero
    "min": np.minimum,  # NaN if either side is, like `max`
    "max": np.maximum,
    "shift_left": np.left_shift,  # a count outside the type's width shifts every bit out
    "shift_right": np.right_shift,
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
    "select": np.where,
    "require": _require,
    "saturate": lambda steps: np.fmin(np.fmax(steps, 0), 255),  # from float32 to uint8, toward zero; NaN gives 0
    "to_fp8": to_fp8,
    "from_fp8": from_fp8,
}
OPERATIONS = frozenset(_EXACT) | TRANSCENDENTAL | {"cast", "bitcast"}


def compute(operation: str, operands: list[Array], dtype: DType) -> Array:
    """Applies an operation. For `cast`, `dtype` may be a storage type: the result is rounded to it, then widened."""
    with np.errstate(all="ignore"):
        if operation == "bitcast":
            return np.asarray(operands[0]).view(dtype.numpy)
        if operation == "cast":
            result = operands[0].astype(dtype.numpy)
        elif operation in _TRANSCENDENTAL:
            # NumPy's float32 routines differ between processors; rounding from float64 hides that.
            result = _TRANSCENDENTAL[operation](*(operand.astype(np.float64) for operand in operands))
        else:
            result = _EXACT[operation](*operands)
        return np.asarray(result).astype(dtype.arithmetic.numpy, copy=False)


def identity_of(combiner: str, dtype: DType) -> float | int:
    """What a reduction over nothing gives."""
    return {"add": 0, "or": 0, "mul": 1, "min": dtype.highest, "max": dtype.lowest}[combiner]
