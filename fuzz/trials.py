"""Draws, from a seed, all that one trial needs: a graph, a recipe, and the inputs of some runs."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import yaml

from fuzz import images, steps
from fuzz.attention import LENGTHS, attention
from fuzz.graphs import MASKED, Arrays, Graph
from fuzz.grower import Grower, Unfit

_WEIGHT_ONLY = ("weights int8", "weights int4")
# By family: its architectures, precisions and stitch modes.
TARGETS = {
    "cpu": (("cpu",), ("fp32", "fp32", "fp16", "bf16", "int8", *_WEIGHT_ONLY), ("off", "graph", "persistent")),
    "cuda": (
        ("cuda:sm_90a", "cuda:sm_90a", "cuda:sm_80"),
        ("fp32", "tf32", "fp16", "fp16", "fp16", "bf16", "int8", *_WEIGHT_ONLY),
        ("off", "graph", "persistent"),
    ),
    "vulkan": (("vulkan",), ("fp32", "fp16"), ("off", "graph")),
    "ascend": (("ascend:a2", "ascend:a3", "ascend:a5"), ("fp32", "fp16", "bf16"), ("off", "graph")),
}

Step = Callable[[Grower, str], str]
_ANY: tuple[Step, ...] = (
    *(steps.unary, steps.binary) * 3,
    *(steps.transpose, steps.reshape, steps.cut, steps.concat, steps.pad, steps.gather),
    *(steps.reduce, steps.reduce, steps.softmax, steps.norm, steps.linear, steps.matmul),
    *(attention, images.convolve, images.pool),
)
_SIZES = (
    0,
    1,
    2,
    3,
    4,
    5,
    7,
    13,
    31,
    37,
    61,
    127,
    *(tile + n for tile in (8, 16, 32, 64, 128, 256) for n in (-1, 0, 1)),
)
_EXTREMES = (np.nan, np.inf, -np.inf, 6e4, -1e5, 1e9, 3e38, -3e38, 1e-7, -1e-30, 1e-42, 0.0)


@dataclass(frozen=True)
class Run:
    inputs: Arrays
    is_ordinary: bool = True  # if so, it also calibrates int8


@dataclass(frozen=True)
class Trial:
    """Its runs are made in order on one context."""

    graph: Graph
    dims: Mapping[str, Any]
    target: Mapping[str, Any]  # an item of a recipe's `targets`
    load_options: Mapping[str, Any]
    runs: tuple[Run, ...]

    @property
    def family(self) -> str:
        return str(self.target["arch"]).partition(":")[0]

    @property
    def precision(self) -> str:
        return str(self.target.get("precision", {}).get("default", "fp32"))

    def write(self, folder: Path) -> Path:
        """Returns the recipe. The inputs of run N are in `inputN.npz`."""
        folder.mkdir(parents=True, exist_ok=True)
        onnx.save(self.graph.model(), folder / "model.onnx")
        for number, run in enumerate(self.runs):
            np.savez(folder / f"input{number}.npz", **run.inputs)  # type: ignore[arg-type]
        samples = [f"input{n}.npz" for n, run in enumerate(self.runs) if run.is_ordinary or self.precision != "int8"]
        dims = {name: self.dims[name] for name in self.graph.dimensions if name in self.dims}
        recipe = {"model": "model.onnx", "samples": samples, "dims": dims, "targets": [dict(self.target)]}
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        return folder / "recipe.yaml"


def draw_trial(family: str, seed: int) -> Trial:
    rng = random.Random(f"{family} {seed}")
    arch, precision, stitch = map(rng.choice, TARGETS[family])
    precisions, weight_bits = {"default": precision}, None
    if precision in _WEIGHT_ONLY:
        weight_bits = int(precision[-1])
        precisions = {"default": "fp16" if family == "cuda" else "fp32", "weights": f"int{weight_bits}"}
    g = Grower(rng, weight_bits)
    graph = _grow(g)
    target: dict[str, Any] = {"arch": arch, "precision": precisions, "stitch": {"mode": stitch}}
    if stitch == "persistent" and g.chance(0.5):
        target["stitch"] = {"mode": stitch, "workspace": 0}
    if g.chance(0.1):
        target["fusion"] = {g.pick("depth", "breadth"): False}
    if precision == "fp32" and (suited := _suited_to_winograd(graph)) and g.chance(0.7):
        target["tiling"] = [{"match": g.pick(*suited), "conv": {"algorithm": "winograd"}}]
    ranges = {name: g.ranges[name] for name in graph.dimensions}
    dims = {
        name: {"min": each[0], "typical": g.pick(each[0], each[-1], _size(g, each)) or 1}
        | ({"max": each[-1]} if g.chance(0.75) else {})
        for name, each in ranges.items()
    }
    options = {"threads": g.pick(1, 2, 5)} | g.pick({}, {}, {"cpu_level": "avx2"}, {"cpu_level": "baseline"})
    runs = _runs(g, graph, ranges, {name: each["typical"] for name, each in dims.items()}, precision)
    return Trial(graph, dims, target, options if family == "cpu" else {}, runs)


def _grow(g: Grower) -> Graph:
    made: list[str] = []
    while not made:
        try:
            first, favoured = _start(g)
            made.append(first)
        except Unfit:
            continue
    wanted = g.pick(2, 3, 4, 5, 6, 8)
    while len(made) <= wanted:
        step = g.pick(*favoured) if g.chance(0.8 if len(made) == 1 else 0.35) else g.pick(*_ANY)
        try:
            made.append(step(g, made[-1] if g.chance(0.8) else g.pick(*made)))
        except Unfit:
            continue
    computed = [node.output for node in g.nodes if node.output in g.shapes and not node.output.startswith(MASKED)]
    return g.graph([made[-1], *g.rng.sample(made[1:], g.pick(0, 1, 2)), *g.rng.sample(computed, g.pick(0, 0, 1))])


def _start(g: Grower) -> tuple[str, tuple[Step, ...]]:
    """The first input, and the steps that such a tensor usually meets."""
    kind, batch = g.pick("image", "image", "sequence", "sequence", "matrix", "any"), g.extent(1, 1, 2, 3, 5)
    if kind == "image":
        sizes = g.pick([(9, 33, 70)], *[[(4, 7, 8, 14, 17)] * 2] * 4, [(3, 4, 6)] * 3)
        image = (g.extent(*each, dynamic=0.25, least=g.pick(1, 2)) for each in sizes)
        return g.input(batch, g.pick(*images.CHANNELS), *image), (images.convolve,) * 3 + (images.pool,)
    if kind == "sequence":
        return g.input(batch, g.extent(*LENGTHS), g.pick(*steps.WIDTHS)), (attention,) * 3 + (steps.linear, steps.norm)
    if kind == "matrix":
        return g.input(g.extent(*LENGTHS, 257, 300), g.pick(*steps.WIDTHS, 512)), (
            steps.linear,
            steps.linear,
            steps.norm,
        )
    return g.input(*(g.extent(*steps.WIDTHS, 1025, 5000, dynamic=0.4) for _ in range(g.pick(1, 2, 3, 4)))), _ANY


def _suited_to_winograd(graph: Graph) -> list[str]:
    plain = {"kernel_shape": (3, 3), "strides": (1, 1), "dilations": (1, 1), "group": 1}
    return [
        node.output
        for node in graph.nodes
        if node.operator == "Conv" and plain.items() <= node.attributes.items() and node.inputs[1] in graph.weights
        if node.inputs[0] in graph.inputs and 1 not in graph.shapes[node.output][1:]
    ]


def _size(g: Grower, sizes: range) -> int:
    return g.rng.choice([each for each in _SIZES if each in sizes])


def _runs(
    g: Grower, graph: Graph, ranges: Mapping[str, range], typical: Mapping[str, int], precision: str
) -> tuple[Run, ...]:
    """Up to the largest shape and down to the smallest, so that memory both grows and is reused."""

    def inputs(sizes: Mapping[str, int]) -> Arrays:
        shapes = {name: [sizes[n] if isinstance(n, str) else n for n in graph.shapes[name]] for name in graph.inputs}
        return {name: g.numbers.standard_normal(shape, np.float32) for name, shape in shapes.items()}

    def between() -> dict[str, int]:
        return {name: _size(g, each) for name, each in ranges.items()}

    def extreme(values: tuple[float, ...]) -> Run:
        arrays = inputs({name: size or 1 for name, size in g.pick(typical, between()).items()})
        if precision == "int8":  # Other values than a sample's might be clipped.
            arrays = {name: each.copy() for name, each in runs[-1].inputs.items()}
        for _ in range(g.pick(1, 1, 2, 4)):
            array = g.pick(*arrays.values())
            array.flat[g.pick(0, array.size - 1, *g.numbers.integers(array.size, size=4))] = g.pick(*values)
        return Run(arrays, is_ordinary=False)

    largest = {name: each[-1] for name, each in ranges.items()}
    one_least = [largest | {name: each[0]} for name, each in ranges.items()]
    runs = [Run(inputs(sizes)) for sizes in ([between(), typical, largest] if ranges else [largest])]
    # Calibrated int8 clips what lies beyond its samples, so of the extremes only a NaN has a defined result.
    runs += [extreme(each) for each in ([_EXTREMES[:1]] if precision == "int8" else [_EXTREMES[:3], _EXTREMES])]
    return (*runs, *(Run(inputs(sizes)) for sizes in (between(), *one_least[:3])))
