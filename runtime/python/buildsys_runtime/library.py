"""`buildsys_runtime.h`, as ctypes sees it. ctypes releases the interpreter's lock during every call."""

from __future__ import annotations

import ctypes
import itertools
from ctypes import POINTER, c_char_p, c_int, c_int32, c_int64, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from buildsys_runtime.compile import find_library

HOST, DEVICE = 0, 1


class Status(IntEnum):
    INVALID_ARGUMENT = 1
    INVALID_INPUT = 2
    INVALID_BUNDLE = 3
    UNAVAILABLE = 4
    OUT_OF_MEMORY = 5
    SYSTEM_ERROR = 6
    DEVICE_ERROR = 7
    BUSY = 8


class Error(Exception):
    """A bundle could not be loaded or run. `status` says whose fault it was."""

    def __init__(self, message: str, status: Status = Status.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.status = status


class LoadOptions(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("target", c_char_p),
        ("device", c_int32),
        ("threads", c_int32),
        ("sha256", c_char_p),
        ("cpu_level", c_char_p),
        ("stitch", c_char_p),
        ("driver_library", c_char_p),
        ("module_folder", c_char_p),
    )


class TensorInfo(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("dtype", c_int),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
        ("labels", POINTER(c_char_p)),
    )


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("memory", c_int),
        ("dtype", c_int),
        ("rank", c_size_t),
        ("shape", POINTER(c_int64)),
    )


# Name -> result and parameters. A result of `Status` is checked, and raises `Error`.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "error_message": (c_char_p,),
    "dtype_name": (c_char_p, c_int),
    "dtype_bytes": (c_size_t, c_int),
    "backend": (c_char_p, c_size_t),
    "describe_device": (Status, c_char_p, c_int32, c_char_p, c_size_t),
    "load": (Status, c_char_p, POINTER(LoadOptions), POINTER(c_void_p)),
    "load_memory": (Status, c_char_p, c_size_t, POINTER(LoadOptions), POINTER(c_void_p)),
    "entry_name": (c_char_p, c_void_p, c_size_t),
    "load_entry": (Status, c_void_p, c_char_p, POINTER(LoadOptions), POINTER(c_void_p)),
    "model_retain": (None, c_void_p),
    "model_free": (None, c_void_p),
    "model_target": (c_char_p, c_void_p),
    "model_device": (c_char_p, c_void_p),
    "model_manifest": (c_void_p, c_void_p, POINTER(c_size_t)),
    "optional_input_info": (POINTER(TensorInfo), c_void_p, c_size_t),
    "input_info": (POINTER(TensorInfo), c_void_p, c_size_t),
    "output_info": (POINTER(TensorInfo), c_void_p, c_size_t),
    "allocate": (Status, c_void_p, c_size_t, POINTER(c_void_p)),
    "deallocate": (None, c_void_p, c_void_p),
    "copy": (Status, c_void_p, c_void_p, c_int, c_void_p, c_int, c_size_t),
    "map": (Status, c_void_p, c_void_p, c_size_t, c_int, POINTER(c_void_p)),
    "unmap": (Status, c_void_p, c_void_p),
    "import": (Status, c_void_p, c_void_p, c_size_t, POINTER(c_void_p)),
    "unimport": (None, c_void_p, c_void_p),
    "context_create": (Status, c_void_p, POINTER(c_void_p)),
    "context_free": (None, c_void_p),
    "context_reset": (Status, c_void_p),
    "set_input": (Status, c_void_p, c_size_t, POINTER(Tensor)),
    "set_output": (Status, c_void_p, c_size_t, c_void_p, c_size_t, c_int),
    "get_output": (Status, c_void_p, c_size_t, POINTER(Tensor)),
    "set_stream": (Status, c_void_p, c_void_p),
    "run": (Status, c_void_p),
    "submit": (Status, c_void_p),
    "wait": (Status, c_void_p),
    "encode": (Status, c_void_p, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p, c_size_t),
    "shapes_depend_on_data": (ctypes.c_int, c_void_p),
    "has_state": (ctypes.c_int, c_void_p),
    "launch_count": (c_size_t, c_void_p),
    "launch_kernel": (Status, c_void_p, c_size_t, POINTER(c_char_p)),
    "find_launch": (Status, c_void_p, c_char_p, POINTER(c_size_t)),
    "submit_launch": (Status, c_void_p, c_size_t),
    "launch_work": (Status, c_void_p, c_size_t, POINTER(c_int64), POINTER(c_int64)),
    "engine_create": (Status, c_void_p, c_void_p, POINTER(c_void_p)),
    "engine_free": (None, c_void_p),
    "engine_add": (Status, c_void_p, c_void_p, POINTER(ctypes.c_uint64)),
    "engine_cancel": (Status, c_void_p, ctypes.c_uint64),
    "engine_step": (Status, c_void_p, c_void_p, POINTER(c_size_t)),
    "engine_measure": (None, c_void_p, c_void_p),
    "trace": (Status, c_void_p, c_void_p, c_size_t, POINTER(c_size_t)),
}


@cache
def library() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(find_library()))
    except OSError as error:
        raise Error(str(error), Status.SYSTEM_ERROR) from error
    for name, (result, *parameters) in _FUNCTIONS.items():
        function = getattr(loaded, f"buildsys_{name}")
        function.restype, function.argtypes = c_int if result is Status else result, parameters
        if result is Status:
            function.errcheck = _check
    return loaded


@cache
def dtype_number(name: str) -> int:
    return next(number for number in itertools.count() if library().buildsys_dtype_name(number) == name.encode())


def text(data: bytes) -> str:
    return data.decode(errors="replace")


def _check(status: int, function: object, arguments: object) -> int:
    if status:
        raise Error(text(library().buildsys_error_message()), Status(status))
    return status
