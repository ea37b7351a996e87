"""Finds softmax(f(Q K)) V among the primitives, however the exporter spelled it, and makes it one node."""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.scalar import Apply, Load, Product, Scalar, Value
from buildsys.ir.symbolic import Index, Symbol
from buildsys.ir.tensor import Attention, Contract, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import joined_origins, remove_dead_nodes, safe_position

# A head must fit on chip.
_WIDEST_HEAD = 256
_LONGEST_SCORE_CHAIN = 12


class _NoMatchError(Exception):
    pass


def fuse_attention(graph: Graph) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        try:
            nodes += _Matcher(graph, node).nodes() if isinstance(node, Contract) else [node]
        except _NoMatchError:
            nodes.append(node)
    return remove_dead_nodes(replace(graph, nodes=tuple(nodes)))


def _expect(condition: object) -> None:
    if not condition:
        raise _NoMatchError


def fits_on_chip(extent: Index) -> bool:
    return isinstance(extent, int) and 1 < extent <= _WIDEST_HEAD


class _Matcher:
    """Works back from the GEMM with V. Every expression is in that GEMM's coordinates."""

    def __init__(self, graph: Graph, last: Contract) -> None:
        self.producers, self.cuts, self.last = graph.producers, graph.cuts, last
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
        _expect(last.left.dtype is DType.FLOAT32 and fits_on_chip(last.output.shape[-1]))
        row, column = last.axes[-2:]
        weights, nan_rows_are_zero = self._without_nan_guard(last.left)
        scores = self._softmax_input(weights)
        _expect(row not in last.right.symbols and column not in scores.symbols)
        for first in self._contractions_behind(scores):
            try:
                query, key, score = self._split_scores(scores, first)
            except _NoMatchError:
                continue
            origins = joined_origins(reversed(self.absorbed))
            operands = (query, key, self._through_views(last.right), score)
            edges = ((each, node) for node in self.absorbed for each in self.absorbed if each.output in node.inputs)
            _expect(not any(self.cuts.separate(*edge) for edge in edges))
            return Attention(last.output, origins, last.extents[0], first.extents[0], *operands, nan_rows_are_zero)
        raise _NoMatchError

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
            elif _is(expression, "cast") and expression.children[0].dtype is expression.dtype:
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

    def _softmax_input(self, weights: Scalar) -> Scalar:
        powers, total = self._operands(weights, "div")
        scores, largest = self._operands(self._operands(powers, "exp")[0], "sub")
        _expect(self._peeled(self._reduced(total, "add")) is self._peeled(powers))
        _expect(self._peeled(self._reduced(largest, "max")) is self._peeled(scores))
        return scores

    def _reduced(self, expression: Scalar, combiner: str) -> Scalar:
        """What is combined over the keys to give `expression`."""
        expression = self._peeled(expression)
        if not isinstance(expression, Load) or self.last.inner[0] in expression.symbols:
            raise _NoMatchError
        reduce, position = self.producers.get(expression.value), safe_position(expression)
        if (
            not isinstance(reduce, Reduce)
            or position is None
            or (reduce.combiner, reduce.extents) != (combiner, self.last.extents)
        ):
            raise _NoMatchError
        self.absorbed.append(reduce)
        return scalar.substitute(reduce.body, bind(reduce.axes, position))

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
        _expect(len(first.extents) == 1 and fits_on_chip(first.extents[0]) and first.left.dtype is DType.FLOAT32)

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


def _is(expression: Scalar, operation: str) -> bool:
    return isinstance(expression, Apply) and expression.operation == operation
