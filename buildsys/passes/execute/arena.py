"""Places intermediate tensors in one arena, and orders the launches that share memory.

The arena is a row of slots. Each holds one tensor at a time and is as large as its largest, so every offset is a short
expression that is valid at every shape.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from buildsys.ir.execute import ALIGNMENT, Plan
from buildsys.ir.symbolic import Index, Symbol, evaluate, maximum, round_up, symbols


@dataclass(eq=False)
class _Slot:
    unknown: frozenset[Symbol]  # what was yet to be set when it was opened; growing with that would move others
    bytes: Index = 0
    typical_bytes: int = 0
    tenants: list[int] = field(default_factory=list)


def plan_arena(plan: Plan, reuse: bool) -> Plan:
    users = plan.users()
    ending: dict[int, list[int]] = {}
    for buffer, numbers in users.items():
        ending.setdefault(max(numbers), []).append(buffer)
    slots: list[_Slot] = []
    free: list[_Slot] = []
    homes: dict[int, _Slot] = {}
    launches = []
    for number, launch in enumerate(plan.launches):
        after = {users[buffer][0] for buffer in launch.reads if buffer in users}
        for buffer in launch.writes:
            if plan.buffers[buffer].place != "arena":
                continue
            size = plan.buffers[buffer].bytes
            typical = evaluate(size, plan.dimensions)
            if slot := _best_fit([each for each in free if each.unknown.isdisjoint(symbols(size))], typical):
                free.remove(slot)
                after.update(users[slot.tenants[-1]])
            else:
                slots.append(slot := _Slot(plan.unknown_at(number)))
            slot.bytes, slot.typical_bytes = maximum(slot.bytes, size), max(slot.typical_bytes, typical)
            slot.tenants.append(buffer)
            homes[buffer] = slot
        if reuse:
            free += [homes[each] for each in ending.get(number, ()) if each in homes]
        launches.append(replace(launch, after=tuple(sorted(after))))
    buffers = list(plan.buffers)
    offset: Index = 0
    for slot in slots:
        for tenant in slot.tenants:
            buffers[tenant] = replace(buffers[tenant], offset=offset)
        offset = offset + round_up(slot.bytes, ALIGNMENT)
    return replace(plan, buffers=tuple(buffers), launches=tuple(launches), arena_bytes=offset)


def in_one_line(plan: Plan) -> Plan:
    """Makes each launch wait for the one before it, so that no two branches run side by side."""
    launches = (replace(launch, after=(number - 1,) if number else ()) for number, launch in enumerate(plan.launches))
    return replace(plan, launches=tuple(launches))


def _best_fit(free: list[_Slot], size: int) -> _Slot | None:
    """The smallest slot that is large enough; or else the largest, which has least to grow."""
    return min(free, key=lambda slot: (slot.typical_bytes < size, abs(slot.typical_bytes - size)), default=None)
