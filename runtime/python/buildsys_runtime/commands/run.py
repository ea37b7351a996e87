"""`buildsys run`."""

from __future__ import annotations

import os
import shutil
import zipfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np

from buildsys_runtime import Error, Model, load
from buildsys_runtime.arrays import Array
from buildsys_runtime.commands.flags import entry_option, load_options, together
from buildsys_runtime.samples import as_arrays, read_arrays, with_model_types, write_arrays
from buildsys_runtime.terminal import echo_json, echo_table, printable

_SAMPLING = {"max_tokens": int, "temperature": float, "top_p": float, "top_k": int, "seed": int}

run_options = together(
    click.argument("bundle", type=Path),
    click.option("-i", "--input", "input_file", type=Path, metavar="IN.npz", help="The inputs, by name."),
    click.option("-o", "--output", "output_file", type=Path, metavar="OUT.npz", help="Where the outputs go."),
    click.option("--prompt", metavar="TEXT", help="For a bundle with a task: text to continue or embed, or the query."),
    click.option("--chat", is_flag=True, help="Send the prompt as a user's message, through the chat template."),
    click.option("--document", "documents", multiple=True, metavar="TEXT", help="One to rerank; give it for each."),
    *(
        click.option(f"--{name.replace('_', '-')}", type=kind, help="As in generate.")
        for name, kind in _SAMPLING.items()
    ),
    click.option("--stop", multiple=True, metavar="TEXT", help="End the answer before this."),
    entry_option,
    load_options,
)


@click.command("run")
@run_options
def command(output_file: Path | None, **flags: Any) -> None:
    """Run a bundle on the arrays in a file and list its outputs, or on a prompt and stream its answer."""
    if output_file and output_file.exists():
        is_input = flags["input_file"] and output_file.samefile(flags["input_file"])
        if is_input or not _is_npz(output_file):
            raise Error(
                f"cannot write to {output_file}: {'an input' if is_input else 'a file of another kind'} is there"
            )
    run(load, partial(_save, output_file) if output_file else None, **flags)


def run(
    open_bundle: Callable[..., Model],
    save: Callable[[Mapping[str, Array]], None] | None,
    bundle: Path,
    input_file: Path | None,
    prompt: str | None,
    chat: bool,
    documents: tuple[str, ...],
    entry: str | None,
    **options: Any,
) -> None:
    sampling = {name: value for name in (*_SAMPLING, "stop") if (value := options.pop(name)) not in (None, ())}
    if (input_file is None) == (prompt is None):
        raise click.UsageError("give either --input or --prompt")
    inputs = read_arrays(input_file) if input_file else {}
    with open_bundle(bundle, **options) as whole:
        model = whole.entry(entry)
        task = None if prompt is None else model.task or "generate"
        if ((sampling or chat) and task != "generate") or bool(documents) != (task == "rerank"):
            raise click.UsageError("--chat and sampling go with a prompt to continue, and --document with a query")
        if prompt is None:
            outputs = as_arrays(model.run(with_model_types(inputs, model)))
            click.echo(f"Ran {model.target} on {model.device}")
            echo_table(((name, f"{array.dtype} {list(array.shape)}") for name, array in outputs.items()), indent=2)
        elif task == "generate":
            outputs = _stream(model, [{"role": "user", "content": prompt}] if chat else prompt, sampling)
        else:
            result = model.embed([prompt])[0] if task == "embed" else model.rerank(prompt, documents)
            outputs = {model.outputs[0].name: result}
            echo_json(result.tolist(), indent=None)
    if save:
        save(outputs)


def _stream(model: Model, prompt: Any, sampling: dict[str, Any]) -> dict[str, Array]:
    generation = model.generate(prompt, **sampling)
    for piece in generation:
        click.echo("".join(each if each.isspace() or each >= "\xa0" else printable(each) for each in piece), nl=False)
    click.echo()
    return {"tokens": np.array(generation.tokens), "logprobs": np.array(generation.logprobs, np.float32)}


def _is_npz(path: Path) -> bool:
    if not path.is_file() or not zipfile.is_zipfile(path):
        return path.is_file() and not path.stat().st_size
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _save(path: Path, outputs: Mapping[str, Array]) -> None:
    unfinished = path.resolve().with_name(f".{os.getpid()}.partial")
    try:
        with unfinished.open("wb") as file:
            if path.exists():
                shutil.copymode(path, unfinished)
            write_arrays(file, outputs)
        unfinished.replace(path.resolve())
    finally:
        unfinished.unlink(missing_ok=True)
