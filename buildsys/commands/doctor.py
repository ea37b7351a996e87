"""`buildsys doctor`."""

from __future__ import annotations

import os
import platform
from collections.abc import Iterator

import click

from buildsys import __version__
from buildsys.cache.store import Cache
from buildsys.errors import BuildError
from buildsys.terminal import echo_table


@click.command("doctor")
def command() -> None:
    """Show the toolchains and devices that were found, and how to get those that were not."""
    system = ("buildsys", __version__, f"Python {platform.python_version()} on {platform.machine()}")
    echo_table([system, *_toolchains(), *_devices(), _cache()])


def _toolchains() -> Iterator[tuple[str, str, str]]:
    from buildsys.recipe.schema import ARCHITECTURES
    from buildsys.targets import FAMILIES, find_target

    for family in FAMILIES:
        found, problem = None, ""
        for name in (name for name in ARCHITECTURES if name.partition(":")[0] == family):
            try:
                target = find_target(name)
            except BuildError:
                continue
            try:
                found = target.backend.toolchain(None)
            except BuildError as error:
                problem = f"missing: {error}"
            break
        yield "build", family, found or problem


def _devices() -> Iterator[tuple[str, str, str]]:
    import buildsys_runtime

    try:
        devices = buildsys_runtime.devices()
    except buildsys_runtime.Error as error:
        yield "run", "runtime", f"missing: {error}"
        return
    for family, found in devices.items():
        if isinstance(found, str):
            yield "run", family, f"missing: {found}"
        else:
            yield from (("run", family, f"device {index}: {name}") for index, name in enumerate(found))


def _cache() -> tuple[str, str, str]:
    folder = Cache.from_environment().folder.absolute()
    nearest = next(each for each in (folder, *folder.parents) if each.exists())
    usable = nearest.is_dir() and os.access(nearest, os.W_OK)
    return "cache", "", f"{folder}{'' if usable else ' cannot be written to: set BUILDSYS_CACHE'}"
