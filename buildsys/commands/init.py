"""`buildsys init`."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

import click

from buildsys.errors import BuildError
from buildsys.terminal import printable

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
    """Write a commented recipe for a model."""
    from buildsys.frontend import external_data
    from buildsys.outputs import RECIPE, check_outputs, writing

    path = output or Path(f"{model.stem}.yaml")
    check_outputs([(path, RECIPE)], [model, *(model.parent / name for name in external_data(model))])
    if path.exists() and not force:
        raise BuildError(f"{path} exists; choose another file with -o, or replace it with --force")
    text = recipe_text(model, path.parent)
    with writing(path, RECIPE) as file:
        file.write(text.encode())
    click.echo(f"Wrote {path}; build it with `buildsys build {path}`")


def recipe_text(model: Path, folder: Path) -> str:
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
