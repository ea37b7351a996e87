"""Finds and reads the files that a recipe's `samples` name."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from buildsys_runtime import Error, samples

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
        return samples.read_arrays(path)
    except Error as error:
        raise BuildError(str(error)) from None


def in_types(arrays: Mapping[str, Array], types: Mapping[str, np.dtype[Any]]) -> dict[str, Array]:
    """Converts numbers where that only rounds floats. Raises ValueError with the first value that would change."""
    converted = dict(arrays)
    for name, dtype in types.items():
        if (array := arrays.get(name)) is not None and array.dtype.kind in "biuf" and dtype.kind in "biuf":
            with np.errstate(over="ignore", invalid="ignore"):
                converted[name] = new = array.astype(dtype, copy=False)
            changes = np.isinf(new) != np.isinf(array) if array.dtype.kind == dtype.kind == "f" else new != array
            if changes.any():
                raise ValueError(f"the input {name!r} is {dtype}, which cannot hold the value {array[changes][0]}")
    return converted
