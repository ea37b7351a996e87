"""Measures what a device can do at best, with a large product and a large copy that are built like any model."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import buildsys_runtime
import numpy as np

from buildsys.bundle.writer import write_bundle
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Symbol
from buildsys.ir.tensor import Contract, Graph, Map, Node, Origin
from buildsys.pipeline import compile_graph
from buildsys.progress import step
from buildsys.recipe.options import TargetOptions

_WIDTH = 2048
_MOST_ROWS = 32768
_ENOUGH_SECONDS = 0.02
_ROWS = Symbol("rows", 1, _MOST_ROWS)


@dataclass(frozen=True)
class Limits:
    operations: float  # in a microsecond
    bytes: float


def measure_limits(target: str, precision: str, load_options: Mapping[str, Any]) -> Limits:
    dtype = DType.FLOAT32 if precision in ("model", "int8") or target.startswith("cpu") else DType(precision)
    x, y = (Value(name, dtype, (_ROWS, _WIDTH)) for name in "xy")
    (row, column), (depth,), origins = coordinates(y.shape), coordinates((_WIDTH,), "k"), (Origin("probe", ""),)
    # Zeros would let a GPU run cooler, and so faster, than real weights do.
    weights = scalar.constant("w", np.random.default_rng(0).normal(0, 0.02, (_WIDTH, _WIDTH)).astype(dtype.numpy))
    product = Contract(y, origins, (_WIDTH,), scalar.load(x, (row, depth)), scalar.load(weights, (column, depth)))
    with step("Measuring the device's limits"):
        options = TargetOptions(target, dtype), {**load_options, "target": target}
        multiplied = _rows_a_microsecond(product, x, 64, *options)
        copied = _rows_a_microsecond(Map(y, origins, -scalar.load(x, (row, column))), x, _MOST_ROWS // 16, *options)
    return Limits(multiplied * 2 * _WIDTH * _WIDTH, copied * 2 * _WIDTH * dtype.bytes)


def _rows_a_microsecond(node: Node, x: Value, rows: int, options: TargetOptions, load: Mapping[str, Any]) -> float:
    graph = Graph((x,), {"y": node.output}, (node,), {_ROWS: _MOST_ROWS // 8})
    with tempfile.TemporaryDirectory(prefix="buildsys-") as folder:
        write_bundle(Path(folder, "probe"), [compile_graph(graph, options)])
        model = buildsys_runtime.load(Path(folder, "probe"), **load)
    line = np.random.default_rng(1).normal(size=(64, _WIDTH)).astype(x.dtype.numpy)
    with model, model.context() as context:
        while True:
            arrays: list[Any] = [np.tile(line, (rows // 64, 1)) for _ in "xy"]
            if not model.target.startswith("cpu"):
                arrays = [buildsys_runtime.DeviceArray(model, each) for each in arrays]
            context.bind({"x": arrays[0]}, {"y": arrays[1]})
            seconds = min(_seconds(context) for _ in range(3))
            if seconds > _ENOUGH_SECONDS or rows == _MOST_ROWS:
                return rows / seconds / 1e6
            rows = min(_MOST_ROWS, rows * (8 if seconds < _ENOUGH_SECONDS / 8 else 2))


def _seconds(context: buildsys_runtime.Context) -> float:
    start = time.perf_counter()
    context.submit()
    context.wait()
    return time.perf_counter() - start
