"""Lowers each scheduled group to kernels, and lists the launches that call them."""

from __future__ import annotations

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, replace

from buildsys.ir import block
from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.execute import Buffer, Call, Launch, Measure, Place, Plan
from buildsys.ir.indexing import bind
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Index, Shape, Symbol, bounds, substitute
from buildsys.ir.target import Persistence, Target
from buildsys.ir.tensor import STATUS
from buildsys.ir.tile import Group, Load, Schedule, TileGraph
from buildsys.passes.execute.loops import loop_buffers, with_loops
from buildsys.passes.execute.state import state_buffers
from buildsys.passes.execute.work import work_of
from buildsys.passes.tile.schedule import choice_key, typical_variant


@dataclass(frozen=True)
class Lowered:
    plan: Plan
    kernels: dict[str, Kernel]
    schedules: dict[str, Schedule]  # by kernel
    tiles: TileGraph
    unstitched: Plan  # with a launch for each group
    posted: frozenset[int] = frozenset()  # the buffers that a persistent kernel's tasks post


def kernel_name(group: Group, schedule: Schedule) -> str:
    """Equal programs with equal schedules share a kernel."""
    identity = repr(
        (group.id, sorted(schedule.tile.items()), sorted(schedule.options.items()), schedule.reuse, len(group.siblings))
    )
    return f"{schedule.template}_{hashlib.sha256(identity.encode()).hexdigest()[:10]}"


def choices_behind(graph: TileGraph, kernels: Collection[object]) -> frozenset[str]:
    """The `choice_key` of each kernel that is named."""
    pairs = ((group, each.schedule) for group in graph.groups for each in group.variants)
    return frozenset(choice_key(*pair) for pair in pairs if kernel_name(*pair) in kernels)


def lower_kernels(graph: TileGraph, target: Target, persistence: Persistence | None = None) -> dict[str, Kernel]:
    """A persistent kernel runs the typical shape's variants, so its own templates lower those: tasks of several
    kernels are in flight together there, and cannot count on all that a launch has to itself."""
    as_tasks = {template.name: template for template in persistence.templates} if persistence else {}
    typical = {kernel_name(group, typical_variant(group, graph).schedule) for group in graph.groups if as_tasks}
    kernels: dict[str, Kernel] = {}
    for group in graph.groups:
        for variant in group.variants:
            name = kernel_name(group, variant.schedule)
            if name not in kernels:
                template = target.template(variant.schedule.template)
                template = as_tasks.get(template.name, template) if name in typical else template
                kernel = template.lower(group.program, variant.schedule, name)
                kernels[name] = replace(kernel, dispatch=replace(kernel.dispatch, members=len(group.members)))
    return kernels


def list_launches(graph: TileGraph, kernels: dict[str, Kernel]) -> Plan:
    source = graph.source
    in_slots = dict(loop_buffers(graph.loops))
    first_free = max((bounds(buffer.slot)[1] + 1 for buffer in in_slots.values()), default=0)
    in_slots |= state_buffers(source.state, first_free)
    roles = {value: role for role, value in source.head.inputs.items()} if source.head and source.head.pools else {}
    ports = {x: Buffer(x.name, x.dtype, x.shape, "input", role=roles.get(x, "none")) for x in source.inputs}
    ports |= {value: Buffer(name, value.dtype, value.shape, "output") for name, value in source.outputs.items()}
    numbers = {value: number for number, value in enumerate(value for value in ports if value not in in_slots)}
    buffers = [ports[value] for value in numbers]
    status = len(buffers)
    if STATUS in source.consumers or any(block.STATUS in kernel.parameters for kernel in kernels.values()):
        numbers[STATUS] = status
        buffers.append(Buffer(block.STATUS.name, block.STATUS.dtype, (1,), "status"))
    for value, buffer in in_slots.items():
        numbers[value] = len(buffers)
        buffers.append(buffer)

    fallbacks = _fallback_weights(graph)

    def number(value: Value) -> int:
        if value not in numbers:
            numbers[value] = len(buffers)
            place: Place = "arena" if value.data is None else "weight"
            role = "fallback" if value in fallbacks else "none"
            buffers.append(Buffer(value.name, value.dtype, value.shape, place, data=value.data, role=role))
        return numbers[value]

    launches = []
    for group in graph.groups:
        members = [tuple(map(number, each.arguments)) for each in group.members]
        for output, base in group.aliased.items():
            taken = buffers[numbers[base]]
            place: Place = "present" if taken.place == "past" else taken.place
            buffers[numbers[output]] = replace(taken, name=output.name, place=place, aliases=numbers[base])
        sizes = bind(group.program.sizes, group.dimensions)
        calls = []
        for variant in group.variants:
            kernel = kernels[kernel_name(group, variant.schedule)]
            last = (status,) if block.STATUS in kernel.parameters else ()
            given = tuple(buffer for arguments in members for buffer in (*arguments, *last))
            guard = substitute(variant.guard, sizes)
            passed = (*group.dimensions, *(substitute(each, sizes) for each in kernel.derived))
            calls.append(Call(guard, kernel.name, given, passed, _bound(kernel, sizes)))
        writes = tuple(map(number, group.written))
        added = [number(source.state.completed_by.get(v, v)) for each in group.members for v in each.arguments]
        reads = tuple(dict.fromkeys(n for arguments in (*members, added) for n in arguments if n not in writes))
        nodes = tuple(origin.name for each in group.members for origin in each.origins)
        launches.append(Launch(group.id, nodes, tuple(calls), reads, writes, work=work_of(group)))
    writers = {buffer: position for position, launch in enumerate(launches) for buffer in launch.writes}
    measured = (pair for each in source.nested() for pair in each.measured.items())
    measures = tuple(Measure(symbol, numbers[value], writers[numbers[value]]) for symbol, value in measured)
    plan = Plan(source.dimensions, source.requirements, tuple(buffers), tuple(launches), measures=measures)
    plan = replace(plan, carried=source.state.dimensions, failures=graph.failures, leeway=source.leeway)
    return with_loops(plan, graph.loops, numbers)


def _fallback_weights(graph: TileGraph) -> set[Value]:
    """Those that are read only to recompute a result that is not finite, such as filters beside Winograd's."""
    usual, rare = set[Value](), set[Value]()
    for group in graph.groups:
        regions = group.program.regions.values()
        at_all = {load.parameter for region in regions for load in region.loads}
        seldom = at_all - {x.parameter for region in regions for x in region.operations if isinstance(x, Load)}
        for member in group.members:
            for parameter, value in enumerate(member.arguments):
                (rare if parameter in seldom else usual).add(value)
    return {value for value in rare - usual if value.data is not None}


def _bound(kernel: Kernel, sizes: dict[Symbol, Index]) -> Dispatch:
    dispatch = kernel.dispatch

    def each(indices: Shape) -> Shape:
        return tuple(substitute(index, sizes) for index in indices)

    maps = tuple(
        replace(
            old,
            parameter=member * len(kernel.parameters) + old.parameter,
            base=substitute(old.base, sizes),
            extents=each(old.extents),
            strides=each(old.strides),
        )
        for old in dispatch.tensor_maps
        for member in range(dispatch.members)
    )
    return replace(dispatch, blocks=substitute(dispatch.blocks, sizes), tensor_maps=maps)
