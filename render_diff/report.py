"""Compares two sets of renderings. A change to a template shows in many kernels, so equal changes are shown once."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path

from render_diff.compilers import Rendering

# What the worker writes beside the sources, with what a reader should look at first.
_KINDS = ("refusal", "groups", "tiles", "candidates", "plan")
_MOST_LINES = 40  # of one change


def report(
    old: Mapping[str, Rendering], new: Mapping[str, Rendering], comments: bool
) -> tuple[list[str], Counter[str]]:
    """Each distinct change with where it occurs, and how many files of each kind differ."""
    places: dict[tuple[str, str], list[str]] = {}
    counts: Counter[str] = Counter()
    for recipe in old:
        for file in sorted(old[recipe].keys() | new[recipe].keys()):
            kind = file if file in _KINDS else "sources"
            changes = _changes(old[recipe].get(file), new[recipe].get(file), comments or kind != "sources")
            counts.update([kind] if changes else [])
            for change in changes:
                places.setdefault((kind, change), []).append(f"{recipe}/{file}")
    ordered = sorted(places.items(), key=lambda item: ((*_KINDS, "sources").index(item[0][0]), -len(item[1])))
    return [f"{where[0]}{f' and {len(where) - 1} more' * (len(where) > 1)}\n{key[1]}" for key, where in ordered], counts


@cache
def _changes(old: Path | None, new: Path | None, comments: bool) -> list[str]:
    if old == new:
        return []
    if old is None or new is None:
        return ["+ (a new file)" if new else "- (the whole file)"]
    before, after = (list(_lines(path, comments)) for path in (old, new))
    changes = []
    for tag, *ends in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            lines = [f"- {each}" for each in before[ends[0] : ends[1]]] + [f"+ {x}" for x in after[ends[2] : ends[3]]]
            changes.append("\n".join(lines[:_MOST_LINES] + ["..."] * (len(lines) > _MOST_LINES)))
    return list(dict.fromkeys(changes))


def _lines(path: Path, comments: bool) -> Iterator[str]:
    lines = path.read_text("utf-8").splitlines()
    return iter(lines) if comments else filter(None, (re.sub(r"(^|\s)//.*", "", line).strip() for line in lines))
