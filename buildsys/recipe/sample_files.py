"""Finds and reads the files that a recipe's `samples` name."""

from __future__ import annotations

import glob
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir.operations import Array


def expand_samples(patterns: Iterable[Path]) -> list[Path]:
    """Most builds do not need the files, so loading a recipe does not look for them."""
    found: list[Path] = []
    for pattern in patterns:
        if not (matches := _matches(pattern)):
            raise BuildError(f"samples: no file matches {pattern}")
        found += sorted(matches)
    return list(dict.fromkeys(found))


def existing_samples(patterns: Iterable[Path]) -> list[Path]:
    return [each for pattern in patterns for each in _matches(pattern)]


def _matches(pattern: Path) -> list[Path]:
    if pattern.is_file():
        return [pattern]
    # The folders that exist are names, whatever characters they hold.
    root = next(folder for folder in (pattern, *pattern.parents) if folder.exists())
    rest = "*.npz" if pattern.is_dir() else str(pattern.relative_to(root))
    return [root / name for name in glob.glob(rest, root_dir=root, recursive=True)]


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as arrays:
            stored = {name: np.asarray(arrays[name]) for name in arrays.files}
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise BuildError(f"{path} is not a .npz file of numeric arrays: {error}") from None
    return {name: each.astype(each.dtype.newbyteorder("="), copy=False) for name, each in stored.items()}


def in_types(arrays: Mapping[str, Array], types: Mapping[str, np.dtype[Any]]) -> dict[str, Array]:
    """NumPy saves float64 and int64 unless told otherwise. An array is converted if that only rounds floats."""
    converted = dict(arrays)
    for name in arrays.keys() & types.keys():
        array, dtype = arrays[name], types[name]
        if array.dtype.kind in "biuf" and (dtype.kind == "f") >= (array.dtype.kind == "f") and dtype.kind != "V":
            with np.errstate(over="ignore"):
                new = array.astype(dtype, copy=False)
            is_same = np.isinf(new) == np.isinf(array) if array.dtype.kind == "f" else new == array
            converted[name] = new if is_same.all() else array
    return converted
