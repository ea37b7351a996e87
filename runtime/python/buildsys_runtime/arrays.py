"""Finds the memory of an array from NumPy, DLPack or `__cuda_array_interface__`, in place where it can."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from buildsys_runtime.library import DEVICE, HOST, Error, Status

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY, which both protocols spell this way too
_DLPACK_HOST = (1, 3)  # plain and pinned
_DLPACK_CUDA = (2, 13)  # plain and managed
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_DLPACK_BOOL = 6


class View(NamedTuple):
    address: int
    memory: int
    dtype: str
    shape: tuple[int, ...]
    owner: object  # keeps the memory alive
    stream: int | None = None  # where its producer may still be writing it
    device: int | None = None


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except ImportError:
        raise Error("a bfloat16 array in NumPy needs the package ml_dtypes") from None
    bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return bfloat16


@cache
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # NumPy works this out anew each time, which takes longer than a small model's run.


def view_of(value: Any, what: str, stream: int | None, *, written: bool = False, kept: bool = False) -> View:
    """`what` names the array in messages. A host array that is not dense is copied, unless it is written or `kept`."""
    try:
        if not isinstance(value, np.ndarray):
            if isinstance(value, View):
                return value
            if hasattr(value, "__dlpack_device__") and (view := _from_dlpack(value, what, stream)):
                return view
            if hasattr(value, "__cuda_array_interface__"):
                return _from_cuda_interface(value, what, written)
            if written or kept:
                raise _not_dense(what)
            value = np.from_dlpack(value) if hasattr(value, "__dlpack__") else np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError) as error:
        raise Error(f"{what} cannot be used as an array: {error}", Status.INVALID_INPUT) from error
    if not (value.flags.c_contiguous and value.flags.aligned and value.dtype.isnative):
        if written or kept:
            raise _not_dense(what)
        value = np.array(value, value.dtype.newbyteorder("="), order="C")
    if written and not value.flags.writeable:
        raise Error(f"{what} is read-only")
    return View(value.ctypes.data, HOST, _dtype_name(value.dtype), value.shape, value)


def _from_dlpack(value: Any, what: str, stream: int | None) -> View | None:
    """None for a host array that NumPy must make dense first."""
    kind, device = value.__dlpack_device__()
    on_host = kind in _DLPACK_HOST
    if not on_host and kind not in _DLPACK_CUDA:
        raise Error(f"{what} is on a device of DLPack type {int(kind)}, which is not supported", Status.INVALID_INPUT)
    # The capsule is never marked as consumed, so it releases the tensor itself when it is dropped.
    capsule = value.__dlpack__() if on_host else value.__dlpack__(stream=stream or DEFAULT_STREAM)
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    if tensor.strides and not _is_dense(shape, tensor.strides[: tensor.rank], 1):
        if on_host:
            return None
        raise _not_dense(what)
    dtype = "bool" if tensor.code == _DLPACK_BOOL else f"{_DLPACK_KINDS.get(tensor.code, 'unknown')}{tensor.bits}"
    dtype += f"x{tensor.lanes}" if tensor.lanes != 1 else ""
    address = (tensor.data or 0) + tensor.byte_offset
    return View(address, HOST if on_host else DEVICE, dtype, shape, capsule, device=None if on_host else device)


def _from_cuda_interface(value: Any, what: str, written: bool) -> View:
    interface = value.__cuda_array_interface__
    dtype, shape = np.dtype(interface["typestr"]), tuple(interface["shape"])
    address, read_only = interface["data"]
    if interface.get("strides") and not _is_dense(shape, interface["strides"], dtype.itemsize):
        raise _not_dense(what)
    if written and read_only:
        raise Error(f"{what} is read-only")
    return View(address, DEVICE, _dtype_name(dtype), shape, value, interface.get("stream"))


def _is_dense(shape: Sequence[int], strides: Sequence[int], expected: int) -> bool:
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if extent != 1 and stride != expected:
            return 0 in shape
        expected *= extent
    return True


def _not_dense(what: str) -> Error:
    return Error(f"{what} must be a contiguous array in row-major order", Status.INVALID_INPUT)
