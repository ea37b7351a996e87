"""`buildsys run`: the runtime's, with the emulators."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import click
from buildsys_runtime.arrays import Array
from buildsys_runtime.commands import run
from buildsys_runtime.samples import write_arrays

from buildsys.outputs import ARRAYS, check_outputs, writing
from buildsys.running.opening import open_bundle


@click.command("run", help=run.command.help)
@run.run_options
@click.option("--emulate", is_flag=True, help="Run an accelerator's kernels on the host.")
def command(output_file: Path | None, **flags: Any) -> None:
    check_outputs([(output_file, ARRAYS)], filter(None, (flags["bundle"], flags["input_file"])))
    run.run(open_bundle, partial(_save, output_file) if output_file else None, **flags)


def _save(path: Path, outputs: Mapping[str, Array]) -> None:
    with writing(path, ARRAYS) as file:
        write_arrays(file, outputs)
