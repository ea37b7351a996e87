"""Finds the files that a unit of C or C++ needs."""

from __future__ import annotations

import re
from collections.abc import Mapping

from buildsys.ir.interning import postorder

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*["<](.+?)[">]', re.MULTILINE)


def includes(name: str, sources: Mapping[str, str]) -> list[str]:
    """Those of `sources` that the file names, whatever conditions stand around them."""
    return [each for each in _INCLUDE.findall(sources[name]) if each in sources]


def files_of(unit: str, sources: Mapping[str, str]) -> dict[str, str]:
    """A job is cached under its files, so with any more it would be compiled again when another kernel changes."""
    return {name: sources[name] for name in postorder([unit], lambda name: includes(name, sources))}
