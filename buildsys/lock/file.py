"""The lock file: everything that went into a bundle, and what came out, as sorted YAML beside the recipe."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from pathlib import Path
from typing import Any, TypeAlias

import yaml

from buildsys.errors import BuildError
from buildsys.recipe.options import HubFile, HubFolder

LOCK_FORMAT = 1
_HEADING = (
    "# Written by buildsys. Commit it: `buildsys build --frozen` makes this very bundle again, or says why not.\n"
)
_COMMIT = re.compile("[0-9a-f]{40}")
_MOST_BYTES = 16 << 20
_MOST_DEPTH = 16
_SHOWN_DIFFERENCES = 12

Pins: TypeAlias = dict[str, Any]


def lock_path(recipe: Path) -> Path:
    if recipe.suffix == ".lock":
        raise BuildError(f"{recipe}: a recipe's name may not end in .lock, which is its lock file's name")
    return recipe.with_suffix(".lock")


def read_lock(path: Path) -> Pins | None:
    """None if there is no such file."""
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        pins = yaml.safe_load(data) if len(data) <= _MOST_BYTES and _is_a_shallow_tree(data) else None
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError):
        pins = None
    sections = ("inputs", "outputs")
    if isinstance(pins, dict) and isinstance(pins.get("format"), int) and pins["format"] > LOCK_FORMAT:
        raise BuildError(f"{path} has format {pins['format']}, which needs a newer buildsys")
    is_whole = isinstance(pins, dict) and all(isinstance(pins.get(section), dict) for section in sections)
    if (
        not isinstance(pins, dict)
        or not is_whole
        or not all(_is_a_table_of_texts(pins.get(key, {})) for key in ("tuned", "ranges"))
    ):
        raise BuildError(f"{path} is damaged or is not a lock file: restore it, or remove it to have a new one written")
    return pins


def format_lock(pins: Pins) -> str:
    return _HEADING + yaml.safe_dump({"format": LOCK_FORMAT, **pins}, allow_unicode=True, width=1 << 30)


def pinned_model(model: Path | HubFile, pins: Pins | None, entry: str = "") -> Path | HubFile:
    """A hub file at the commit that the lock names, as long as the recipe asks for what it asked for then."""
    locked = _entry_input(pins, entry, "model")
    if (
        not isinstance(model, HubFile)
        or not isinstance(locked, dict)
        or not _COMMIT.fullmatch(str(locked.get("commit")))
    ):
        return model
    asked = (locked.get("hub"), locked.get("file"), locked.get("revision"))
    return (
        replace(model, revision=locked["commit"]) if asked == (model.repository, model.file, model.revision) else model
    )


def pinned_tokenizer(
    source: Path | HubFolder, pins: Pins | None, entry: str, task: str
) -> tuple[HubFolder, list[str]] | None:
    """As `pinned_model`, with the files that the repository had for that task."""
    locked = _entry_input(pins, entry, "tokenizer")
    if isinstance(source, Path) or not _COMMIT.fullmatch(str(_at(locked, "commit"))):
        return None
    asked = (locked.get("hub"), locked.get("revision"), _at(_entry_input(pins, entry, "interface"), "task"))
    if asked != (source.repository, source.revision, task) or not _at(locked, "files", "tokenizer.json"):
        return None
    return replace(source, revision=locked["commit"]), list(locked["files"])


def tuned_schedules(pins: Pins | None, target: str) -> dict[str, str]:
    """The winners that `buildsys tune` measured for a target, by group."""
    return dict((pins or {}).get("tuned", {}).get(target, {}))


def refused_choices(pins: Pins | None, target: str) -> frozenset[str]:
    """Those that the locked build gave up."""
    found = _at(pins, "outputs", "targets", target, "refused")
    return frozenset(map(str, found)) if isinstance(found, list) else frozenset()


def ranges_key(entry: str, target: str) -> str:
    return f"{entry} {target}".strip()


def pinned_ranges(pins: Pins | None, entry: str, target: str, inputs: Pins, disabled: frozenset[str]) -> dict[str, str]:
    """What calibration measured, as long as it was with the model, interface and samples in `inputs`.

    The `disabled` passes must be the same too, since a pass may reorder or scale a tensor and keep its name.
    """
    if (_at(_entry_input(pins, entry, "targets"), target, "options", "disabled_passes") or []) != plain(disabled):
        return {}
    is_current = all(_entry_input(pins, entry, key) == inputs.get(key) for key in ("model", "interface", "samples"))
    return dict(_at(pins, "ranges", ranges_key(entry, target)) or {}) if is_current else {}


def plain(value: Any) -> Any:
    """Options as YAML and JSON hold them, without those that are unset."""
    if is_dataclass(value):
        members = {each.name: plain(getattr(value, each.name)) for each in fields(value) if each.compare}
        return {name: member for name, member in members.items() if member not in (None, [], {})}
    if isinstance(value, Mapping):
        return {key: plain(value[key]) for key in sorted(value)}
    if isinstance(value, tuple | list | frozenset):
        return [plain(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    return value.value if isinstance(value, Enum) else value


def differences(old: Any, new: Any, place: str = "") -> Iterator[str]:
    """A line for each value that differs, such as `targets.cpu.toolchain: A -> B`."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys(), key=str):
            yield from differences(old.get(key), new.get(key), f"{place}.{key}" if place else str(key))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for position, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, f"{place}[{position}]")
    elif old != new:
        yield f"{place}: {_brief(old)} -> {_brief(new)}"


def listed(lines: list[str]) -> str:
    more = [f"and {len(lines) - _SHOWN_DIFFERENCES} more"] if len(lines) > _SHOWN_DIFFERENCES else []
    return "".join(f"\n  {line}" for line in lines[:_SHOWN_DIFFERENCES] + more)


def _entry_input(pins: Pins | None, entry: str, key: str) -> Any:
    return _at(pins, "inputs", *(("entries", entry) if entry else ()), key)


def _at(table: Any, *keys: str) -> Any:
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table


def _is_a_table_of_texts(table: Any) -> bool:
    return isinstance(table, dict) and all(
        isinstance(texts, dict) and all(isinstance(each, str) for each in texts.values()) for texts in table.values()
    )


def _brief(value: Any) -> str:
    text = "(none)" if value is None else str(value)
    return text if len(text) <= 100 else text[:97] + "..."


def _is_a_shallow_tree(data: bytes) -> bool:
    """Aliases and deep nesting could make a small file endless to walk, and buildsys writes neither."""
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MOST_DEPTH or isinstance(event, yaml.AliasEvent):
            return False
    return True
