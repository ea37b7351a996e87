"""The numeric operators of ai.onnx.ml that prepare features and look labels up."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, Function, operator
from buildsys.frontend.operators.gathers import checked_index
from buildsys.frontend.operators.movement import concatenate
from buildsys.frontend.operators.reductions import is_nan, reduce_over
from buildsys.frontend.operators.sorting import last_where
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, integer, literal, load, require, select
from buildsys.ir.symbolic import Shape, product


def ml(*names: str) -> Callable[[Function], Function]:
    return operator(*(f"ai.onnx.ml.{name}" for name in names))


def as_rows(graph: Builder, x: Value) -> Value:
    """[rows, features]; a vector is one row."""
    expect(len(x.shape) in (1, 2), "its input must have 1 or 2 axes")
    return x if len(x.shape) == 2 else graph.reshape(x, (1, *x.shape))


def _per_feature(graph: Builder, numbers: Any, x: Value) -> Value:
    table = graph.constant(np.asarray(numbers, x.dtype.numpy))
    graph.broadcast_to(table, x.shape, "the values for each feature")
    return table


@ml("Scaler")
def scaler(graph: Builder, call: Call) -> Value:
    x = call[0] if call[0].dtype.is_float else graph.convert(call[0], DType.FLOAT32)
    tables = (_per_feature(graph, call.need(name), x) for name in ("offset", "scale"))
    return graph.elementwise(lambda each, offset, scale: cast((each - offset) * scale, DType.FLOAT32), x, *tables)


@ml("Normalizer")
def normalizer(graph: Builder, call: Call) -> Value:
    x, norm = graph.convert(call[0], DType.FLOAT32), call.choice("norm", "MAX", "L1", "L2")
    terms = graph.elementwise(lambda each: {"MAX": each, "L1": apply("abs", each), "L2": each * each}[norm], x)
    sizes = reduce_over(graph, "max" if norm == "MAX" else "add", terms, [len(x.shape) - 1])

    def divided(each: Scalar, size: Scalar) -> Scalar:
        return select(apply("equal", size, 0), each, each / (apply("sqrt", size) if norm == "L2" else size))

    return graph.elementwise(divided, x, sizes)


@ml("Binarizer")
def binarizer(graph: Builder, call: Call) -> Value:
    expect(call[0].dtype.is_float, "its input must be floats")
    return graph.elementwise(lambda x: cast(apply("less", call.get("threshold"), x), x.dtype), call[0])


@ml("Imputer")
def imputer(graph: Builder, call: Call) -> Value:
    x, kind = call[0], "float" if call[0].dtype.is_float else "int64"
    missing, table = call.get(f"replaced_value_{kind}"), _per_feature(graph, call.need(f"imputed_value_{kind}s"), x)
    return graph.elementwise(
        lambda each, new: select(is_nan(each) if np.isnan(missing) else apply("equal", each, missing), new, each),
        x,
        table,
    )


@ml("ArrayFeatureExtractor")
def extract_features(graph: Builder, call: Call) -> Value:
    x, indices = as_rows(graph, call[0]) if len(call[0].shape) < 2 else call[0], graph.reshape(call[1], [call[1].size])
    shape = (*x.shape[:-1], indices.size)
    return graph.view(x, shape, lambda at: (*at[:-1], checked_index(graph, indices, at[-1:], x.shape[-1])))


@ml("FeatureVectorizer")
def join_features(graph: Builder, call: Call) -> Value:
    """Each input is cut, or padded with zeros, to its stated width."""
    parts = []
    for x, width in zip(call.values, call.need("inputdimensions"), strict=True):
        rows = graph.reshape(x, (x.shape[0], product(x.shape[1:])) if len(x.shape) > 1 else (1, x.size))
        parts.append(graph.view(graph.convert(rows, DType.FLOAT32), (rows.shape[0], width), lambda at: at))
    return concatenate(graph, parts, 1)


def _positions_in(graph: Builder, x: Value, keys: Any, matches_nan: bool = False) -> Value:
    """For each element, the position of the last key that equals it, or -1."""
    keys = np.asarray(keys, x.dtype.numpy).reshape(-1)
    order = np.argsort(keys, kind="stable")
    table, places = graph.constant(keys[order]), graph.constant(order)
    of_nan = int(order[-1]) if matches_nan and keys.size and keys[order[-1]] != keys[order[-1]] else -1

    def position(each: Scalar) -> Scalar:
        def compared(test: str) -> Callable[[Scalar], Scalar]:
            return lambda number: apply(test, load(table, [number]), each)

        found = last_where(compared("less_equal"), integer(0), integer(keys.size - 1), keys.size)
        otherwise = select(is_nan(each), integer(of_nan), -1)
        return select(compared("equal")(found), load(places, [found]), otherwise)

    expect(keys.size, "it has no keys")
    return graph.elementwise(position, x)


def _numbers(call: Call, stem: str) -> Any:
    for suffix, dtype in (("tensor", None), ("int64s", np.int64), ("floats", np.float32)):
        if (given := call.get(f"{stem}_{suffix}")) is not None:
            return np.asarray(given, dtype)
    raise Refusal(f"its {stem} are strings, and only numbers are supported")


@ml("LabelEncoder")
def encode_labels(graph: Builder, call: Call) -> Value:
    positions, values = _positions_in(graph, call[0], _numbers(call, "keys"), call.opset >= 4), _numbers(call, "values")
    call.accept("default_string", "default_float", "default_int64")
    default = call.get("default_tensor", call.get("default_float" if values.dtype.kind == "f" else "default_int64"))
    table = graph.constant(np.append(np.asarray(default, values.dtype), values))
    return graph.view(table, positions.shape, lambda at: [load(positions, at) + 1])


@ml("OneHotEncoder")
def encode_one_hot(graph: Builder, call: Call) -> Value:
    categories = _numbers(call, "cats")
    positions = _positions_in(graph, graph.convert(call[0], DType.INT64), categories)

    def element(at: Shape) -> Scalar:
        position = load(positions, at[:-1])
        position = position if call.get("zeros") else require(position, apply("less_equal", 0, position))
        return select(apply("equal", position, integer(at[-1])), literal(1, DType.FLOAT32), 0)

    return graph.map((*positions.shape, categories.size), element)


@ml("ZipMap")
def zip_map(graph: Builder, call: Call) -> Value:
    """Bundles have no maps. This is their values, a column for each label."""
    call.accept("classlabels_int64s", "classlabels_strings")
    return as_rows(graph, call[0])
