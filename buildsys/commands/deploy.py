"""`buildsys deploy`."""

from __future__ import annotations

from datetime import UTC, datetime
from pathlib import Path

import click
from buildsys_runtime.contents import read_manifest, sha256_of
from buildsys_runtime.serving.options import check_name
from buildsys_runtime.terminal import echo_table, printable

from buildsys.errors import BuildError
from buildsys.serving.repository import CONFIG_FILE, add_version, deployed_bundles, read_servable
from buildsys.serving.triton_config import batch_limit, read_parameter


@click.command("deploy")
@click.argument("bundle", type=Path, required=False)
@click.option("--triton", "repository", type=Path, required=True, metavar="REPOSITORY", help="It is made if missing.")
@click.option("--name", metavar="NAME", help="The model's name.  [default: the file's stem]")
@click.option("--target", metavar="T", help="A target or its family.  [default: as before, or the best that fits]")
@click.option("--entry", metavar="NAME", help="One of its entry points.  [default: as before, or the first]")
@click.option("--force", is_flag=True, help="Even if requests that the live version answers would fail.")
@click.option("--list", "lists", is_flag=True, help="Show the versions of that model, or of each.")
@click.option("--rollback", type=click.IntRange(0), metavar="VERSION", help="Deploy that version's bundle again.")
def command(
    bundle: Path | None,
    repository: Path,
    name: str | None,
    target: str | None,
    entry: str | None,
    force: bool,
    lists: bool,
    rollback: int | None,
) -> None:
    """Add a bundle to a Triton model repository as the model's next version, list the versions, or go back to one."""
    if (bundle is not None) + lists + (rollback is not None) != 1:
        raise click.UsageError("give one of BUNDLE, --list and --rollback")
    if bundle is None:
        models = _models(repository, name)
        if rollback is None:
            _echo_versions(models)
            return
        if len(models) > 1:
            raise BuildError(f"give --name, one of {', '.join(models)}")
        ((name, versions),) = models.items()
        if rollback not in versions:
            raise BuildError(f"{name} has no version {rollback}; it has {', '.join(map(str, versions))}")
        bundle = versions[rollback]
    name = bundle.stem if name is None else name
    read_servable(bundle, name, target, entry)  # The name is checked before it becomes a path.
    version = add_version(bundle, repository / name, target, entry=entry, force=force)
    entry = read_parameter((repository / name / CONFIG_FILE).read_text(errors="replace"), "entry")
    manifest = read_servable(bundle, name, target, entry)
    again = f", the same as version {rollback}" * (rollback is not None)
    click.echo(printable(f"Added version {version} of {name} in {repository / name}{again}"))
    rows, reason = batch_limit(manifest)
    if not rows and manifest.get("task") != "generate":
        click.echo(printable(f"Its requests will not be batched: {reason}"))


def _models(repository: Path, name: str | None) -> dict[str, dict[int, Path]]:
    if name is not None:
        check_name(name)
    configs = sorted(repository.glob(f"{name or '*'}/{CONFIG_FILE}"))
    if models := {each.parent.name: found for each in configs if (found := deployed_bundles(each.parent))}:
        return models
    raise BuildError(f"{repository} holds no bundle{f' of {name}' * bool(name)}")


def _echo_versions(models: dict[str, dict[int, Path]]) -> None:
    rows: list[tuple[object, ...]] = [("model", "version", "deployed", "SHA-256", "targets", "")]
    for name, versions in models.items():
        firsts: dict[str, int] = {}
        for number, bundle in versions.items():
            sha256, time = sha256_of(bundle), datetime.fromtimestamp(bundle.stat().st_mtime, UTC)
            notes = ["newest"] * (number == max(versions))
            if (first := firsts.setdefault(sha256, number)) != number:
                notes.append(f"same as {first}")
            targets = ", ".join(read_manifest(bundle)["targets"])
            rows.append((name, number, f"{time:%Y-%m-%d %H:%M} UTC", sha256[:16], targets, ", ".join(notes)))
    echo_table(rows)
