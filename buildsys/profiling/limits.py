"""Measures what a device can do at best, with a large GEMM and a large copy that are built like any model."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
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
from buildsys.system.scratch import temporary_folder

_WIDTH = 2048
_MOST_ROWS = 32768
_ENOUGH_SECONDS = 0.02
_ROWS = Symbol("rows", 1, _MOST_ROWS)
_ORIGINS = (Origin("probe", ""),)

Measure = Callable[[], float]


@dataclass(frozen=True)
class Limits:
    operations: float  # in a microsecond
    bytes: float


def measure_limits(target: str, precision: str, load_options: Mapping[str, Any]) -> Limits:
    dtype = DType.FLOAT32 if precision in ("model", "int8") or target.startswith("cpu") else DType(precision)
    with step("Measuring the device's limits"):
        with large_gemm(target, dtype, load_options) as measure:
            operations = measure()
        with _large_copy(target, dtype, load_options) as measure:
            return Limits(operations, measure())


def large_gemm(target: str, dtype: DType, load_options: Mapping[str, Any]) -> AbstractContextManager[Measure]:
    """Builds and loads the GEMM. Each call of what it gives measures the operations in a microsecond."""
    x, y = _operands(dtype)
    (row, column), (depth,) = coordinates(y.shape), coordinates((_WIDTH,), "k")
    # Zeros would let a GPU run cooler, and so faster, than real weights do.
    weights = scalar.constant("w", np.random.default_rng(0).normal(0, 0.02, (_WIDTH, _WIDTH)).astype(dtype.numpy))
    product = Contract(y, _ORIGINS, (_WIDTH,), scalar.load(x, (row, depth)), scalar.load(weights, (column, depth)))
    return _probe(_load(product, x, target, load_options), dtype, 64, 2 * _WIDTH * _WIDTH)


def _large_copy(target: str, dtype: DType, load_options: Mapping[str, Any]) -> AbstractContextManager[Measure]:
    x, y = _operands(dtype)
    copy = Map(y, _ORIGINS, -scalar.load(x, coordinates(y.shape)))
    return _probe(_load(copy, x, target, load_options), dtype, _MOST_ROWS // 16, 2 * _WIDTH * dtype.bytes)


def _operands(dtype: DType) -> tuple[Value, Value]:
    return Value("x", dtype, (_ROWS, _WIDTH)), Value("y", dtype, (_ROWS, _WIDTH))


def _load(node: Node, x: Value, target: str, load_options: Mapping[str, Any]) -> buildsys_runtime.Model:
    graph = Graph((x,), {"y": node.output}, (node,), {_ROWS: _MOST_ROWS // 8})
    with temporary_folder() as folder:
        write_bundle(Path(folder, "probe"), [compile_graph(graph, TargetOptions(target, x.dtype))])
        return buildsys_runtime.load(Path(folder, "probe"), **{**load_options, "target": target})


@contextmanager
def _probe(model: buildsys_runtime.Model, dtype: DType, rows: int, work_a_row: int) -> Iterator[Measure]:
    """Binds enough rows, from `rows` up, for a run to be timed well."""
    line = np.random.default_rng(1).normal(size=(64, _WIDTH)).astype(dtype.numpy)
    with model, model.context() as context:
        while True:
            arrays: list[Any] = [np.tile(line, (rows // 64, 1)) for _ in "xy"]
            if not model.target.startswith("cpu"):
                arrays = [buildsys_runtime.DeviceArray(model, each) for each in arrays]
            context.bind({"x": arrays[0]}, {"y": arrays[1]})
            seconds = _best_seconds(context)
            if seconds > _ENOUGH_SECONDS or rows == _MOST_ROWS:
                break
            rows = min(_MOST_ROWS, rows * (8 if seconds < _ENOUGH_SECONDS / 8 else 2))
        yield lambda: rows * work_a_row / _best_seconds(context) / 1e6


def _best_seconds(context: buildsys_runtime.Context) -> float:
    return min(_seconds(context) for _ in range(3))


def _seconds(context: buildsys_runtime.Context) -> float:
    start = time.perf_counter()
    context.submit()
    context.wait()
    return time.perf_counter() - start
