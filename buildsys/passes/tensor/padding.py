"""Proves that no output of a masked encoder depends on the padding at the end of its sequences.

It works back from the outputs. A tensor is needed only at real tokens if each of its readers is one of these:

- a node that is itself needed only there, and reads its own token;
- an attention that reads it as keys or values, and whose score hides the keys that the mask marks;
- a node whose result does not depend on it where the mask is zero, as in a masked mean;
- a node that reads one token of each sequence, as a classifier does. Should that be masked, the whole row is computed.

Any other tensor is computed in full, as masks and tables of positions are.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import cache, partial

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import LARGEST_DIMENSION, Symbol, bounds, symbols
from buildsys.ir.tensor import Attention, Contract, Graph, Map, Node, Reduce, places_in
from buildsys.passes.tensor.masks import assuming, expander, offsets_of, with_tables_read
from buildsys.passes.tensor.rewriting import AnyNode, named
from buildsys.passes.tensor.token_layouts import Indices, TokenLayout, possible_layouts

# A score that is lower by this much has no weight. Where the recipe vouches for the mask, BERT's first one counts too.
_HIDING, _HIDING_AS_DECLARED = 1e9, 1e3


def prove_padding_unused(graph: Graph, unread: Collection[Value] = ()) -> PaddingProof | None:
    """None if no input masks any attention. The `unread` outputs count only at real tokens."""
    if graph.feedback or graph.state.tensors:
        return None
    for mask in graph.masks:
        proof = PaddingProof(graph, mask)
        if graph.head or any(map(proof.hides_padding, proof.attentions)):
            proof.work_back(unread)
            return proof
    return None


class PaddingProof:
    def __init__(self, graph: Graph, mask: Value) -> None:
        self.graph, self.mask = graph, mask
        self.sequence, self.position, self.key = places_in(*mask.shape)
        self.tokens = Symbol(f"{mask.name}:tokens", 0, min(bounds(mask.size)[1], LARGEST_DIMENSION))
        self.attentions = [x for x in graph.nodes if isinstance(x, Attention) and x.keys == mask.shape[1]]
        self.layouts: dict[Value, TokenLayout] = {}  # of the tensors that are needed only at real tokens
        self.by_token: dict[Value, Node] = {}  # their nodes, as `_over_tokens` gives them
        self.picked: dict[Scalar, None] = {}  # the positions, over `sequence`, that are read masked or not
        self.obstacle: str | None = None
        self._in_full: dict[Value, str] = {}  # with the reason
        self.activations: set[Value] = set()  # all that follows from a GEMM
        self._from_inputs = set(graph.inputs)
        for node in graph.nodes:
            if isinstance(node, Contract | Attention) or not self.activations.isdisjoint(node.inputs):
                self.activations.add(node.output)
            if not self._from_inputs.isdisjoint(node.inputs):
                self._from_inputs.add(node.output)
        self._candidates = cache(lambda shape: list(possible_layouts(shape, *mask.shape)))
        self._in_terms_of_mask = expander(graph, lambda load: load.value not in self.activations)
        self._without_pairs = expander(graph, self._is_of_pairs)

    def work_back(self, unread: Collection[Value]) -> None:
        graph = self.graph
        self._in_full = dict.fromkeys(graph.results, "a kernel needs its operands whole")
        for name, value in graph.outputs.items():
            self._in_full[value] = (
                f"the output '{name}' has values there; `skip_padding: {self.mask.name}` makes them 0"
            )
            if value in unread:
                del self._in_full[value]
                self.layouts[value] = self._candidates(value.shape)[0]
        for node in reversed(graph.nodes):
            if node.output in self._in_full or (node.output in self.layouts and not self._take_by_token(node)):
                self.layouts.pop(node.output, None)
                self._take_in_full(node)
        self.layouts = {value: self.layouts[value] for value in self.by_token}
        reasons = (self._in_full[each.output] for each in self.attentions if each.output in self._in_full)
        self.obstacle = next(reasons, None if self.attentions else "the model has no fused attention over them")
        if graph.loops or graph.measured:
            self.obstacle = "the model has a loop, a branch or a shape that depends on data"

    def hides_padding(self, node: Attention) -> bool:
        """Whether a masked key has no weight for a real query, which takes a key that has some: the query's own."""
        row, key = node.axes[-2], node.inner[0]
        score, hiding = self._in_terms_of_mask(node.score), _HIDING_AS_DECLARED if self.graph.head else _HIDING
        hidden = assuming(score, self.mask, lambda load: load.indices[1] == key, 0)
        own = assuming(scalar.substitute(score, bind([key], [row])), self.mask, lambda load: load.indices[1] == row, 1)
        return offsets_of(hidden)[1] <= -hiding and offsets_of(with_tables_read(own))[0] > -hiding / 2

    def _take_by_token(self, node: Node) -> bool:
        spread = self._over_tokens(node, self.layouts[node.output])
        if reason := self._refusal(spread, node):
            self._in_full[node.output] = f"{named(node)} {reason}"
            return False
        self.by_token[node.output] = spread
        own = {(self.sequence, self.position)}
        if not isinstance(spread, Attention):
            for load in spread.loads:
                self._need(load, node, own.__contains__)
            return True
        either = own | {(self.sequence, self.key)}
        for load in scalar.loads(spread.query, spread.key, spread.value):
            self._need(load, node, either.__contains__)
        for load in scalar.loads(spread.score):
            self._need(load, node, either.__contains__ if load.value in self.activations else None)
        return True

    def _over_tokens(self, node: AnyNode, layout: TokenLayout) -> AnyNode:
        """Its expressions over the packed output's coordinates, but with a sequence and a position for the token."""
        packed = coordinates(layout.packed_shape(self.tokens))
        mapping = bind(node.axes, layout.padded(packed, self.sequence, self.position))
        if not isinstance(node, Attention):
            return node.with_bodies(lambda body: scalar.substitute(body, mapping))
        mapping |= bind(node.inner[:1], [self.key])
        return node.with_bodies(lambda body: self._without_pairs(scalar.substitute(body, mapping)))

    def _is_of_pairs(self, load: Load) -> bool:
        """A tensor over every query and key of a batch would cost as much as ever, so the score computes it instead."""
        return load.value in self._from_inputs and load.symbols >= {self.position, self.key}

    def _refusal(self, spread: Node, node: Node) -> str | None:
        token = symbols(self.sequence) | symbols(self.position)
        if type(node) is Attention:
            masks = (each for each in scalar.loads(self._in_terms_of_mask(spread.bodies[3])) if each.value is self.mask)
            is_own = self.layouts[node.output].axes[-2] == (("position", node.keys),)
            if not (is_own and self.hides_padding(node) and all(each.indices[0] == self.sequence for each in masks)):
                return f"attends to them, whatever {self.mask.name} is"
            return "has an attention sink" if node.sink else None
        if type(node) is Contract and all(token & each.symbols for each in spread.bodies):
            return "multiplies each sequence by a matrix of its own"
        return None if type(node) in (Map, Reduce, Contract) else "is of a kind that the proof does not cover"

    def _take_in_full(self, node: Node) -> None:
        has_tokens = any(x == self.mask.shape[1] or symbols(x) & symbols(self.mask.shape[1]) for x in node.output.shape)
        for load in node.loads:
            may_skip = load.value in self.activations and type(node) in (Map, Reduce, Contract)
            accepts = partial(self._is_masked_or_picked, node, load) if may_skip else None
            self._need(load, node, accepts, self._in_full[node.output] if has_tokens else None)
        for value in {*node.inputs}.difference(load.value for load in node.loads):
            self._in_full.setdefault(value, self._in_full[node.output])

    def _need(
        self, load: Load, reader: Node, accepts: Callable[[Indices], bool] | None, reason: str | None = None
    ) -> None:
        """Notes that `load.value` is needed at real tokens, if it `accepts` the one that is read, or else in full."""
        value = load.value
        if value not in self.graph.producers or value in self._in_full:
            return
        for layout in [self.layouts[value]] if value in self.layouts else self._candidates(value.shape):
            if accepts and (token := layout.token(load.indices)) and accepts(token):
                self.layouts[value] = layout
                return
        self._in_full[value] = reason or f"{named(reader)} reads them"

    def _is_masked_or_picked(self, node: Node, load: Load, token: Indices) -> bool:
        term = self._in_terms_of_mask(node.term if isinstance(node, Contract) else node.bodies[0])
        same = self._in_terms_of_mask(scalar.load(self.mask, token))
        rest = assuming(term, self.mask, lambda each: each is same, 0)
        if all(each.value is not load.value for each in scalar.loads(rest)):
            return True
        sequence, position = token
        if isinstance(sequence, Scalar) or (sequence not in node.axes and sequence != self.sequence):
            return False
        element = position if isinstance(position, Scalar) else scalar.integer(position)
        is_one = all(each.extent is None or each == sequence for each in element.symbols)
        is_known_first = all(each.value not in self.activations for each in scalar.loads(element))
        if is_one and is_known_first and extent_of(sequence) == self.mask.shape[0]:
            self.picked[scalar.substitute(element, bind([sequence], [self.sequence]))] = None
            return True
        return False
