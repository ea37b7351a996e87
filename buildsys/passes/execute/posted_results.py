"""`post_results`: chooses the small results of a persistent kernel that readers poll directly, without a counter.

With a counter, a result takes three round trips to memory: the writer's fence, the count, and the reader's load. A
*posted* result takes one. It has its own buffer, which each run first fills with a sentinel. As soon as no element is
the sentinel, a reader copies it to a receive buffer in shared memory or, if it is state, to its place in the state.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from buildsys.ir.block import POSTED_UNIT, Kernel
from buildsys.ir.execute import Buffer, Call, Plan
from buildsys.ir.symbolic import Index, Symbol, evaluate, symbols
from buildsys.ir.target import Persistence
from buildsys.ir.tile import Apply, Group
from buildsys.passes.execute.arena import with_edges
from buildsys.passes.execute.calls import all_of

_LARGEST_RESULT = 64 << 10
_MOST_READING_TASKS = 512  # of one launch; each copies the whole result


@dataclass(frozen=True)
class PostedResults:
    """Launches are named by position. It all holds only where `guard` does."""

    sizes: Mapping[int, int] = field(default_factory=dict)  # in bytes, by buffer
    collected: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by launch, the buffers that it polls
    # By launch and buffer, an offset into shared memory.
    receive_buffers: Mapping[int, Mapping[int, int]] = field(default_factory=dict)
    guard: Index = 0


def shows_bits_of_floats(groups: Iterable[Group]) -> bool:
    """If so, nothing is posted: a kernel that posts changes the bits of a NaN that equals the sentinel."""
    applied = (each for group in groups for each in group.program.operations if isinstance(each, Apply))
    return any(each.type.is_float or each.operands[0].type.is_float for each in applied if each.operation == "bitcast")


def choose_posted_results(
    plan: Plan, stretch: range, calls: Mapping[int, Call], kernels: Mapping[str, Kernel], persistence: Persistence
) -> PostedResults:
    """A result must have one size at all the shapes that the kernel serves, since a reader waits for each element."""
    guard, users = all_of(call.guard for call in calls.values()), plan.users()
    pinned = {symbol: typical for symbol, typical in plan.dimensions.items() if _is_pinned(plan, symbol, guard)}
    room = {position: persistence.receive_buffer(kernels[call.kernel]) for position, call in calls.items()}
    sizes: dict[int, int] = {}
    collected: dict[int, list[int]] = {}
    receive_buffers: dict[int, dict[int, int]] = {}
    relied_on: set[Symbol] = set()
    aliased = {x for n, each in enumerate(plan.buffers) if each.aliases is not None for x in (n, each.aliases)}
    for number, (writer, *readers) in _results(plan, stretch, calls):
        buffer, all_calls = plan.buffers[number], [calls[each] for each in (writer, *readers)]
        counts = (buffer.bytes, *(call.dispatch.blocks for call in all_calls))
        needed = frozenset().union(*map(symbols, counts))
        if number in aliased or not needed <= pinned.keys() or min(evaluate(each, pinned) for each in counts) <= 0:
            continue
        tasks = (evaluate(each.dispatch.blocks, pinned) * each.dispatch.members for each in all_calls[1:])
        if max(tasks, default=0) > _MOST_READING_TASKS:
            continue
        size = evaluate(buffer.bytes, pinned)
        if buffer.place == "arena":
            stays_within = max(users[number]) in stretch
        else:  # Only its readers copy it into the state.
            others = (plan.buffers[each] for each in calls[writer].buffers if each != number)
            stays_within = bool(readers) and _memory(buffer) not in map(_memory, others)
        fits = size % POSTED_UNIT == 0 and size <= min((_LARGEST_RESULT, *(len(room[each]) for each in readers)))
        if stays_within and fits and persistence.may_post(buffer.dtype, [kernels[each.kernel] for each in all_calls]):
            sizes[number] = size
            relied_on |= needed
            for reader in readers:
                collected.setdefault(reader, []).append(number)
                if buffer.place == "arena":
                    receive_buffers.setdefault(reader, {})[number] = room[reader].start
                room[reader] = room[reader][size:]
    exact = (side * (symbol - pinned[symbol]) for symbol in pinned if symbol in relied_on for side in (1, -1))
    return PostedResults(sizes, collected, receive_buffers, all_of(exact))


def _is_pinned(plan: Plan, symbol: Symbol, guard: Index) -> bool:
    neighbours = (plan.dimensions[symbol] + step for step in (-1, 1))
    possible = (each for each in neighbours if symbol.low <= each <= symbol.high)
    return all(evaluate(guard, {**plan.dimensions, symbol: each}) < 0 for each in possible)


def _results(plan: Plan, stretch: range, calls: Mapping[int, Call]) -> Iterator[tuple[int, list[int]]]:
    """Each buffer that the stretch computes, with the launches that are given it: its writer first."""
    given: dict[object, list[int]] = {}
    for position, call in calls.items():
        for memory in dict.fromkeys(_memory(plan.buffers[each]) or each for each in call.buffers):
            given.setdefault(memory, []).append(position)
    for position in stretch:
        for number in plan.launches[position].writes:
            buffer = plan.buffers[number]
            if buffer.place in ("arena", "present") and (launches := given.get(_memory(buffer) or number)):
                yield number, launches


def _memory(buffer: Buffer) -> object:
    """What is added to a growing tensor of the state is read as a part of the whole, which has the same slot."""
    return (buffer.place, buffer.slot) if buffer.place == "present" else None


def edges_left(plan: Plan, stretch: range, calls: Mapping[int, Call], post: PostedResults) -> Plan:
    """The plan with only the edges that still need a counter. Posted results are not in the arena, so any other
    buffer waits for the last one that really used its memory."""
    given = {buffer for call in calls.values() for buffer in call.buffers}
    unused = {each for n in stretch for each in plan.launches[n].writes if each not in given or each in post.sizes}
    homes = {
        number: [buffer.offset]
        for number, buffer in enumerate(plan.buffers)
        if buffer.place == "arena" and buffer.bytes != 0 and number not in unused
    }
    return with_edges(plan, homes, post.sizes)
