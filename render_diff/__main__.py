"""`python -m render_diff`."""

from __future__ import annotations

import os
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The tests import ONNX Runtime, which reads it then.

import click

from render_diff.compilers import compiler_files, render_all
from render_diff.recipes import ROOT, write_random_recipes, write_recipes
from render_diff.report import report


@click.command(context_settings={"show_default": True})
@click.argument("old", default="HEAD")
@click.argument("new", required=False)
@click.option("--quick", is_flag=True, help="One setting for each graph and chip, and no shipped model.")
@click.option("--only", multiple=True, metavar="GLOB", help="Over GRAPH/CHIP/PRECISION/STITCH, as in 'decoder/cuda*'.")
@click.option("--random", default=0, metavar="N", help="Also the fuzzer's first N graphs for each family of targets.")
@click.option("--ignore-comments", is_flag=True, help="And blank lines and indentation, in sources.")
@click.option("--most", default=30, help="How many distinct changes to show.")
@click.option("--jobs", type=click.IntRange(1), default=len(os.sched_getaffinity(0)))
@click.option("--cache", type=click.Path(file_okay=False, resolve_path=True, path_type=Path), default="build/rendered")
def main(
    old: str,
    new: str | None,
    quick: bool,
    only: tuple[str, ...],
    random: int,
    ignore_comments: bool,
    most: int,
    jobs: int,
    cache: Path,
) -> None:
    """Shows how the kernels of the commit NEW, or of the working tree, differ from OLD's. Status 1 if they do."""
    try:
        compilers = [compiler_files(ROOT, commit) for commit in (old, new)]
        recipes = write_recipes(cache / "recipes", lambda name: any(fnmatchcase(name, x) for x in only or "*"), quick)
        recipes |= write_random_recipes(cache / "recipes", random)
        if not recipes:
            raise click.UsageError(f"no recipe matches {' or '.join(only)}")
        before, after = (render_all(files, recipes, cache, jobs) for files in compilers)
    except subprocess.CalledProcessError as error:
        raise click.UsageError(str(error)) from None
    changes, counts = report(before, after, not ignore_comments)
    for change in changes[:most]:
        print(change, end="\n\n")
    differing = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    outcome = f"{len(changes)} distinct changes, in {differing}" if changes else "no difference"
    print(f"{len(recipes)} recipes, {sum(map(len, after.values()))} files: {outcome}")
    sys.exit(bool(changes))


if __name__ == "__main__":
    main()
