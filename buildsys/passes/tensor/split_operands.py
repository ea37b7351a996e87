"""Puts float32 GEMMs on fp16 tensor cores, at float32's accuracy.

Each operand is the sum of two fp16 terms, which hold 22 of its 24 bits. Three of their four products matter, and they
become one GEMM of three times the K. A power of two brings each row of the input, and each column of the weights, into
fp16's range. A row's elements must not lie too far apart for that, so it is done only where a norm has bounded them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.scalar import Load, Value
from buildsys.ir.tensor import Contract, Graph, Map, Node
from buildsys.passes.tensor.dequantisation import is_quantised
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.rewriting import Rewriter, evaluate_over, row_absmax, static_extents
from buildsys.passes.tensor.sensitivity import find_sensitive
from buildsys.passes.tensor.weights import has_weights
from buildsys.recipe.options import TilingRule

# With fewer rows a GEMM waits for its weights, which splitting makes larger; with fewer columns, for its input.
_FEWEST_ROWS, _FEWEST_COLUMNS = 256, 128
# Tensor cores truncate as they accumulate, which past this K would cost more than 1e-5.
_SMALLEST_K, _LARGEST_K = 128, 4096
_K_MULTIPLE = 16
_LEAST_SCALED = 2.0**13  # of a row's largest element
_SMALLEST_ROW, _EXPONENT_BITS = 2.0**-100, 0x7F800000
# Scaled so, two terms resolve 2^-39 of it. That is float32's precision for typical values this far below it.
_LOOSEST_BOUND = 2.0**15
_REASON = "multiplied as pairs of fp16 terms, which keep float32's accuracy"


def split_operands(graph: Graph, rules: Sequence[TilingRule]) -> Graph:
    """A GEMM that a tiling rule names keeps the template that the rule was written for."""
    ranges = cache(lambda: Ranges(graph))
    sensitive = cache(lambda: find_sensitive(graph, ranges()).operands)
    rewriter, notes, fitting = Rewriter(graph), dict(graph.narrowing.kept_wide), set(graph.narrowing.fitting)
    for node in graph.nodes:
        nodes = [node]
        if isinstance(node, Contract) and _is_large(node, graph) and not any(r.matches(node.origins) for r in rules):
            found = ranges().of(node.left)
            is_bounded = 1e-20 < found.magnitude <= min(found.typical * _LOOSEST_BOUND, 1e20)
            if is_bounded and node.output not in sensitive() and math.isfinite(ranges().of(node.right).magnitude):
                nodes = _split(node)
                notes[node.output] = _REASON
                fitting.update(each.output for each in nodes if each.output.dtype is DType.FLOAT16)
        rewriter.nodes += nodes
    return replace(rewriter.finish(), narrowing=replace(graph.narrowing, kept_wide=notes, fitting=frozenset(fitting)))


def _is_large(node: Contract, graph: Graph) -> bool:
    batch, rows, columns = node.roles
    is_plain = isinstance(node.left, Load) and len(node.inner) == 1 and not batch and columns == node.axes[-1:]
    if not is_plain or node.operand_type is not DType.FLOAT32 or node.is_tf32 or not has_weights(node):
        return False
    if is_quantised(node):
        return False
    k, width = static_extents(node.inner + columns) or (0, 0)
    is_tall = graph.typical(map(extent_of, rows)) >= _FEWEST_ROWS
    return is_tall and width >= _FEWEST_COLUMNS and _SMALLEST_K <= k <= _LARGEST_K and k % _K_MULTIPLE == 0


def _split(node: Contract) -> list[Node]:
    """The two small products come first along K, while the accumulator is still small enough to keep their bits."""
    name, (k,), rows = node.output.name, node.extents, node.roles[1]
    shape = tuple(map(extent_of, rows))
    absmax = row_absmax(node, rows, f"{name}.largest")
    largest, units = absmax.output, Value(f"{name}.units", DType.FLOAT32, shape)
    at = coordinates(shape)
    bits = scalar.bitcast(scalar.apply("max", scalar.load(largest, at), _SMALLEST_ROW), DType.INT32)
    power = scalar.bitcast(scalar.apply("and", bits, _EXPONENT_BITS), DType.FLOAT32)
    scaling = [
        absmax,
        Map(units, node.origins, power * (1 / _LEAST_SCALED)),
    ]

    terms = Value(f"{name}.terms", DType.FLOAT16, (*shape, 3 * k))
    *row, place = coordinates(terms.shape)
    x = scalar.substitute(node.left, bind(rows + node.inner, (*row, place % k))) * (1 / scalar.load(units, row))
    splitting = Map(
        terms, node.origins, scalar.select(scalar.holds(k - 1 - place), x - scalar.cast(x, DType.FLOAT16), x)
    )

    weights = evaluate_over(node.right, node.axes[-1:] + node.inner)
    exponents = np.clip(14 - np.frexp(np.abs(weights).max(1))[1], -50, 50)
    scaled = np.ldexp(weights.astype(np.float32), exponents[:, None])
    high = scaled.astype(np.float16)
    table = scalar.constant(f"{name}.weight_terms", np.concatenate([high, (scaled - high).astype(np.float16), high], 1))

    sums, (step,) = Value(f"{name}.scaled", DType.FLOAT32, node.output.shape), coordinates((3 * k,), "k")
    left, right = scalar.load(terms, (*rows, step)), scalar.load(table, (node.axes[-1], step))
    factors = scalar.constant(f"{name}.factors", np.ldexp(np.float32(1), -exponents))
    result = scalar.load(sums, node.axes) * scalar.load(factors, node.axes[-1:]) * scalar.load(units, rows)
    return [
        *scaling,
        splitting,
        Contract(sums, node.origins, (3 * k,), left, right, DType.FLOAT16),
        Map(node.output, node.origins, result),
    ]
