"""Recognises the expression of a quantised weight, reads its matrix out, and writes such expressions."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, extent_of
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Apply, Literal, Load, Scalar
from buildsys.ir.symbolic import Index, Shape, coordinate
from buildsys.ir.tensor import Contract, Map, Node
from buildsys.ir.weight_formats import BLOCKS, WEIGHT_FORMATS, QuantisedMatrix, WeightFormat, in_fewest_bits
from buildsys.passes.tensor.rewriting import evaluate_over, is_constant, static_extents


class Parts(NamedTuple):
    """Of `(field - zero) * scale`. With a `codebook`, the field is an index into its codes."""

    field: Scalar
    zero: Scalar
    scale: Scalar
    codebook: WeightFormat | None = None

    @property
    def is_fp8(self) -> bool:
        return self.codebook is WEIGHT_FORMATS["fp8"]


class Embedding(NamedTuple):
    """A map that gathers the `picked` rows of a table, whose elements are `body` over `axes`."""

    body: Scalar
    axes: tuple[Index, Index]
    picked: Scalar


def is_quantised(node: Contract) -> bool:
    """Whether its weights are a file's, which no pass may round or turn into floats."""
    return len(node.inner) == 1 and block_of(node.weights, node.inner[0]) is not None


def is_quantised_embedding(node: Node) -> bool:
    found = as_embedding(node)
    return found is not None and block_of(found.body, found.axes[1]) is not None


def as_embedding(node: Node) -> Embedding | None:
    if type(node) is not Map or not node.axes or not node.output.dtype.is_float:
        return None
    varying = (load for load in node.loads if load.children and len(load.indices) == 2)
    load = next((each for each in varying if each.indices[0] is each.children[0]), None)
    if load is None or not isinstance(load.value.shape[0], int):
        return None
    index, row = load.children[0], coordinate("table_row", load.value.shape[0])
    body = scalar.rewrite(node.body, lambda part: scalar.integer(row) if part is index else part)
    return Embedding(body, (row, node.axes[-1]), index) if body.symbols <= {row, node.axes[-1]} else None


def quantised_matrix(weight: Scalar, batch: Shape, columns: Shape, step: Index) -> QuantisedMatrix | None:
    parts, block = parts_of(weight), block_of(weight, step)
    if not parts or not block:
        return None
    shape = [math.prod(static_extents(axes) or ()) for axes in (batch, columns, (step,))]
    number = coordinate("block", shape[2] // block)
    zeros, scales = (
        evaluate_over(scalar.substitute(each, bind([step], [number * block])), (*batch, *columns, number))
        .reshape(*shape[:2], -1)
        .astype(np.float32)
        for each in (parts.zero, parts.scale)
    )
    fields = evaluate_over(parts.field, (*batch, *columns, step)).reshape(shape)
    if parts.codebook:
        return QuantisedMatrix(replace(parts.codebook, block=block), fields.astype(np.uint8), scales, None)
    return in_fewest_bits(fields, zeros, scales, block)


def quantised_weights(node: Contract) -> QuantisedMatrix | None:
    """Of a GEMM with no batch, whose last axis is its columns."""
    return quantised_matrix(node.right, (), node.axes[-1:], node.inner[0]) if is_quantised(node) else None


def unpacked(name: str, matrix: QuantisedMatrix, column: Scalar, step: Scalar) -> Scalar:
    """One weight, from tables with an element for each field and block."""
    form = matrix.format

    def load(part: str, table: Array, along: Scalar) -> Scalar:
        return scalar.load(scalar.constant(f"{name}.{part}", table[0]), (column, along))

    field = load("fields", matrix.fields, step)
    if form.codes:
        field = scalar.load(scalar.constant(form.name, np.array(form.codes, np.float32)), [field])
    zero = scalar.literal(0 if form.zero_type else form.zero_point, DType.FLOAT32)
    zero = zero if matrix.zeros is None else scalar.cast(load("zeros", matrix.zeros, step / form.block), DType.FLOAT32)
    return (scalar.cast(field, DType.FLOAT32) - zero) * load("scales", matrix.scales, step / form.block)


def _is(part: Scalar, operation: str) -> bool:
    return isinstance(part, Apply) and part.operation == operation


def _is_zero(zero: Scalar) -> bool:
    axes = tuple(sorted(zero.symbols, key=str))
    return is_constant(zero) and not evaluate_over(zero, axes).any()


def _uncast(part: Scalar) -> Scalar:
    """Without the conversions to floats."""
    return _uncast(part.children[0]) if _is(part, "cast") and part.dtype.is_float else part


def parts_of(weight: Scalar) -> Parts | None:
    if not _is(weight := _uncast(weight), "mul") or weight.dtype is not DType.FLOAT32:
        return None
    centred, scale = _uncast(weight.children[0]), weight.children[1]
    if isinstance(scale, Literal) and (inner := parts_of(centred)):
        return inner._replace(scale=inner.scale * scale)
    # In a narrow or unsigned integer type the difference may wrap, so there it is the field as a whole.
    has_zero = _is(centred, "sub") and (centred.dtype.is_float or centred.dtype in (DType.INT32, DType.INT64))
    field, zero = centred.children if has_zero else (centred, scalar.literal(0, DType.FLOAT32))
    if (field := _uncast(field)).dtype.is_integer:
        return Parts(field, zero, scale) if scalar.loads(field) else None
    if isinstance(field, Load) and field.children and len(field.indices) == 1 and _is_zero(zero):
        codes = np.zeros(0) if field.value.data is None else field.value.data
        known = (
            each
            for each in WEIGHT_FORMATS.values()
            if np.array_equal(np.array(each.codes, np.float32), codes, equal_nan=True)
        )
        return next((Parts(field.children[0], zero, scale, each) for each in known if each.codes), None)
    return None


def block_of(weight: Scalar, step: Index) -> int | None:
    """The longest run of K over which a quantised weight's scale and zero point stay the same."""
    parts, depth = parts_of(weight), extent_of(step)
    if not parts or not is_constant(weight) or not isinstance(depth, int) or not depth or len(weight.symbols) < 2:
        return None
    for block in (each for each in BLOCKS if depth % each == 0):
        within = coordinate("within", block)
        mapping = bind([step], [coordinate("block", depth // block) * block + within])
        if all(within not in scalar.substitute(each, mapping).symbols for each in (parts.zero, parts.scale)):
            return block
    return None
