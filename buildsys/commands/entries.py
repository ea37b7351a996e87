"""Which of a recipe's entry points a command works on."""

from __future__ import annotations

from collections.abc import Iterator

import click

from buildsys.errors import BuildError
from buildsys.recipe.options import Recipe


def chosen_entries(recipe: Recipe, wanted: str | None, has_inputs: bool) -> Iterator[Recipe]:
    """All of them, unless one is named; given inputs are for the first."""
    chosen = [each for each in recipe.entries if wanted in (None, each.name)]
    if not chosen:
        names = ", ".join(each.name for each in recipe.entries) or "none"
        raise BuildError(f"the recipe has no entry point {wanted!r}; it has {names}")
    for each in chosen[:1] if has_inputs else chosen:
        if each.name:
            click.echo(f"Entry point {each.name}")
        yield each
