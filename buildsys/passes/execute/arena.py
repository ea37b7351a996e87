"""Places intermediate tensors in one arena, and orders the launches that share memory.

The arena is a row of slots. Each holds one tensor at a time and is as large as its largest, so every offset is a short
expression that is valid at every shape. Where that saves memory, most tensors are packed ahead of the slots instead.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from buildsys.ir.execute import ALIGNMENT, Plan
from buildsys.ir.symbolic import Index, Symbol, evaluate, maximum, round_up, symbols
from buildsys.passes.execute.packing import Packing, pack

_NOTHING_PACKED = Packing(1, {})
_WORTHWHILE_BYTES = 1 << 20  # Packing orders more launches, which could otherwise run side by side.


@dataclass(eq=False)
class _Slot:
    unknown: frozenset[Symbol]  # what was yet to be set when it was opened; growing with that would move others
    bytes: Index = 0
    typical_bytes: int = 0
    tenants: list[int] = field(default_factory=list)


def plan_arena(plan: Plan, reuse: bool) -> Plan:
    in_slots = _arranged(plan, reuse)
    if not reuse:
        return in_slots
    aliased = {each.aliases for each in plan.buffers}
    lives: dict[int, range] = {}
    owners: dict[int, int] = {}  # by buffer, the first of those that follow each other in place
    for buffer, numbers in plan.users().items():
        own = plan.buffers[buffer]
        if own.place == "arena" and own.aliases is None and buffer not in aliased:
            owner = owners[buffer] = buffer if own.in_place_of is None else owners[own.in_place_of]
            lives[owner] = range(lives[owner].start if owner in lives else numbers[0], max(numbers) + 1)
    packing = pack(plan, lives)
    places = {buffer: packing.places[owner] for buffer, owner in owners.items() if owner in packing.places}
    packed = _arranged(plan, reuse, packing=replace(packing, places=places))
    saved = evaluate(in_slots.arena_bytes - packed.arena_bytes, plan.dimensions)
    return packed if saved >= _WORTHWHILE_BYTES else in_slots


def least_arena(plans: Iterable[Plan]) -> Plan:
    """Of those that tie, the first."""
    return min(plans, key=lambda each: evaluate(each.arena_bytes, each.dimensions))


def _arranged(plan: Plan, reuse: bool, lag: int = 0, packing: Packing = _NOTHING_PACKED) -> Plan:
    """A slot rests for `lag` launches before it is used again."""
    ending: dict[int, list[int]] = {}
    for buffer, numbers in plan.users().items():
        ending.setdefault(max(numbers), []).append(buffer)
    taken_over = {base for each in plan.buffers for base in (each.aliases, each.in_place_of)}
    slots: list[_Slot] = []
    free: list[_Slot] = []
    homes: dict[int, _Slot] = {}
    for number, launch in enumerate(plan.launches):
        for buffer in launch.writes:
            own = plan.buffers[buffer]
            if own.place != "arena" or buffer in packing.places:
                continue
            if (base := own.in_place_of if own.aliases is None else own.aliases) is not None:
                homes[buffer] = homes[base]
                homes[buffer].tenants.append(buffer)
                continue
            size = own.bytes
            typical = evaluate(size, plan.dimensions)
            if slot := _best_fit([each for each in free if each.unknown.isdisjoint(symbols(size))], typical):
                free.remove(slot)
            else:
                slots.append(slot := _Slot(plan.unknown_at(number)))
            slot.bytes, slot.typical_bytes = maximum(slot.bytes, size), max(slot.typical_bytes, typical)
            slot.tenants.append(buffer)
            homes[buffer] = slot
        if reuse:
            free += [homes[each] for each in ending.get(number - lag, ()) if each in homes and each not in taken_over]
    buffers = list(plan.buffers)
    for buffer, place in packing.places.items():
        buffers[buffer] = replace(buffers[buffer], offset=packing.offset(place.start))
    offset = packing.bytes
    for slot in slots:
        for tenant in slot.tenants:
            buffers[tenant] = replace(buffers[tenant], offset=offset)
        offset = offset + round_up(slot.bytes, ALIGNMENT)
    ends = sorted({end for place in packing.places.values() for end in (place.start, place.stop)})
    parts: dict[int, Sequence[Hashable]] = {buffer: [slot] for buffer, slot in homes.items()}
    parts |= {b: ends[bisect_left(ends, x.start) : bisect_left(ends, x.stop)] for b, x in packing.places.items()}
    return with_edges(replace(plan, buffers=tuple(buffers), arena_bytes=offset), parts)


def with_edges(plan: Plan, homes: Mapping[int, Sequence[Hashable]], posted: Container[int] = ()) -> Plan:
    """Each launch waits for the writers of what it reads, unless that is `posted`, and for the users of what it
    overwrites. One that reads the status waits for all before it. `homes` names the parts of the arena that each
    buffer takes."""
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
            else:
                evicted = {tenants[part] for part in homes.get(buffer, ()) if part in tenants}
                overwrites.update(user for each in evicted for user in users[each] if user != number)
            tenants |= dict.fromkeys(homes.get(buffer, ()), buffer)
        launches.append(replace(launch, after=tuple(sorted(after | overwrites)), overwrites=tuple(sorted(overwrites))))
        unawaited -= after | overwrites
        unawaited.add(number)
    return replace(plan, launches=tuple(launches))


def plan_roomy_arena(plan: Plan, reuse: bool, workspace: int) -> Plan:
    """Spends up to `workspace` more bytes at the typical shape, so that no task waits just to overwrite."""
    tight = _arranged(plan, reuse)
    limit = evaluate(tight.arena_bytes, plan.dimensions) + workspace
    roomy = (_arranged(plan, reuse, lag) for lag in (8, 4, 2, 1))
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
