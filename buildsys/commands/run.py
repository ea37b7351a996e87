"""`buildsys run`."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any

import click
import numpy as np

from buildsys.commands.flags import load_options
from buildsys.outputs import ARRAYS, check_outputs, writing
from buildsys.recipe.sample_files import read_arrays
from buildsys.running.opening import open_bundle, with_model_types
from buildsys.terminal import echo_table


@click.command("run")
@click.argument("bundle", type=Path)
@click.option("-i", "--input", "input_file", type=Path, required=True, metavar="IN.npz", help="The inputs, by name.")
@click.option("-o", "--output", "output_file", type=Path, metavar="OUT.npz", help="Where the outputs go.")
@click.option("--entry", metavar="NAME", help="Which entry point.  [default: the first]")
@load_options
@click.option("--emulate", is_flag=True, help="Run an accelerator's kernels on the host.")
def command(
    bundle: Path, input_file: Path, output_file: Path | None, entry: str | None, emulate: bool, **options: Any
) -> None:
    """Run a bundle on the arrays in a file, and list its outputs."""
    check_outputs([(output_file, ARRAYS)], [bundle, input_file])
    inputs = read_arrays(input_file)
    with open_bundle(bundle, emulate=emulate, **options) as model:
        outputs = model.run(with_model_types(inputs, model.entry(entry)), entry=entry)
    if output_file:
        # `numpy.savez` takes the names as keywords, so an output could not be called `file`.
        with writing(output_file, ARRAYS) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
    click.echo(f"Ran {model.target} on {model.device}")
    echo_table(((name, f"{array.dtype} {list(array.shape)}") for name, array in outputs.items()), indent=2)
