"""Depth fusion: one walk over the graph that puts each node in a group.

A node may join only the latest group that it reads from. All else that it reads is then finished earlier, so the groups
can run in the order in which they were opened. A map that joins nothing waits, and each consumer decides whether to
compute it on the fly (a prologue) or to have it stored.
"""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir.scalar import Value
from buildsys.ir.target import Target
from buildsys.ir.tensor import Attention, CacheWrite, Contract, Graph, Map, Node, Recompute, Scatter
from buildsys.ir.tile import TileGraph
from buildsys.passes.tensor.rewriting import joined_origins, replace_loads
from buildsys.passes.tile import profit
from buildsys.passes.tile.draft import Draft, Placement, Refusal
from buildsys.passes.tile.programs import finish_group


def fuse(graph: Graph, depth: bool, target: Target) -> TileGraph:
    fuser = _Fuser(graph, depth, target)
    for node in graph.nodes:
        fuser.take(node)
    stored = graph.results - {node.updates for node in graph.nodes if isinstance(node, CacheWrite)}
    stored |= {value for draft in fuser.drafts for value in draft.inputs}
    # An epilogue that takes gates together cannot also store them, for a reader that has not joined it.
    if apart := {draft.root.output for draft in fuser.drafts if draft.gates > 1 and draft.root.output in stored}:
        nodes = (replace(n, gates=1) if isinstance(n, Contract) and n.output in apart else n for n in graph.nodes)
        return fuse(replace(graph, nodes=tuple(nodes)), depth, target)
    groups = (finish_group(draft, stored, graph) for draft in fuser.drafts if not stored.isdisjoint(draft.offsets))
    return TileGraph(graph, tuple(groups))


class _Fuser:
    def __init__(self, graph: Graph, depth: bool, target: Target) -> None:
        self.graph, self.depth, self.target = graph, depth, target
        self.drafts: list[Draft] = []
        self.homes: dict[Value, Draft] = {}
        self.waiting: dict[Value, tuple[Map, Refusal | None]] = {}

    def take(self, node: Node) -> None:
        if isinstance(node, Scatter):
            # A map that waited any longer would read what the scatter has overwritten.
            for value in [each for each, (reader, _) in self.waiting.items() if node.place.value in reader.inputs]:
                self._open(*self.waiting.pop(value))
        for value in node.inputs:
            if value in self.waiting:
                node = self._resolve(node, value)
        latest = max((self.homes[v] for v in node.inputs if v in self.homes), key=lambda d: d.number, default=None)
        if self.depth and self.drafts and self.drafts[-1].shares_window_with(node):
            self.drafts[-1].add(node, Placement(node.axes))
            self.homes[node.output] = self.drafts[-1]
            return
        verdict = self._judge(latest, node) if latest else None
        if latest and isinstance(verdict, Placement):
            latest.add(node, verdict)
            self.homes[node.output] = latest
            return
        assert not isinstance(verdict, Placement)
        if (
            self.depth
            and isinstance(node, Map)
            and not isinstance(node, Recompute)
            and node.output not in self.graph.results
        ):
            self.waiting[node.output] = (node, verdict)
        else:
            self._open(node, verdict)

    def _resolve(self, node: Node, value: Value) -> Node:
        producer = self.waiting[value][0]
        is_legal = self.target.fuses_into_anchors or not isinstance(node, Contract)
        if (
            not is_legal
            or self.graph.cuts.separate(producer, node)
            or not profit.should_inline(self.graph, producer, node, self.target)
        ):
            self._open(*self.waiting.pop(value))
            return node
        inlined = replace_loads(
            node, lambda load: producer.element(load.position or ()) if load.value is value else load
        )
        # People know a group by its first node, so that is its anchor.
        return replace(
            inlined,
            origins=joined_origins((node, producer) if isinstance(node, Contract | Attention) else (producer, node)),
        )

    def _judge(self, draft: Draft, node: Node) -> Placement | Refusal:
        if not self.depth:
            return Refusal("the recipe turns depth fusion off")
        if any(member.output in node.inputs and self.graph.cuts.separate(member, node) for member in draft.positions):
            return Refusal("a fusion rule or a boundary of the recipe keeps them apart")
        if draft.anchor and not self.target.fuses_into_anchors:
            return Refusal("the target's matrix unit can only write to global memory")
        if any(self.homes[value].number >= draft.number for value in self.graph.awaited_by(node)):
            return Refusal("it must wait for a loop, for the state, or for an extent that is read from data")
        placement = draft.place(node)
        if isinstance(placement, Refusal):
            return placement
        return profit.refusal_to_join(self.graph, draft, node, placement, self.target) or placement

    def _open(self, node: Node, refusal: Refusal | None) -> None:
        draft = self.homes[node.output] = Draft(node, len(self.drafts), profit.reduces_rows(node))
        if refusal:
            draft.refusals.append(refusal.reason)
            draft.refused = max(self.homes.keys() & node.inputs, key=lambda value: self.homes[value].number)
        self.drafts.append(draft)
