"""Packs the tensors whose sizes are multiples of one expression, such as the batch, as tightly as fixed ones.

Their offsets are multiples of it too, but for alignment, so what does not overlap at one shape overlaps at none.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from buildsys.ir.execute import ALIGNMENT, Plan
from buildsys.ir.symbolic import Index, evaluate, nonnegative, round_up, symbols, terms

_TRIES = 8


@dataclass(frozen=True)
class Packing:
    """Each of `places` is a range of bytes, to be multiplied by `unit`."""

    unit: Index
    places: dict[int, range]

    @property
    def bytes(self) -> Index:
        return self.offset(_height(self.places))

    def offset(self, start: int) -> Index:
        """Aligned after it is multiplied, or a mask's byte for each token would take 256. What is rounded up moves by
        less than the alignment, so all that starts later makes way by that much."""
        return round_up(self.unit * start, ALIGNMENT) + ALIGNMENT * bisect_left(self._unaligned_starts, start)

    @cached_property
    def _unaligned_starts(self) -> list[int]:
        return sorted({each.start for each in self.places.values() if each.start % ALIGNMENT})


def pack(plan: Plan, lives: dict[int, range]) -> Packing:
    """`lives` has, by buffer, the launches during which it needs its memory. Takes the unit that has most bytes."""
    factored = {buffer: pair for buffer in lives if (pair := _factored(plan.buffers[buffer].bytes, plan))}
    totals: Counter[Index] = Counter()
    for unit, count in factored.values():
        totals[unit] += count * evaluate(unit, plan.dimensions)
    unit = max(totals, key=totals.__getitem__, default=1)
    counts = {buffer: count for buffer, (own, count) in factored.items() if own == unit}
    load: Counter[int] = Counter()
    for buffer, count in counts.items():
        load.update(dict.fromkeys(lives[buffer], count))
    peaks = {buffer: max(load[launch] for launch in lives[buffer]) for buffer in counts}
    # No one order is best for all graphs: largest first, those of the most crowded launch first, or the longest lived.
    by_size = sorted(counts, key=counts.__getitem__, reverse=True)
    by_life = sorted(counts, key=lambda buffer: len(lives[buffer]), reverse=True)
    orders = (by_size, sorted(by_size, key=peaks.__getitem__, reverse=True), by_life)
    tries = (places for order in orders for places in _retried(order, counts, lives))
    best, least = next(tries), max(load.values(), default=0)
    while _height(best) > least and (places := next(tries, None)):
        best = min(best, places, key=_height)
    return Packing(unit, best)


def _retried(order: list[int], counts: dict[int, int], lives: dict[int, range]) -> Iterator[dict[int, range]]:
    """After each try, the buffer that found room only at the top gets the first pick."""
    for _ in range(_TRIES):
        yield (places := _first_fit(order, counts, lives))
        top = max(places, key=lambda buffer: places[buffer].stop)
        order = [top, *(each for each in order if each != top)]


def _height(places: dict[int, range]) -> int:
    return max((each.stop for each in places.values()), default=0)


def _factored(size: Index, plan: Plan) -> tuple[Index, int] | None:
    """The size as a unit that is known when the run starts, and the bytes for each."""
    count = math.gcd(*terms(size).values())
    is_known = plan.unknown_at(0).isdisjoint(symbols(size)) and nonnegative(size)
    return (size // count, count) if is_known and count else None


def _first_fit(order: list[int], counts: dict[int, int], lives: dict[int, range]) -> dict[int, range]:
    places: dict[int, range] = {}
    taken: dict[int, list[range]] = {}  # by launch
    for buffer in order:
        start = 0
        for other in sorted({each for n in lives[buffer] for each in taken.get(n, ())}, key=lambda each: each.start):
            if other.start >= start + counts[buffer]:
                break
            start = max(start, other.stop)
        places[buffer] = range(start, start + counts[buffer])
        for launch in lives[buffer]:
            taken.setdefault(launch, []).append(places[buffer])
    return places
