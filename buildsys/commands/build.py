"""`buildsys build`."""

from __future__ import annotations

from pathlib import Path

import click
from buildsys_runtime.terminal import size


@click.command("build")
@click.argument("recipe", type=Path)
@click.option("-o", "--output", type=Path, help="Where the bundle goes.  [default: build/NAME.bundle]")
@click.option("--frozen", is_flag=True, help="Fail if anything differs from the lock file.")
@click.option("--dump", type=Path, metavar="DIR", help="Write the IR after each pass, and the rendered sources.")
def command(recipe: Path, output: Path | None, frozen: bool, dump: Path | None) -> None:
    """Build a recipe into a bundle, and keep its lock file up to date."""
    from buildsys.pipeline import build

    path = build(recipe, output, frozen=frozen, dump=dump)
    click.echo(f"{path} ({size(path.stat().st_size)})")
