"""`buildsys init`."""

from __future__ import annotations

import json
import os
import re
from dataclasses import asdict
from pathlib import Path

import click
from buildsys_runtime.terminal import printable

from buildsys.errors import BuildError
from buildsys.recipe.options import HubFile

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
    path, model = (
        output or Path(f"{model.parts[1] if hub else model.stem}.yaml"),
        locate_model(hub, external_data) if hub else model,
    )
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

    def source(place: Path) -> str:
        relative = os.path.relpath(place.parent.resolve() / place.name, path.parent.resolve())
        return _quoted(f"./{relative}" if relative.startswith("~") else relative)

    lines = [
        f"model: {{hub: {_quoted(hub.repository)}, file: {_quoted(hub.file)}}}" if hub else f"model: {source(model)}",
        "",
    ]
    if found.task:
        hidden, tokenizer = "" if found.has_task else "# ", "{hub: OWNER/NAME}  # or a folder"
        if found.tokenizer:
            tokenizer = f"{{hub: {_quoted(hub.repository)}}}" if hub else source(found.tokenizer)
        advice = "Remove these for a bundle that takes tensors." if found.has_task else "Uncomment these to take text."
        advice = (
            f"These would take text, but {printable(' '.join(found.obstacle.split()))}" if found.obstacle else advice
        )
        lines += [f"# {advice}", f"{hidden}task: {found.task}", f"{hidden}tokenizer: {tokenizer}", ""]
    for present, past in found.state.items():
        state = f'state: {{"{present}": "{past}"}}'
        lines += (
            [state, ""]
            if found.has_task
            else ["# Uncomment this to keep the KV cache on the device.", f"# {state}", ""]
        )
    lines += ["# The model's inputs. Uncomment them to name or fix axes.", "# inputs:"]
    for name, each in list(found.inputs.items())[:_SHOWN_TENSORS]:
        shape = ", ".join(str(axis) if isinstance(axis, int) else _quoted(axis) for axis in each.shape)
        note = "; the file has no shape for it, so one is needed here" if name in found.shapeless else ""
        lines.append(f"#   {_quoted(name)}: [{shape}]  # {each.type}{note}")
    outputs = ", ".join(map(_quoted, found.outputs[:_SHOWN_TENSORS]))
    lines += ["", "# Any tensors of the graph; the rest is cut away.", f"# outputs: [{outputs}]", ""]
    if found.dims:
        lines += ["# A number fixes a dimension. `min` and `max` are enforced; `typical` affects only speed.", "dims:"]
        for name, sizes in found.dims.items():
            limits = ", ".join(f"{key}: {size}" for key, size in asdict(sizes).items() if size is not None)
            lines.append(f"  {_quoted(name)}: {{{limits}}}")
        lines.append("")
    return "\n".join([*lines, _OPTIONS]), found.fault


def _quoted(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_./][\w./-]*", text) and text.lower() != "null":
        return text
    return printable(json.dumps(text, ensure_ascii=False))
