"""Adds a version to a Triton model repository, so that a server which watches it never sees half of one."""

from __future__ import annotations

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from buildsys_runtime import Error
from buildsys_runtime.compile import TRITON_BACKEND, find_library
from buildsys_runtime.serving.compatibility import broken_interface, narrowed_limits
from buildsys_runtime.serving.options import check_name

from buildsys.bundle.reader import matching_targets, read_checksums, read_manifest, watch
from buildsys.errors import BuildError
from buildsys.lock.file import listed
from buildsys.lock.provenance import sha256_of
from buildsys.serving.text_proto import parse, scalar
from buildsys.serving.triton_config import (
    BACKEND,
    max_batch_size,
    read_parameter,
    update_config,
    with_parameter,
    without_parameter,
)
from buildsys.system.atomic import replacing

CONFIG_FILE = "config.pbtxt"
_DEFAULT_FILE = "model.bundle"  # as the backend has it
_STAGING = ".partial"  # Triton takes only a folder whose name is a number for a version.


def read_servable(bundle: Path, name: str, target: str | None, entry: str | None) -> dict[str, Any]:
    """The manifest of a bundle that a server can offer under that name, as if it had that entry point alone."""
    manifest = read_manifest(bundle)
    entries = manifest.get("entries", {})
    if entry is not None and entry not in entries:
        raise BuildError(f"the bundle has no entry point {entry!r}; it has {', '.join(entries) or 'none'}")
    manifest = of_entry(manifest, entry)
    check_name(name)
    matching_targets(manifest, target)
    return manifest


def of_entry(whole: dict[str, Any], entry: str | None) -> dict[str, Any]:
    """The top level describes the first entry point, whose task another may not have."""
    own = whole.get("entries", {}).get(entry)
    return {key: value for key, value in whole.items() if key not in ("task", "text")} | own if own else whole


def add_version(
    bundle: Path,
    folder: Path,
    target: str | None,
    first_config: str = "",
    entry: str | None = None,
    *,
    force: bool = False,
) -> int:
    """Returns the version's number. `first_config` stands in for a missing `config.pbtxt`.

    Without `force`, a bundle that would break the clients of the live version is refused.
    """
    check_unchanged = watch(bundle)
    read_servable(bundle, folder.name, target, entry)
    path, staging = folder / CONFIG_FILE, folder / _STAGING
    if folder.resolve().is_relative_to(bundle.resolve()) or bundle.resolve().is_relative_to(staging.resolve()):
        raise BuildError(f"cannot deploy into {folder}: that would write over the bundle, {bundle}")
    read_checksums(bundle)  # Reading every entry checks it. The target's device may be on another machine.
    backend = find_library(TRITON_BACKEND)
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        before = path.read_bytes().decode(errors="surrogateescape") if path.exists() else None
        try:
            config = _checked_config(folder, first_config if before is None else before, bundle, target, entry, force)
        except (ValueError, BuildError, Error) as error:
            raise BuildError(f"{path}: {error}") from error
        version = max(_versions(folder), default=0) + 1
        shutil.rmtree(staging, ignore_errors=True)
        try:
            staging.mkdir()
            _copy(bundle, staging / _bundle_name(config))
            check_unchanged()
            _copy(backend, staging / TRITON_BACKEND)
            if config != before:
                with replacing(path) as file:
                    file.write(config.encode(errors="surrogateescape"))
            staging.rename(folder / str(version))
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    return version


def deployed_bundles(folder: Path) -> dict[int, Path]:
    """By version, the oldest first. A model of another backend has none."""
    try:
        name = _bundle_name((folder / CONFIG_FILE).read_text(errors="replace"))
    except ValueError as error:
        raise BuildError(f"{folder / CONFIG_FILE}: {error}") from error
    numbers, versions = sorted(dict(_deployed(folder, name))), _versions(folder)
    return {number: versions[number] / name for number in numbers}


def _checked_config(folder: Path, before: str, bundle: Path, target: str | None, entry: str | None, force: bool) -> str:
    config = with_parameter(before, "entry", entry)
    if "entries" not in read_manifest(bundle):  # What `--entry` wrote was for another bundle.
        config = without_parameter(config, "entry")
    target = target or read_parameter(config, "target")
    manifest = read_servable(bundle, folder.name, target, read_parameter(config, "entry"))
    pinned = read_parameter(config, "sha256")
    if pinned and bundle.is_file() and pinned.lower() != (actual := sha256_of(bundle)):
        raise BuildError(f"its sha256 parameter would refuse this bundle: remove it, or change it to {actual}")
    deployed = dict(_deployed(folder, _bundle_name(config)))
    if not deployed:
        config = update_config(config, manifest, target)
        if scalar(parse(before), "backend") != BACKEND and any(
            any(each.glob("*")) for each in _versions(folder).values()
        ):
            raise BuildError("that model's versions hold no bundle, and would stop working: choose another --name")
        return config
    live = of_entry(deployed[max(deployed)], read_parameter(before, "entry"))
    config = update_config(config, manifest, target, max_batch_size(live))
    breaks = list(broken_interface(live, manifest))
    if read_manifest(bundle) not in deployed.values():  # A rollback may take back what a later version allowed.
        breaks += narrowed_limits(live, manifest)
    if breaks and not force:
        raise BuildError(
            f"{bundle} would break the clients of version {max(deployed)}:{listed(breaks)}\n"
            "Nothing was changed. Deploy it under another --name, or give --force."
        )
    return config


def _versions(folder: Path) -> dict[int, Path]:
    return {int(each.name): each for each in folder.iterdir() if each.name.isdecimal()}


def _deployed(folder: Path, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """The manifest of each version that has a bundle. Triton serves no other."""
    for number, version in _versions(folder).items():
        with suppress(Error):
            yield number, read_manifest(version / name)


def _bundle_name(config: str) -> str:
    name = scalar(parse(config), "default_model_filename") or _DEFAULT_FILE
    if os.path.isabs(name) or ".." in Path(name).parts or Path(name) in (Path(), Path(TRITON_BACKEND)):
        raise BuildError(f"default_model_filename is {name!r}, but must name a file of its own in a version's folder")
    return name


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
