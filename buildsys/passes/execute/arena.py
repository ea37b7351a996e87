"""Places intermediate tensors in one arena, and orders the launches that share memory.

The arena is a row of slots. Each holds one tensor at a time and is as large as its largest, so every offset is a short
expression that is valid at every shape.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field, replace

from buildsys.ir.execute import ALIGNMENT, Plan
from buildsys.ir.symbolic import Index, Symbol, evaluate, maximum, round_up, symbols


@dataclass(eq=False)
class _Slot:
    unknown: frozenset[Symbol]  # what was yet to be set when it was opened; growing with that would move others
    bytes: Index = 0
    typical_bytes: int = 0
    tenants: list[int] = field(default_factory=list)


def plan_arena(plan: Plan, reuse: bool, lag: int = 0) -> Plan:
    """Memory rests for `lag` launches before it is used again."""
    ending: dict[int, list[int]] = {}
    for buffer, numbers in plan.users().items():
        ending.setdefault(max(numbers), []).append(buffer)
    aliased = {each.aliases for each in plan.buffers}
    slots: list[_Slot] = []
    free: list[_Slot] = []
    homes: dict[int, _Slot] = {}
    for number, launch in enumerate(plan.launches):
        for buffer in launch.writes:
            if plan.buffers[buffer].place != "arena":
                continue
            if (base := plan.buffers[buffer].aliases) is not None:
                homes[buffer] = homes[base]
                homes[buffer].tenants.append(buffer)
                continue
            size = plan.buffers[buffer].bytes
            typical = evaluate(size, plan.dimensions)
            if slot := _best_fit([each for each in free if each.unknown.isdisjoint(symbols(size))], typical):
                free.remove(slot)
            else:
                slots.append(slot := _Slot(plan.unknown_at(number)))
            slot.bytes, slot.typical_bytes = maximum(slot.bytes, size), max(slot.typical_bytes, typical)
            slot.tenants.append(buffer)
            homes[buffer] = slot
        if reuse:
            free += [homes[each] for each in ending.get(number - lag, ()) if each in homes and each not in aliased]
    buffers = list(plan.buffers)
    offset: Index = 0
    for slot in slots:
        for tenant in slot.tenants:
            buffers[tenant] = replace(buffers[tenant], offset=offset)
        offset = offset + round_up(slot.bytes, ALIGNMENT)
    return with_edges(replace(plan, buffers=tuple(buffers), arena_bytes=offset), homes)


def with_edges(plan: Plan, homes: Mapping[int, Hashable], posted: Container[int] = ()) -> Plan:
    """Each launch waits for the writers of what it reads, unless that is `posted`, and for the users of what it
    overwrites. One that reads the status waits for all before it. `homes` gives the slot of each buffer with one."""
    users, launches = plan.users(), []
    tenants: dict[Hashable, int] = {}
    unawaited: set[int] = set()
    for number, launch in enumerate(plan.launches):
        after = {users[buffer][0] for buffer in launch.reads if buffer in users and buffer not in posted}
        after |= unawaited if any(plan.buffers[each].place == "status" for each in launch.reads) else set()
        overwrites: set[int] = set()
        for buffer in launch.writes:
            if (base := plan.buffers[buffer].aliases) is not None:
                overwrites.update(
                    n for n, each in enumerate(plan.launches[:number]) if base in each.reads + each.writes
                )
            elif homes.get(buffer) in tenants:
                overwrites.update(users[tenants[homes[buffer]]])
            if buffer in homes:
                tenants[homes[buffer]] = buffer
        launches.append(replace(launch, after=tuple(sorted(after | overwrites)), overwrites=tuple(sorted(overwrites))))
        unawaited -= after | overwrites
        unawaited.add(number)
    return replace(plan, launches=tuple(launches))


def plan_roomy_arena(plan: Plan, reuse: bool, workspace: int) -> Plan:
    """Spends up to `workspace` more bytes at the typical shape, so that no task waits just to overwrite."""
    tight = plan_arena(plan, reuse)
    limit = evaluate(tight.arena_bytes, plan.dimensions) + workspace
    roomy = (plan_arena(plan, reuse, lag) for lag in (8, 4, 2, 1))
    return next((each for each in roomy if evaluate(each.arena_bytes, plan.dimensions) <= limit), tight)


def in_one_line(plan: Plan) -> Plan:
    """Makes each launch wait for the one before it, so that no two branches run side by side."""
    before = [(number - 1,) if number else () for number in range(len(plan.launches))]
    launches = (
        replace(launch, after=each, overwrites=each) for launch, each in zip(plan.launches, before, strict=True)
    )
    return replace(plan, launches=tuple(launches))


def _best_fit(free: list[_Slot], size: int) -> _Slot | None:
    """The smallest slot that is large enough; or else the largest, which has least to grow."""
    return min(free, key=lambda slot: (slot.typical_bytes < size, abs(slot.typical_bytes - size)), default=None)
