"""`buildsys init`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click
from buildsys_runtime.terminal import printable

from buildsys.errors import BuildError
from buildsys.recipe.options import HubFile

if TYPE_CHECKING:
    from buildsys.proposals import Proposal

_SHOWN_TENSORS = 12
_OPTIONS = """\
# Inputs for `buildsys verify`. Without them, valid ones are generated.
# samples: [samples/*.npz]

targets:
  - cpu
  # - arch: cuda:sm_90a
  #   precision: fp16
"""


@click.command("init")
@click.argument("model", type=Path)
@click.option("-o", "--output", type=Path, help="Where the recipe goes.  [default: NAME.yaml]")
@click.option("--force", is_flag=True, help="Replace the recipe if it exists.")
def command(model: Path, output: Path | None, force: bool) -> None:
    """Write a commented recipe for a model: a file, or OWNER/NAME[/FILE] on the Hugging Face hub."""
    from buildsys.frontend import external_data
    from buildsys.outputs import RECIPE, check_outputs, writing
    from buildsys.recipe.model_file import locate_model

    hub = _hub_file(model)
    path = output or Path(f"{model.parts[1] if hub else model.stem}.yaml")
    model = locate_model(hub, external_data) if hub else model
    check_outputs([(path, RECIPE)], [model, *(model.parent / name for name in external_data(model))])
    if path.exists() and not force:
        raise BuildError(f"{path} exists; choose another file with -o, or replace it with --force")
    text, fault = recipe_text(model, path, hub)
    with writing(path, RECIPE) as file:
        file.write(text.encode())
    outcome = f", which does not build as it is: {fault}" if fault else f"; build it with `buildsys build {path}`"
    click.echo(f"Wrote {path}{outcome}")


def _hub_file(model: Path) -> HubFile | None:
    """A path is a hub name only if nothing of it is here, so that a mistyped file is reported as missing."""
    if len(model.parts) < 2 or model.is_absolute() or os.path.lexists(model.parts[0]):
        return None
    repository, file = "/".join(model.parts[:2]), "/".join(model.parts[2:])
    is_name = re.fullmatch(r"[\w.-]+/[\w.-]+", repository) and not repository.endswith((".onnx", ".onnxtxt"))
    return HubFile(repository, file or "onnx/model.onnx") if is_name else None


def recipe_text(model: Path, path: Path, hub: HubFile | None = None) -> tuple[str, BuildError | None]:
    """Also gives the reason if it does not import."""
    from buildsys.proposals import propose

    found = propose(model, hub, path)
    source = f"{{hub: {_quoted(hub.repository)}, file: {_quoted(hub.file)}}}" if hub else _relative(model, path)
    lines = [f"model: {source}", "", *_task(found, path, hub), *_state(found), *_signature(found), *_dims(found)]
    return "\n".join([*lines, _OPTIONS]), found.fault


def _task(found: Proposal, path: Path, hub: HubFile | None) -> list[str]:
    if not found.task:
        return []
    tokenizer = "{hub: OWNER/NAME}  # or a folder"
    if found.tokenizer:
        tokenizer = f"{{hub: {_quoted(hub.repository)}}}" if hub else _relative(found.tokenizer, path)
    keys = [f"task: {found.task}", f"tokenizer: {tokenizer}"]
    if found.has_task:
        return ["# Remove these for a bundle that takes tensors.", *keys, ""]
    advice = f"These would take text, but {found.obstacle}" if found.obstacle else "Uncomment these to take text."
    return [_comment(advice), *(f"# {key}" for key in keys), ""]


def _state(found: Proposal) -> Iterator[str]:
    for present, past in found.state.items():
        key = f'state: {{"{present}": "{past}"}}'
        yield from [key] if found.has_task else ["# Uncomment this to keep the KV cache on the device.", f"# {key}"]
        yield ""


def _signature(found: Proposal) -> Iterator[str]:
    yield from ("# The model's inputs. Uncomment them to name or fix axes.", "# inputs:")
    for name, each in list(found.inputs.items())[:_SHOWN_TENSORS]:
        shape = ", ".join(str(axis) if isinstance(axis, int) else _quoted(axis) for axis in each.shape)
        note = "; the file has no shape for it, so one is needed here" if name in found.shapeless else ""
        yield f"#   {_quoted(name)}: [{shape}]  # {each.type}{note}"
    if found.optional and not found.has_task:  # A task makes constants of them.
        names = ", ".join(map(_quoted, found.optional[:_SHOWN_TENSORS]))
        rest = len(found.optional) - _SHOWN_TENSORS
        yield f"# Optional inputs, which have defaults: {names}{f' and {rest} more' if rest > 0 else ''}"
    yield from map(_comment, found.fallbacks[:_SHOWN_TENSORS])
    outputs = ", ".join(map(_quoted, found.outputs[:_SHOWN_TENSORS]))
    yield from ("", "# Any tensors of the graph; the rest is cut away.", f"# outputs: [{outputs}]", "")


def _dims(found: Proposal) -> Iterator[str]:
    if not found.dims:
        return
    yield from ("# A number fixes a dimension. `min` and `max` are enforced; `typical` affects only speed.", "dims:")
    for name, sizes in found.dims.items():
        if sizes.max is not None and name in found.narrowed:
            yield f"  {_comment(found.narrowed[name])}"
        limits = ", ".join(f"{key}: {size}" for key, size in asdict(sizes).items() if size is not None)
        yield f"  {_quoted(name)}: {{{limits}}}"
    yield ""


def _relative(place: Path, recipe: Path) -> str:
    relative = os.path.relpath(place.parent.resolve() / place.name, recipe.parent.resolve())
    return _quoted(f"./{relative}" if relative.startswith("~") else relative)


def _comment(text: str) -> str:
    return f"# {printable(' '.join(text.split()))}"


def _quoted(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_./][\w./-]*", text) and text.lower() != "null":
        return text
    return printable(json.dumps(text, ensure_ascii=False))
