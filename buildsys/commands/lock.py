"""`buildsys lock`."""

from __future__ import annotations

from pathlib import Path

import click


@click.command("lock")
@click.argument("recipes", type=Path, nargs=-1, required=True)
@click.option("--update", is_flag=True, help="Also move a hub model to its newest commit.")
def command(recipes: tuple[Path, ...], update: bool) -> None:
    """Bring recipes' lock files up to date, without keeping the bundles."""
    from buildsys.pipeline import update_lock

    for recipe in recipes:
        click.echo(update_lock(recipe, newest=update))
