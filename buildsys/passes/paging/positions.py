"""What a decoder computes from a token's position alone: masks, biases and position embeddings.

The graph has one position for its whole batch, the dimension `past`. In a step each token has its own, so no tensor
may have that extent, and where the dimension is a number it becomes a load.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Collection
from dataclasses import replace
from functools import reduce

import numpy as np

from buildsys.errors import BuildError
from buildsys.ir import scalar, symbolic
from buildsys.ir.operations import RequirementError
from buildsys.ir.scalar import Apply, Holds, Integer, Literal, Load, Scalar, Value, apply
from buildsys.ir.symbolic import Atom, Compound, Index, Symbol, nonnegative, product, symbols
from buildsys.ir.tensor import Graph, Map, Node, Reduce
from buildsys.ir.tensor_evaluator import evaluate_node
from buildsys.passes.tensor.rewriting import remove_dead_nodes


def inline_positional(graph: Graph, tokens: Symbol, lengths: Collection[Symbol]) -> Graph:
    """Inlines each map that runs along one of `lengths` and reads no tensor that does, as a mask made from the
    positions. Of those that read no data, it also inlines each that runs along `tokens`, and each of a plain index."""
    inlined: dict[Value, Map] = {}
    of_data, nodes = set(graph.inputs), []

    def is_long(value: Value) -> bool:
        return not symbols(value.size).isdisjoint(lengths)

    def simplified(part: Scalar) -> Scalar:
        if isinstance(part, Load) and part.value in inlined and part.position is not None:
            return inlined[part.value].element(part.position)
        return _without_case_of_zero(part, lengths)

    for node in graph.nodes:
        node = _as_product(node.with_bodies(lambda body: scalar.rewrite(body, simplified)))
        nodes.append(node)
        if not of_data.isdisjoint(node.inputs):
            of_data.add(node.output)
            if type(node) is Map and is_long(node.output) and not any(map(is_long, node.inputs)):
                inlined[node.output] = node
        elif isinstance(node, Map):
            varies = any(symbols(extent) & {tokens, *lengths} for extent in node.output.shape)
            if varies or not (node.loads or node.body.dtype.is_float):
                inlined[node.output] = node
    return remove_dead_nodes(replace(graph, nodes=tuple(nodes)))


def _as_product(node: Node) -> Node:
    """A sum of equal integers, as when a model counts the ones of its mask."""
    if isinstance(node, Reduce) and node.combiner == "add" and isinstance(node.body, Literal):
        count = scalar.cast(scalar.integer(product(node.extents)), node.body.dtype)
        return Map(node.output, node.origins, count * node.body) if node.body.dtype.is_integer else node
    return node


def _without_case_of_zero(part: Scalar, lengths: Collection[Symbol]) -> Scalar:
    """`past == 0 ? a : b` is `b` if that gives `a` there anyway."""
    if isinstance(part, Apply) and part.operation == "select":
        condition, special, usual = part.operands
        for each in lengths:
            if condition is scalar.holds(-each) and scalar.substitute(usual, {each: 0}) is special:
                return usual
    return part


def longest_sequence(graph: Graph, tokens: Symbol, past: Symbol, positions: Value | None) -> int:
    """Up to the first position at which the model fails, as it does past the end of a table of embeddings."""
    every = np.arange(past.high + 1)
    conditions = (each.condition for each in graph.requirements if past in symbols(each.condition))
    sizes = {symbol: symbol.low for symbol in graph.dimensions} | {tokens: 1}
    failing = [every[symbolic.evaluate(each, {**sizes, past: every}) < 0] for each in conditions]
    end = int(min((each[0] for each in failing if each.size), default=every.size))

    known, checked = {positions}, dict[str, Value]()
    for node in graph.nodes:
        if all(value in known or value.data is not None for value in node.inputs):
            known.add(node.output)
            if any(isinstance(part, Apply) and part.operation == "require" for part in scalar.walk(*node.bodies)):
                checked[str(len(checked))] = node.output
    needed = remove_dead_nodes(replace(graph, outputs=checked)).nodes

    def fails(position: int) -> bool:
        arrays = {positions: np.full((1, 1), position, positions.dtype.numpy)} if positions else {}
        try:
            for node in needed:
                arrays[node.output] = evaluate_node(node, arrays, sizes | {past: position})
        except RequirementError:
            return True
        return False

    length = bisect_left(range(end), True, key=fails)
    if length < 2:
        raise BuildError("the model cannot take a token after an empty cache, and then another")
    return length


def with_position(body: Scalar, past: Symbol, position: Scalar) -> Scalar:
    """With the int64 `position` in the place of the dimension."""

    def of_atom(atom: Atom) -> Scalar:
        if not isinstance(atom, Compound) or past not in atom.symbols:
            return position if atom == past else scalar.integer(atom)
        left, right = of_index(atom.left), of_index(atom.right)
        if atom.operator in ("min", "max"):
            return apply(atom.operator, left, right)
        quotient = left / right
        if not nonnegative(atom.left):  # An index rounds down, and a number toward zero.
            quotient = scalar.select(apply("less", apply("rem", left, right), 0), quotient - 1, quotient)
        return quotient if atom.operator == "//" else left - quotient * right

    def of_index(index: Index) -> Scalar:
        parts = symbolic.terms(index).items()
        products = (reduce(Scalar.__mul__, map(of_atom, atoms), scalar.integer(factor)) for atoms, factor in parts)
        return reduce(Scalar.__add__, products, scalar.integer(0))

    def changed(part: Scalar) -> Scalar:
        if isinstance(part, Integer | Holds) and past in part.index.symbols:
            return of_index(part.index) if isinstance(part, Integer) else apply("less_equal", 0, of_index(part.index))
        if isinstance(part, Load):
            indices = (x if isinstance(x, Scalar) or past not in symbols(x) else of_index(x) for x in part.indices)
            return scalar.load(part.value, indices)
        return part

    return scalar.rewrite(body, changed) if past in body.symbols else body
