"""The `buildsys` command of a machine that has only the runtime."""

from __future__ import annotations

import logging
import sys

import click

from buildsys_runtime import Error, __version__
from buildsys_runtime.commands import bench, doctor, inspect, run, serve


@click.group(
    commands=[each.command for each in (run, inspect, bench, doctor, serve)],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(__version__, prog_name="buildsys-runtime")
def cli() -> None:
    """Runs and serves bundles. To build one, install the package buildsys in place of buildsys-runtime."""


def main() -> None:
    logger = logging.getLogger("buildsys")
    logger.setLevel(logging.INFO)
    logger.addHandler(logging.StreamHandler())
    try:
        cli(prog_name="buildsys")
    except (Error, OSError, MemoryError) as error:
        click.echo(f"error: {str(error) or 'out of memory'}", err=True)
        sys.exit(2)
