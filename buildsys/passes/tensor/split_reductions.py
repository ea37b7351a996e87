"""Splits a reduction that would leave most of the device idle into partial results and a step that combines them.

The pieces have a fixed length, and are combined in a fixed order, so a result does not depend on the schedule.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of, strides_of, unflatten
from buildsys.ir.operations import identity_of
from buildsys.ir.scalar import Apply, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, Symbol, ceil_divide, minimum, product
from buildsys.ir.target import Concurrency
from buildsys.ir.tensor import Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.norms import squared
from buildsys.passes.tensor.rewriting import offset_of, only_symbols, remove_dead_nodes
from buildsys.passes.tensor.split_depth import split_contraction
from buildsys.recipe.options import TilingRule

# Below this many terms in all, a second launch costs more than it saves.
_FEWEST_TERMS = 1 << 16
# Along contiguous memory a task takes a piece: rows past the first length are split, into pieces of the second.
_LONG_ROW, _ROW_PIECE = 1 << 15, 1 << 13
# Across it a thread takes a piece. A longer one would lose more than 1e-5 of a variance, whose shift is one element.
_SHORTEST_PIECE, _LONGEST_PIECE, _UNROLLED = 16, 128, 8
# A contiguous run this long is read efficiently by the threads of one row.
_LONG_RUN = 128
_VECTOR_BYTES = 16
# A thread that strides further than this gains from pieces whatever the parallelism, by cache hits and by accuracy.
_LONGEST_STRIDED = 1024
_MOST_PIECES = 1 << 14  # that one step combines
# A GEMM's K is split from this length on, if it is also this many times its M and its N.
_LONG_DEPTH, _DEPTH_RATIO = 1 << 14, 32
_GEMM_TILE, _SHORTEST_DEPTH, _ENOUGH_PIECES, _FEW_OUTPUTS = 64, 1024, 16, 16


@dataclass(frozen=True)
class _Split:
    """The reduced coordinates `outer` are cut into pieces of `length`. The partial results still have `inner`."""

    outer: tuple[Symbol, ...]
    inner: tuple[Symbol, ...]
    length: int
    is_along_rows: bool
    contiguous: tuple[Symbol, ...]  # the kept coordinates that come after the pieces, as they do in the input


def split_reductions(graph: Graph, device: Concurrency | None, rules: Sequence[TilingRule]) -> Graph:
    """A GEMM that a tiling rule names stays as the rule has it."""
    if device is None:
        return graph
    splitter = _Splitter(graph, device)
    for node in graph.nodes:
        is_ruled = any(rule.matches(node.origins) for rule in rules)
        for each in _along_depth(graph, node, device) if isinstance(node, Contract) and not is_ruled else [node]:
            splitter.take(each)
    return remove_dead_nodes(replace(graph, nodes=tuple(node for nodes in splitter.nodes for node in nodes)))


def _along_depth(graph: Graph, node: Contract, device: Concurrency) -> list[Node]:
    """Splits the K of a GEMM whose result has too few tiles for the device."""
    batch, rows, columns = (graph.typical(map(extent_of, axes)) for axes in node.roles)
    depth = graph.typical(node.extents)
    if depth < max(_LONG_DEPTH, _DEPTH_RATIO * max(rows, columns)) or node.operand_type is DType.INT8:
        return [node]
    if batch * rows * columns <= _FEW_OUTPUTS:  # A tile would be nearly all padding.
        return [Reduce(node.output, node.origins, "add", node.extents, node.term)]
    tiles = batch * math.ceil(rows / _GEMM_TILE) * math.ceil(columns / _GEMM_TILE)
    wanted = min(device.tasks // tiles, depth // _SHORTEST_DEPTH)
    # Equal and aligned pieces need no test of their ends, so the operands stay plain matrices.
    even = (each for each in range(wanted, _ENOUGH_PIECES - 1, -1) if depth % (each * _UNROLLED) == 0)
    return split_contraction(node, next(even, wanted)) if wanted > 1 else [node]


def _choose(graph: Graph, node: Reduce, term: Scalar, device: Concurrency) -> _Split | None:
    typical = graph.typical
    outputs, terms = typical(node.output.shape), typical(node.extents)
    parts = scalar.walk(term)
    loads = [each for each in parts if isinstance(each, Load) and each.position is not None]
    # A check of an index would also be made past the end of the last piece.
    if outputs * terms < _FEWEST_TERMS or any(isinstance(x, Apply) and x.operation == "require" for x in parts):
        return None
    kept, reduced = only_symbols(node.axes), only_symbols(node.inner)
    largest = max(loads, key=lambda load: typical(load.value.shape), default=None)
    offset = (largest and offset_of(largest)) or 0
    if not largest or not strides_of(offset, reduced):
        return None
    # Windows that overlap, as a pool's and a convolution's do, have parallelism enough.
    if typical(largest.value.shape) < outputs * terms and outputs > _FEW_OUTPUTS:
        return None
    lines = {axis: strides_of(offset, [axis]) for axis in kept + reduced}
    stride = {axis: abs(typical(line[0])) if line else 0 for axis, line in lines.items()}
    reduced = tuple(sorted(reduced, key=lambda axis: -stride[axis]))
    run, inner = 1, list[Symbol]()
    for axis in reversed(reduced):
        if stride[axis] == run:
            run, inner = run * typical([extent_of(axis)]), [axis, *inner]
    if run >= min(_LONG_RUN, terms):
        is_idle = outputs < device.tasks and terms > _LONG_ROW
        return _Split(reduced, (), _ROW_PIECE, True, ()) if is_idle else None
    outer = tuple(axis for axis in reduced if axis not in inner)
    threads, steps = outputs * run * largest.value.dtype.bytes // _VECTOR_BYTES, terms // run
    # Short runs, such as a group norm's channels, are left to one task while that can hold its row on the chip.
    if (
        terms <= _ROW_PIECE if inner else 2 * threads >= device.threads and steps <= _LONGEST_STRIDED
    ) or steps <= 4 * _SHORTEST_PIECE:
        return None
    vectors = outputs * terms * largest.value.dtype.bytes // _VECTOR_BYTES
    wanted = 2 ** round(math.log2(max(1, vectors // device.threads)))
    contiguous = tuple(axis for axis in kept if 0 < stride[axis] < stride[outer[-1]])
    return _Split(outer, tuple(inner), min(max(wanted, _SHORTEST_PIECE), _LONGEST_PIECE), False, contiguous)


def _key(partial: Reduce) -> tuple[object, ...]:
    return partial.combiner, partial.output.shape, partial.extents, partial.body


class _Splitter:
    def __init__(self, graph: Graph, device: Concurrency) -> None:
        self.graph, self.device = graph, device
        # Partial results of one tensor are listed together, so that one kernel can compute them all.
        self.nodes: list[list[Node]] = []
        self.partials: dict[tuple[object, ...], list[Node]] = {}

    def take(self, node: Node) -> None:
        if not isinstance(node, Reduce) or node.body.dtype is DType.BOOL:
            self.nodes.append([node])
            return
        term, centre = self._deviation(node) or (node.body, None)
        split = _choose(self.graph, node, term, self.device)
        if split is None:
            self.nodes.append([node])
            return
        pieces = _Pieces(node, split)
        summing = pieces.partial("partial", node.combiner, pieces.moved(term))
        if centre is not None and _key(summing) not in self.partials:
            # The centre is not the mean, so no pass is saved, and sums of x would lose what `x - centre` keeps.
            off, centre = pieces.moved(term - centre), None
            summing = pieces.partial("partial", "add", off * off)
        key = _key(summing)
        if key not in self.partials:
            self.partials[key] = [summing]
            self.nodes.append(self.partials[key])
        totals = self.partials[key][0].output
        body = pieces.read(totals)
        if centre is not None:
            # The parallel form of a variance: each piece's own, and that of the pieces' means.
            self.partials[key] += (spreads := pieces.spreads(pieces.moved(term), totals))
            count = pieces.count(pieces.combined_piece, term.dtype)
            body = pieces.read(spreads[-1].output) + (off := body - centre * count) * off / count
        combining = replace(node, extents=pieces.combined_extents, body=body)
        outputs, terms = (self.graph.typical(each) for each in (node.output.shape, combining.extents))
        is_shared = self.device.is_gpu and outputs < self.device.threads and terms > _SHORTEST_PIECE
        if terms > _MOST_PIECES and _choose(self.graph, combining, body, self.device):
            self.take(combining)
        elif only_symbols(combining.inner):
            self.nodes.append([replace(combining, split_step="combine") if is_shared else combining])
        else:
            self.nodes.append([Map(node.output, node.origins, body)])

    def _deviation(self, node: Reduce) -> tuple[Scalar, Scalar] | None:
        """`(x, centre)` if it sums the squares of `x - centre`. Split as such, it would need a second pass over x."""
        base = squared(self.graph, node.body) if node.combiner == "add" and node.body.dtype.is_float else None
        if isinstance(base, Load) and (position := base.position) is not None:
            producer = self.graph.producers.get(base.value)
            is_free = isinstance(producer, Map) and not self.graph.cuts.separate(producer, node)
            base = producer.element(position) if isinstance(producer, Map) and is_free else None
        if isinstance(base, Apply) and base.operation == "sub" and base.operands[1].symbols.isdisjoint(node.inner):
            return base.operands[0], base.operands[1]
        return None


class _Pieces:
    """The coordinates of the two steps of one split reduction."""

    def __init__(self, node: Reduce, split: _Split) -> None:
        self.node, self.split = node, split
        self.total = product(map(extent_of, split.outer))
        pieces = ceil_divide(self.total, split.length)
        self.before = tuple(axis for axis in only_symbols(node.axes) if axis not in split.contiguous)
        after = split.contiguous + split.inner
        self.shape = (*map(extent_of, self.before), pieces, *map(extent_of, after))
        self.extents = (split.length,) if split.is_along_rows else (split.length // _UNROLLED, _UNROLLED)
        self.axes, self.steps = coordinates(self.shape), coordinates(self.extents, "k")
        self.piece = self.axes[len(self.before)]
        self.position = (
            self.piece * split.length + self.steps[0] * (split.length // self.extents[0]) + sum(self.steps[1:])
        )
        self.mapping = bind(self.before + after, (*self.axes[: len(self.before)], *self.axes[len(self.before) + 1 :]))
        self.mapping |= bind(split.outer, unflatten(self.position, [extent_of(axis) for axis in split.outer]))
        self.combined_extents: Shape = (pieces, *map(extent_of, split.inner))
        self.combined_piece, *self.combined_inner = coordinates(self.combined_extents, "k")

    def moved(self, term: Scalar) -> Scalar:
        return scalar.substitute(term, self.mapping)

    def partial(self, name: str, combiner: str, term: Scalar) -> Reduce:
        body = scalar.select(scalar.holds(self.total - 1 - self.position), term, identity_of(combiner, term.dtype))
        return Reduce(self._value(name, term.dtype), self.node.origins, combiner, self.extents, body, "partial")

    def read(self, value: Value) -> Scalar:
        return scalar.load(value, (*self.before, self.combined_piece, *self.split.contiguous, *self.combined_inner))

    def count(self, piece: Index, dtype: DType) -> Scalar:
        return scalar.cast(scalar.integer(minimum(self.total - piece * self.split.length, self.split.length)), dtype)

    def spreads(self, term: Scalar, totals: Value) -> list[Node]:
        """The last node has each piece's sum of squares about its own mean."""
        total, count = scalar.load(totals, self.axes), self.count(self.piece, term.dtype)
        if self.split.is_along_rows:
            return [self.partial("spread", "add", (off := term - total / count) * off)]
        # A thread cannot keep its piece for a second sweep. Any element of it is near enough to the mean to shift by.
        first = scalar.substitute(term, bind(self.steps, [0] * len(self.steps)))
        shifted = self.partial("shifted", "add", (off := term - first) * off)
        body = scalar.load(shifted.output, self.axes) - (off := total - first * count) * off / count
        return [shifted, Map(self._value("spread", term.dtype), self.node.origins, scalar.apply("max", body, 0))]

    def _value(self, name: str, dtype: DType) -> Value:
        return Value(f"{self.node.output.name}.{name}", dtype, self.shape)
