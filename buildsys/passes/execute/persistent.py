"""Stitches launches into one persistent kernel, in which each task waits only for the tasks whose results it needs.

A task's ticket is its number in the plan's order, and each worker runs its own tasks in that order. So the first
unfinished task can always run, and the kernel ends however few workers there are.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from buildsys.ir import block
from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import IN_SLOTS, Buffer, Call, Launch, Plan
from buildsys.ir.symbolic import Index, Symbol, bounds, coordinate, minimum, nonnegative, round_up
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
from buildsys.passes.execute.posted_results import PostedResults, choose_posted_results, shows_bits_of_floats
from buildsys.passes.execute.task_graph import COUNTER_STRIDE, TaskGraph, table_bytes_of

# A kernel's arguments may have 32 KB on CUDA, where they and the tables are also copied to shared memory.
_MOST_BYTES = 28_000
_ZEROED_BY_A_TASK = 1024


def stitch_persistent(
    plan: Plan,
    groups: Sequence[Group],
    kernels: Mapping[str, Kernel],
    schedules: Mapping[str, Schedule],
    persistence: Persistence,
    posts: bool,
) -> tuple[Plan, dict[str, Kernel], frozenset[int]]:
    """The launches between two steps of the host become two: one clears the counters, and one runs all the tasks.

    Its own launches stay, for the shapes at which some of them have other schedules than at the typical one.
    Also returns the buffers that are posted.
    """
    buffers, launches, made = list(plan.buffers), list[Launch](), dict(kernels)
    calls = [typical_call(plan, launch) for launch in plan.launches]
    slot = max((bounds(each.slot)[1] + 1 for each in buffers if each.place in IN_SLOTS), default=0)
    moved, posted = {len(plan.launches): 0}, frozenset[int]()
    posts = posts and not shows_bits_of_floats(groups)
    for number, stretch in enumerate(_stretches(plan, calls)):
        first = moved[stretch.start] = len(launches)
        working = {position: calls[position] for position in stretch if not is_skipping(calls[position])}
        bands = {n: _bands_of(groups[n], call, schedules.get(call.kernel)) for n, call in working.items()}
        wanted = choose_posted_results(plan, stretch, working, kernels, persistence) if posts else PostedResults()
        for post in (wanted, PostedResults()):
            tasks = TaskGraph(plan, groups, kernels, stretch, working, bands, post, counters_buffer=len(buffers))
            if tasks.bytes <= _MOST_BYTES:
                break
        posted = posted.union(post.sizes)
        length = round_up(tasks.counters * COUNTER_STRIDE, _ZEROED_BY_A_TASK)
        guard = all_of((*(call.guard for call in working.values()), post.guard))
        buffers.append(Buffer("counters", DType.INT32, (length,), "loop", slot=slot + number))
        parts = [kernels[name].as_part("task") for name in tasks.names]
        stitched = (
            _clearing(persistence, length, tasks.sentinels, len(buffers) - 1),
            _resident(persistence, tasks, parts),
        )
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
    stitched_plan = replace(
        plan,
        buffers=tuple(buffers),
        launches=tuple(launches),
        measures=tuple(replace(each, launch=moved[each.launch + 1] - 1) for each in plan.measures),
        loops=tuple(
            replace(each, launches=range(moved[each.launches.start], moved[each.launches.stop])) for each in plan.loops
        ),
    )
    return stitched_plan, made, posted


def _bands_of(group: Group, call: Call, schedule: Schedule | None) -> Bands | None:
    """Bands count tiles, so they hold only for a call with one task a tile. A chain has no schedule, and a template
    may split a tile over a cluster or give a task several."""
    bands = find_bands(group, schedule) if schedule else None
    return bands if bands and bands.count * bands.tasks == call.dispatch.blocks else None


def _stretches(plan: Plan, calls: Sequence[Call]) -> Iterator[range]:
    """A stretch ends only after a launch that is not skipped, so never within a chain."""
    for whole in between_host_steps(plan):
        start, table_bytes, words = whole.start, 0, set[object]()
        for position in (each for each in whole if not is_skipping(calls[each])):
            call = calls[position]
            words |= {*call.buffers, *map(str, call.sizes)}
            table_bytes += table_bytes_of(call, len(plan.launches[position].after))
            if table_bytes + 8 * len(words) > _MOST_BYTES or position == whole[-1]:
                yield range(start, position + 1)
                start, table_bytes, words = position + 1, 0, set()


def _resident(persistence: Persistence, tasks: TaskGraph, parts: Sequence[Kernel]) -> tuple[Kernel, Call]:
    tables = tasks.tables()
    dispatch, record = persistence.launch(tables, parts, list(tasks.receive_bytes.values()), tasks.bytes)
    identity = repr((tables, dispatch, [each.name for each in parts]))
    name = f"persistent_{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
    return Kernel(name, record, (), (), (), dispatch), Call(0, name, tuple(tasks.pointers), tasks.sizes, dispatch)


def _clearing(persistence: Persistence, length: Index, sentinels: range, buffer: int) -> tuple[Kernel, Call]:
    """Sets every bit of the words in `sentinels`, and zeroes the others."""
    sizes = size, end = tuple(Symbol(f"size{number}", 0, 1 << 48) for number in range(2))
    record, threads = persistence.clearing
    counters = block.Buffer("tensor0", DType.INT32, "global", size)
    task, thread = Symbol("task", 0, 1 << 38), coordinate("thread", max(threads, 2))
    turn = coordinate("turn", _ZEROED_BY_A_TASK // threads)
    place = block.Element(counters, task * _ZEROED_BY_A_TASK + turn * threads + thread)
    is_sentinel = block.Integer(minimum(place.index - sentinels.start, end - 1 - place.index), DType.BOOL)
    word = block.Apply("select", (is_sentinel, *(block.Number(each, DType.INT32) for each in (-1, 0))), DType.INT32)
    clearing = block.For(turn, _ZEROED_BY_A_TASK // threads, "serial", (block.Assign(place, word),))
    function = block.Function(
        "run_task", (task, thread), (block.Buffer("shared", DType.UINT8, "shared", 0),), (clearing,)
    )
    dispatch = Dispatch(length // _ZEROED_BY_A_TASK, threads)
    kernel = Kernel("zero_counters", record, (counters,), sizes, (function,), Dispatch(0, threads))
    return kernel, Call(0, kernel.name, (buffer,), (length, sentinels.stop), dispatch)
