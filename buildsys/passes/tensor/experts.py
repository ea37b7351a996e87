"""Turns products with matrices that the data picks, as in a mixture of experts, into grouped GEMMs.

A *pair* is a token and one expert that it chose. Pairs are sorted by expert into blocks of equally many rows, and each
expert's last block is padded with zeros. A block is then one batch of a GEMM, with its expert's weights. What lies
between an expert's layers is computed in that order too, so tokens are gathered once, and their results once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from buildsys.frontend.operators.sorting import last_where
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, coordinates_in, flatten, unflatten
from buildsys.ir.interning import postorder
from buildsys.ir.scalar import Load, Scalar, Value, apply, cast, holds, integer, load, select
from buildsys.ir.symbolic import (
    Index,
    Shape,
    Symbol,
    bounds,
    ceil_divide,
    coordinate,
    maximum,
    minimum,
    product,
    substitute,
    symbols,
)
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, GroupedContract, Map, Node, Reduce
from buildsys.passes.tensor.dequantisation import parts_of
from buildsys.passes.tensor.rewriting import Rewriter, safe_position

_MOST_EXPERTS = 1024  # Sorting takes time in proportion to their number.
_WORD = 32
_MATRIX = Symbol("matrix")
_GPU_ROWS, _CPU_ROWS, _CPU_STRIP = 128, 96, 6


@dataclass(frozen=True)
class _Product:
    """A contraction's first `rank` axes count the pairs, and one of the others the columns of `weights`."""

    rank: int
    tokens: Scalar
    weights: Scalar
    pick: Scalar
    experts: int


def group_experts(graph: Graph, target: Target) -> Graph:
    rewriter, routings = Rewriter(graph), dict[tuple[Scalar, Index, int], _Routing]()
    for node in graph.nodes:
        found = _as_product(node, graph) if type(node) is Contract else None
        if found is None or not isinstance(node, Contract):
            rewriter.nodes.append(node)
            continue
        count = product(node.output.shape[: found.rank])
        pick = scalar.substitute(found.pick, _by_pair(node, found.rank))
        key = (pick, count, found.experts)
        if key not in routings:
            routings[key] = _Routing(graph, rewriter.nodes, node, *key, target)
        routings[key].multiply(node, found)
    return rewriter.finish()


def _as_product(node: Contract, graph: Graph) -> _Product | None:
    for tokens, other in (node.bodies, node.bodies[::-1]):
        weights = _through_moves(other, graph)
        picked = _outermost_loads(weights)
        if not picked or any(len(x.children) != 1 or x.children != picked[0].children for x in picked):
            continue
        (pick,), varying = picked[0].children, [axis for axis in node.axes if isinstance(axis, Symbol)]
        columns = [axis for axis in varying if axis not in pick.symbols]
        places = frozenset().union(*(symbols(x) for each in picked for x in each.indices if not isinstance(x, Scalar)))
        is_plain = len(node.inner) == 1 and node.terms is None and tokens.dtype is DType.FLOAT32
        if is_plain and columns and columns == varying[-1:] and places == {columns[0], node.inner[0]}:
            experts = picked[0].value.shape[[x is pick for x in picked[0].indices].index(True)]
            is_few = isinstance(experts, int) and 0 < experts <= _MOST_EXPERTS
            if columns[0] not in tokens.symbols and node.inner[0] not in pick.symbols and is_few:
                return _Product(node.axes.index(columns[0]), tokens, weights, pick, bounds(experts)[1])
    return None


def _outermost_loads(element: Scalar) -> list[Load]:
    parts = postorder([element], lambda part: () if isinstance(part, Load) else part.children)
    return [part for part in parts if isinstance(part, Load)]


def _through_moves(operand: Scalar, graph: Graph) -> Scalar:
    """Past every view and gather, and into the dequantisation of picked weights."""
    while isinstance(operand, Load) and (position := safe_position(operand)) is not None:
        producer = graph.producers.get(operand.value)
        if type(producer) is not Map:
            break
        is_move = isinstance(producer.body, Load) and producer.output.dtype is producer.body.value.dtype
        if not is_move and (
            not parts_of(producer.body) or any(x.value.data is None for x in _outermost_loads(producer.body))
        ):
            break
        operand = producer.element(position)
    return operand


def _by_pair(node: Node, rank: int) -> dict[Symbol, Index]:
    shape = node.output.shape[:rank]
    return bind(node.axes[:rank], unflatten(_pair(product(shape)), shape))


def _pair(count: Index) -> Index:
    return 0 if count == 1 else coordinate("pair", count)


def _block_rows(pairs: Index, experts: int, target: Target) -> Index:
    """On a GPU a tile costs the same however few its rows. A CPU pays for each row of padding."""
    if target.concurrency and target.concurrency.is_gpu:
        return maximum(minimum(4 * pairs // experts, _GPU_ROWS), 1)
    half = _CPU_STRIP * ceil_divide(pairs, 2 * _CPU_STRIP * experts)
    return maximum(minimum(minimum(2 * pairs // experts, half), _CPU_ROWS), 1)


class _Routing:
    """A counting sort of the pairs, and the tensors that are in its order: [block, row, ...]."""

    def __init__(
        self, graph: Graph, nodes: list[Node], first: Node, pick: Scalar, pairs: Index, experts: int, target: Target
    ) -> None:
        self.graph, self.nodes, self.target = graph, nodes, target
        self.pick, self.pairs, self.pair = pick, pairs, _pair(pairs)
        self.stem, self.origins = first.output.name, first.origins
        self.rows = rows = _block_rows(pairs, experts, target)
        self.blocks = minimum(pairs, (pairs + experts * (rows - 1)) // rows)
        self.sorted: dict[tuple[Value, int], Value] = {}
        self.tables: dict[Index, Value] = {}
        self.operands: dict[tuple[Scalar, Shape], Value] = {}
        self.products: set[Value] = set()
        self._sort(experts)

    def _add(
        self, name: str, shape: Shape, body: Callable[..., Scalar], terms: Index | None = None, combiner: str = "add"
    ) -> Value:
        """A table of int32; with `terms`, each element combines so many."""
        output, axes = Value(f"{self.stem}.{name}", DType.INT32, shape), coordinates(shape)
        if terms is None:
            self.nodes.append(Map(output, self.origins, cast(body(*axes), DType.INT32)))
        else:
            term = cast(body(*axes, *coordinates([terms], "k")), DType.INT32)
            self.nodes.append(Reduce(output, self.origins, combiner, (terms,), term))
        return output

    def _count(self, experts: int) -> tuple[Value, Value, Value]:
        """Each pair's expert; and by [word, expert], a bit for each pair that chose it, and how many did before."""
        pairs, add = self.pairs, self._add
        words = ceil_divide(pairs, _WORD)
        groups = words // _WORD + 1

        def clamped(pair: Index) -> Scalar:
            return apply("min", apply("max", scalar.substitute(self.pick, bind([self.pair], [pair])), 0), experts - 1)

        def bit(word: Index, expert: Index, k: Index) -> Scalar:
            is_chosen = apply("equal", _at(chosen, word * _WORD + k), integer(expert))
            return select(apply("and", is_chosen, holds(pairs - 1 - word * _WORD - k)), _bit(integer(k)), 0)

        def in_group(word: Index, expert: Index, k: Index) -> Scalar:
            return select(holds(word % _WORD - 1 - k), _ones(load(bits, (word - word % _WORD + k, expert))), 0)

        def in_earlier_group(group: Index, expert: Index, k: Index) -> Scalar:
            return select(holds(group - 1 - k), load(totals, (k, expert)), 0)

        chosen, most = add("chosen", (pairs,), clamped), minimum(words, _WORD)
        bits = add("bits", (words, experts), bit, minimum(pairs, _WORD), "or")
        totals = add("totals", (groups, experts), lambda g, e, k: _ones(load(bits, (g * _WORD + k, e))), most)
        starts = add("starts", (groups, experts), in_earlier_group, groups)
        within = add("within", (words + 1, experts), in_group, most)
        return (
            chosen,
            bits,
            add("before", within.shape, lambda w, e: load(within, (w, e)) + load(starts, (w // _WORD, e))),
        )

    def _sort(self, experts: int) -> None:
        (chosen, bits, before), add = self._count(experts), self._add
        words, rows = bits.shape[0], integer(self.rows)

        def blocks_before(expert: Index, other: Index) -> Scalar:
            return select(holds(expert - 1 - other), (_at(before, words, other) + rows - 1) / rows, 0)

        def rank(pair: Index) -> Scalar:
            where = (pair // _WORD, _at(chosen, pair))
            return _at(before, *where) + cast(_ones_below(load(bits, where), integer(pair % _WORD)), DType.INT64)

        def occupant(block: Index, row: Index) -> Scalar:
            expert = _at(self.picks, block)
            wanted = (integer(block) - _at(first, expert)) * rows + integer(row)

            def has_not_passed(word: Scalar) -> Scalar:
                return apply("less_equal", _at(before, word, expert), wanted)

            word = last_where(has_not_passed, integer(0), integer(words - 1), bounds(words)[1])
            own, rest = load(bits, (word, expert)), cast(wanted - _at(before, word, expert), DType.INT32)
            position = last_where(
                lambda n: apply("less_equal", _ones_below(own, n), rest), integer(0), integer(_WORD - 1), _WORD - 1
            )
            return select(apply("less", wanted, _at(before, words, expert)), word * _WORD + position + 1, 0)

        first, ranks = add("first_block", (experts + 1,), blocks_before, experts), add("ranks", (self.pairs,), rank)
        self.homes = (
            add("block", ranks.shape, lambda p: _at(first, _at(chosen, p)) + _at(ranks, p) / rows),
            add("row", ranks.shape, lambda p: apply("rem", _at(ranks, p), rows)),
        )
        owners = add("owners", (self.blocks,), lambda b, e: apply("less_equal", _at(first, e + 1), integer(b)), experts)
        self.picks = add(
            "picks", owners.shape, lambda b: select(apply("less", _at(owners, b), experts), _at(owners, b), -1)
        )
        self.occupants = add("occupants", (self.blocks, self.rows), occupant)  # a pair plus one, or zero

    def multiply(self, node: Contract, found: _Product) -> None:
        rest = node.output.shape[found.rank :]
        left = Value(f"{node.output.name}.rows", _stored_type(found.tokens), (self.blocks, self.rows, *node.extents))
        mapping = _by_pair(node, found.rank) | bind(node.inner, coordinates(left.shape)[2:])
        body = self._in_order(scalar.substitute(found.tokens, mapping), left.shape)
        if body is None:
            self.nodes.append(node)
            return
        if self.operands.setdefault((body, left.shape), left) is left:
            self.nodes.append(Map(left, node.origins, body))
        left = self.operands[body, left.shape]
        output = Value(f"{node.output.name}.sorted", node.output.dtype, (self.blocks, self.rows, *rest))
        block, row, *columns = coordinates(output.shape)
        picked = cast(load(self.picks, [block]), DType.INT64)
        # The block's coordinate may have the name of one of the pair's, so it comes in last.
        right = scalar.rewrite(found.weights, lambda part: integer(_MATRIX) if part is found.pick else part)
        right = scalar.substitute(right, bind(node.axes[found.rank :], columns))
        right = scalar.rewrite(right, partial(_gathering, picked))
        parts = (output, node.origins, node.extents, load(left, (block, row, *node.inner)), right, node.operand_type)
        gemm = GroupedContract(*parts, picks=self.picks) if self.target.has_ragged_axes else Contract(*parts)
        pair = flatten(node.axes[: found.rank], node.output.shape[: found.rank])
        where = (*(cast(load(each, [pair]), DType.INT64) for each in self.homes), *node.axes[found.rank :])
        self.nodes += [gemm, Map(node.output, node.origins, load(output, where))]
        self.sorted[node.output, found.rank] = output
        self.products.add(node.output)

    def _in_order(self, body: Scalar, shape: Shape) -> Scalar | None:
        """An expression of the coordinate `pair` as one of a block and a row, which are the first axes of `shape`."""
        block, row = coordinates(shape)[:2]

        def moved(part: Scalar) -> Scalar:
            if not isinstance(part, Load) or part.value is self.picks:
                return part
            shape, producer = part.value.shape, self.graph.producers.get(part.value)
            ranks = (n for n in range(len(shape) + 1) if part.position and product(shape[:n]) == self.pairs)
            for rank in (n for n in ranks if flatten((part.position or ())[:n], shape[:n]) == self.pair):
                if ordered := self._sorted(part.value, rank):
                    return load(ordered, (block, row, *part.indices[rank:]))
            if type(producer) is Map and producer.is_view and (position := safe_position(part)) is not None:
                return scalar.rewrite(producer.element(position), moved)
            return load(part.value, (self._table(x, block, row) if is_of_pair(x) else x for x in part.indices))

        def is_of_pair(index: Index | Scalar) -> bool:
            return not isinstance(index, Scalar) and coordinates_in(index) == {self.pair}

        picked = cast(load(self.picks, [block]), DType.INT64)
        result = scalar.rewrite(scalar.rewrite(body, lambda part: picked if part is self.pick else part), moved)
        return None if self.pair in result.symbols else result

    def _sorted(self, value: Value, rank: int) -> Value | None:
        """For a result of one of these GEMMs, and for what maps make of such."""
        node = self.graph.producers.get(value)
        if (value, rank) not in self.sorted and type(node) is Map and self._follows_a_product(value):
            output = Value(f"{value.name}.sorted", value.dtype, (self.blocks, self.rows, *value.shape[rank:]))
            mapping = _by_pair(node, rank) | bind(node.axes[rank:], coordinates(output.shape)[2:])
            if (body := self._in_order(scalar.substitute(node.body, mapping), output.shape)) is not None:
                self.nodes.append(Map(output, node.origins, body))
                self.sorted[value, rank] = output
        return self.sorted.get((value, rank))

    def _follows_a_product(self, value: Value) -> bool:
        def operands(each: Value) -> tuple[Value, ...]:
            node = self.graph.producers.get(each)
            return node.inputs if type(node) is Map else ()

        return not self.products.isdisjoint(postorder([value], operands))

    def _table(self, index: Index | Scalar, block: Index, row: Index) -> Scalar:
        """A function of the pair, for each row. For padding it is -1, at which any load gives zero."""
        assert not isinstance(index, Scalar)
        if index not in self.tables:
            name = f"index{len(self.tables)}"
            by_pair = self._add(
                f"{name}_of_pair", (self.pairs,), lambda p: integer(substitute(index, bind([self.pair], [p])) + 1)
            )
            self.tables[index] = self._add(
                name, (self.blocks, self.rows), lambda b, r: load(by_pair, [load(self.occupants, (b, r)) - 1]) - 1
            )
        return cast(load(self.tables[index], (block, row)), DType.INT64)


def _gathering(pick: Scalar, part: Scalar) -> Scalar:
    return load(part.value, (pick if x == _MATRIX else x for x in part.indices)) if isinstance(part, Load) else part


def _at(table: Value, *indices: Index | Scalar) -> Scalar:
    return cast(load(table, indices), DType.INT64)


def _bit(position: Scalar) -> Scalar:
    return apply("shift_left", scalar.literal(1, DType.INT32), cast(position, DType.INT32))


def _ones(word: Scalar) -> Scalar:
    """The population count, by sums over ever wider fields."""
    for shift, mask in ((1, 0x55555555), (2, 0x33333333), (4, 0x0F0F0F0F)):
        word = apply("and", word, mask) + apply("and", apply("shift_right", word, shift), mask)
    return apply("shift_right", word * 0x01010101, 24)


def _ones_below(word: Scalar, position: Scalar) -> Scalar:
    return _ones(apply("and", word, _bit(position) - 1))


def _stored_type(element: Scalar) -> DType:
    return element.value.dtype if isinstance(element, Load) else element.dtype
