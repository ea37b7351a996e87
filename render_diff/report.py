"""Compares two sets of renderings. A change to a template shows in many kernels, so equal changes are shown once."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import zip_longest
from pathlib import Path

from render_diff.compilers import Rendering

# What the worker writes beside the sources, with what a reader should look at first.
_KINDS = ("refusal", "groups", "tiles", "candidates", "plan")
_HASH = re.compile("[0-9a-f]{10}")  # in a kernel's name
_MOST_LINES = 40  # of one change


def report(
    old: Mapping[str, Rendering], new: Mapping[str, Rendering], comments: bool
) -> tuple[list[str], Counter[str]]:
    """Each distinct change with where it occurs, and how many files of each kind differ."""
    places: dict[tuple[str, str], list[str]] = {}
    counts: Counter[str] = Counter()
    for recipe, before in old.items():
        after = new[recipe]
        if before == after:
            continue
        pairs = list(_pairs(before, after))
        renamed = {was: now for a, b in pairs for was, now in zip(_HASH.findall(a), _HASH.findall(b), strict=False)}
        for a, b in pairs:
            kind = (b or a) if (b or a) in _KINDS else "sources"
            changes = _changes(_text(before.get(a), renamed), _text(after.get(b), {}), comments or kind != "sources")
            found = [(kind, each) for each in changes] + [("sources", "(another name)")] * bool(a and b and a != b)
            counts.update([kind] if found else [])
            for key in found:
                places.setdefault(key, []).append(f"{recipe}/{b or a}")
    ordered = sorted(places.items(), key=lambda item: ((*_KINDS, "sources").index(item[0][0]), -len(item[1])))
    return [f"{where[0]}{f' and {len(where) - 1} more' * (len(where) > 1)}\n{key[1]}" for key, where in ordered], counts


def _pairs(old: Rendering, new: Rendering) -> Iterator[tuple[str, str]]:
    """Kernels of one template whose names have changed are paired in order. A file that is missing is ''."""
    yield from ((file, file) for file in old if file in new)
    unpaired: dict[str, tuple[list[str], list[str]]] = {}
    for side, (own, other) in enumerate(((old, new), (new, old))):
        for file in (each for each in own if each not in other):
            unpaired.setdefault(_HASH.sub("", file), ([], []))[side].append(file)
    for gone, added in unpaired.values():
        yield from zip_longest(gone, added, fillvalue="")


def _text(path: Path | None, renamed: Mapping[str, str]) -> str | None:
    return _HASH.sub(lambda found: renamed.get(found[0], found[0]), path.read_text("utf-8")) if path else None


@cache
def _changes(old: str | None, new: str | None, comments: bool) -> list[str]:
    if old is None or new is None:
        return ["(a new file)" if old is None else "(a file that is gone)"]
    before, after = (_lines(text, comments) if old != new else [] for text in (old, new))
    changes = []
    for tag, *ends in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            lines = [f"- {each}" for each in before[ends[0] : ends[1]]] + [f"+ {x}" for x in after[ends[2] : ends[3]]]
            changes.append("\n".join(lines[:_MOST_LINES] + ["..."] * (len(lines) > _MOST_LINES)))
    return list(dict.fromkeys(changes))


def _lines(text: str, comments: bool) -> list[str]:
    lines = text.splitlines()
    return lines if comments else [code for line in lines if (code := re.sub(r"(^|\s)//.*", "", line).strip())]
