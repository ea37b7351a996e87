"""Knows, without reading the model, that a build would only write the bundle that is already there."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TypeAlias

import buildsys
from buildsys.cache.store import Cache, key_of
from buildsys.lock.file import Pins, format_lock
from buildsys.lock.provenance import digest_of_folder
from buildsys.recipe.options import Recipe

Signatures: TypeAlias = dict[str, list[int] | None]

_LIBRARIES = ("jinja2", "ml_dtypes", "numpy", "onnx")


def signatures(paths: Iterable[Path | str]) -> Signatures:
    """What changes whenever a file does. No program can set the time of change back, as it can that of modification."""
    found: Signatures = {}
    for path in (Path(each).absolute() for each in paths):
        try:
            status = path.stat()
            found[str(path)] = [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        except OSError:
            found[str(path)] = None
    return found


@dataclass(frozen=True)
class Stamp:
    """A cache entry that lists the signatures of a build's files, under all that is known before reading them."""

    key: str

    @staticmethod
    def of(recipe: Recipe, settings: Pins, bundle: Path) -> Stamp:
        package = Path(buildsys.__file__).parent
        named = (place for each in recipe.entries for place in (each.model, each.tokenizer))
        model = [each.absolute() if isinstance(each, Path) else each for each in named]
        versions = map(metadata.version, _LIBRARIES)
        compiler = digest_of_folder(package, package.rglob("*.py"))
        return Stamp(key_of("stamp", str(bundle.absolute()), str(model), json.dumps(settings), compiler, *versions))

    def holds(self, lock: Pins) -> bool:
        stored = Cache.from_environment().get(key_of(self.key, format_lock(lock)))
        files = json.loads(stored) if stored else None
        return files is not None and signatures(files) == files

    def record(self, lock: Pins, files: Signatures) -> None:
        Cache.from_environment().put(key_of(self.key, format_lock(lock)), json.dumps(files).encode())
