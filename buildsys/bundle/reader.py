"""Reads what a bundle says of itself, from a file or an unpacked folder. Nothing here runs its code."""

from __future__ import annotations

import hashlib
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from buildsys.bundle.schema import FORMAT_VERSION, MANIFEST_FILE, REPORT_FILE
from buildsys.errors import BuildError
from buildsys.targets import select_targets

_MANIFEST_KEYS = {"format_version", "inputs", "outputs", "dims", "targets", "provenance"}


def read_manifest(bundle: Path) -> dict[str, Any]:
    with _opened(bundle) as root:
        manifest = json.loads((root / MANIFEST_FILE).read_bytes())
    if not isinstance(manifest, dict) or not manifest.keys() >= _MANIFEST_KEYS:
        raise BuildError(f"{bundle} is not a bundle: its {MANIFEST_FILE} is of another kind")
    if manifest["format_version"] != FORMAT_VERSION:
        raise BuildError(f"{bundle} has format {manifest['format_version']}, which needs a newer buildsys")
    return manifest


def read_sources(bundle: Path, target: str) -> dict[str, str]:
    """Those of every entry point. Files of one name are equal, since a kernel is named by its content."""
    manifest = read_manifest(bundle)
    folders = {each["targets"][target]["folder"] for each in (manifest, *manifest.get("entries", {}).values())}
    with _opened(bundle) as root:
        files = (pair for folder in sorted(folders) for pair in _files(root / f"{folder}/sources/"))
        return {name: file.read_bytes().decode() for name, file in files}


def read_report(bundle: Path, target: str, entry: str | None) -> dict[str, Any]:
    folder = entry_manifest(read_manifest(bundle), entry)["targets"][target]["folder"]
    with _opened(bundle) as root:
        return dict(json.loads((root / f"{folder}/{REPORT_FILE}").read_bytes()))


def read_checksums(bundle: Path) -> dict[str, str]:
    """The SHA-256 of every file in the bundle."""
    checksums = {}
    with _opened(bundle) as root:
        for name, file in _files(root):
            digest = hashlib.sha256()
            with file.open("rb") as content:
                while block := content.read(1 << 20):
                    digest.update(block)
            checksums[name] = digest.hexdigest()
    return checksums


def watch(bundle: Path) -> Callable[[], None]:
    """For whoever opens a bundle more than once. The result raises if it has been replaced or written to since."""

    def state() -> list[tuple[int, int, int]]:
        files = sorted(each for each in bundle.rglob("*") if each.is_file()) if bundle.is_dir() else [bundle]
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, filter(Path.exists, files))]

    def check() -> None:
        if state() != before:
            raise BuildError(f"{bundle} changed while it was being read; try again once it is complete")

    before = state()
    return check


def entry_manifest(manifest: Mapping[str, Any], entry: str | None) -> Mapping[str, Any]:
    """The part that describes an entry point. The whole describes the first, or the only one."""
    entries: Mapping[str | None, Mapping[str, Any]] = manifest.get("entries", {})
    return entries.get(entry, manifest)


def matching_targets(manifest: Mapping[str, Any], wanted: str | None) -> list[str]:
    return select_targets(manifest["targets"], wanted, "the bundle")


@contextmanager
def _opened(bundle: Path) -> Iterator[Path | zipfile.Path]:
    try:
        if bundle.is_dir():
            yield bundle
        else:
            with zipfile.ZipFile(bundle) as archive:
                yield zipfile.Path(archive)
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError, OverflowError) as error:
        raise BuildError(f"{bundle} is damaged or is not a bundle: {error}") from error
    except OSError as error:
        raise BuildError(
            f"cannot read the bundle {bundle}: {error.strerror or f'it has no {MANIFEST_FILE}'}"
        ) from error


def _files(folder: Path | zipfile.Path, prefix: str = "") -> Iterator[tuple[str, Path | zipfile.Path]]:
    children: list[Path | zipfile.Path] = list(folder.iterdir())
    for child in sorted(children, key=lambda child: child.name):
        if child.is_dir():
            yield from _files(child, f"{prefix}{child.name}/")
        else:
            yield prefix + child.name, child
