"""`buildsys doctor`."""

from __future__ import annotations

import importlib.metadata
import platform
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import click

from buildsys_runtime import Error, __version__, devices
from buildsys_runtime.commands.flags import json_option
from buildsys_runtime.terminal import echo_json, echo_table

_EXTRAS = {"text": ("tokenizers", "Jinja2"), "serve": ("starlette", "uvicorn", "pydantic", "prometheus_client")}


class Finding(NamedTuple):
    purpose: str
    name: str
    text: str
    ok: bool = True


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Show the devices and packages that were found, and why others were not."""
    report("buildsys-runtime", findings(), as_json)


def findings() -> Iterator[Finding]:
    try:
        for family, found in devices().items():
            if isinstance(found, str):
                yield Finding("run", family, found, ok=False)
            else:
                yield from (Finding("run", family, f"device {index}: {name}") for index, name in enumerate(found))
    except Error as error:
        yield Finding("run", "runtime", str(error), ok=False)
    for extra, packages in _EXTRAS.items():
        try:
            yield Finding(extra, "", ", ".join(f"{each} {importlib.metadata.version(each)}" for each in packages))
        except importlib.metadata.PackageNotFoundError as error:
            yield Finding(extra, "", f"{error.name}, which the `{extra}` extra installs", ok=False)


def report(package: str, found: Iterable[Finding], as_json: bool) -> None:
    python, machine = platform.python_version(), platform.machine()
    if as_json:
        system = {"package": package, "version": __version__, "python": python, "machine": machine}
        echo_json({**system, "findings": [each._asdict() for each in found]})
    else:
        rows = [(each.purpose, each.name, "missing: " * (not each.ok) + each.text) for each in found]
        echo_table([(package, __version__, f"Python {python} on {machine}"), *rows])
