"""`buildsys tune`."""

from __future__ import annotations

from pathlib import Path

import click
from buildsys_runtime.commands.flags import Seconds


@click.command("tune")
@click.argument("recipe", type=Path)
@click.option("--target", metavar="T", help="Tune only this target, or this family of targets.")
@click.option("--budget", type=Seconds(is_limit=True), default=600, show_default=True, help="Seconds to spend, about.")
@click.option("--candidates", type=click.IntRange(2, 256), default=12, show_default=True, help="To time for a group.")
@click.option("--input", "sample", type=Path, metavar="IN.npz", help="Inputs of the typical shape, to time with.")
@click.option("--entry", metavar="NAME", help="Tune only this entry point.")
@click.option("--again", is_flag=True, help="Also time the groups that the lock file has winners for.")
@click.option("--verbose", is_flag=True, help="Also print each candidate's time.")
def command(
    recipe: Path,
    target: str | None,
    budget: float,
    candidates: int,
    sample: Path | None,
    entry: str | None,
    again: bool,
    verbose: bool,
) -> None:
    """Time each group's best schedules on this machine's device, and record the winners in the lock file."""
    from buildsys.commands.entries import chosen_entries
    from buildsys.recipe.loader import load_recipe
    from buildsys.tuning.targets import Tuning

    entries = load_recipe(recipe)
    for each in chosen_entries(entries, entry, sample is not None):
        Tuning(each, budget if entry else budget / len(entries.entries), candidates, sample, again).run(target, verbose)
