"""Finds a row's leaf in small trees without walking them, as QuickScorer does (Lucchese et al., 2015).

A node that sends the row right rules out the leaves on its left, which are bits of a word. The first leaf that no node
rules out is the row's. Features are compared as integer keys, which no lower precision rounds. Each feature has two
keys, with NaN as the least and as the greatest.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from buildsys.frontend.builder import Builder
from buildsys.frontend.operators.reductions import is_nan
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Scalar, Value, apply, bitcast, cast, literal, load, select
from buildsys.ir.symbolic import Index, Shape

MOST_LEAVES = 64
_LARGEST_TABLE = 32 << 20  # bytes
_MOST_LOOKUPS = 512
_MAGNITUDE = 0x7FFFFFFF


def in_order(floats: Array) -> Array:
    """The key of each float32."""
    bits = floats.view(np.int32).astype(np.int64)
    return np.where(bits < 0, -(bits & _MAGNITUDE), bits)


class LeafMasks:
    """`nodes` is [tree, node, 3]: the number of a key, its last value that goes left, and the leaves on the left.

    `leaves` is [tree, bit], and has what the methods give for each.
    """

    def __init__(self, graph: Builder, nodes: Array, leaves: Array) -> None:
        self.graph, self.trees, self.leaves = graph, len(nodes), graph.constant(leaves)
        used, numbers = np.unique(nodes[..., 0], return_inverse=True)
        self.used, self.count = graph.constant(used), len(used)
        self.numbers, self.limits = numbers.reshape(nodes.shape[:2]).astype(np.int32), nodes[..., 1].astype(np.int32)
        self.masks = nodes[..., 2].astype(np.int32 if leaves.shape[1] <= 32 else np.int64)
        self.steps = [np.unique(self.limits[self.numbers == number]) for number in range(self.count)]

    @property
    def has_small_table(self) -> bool:
        rows = sum(map(len, self.steps)) + self.count
        return self.count <= _MOST_LOOKUPS and rows * self.trees * self.masks.itemsize <= _LARGEST_TABLE

    def by_testing(self, x: Value) -> Value:
        """[tree, row]. Every node is tested; rows fill the vectors, so nothing is gathered."""
        graph, rows = self.graph, x.shape[0]
        tables = [graph.constant(each.T.copy()) for each in (self.numbers, self.limits, self.masks)]
        keys = graph.map((self.count, rows), lambda at: self._key(x, at[1], at[0]))

        def ruled_out(at: Shape, inner: Shape) -> Scalar:
            number, limit, mask = (load(table, (*inner, at[0])) for table in tables)
            return select(apply("less", limit, load(keys, (number, at[1]))), mask, 0)

        return self._first_left(graph.reduce("or", (self.trees, rows), tables[0].shape[:1], ruled_out), 0)

    def by_looking_up(self, x: Value) -> Value:
        """[row, tree]. A key's rank among its limits picks what all of its nodes rule out; trees fill the vectors."""
        graph, rows, (steps, starts, table) = self.graph, x.shape[0], self._table
        keys = graph.map((rows, self.count), lambda at: self._key(x, *at))

        def is_passed(at: Shape, inner: Shape) -> Scalar:
            return cast(apply("less", load(steps, (at[1], *inner)), load(keys, at)), DType.INT32)

        def ruled_out(at: Shape, inner: Shape) -> Scalar:
            return load(table, (load(starts, inner) + load(ranks, (at[0], *inner)), at[1]))

        ranks = graph.reduce("add", keys.shape, steps.shape[1:], is_passed)
        return self._first_left(graph.reduce("or", (rows, self.trees), [self.count], ruled_out), 1)

    @cached_property
    def _table(self) -> list[Value]:
        padded, parts = np.full((self.count, max(map(len, self.steps))), _MAGNITUDE, np.int32), []
        for number, steps in enumerate(self.steps):
            padded[number, : len(steps)], own = steps, self.numbers == number
            part = np.zeros((len(steps) + 1, self.trees), self.masks.dtype)
            np.bitwise_or.at(part, (np.searchsorted(steps, self.limits[own]) + 1, own.nonzero()[0]), self.masks[own])
            parts.append(np.bitwise_or.accumulate(part))
        starts = np.cumsum([0, *map(len, parts[:-1])], dtype=np.int32)
        return [self.graph.constant(each) for each in (padded, starts, np.concatenate(parts))]

    def _key(self, x: Value, row: Index, number: Index) -> Scalar:
        which = load(self.used, [number])
        value = load(x, (row, which / 2))
        bits = bitcast(value, DType.INT32)
        extreme = select(apply("equal", apply("and", which, 1), 0), literal(-_MAGNITUDE, DType.INT32), _MAGNITUDE)
        return select(is_nan(value), extreme, select(apply("less", bits, 0), -apply("and", bits, _MAGNITUDE), bits))

    def _first_left(self, ruled_out: Value, tree_axis: int) -> Value:
        """The position of the lowest clear bit is the exponent of that bit alone, as a float."""

        def leaf(at: Shape) -> Scalar:
            word = load(ruled_out, at)
            alone = bitcast(cast(apply("and", apply("xor", word, -1), word + 1), DType.FLOAT32), DType.INT32)
            return load(self.leaves, (at[tree_axis], apply("and", apply("shift_right", alone, 23), 0xFF) - 127))

        return self.graph.map(ruled_out.shape, leaf)
