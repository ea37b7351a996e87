"""Chains launches into one kernel where no block needs another's results, as in each step of a decoder.

A chain's *host* is a GEMM of few rows, or attention for one query. Before it may come a *lead*: a generic launch, like
a norm or a rotary embedding, so small that recomputing it in every block is faster than waiting for it. After the host
may come *followers*: GEMMs of the same left operand, each block of which reads only what that block has stored.

A chain with no host is of small generic launches that do not depend on each other. They run side by side, each on
blocks of its own.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from buildsys.ir import tile
from buildsys.ir.block import Ability, Buffer, Kernel, Link
from buildsys.ir.execute import ALIGNMENT, Call, Launch, Plan, Work
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Index, Symbol, evaluate, maximum, round_up, total
from buildsys.ir.target import Chaining
from buildsys.ir.tensor import STATUS, Node
from buildsys.ir.tile import Group, Schedule, TileGraph
from buildsys.passes.execute.calls import all_of, between_host_steps, diverted, skipping, typical_call, work_of_all
from buildsys.recipe.options import Fusion

_MOST_LEAD_TASKS = 2
_MOST_LEAD_BYTES = 48 << 10
_MOST_KEPT_BYTES = 16 << 10
_MOST_GEMMS = 4
_MOST_SIDE_BY_SIDE, _MOST_SIDE_BY_SIDE_BYTES = 4, 4 << 20


@dataclass(frozen=True)
class _Step:
    position: int
    group: Group
    launch: Launch
    call: Call
    schedule: Schedule
    kernel: Kernel
    is_lead: bool

    @property
    def is_generic(self) -> bool:
        return self.kernel.kind == "generic" and self.kernel.can(Ability.SPLITS_AT_WAIT)

    @property
    def guard(self) -> Index:
        """Side by side, launches keep the typical shape's schedules for as long as they are small."""
        if self.is_generic and not self.is_lead:
            return _MOST_SIDE_BY_SIDE_BYTES - self.launch.work.bytes
        blocks = self.call.dispatch.blocks
        small = (_MOST_LEAD_TASKS - blocks, _MOST_LEAD_BYTES - self.launch.work.bytes)
        return all_of((self.call.guard, *(small if self.is_lead else (blocks - 1,))))


def chain_launches(
    plan: Plan,
    tiles: TileGraph,
    kernels: Mapping[str, Kernel],
    schedules: Mapping[str, Schedule],
    chaining: Chaining,
    fusion: Fusion,
) -> tuple[Plan, dict[str, Kernel]]:
    """A chain runs as its last launch. The others are skipped, and stay for the shapes that it does not serve."""
    launches, made, users = list(plan.launches), dict(kernels), plan.users()
    completed_by: dict[int, int] = {}
    for stretch in between_host_steps(plan):
        calls = {position: typical_call(plan, launches[position]) for position in stretch}
        steps = [
            _Step(n, tiles.groups[n], launches[n], call, schedules[call.kernel], kernels[call.kernel], False)
            for n, call in calls.items()
        ]
        steps = [replace(step, is_lead=step.is_generic and not step.group.aliased) for step in steps]
        for chain in _find_chains(steps, plan, tiles, fusion):
            call = _join(chain, plan, users, made, chaining)
            *earlier, last = chain
            for step in earlier:
                launches[step.position] = diverted(step.launch, skipping(call.guard, call.kernel))
                completed_by |= dict.fromkeys(step.launch.writes, last.launch.writes[0])
            # All of the chain's buffers are live together, and none is finished before its last launch.
            touched = [buffer for step in earlier for buffer in (*step.launch.reads, *step.launch.writes)]
            overwritten = {plan.buffers[buffer].aliases for step in earlier for buffer in step.launch.writes}
            touched = [buffer for buffer in touched if buffer not in overwritten]
            more = work_of_all((step.launch for step in earlier), call.guard)
            launches[last.position] = replace(
                diverted(last.launch, call),
                reads=tuple(dict.fromkeys((*last.launch.reads, *touched))),
                work=Work(last.launch.work.operations + more.operations, last.launch.work.bytes + more.bytes),
            )
    written: set[int] = set()
    for position, launch in enumerate(launches):
        awaited = (completed_by[each] for each in launch.reads if completed_by.get(each) in written)
        launches[position] = replace(launch, reads=tuple(dict.fromkeys((*launch.reads, *awaited))))
        written.update(launch.writes)
    return replace(plan, launches=tuple(launches)), made


def _find_chains(steps: Sequence[_Step], plan: Plan, tiles: TileGraph, fusion: Fusion) -> Iterator[list[_Step]]:
    def may_join(before: _Step, after: _Step) -> bool:
        pairs = [(a, b) for a in _nodes_of(before) for b in _nodes_of(after)]
        return (
            all(fusion.allows("depth", each.group.origins) for each in (before, after))
            and not any(tiles.source.cuts.separate(*pair) for pair in pairs)
            and all(evaluate(each.guard, plan.dimensions) >= 0 for each in (before, after))
            and all(each.is_lead or each.kernel.can(Ability.HOSTS_CHAIN) for each in (before, after))
        )

    def may_extend(chain: list[_Step], step: _Step) -> bool:
        if step.is_generic or not may_join(chain[-1], step):
            return False
        if chain[-1].is_lead:
            return not chain[-1].group.siblings and not set(chain[-1].launch.writes).isdisjoint(step.launch.reads)
        hosts = [each for each in chain if not each.is_lead]
        return (
            sum(len(each.group.members) for each in (*hosts, step)) <= _MOST_GEMMS
            and fusion.allows("breadth", step.group.origins)
            and all(_may_follow(host, step, tiles) for host in hosts)
        )

    chains: list[list[_Step]] = []
    for step in steps:
        if chains and may_extend(chains[-1], step):
            chains[-1].append(step)
        else:
            chains.append([step])
    # The members of a launch of attention would each need a cluster of their own.
    yield from (c for c in chains if len(c) > 1 and not (c[-1].kernel.kind == "attention" and c[-1].group.siblings))
    yield from _side_by_side([replace(c[0], is_lead=False) for c in chains if len(c) == 1], plan, tiles, fusion)


def _side_by_side(steps: Sequence[_Step], plan: Plan, tiles: TileGraph, fusion: Fusion) -> Iterator[list[_Step]]:
    def is_small(step: _Step) -> bool:
        # Any launch may write the status, so its reader stays behind them all.
        is_free = STATUS not in step.group.arguments and fusion.allows("breadth", step.group.origins)
        return step.is_generic and is_free and evaluate(step.guard, plan.dimensions) >= 0

    def touches(step: _Step, other: _Step) -> bool:
        changed = {*other.group.written, *(x for member in other.group.members for x in member.aliased.values())}
        used = (value for member in step.group.members for value in member.arguments)
        return any({value, tiles.source.state.completed_by.get(value)} & changed for value in used)

    runs: list[list[_Step]] = []
    for step in filter(is_small, steps):
        run = runs[-1] if runs and runs[-1][-1].position == step.position - 1 else []
        has_room = sum(len(each.group.members) for each in (*run, step)) <= _MOST_SIDE_BY_SIDE
        if run and has_room and not any(touches(step, each) or touches(each, step) for each in run):
            run.append(step)
        else:
            runs.append([step])
    return (run for run in runs if len(run) > 1)


def _nodes_of(step: _Step) -> list[Node]:
    return [node for member in step.group.members for node in member.nodes]


def _left_operands(group: Group) -> set[Value]:
    loads = [each for each in group.program.regions["left"].operations if isinstance(each, tile.Load)]
    return {member.arguments[load.parameter] for member in group.members for load in loads}


def _may_follow(host: _Step, follower: _Step, tiles: TileGraph) -> bool:
    theirs, ours = host.group.program, follower.group.program
    if not theirs.kind == ours.kind == "contract" or _left_operands(host.group) != _left_operands(follower.group):
        return False
    stores = theirs.regions["store"].stores
    stored = {member.arguments[each.parameter]: each.offset for member in host.group.members for each in stores}
    has_same_tiles = host.group.dimensions == follower.group.dimensions and all(
        theirs.axes[axis] == ours.axes[axis] and host.schedule.tile.get(axis) == follower.schedule.tile.get(axis)
        for axis in tile.REGION_AXES["store"]
    )
    return all(
        has_same_tiles and name == "store" and not load.gather and stored.get(value) == load.offset
        for name, region in ours.regions.items()
        for load in region.loads
        for value in (member.arguments[load.parameter] for member in follower.group.members)
        if tiles.source.state.completed_by.get(value, value) in stored
    )


def _join(
    chain: Sequence[_Step], plan: Plan, users: Mapping[int, list[int]], kernels: dict[str, Kernel], chaining: Chaining
) -> Call:
    """Adds the chain's kernel to `kernels`. A result that only the chain reads stays on the chip, if it fits."""
    guards = [step.guard for step in chain]
    kept: dict[int, int] = {}
    kept_bytes = 0
    for buffer in (each for step in chain[:-1] for each in step.launch.writes if not chain[-1].is_generic):
        size = evaluate(round_up(plan.buffers[buffer].bytes, ALIGNMENT), plan.dimensions)
        is_own = plan.buffers[buffer].place == "arena" and max(users[buffer]) <= chain[-1].position
        if is_own and kept_bytes + size <= _MOST_KEPT_BYTES:
            kept[buffer], kept_bytes = kept_bytes, kept_bytes + size
            guards.append(size - plan.buffers[buffer].bytes)
    buffers: list[int] = []
    sizes: dict[Index, Symbol] = {}
    parameters: list[Buffer] = []
    links = []
    for step in chain:
        whole = step.kernel
        part = whole.as_part("link")
        kernels[part.name] = part
        own_sizes = [sizes.setdefault(each, Symbol(f"size{len(sizes)}", 0, 1 << 62)) for each in step.call.sizes]
        for member in range(whole.dispatch.members):
            given: list[str | int] = []
            for parameter, buffer in zip(
                whole.parameters, step.call.buffers[member * len(whole.parameters) :], strict=False
            ):
                if buffer not in kept:
                    parameters.append(replace(parameter, name=f"tensor{len(parameters)}", size=0))
                    buffers.append(buffer)
                given.append(kept[buffer] if buffer in kept else parameters[-1].name)
            links.append(Link(part, step.is_lead, tuple(given), tuple(each.name for each in own_sizes)))
    if chain[-1].is_generic:
        blocks = total(step.call.dispatch.blocks * step.call.dispatch.members for step in chain)
    else:
        blocks = reduce(maximum, (step.call.dispatch.blocks for step in chain if not step.is_lead))
    dispatch, record = chaining(links, kept_bytes)
    identity = repr((kept_bytes, [(each.kernel.name, each.pointers, each.sizes) for each in links]))
    name = f"chain_{hashlib.sha256(identity.encode()).hexdigest()[:10]}"
    host = links[-1].kernel
    kernel = Kernel(name, record, tuple(parameters), tuple(sizes.values()), (), dispatch)
    kernels[name] = replace(kernel, kind=host.kind, partial_bytes=host.partial_bytes)
    return Call(all_of(guards), name, tuple(buffers), tuple(sizes), replace(dispatch, blocks=blocks))
