"""Writes a bundle. Its bytes depend on the arguments alone."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from buildsys.bundle.archive import Archive, StoredFile
from buildsys.bundle.manifest import describe_batching, describe_interface, describe_target
from buildsys.bundle.program import encode_program
from buildsys.bundle.schema import FORMAT_VERSION, INDEX_FILE, MANIFEST_FILE, REPORT_FILE, Tables
from buildsys.bundle.text import Text
from buildsys.errors import VerifierError
from buildsys.ir.execute import ALIGNMENT, Buffer, Executable
from buildsys.system.atomic import replacing


def write_bundle(path: Path, executables: Sequence[Executable], provenance: Mapping[str, Any] | None = None) -> None:
    """Replaces `path` in one step, or leaves it as it was."""
    with replacing(path) as file:
        write_archive(file, executables, provenance or {})


def write_archive(
    file: BinaryIO,
    executables: Sequence[Executable],
    provenance: Mapping[str, Any],
    texts: Mapping[str, Text] | None = None,
) -> str:
    """Returns the SHA-256 of what it wrote. `texts` is for the entry points that have a task."""
    archive, index = Archive(file), Tables()
    entries: dict[str, dict[str, Any]] = {}
    for executable in executables:
        if executable.entry not in entries:
            siblings = [each for each in executables if each.entry == executable.entry]
            interface = describe_interface(executable.plan) | {"batching": describe_batching(siblings)}
            if texts and executable.entry in texts:
                interface |= texts[executable.entry].add_to(archive, interface)
            entries[executable.entry] = interface | {"targets": {}}
        number = list(entries).index(executable.entry)
        folder = f"entries/{executable.entry}/" * (number > 0) + "targets/" + executable.target.replace(":", "-")
        archive.add(f"{folder}/{REPORT_FILE}", json.dumps(executable.report, separators=(",", ":")).encode())
        buffers = enumerate(executable.plan.buffers)
        weights = {position: _add_weight(archive, buffer) for position, buffer in buffers if buffer.place == "weight"}
        for position, buffer in enumerate(executable.plan.buffers):
            if buffer.place == "input" and (default := executable.plan.leeway.defaults.get(buffer.name)) is not None:
                weights[position] = _add_weight(archive, replace(buffer, shape=default.shape, data=default))
        modules = [archive.add(f"{folder}/modules/{each.file}", each.data, ALIGNMENT) for each in executable.modules]
        for name in sorted(executable.sources):
            archive.add(f"{folder}/sources/{name}", executable.sources[name].encode())
        program = archive.add(f"{folder}/program.bin", encode_program(executable, weights, modules))
        index.add("targets", name=executable.target, program=index.add("files", **asdict(program)), entry=number)
        entries[executable.entry]["targets"][executable.target] = describe_target(executable, folder, weights)
    named = {name: each for name, each in entries.items() if name}
    index.extend("entries", ({"name": name} for name in named))
    manifest = {"format_version": FORMAT_VERSION, **entries[executables[0].entry], "provenance": provenance}
    manifest |= {"entries": named} if named else {}
    stored = archive.add(MANIFEST_FILE, json.dumps(manifest, indent=1).encode() + b"\n")
    index.add("bundles", manifest=index.add("files", **asdict(stored)))
    archive.add(INDEX_FILE, index.to_bytes())
    return archive.finish()


def _add_weight(archive: Archive, buffer: Buffer) -> StoredFile:
    """Weights are named by their content, so equal ones are stored once."""
    if buffer.data is None or buffer.data.dtype != buffer.dtype.numpy or buffer.data.nbytes != buffer.bytes:
        raise VerifierError(f"the data of the weight {buffer.name!r} does not have its type and size")
    data = np.ascontiguousarray(buffer.data).reshape(-1).view(np.uint8).data
    name = "weights/" + hashlib.sha256(data).hexdigest()[:32]
    return archive.files.get(name) or archive.add(name, data, ALIGNMENT)
