"""Times a Loop with independent iterations, and an LSTM, at several values of `stitch.depth`.

On CUDA it also times a loop that its data ends, driven by the device and by the host.
"""

from __future__ import annotations

import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import buildsys_runtime
import click
import numpy as np
import onnx
import onnx.parser
import onnxruntime

from bench.cpu import milliseconds
from bench.method import checked_error, interleave
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import import_model
from buildsys.ir.execute import IN_SLOTS, Plan
from buildsys.ir.symbolic import evaluate
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions

STEPS, WIDTH = 512, 256
MODELS = {
    "Loop": (
        f"""(float[{STEPS}, 1, {WIDTH}] x) => (float[{STEPS}, 1, {WIDTH}] y) <int64 steps = {{{STEPS}}}> {{
              y = Loop<body = b (int64 i, bool going) => (bool again, float[1, {WIDTH}] out) {{
                again = Identity(going)  row = Gather(x, i)  m = MatMul(row, w)  r = Relu(m)  out = MatMul(r, u)
              }}>(steps, "")
            }}""",
        {"w": (WIDTH, 4 * WIDTH), "u": (4 * WIDTH, WIDTH)},
    ),
    "LSTM": (
        f"""(float[{STEPS}, 1, {WIDTH}] x) => (float[{STEPS}, 1, 1, {WIDTH}] y) {{
              y = LSTM<hidden_size = {WIDTH}>(x, w, r)
            }}""",
        {"w": (1, 4 * WIDTH, WIDTH), "r": (1, 4 * WIDTH, WIDTH)},
    ),
}
WHILE = (
    f"""(float[1, {WIDTH}] x) => (float[1, {WIDTH}] y) <bool yes = {{1}}, float step = {{1}}, float start = {{0}},
                                                     float limit = {{{STEPS}}}> {{
          y, count = Loop<body = b (int64 i, bool going, float[1, {WIDTH}] s, float n) =>
                                   (bool again, float[1, {WIDTH}] u, float m) {{
            p = MatMul(s, w)  q = Add(p, x)  u = Tanh(q)  m = Add(n, step)  again = Less(m, limit)
          }}>("", yes, x, start)
        }}""",
    {"w": (WIDTH, WIDTH)},
)
SETTINGS = ((0, 64 << 20), (8, 64 << 20), (128, 64 << 20), (128, 256 << 10))


def working_bytes(plan: Plan) -> int:
    slots: dict[int, int] = {}
    for buffer in (buffer for buffer in plan.buffers if buffer.place in IN_SLOTS):
        slot = evaluate(buffer.slot, plan.dimensions)
        slots[slot] = max(slots.get(slot, 0), evaluate(buffer.bytes, plan.dimensions))
    return int(evaluate(plan.arena_bytes, plan.dimensions) + sum(slots.values()))


def compare(name: str, text: str, weights: Mapping[str, tuple[int, ...]], builds: Mapping[str, TargetOptions]) -> None:
    random = np.random.default_rng(0)
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 20]> g {text}')
    for key, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.05, shape).astype("f"), key))
    shape = tuple(axis.dim_value for axis in model.graph.input[0].type.tensor_type.shape.dim)
    inputs = {"x": random.normal(size=shape).astype("f")}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)
    timers = {}
    for label, options in builds.items():
        built = compile_graph(import_model(model), options)
        with tempfile.TemporaryDirectory() as folder:
            write_bundle(Path(folder, "bundle"), [built])
            run = partial(buildsys_runtime.load(Path(folder, "bundle"), options.arch).run, inputs)
        checked_error(run()["y"], expected, 1e-4)
        timers[f"{label}: {working_bytes(built.plan) >> 10} KiB used"] = partial(milliseconds, run)
    for label, times in interleave(timers, 5).items():
        print(f"{name}, {label}, {np.median(times):.2f} ms")


@click.command(help=__doc__)
@click.option("--target", default="cpu", show_default=True)
def main(target: str) -> None:
    builds = {
        f"depth {depth}, workspace {workspace >> 10} KiB": TargetOptions(
            target, stitch_depth=depth, workspace=workspace
        )
        for depth, workspace in SETTINGS
    }
    for name, (text, weights) in MODELS.items():
        compare(name, text, weights, builds)
    if target.startswith("cuda"):
        compare("while", *WHILE, {f"stitch {mode}": TargetOptions(target, stitch=mode) for mode in ("graph", "off")})


if __name__ == "__main__":
    main()
