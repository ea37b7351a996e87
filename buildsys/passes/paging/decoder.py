"""Rewrites a decoder's graph as one step of the engine.

The graph comes as it computes one new token for each row of a batch, so outside attention a token of a step is simply
a row. That holds for a prompt's tokens too: each is computed as if it had been fed alone, after those before it.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NoReturn

from buildsys.errors import BuildError
from buildsys.frontend.decoders import PAST, SOURCE, TOKENS, Decoder
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.scalar import Scalar, Value
from buildsys.ir.symbolic import Index, Shape, Symbol, symbols
from buildsys.ir.target import WIDEST_HEAD
from buildsys.ir.tensor import (
    Attention,
    CacheWrite,
    Contract,
    Graph,
    Map,
    Node,
    Origin,
    PagedAttention,
    Reduce,
    UserKernel,
)
from buildsys.passes.paging.cache import Cache, heads_in_group, paged_attention
from buildsys.passes.paging.positions import inline_positional, longest_sequence, with_position
from buildsys.passes.paging.sampling import keep_tokens, resized, sample
from buildsys.passes.paging.step import Step
from buildsys.passes.tensor.attention import fuse_attention
from buildsys.passes.tensor.rewriting import Rewriter, named, remove_dead_nodes, safe_position
from buildsys.passes.tensor.rows import Layout, find_rows, reading_row, with_rows_in_front
from buildsys.passes.tensor.scatters import alias_scatters
from buildsys.passes.tensor.shipped_weights import keep_quantised_weights
from buildsys.passes.tensor.simplify import common_subexpressions, demote, fold_constants, inline_views
from buildsys.passes.tensor.state import appended_axis, behind_copies


def page_decoder(decoder: Decoder, sampler: UserKernel) -> Graph:
    """Raises `BuildError`, with the node at fault, if the cache cannot be paged."""
    return _Pager(decoder).step_graph(sampler)


def _refuse(why: str) -> NoReturn:
    raise BuildError(f"task: generate cannot page this model's KV cache: {why}")


class _Pager:
    def __init__(self, decoder: Decoder) -> None:
        graph, self.decoder = _with_projection(decoder), decoder
        if graph.loops:
            _refuse(f"node '{graph.loops[0].origin.name}' ({graph.loops[0].origin.operator}) branches or loops on data")
        if graph.measured:
            _refuse(f"{named(graph.producers[next(iter(graph.measured.values()))])} gives a shape that depends on data")
        dimensions = {symbol.name: symbol for symbol in graph.dimensions}
        if missing := {TOKENS: "batch", PAST: "cache's length"}.keys() - dimensions.keys():
            _refuse(f"the graph allows only one {'batch size' if TOKENS in missing else 'length of its cache'}")
        self.tokens, self.past, self.source = dimensions.pop(TOKENS), dimensions.pop(PAST), dimensions.pop(SOURCE, None)
        for name in dimensions:
            raise BuildError(f"task: generate needs the size of the dimension {name!r}; give it under `dims`")
        self.inputs = {value.name: value for value in graph.inputs}
        length = longest_sequence(graph, self.tokens, self.past, self.inputs.get(decoder.positions or ""))
        self.step = Step(self.tokens, decoder.most_sequences, length, self.source)
        self.graph, self.appended = self._simplified(graph)
        self.nodes: list[Node] = []
        self.caches: dict[Value, Cache] = {}
        self.by_token: dict[Value, Value] = {}  # what only the position decides, with an axis of tokens put in front
        self.layouts: dict[Value, Layout] = {}

    def _simplified(self, graph: Graph) -> tuple[Graph, dict[Scalar, int]]:
        """With logits as its only output. Also gives the growing axis of each body that appends to a cache."""
        lengths = [self.past, *filter(None, [self.source])]
        graph = keep_quantised_weights(inline_views(alias_scatters(remove_dead_nodes(graph), False)))
        graph = demote(inline_views(fold_constants(graph)))
        graph = inline_views(inline_positional(graph, self.tokens, lengths))
        appended = {}
        for present, past in graph.feedback.items():
            node = behind_copies(graph, graph.producers[graph.outputs[present]])
            if (axis := appended_axis(node, self.inputs[past])) is None:
                _refuse(f"{named(node)} makes '{present}' otherwise than by appending to '{past}'")
            appended[node.bodies[0]] = axis
        graph = replace(graph, outputs=dict([next(iter(graph.outputs.items()))]), feedback={})
        return fuse_attention(common_subexpressions(remove_dead_nodes(graph))), appended

    def step_graph(self, sampler: UserKernel) -> Graph:
        step, graph = self.step, self.graph
        self.layouts = _rows_in(graph, self.tokens)
        rewriter, origins = Rewriter(graph), (Origin("step", "input"),)
        (token,) = coordinates([self.tokens])
        self.position = Value("step.positions", DType.INT64, (self.tokens,))
        self.nodes.append(Map(self.position, origins, scalar.cast(step.read("tokens", token, 1), DType.INT64)))
        self.layouts[self.position] = Layout(0, 1)
        numbers = {self.decoder.ids: step.token_id(token), self.decoder.positions: step.read("tokens", token, 1)}
        for name, number in numbers.items():
            if given := self.inputs.get(name or ""):
                self.nodes.append(Map(given, origins, scalar.cast(number, given.dtype)))
        encoded, of_source = self._project_source()
        for node in graph.nodes:
            if node.output not in of_source:
                self._take(node, of_source)
        if not (attentions := [node for node in self.nodes if isinstance(node, PagedAttention)]):
            _refuse("no attention reads it")
        ((name, logits),) = graph.outputs.items()
        vocabulary = logits.size // self.tokens
        if logits.shape[0] != self.tokens or not isinstance(vocabulary, int) or logits.shape[-1] != vocabulary:
            raise BuildError(f"task: generate needs logits as the first output, and '{name}' is {list(logits.shape)}")
        rewriter.nodes = sample(self.nodes, logits, self.layouts, step, sampler)
        chosen = rewriter.nodes[-1].output
        rewriter.nodes += keep_tokens(chosen, step)
        writes = [node for node in rewriter.nodes if isinstance(node, CacheWrite)]
        sizes = step.sizes(vocabulary, max(map(heads_in_group, attentions)))
        rewriter.graph = Graph(
            (sizes, step.numbers, *encoded, *(each.place.value for each in writes)),
            {"sampled": chosen} | {each.output.name: each.output for each in writes},
            (),
            step.typical(min(graph.dimensions[self.tokens], step.sampled.high), graph.dimensions[self.past]),
            tuple(each for each in graph.requirements if symbols(each.condition) == {self.tokens}),
            feedback={each.output.name: each.place.value.name for each in writes},
            swept=frozenset((self.tokens, step.segments, step.sampled)),
        )
        return rewriter.finish()

    def _take(self, node: Node, of_source: set[Value]) -> None:
        lengths = {self.past, self.source}
        if isinstance(node, Map) and node.body in self.appended:
            self._append(node, self.appended[node.body])
        elif isinstance(node, Attention) and node.keys in (self.past + 1, self.source):
            self._attend(node)
        elif any(
            x in self.caches or x in of_source or (x in self.graph.inputs and self.past in x.shape) for x in node.inputs
        ):
            fused = f"an attention that can be fused, with heads of up to {WIDEST_HEAD}"
            _refuse(f"{named(node)} reads it, and is no part of {fused}")
        elif any(symbols(extent) & lengths for extent in (*node.output.shape, *node.inner_extents)):
            _refuse(f"{named(node)} works on the whole sequence, outside attention")
        elif self.source in node.symbols:
            _refuse(f"{named(node)} depends on the length of the encoder's output")
        else:
            self.nodes.append(self._per_token(node))

    def _per_token(self, node: Node) -> Node:
        """With the position of each element's own token."""
        if self.past not in node.symbols and self.by_token.keys().isdisjoint(node.inputs):
            return node
        if node.output not in self.layouts:
            if self.tokens in node.symbols or not isinstance(node, Map | Reduce | Contract):
                _refuse(f"{named(node)} depends on a position, and it is not clear on which token's")
            old, node = node.output, with_rows_in_front(node, self.tokens)
            self.by_token[old], self.layouts[node.output] = node.output, Layout(0, 1)
        token = self.layouts[node.output].row_at(node.axes, self.tokens)
        position = scalar.load(self.position, (token,))
        return reading_row(node.with_bodies(lambda x: with_position(x, self.past, position)), self.by_token, token)

    def _append(self, node: Map, axis: int) -> None:
        shape = _without(node.output.shape, axis)
        if shape[0] != self.tokens or len(shape) < 2:
            _refuse(f"{named(node)} does not have the batch as its first axis")
        updates, at = Value(f"{node.output.name}.new", node.output.dtype, shape), coordinates(shape)
        mapping = bind(node.axes, (*at[:axis], self.past, *at[axis:]))
        self.layouts[updates] = Layout(0, 1)
        self.nodes.append(
            self._per_token(Map(updates, node.origins, scalar.substitute(node.body.children[2], mapping)))
        )
        # The batch's axis stays, with one element, so that the other axes keep their numbers.
        wide = replace(updates, name=f"{updates.name}.rows", shape=(shape[0], 1, *shape[1:]))
        rows = coordinates(wide.shape)
        self.nodes.append(Map(wide, node.origins, scalar.load(updates, _without(rows, 1))))
        self._add_cache(node, wide, self.step.read("tokens", rows[0], 2), axis, self.step.segment.table)

    def _add_cache(self, node: Node, updates: Value, slot: Scalar, axis: int, table: Symbol) -> None:
        cache = Cache.of(f"{node.output.name}.cache", updates, slot, node.origins, axis, table, self.step)
        self.caches[node.output] = cache
        self.nodes.append(cache.write)

    def _attend(self, node: Attention) -> None:
        is_causal, layout = node.keys == self.past + 1, self.layouts[node.output]
        operands = scalar.loads(node.key, node.value)
        if any(x.value.data is None and (x.value not in self.caches or not safe_position(x)) for x in operands):
            _refuse(f"{named(node)} takes keys or values that are not in it")
        own = reading_row(node, self.by_token, layout.row_at(node.axes, self.tokens))
        length = self.past if is_causal else self.source
        assert isinstance(own, Attention) and length
        if ({self.past, self.source} - {length}) & frozenset().union(*(body.symbols for body in own.bodies)):
            _refuse(f"{named(node)} depends on the lengths of both the decoder and the encoder")
        self.nodes += paged_attention(
            own, layout, self.caches, self.step, length, is_causal, self.graph.dimensions[length]
        )

    def _project_source(self) -> tuple[list[Value], set[Value]]:
        """Adds the nodes that fill the cache of cross-attention, for the one source that a step may bring."""
        if not self.source or not self.decoder.encoded:
            return [], set()
        given, graph, rewriter = self.inputs[self.decoder.encoded], self.graph, Rewriter(self.graph)
        sizes: dict[Symbol, Index] = {self.tokens: 1, self.source: self.step.sources}
        new = {given: replace(given, shape=(1, self.step.sources, *given.shape[2:]))}
        rewriter.redirect(given, new[given])
        for node in graph.nodes:
            reads = [value for value in node.inputs if value.data is None]
            if reads and all(value in new for value in reads) and not isinstance(node, Attention):
                rewriter.nodes.append(own := rewriter.updated(resized(node, sizes)))
                new[node.output] = own.output
                rewriter.redirect(node.output, own.output)
        self.nodes += rewriter.nodes
        read = (x for node in graph.nodes if isinstance(node, Attention) for x in node.inputs if x in new)
        for value in dict.fromkeys(read):
            if value is given or new[value].shape.count(self.step.sources) != 1:
                _refuse(f"'{value.name}' is not a projection of each of the encoder's tokens")
            axis, producer = new[value].shape.index(self.step.sources), graph.producers[value]
            rows = Value(f"{value.name}.rows", value.dtype, (self.step.sources, *_without(new[value].shape, axis)))
            token, *at = coordinates(rows.shape)
            self.nodes.append(Map(rows, producer.origins, scalar.load(new[value], (*at[:axis], token, *at[axis:]))))
            self._add_cache(producer, rows, self.step.read("sources", token), axis, self.step.segment.source_table)
        return [new[given]], set(new)


def _without(items: Shape, axis: int) -> Shape:
    return (*items[:axis], *items[axis + 1 :])


def _rows_in(graph: Graph, tokens: Symbol) -> dict[Value, Layout]:
    layouts = find_rows(graph, tokens)
    return _refuse(layouts) if isinstance(layouts, str) else layouts


def _with_projection(decoder: Decoder) -> Graph:
    """One graph, which computes the keys and values of the encoder's output where it took them as inputs."""
    graph, projection = decoder.graph, decoder.projection
    if projection is None:
        return graph
    projection = remove_dead_nodes(projection)
    others = projection.dimensions.keys() - graph.dimensions.keys()
    if projection.loops or any(node.symbols & others for node in projection.nodes):
        _refuse("the graph of its first step takes other shapes than that of the later ones")
    inputs, rewriter = {value.name: value for value in graph.inputs}, Rewriter(graph)
    for value in projection.inputs:
        rewriter.redirect(value, inputs[value.name])
    rewriter.nodes = [rewriter.updated(node) for node in projection.nodes]
    for name, value in projection.outputs.items():
        rewriter.redirect(inputs[name], value)
    rewriter.nodes += map(rewriter.updated, graph.nodes)
    return rewriter.finish()
