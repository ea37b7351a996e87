"""The state of a random graph while nodes are added to it."""

from __future__ import annotations

import math
import random
from typing import Any

import numpy as np

from buildsys.ir.operations import Array
from fuzz.graphs import Arrays, Graph, Node, Shape

_MOST_ELEMENTS = 150_000  # of one tensor, and
_MOST_PRODUCTS = 12_000_000  # of one node, so that the emulators stay quick


class Unfit(Exception):
    """A step does not suit the tensor that it was given, or would make too large a one."""


class Grower:
    def __init__(self, rng: random.Random, weight_bits: int | None) -> None:
        self.rng, self.numbers = rng, np.random.default_rng(rng.getrandbits(64))
        self.weight_bits = weight_bits
        self.inputs: list[str] = []
        self.nodes: list[Node] = []
        self.weights: Arrays = {}
        self.shapes: dict[str, Shape] = {}
        self.dimensions: list[str] = []  # the dynamic extents that follow from no others
        self.ranges: dict[str, range] = {}  # of every dynamic extent

    def pick(self, *options: Any) -> Any:
        return self.rng.choice(options)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def extent(self, *sizes: int, dynamic: float = 0.6, least: int = 0) -> int | str:
        """One of `sizes`, or a new dimension that ranges up to it."""
        size = self.rng.choice(sizes)
        if size < 2 or not self.chance(dynamic):
            return size
        self.ranges[name := f"n{len(self.ranges)}"] = range(least, size + 1)
        self.dimensions.append(name)
        return name

    def derived(self, name: str, low: int, high: int) -> str:
        """An extent that follows from others. Equal names are equal extents."""
        self.ranges[name] = range(low, high + 1)
        return name

    def span(self, extent: int | str) -> tuple[int, int]:
        return (self.ranges[extent][0], self.ranges[extent][-1]) if isinstance(extent, str) else (extent, extent)

    def input(self, *shape: int | str) -> str:
        if any(isinstance(extent, str) and extent not in self.dimensions for extent in shape):
            raise Unfit
        self._require_small(shape)
        self.inputs.append(name := f"x{len(self.inputs)}")
        self.shapes[name] = shape
        return name

    def constant(self, data: Array | float, stem: str = "w") -> str:
        array = np.asarray(data)
        self.weights[name := f"{stem}{len(self.weights)}"] = array.astype("f") if array.dtype.kind == "f" else array
        return name

    def integers(self, *values: int) -> str:
        return self.constant(np.array(values, np.int64))

    def normal(self, *shape: int, mean: float = 0.0) -> str:
        return self.constant(mean + self.numbers.standard_normal(shape) / 2)

    def matrix(self, *shape: int, depth: int) -> str:
        """Weights of a GEMM. Those that will be quantised are drawn so that it loses nothing, since a tolerance
        that allowed for 4 bits would hide most faults."""
        if math.prod(shape) > _MOST_ELEMENTS:
            raise Unfit
        data = self.numbers.standard_normal(shape)
        if self.weight_bits and len(shape) > 2:
            data = 1.0 * (data > 0) * self.numbers.choice([-1, 1])  # exact in a block of any order and padding
        elif self.weight_bits:
            half = 1 << self.weight_bits - 1  # The ends of each block's range set its scale and its zero point.
            data = (
                np.select([data < -0.4, data > 0.4], [-half, half - 1], self.numbers.integers(-half, half, shape))
                / half
            )
        return self.constant(data / 2 ** round(math.log2(depth) / (1.3 if self.weight_bits else 2)))

    def add(
        self, operator: str, *inputs: str, shape: Shape | None, depth: int | str = 1, stem: str = "t", **attributes: Any
    ) -> str:
        """`shape` is None for a tensor that holds no float32 data. Each element sums `depth` products."""
        name = f"{stem}{len(self.nodes)}"
        if shape is not None:
            self._require_small(shape, depth)
            self.shapes[name] = shape
        self.nodes.append(Node(operator, inputs, name, attributes))
        return name

    def map(self, operator: str, source: str, *others: str, **attributes: Any) -> str:
        return self.add(operator, source, *others, shape=self.shapes[source], **attributes)

    def transpose(self, source: str, *order: int) -> str:
        return self.add("Transpose", source, shape=tuple(self.shapes[source][axis] for axis in order), perm=order)

    def reshape(self, source: str, *shape: int | str) -> str:
        """Dynamic extents must keep their places."""
        extents = self.integers(*(0 if isinstance(each, str) else each for each in shape))
        return self.add("Reshape", source, extents, shape=shape)

    def graph(self, outputs: list[str]) -> Graph:
        return Graph(tuple(self.inputs), (), tuple(self.nodes), self.weights, self.shapes).cut(dict.fromkeys(outputs))

    def _require_small(self, shape: Shape, depth: int | str = 1) -> None:
        size = math.prod(self.span(extent)[1] for extent in shape)
        if size > _MOST_ELEMENTS or size * self.span(depth)[1] > _MOST_PRODUCTS:
            raise Unfit


def static(extent: int | str) -> int:
    if isinstance(extent, str):
        raise Unfit
    return extent


def with_extent(shape: Shape, axis: int, *extents: int | str) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])
