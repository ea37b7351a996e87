"""The tables by which a persistent kernel finds each task's arguments, and what it must wait for.

Whatever depends on the shapes is a word of the kernel's arguments, and the tables hold the positions of those words.
In order, the words are: the buffers' pointers, offsets of posted results, offsets of receive buffers, and sizes.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from itertools import accumulate

from buildsys.ir.block import POSTED_UNIT, Kernel, PostedCopy, Subgrid, TaskTables, Wait
from buildsys.ir.execute import Call, Plan
from buildsys.ir.symbolic import Index, Shape, ceil_divide, maximum
from buildsys.ir.tile import Group
from buildsys.passes.execute.bands import Bands
from buildsys.passes.execute.posted_results import PostedResults, edges_left

# Counters are a cache line apart, so that polling one does not slow the atomics on another.
COUNTER_STRIDE = 32
_COUNTER_BYTES = 4 * COUNTER_STRIDE


def table_bytes_of(call: Call, edges: int) -> int:
    """The most that a subgrid adds to the tables and the words, apart from its own pointers and sizes."""
    entries = len(Subgrid._fields) + len(call.buffers) + call.dispatch.members * len(call.sizes)
    return 2 * entries + 6 * 8 + edges * 2 * len(Wait._fields)


class TaskGraph:
    """Has a subgrid for each of `calls`: the launches of `stretch` that are not skipped, by position."""

    def __init__(
        self,
        plan: Plan,
        groups: Sequence[Group],
        kernels: Mapping[str, Kernel],
        stretch: range,
        calls: Mapping[int, Call],
        bands: Mapping[int, Bands | None],
        post: PostedResults,
        counters_buffer: int,
    ) -> None:
        plan = edges_left(plan, stretch, calls, post) if post.sizes else plan
        self._plan, self._groups, self._bands, self._post = plan, groups, bands, post
        homes = [each for each in post.sizes if plan.buffers[each].place != "arena"]
        given = (each for call in calls.values() for each in call.buffers if each not in post.sizes)
        self.pointers = {buffer: word for word, buffer in enumerate(dict.fromkeys((counters_buffer, *given, *homes)))}
        self._posted = {buffer: len(self.pointers) + word for word, buffer in enumerate(post.sizes)}
        offsets = dict.fromkeys(
            offset for receive_buffer in post.receive_buffers.values() for offset in receive_buffer.values()
        )
        self._receive_buffers = {
            offset: len(self.pointers) + len(self._posted) + word for word, offset in enumerate(offsets)
        }
        # The first counter hands out tickets on the CPU, and counts resident blocks on CUDA. Posted results follow.
        *starts, end = accumulate((-(-size // _COUNTER_BYTES) for size in post.sizes.values()), initial=1)
        self._offsets = (*(start * _COUNTER_BYTES for start in starts), *offsets)
        self.sentinels = range(COUNTER_STRIDE, end * COUNTER_STRIDE)
        self.counters: Index = end
        self._sizes: dict[Index, int] = {}
        self.names = list(dict.fromkeys(call.kernel for call in calls.values()))
        self.receive_bytes = dict.fromkeys(self.names, 0)
        self._tickets: Index = 0
        self._subgrids: list[Subgrid] = []
        self._waits: list[Wait] = []
        self._posted_copies: list[PostedCopy] = []
        self._arguments: list[int] = []
        self._numbers = {position: number for number, position in enumerate(calls)}
        self._finished: dict[int, set[int]] = {}  # by launch, all that has ended before any of its tasks goes on
        self._partials: dict[int, tuple[Index, Index]] = {}  # start and size, by the launch that used them last
        for position, awaited in _awaited(plan, stretch, calls).items():
            self._add_subgrid(position, calls[position], awaited, kernels[calls[position].kernel].partial_bytes)
        self._tickets_word = self._word(self._tickets)

    @property
    def sizes(self) -> Shape:
        return (*self._offsets, *self._sizes)

    @property
    def bytes(self) -> int:
        entries = sum(map(len, (*self._subgrids, *self._waits, *self._posted_copies, self._arguments)))
        return 8 * (len(self.pointers) + len(self.sizes)) + 2 * entries

    def tables(self) -> TaskTables:
        awaited, pointers = {wait.subgrid for wait in self._waits}, len(self.pointers)
        return TaskTables(
            tuple(subgrid._replace(is_awaited=int(n in awaited)) for n, subgrid in enumerate(self._subgrids)),
            tuple(self._waits),
            tuple(self._posted_copies),
            tuple(self._arguments),
            words=pointers + len(self.sizes),
            posted_words=range(pointers, pointers + len(self._posted)),
            receive_words=range(pointers + len(self._posted), pointers + len(self._offsets)),
            tickets_word=self._tickets_word,
            counter_stride=COUNTER_STRIDE,
        )

    def _word(self, size: Index) -> int:
        return len(self.pointers) + len(self._offsets) + self._sizes.setdefault(size, len(self._sizes))

    def _add_subgrid(self, position: int, call: Call, awaited: set[int], partial_bytes: int) -> None:
        first_wait, first_copy, first_argument = len(self._waits), len(self._posted_copies), len(self._arguments)
        self._add_waits(position, awaited)
        pointers = ChainMap(self._add_posted_copies(position, call.kernel), self._posted, self.pointers)
        blocks, members = maximum(call.dispatch.blocks, 0), call.dispatch.members
        each_has = len(call.buffers) // members
        for member in range(members):
            self._arguments += [pointers[buffer] for buffer in call.buffers[member * each_has :][:each_has]]
            self._arguments += map(self._word, call.sizes)
        partials = self._claim_partials(position, blocks * members * partial_bytes) if partial_bytes else 0
        bands = self._bands.get(position)
        count = maximum(bands.count, 0) if bands else 0
        words = map(self._word, (self._tickets, blocks, bands.tasks if bands else 0, count, self.counters, partials))
        kernel, arguments = self.names.index(call.kernel), each_has + len(call.sizes)
        spans = (first_wait, len(self._waits), first_copy, len(self._posted_copies))
        self._subgrids.append(Subgrid(kernel, members, first_argument, arguments, *spans, 0, *words))
        self._tickets += maximum(blocks * members, 1)
        self.counters += 1 + count

    def _add_posted_copies(self, position: int, kernel: str) -> dict[int, int]:
        """Returns the pointer by which the subgrid reads each buffer that it collects."""
        receive_buffer, collected = self._post.receive_buffers.get(position, {}), self._post.collected.get(position, ())
        targets = {
            each: self._receive_buffers[receive_buffer[each]] if each in receive_buffer else self.pointers[each]
            for each in collected
        }
        for buffer, target in targets.items():
            units, bits = self._post.sizes[buffer] // POSTED_UNIT, 8 * self._plan.buffers[buffer].dtype.bytes
            self._posted_copies.append(PostedCopy(self._posted[buffer], target, units, bits))
        self.receive_bytes[kernel] = max(self.receive_bytes[kernel], sum(self._post.sizes[each] for each in collected))
        return targets

    def _add_waits(self, position: int, awaited: set[int]) -> None:
        """Each wait is a round trip to memory, so those that another implies are left out."""
        shares = {earlier: self._shares(earlier, position) for earlier in sorted(awaited)}
        whole = [earlier for earlier in shares if not shares[earlier]]
        implied = set[int]().union(*(self._finished[earlier] for earlier in whole))
        for earlier in (each for each in shares if each not in implied):
            own, theirs = map(self._word, shares[earlier]) if shares[earlier] else (0, 0)
            self._waits.append(Wait(self._numbers[earlier], own, theirs))
        self._finished[position] = implied.union(whole)

    def _shares(self, earlier: int, position: int) -> tuple[Index, ...]:
        """If the launch reads the earlier one's result band by band: how many of its elements a band of each has."""
        launch, own, theirs = self._plan.launches[position], self._bands.get(position), self._bands.get(earlier)
        read = [value for value in self._groups[earlier].written if value in self._groups[position].arguments]
        is_one = len(read) == 1 and len(set(self._plan.launches[earlier].writes) & set(launch.reads)) == 1
        if not (own and theirs and is_one) or earlier in launch.overwrites:
            return ()
        is_banded = read[0] in own.elements and read[0] in theirs.elements
        return tuple(maximum(each.elements[read[0]], 1) for each in (own, theirs)) if is_banded else ()

    def _claim_partials(self, position: int, size: Index) -> Index:
        """Reuses the memory of a finished subgrid if one has that size, since each run has to zero all of it."""
        free = (n for n, (_, theirs) in self._partials.items() if theirs == size and n in self._finished[position])
        if (earlier := next(free, None)) is not None:
            self._partials[position] = self._partials.pop(earlier)
        else:
            self._partials[position] = (self.counters, size)
            self.counters += ceil_divide(size, _COUNTER_BYTES)
        return self._partials[position][0]


def _awaited(plan: Plan, stretch: range, working: Mapping[int, Call]) -> dict[int, set[int]]:
    """The launches that each one waits for. A skipped launch is a link of the next that is not."""
    homes: dict[int, int] = {}
    for position in reversed(stretch):
        homes[position] = position if position in working else homes[position + 1]
    awaited = {position: set[int]() for position in working}
    for position, home in homes.items():
        awaited[home] |= {homes[each] for each in plan.launches[position].after if each in stretch} - {home}
    return awaited
