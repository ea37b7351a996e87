"""Times what the runtime adds: loading a bundle for the CPU, and a repeated run of one tiny kernel."""

from __future__ import annotations

import statistics
import subprocess
import tempfile
import timeit
from pathlib import Path

import buildsys_runtime
import click
import numpy as np
import onnx.parser
from buildsys_runtime.compile import compile_with_runtime

import buildsys

MODEL = '<ir_version: 10, opset_import: ["" : 20]> tiny (float[n] x) => (float[n] y) { y = Relu(x) }'


@click.command(help=__doc__)
@click.argument("bundles", type=Path, nargs=-1)
def main(bundles: tuple[Path, ...]) -> None:
    for bundle in bundles:
        times = timeit.repeat(lambda path=bundle: buildsys_runtime.load(path, "cpu").close(), number=1, repeat=9)
        print(f"loading and freeing {bundle}, from the page cache: {statistics.median(times) * 1e3:.0f} ms")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        onnx.save(onnx.parser.parse_model(MODEL), folder / "tiny.onnx")
        (folder / "tiny.yaml").write_text("model: tiny.onnx")
        tiny = buildsys.build(folder / "tiny.yaml", folder / "tiny.bundle")
        compile_with_runtime(folder / "overhead", [str(Path(__file__).with_suffix(".c"))])
        subprocess.run([folder / "overhead", tiny], check=True)
        model, inputs = buildsys_runtime.load(tiny), {"x": np.ones(16, np.float32)}
        times = timeit.repeat(lambda: model.run(inputs), number=2000, repeat=9)
        print(f"a run from Python: {statistics.median(times) / 2000 * 1e6:.0f} us")


if __name__ == "__main__":
    main()
