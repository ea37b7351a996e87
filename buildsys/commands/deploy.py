"""`buildsys deploy`."""

from __future__ import annotations

from pathlib import Path

import click

from buildsys.serving.repository import CONFIG_FILE, add_version, read_servable
from buildsys.serving.triton_config import batch_limit, read_parameter
from buildsys.terminal import printable


@click.command("deploy")
@click.argument("bundle", type=Path)
@click.option("--triton", "repository", type=Path, required=True, metavar="REPOSITORY", help="It is made if missing.")
@click.option("--name", metavar="NAME", help="The model's name.  [default: the file's stem]")
@click.option("--target", metavar="T", help="A target or its family.  [default: as before, or the best that fits]")
@click.option("--entry", metavar="NAME", help="One of its entry points.  [default: as before, or the first]")
@click.option("--force", is_flag=True, help="Even if requests that the live version answers would fail.")
def command(
    bundle: Path, repository: Path, name: str | None, target: str | None, entry: str | None, force: bool
) -> None:
    """Add a bundle to a Triton model repository, as the model's next version."""
    name = bundle.stem if name is None else name
    read_servable(bundle, name, target, entry)  # The name is checked before it becomes a path.
    version = add_version(bundle, repository / name, target, entry=entry, force=force)
    entry = read_parameter((repository / name / CONFIG_FILE).read_text(errors="replace"), "entry")
    rows, reason = batch_limit(read_servable(bundle, name, target, entry))
    click.echo(printable(f"Added version {version} of {name} in {repository / name}"))
    if not rows:
        click.echo(printable(f"Its requests will not be batched: {reason}"))
