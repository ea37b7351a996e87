"""Reads what a bundle says of itself, from a file or an unpacked folder. Nothing here runs its code."""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from buildsys_runtime.contents import entry_manifest, opened, read_manifest, signature

from buildsys.bundle.schema import REPORT_FILE
from buildsys.errors import BuildError
from buildsys.targets import select_targets

__all__ = [
    "entry_manifest",
    "matching_targets",
    "read_checksums",
    "read_manifest",
    "read_report",
    "read_sources",
    "watch",
]


def read_sources(bundle: Path, target: str) -> dict[str, str]:
    """Those of every entry point. Files of one name are equal, since a kernel is named by its content."""
    manifest = read_manifest(bundle)
    folders = {each["targets"][target]["folder"] for each in (manifest, *manifest.get("entries", {}).values())}
    with opened(bundle) as root:
        files = (pair for folder in sorted(folders) for pair in _files(root / f"{folder}/sources/"))
        return {name: file.read_bytes().decode() for name, file in files}


def read_report(bundle: Path, target: str, entry: str | None) -> dict[str, Any]:
    folder = entry_manifest(read_manifest(bundle), entry)["targets"][target]["folder"]
    with opened(bundle) as root:
        return dict(json.loads((root / f"{folder}/{REPORT_FILE}").read_bytes()))


def read_checksums(bundle: Path) -> dict[str, str]:
    """The SHA-256 of every file in the bundle."""
    checksums = {}
    with opened(bundle) as root:
        for name, file in _files(root):
            digest = hashlib.sha256()
            with file.open("rb") as content:
                while block := content.read(1 << 20):
                    digest.update(block)
            checksums[name] = digest.hexdigest()
    return checksums


def watch(bundle: Path) -> Callable[[], None]:
    """For whoever opens a bundle more than once. The result raises if it has been replaced or written to since."""

    def check() -> None:
        if signature(bundle) != before:
            raise BuildError(f"{bundle} changed while it was being read; try again once it is complete")

    before = signature(bundle)
    return check


def matching_targets(manifest: Mapping[str, Any], wanted: str | None) -> list[str]:
    return select_targets(manifest["targets"], wanted, "the bundle")


def _files(folder: Path | zipfile.Path, prefix: str = "") -> Iterator[tuple[str, Path | zipfile.Path]]:
    children: list[Path | zipfile.Path] = list(folder.iterdir())
    for child in sorted(children, key=lambda child: child.name):
        if child.is_dir():
            yield from _files(child, f"{prefix}{child.name}/")
        else:
            yield prefix + child.name, child
