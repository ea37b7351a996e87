"""Guards the paths that users give for outputs: none may replace an input, or a file of another kind.

A file's kind is told by its content, never by its name.
"""

from __future__ import annotations

import os
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import yaml

from buildsys.bundle.schema import INDEX_FILE, MANIFEST_FILE, REPORT_FILE
from buildsys.errors import BuildError
from buildsys.recipe.schema import RECIPE as RECIPE_SCHEMA
from buildsys.system.atomic import named_errors, replacing, require_regular

_HEAD_BYTES = 1 << 20
_RECIPE_KEYS = ("model", "extends", "entries")


@dataclass(frozen=True)
class Kind:
    noun: str
    recognises: Callable[[Path, bytes], bool]  # given the file and its first bytes


def _zip_names(path: Path, head: bytes) -> list[str] | None:
    """Of a zip that is cut short, the first."""
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError, OSError), zipfile.ZipFile(path) as archive:
        return archive.namelist()
    if not head.startswith(b"PK\3\4"):
        return None
    return [head[30 : 30 + int.from_bytes(head[26:28], "little")].decode(errors="replace")]


def _is_bundle(path: Path, head: bytes) -> bool:
    names = _zip_names(path, head) or []
    is_cut_short = len(names) == 1 and names[0].startswith("targets/") and names[0].endswith(f"/{REPORT_FILE}")
    return is_cut_short or {INDEX_FILE, MANIFEST_FILE} <= set(names)


def _is_npz(path: Path, head: bytes) -> bool:
    names = _zip_names(path, head) if head.startswith(b"PK") else None
    return names is not None and all(name.endswith(".npy") for name in names)


def _is_recipe(path: Path, head: bytes) -> bool:
    try:
        root = yaml.compose(head, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError):  # A recipe with a typo is still one.
        return _is_text(path, head) and bool(re.search(f"(?m)^({'|'.join(_RECIPE_KEYS)}):".encode(), head))
    keys = {str(key.value) for key, _ in root.value} if isinstance(root, yaml.MappingNode) else set()
    known = keys & {*RECIPE_SCHEMA.keys}
    # Other files have some of these keys too, as tokenizer.json has `model`, but among keys of their own.
    return 2 * len(known) > len(keys) and (known == keys or not known.isdisjoint(_RECIPE_KEYS))


def _is_text(path: Path, head: bytes) -> bool:
    return not re.search(rb"[\0-\10\16-\32]", head)


def _starting(pattern: bytes) -> Callable[[Path, bytes], bool]:
    return lambda path, head: bool(re.match(rb"(?:\xef\xbb\xbf)?\s*" + pattern, head, re.IGNORECASE))


BUNDLE = Kind("bundle", _is_bundle)
ARRAYS = Kind(".npz archive", _is_npz)
PAGE = Kind("web page", _starting(rb"<(!doctype\s+)?html\b"))
TRACE = Kind("trace", _starting(rb'\{[^\[{]*"traceEvents"\s*:'))
RECIPE = Kind("recipe", _is_recipe)
DUMP = Kind("dump", _is_text)


def check_outputs(outputs: Iterable[tuple[Path | None, Kind]], inputs: Iterable[Path], of: str = "command") -> None:
    """Call it before the work. Outputs that are None were not asked for. An input that is a folder counts whole."""
    asked = [(path, kind) for path, kind in outputs if path]
    taken = {mark: f"an input of the {of}" for each in (inputs if asked else ()) for mark in _marks(each)}
    for path, kind in asked:
        with named_errors(path):
            require_regular(path)
            real = Path(os.path.realpath(path))
            marks = (mark for each in (real, *real.parents) for mark in _marks(each))
            if use := next(filter(None, map(taken.get, marks)), None):
                raise BuildError(f"cannot write the {kind.noun} to {path}: that file is {use}")
            _check_kind(path, kind)
        taken[real] = f"where the {kind.noun} goes"


@contextmanager
def writing(path: Path, kind: Kind) -> Iterator[BinaryIO]:
    """As `replacing`. The kind is checked again, since a file may have appeared there during the work."""
    with replacing(path) as file:
        yield file
        _check_kind(path, kind)


def _marks(path: Path) -> Iterator[object]:
    """Two spellings of one file share one of these. The path stands for a file that does not exist yet."""
    yield Path(os.path.realpath(path))
    with suppress(OSError):
        status = path.stat()
        yield status.st_dev, status.st_ino


def _check_kind(path: Path, kind: Kind) -> None:
    with suppress(FileNotFoundError), path.open("rb") as file:
        if kind.recognises(path, file.read(_HEAD_BYTES)):
            return
        # A file of nothing but zeros, as a power cut can leave, holds no more than an empty one.
        file.seek(0)
        if any(block.strip(b"\0") for block in iter(lambda: file.read(_HEAD_BYTES), b"")):
            raise BuildError(
                f"cannot write the {kind.noun} to {path}: a file of another kind is there; "
                "choose another path, or remove that file"
            )
