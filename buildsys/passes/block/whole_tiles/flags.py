"""Inserts the flags and barriers that order the pipes, and no more than are needed.

Each block is treated alone, with a nested loop as one item, so a set and its wait always run equally often. A
dependency across `distance` iterations gets that many events, which are set before the loop and drained after it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from buildsys.ir.block import For, Statement
from buildsys.ir.block_tiles import ALL_PIPES, Access, Machine, PipeBarrier, Place, SetFlag, WaitFlag, accesses
from buildsys.ir.symbolic import Index, Symbol, symbols
from buildsys.passes.block.whole_tiles.blocks import Block, with_bodies


@dataclass(frozen=True)
class _Order:
    """`source`'s work up to item `first` precedes `destination`'s from item `second`, `distance` iterations later."""

    first: int
    source: str
    second: int
    destination: str
    distance: int
    copies: int = 1  # of the tile that it protects


def insert_flags(body: Sequence[Statement], places: Mapping[str, Place], machine: Machine) -> Block:
    return _Synchroniser(places, machine).block(body, None)[1]


class _Synchroniser:
    def __init__(self, places: Mapping[str, Place], machine: Machine) -> None:
        self.places, self.machine = places, machine
        self.events_taken: Counter[tuple[str, str]] = Counter(machine.reserved_events)

    def block(self, body: Sequence[Statement], counter: Symbol | None) -> tuple[Block, Block, Block]:
        """What goes before the loop, the body, and what goes after it. Inner loops get the events first."""
        items = [self._item(statement) for statement in body]
        before: list[list[Statement]] = [[] for _ in body]
        after: list[list[Statement]] = [[] for _ in body]
        opening: list[Statement] = []
        closing: list[Statement] = []
        for order in self._choose(list(self._needs(body, counter)), len(body)):
            pair = (order.source, order.destination)
            if order.source == order.destination:
                before[order.second].append(PipeBarrier(order.source))
                continue
            base = self.events_taken[pair]
            self.events_taken[pair] += order.copies
            event: Index = base + counter % order.copies if counter else base
            after[order.first].append(SetFlag(*pair, event))
            before[order.second].insert(0, WaitFlag(*pair, event))
            for each in range(base, base + order.distance):
                opening.append(SetFlag(*pair, each))
                closing.append(WaitFlag(*pair, each))
        statements = (each for parts in zip(before, items, after, strict=True) for part in parts for each in part)
        return tuple(opening), tuple(statements), tuple(closing)

    def _item(self, statement: Statement) -> Block:
        if isinstance(statement, For):
            opening, body, closing = self.block(statement.body, statement.symbol)
            return (*opening, replace(statement, body=body), *closing)
        return (with_bodies(statement, lambda nested: self.block(nested, None)[1]),)

    def _needs(self, body: Sequence[Statement], counter: Symbol | None) -> Iterator[_Order]:
        uses = [list(dict.fromkeys(accesses(statement))) for statement in body]
        for second, later_uses in enumerate(uses):
            nearest: dict[tuple[str, str, int], _Order] = {}
            for first, earlier_uses in enumerate(uses if counter else uses[:second]):
                for earlier, later in ((a, b) for a in earlier_uses for b in later_uses if self._clash(a, b)):
                    place = self.places[later.tile.name]
                    copies = place.copies if earlier.tile == later.tile and place.counter == counter else 1
                    distance = 0 if first < second else copies
                    if distance and earlier == later and counter in symbols(later.row or 0):
                        continue  # each iteration has a row of its own
                    key = (earlier.pipe, later.pipe, distance)
                    # A flag is set again only after its wait, which the dependency in the other direction ensures.
                    copies = (
                        max(copies, nearest[key].copies) if key in nearest and nearest[key].first == first else copies
                    )
                    nearest[key] = _Order(first, earlier.pipe, second, later.pipe, distance, distance or copies)
            yield from nearest.values()

    def _clash(self, earlier: Access, later: Access) -> bool:
        if not (earlier.writes or later.writes) or earlier.pipe == later.pipe in self.machine.ordered_pipes:
            return False
        one, other = self.places[earlier.tile.name], self.places[later.tile.name]
        return one.level == other.level and one.offset < other.end and other.offset < one.end

    def _choose(self, needs: list[_Order], length: int) -> list[_Order]:
        def is_self_clash(need: _Order) -> bool:
            return need.first == need.second and need.source != need.destination

        chosen: list[_Order] = []
        taken = self.events_taken.copy()
        # Flags go first, since a round trip through another pipe often makes a barrier needless.
        for need in sorted(
            needs, key=lambda n: (not is_self_clash(n), n.source == n.destination, n.distance, n.second, -n.first)
        ):
            if _implied(need, chosen, length):
                continue
            pair = (need.source, need.destination)
            if need.source == need.destination:
                chosen.append(_Order(need.second - 1, need.source, need.second, need.source, 0))
            elif is_self_clash(need) or taken[pair] + need.copies > self.machine.events:
                chosen.append(_Order(need.second - 1, ALL_PIPES, need.second, ALL_PIPES, 0))
            else:
                taken[pair] += need.copies
                chosen.append(need)
        for order in reversed(chosen.copy()):
            others = [each for each in chosen if each is not order]
            if all(_implied(need, others, length) for need in sorted(needs, key=lambda n: n.second != order.second)):
                chosen = others
        return chosen


def _implied(need: _Order, orders: Sequence[_Order], length: int) -> bool:
    """Follows `need.first`'s completion from pipe to pipe through the existing flags, along the unrolled loop."""
    goal = need.second + need.distance * length
    knows_from: dict[str, int] = {}
    steps = sorted(
        (order.first + turn * length, order.second + (turn + order.distance) * length, order.source, order.destination)
        for turn in range(need.distance + 1)
        for order in orders
    )
    for raised, awaited, source, destination in steps:
        if raised < need.first or awaited > goal:
            continue
        if source == ALL_PIPES:
            return True
        if source == need.source or knows_from.get(source, goal + 1) <= raised:
            knows_from[destination] = min(awaited, knows_from.get(destination, awaited))
    return need.destination in knows_from
