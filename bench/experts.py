"""Times a layer of SwiGLU experts beside a dense layer of equal arithmetic. The default sizes are OLMoE's."""

from __future__ import annotations

import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import numpy as np
import onnx
import yaml

import buildsys
from bench.method import checked_error, interleave
from bench.padding import milliseconds

_BODIES = {
    "experts": """logits = MatMul(x, router)
        y = com.microsoft.MoE<k = %d, activation_type = "swiglu", swiglu_fusion = 2, normalize_routing_weights = 1>(
            x, logits, up, , down)""",
    "dense": """g = MatMul(x, gate)  u = MatMul(x, up)
        s = Sigmoid(g)  a = Mul(g, s)  h = Mul(a, u)  y = MatMul(h, down)""",
}
_RUNS = 10


def expected(x: Any, weights: dict[str, Any], chosen: int) -> Any:
    logits, rows = x.astype(np.float32) @ weights["router"].astype(np.float32), []
    for row, scores in zip(x.astype(np.float32), logits.astype(x.dtype).astype(np.float32), strict=True):
        best = np.argsort(-scores, kind="stable")[:chosen]
        gate, up = np.split(weights["up"][best].astype(np.float32) @ row, 2, axis=1)
        results = np.einsum("enk,ek->en", weights["down"][best].astype(np.float32), gate / (1 + np.exp(-gate)) * up)
        rows.append(np.exp(scores[best]) @ results / np.exp(scores[best]).sum())
    return np.array(rows)


def _run(context: buildsys_runtime.Context) -> None:
    for _ in range(_RUNS):
        context.submit()
    context.wait()


@click.command(help=__doc__)
@click.option("--target", default="cuda:sm_90a", show_default=True)
@click.option("--experts", default=64, show_default=True)
@click.option("--chosen", default=8, show_default=True)
@click.option("--width", default=2048, show_default=True)
@click.option("--inner", default=1024, show_default=True)
@click.option("--tokens", multiple=True, default=(4096, 256, 16, 1), show_default=True, help="The first is typical.")
@click.option("--launches", is_flag=True, help="Also print each kernel's time; this needs PyTorch.")
def main(
    target: str, experts: int, chosen: int, width: int, inner: int, tokens: tuple[int, ...], launches: bool
) -> None:
    random, dtype = np.random.default_rng(0), np.dtype("float32" if target == "cpu" else "float16")

    def normal(depth: int, *shape: int) -> Any:
        return (random.standard_normal(shape, np.float32) / np.float32(depth**0.5)).astype(dtype)

    sparse = {"up": normal(width, experts, 2 * inner, width), "down": normal(inner, experts, width, inner)}
    dense = {name: normal(width, width, chosen * inner) for name in ("gate", "up")}
    weights = {"experts": sparse | {"router": normal(width, width, experts)}}
    weights["dense"] = dense | {"down": normal(chosen * inner, chosen * inner, width)}

    def build(folder: str, name: str) -> Path:
        tensor, body = (
            f"{'float' if target == 'cpu' else dtype}[tokens, {width}]",
            _BODIES[name].replace("%d", str(chosen)),
        )
        header = '<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>'
        model = onnx.parser.parse_model(f"{header} layer ({tensor} x) => ({tensor} y) {{ {body} }}")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, key) for key, x in weights[name].items())
        onnx.save(model, Path(folder, f"{name}.onnx"), save_as_external_data=True, location=f"{name}.data")
        dims = {"tokens": {"min": 1, "max": 2 * max(tokens), "typical": tokens[0]}}
        recipe = {"model": f"{name}.onnx", "dims": dims, "target": target}
        Path(folder, f"{name}.yaml").write_text(
            yaml.safe_dump(recipe | ({} if target == "cpu" else {"precision": "fp16"}))
        )
        return buildsys.build(Path(folder, f"{name}.yaml"), Path(folder, f"{name}.bundle"))

    with tempfile.TemporaryDirectory() as folder:
        bundles = {name: build(folder, name) for name in _BODIES}
        models = {name: buildsys_runtime.load(bundle) for name, bundle in bundles.items()}
        apart = buildsys_runtime.load(bundles["experts"], stitch="off") if launches else None
    print(f"{models['dense'].device}: {chosen} of {experts} experts, {width} x {inner}")
    for count in tokens:
        x, contexts = normal(1, count, width), {}
        error = checked_error(
            models["experts"].run({"x": x})["y"][:4], expected(x[:4], weights["experts"], chosen), 1e-2
        )
        for name, model in (models | ({"apart": apart} if apart else {})).items():
            place = np.copy if target == "cpu" else partial(buildsys_runtime.DeviceArray, model)
            contexts[name] = model.context()
            contexts[name].bind({"x": place(x)}, {"y": place(x)})
        timers = {name: partial(milliseconds, partial(_run, contexts[name])) for name in models}
        ours, theirs = (statistics.median(each) / _RUNS for each in interleave(timers, 3).values())
        print(f"{count:6} tokens: experts {ours:.3f} ms, dense {theirs:.3f} ms, {ours / theirs:.2f}; error {error:.0e}")
        if apart:
            from bench.gpu import print_launches

            print_launches(f"{count} tokens", apart, contexts["apart"])


if __name__ == "__main__":
    main()
