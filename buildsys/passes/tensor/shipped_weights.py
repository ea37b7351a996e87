"""Keeps the weights of a quantised file as the file has them: integers, with a scale and a zero point for each block.

A GEMM or an embedding takes the dequantisation into its own expression, where it is not folded into floats.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Apply, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, coordinate
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.ir.weight_formats import BLOCKS, WEIGHT_FORMATS, QuantisedMatrix, WeightFormat
from buildsys.passes.tensor.rewriting import Rewriter, evaluate_over, is_constant, static_extents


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


def keep_quantised_weights(graph: Graph) -> Graph:
    rewriter, constants = Rewriter(graph), dict[Value, Map]()
    from_integers: set[Value] = set()  # those of the constants that may be dequantised

    def inlined(expression: Scalar) -> Scalar:
        def element(part: Scalar) -> Scalar:
            if isinstance(part, Load) and part.value in constants and part.position is not None:
                return scalar.cast(inlined(constants[part.value].element(part.position)), part.value.dtype)
            return part

        return scalar.rewrite(expression, element)

    for node in graph.nodes:
        if isinstance(node, Map) and all(each.data is not None or each in constants for each in node.inputs):
            constants[node.output] = node
            if any(each in from_integers or not each.dtype.is_float for each in node.inputs):
                from_integers.add(node.output)
        elif isinstance(node, Contract) and len(node.inner) == 1 and node.terms is None:
            if not from_integers.isdisjoint(node.inputs):
                right = inlined(node.right)
                node = replace(node, right=right) if _block_of(right, node.inner[0]) else node
        elif _picks_matrices(node) and isinstance(node, Map) and isinstance(node.body, Load):
            (pick,), table = node.body.children, node.body.value
            (number,) = coordinates(table.shape[:1], "matrix")
            weight = inlined(scalar.load(table, (number, *node.body.indices[1:]))) if table in from_integers else None
            if weight and _block_of(weight, node.axes[-1]):
                picked = scalar.rewrite(weight, partial(_picking, number, pick))
                # Behind a transpose or a reshape, the matrix's number is not each table's first index.
                node = node if number in picked.symbols else Map(node.output, node.origins, picked)
        elif (found := as_embedding(node)) and not from_integers.isdisjoint(node.inputs):
            row, step = found.axes
            if matrix := quantised_matrix(inlined(found.body), (), (row,), step):
                place = (found.picked, scalar.integer(step))
                node = Map(node.output, node.origins, unpacked(node.output.name, matrix, *place))
        rewriter.nodes.append(node)
    return rewriter.finish()


def _picks_matrices(node: Node) -> bool:
    """As a mixture of experts does."""
    load = node.bodies[0] if type(node) is Map else None
    return isinstance(load, Load) and len(load.indices) == 3 and load.children == load.indices[:1]


def _picking(matrix: Index, pick: Scalar, part: Scalar) -> Scalar:
    return (
        scalar.load(part.value, (pick, *part.indices[1:]))
        if isinstance(part, Load) and part.indices[:1] == (matrix,)
        else part
    )


def is_quantised(node: Contract) -> bool:
    """Whether its weights are a file's, which no pass may round or turn into floats."""
    return len(node.inner) == 1 and _block_of(node.weights, node.inner[0]) is not None


def is_quantised_embedding(node: Node) -> bool:
    found = as_embedding(node)
    return found is not None and _block_of(found.body, found.axes[1]) is not None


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
    parts, block = parts_of(weight), _block_of(weight, step)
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
    return _of_integers(fields, zeros, scales, block)


def quantised_weights(node: Contract) -> QuantisedMatrix | None:
    """Of a GEMM with no batch, whose last axis is its columns."""
    return quantised_matrix(node.right, (), node.axes[-1:], node.inner[0]) if is_quantised(node) else None


def kind_of(matrix: QuantisedMatrix) -> tuple[str, int]:
    """Matrices of one kind can be joined."""
    return matrix.format.name, matrix.format.block


def joined(matrices: Sequence[QuantisedMatrix], is_interleaved: bool = False) -> QuantisedMatrix:
    """With one's columns after another's, or with a column of each in turn."""

    def join(tables: list[Array]) -> Array:
        return np.concatenate(tables, 2 if is_interleaved else 1).reshape(1, -1, tables[0].shape[2])

    zeros = [np.full(x.scales.shape, x.format.zero_point) if x.zeros is None else x.zeros for x in matrices]
    fields, scales = join([each.fields for each in matrices]), join([each.scales for each in matrices])
    return _with_zeros(matrices[0].format, fields, scales, join(zeros))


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


def _of_integers(fields: Array, zeros: Array, scales: Array, block: int) -> QuantisedMatrix | None:
    """In the fewest bits that hold them. Signed ones are shifted, along with their zero points."""
    low, high = int(fields.min()), int(fields.max())
    for bits in (2, 4, 8):
        shift = 2 ** (bits - 1) if low < 0 else 0
        if low + shift >= 0 and high + shift < 2**bits:
            form = replace(WEIGHT_FORMATS[f"int{bits}"], block=block)
            return _with_zeros(form, fields.astype(np.uint8) + np.uint8(shift), scales, zeros + shift)
    return None


def _with_zeros(form: WeightFormat, fields: Array, scales: Array, zeros: Array) -> QuantisedMatrix:
    is_field = np.array_equal(zeros, np.clip(np.rint(zeros), 0, 2**form.bits - 1))
    if is_field and zeros.min() == zeros.max():
        return QuantisedMatrix(replace(form, zero_point=int(zeros.min())), fields, scales, None)
    dtype = DType.UINT8 if is_field else DType.FLOAT32
    return QuantisedMatrix(replace(form, zero_point=dtype), fields, scales, zeros.astype(dtype.numpy))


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


def _block_of(weight: Scalar, step: Index) -> int | None:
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
