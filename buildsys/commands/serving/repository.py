"""Adds a version to a Triton model repository, so that a server which watches it never sees half of one."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from buildsys_runtime.compile import TRITON_BACKEND, find_library

from buildsys.bundle.atomic import replacing
from buildsys.bundle.provenance import sha256_of
from buildsys.bundle.reader import matching_targets, read_checksums, read_manifest
from buildsys.commands.serving.text_proto import parse, scalar
from buildsys.commands.serving.triton_config import read_parameter, update_config, with_parameter
from buildsys.errors import BuildError

CONFIG_FILE = "config.pbtxt"
_DEFAULT_FILE = "model.bundle"  # as the backend has it
_STAGING = ".partial"  # Triton takes only a folder whose name is a number for a version.


def read_servable(bundle: Path, name: str, target: str | None, entry: str | None) -> dict[str, Any]:
    """The manifest of a bundle that a server can offer under that name, as if it had that entry point alone."""
    manifest = read_manifest(bundle)
    if entry is not None:
        entries = manifest.get("entries", {})
        if entry not in entries:
            raise BuildError(f"the bundle has no entry point {entry!r}; it has {', '.join(entries) or 'none'}")
        manifest |= entries[entry]
    if not re.fullmatch(r"\w[\w.-]*", name, re.ASCII):
        raise BuildError(f"a model cannot be called {name!r}: give --name, of letters, digits, '_', '.' and '-'")
    matching_targets(manifest, target)
    return manifest


def add_version(
    bundle: Path, folder: Path, target: str | None, first_config: str = "", entry: str | None = None
) -> int:
    """Returns the version's number. `first_config` stands in for a missing `config.pbtxt`."""
    read_servable(bundle, folder.name, target, entry)
    read_checksums(bundle)  # Reading every entry checks it. The target's device may be on another machine.
    backend = find_library(TRITON_BACKEND)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        path, staging = folder / CONFIG_FILE, folder / _STAGING
        before = path.read_bytes().decode(errors="surrogateescape") if path.exists() else None
        config = _checked_config(path, first_config if before is None else before, bundle, target, entry)
        numbers = [int(each.name) for each in folder.iterdir() if each.name.isdecimal()]
        version = max(numbers, default=0) + 1
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            _copy(bundle, staging / (scalar(parse(config), "default_model_filename") or _DEFAULT_FILE))
            _copy(backend, staging / TRITON_BACKEND)
            if config != before:
                with replacing(path) as file:
                    file.write(config.encode(errors="surrogateescape"))
                    if before is not None:
                        os.fchmod(file.fileno(), path.stat().st_mode)
            staging.rename(folder / str(version))
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return version


def _checked_config(path: Path, before: str, bundle: Path, target: str | None, entry: str | None) -> str:
    try:
        config = with_parameter(before, "entry", entry)
        target = target or read_parameter(config, "target")
        manifest = read_servable(bundle, path.parent.name, target, read_parameter(config, "entry"))
        pinned = read_parameter(config, "sha256")
        if pinned and bundle.is_file() and pinned.lower() != (actual := sha256_of(bundle)):
            raise BuildError(f"its sha256 parameter would refuse this bundle: remove it, or change it to {actual}")
        return update_config(config, manifest, target)
    except (ValueError, BuildError) as error:
        raise BuildError(f"{path}: {error}") from error


def _copy(source: Path, destination: Path) -> None:
    if source.is_dir():
        for child in source.iterdir():
            _copy(child, destination / child.name)
        return
    with source.open("rb") as content, replacing(destination) as file:
        shutil.copyfileobj(content, file, 1 << 20)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
