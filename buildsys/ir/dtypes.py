"""Element types."""

from __future__ import annotations

from enum import Enum
from typing import Any

import numpy as np

FP16_OVERFLOW = 65520.0  # the least magnitude that rounds to an infinity
FP16_TINY = 2.0**-10  # If no element of a tensor is larger, most of them are subnormal.


class DType(Enum):
    """How an element is stored. Each value is NumPy's name for the type.

    No tensor has `TFLOAT32`. It is a precision: float32 in memory, of which tensor cores take 10 bits of fraction.
    `FLOAT8` is only a precision too. Its tensors are bytes, which `Contract.is_fp8` reads as E4M3.
    """

    BOOL = "bool"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    UINT8 = "uint8"
    UINT16 = "uint16"
    UINT32 = "uint32"
    UINT64 = "uint64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    TFLOAT32 = "tfloat32"
    FLOAT8 = "float8_e4m3fn"

    def __str__(self) -> str:
        return self.value

    @staticmethod
    def of(array: np.ndarray[Any, Any]) -> DType:
        return DType(array.dtype.name)

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.value in np.sctypeDict:
            return np.dtype(self.value)
        import ml_dtypes  # It takes a second to import, which a build with nothing to do cannot spare.

        scalar: type[np.generic] = getattr(ml_dtypes, self.value)
        return np.dtype(scalar)

    @property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_integer(self) -> bool:
        return "int" in self.value

    @property
    def is_signed(self) -> bool:
        return self.is_float or self.value.startswith("int")

    @property
    def arithmetic(self) -> DType:
        """The type a loaded element has. fp16 and bf16 are storage types: kernels compute on them in float32."""
        return DType.FLOAT32 if self in HALF_TYPES else self

    @property
    def lowest(self) -> float | int:
        return -np.inf if self.is_float else 0 if self is DType.BOOL else int(np.iinfo(self.numpy).min)

    @property
    def highest(self) -> float | int:
        return np.inf if self.is_float else 1 if self is DType.BOOL else int(np.iinfo(self.numpy).max)


HALF_TYPES = (DType.FLOAT16, DType.BFLOAT16)
STORED_TYPES = tuple(each for each in DType if each not in (DType.TFLOAT32, DType.FLOAT8))
