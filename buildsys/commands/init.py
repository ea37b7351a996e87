"""`buildsys init`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Sequence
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
    from buildsys.frontend import external_data, import_model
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
    text = recipe_text(model, path.parent, hub)
    with writing(path, RECIPE) as file:
        file.write(text.encode())
    try:
        import_model(model)
        click.echo(f"Wrote {path}; build it with `buildsys build {path}`")
    except BuildError as error:
        click.echo(f"Wrote {path}, which does not build as it is: {error}")


def _hub_file(model: Path) -> HubFile | None:
    """A path is a hub name only if nothing of it is here, so that a mistyped file is reported as missing."""
    if len(model.parts) < 2 or model.is_absolute() or os.path.lexists(model.parts[0]):
        return None
    repository, file = "/".join(model.parts[:2]), "/".join(model.parts[2:])
    is_name = re.fullmatch(r"[\w.-]+/[\w.-]+", repository) and not repository.endswith((".onnx", ".onnxtxt"))
    return HubFile(repository, file or "onnx/model.onnx") if is_name else None


def _state_patterns(outputs: Sequence[str], inputs: Collection[str]) -> dict[str, str]:
    """Exporters name a KV cache `present...` on its way out, and `past...` on its way in."""
    presents = [name.removeprefix("present") for name in outputs if name.startswith("present")]
    for past in ("past_key_values", "past"):
        if presents and all(past + rest in inputs for rest in presents):
            return {"present*": f"{past}*"}
    return {}


def recipe_text(model: Path, folder: Path, hub: HubFile | None = None) -> str:
    from buildsys.frontend.dimensions import Dimensions
    from buildsys.frontend.model_reader import read_model
    from buildsys.frontend.signature import declared_inputs, output_names
    from buildsys.recipe.options import Interface

    graph = read_model(model).graph
    shapeless = [info.name for info in graph.input if not info.type.tensor_type.HasField("shape")]
    inputs = declared_inputs(graph, Interface(inputs=dict.fromkeys(shapeless, ())))
    dimensions = Dimensions({name: each.shape for name, each in inputs.items()}, Interface()).typical()
    relative = os.path.relpath(model.parent.resolve() / model.name, folder.resolve())
    lines = [f"model: {_quoted(f'./{relative}' if relative.startswith('~') else relative)}", ""]
    if hub:
        lines[0] = f"model: {{hub: {_quoted(hub.repository)}, file: {_quoted(hub.file)}}}"
    for present, past in _state_patterns(output_names(graph, Interface()), inputs).items():
        lines += ["# Uncomment this to keep the KV cache on the device.", f'# state: {{"{present}": "{past}"}}', ""]
    lines += ["# The model's inputs. Uncomment them to name or fix axes.", "# inputs:"]
    for name, each in list(inputs.items())[:_SHOWN_TENSORS]:
        shape = ", ".join(str(axis) if isinstance(axis, int) else _quoted(axis) for axis in each.shape)
        note = "; the file has no shape for it, so one is needed here" if name in shapeless else ""
        lines.append(f"#   {_quoted(name)}: [{shape}]  # {each.type}{note}")
    outputs = output_names(graph, Interface())[:_SHOWN_TENSORS]
    lines += [
        "",
        "# Any tensors of the graph; the rest is cut away.",
        f"# outputs: [{', '.join(map(_quoted, outputs))}]",
        "",
    ]
    if dimensions:
        lines += ["# A number fixes a dimension. `min` and `max` are enforced; `typical` affects only speed.", "dims:"]
        lines += [f"  {_quoted(symbol.name)}: {{typical: {size}}}" for symbol, size in dimensions.items()] + [""]
    return "\n".join([*lines, _OPTIONS])


def _quoted(text: str) -> str:
    if re.fullmatch(r"[A-Za-z_./][\w./-]*", text) and text.lower() != "null":
        return text
    return printable(json.dumps(text, ensure_ascii=False))
