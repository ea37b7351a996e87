"""Finds softmax(f(Q K)) V among the primitives, however the exporter spelled it, and makes it one node."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, flatten, invert
from buildsys.ir.scalar import Apply, Load, Product, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, Symbol
from buildsys.ir.target import WIDEST_HEAD
from buildsys.ir.tensor import Attention, Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import joined_origins, remove_dead_nodes, safe_position

_LONGEST_SCORE_CHAIN = 12


class _NoMatchError(Exception):
    pass


@dataclass(frozen=True)
class HeadLimit:
    """How deep and wide a fused head may be. That depends on its precision and operands, known once it is matched."""

    widest: int  # in any precision
    widest_for: Callable[[Attention, Graph], int]

    def may_admit(self, extent: Index) -> bool:
        return isinstance(extent, int) and 1 < extent <= self.widest

    def admits(self, node: Attention, graph: Graph) -> bool:
        widest = self.widest_for(node, graph)
        return all(isinstance(each, int) and 1 < each <= widest for each in (node.depth, node.output.shape[-1]))


ON_ANY_TARGET = HeadLimit(WIDEST_HEAD, lambda *_: WIDEST_HEAD)


def fuse_attention(graph: Graph, limit: HeadLimit = ON_ANY_TARGET) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        try:
            if isinstance(node, Contract):
                nodes += _Matcher(graph, node, limit).nodes()
            else:
                nodes += _with_late_division(graph, node, limit)
        except _NoMatchError:
            nodes.append(node)
    return remove_dead_nodes(replace(graph, nodes=tuple(nodes)))


def _expect(condition: object) -> None:
    if not condition:
        raise _NoMatchError


def _with_late_division(graph: Graph, node: Node, limit: HeadLimit) -> list[Node]:
    """Matches (exp(...) V) / total by moving the division, or the product with a reciprocal, in front of the GEMM."""
    if not isinstance(node, Map) or not isinstance(node.body, Apply):
        raise _NoMatchError
    operation, operands = node.body.operation, node.body.operands
    for weighted, factor in (operands, operands[::-1])[: {"div": 1, "mul": 2}.get(operation, 0)]:
        if not any(load.value in graph.producers for load in scalar.loads(factor)):
            continue
        try:
            gemm, position = _gemm_behind(graph, weighted)
            shape = gemm.output.shape
            axes = invert(flatten(position, shape), node.axes, gemm.output.size, flatten(gemm.axes, shape))
            if axes is None:
                continue
            weights = scalar.apply(operation, gemm.left, scalar.substitute(factor, bind(node.axes, axes)))
            normalised = replace(gemm.output, name=f"{gemm.output.name}.normalised")
            last = replace(gemm, output=normalised, origins=joined_origins((gemm, node)), left=weights)
            fused = _Matcher(graph, last, limit).attention()
        except _NoMatchError:
            continue
        result = scalar.load(normalised, position)
        # With no keys at all, this spelling divides zero by zero.
        body = result if fused.sink else scalar.select(scalar.holds(fused.keys - 1), result, math.nan)
        return [fused, Map(node.output, node.origins, body)]
    raise _NoMatchError


def _gemm_behind(graph: Graph, element: Scalar) -> tuple[Contract, Shape]:
    """The GEMM whose result `element` reads, through views and casts that nothing else needs, and where it reads."""
    while _is_rounding(element):
        element = element.children[0]
    if isinstance(element, Load) and (position := safe_position(element)) is not None:
        producer = graph.producers.get(element.value)
        if isinstance(producer, Contract) and graph.sole_consumer(element.value):
            return producer, position
        if isinstance(producer, Map) and graph.sole_consumer(element.value):
            return _gemm_behind(graph, producer.element(position))
    raise _NoMatchError


class _Matcher:
    """Works back from the GEMM with V. Every expression is in that GEMM's coordinates."""

    def __init__(self, graph: Graph, last: Contract, limit: HeadLimit) -> None:
        self.graph, self.last, self.limit = graph, last, limit
        self.producers, self.cuts = graph.producers, graph.cuts
        self.absorbed: list[Node] = [last]
        self.is_empty_row: Scalar | None = None

    def nodes(self) -> list[Node]:
        """Where the graph zeroes whole rows of the weights, the rows of the result are zeroed instead."""
        fused, last = self.attention(), self.last
        if self.is_empty_row is None:
            return [fused]
        unguarded = replace(last.output, name=f"{last.output.name}.unguarded")
        guarded = scalar.select(self.is_empty_row, 0, scalar.load(unguarded, last.axes))
        return [replace(fused, output=unguarded), Map(last.output, last.origins, guarded)]

    def attention(self) -> Attention:
        last = self.last
        _expect(len(last.axes) >= 2 and len(last.inner) == 1 and isinstance(last.inner[0], Symbol))
        _expect(last.left.dtype is DType.FLOAT32 and self.limit.may_admit(last.output.shape[-1]))
        row, column = last.axes[-2:]
        weights, nan_rows_are_zero = self._without_nan_guard(last.left)
        scores, sink = self._softmax_input(weights)
        _expect(row not in last.right.symbols and column not in scores.symbols)
        _expect(not sink or column not in sink.symbols)
        for first in self._contractions_behind(scores):
            try:
                query, key, score = self._split_scores(scores, first)
            except _NoMatchError:
                continue
            # A sink that is a column of Q K^T would keep that whole GEMM.
            _expect(not sink or first not in self._contractions_behind(sink))
            origins = joined_origins(reversed(self.absorbed))
            operands = (query, key, self._through_views(last.right), score)
            edges = ((each, node) for node in self.absorbed for each in self.absorbed if each.output in node.inputs)
            _expect(not any(self.cuts.separate(*edge) for edge in edges))
            extents = last.extents[0], first.extents[0]
            fused = Attention(last.output, origins, *extents, *operands, nan_rows_are_zero, sink=sink)
            _expect(self.limit.admits(fused, self.graph))
            return fused
        raise _NoMatchError

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        """Tries one spelling of several. If it does not match, nothing of it stays absorbed."""
        mark = len(self.absorbed)
        try:
            yield
        except _NoMatchError:
            del self.absorbed[mark:]

    def _step_back(self, expression: Scalar) -> Scalar | None:
        """What the map that `expression` loads computes there."""
        if isinstance(expression, Load) and (position := safe_position(expression)) is not None:
            producer = self.producers.get(expression.value)
            if isinstance(producer, Map):
                self.absorbed.append(producer)
                return producer.element(position)
        return None

    def _peeled(self, expression: Scalar) -> Scalar:
        """Looks through maps, and through casts that only round a float."""
        while True:
            if (earlier := self._step_back(expression)) is not None:
                expression = earlier
            elif _is_rounding(expression):
                expression = expression.children[0]
            else:
                return expression

    def _operands(self, expression: Scalar, operation: str) -> tuple[Scalar, ...]:
        expression = self._peeled(expression)
        _expect(_is(expression, operation))
        return expression.children

    def _without_nan_guard(self, weights: Scalar) -> tuple[Scalar, bool]:
        if not _is(self._peeled(weights), "select"):
            return weights, False
        condition, replacement, kept = self._operands(weights, "select")
        if scalar.is_literal(replacement, 0) and self.last.inner[0] not in condition.symbols:
            self.is_empty_row = condition
            return kept, False
        _expect(
            scalar.is_literal(replacement, 0)
            and self._peeled(self._operands(condition, "is_nan")[0]) is self._peeled(kept)
        )
        return kept, True

    def _softmax_input(self, weights: Scalar) -> tuple[Scalar, Scalar | None]:
        """The scores, and the sink if there is one."""
        powers, total = self._quotient(weights)
        shifted = self._operands(powers, "exp")[0]
        other = self._beside_keys(total, "add", powers)
        scores, sink = self._unshifted(shifted, other and self._operands(other, "exp")[0])
        # Some models subtract the maximum themselves before their Softmax does.
        with self._attempt():
            scores, sink = self._unshifted(scores, sink)
        if not sink:
            return scores, None
        # An infinite score makes its row NaN. Kernels leave the sink out of the maximum, and would give zeros.
        sink = self._peeled(sink)
        return scores, scalar.select(scalar.apply("less", sink, math.inf), sink, math.nan)

    def _quotient(self, expression: Scalar) -> tuple[Scalar, ...]:
        expression = self._peeled(expression)
        if not _is(expression, "mul"):
            return self._operands(expression, "div")
        for dividend, reciprocal in (expression.children, expression.children[::-1]):
            with self._attempt():
                one, divisor = self._operands(reciprocal, "div")
                _expect(scalar.is_literal(one, 1))
                return dividend, divisor
        raise _NoMatchError

    def _unshifted(self, shifted: Scalar, shifted_sink: Scalar | None) -> tuple[Scalar, Scalar | None]:
        """The scores and the sink, before the maximum of them all was subtracted from each."""
        scores, largest = self._operands(shifted, "sub")
        sink = self._beside_keys(largest, "max", scores)
        if sink and shifted_sink:
            _expect(all(map(self._is_same, self._operands(shifted_sink, "sub"), (sink, largest))))
        else:
            _expect(sink is shifted_sink)
        return scores, sink

    def _beside_keys(self, expression: Scalar, combiner: str, term: Scalar) -> Scalar | None:
        """`expression` must combine `term` over the keys. This is the one further term that it may take in."""
        expression, key, keys = self._peeled(expression), self.last.inner[0], self.last.extents[0]
        _expect(key not in expression.symbols)
        if _is(expression, combiner):
            for reduced, other in (expression.children, expression.children[::-1]):
                with self._attempt():
                    _expect(not self._beside_keys(reduced, combiner, term))
                    return other
        if not isinstance(expression, Load):
            raise _NoMatchError
        reduce, position = self.producers.get(expression.value), safe_position(expression)
        if not isinstance(reduce, Reduce) or position is None or reduce.combiner != combiner:
            raise _NoMatchError
        self.absorbed.append(reduce)

        def term_at(index: Index) -> Scalar:
            return scalar.substitute(reduce.body, bind(reduce.axes + reduce.inner, (*position, index)))

        if reduce.extents == (keys,):
            _expect(self._is_same(term_at(key), term))
            return None
        # The further term was concatenated to the keys' terms, at either end.
        _expect(reduce.extents == (keys + 1,))
        for first_key, further in ((0, keys), (1, 0)):
            with self._attempt():
                _expect(self._is_same(term_at(key + first_key), term))
                return term_at(further)
        raise _NoMatchError

    def _is_same(self, left: Scalar, right: Scalar) -> bool:
        return self._peeled(left) is self._peeled(right)

    def _contractions_behind(self, expression: Scalar) -> list[Contract]:
        """The contractions that reach `expression` through a few maps, nearest first."""
        found: list[Contract] = []
        frontier: list[Value] = [load.value for load in scalar.loads(expression)]
        for _ in range(_LONGEST_SCORE_CHAIN):
            producers = [self.producers.get(value) for value in dict.fromkeys(frontier)]
            found += [node for node in producers if isinstance(node, Contract) and node not in found]
            frontier = [value for node in producers if isinstance(node, Map) for value in node.inputs]
        return found

    def _split_scores(self, scores: Scalar, first: Contract) -> tuple[Scalar, Scalar, Scalar]:
        _expect(len(first.extents) == 1 and first.left.dtype is DType.FLOAT32)
        _expect(self.limit.may_admit(first.extents[0]))

        def expand(part: Scalar) -> Scalar:
            leads_there = isinstance(part, Load) and first in self._contractions_behind(part)
            return (self._step_back(part) if leads_there else None) or part

        for _ in range(_LONGEST_SCORE_CHAIN):
            scores, before = scalar.rewrite(scores, expand), scores
            if scores is before:
                break
        products = [load for load in scalar.loads(scores) if load.value is first.output]
        position = safe_position(products[0]) if len(products) == 1 else None
        if position is None:
            raise _NoMatchError
        row, (key_axis, depth) = self.last.axes[-2], coordinates((self.last.extents[0], first.extents[0]), "k")
        mapping = bind(first.axes + first.inner, (*position, depth))
        query, key = (scalar.substitute(operand, mapping) for operand in first.bodies)
        if key_axis in query.symbols:
            query, key = key, query
        _expect(key_axis not in query.symbols and row not in key.symbols)
        self.absorbed.append(first)
        query, product = self._without_scale(query, Product())
        key, product = self._without_scale(key, product)
        return query, key, scalar.rewrite(scores, lambda part: product if part is products[0] else part)

    def _through_views(self, operand: Scalar) -> Scalar:
        while isinstance(operand, Load) and isinstance(view := self.producers.get(operand.value), Map) and view.is_view:
            if (earlier := self._step_back(operand)) is None:
                break
            operand = earlier
        return operand

    def _without_scale(self, operand: Scalar, product: Scalar) -> tuple[Scalar, Scalar]:
        """Moves a factor common to all elements from an operand to the product, which leaves a plain tensor."""
        operand = self._through_views(operand)
        mark = len(self.absorbed)
        scaled = self._step_back(operand)
        if isinstance(scaled, Apply) and scaled.operation in ("mul", "div"):
            for rest, factor in (scaled.operands, scaled.operands[::-1])[: 2 if scaled.operation == "mul" else 1]:
                if all(symbol.extent is None for symbol in factor.symbols):
                    return self._without_scale(rest, scalar.apply(scaled.operation, product, factor))
        del self.absorbed[mark:]
        return operand, product


def _is_rounding(expression: Scalar) -> bool:
    return _is(expression, "cast") and expression.children[0].dtype is expression.dtype


def _is(expression: Scalar, operation: str) -> bool:
    return isinstance(expression, Apply) and expression.operation == operation
