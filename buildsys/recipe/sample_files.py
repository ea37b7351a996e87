"""Finds and reads the files that a recipe's `samples` name."""

from __future__ import annotations

import glob
from collections.abc import Iterable
from pathlib import Path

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
