"""`buildsys diff`."""

from __future__ import annotations

import difflib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from buildsys.bundle.reader import read_checksums, read_manifest, read_sources
from buildsys.lock.file import differences
from buildsys.terminal import printable

_TARGET_SETTINGS = ("precision", "stitch", "toolchain", "flags", "launches", "typical_arena_bytes", "weight_bytes")
_SHOWN_NAMES = 6


@click.command("diff")
@click.argument("old", type=Path)
@click.argument("new", type=Path)
@click.option("--sources", is_flag=True, help="Also show how the rendered sources differ, line by line.")
def command(old: Path, new: Path, sources: bool) -> None:
    """Tell how two bundles differ. The exit status is 1 if they do."""
    manifests, files = (read_manifest(old), read_manifest(new)), (read_checksums(old), read_checksums(new))
    if files[0] == files[1]:
        click.echo("The bundles are the same")
        return
    lines = [*_manifest_differences(*manifests), *_named_differences("files", *map(_without_weights, files))]
    if sources:
        for target in (name for name in manifests[0]["targets"] if name in manifests[1]["targets"]):
            lines += _source_differences(target, read_sources(old, target), read_sources(new, target))
    for line in lines:
        click.echo(printable(line))
    raise SystemExit(1)


def _manifest_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    yield from differences(old["provenance"], new["provenance"], "provenance")
    before, after = old.get("entries", {}), new.get("entries", {})
    yield from _named_differences("entries", dict.fromkeys(before), dict.fromkeys(after))
    shared = [name for name in before if name in after]
    for name in shared:
        yield from (f"{name}: {line}" for line in _entry_differences(before[name], after[name]))
    if not shared:
        yield from _entry_differences(old, new)


def _entry_differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in ("inputs", "outputs", "state", "state_limits", "dims"):
        yield from differences(old.get(key), new.get(key), key)
    yield from _named_differences("targets", dict.fromkeys(old["targets"]), dict.fromkeys(new["targets"]))
    for name in (name for name in old["targets"] if name in new["targets"]):
        pair = old["targets"][name], new["targets"][name]
        for key in _TARGET_SETTINGS:
            yield from differences(pair[0][key], pair[1][key], f"{name} {key}")
        for key in ("kernels", "weights"):
            before, after = ({_title(each): each for each in target[key]} for target in pair)
            yield from _named_differences(f"{name} {key}", before, after)


def _title(item: Mapping[str, Any]) -> str:
    return f"{item['name']} ({item['schedule']})" if item.get("schedule") else str(item["name"])


def _without_weights(files: Mapping[str, str]) -> dict[str, str]:
    return {
        name: checksum
        for name, checksum in files.items()
        if not name.startswith("weights/") or checksum[:32] != name[8:]
    }


def _named_differences(what: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    changes = {
        "removed": [name for name in old if name not in new],
        "added": [name for name in new if name not in old],
        "changed": [name for name in old if name in new and old[name] != new[name]],
    }
    for verb, names in changes.items():
        if names:
            more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
            yield f"{what} {verb}: {', '.join(names[:_SHOWN_NAMES])}{more}"


def _source_differences(target: str, old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    for name in sorted(old.keys() | new.keys()):
        before, after = old.get(name, "").splitlines(), new.get(name, "").splitlines()
        yield from difflib.unified_diff(before, after, f"old/{target}/{name}", f"new/{target}/{name}", lineterm="")
