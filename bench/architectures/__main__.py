"""Takes each case through `init`, `build` and `verify` with no edit, and verifies it at two shapes of its own too.

The exporters go in two environments under FOLDER, since Optimum needs an older transformers. Exports are kept.
"""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

import buildsys_runtime
import click
import numpy as np
import onnxruntime

from bench import ROOT
from bench.architectures.catalogue import CASES
from bench.method import checked_error

_PACKAGES = {
    "optimum": "optimum-onnx==0.1.0 onnxruntime",
    "others": "-r recipes/export-requirements.txt diffusers onnxruntime onnxruntime-genai scikit-learn skl2onnx "
    "xgboost-cpu lightgbm onnxmltools numpy<2.4",  # ONNX Runtime's optimiser for UNets fails with a later NumPy.
}


def export(folder: Path, cases: list[str]) -> None:
    for name, packages in _PACKAGES.items():
        own = [case for case in cases if case.startswith("optimum/") == (name == "optimum")]
        if missing := [case for case in own if not (folder / case / "input1.npz").exists()]:
            python = folder / "environments" / name / "bin" / "python"
            subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
            subprocess.run([python, "-m", "pip", "install", "--quiet", *packages.split()], check=True, cwd=ROOT)
            subprocess.run([python, "-m", "bench.architectures.export", folder, *missing], check=True, cwd=ROOT)


def fault_in(folder: Path) -> str | None:
    if not (folder / "input1.npz").exists():
        return "the export failed: " + (folder / "export.log").read_text().splitlines()[-1]
    verify = "verify model.yaml --bundle model.bundle"
    commands = ["init model.onnx --force", "build model.yaml -o model.bundle", verify]
    for command in commands:
        if fault := _run(folder, command):
            return fault
    if "\ntask: generate" in (folder / "model.yaml").read_text():
        return None  # Such a bundle takes prompts, of which `verify` has tried several lengths.
    if not (folder / "original.onnx").exists():
        return _run(folder, f"{verify} --input input0.npz --input input1.npz")
    model, original = (
        buildsys_runtime.load(folder / "model.bundle"),
        onnxruntime.InferenceSession(folder / "original.onnx"),
    )
    for inputs in (dict(np.load(folder / f"input{number}.npz")) for number in range(2)):
        types = {each.name: each.dtype for each in model.inputs}
        actual = model.run({name: array.astype(types[name]) for name, array in inputs.items()})
        try:
            checked_error(next(iter(actual.values())), original.run(None, inputs)[0], 1e-4)
        except ValueError as error:
            return str(error)
    return None


def _run(folder: Path, command: str) -> str | None:
    done = subprocess.run(
        [sys.executable, "-m", "buildsys", *command.split()], cwd=folder, capture_output=True, text=True
    )
    return f"{command}:\n{(done.stdout + done.stderr)[-1500:]}" if done.returncode else None


@click.command(help=__doc__)
@click.argument("prefixes", nargs=-1)
@click.option("--folder", type=Path, default=ROOT / "build" / "architectures", show_default=True)
def main(prefixes: tuple[str, ...], folder: Path) -> None:
    cases, failures = [case for case in CASES if case.startswith(prefixes or "")], 0
    export(folder.resolve(), cases)
    for case in cases:
        start, fault = time.monotonic(), fault_in(folder / case)
        failures += fault is not None
        print(f"{case:32}{time.monotonic() - start:5.0f} s  {fault or 'ok'}", flush=True)
    print(f"{len(cases) - failures} of {len(cases)} passed")
    sys.exit(failures > 0)


if __name__ == "__main__":
    main()
