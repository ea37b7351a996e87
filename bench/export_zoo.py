"""Exports the zoo's families, cut down for a CPU, and writes a recipe for each. `bench.cpu` times those."""

from __future__ import annotations

from pathlib import Path

import click
import torch
import yaml

from bench import ROOT
from bench.families import FAMILIES, Module


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(FAMILIES)), metavar="[FAMILY]...")
@click.option("--folder", type=Path, default=ROOT / "build" / "cpu-zoo", show_default=True)
def main(names: tuple[str, ...], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    torch.set_grad_enabled(False)
    for name in names or FAMILIES:
        dims = Module(FAMILIES[name], "cpu").export(folder / f"{name}.onnx")
        dims["batch"]["typical"] = 1
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"model": f"{name}.onnx", "dims": dims}))
        print(f"Exported {name}", flush=True)


if __name__ == "__main__":
    main()
