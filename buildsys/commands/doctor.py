"""`buildsys doctor`: the runtime's, with the toolchains and the cache."""

from __future__ import annotations

import os
from collections.abc import Iterator

import click
from buildsys_runtime.commands.doctor import Finding, findings, report
from buildsys_runtime.commands.flags import json_option

from buildsys.cache.store import Cache
from buildsys.errors import BuildError


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Show the toolchains and devices that were found, and how to get those that were not."""
    report("buildsys", [*_toolchains(), *findings(), _cache()], as_json)


def _toolchains() -> Iterator[Finding]:
    from buildsys.recipe.schema import ARCHITECTURES
    from buildsys.targets import FAMILIES, find_target

    for family in FAMILIES:
        for name in (name for name in ARCHITECTURES if name.partition(":")[0] == family):
            try:
                target = find_target(name)
            except BuildError:
                continue
            try:
                yield Finding("build", family, target.backend.toolchain(None))
            except BuildError as error:
                yield Finding("build", family, str(error), ok=False)
            break


def _cache() -> Finding:
    folder = Cache.from_environment().folder.absolute()
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    if nearest.is_dir() and os.access(nearest, os.W_OK):
        return Finding("cache", "", str(folder))
    return Finding("cache", "", f"{folder} cannot be written to: set BUILDSYS_CACHE", ok=False)
