"""Writes the self-contained page of `explain` and `profile`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from buildsys.outputs import PAGE, writing
from buildsys.targets.rendering import read_headers


@dataclass(frozen=True)
class View:
    title: str
    summary: str
    report: Mapping[str, Any]
    sources: Mapping[str, str]
    profile: Mapping[str, Any] | None = None


def write_page(path: Path, title: str, views: Sequence[View]) -> None:
    files = read_headers("report")
    # Names from a model stay data: no `<` is left to end the element, and the script sets only text.
    data = json.dumps([vars(view) for view in views], separators=(",", ":")).replace("<", "\\u003c")
    template = jinja2.Template(files["page.html.j2"], autoescape=True, undefined=jinja2.StrictUndefined)
    with writing(path, PAGE) as file:
        text = template.render(title=title, data=data, style=files["page.css"], script=files["page.js"])
        file.write(text.encode(errors="replace"))
