"""Turns a padded, masked encoder into one over packed tokens, whose attention runs on a ragged axis.

Each sequence keeps its positions up to its last real token. So positions mean what they did, and holes and padding on
the left are still hidden by the model's own mask. The first kernels count the tokens, and the run reads that back.
"""

from __future__ import annotations

from dataclasses import fields, replace
from functools import cache, reduce
from typing import Any

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.interning import postorder
from buildsys.ir.scalar import Holds, Integer, Load, Scalar, Value, apply, cast, holds, integer, load, select
from buildsys.ir.symbolic import Atom, Compound, Index, Shape, nonnegative, symbols, terms
from buildsys.ir.tensor import Attention, Graph, Map, Node, Origin, RaggedAttention, Reduce
from buildsys.passes.tensor.lengthening import prove_lengthening
from buildsys.passes.tensor.padding import PaddingProof, prove_padding_unused
from buildsys.passes.tensor.rewriting import remove_dead_nodes, replace_loads


def pack_tokens(graph: Graph, is_allowed: bool) -> Graph:
    proof = prove_padding_unused(graph)
    if proof is None:
        return graph
    graph = replace(graph, lengthening=prove_lengthening(graph, proof))
    if obstacle := proof.obstacle or (None if is_allowed else "the target has no ragged axes"):
        return replace(graph, padding=f"padded positions are computed, since {obstacle}")
    return _Packer(graph, proof).packed_graph()


class _Packer:
    def __init__(self, graph: Graph, proof: PaddingProof) -> None:
        self.proof, self.graph, self.mask = proof, graph, proof.mask
        self.packed = {x: replace(x, shape=layout.packed_shape(proof.tokens)) for x, layout in proof.layouts.items()}
        picking = (each.value for position in proof.picked for each in scalar.loads(position))
        first = postorder(picking, lambda x: self.graph.producers[x].inputs if x in self.graph.producers else ())
        self.nodes = [self.graph.producers[value] for value in first if value in self.graph.producers]
        self.early = {node.output for node in self.nodes}
        self.lengths = self._add_lengths()
        self._add_tables()

    def packed_graph(self) -> Graph:
        graph, proof = self.graph, self.proof
        if not self.early.isdisjoint(graph.results):
            return replace(graph, padding="padded positions are computed, since an output says which token is read")
        for node in graph.nodes:
            if node.output in self.packed:
                self.nodes.append(self._by_token(proof.by_token[node.output]))
            elif node.output not in self.early:
                self.nodes.append(replace_loads(node, self._unpacked) if self.packed.keys() & node.inputs else node)
        # One sequence is as long as the batch is wide. A quarter of the others is taken to be padding.
        typical = (3 * graph.typical(self.mask.shape) + graph.typical(self.mask.shape[1:])) // 4
        return remove_dead_nodes(
            replace(
                graph,
                nodes=tuple(self.nodes),
                dimensions={**graph.dimensions, proof.tokens: typical},
                measured={proof.tokens: self.count},
                lengthening=graph.lengthening and replace(graph.lengthening, is_skipped=True),
                padding=f"the padding that {self.mask.name} marks at the end of each row is not computed",
            )
        )

    def _add(self, name: str, shape: Shape, body: Scalar, combiner: str = "", terms: Index = 1) -> Value:
        value, origins = Value(f"{self.mask.name}.{name}", DType.INT64, shape), (Origin(self.mask.name, "PackTokens"),)
        self.nodes.append(Map(value, origins, body) if terms == 1 else Reduce(value, origins, combiner, (terms,), body))
        return value

    def _add_lengths(self) -> Value:
        sequences, length = self.mask.shape
        (row,), (position,) = coordinates([sequences]), coordinates([length], "k")

        def is_real(position: Index | Scalar) -> Scalar:
            return cast(load(self.mask, (row, position)), DType.BOOL)

        is_kept = is_real(position)
        for picked in self.proof.picked:
            own = scalar.substitute(picked, bind([self.proof.sequence], [row]))
            is_kept = apply("or", is_kept, apply("not", is_real(own)))
        ends = self._add("ends", (sequences,), select(is_kept, integer(position + 1), 0), "max", length)
        return self._add("lengths", (sequences,), apply("max", load(ends, [row]), 0))

    def _add_tables(self) -> None:
        sequences, tokens = self.mask.shape[0], self.proof.tokens
        (other,), (end,), (token,) = coordinates([sequences], "k"), coordinates([sequences + 1]), coordinates([tokens])
        self.count = self._add("count", (), load(self.lengths, [other]), "add", sequences)
        earlier = select(holds(end - 1 - other), load(self.lengths, [other]), 0)
        self.offsets = self._add("offsets", (sequences + 1,), earlier, "add", sequences)
        has_ended = cast(apply("less_equal", load(self.offsets, [other + 1]), integer(token)), DType.INT64)
        self.sequence_of = self._add("sequences", (tokens,), has_ended, "add", sequences)
        start = load(self.offsets, [load(self.sequence_of, [token])])
        self.position_of = self._add("positions", (tokens,), integer(token) - start)
        # It counts from 1, so that a load outside the table finds no token either.
        row, position = coordinates(self.mask.shape)
        is_kept = apply("less", integer(position), load(self.lengths, [row]))
        numbers = select(is_kept, load(self.offsets, [row]) + integer(position + 1), 0)
        self.number_of = self._add("numbers", self.mask.shape, numbers)

    def _unpacked(self, old: Load) -> Scalar:
        """Zero at a token that is not computed."""
        if old.value not in self.packed:
            return old
        layout = self.proof.layouts[old.value]
        token = load(self.number_of, layout.token(old.indices) or ()) - 1
        return load(self.packed[old.value], layout.packed(old.indices, token))

    def _by_token(self, node: Node) -> Node:
        proof, output = self.proof, self.packed[node.output]
        token = coordinates(output.shape)[output.shape.index(proof.tokens)]
        (key,) = coordinates([proof.tokens], "k")

        def packed(old: Load) -> Scalar:
            if old.value not in self.packed:
                return old
            layout = proof.layouts[old.value]
            is_key = layout.token(old.indices) == (proof.sequence, proof.key)
            return load(self.packed[old.value], layout.packed(old.indices, key if is_key else token))

        node = replace(replace_loads(node, packed), output=output)
        if not isinstance(node, Attention):
            known = (load(self.sequence_of, [token]), load(self.position_of, [token]))
            places = {x: each for x, each in zip((proof.sequence, proof.position), known, strict=True) if symbols(x)}
            return node.with_bodies(lambda body: _with_symbols_from_data(body, places))
        own: dict[str, Any] = {each.name: getattr(node, each.name) for each in fields(node)}
        own |= {"keys": proof.tokens, "offsets": self.offsets, "longest": self.mask.shape[1]}
        return RaggedAttention(**own)


def _with_symbols_from_data(root: Scalar, known: dict[Index, Scalar]) -> Scalar:
    """Like `substitute`, but each index that has one of those symbols becomes arithmetic on data."""

    def is_affected(index: Index | Scalar) -> bool:
        return not isinstance(index, Scalar) and not symbols(index).isdisjoint(known)

    @cache
    def computed(index: Index) -> Scalar:
        if not is_affected(index):
            return integer(index)
        if not isinstance(index, Atom):
            monomials = terms(index).items()
            products = (reduce(Scalar.__mul__, map(computed, atoms), integer(factor)) for atoms, factor in monomials)
            return reduce(Scalar.__add__, products)
        if not isinstance(index, Compound):
            return known[index]
        left, right = computed(index.left), computed(index.right)
        if index.operator in ("min", "max"):
            return apply(index.operator, left, right)
        # An index's quotient rounds down, and a kernel's toward zero.
        rest = apply("rem", left, right)
        rest = rest if nonnegative(index.left) else apply("rem", rest + right, right)
        return rest if index.operator == "%" else (left - rest) / right

    def replaced(part: Scalar) -> Scalar:
        if isinstance(part, Integer | Holds) and is_affected(part.index):
            return computed(part.index) if isinstance(part, Integer) else apply("less_equal", 0, computed(part.index))
        if isinstance(part, Load) and any(map(is_affected, part.indices)):
            return load(part.value, (x if isinstance(x, Scalar) else computed(x) for x in part.indices))
        return part

    return scalar.rewrite(root, replaced)
