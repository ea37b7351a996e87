"""Reads a bundle's files, from a zip or an unpacked folder. Nothing here runs its code."""

from __future__ import annotations

import hashlib
import io
import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from buildsys_runtime.library import Error, Status

MANIFEST_FILE, FORMAT_VERSION = "manifest.json", 1
_MANIFEST_KEYS = {"format_version", "inputs", "outputs", "dims", "targets", "provenance"}


def read_manifest(bundle: Path) -> dict[str, Any]:
    with opened(bundle) as root:
        manifest = json.loads((root / MANIFEST_FILE).read_bytes())
    if not isinstance(manifest, dict) or not manifest.keys() >= _MANIFEST_KEYS:
        raise _invalid(f"{bundle} is not a bundle: its {MANIFEST_FILE} is of another kind")
    if manifest["format_version"] != FORMAT_VERSION:
        raise _invalid(f"{bundle} has format {manifest['format_version']}, which needs a newer buildsys")
    return manifest


def entry_manifest(manifest: Mapping[str, Any], entry: str | None) -> Mapping[str, Any]:
    """The part that describes an entry point. The whole describes the first, or the only one."""
    entries: Mapping[str | None, Mapping[str, Any]] = manifest.get("entries", {})
    return entries.get(entry, manifest)


def read_listed(bundle: Path | bytes, listed: Mapping[str, str]) -> bytes:
    """A file that the manifest lists with its hash."""
    with opened(bundle) as root:
        data = (root / listed["file"]).read_bytes()
    if hashlib.sha256(data).hexdigest() != listed["sha256"]:
        raise _invalid(f"{_named(bundle)} is damaged, or changed while it was loaded: {listed['file']} differs")
    return data


def sha256_of(bundle: Path | bytes) -> str:
    """As the lock file has it. An unpacked folder has none, and gets its manifest's."""
    if isinstance(bundle, bytes):
        return hashlib.sha256(bundle).hexdigest()
    with (bundle / MANIFEST_FILE if bundle.is_dir() else bundle).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def signature(bundle: Path) -> tuple[tuple[int, ...], ...]:
    """It changes whenever the bundle is replaced or written to. It is empty while there is none."""
    try:
        files = sorted(each for each in bundle.rglob("*") if each.is_file()) if bundle.is_dir() else [bundle]
        return tuple((each.st_ino, each.st_size, each.st_mtime_ns) for each in map(Path.stat, files))
    except OSError:
        return ()


@contextmanager
def opened(bundle: Path | bytes) -> Iterator[Path | zipfile.Path]:
    try:
        if isinstance(bundle, Path) and bundle.is_dir():
            yield bundle
        else:
            with zipfile.ZipFile(bundle if isinstance(bundle, Path) else io.BytesIO(bundle)) as archive:
                yield zipfile.Path(archive)
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, RuntimeError, OverflowError) as error:
        raise _invalid(f"{_named(bundle)} is damaged or is not a bundle: {error}") from error
    except OSError as error:
        reason = error.strerror or f"it has no {Path(str(error)).name}"
        raise _invalid(f"cannot read the bundle {_named(bundle)}: {reason}") from error


def _named(bundle: Path | bytes) -> str:
    return str(bundle) if isinstance(bundle, Path) else "the bundle"


def _invalid(message: str) -> Error:
    return Error(message, Status.INVALID_BUNDLE)
