"""Times cold builds of generated graphs of growing size: `python -m bench.scale --help`."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper


class Generated:
    """A graph over [batch, tokens, width], with its weights in a file beside it."""

    def __init__(self, folder: Path, width: int) -> None:
        self.folder, self.width, self.random = folder, width, np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.tensors: list[TensorProto] = []
        self.weight_bytes = 0

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [f"t{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, values: Any) -> str:
        self.tensors.append(numpy_helper.from_array(np.array(values), f"c{len(self.tensors)}"))
        return self.tensors[-1].name

    def weight(self, *shape: int) -> str:
        data = self.random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        tensor = TensorProto(name=f"c{len(self.tensors)}", data_type=TensorProto.FLOAT, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        for key, value in (("location", "weights"), ("offset", self.weight_bytes), ("length", data.nbytes)):
            tensor.external_data.add(key=key, value=str(value))
        with open(self.folder / "weights", "ab") as file:
            self.weight_bytes += file.write(data.data)
        self.tensors.append(tensor)
        return tensor.name

    def save(self, result: str) -> Path:
        x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["b", "t", self.width]) for n in ("x", result))
        graph = helper.make_graph(self.nodes, "generated", [x], [y], self.tensors)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)
        onnx.save(model, self.folder / "model.onnx")
        (self.folder / "recipe.yaml").write_text("model: model.onnx\n")
        return self.folder / "recipe.yaml"


def transformer(g: Generated, x: str) -> str:
    def linear(x: str, rows: int = g.width, columns: int = g.width) -> str:
        return g.node("Add", g.node("MatMul", x, g.weight(rows, columns)), g.weight(columns))

    def heads(order: list[int]) -> str:
        shape = g.node("Concat", g.node("Shape", x, end=2), g.constant([-1, 32]), axis=0)
        return g.node("Transpose", g.node("Reshape", linear(x), shape), perm=order)

    weights = g.node("Softmax", g.node("MatMul", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])))
    mixed = g.node("Transpose", g.node("MatMul", weights, heads([0, 2, 1, 3])), perm=[0, 2, 1, 3])
    x = g.node("Add", x, linear(g.node("Reshape", mixed, g.node("Shape", x))))
    x = g.node("LayerNormalization", x, g.weight(g.width))
    hidden = g.node("Gelu", linear(x, columns=4 * g.width))
    return g.node("LayerNormalization", g.node("Add", x, linear(hidden, 4 * g.width)), g.weight(g.width))


def quantised(g: Generated, x: str) -> str:
    grid = g.constant(np.float32(g.random.uniform(0.01, 0.1))), g.constant(np.uint8(g.random.integers(256)))
    x = g.node("DequantizeLinear", g.node("QuantizeLinear", x, *grid), *grid)
    return g.node("Relu", g.node("Add", g.node("MatMul", x, g.weight(g.width, g.width)), g.weight(g.width)))


def elementwise(g: Generated, x: str) -> str:
    return g.node("Tanh", g.node("Add", x, g.weight(g.width)))


def branches(g: Generated, x: str) -> str:
    return g.node("Add", x, g.node("Softmax", g.node("Mul", "x", g.weight(g.width))))


def views(g: Generated, x: str) -> str:
    return g.node("Reshape", g.node("Transpose", x, perm=[0, 2, 1]), g.node("Shape", x))


def selections(g: Generated, x: str) -> str:
    above = g.node(
        "Greater", g.node("ReduceMax", x, g.constant([0, 2]), keepdims=0), g.node("ReduceMean", x, keepdims=0)
    )
    return g.node("Add", x, g.node("ReduceSum", g.node("Compress", x, above, axis=1), g.constant([1])))


LAYERS: dict[str, Callable[[Generated, str], str]] = {
    each.__name__: each for each in (transformer, quantised, elementwise, branches, views, selections)
}


def generate(folder: Path, kind: str, nodes: int, width: int) -> tuple[Path, Generated]:
    graph, result = Generated(folder, width), "x"
    while len(graph.nodes) < nodes:
        result = LAYERS[kind](graph, result)
    return graph.save(result), graph


@click.command(help=__doc__)
@click.argument("kinds", nargs=-1, type=click.Choice(list(LAYERS)))
@click.option("--nodes", multiple=True, default=(700, 7000), show_default=True, help="May be given several times.")
@click.option("--width", default=64, show_default=True, help="A multiple of 32. It sets the size of the weights.")
def main(kinds: tuple[str, ...], nodes: tuple[int, ...], width: int) -> None:
    click.echo("| graph | nodes | weights, MB | wall, s | processor, s | peak, MB |\n" + "|---" * 6 + "|")
    for kind, count in ((kind, count) for kind in kinds or LAYERS for count in nodes):
        with tempfile.TemporaryDirectory(prefix="buildsys-") as folder:
            recipe, graph = generate(Path(folder), kind, count, width)
            command = [sys.executable, "-m", "buildsys", "build", recipe, "-o", Path(folder, "model.bundle")]
            started = time.perf_counter()
            environment = os.environ | {"BUILDSYS_CACHE": folder}
            _, status, usage = os.wait4(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL).pid, 0)
            if status:
                raise click.ClickException(f"the build of {kind} with {count} nodes failed")
            times = (time.perf_counter() - started, usage.ru_utime + usage.ru_stime)
            cells = (len(graph.nodes), graph.weight_bytes / 1e6, *times, usage.ru_maxrss * 1024 / 1e6)
            click.echo(f"| {kind} | " + " | ".join(f"{cell:.0f}" for cell in cells) + " |")


if __name__ == "__main__":
    main()
