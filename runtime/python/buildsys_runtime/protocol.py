"""The bodies of the Open Inference Protocol's HTTP requests and responses, with Triton's binary tensors."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from buildsys_runtime.arrays import Array, numpy_dtype
from buildsys_runtime.library import Error, Status
from buildsys_runtime.model import Model, TensorInfo

HEADER_LENGTH = "inference-header-content-length"
VERSION = "1"
DATATYPES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{name: name.upper() for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")},
}
_KINDS = {dict: "an object", list: "an array", str: "a string", int: "an integer", bool: "true or false"}


@dataclass(frozen=True)
class Request:
    inputs: dict[str, Array]
    outputs: dict[str, bool]  # those asked for, and whether as bytes
    id: str


def served_shape(shape: Sequence[int | str]) -> list[int]:
    """Triton can declare neither a scalar nor an extent of 0."""
    return [extent if isinstance(extent, int) and extent else -1 for extent in shape] or [1]


def describe_model(model: Model, name: str) -> dict[str, Any]:
    def tensors(infos: Sequence[TensorInfo]) -> list[dict[str, Any]]:
        return [{"name": t.name, "datatype": DATATYPES[t.dtype], "shape": served_shape(t.shape)} for t in infos]

    ports = {"inputs": tensors(model.inputs), "outputs": tensors(model.outputs)}
    return {"name": name, "versions": [VERSION], "platform": "buildsys", **ports}


def decode_request(model: Model, body: bytes, header_length: str | None) -> Request:
    """Raises `Error` for a request that is malformed. Running it checks the shapes."""
    length = len(body)
    if header_length is not None:
        if not header_length.isdecimal() or len(header_length) > 18 or int(header_length) > length:
            raise _bad(f"{HEADER_LENGTH} is {header_length!r}, but the body has {length} bytes")
        length = int(header_length)
    try:
        header = json.loads(body[:length])
    except (ValueError, RecursionError) as error:
        raise _bad(f"the request is not valid JSON: {error}") from None
    inputs, rest = {}, memoryview(body)[length:]
    for entry in _member(header, "inputs", list):
        info = _find(model.inputs, "input", _member(entry, "name", str))
        if info.name in inputs:
            raise _bad(f"input {info.name!r} is given twice")
        inputs[info.name], rest = _decode_tensor(info, entry, rest)
    if rest:
        raise _bad(f"the body ends with {len(rest)} bytes that belong to no input")
    binary = _member(_parameters(header), "binary_data_output", bool, False)
    outputs = {}
    for entry in _member(header, "outputs", list, []):
        name = _find(model.outputs, "output", _member(entry, "name", str)).name
        if _parameters(entry).get("classification"):
            raise _bad(f"output {name!r} asks for classification, which this server does not offer")
        outputs[name] = _member(_parameters(entry), "binary_data", bool, binary)
    return Request(inputs, outputs or {info.name: binary for info in model.outputs}, _member(header, "id", str, ""))


def encode_response(name: str, request: Request, outputs: Mapping[str, Array]) -> tuple[bytes, dict[str, str]]:
    """The body and its headers."""
    entries, blocks = [], []
    for output, binary in request.outputs.items():
        array = outputs[output]
        entry = {"name": output, "datatype": DATATYPES[array.dtype.name], "shape": array.shape or [1]}
        if binary:
            blocks.append(array.tobytes())
        entries.append(entry | ({"parameters": {"binary_data_size": array.nbytes}} if binary else _as_json(array)))
    identity = {"model_name": name, "model_version": VERSION} | ({"id": request.id} if request.id else {})
    header = json.dumps({**identity, "outputs": entries}).encode()
    if not blocks:
        return header, {"content-type": "application/json"}
    return b"".join((header, *blocks)), {"content-type": "application/octet-stream", HEADER_LENGTH: str(len(header))}


def _as_json(array: Array) -> dict[str, Any]:
    return {"data": (array.astype(np.float32) if array.dtype.name == "bfloat16" else array).ravel().tolist()}


def _decode_tensor(info: TensorInfo, entry: dict[str, Any], rest: memoryview) -> tuple[Array, memoryview]:
    what, dtype = f"input {info.name!r}", numpy_dtype(info.dtype)
    datatype, shape = _member(entry, "datatype", str), _member(entry, "shape", list)
    if datatype != DATATYPES[info.dtype]:
        raise _bad(f"{what} is {datatype}, but must be {DATATYPES[info.dtype]}")
    if len(shape) > 32 or not all(type(extent) is int and 0 <= extent < 2**63 for extent in shape):
        raise _bad(f"the shape of {what} must be a list of sizes")
    if "binary_data_size" in _parameters(entry):
        size = _member(_parameters(entry), "binary_data_size", int)
        if size != math.prod(shape) * dtype.itemsize or size > len(rest):
            raise _bad(f"{what} has {min(size, len(rest))} bytes, which does not fit its shape {shape}")
        array = np.frombuffer(rest[:size], np.uint8) != 0 if dtype.kind == "b" else np.frombuffer(rest[:size], dtype)
        rest = rest[size:]
    else:
        array = _from_json(what, _member(entry, "data", list), dtype)
    try:
        return array.reshape(() if not info.shape and shape == [1] else shape), rest
    except ValueError:
        raise _bad(f"{what} has {array.size} values, which does not fit its shape {shape}") from None


def _from_json(what: str, data: list[Any], dtype: np.dtype[Any]) -> Array:
    """NumPy by itself would parse strings, round fractions and wrap integers."""
    while data and all(type(each) is list for each in data):
        data = [value for row in data for value in row]
    allowed = {bool} if dtype.kind == "b" else {int} if dtype.kind in "iu" else {int, float}
    fits = set(map(type, data)) <= allowed
    if fits and data and dtype.kind in "iu":
        fits = np.iinfo(dtype).min <= min(data) and max(data) <= np.iinfo(dtype).max
    try:
        if fits:
            return np.array(data, dtype)
    except (OverflowError, TypeError):
        pass
    raise _bad(f"{what} holds a value that is no {DATATYPES[dtype.name]}")


def _find(infos: Sequence[TensorInfo], noun: str, name: str) -> TensorInfo:
    for info in infos:
        if info.name == name:
            return info
    raise _bad(f"the model has no {noun} {name!r}; it has {', '.join(repr(info.name) for info in infos)}")


def _parameters(entry: object) -> dict[str, Any]:
    parameters: dict[str, Any] = _member(entry, "parameters", dict, {})
    if "shared_memory_region" in parameters:
        raise _bad("this server does not offer shared memory")
    return parameters


def _member(entry: object, key: str, kind: type, default: object = None) -> Any:
    if not isinstance(entry, dict):
        raise _bad(f"expected an object with {key!r}")
    value = entry.get(key, default)
    if type(value) is not kind:
        raise _bad(f"{key!r} must be {_KINDS[kind]}" if key in entry else f"{key!r} is missing")
    return value


def _bad(message: str) -> Error:
    return Error(message, Status.INVALID_INPUT)
