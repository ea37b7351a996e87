"""`buildsys cache`."""

from __future__ import annotations

import click
from buildsys_runtime.terminal import echo_table, size

from buildsys.cache.store import Cache


@click.group("cache")
def command() -> None:
    """Show or empty the cache of compiled kernels."""


@command.command()
def info() -> None:
    """Show where the cache is and what it holds."""
    cache = Cache.from_environment()
    entries = cache.entries()
    echo_table(
        [
            ("folder", cache.folder, "BUILDSYS_CACHE"),
            ("limit", size(cache.limit), "BUILDSYS_CACHE_LIMIT"),
            ("holds", f"{size(sum(entry.bytes for entry in entries))} in {len(entries)} entries", ""),
        ]
    )


@command.command()
def clean() -> None:
    """Remove every entry. Builds that are running are not harmed."""
    click.echo(f"Freed {size(Cache.from_environment().trim(0))}")
