"""Finds the results that may take the memory of an operand, as a residual's sum may take the residual's.

The operand dies in that launch, which reads it only at the very element that it stores. The kernel stays as it is, and
is given one address for both.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from buildsys.ir.block import Ability, Kernel
from buildsys.ir.execute import Plan
from buildsys.ir.indexing import coordinates_in
from buildsys.ir.tile import Group, Program


def store_in_place(plan: Plan, groups: Sequence[Group], kernels: Mapping[str, Kernel]) -> Plan:
    """Sets `Buffer.in_place_of`. The plan has a launch for each group."""
    buffers, users = list(plan.buffers), plan.users()
    aliased = {x for number, each in enumerate(buffers) if each.aliases is not None for x in (number, each.aliases)}
    # What a loop captures is read again by its next iteration.
    repeated = {position for loop in plan.loops for position in loop.launches}
    for position, (launch, group) in enumerate(zip(plan.launches, groups, strict=True)):
        if position in repeated or not all(kernels[call.kernel].can(Ability.STORES_IN_PLACE) for call in launch.calls):
            continue
        given, pairs = launch.calls[-1].buffers, _read_where_stored(group.program)
        for first in range(0, len(given), len(given) // len(group.members)):
            for result, operand in ((given[first + stored], given[first + loaded]) for stored, loaded in pairs):
                new, old = buffers[result], buffers[operand]
                fits = new.place == old.place == "arena" and (new.dtype, new.bytes) == (old.dtype, old.bytes)
                is_alone = given.count(operand) == 1 and aliased.isdisjoint((result, operand))
                if fits and is_alone and max(users[operand]) == position:
                    buffers[result] = replace(new, in_place_of=operand)
                    break
    return replace(plan, buffers=tuple(buffers))


def _read_where_stored(program: Program) -> list[tuple[int, int]]:
    """Pairs of parameters: the result, and one that is loaded only for the element of the result at the same offset.

    There is just one store, since a second one, or a later sweep along the row, might load what the first overwrote.
    """
    if program.kind not in ("generic", "contract") or program.ragged or program.pick or program.gates > 1:
        return []
    store, *others = program.regions["store"].stores
    # All the threads of a row load for a result that has one element a row, and just one of them stores it.
    if others or store.scatter or program.axes["column"].symbol not in coordinates_in(store.offset):
        return []
    loads = [(name, load) for name, region in program.regions.items() for load in region.loads]
    elsewhere = {x.parameter for name, x in loads if name != "store" or x.gather or x.offset != store.offset}
    return [(store.parameter, each) for each in sorted({load.parameter for _, load in loads} - elsewhere)]
