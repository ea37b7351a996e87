"""Stitches launches into one persistent kernel, in which each task waits only for the tasks whose results it needs.

Tickets number every launch's tasks in the plan's order, and each worker does its own in that order. So the first task
that has not ended can always run, and the kernel ends however few workers there are.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from buildsys.ir import block
from buildsys.ir.block import Dispatch, Kernel, Stage, Wait
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import IN_SLOTS, Buffer, Call, Launch, Plan
from buildsys.ir.symbolic import Index, Symbol, bounds, ceil_divide, coordinate, maximum, nonnegative
from buildsys.ir.target import Persistence
from buildsys.ir.tile import Group, Schedule
from buildsys.passes.execute.bands import Bands, find_bands
from buildsys.passes.execute.calls import (
    all_of,
    between_host_steps,
    diverted,
    is_skipping,
    skipping,
    typical_call,
    work_of_all,
)

# A kernel's arguments may have 32 KB on CUDA, where they and the tables are also copied to shared memory.
_MOST_BYTES = 28_000
_STAGE_BYTES = 2 * len(Stage._fields) + 5 * 8  # with the words that it may add
_WAIT_BYTES = 2 * len(Wait._fields)
# Counters are a cache line apart, so that those who wait on one do not slow those who add to another.
_COUNTER_STRIDE = 32


def stitch_persistent(
    plan: Plan,
    groups: Sequence[Group],
    kernels: Mapping[str, Kernel],
    schedules: Mapping[str, Schedule],
    persistence: Persistence,
) -> tuple[Plan, dict[str, Kernel]]:
    """Each stretch between two of the host's steps gets two launches: one zeroes counters, one does it all.

    Its own launches stay, for the shapes at which some of them have other schedules than at the typical one.
    """
    buffers, launches, made = list(plan.buffers), list[Launch](), dict(kernels)
    calls = [typical_call(plan, launch) for launch in plan.launches]
    slot = max((bounds(each.slot)[1] + 1 for each in buffers if each.place in IN_SLOTS), default=0)
    moved = {len(plan.launches): 0}
    for number, stretch in enumerate(_stretches(plan, calls)):
        first = moved[stretch.start] = len(launches)
        working = {position: calls[position] for position in stretch if not is_skipping(calls[position])}
        bands = {n: find_bands(groups[n], schedules[c.kernel]) for n, c in working.items() if c.kernel in schedules}
        table = _Table(plan, groups, working, bands, _awaited(plan, stretch, working), counters=len(buffers))
        length, guard = table.counters * _COUNTER_STRIDE, all_of(call.guard for call in working.values())
        buffers.append(Buffer("counters", DType.INT32, (length,), "loop", slot=slot + number))
        parts = [kernels[name].as_part("task") for name in table.names]
        stitched = (_clearing(persistence, length, len(buffers) - 1), table.kernel(parts, persistence))
        made |= {each.name: each for each in (*parts, *(kernel for kernel, _ in stitched))}
        own = [plan.launches[position] for position in stretch]
        for launch in () if nonnegative(guard) else own:
            after = (*[first - 1] * bool(first), *(n - stretch.start + first for n in launch.after if n in stretch))
            launches.append(replace(diverted(launch, skipping(guard, stitched[1][0].name)), after=after, overwrites=()))
        after = tuple(range(max(first - 1, 0), len(launches)))
        for kernel, call in stitched:
            idle = Launch(kernel.name, (), (skipping(0, kernel.name),), (), (), after)
            launches.append(diverted(idle, replace(call, guard=guard)))
            after = (len(launches) - 1,)
        nodes = tuple(node for each in own for node in each.nodes)
        launches[-1] = replace(launches[-1], nodes=nodes, work=work_of_all(own))
        moved[stretch.stop] = len(launches)
    return replace(
        plan,
        buffers=tuple(buffers),
        launches=tuple(launches),
        measures=tuple(replace(each, launch=moved[each.launch + 1] - 1) for each in plan.measures),
        loops=tuple(
            replace(each, launches=range(moved[each.launches.start], moved[each.launches.stop])) for each in plan.loops
        ),
    ), made


def _stretches(plan: Plan, calls: Sequence[Call]) -> Iterator[range]:
    """A stretch ends only after a launch that works, so never within a chain."""
    for whole in between_host_steps(plan):
        start, table_bytes, words = whole.start, 0, set[object]()
        for position in (each for each in whole if not is_skipping(calls[each])):
            call = calls[position]
            words |= {*call.buffers, *map(str, call.sizes)}
            table_bytes += _STAGE_BYTES + 2 * (len(call.buffers) + call.dispatch.members * len(call.sizes))
            table_bytes += _WAIT_BYTES * len(plan.launches[position].after)
            if table_bytes + 8 * len(words) > _MOST_BYTES or position == whole[-1]:
                yield range(start, position + 1)
                start, table_bytes, words = position + 1, 0, set()


def _awaited(plan: Plan, stretch: range, working: Collection[int]) -> dict[int, set[int]]:
    """For each launch that works, those that it waits for. A skipped one is a link of the next that works."""
    homes: dict[int, int] = {}
    for position in reversed(stretch):
        homes[position] = position if position in working else homes[position + 1]
    awaited = {position: set[int]() for position in working}
    for position, home in homes.items():
        awaited[home] |= {homes[each] for each in plan.launches[position].after if each in stretch} - {home}
    return awaited


class _Table:
    """The stages of one stretch. Whatever depends on the shapes is a word of the kernel's arguments."""

    def __init__(
        self,
        plan: Plan,
        groups: Sequence[Group],
        calls: Mapping[int, Call],
        bands: Mapping[int, Bands | None],
        edges: Mapping[int, set[int]],
        counters: int,
    ) -> None:
        self.pointers = {
            each: n for n, each in enumerate(dict.fromkeys((counters, *(b for c in calls.values() for b in c.buffers))))
        }
        self.sizes: dict[Index, int] = {}
        self.names = list(dict.fromkeys(call.kernel for call in calls.values()))
        self.stages: list[Stage] = []
        self.waits: list[Wait] = []
        self.arguments: list[int] = []
        self.counters: Index = 1  # The first deals the tickets, or counts the workers.
        numbers = {position: number for number, position in enumerate(calls)}
        finished: dict[int, set[int]] = {}  # by launch, all that has ended before any of its tasks does
        tickets: Index = 0
        for position, call in calls.items():
            own, first_wait = bands.get(position), len(self.waits)
            awaited = sorted(edges[position])
            shares = {each: _shares(plan, groups, bands, each, position) for each in awaited}
            finished[position] = set().union(*(finished[each] for each in awaited if not shares[each]))
            for earlier in (each for each in awaited if each not in finished[position]):
                self.waits.append(
                    Wait(numbers[earlier], *(map(self._word, shares[earlier]) if shares[earlier] else (0, 0)))
                )
            finished[position].update(each for each in awaited if not shares[each])
            blocks, members = maximum(call.dispatch.blocks, 0), call.dispatch.members
            first_argument, each_has = len(self.arguments), len(call.buffers) // members
            for member in range(members):
                self.arguments += [self.pointers[buffer] for buffer in call.buffers[member * each_has :][:each_has]]
                self.arguments += map(self._word, call.sizes)
            count = maximum(own.count, 0) if own else 0
            words = map(self._word, (tickets, blocks, own.tasks if own else 0, count, self.counters))
            self.stages.append(
                Stage(
                    self.names.index(call.kernel),
                    members,
                    first_argument,
                    each_has + len(call.sizes),
                    first_wait,
                    len(self.waits),
                    *words,
                )
            )
            tickets, self.counters = tickets + maximum(blocks * members, 1), self.counters + 1 + count
        self.tickets = self._word(tickets)

    def _word(self, size: Index) -> int:
        return len(self.pointers) + self.sizes.setdefault(size, len(self.sizes))

    def kernel(self, parts: Sequence[Kernel], persistence: Persistence) -> tuple[Kernel, Call]:
        words = len(self.pointers) + len(self.sizes)
        entries = sum(map(len, (*self.stages, *self.waits, self.arguments)))
        dispatch, own = persistence.launch(parts, 8 * words + 2 * entries)
        values = {
            "stages": self.stages,
            "waits": self.waits,
            "argument_words": self.arguments,
            "words": words,
            "tickets_word": self.tickets,
            "counter_stride": _COUNTER_STRIDE,
            **own,
        }
        name = f"persistent_{hashlib.sha256(repr(values).encode()).hexdigest()[:10]}"
        call = Call(0, name, tuple(self.pointers), tuple(self.sizes), dispatch)
        return Kernel(name, persistence.file, (), (), (), dispatch, values), call


def _shares(
    plan: Plan, groups: Sequence[Group], bands: Mapping[int, Bands | None], earlier: int, position: int
) -> tuple[Index, ...]:
    """If the launch reads the earlier one's result band by band: how many of its elements a band of each has."""
    launch, own, theirs = plan.launches[position], bands.get(position), bands.get(earlier)
    read = [value for value in groups[earlier].written if value in groups[position].arguments]
    is_one = len(read) == 1 and len(set(plan.launches[earlier].writes) & set(launch.reads)) == 1
    if not (own and theirs and is_one) or earlier in launch.overwrites:
        return ()
    is_banded = read[0] in own.elements and read[0] in theirs.elements
    return tuple(maximum(each.elements[read[0]], 1) for each in (own, theirs)) if is_banded else ()


def _clearing(persistence: Persistence, length: Index, buffer: int) -> tuple[Kernel, Call]:
    size, (threads, values) = Symbol("size0", 0, 1 << 48), persistence.clearing()
    counters, task, thread = (
        block.Buffer("tensor0", DType.INT32, "global", size),
        Symbol("task", 0, 0),
        coordinate("thread", max(threads, 2)),
    )
    turns = ceil_divide(size // _COUNTER_STRIDE - thread, threads)
    turn = coordinate("turn", size)
    zero = block.Assign(
        block.Element(counters, (turn * threads + thread) * _COUNTER_STRIDE), block.Number(0, DType.INT32)
    )
    shared = block.Buffer("shared", DType.UINT8, "shared", 0)
    function = block.Function("run_task", (task, thread), (shared,), (block.For(turn, turns, "serial", (zero,)),))
    dispatch = Dispatch(1, threads)
    kernel = Kernel("zero_counters", persistence.shell, (counters,), (size,), (function,), dispatch, values)
    return kernel, Call(0, kernel.name, (buffer,), (length,), dispatch)
