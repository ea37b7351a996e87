"""Inputs and outputs in files: arrays in an .npz archive, and texts one to a line."""

from __future__ import annotations

import codecs
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from buildsys_runtime.arrays import Array, numpy_dtype
from buildsys_runtime.library import Error
from buildsys_runtime.model import Model


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as arrays:
            stored = {name: np.asarray(arrays[name]) for name in arrays.files}
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise Error(f"{path} is not a .npz file of numeric arrays: {error}") from None
    return {name: each.astype(each.dtype.newbyteorder("="), copy=False) for name, each in stored.items()}


def in_types(arrays: Mapping[str, Array], types: Mapping[str, np.dtype[Any]]) -> dict[str, Array]:
    """NumPy saves float64 and int64 unless told otherwise. They are converted, if that only rounds floats."""
    converted = dict(arrays)
    for name, dtype in types.items():
        if (array := arrays.get(name)) is not None and array.dtype.kind in "biuf" and dtype.kind in "biuf":
            with np.errstate(over="ignore", invalid="ignore"):
                converted[name] = new = array.astype(dtype, copy=False)
            changes = np.isinf(new) != np.isinf(array) if array.dtype.kind == dtype.kind == "f" else new != array
            if changes.any():
                raise Error(f"the input {name!r} is {dtype}, which cannot hold the value {array[changes][0]}")
    return converted


def with_model_types(arrays: Mapping[str, Array], model: Model) -> dict[str, Array]:
    """An .npz file holds a type that NumPy itself lacks, such as bfloat16, as bare bytes. This names it again."""
    restored = in_types(arrays, {info.name: numpy_dtype(info.dtype) for info in model.inputs})
    for info in model.inputs:
        dtype, array = numpy_dtype(info.dtype), arrays.get(info.name)
        if array is not None and array.dtype.kind == dtype.kind == "V" and array.itemsize == dtype.itemsize:
            restored[info.name] = array.view(dtype)
    return restored


def as_arrays(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """The items of a sequence become `NAME.0`, `NAME.1` and so on."""
    arrays: dict[str, Array] = {}
    for name, output in outputs.items():
        arrays |= {f"{name}.{n}": each for n, each in enumerate(output)} if isinstance(output, list) else {name: output}
    return arrays


def write_arrays(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """`numpy.savez` takes the names as keywords, so an array could not be called `file`."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def read_texts(path: Path) -> list[str]:
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise Error(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    if not (texts := [line for line in text.replace("\r", "\n").split("\n") if line.strip()]):
        raise Error(f"{path} holds no text")
    return texts
