"""Stitches launches into one persistent kernel, in which each task waits only for the tasks whose results it needs.

Workers take tickets, and the tickets number every launch's tasks in the plan's order. So whatever a task waits for is
already in some worker's hands, and the kernel ends however few workers there are.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from buildsys.ir import block
from buildsys.ir.block import Dispatch, Kernel, Stage, Wait
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import IN_SLOTS, Buffer, Call, Launch, Plan, Work
from buildsys.ir.symbolic import Index, Symbol, bounds, ceil_divide, coordinate, maximum, total
from buildsys.ir.target import Persistence
from buildsys.ir.tile import Group
from buildsys.passes.execute.bands import find_bands

# A kernel's arguments may have 32 KB on CUDA.
_MOST_WORDS = 3500
_WORDS_OF_A_STAGE = 8
# Counters are a cache line apart, so that those who wait on one do not slow those who add to another.
_COUNTER_STRIDE = 32


def stitch_persistent(
    plan: Plan, groups: Sequence[Group], kernels: Mapping[str, Kernel], persistence: Persistence
) -> tuple[Plan, dict[str, Kernel]]:
    """Each stretch between two of the host's steps becomes two launches: one zeroes counters, one does it all."""
    buffers, launches = list(plan.buffers), list[Launch]()
    made = {
        name: replace(each, is_stitched=True, dispatch=replace(each.dispatch, members=1))
        for name, each in kernels.items()
    }
    slot = max((bounds(each.slot)[1] + 1 for each in buffers if each.place in IN_SLOTS), default=0)
    moved = {len(plan.launches): 0}
    for number, stretch in enumerate(_stretches(plan)):
        moved[stretch.start] = len(launches)
        table = _Table(plan, groups, stretch, counters=len(buffers))
        length = table.counters * _COUNTER_STRIDE
        buffers.append(Buffer("counters", DType.INT32, (length,), "loop", slot=slot + number))
        for kernel, call in (_clearing(persistence, length, len(buffers) - 1), table.kernel(made, persistence)):
            made[kernel.name] = kernel
            after = (len(launches) - 1,) if launches else ()
            launches.append(Launch(kernel.name, (), (call,), (), (), after))
        own = [plan.launches[position] for position in stretch]
        work = Work(total(each.work.operations for each in own), total(each.work.bytes for each in own))
        launches[-1] = replace(launches[-1], nodes=tuple(node for each in own for node in each.nodes), work=work)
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


def _stretches(plan: Plan) -> Iterator[range]:
    ends = {0, len(plan.launches), *(each.launch + 1 for each in plan.measures)}
    ends |= {end for loop in plan.loops for end in (loop.launches.start, loop.launches.stop)}
    for start, stop in pairwise(sorted(ends)):
        words: set[object] = set()
        for position in range(start, stop):
            call = plan.launches[position].calls[-1]
            if len(words) > _MOST_WORDS:
                yield range(start, position)
                start, words = position, set()
            words |= {*call.buffers, *map(str, call.sizes), *((position, each) for each in range(_WORDS_OF_A_STAGE))}
        yield range(start, stop)


class _Table:
    """The stages of one stretch. Whatever depends on the shapes is a word of the kernel's arguments."""

    def __init__(self, plan: Plan, groups: Sequence[Group], stretch: range, counters: int) -> None:
        calls = {position: plan.launches[position].calls[-1] for position in stretch}
        self.pointers = {
            each: n for n, each in enumerate(dict.fromkeys((counters, *(b for c in calls.values() for b in c.buffers))))
        }
        self.sizes: dict[Index, int] = {}
        self.names = list(dict.fromkeys(call.kernel for call in calls.values()))
        self.stages: list[Stage] = []
        self.waits: list[Wait] = []
        self.arguments: list[int] = []
        self.counters: Index = 1  # The first deals the tickets.
        bands = {position: find_bands(groups[position]) for position in stretch}
        tickets: Index = 0
        for position, call in calls.items():
            launch, own, first_wait = plan.launches[position], bands[position], len(self.waits)
            for earlier in (each for each in launch.after if each in stretch):
                theirs = bands[earlier]
                read = [value for value in groups[earlier].written if value in groups[position].arguments]
                is_banded = len(read) == 1 and len(set(plan.launches[earlier].writes) & set(launch.reads)) == 1
                if (
                    own
                    and theirs
                    and is_banded
                    and earlier not in launch.overwrites
                    and read[0] in own.elements.keys() & theirs.elements.keys()
                ):
                    shares = (self._word(maximum(each.elements[read[0]], 1)) for each in (own, theirs))
                    self.waits.append(Wait(earlier - stretch.start, *shares))
                else:
                    self.waits.append(Wait(earlier - stretch.start, 0, 0))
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

    def kernel(self, kernels: Mapping[str, Kernel], persistence: Persistence) -> tuple[Kernel, Call]:
        parts = [kernels[name] for name in self.names]
        dispatch = persistence.dispatch([each.dispatch for each in parts])
        values = {
            "parts": [{"name": each.name, "threads": each.dispatch.threads} for each in parts],
            "stages": self.stages,
            "waits": self.waits,
            "argument_words": self.arguments,
            "words": len(self.pointers) + len(self.sizes),
            "tickets_word": self.tickets,
            "counter_stride": _COUNTER_STRIDE,
            **persistence.values(dispatch),
        }
        name = f"persistent_{hashlib.sha256(repr(values).encode()).hexdigest()[:10]}"
        call = Call(0, name, tuple(self.pointers), tuple(self.sizes), dispatch)
        return Kernel(name, persistence.file, (), (), (), dispatch, values), call


def _clearing(persistence: Persistence, length: Index, buffer: int) -> tuple[Kernel, Call]:
    size, threads = Symbol("size0", 0, 1 << 48), persistence.clearing_threads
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
    kernel = Kernel(
        "zero_counters", persistence.shell, (counters,), (size,), (function,), dispatch, persistence.values(dispatch)
    )
    return kernel, Call(0, kernel.name, (buffer,), (length,), dispatch)
