"""Reads what a bundle says of itself, from a file or an unpacked folder. Nothing here runs its code."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from buildsys.bundle.schema import FORMAT_VERSION, MANIFEST_FILE
from buildsys.errors import BuildError


def read_manifest(bundle: Path) -> dict[str, Any]:
    with _opened(bundle) as root:
        manifest = json.loads((root / MANIFEST_FILE).read_bytes())
    if not isinstance(manifest, dict) or not {"format_version", "targets"} <= manifest.keys():
        raise BuildError(f"{bundle} is not a bundle: its {MANIFEST_FILE} is of another kind")
    if manifest["format_version"] != FORMAT_VERSION:
        raise BuildError(f"{bundle} has format {manifest['format_version']}, which needs a newer buildsys")
    return manifest


def read_files(bundle: Path, folder: str) -> dict[str, bytes]:
    """Everything under `folder`, by its name from there."""
    found = {}
    with _opened(bundle) as root:
        pending = [("", root / f"{folder}/")]
        while pending:
            prefix, parent = pending.pop()
            for child in parent.iterdir() if parent.is_dir() else ():
                if child.is_dir():
                    pending.append((f"{prefix}{child.name}/", child))
                else:
                    found[prefix + child.name] = child.read_bytes()
    return dict(sorted(found.items()))


def read_sources(bundle: Path, target: str) -> dict[str, str]:
    files = read_files(bundle, read_manifest(bundle)["targets"][target]["folder"] + "/sources")
    return {name: data.decode() for name, data in files.items()}


def matching_targets(manifest: Mapping[str, Any], wanted: str | None) -> list[str]:
    """The targets that `wanted` names, in full or by family; all of them if it is None."""
    names = [name for name in manifest["targets"] if wanted in (None, name, name.partition(":")[0])]
    if not names:
        raise BuildError(f"the bundle has no target {wanted!r}; it has {', '.join(manifest['targets'])}")
    return names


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
