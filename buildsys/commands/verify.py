"""`buildsys verify`."""

from __future__ import annotations

from pathlib import Path

import click


@click.command("verify")
@click.argument("recipe", type=Path)
@click.option("--target", metavar="T", help="Check only this target, or this family of targets.")
@click.option("--input", "inputs", type=Path, multiple=True, metavar="IN.npz", help="Use in place of the samples.")
@click.option("--entry", metavar="NAME", help="Check only this entry point.")
@click.option("--emulate", is_flag=True, help="Run accelerator kernels on the host.")
@click.option("--bundle", type=Path, metavar="FILE", help="Check this bundle rather than a fresh build.")
@click.option(
    "--reproducer", type=Path, metavar="DIR", help="If results differ, write a small model here that does too."
)
def command(
    recipe: Path,
    target: str | None,
    inputs: tuple[Path, ...],
    entry: str | None,
    emulate: bool,
    bundle: Path | None,
    reproducer: Path | None,
) -> None:
    """Compare a recipe's bundle with a reference that runs the original model."""
    from buildsys.commands.entries import chosen_entries
    from buildsys.recipe.loader import load_recipe
    from buildsys.verification.reproducer import check_free
    from buildsys.verification.targets import verification_of

    if reproducer:
        check_free(reproducer)
    whole = load_recipe(recipe)
    for each in chosen_entries(whole, entry, bool(inputs)):
        verification_of(each, whole, inputs, emulate, reproducer).check(target, bundle)
