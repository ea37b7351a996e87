"""`buildsys verify`."""

from __future__ import annotations

import sys
from contextlib import redirect_stdout
from pathlib import Path

import click
from buildsys_runtime.commands.flags import json_option
from buildsys_runtime.terminal import echo_json

from buildsys.errors import CheckFailed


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
@json_option
def command(
    recipe: Path,
    target: str | None,
    inputs: tuple[Path, ...],
    entry: str | None,
    emulate: bool,
    bundle: Path | None,
    reproducer: Path | None,
    as_json: bool,
) -> None:
    """Compare a recipe's bundle with a reference that runs the original model."""
    from buildsys.commands.entries import chosen_entries
    from buildsys.recipe.loader import load_recipe
    from buildsys.verification.reproducer import check_free
    from buildsys.verification.targets import verification_of

    if reproducer:
        check_free(reproducer)
    whole, entries, failure = load_recipe(recipe), [], None
    try:
        with redirect_stdout(sys.stderr if as_json else sys.stdout):
            for each in chosen_entries(whole, entry, bool(inputs)):
                entries.append(verification_of(each, whole, inputs, emulate, reproducer))
                entries[-1].check(target, bundle)
    except CheckFailed as error:
        failure = error
    if as_json:
        results = [{"entry": e.recipe.name, "targets": e.verdicts, "comparisons": e.comparisons} for e in entries]
        echo_json({"passed": not failure, "failure": failure and str(failure), "entries": results})
    if failure:
        raise failure
