"""Gives the values that outlive an iteration their places, so that no loop of the host's copies anything.

A carried value has two slots, which swap roles with each iteration. Collected rows are written where they will stay.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from buildsys.ir.execute import Buffer, Loop, Plan
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Index, maximum, symbols
from buildsys.ir.tile import Repeated


def loop_buffers(loops: Sequence[Repeated]) -> Iterator[tuple[Value, Buffer]]:
    def placed(value: Value, slot: Index, offset: Index = 0) -> tuple[Value, Buffer]:
        return value, Buffer(value.name, value.dtype, value.shape, "loop", offset, slot=slot)

    first = 0
    for loop in (each.loop for each in loops):
        for carry in loop.carries:
            yield placed(carry.initial, first)
            yield placed(carry.current, first + loop.counter % 2)
            yield placed(carry.next, first + (loop.counter + 1) % 2)
            yield placed(carry.final, first + loop.trips % 2)
            first += 2
        for row, rows in loop.collected.items():
            yield placed(row, first, loop.counter * maximum(rows.shape[1], 0) * rows.dtype.bytes)
            yield placed(rows, first)
            first += 1


def with_loops(plan: Plan, repeated: Sequence[Repeated], numbers: Mapping[Value, int]) -> Plan:
    """A body that does not run may have any shapes, so its requirements are waived and its extents kept at zero."""
    requirements, buffers = list(plan.requirements), list(plan.buffers)
    loops: list[Loop] = []
    for each in repeated:
        loop, span = each.loop, each.span
        heads = {symbol: numbers[value] for symbol, value in loop.measured.items()}
        copies = tuple((numbers[carry.next], numbers[carry.current]) for carry in loop.carries if loop.flag)
        loops.append(Loop(span, loop.counter, loop.condition, heads, ends_segments=False, copies=copies))
        for requirement in loop.body.requirements:
            condition = requirement.condition
            for around in loops:
                if span.start in around.launches:
                    condition = maximum(condition, -1 - around.condition)
            requirements.append(replace(requirement, condition=condition))
    inside = {buffer for loop in loops for position in loop.launches for buffer in plan.launches[position].writes}
    for number, buffer in enumerate(buffers):
        if number in inside or buffer.place == "loop":
            buffers[number] = replace(buffer, shape=tuple(maximum(extent, 0) for extent in buffer.shape))
    plan = replace(plan, requirements=tuple(requirements), buffers=tuple(buffers))
    for position in reversed(range(len(loops))):
        outer = loops[position]
        waits = any(inner.ends_segments and inner.launches.start in outer.launches for inner in loops[position:])
        loops[position] = replace(outer, ends_segments=waits or _changes_layout(plan, outer))
    return replace(plan, loops=tuple(loops))


def _changes_layout(plan: Plan, loop: Loop) -> bool:
    if loop.measured or any(each.launch in loop.launches for each in plan.measures):
        return True
    launches = [plan.launches[position] for position in loop.launches]
    sizes = [plan.buffers[buffer].bytes for launch in launches for buffer in (*launch.reads, *launch.writes)]
    sizes += [index for launch in launches for call in launch.calls for index in (call.guard, call.dispatch.blocks)]
    return any(loop.counter in symbols(index) for index in sizes)
