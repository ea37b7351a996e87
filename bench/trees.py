"""Times boosted ensembles of 500 trees on the CPU beside ONNX Runtime, both called from Python.

`--peer` is a Python with xgboost, lightgbm and onnxmltools, which fits them to 20,000 rows with their default depths.
"""

from __future__ import annotations

import subprocess
import sys
import time
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import onnx
import onnxruntime

import buildsys
from bench import ROOT
from bench.architectures.classical import rows
from bench.method import checked_error, interleave
from bench.padding import milliseconds

_FIT = """import sys; from bench.architectures.classical import converted
open(sys.argv[2], "wb").write(converted(sys.argv[1], 20000, 2, n_estimators=500).SerializeToString())"""


def without_zip_map(path: Path) -> bytes:
    """It would cost ONNX Runtime a Python dictionary for each row."""
    model = onnx.load(path)
    for node in (each for each in model.graph.node if each.op_type == "ZipMap"):
        node.CopyFrom(onnx.helper.make_node("Identity", node.input, node.output))
        model.graph.output[1].CopyFrom(onnx.helper.make_tensor_value_info(model.graph.output[1].name, 1, None))
    return model.SerializeToString()


def _call(run: Any, feeds: Any) -> None:
    run(next(feeds))


@click.command(help=__doc__)
@click.option("--peer", default=sys.executable, help="The other Python.")
@click.option("--threads", default=2, show_default=True)
@click.option("--rounds", default=7, show_default=True)
@click.option("--folder", type=Path, default=ROOT / "build" / "trees")
def main(peer: str, threads: int, rounds: int, folder: Path) -> None:
    clock = (
        time.process_time if threads == 1 else time.perf_counter
    )  # Other work on the machine disturbs the first less.
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("xgboost", "lightgbm"):
        path, options = folder / f"{name}.onnx", onnxruntime.SessionOptions()
        if not path.exists():
            subprocess.run([peer, "-c", _FIT, name, path], cwd=ROOT, check=True)
        path.with_suffix(".yaml").write_text(f"model: {path.name}\ntarget: cpu\n")
        ours = buildsys_runtime.load(
            buildsys.build(path.with_suffix(".yaml"), path.with_suffix(".bundle")), threads=threads
        )
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        theirs = partial(onnxruntime.InferenceSession(without_zip_map(path), options).run, None)
        for count in (1, 10000):
            # One row again and again would let the branch predictor learn its paths.
            feeds = [{"X": rows(count, seed)} for seed in range(2, 4 + 1000 // count)]
            checked_error(list(ours.run(feeds[0]).values())[1], theirs(feeds[0])[1], 1e-4)
            runs = {"buildsys": ours.run, "ONNX Runtime": theirs}
            timers = {
                key: partial(milliseconds, partial(_call, run, cycle(feeds)), 0.1, clock) for key, run in runs.items()
            }
            best = {key: min(each) for key, each in interleave(timers, rounds).items()}
            print(f"{name:9}{count:6} rows:", ", ".join(f"{key} {each:.4f} ms" for key, each in best.items()))


if __name__ == "__main__":
    main()
