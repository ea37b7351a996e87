"""Rejects a plan in which live buffers overlap or an edge between launches is missing."""

from __future__ import annotations

from collections.abc import Mapping

from buildsys.errors import VerifierError
from buildsys.ir.execute import ALIGNMENT, IN_SLOTS, Plan
from buildsys.ir.symbolic import Symbol, evaluate, symbols


def verify_plan(plan: Plan) -> None:
    ancestors: list[int] = []  # a bit for each launch that has finished before this one starts
    users = {buffer: sum(1 << each for each in set(launches)) for buffer, launches in plan.users().items()}
    writers: dict[int, int] = {}
    for number, launch in enumerate(plan.launches):
        finished = 0
        for earlier in launch.after:
            if not 0 <= earlier < number:
                raise VerifierError(f"internal error: launch {number} waits for launch {earlier}")
            finished |= ancestors[earlier] | 1 << earlier
        ancestors.append(finished)
        for buffer in launch.reads:
            is_computed = plan.buffers[buffer].place in ("arena", "output")
            if is_computed and (buffer not in writers or not finished >> writers[buffer] & 1):
                raise VerifierError(
                    f"internal error: launch {number} reads buffer {buffer} with no edge from its writer"
                )
        for base in (plan.buffers[each].aliases for each in launch.writes):
            readers = (n for n, each in enumerate(plan.launches) if base in each.reads) if base is not None else ()
            if any(each != number and not finished >> each & 1 for each in readers):
                raise VerifierError(f"internal error: launch {number} overwrites buffer {base} while it is live")
        if any(plan.buffers[each].place == "status" for each in launch.reads) and finished != (1 << number) - 1:
            raise VerifierError(f"internal error: launch {number} reads the status before it is final")
        unknown = plan.unknown_at(number)
        for buffer in (*launch.reads, *launch.writes):
            place = plan.buffers[buffer]
            if (
                unknown
                and place.place not in IN_SLOTS
                and (place.place == "output" or unknown & (symbols(place.offset) | symbols(place.bytes)))
            ):
                raise VerifierError(f"internal error: launch {number} uses buffer {buffer} before it has its place")
        writers |= dict.fromkeys(launch.writes, number)
    odd = {symbol: min(max(symbol.low, 3 * typical + 1), symbol.high) for symbol, typical in plan.dimensions.items()}
    for sizes in (plan.dimensions, odd):
        _verify_arena(plan, sizes, users, {buffer: ancestors[launch] for buffer, launch in writers.items()})


def _verify_arena(
    plan: Plan, sizes: Mapping[Symbol, int], users: dict[int, int], finished_before: dict[int, int]
) -> None:
    """In the order in which they are written, each buffer must come after every use of those it overwrites."""
    arena = evaluate(plan.arena_bytes, sizes)
    occupants: list[tuple[int, int, int]] = []
    for number, finished in finished_before.items():
        buffer = plan.buffers[number]
        start, size = evaluate(buffer.offset, sizes), evaluate(buffer.bytes, sizes)
        if buffer.place != "arena" or size <= 0:
            continue
        end = start + size
        if start % ALIGNMENT or start < 0 or end > arena:
            raise VerifierError(f"internal error: buffer {number} is misaligned or outside the arena")
        own_launch = users[number] & -users[number]
        for other_start, other_end, other in occupants:
            if other == buffer.aliases or other_start >= end or start >= other_end:
                continue
            is_in_place = other == buffer.in_place_of and (other_start, other_end) == (start, end)
            if users[other] & ~(finished | own_launch * is_in_place):
                raise VerifierError(f"internal error: buffers {other} and {number} overlap while both are live")
        occupants = [each for each in occupants if not (start <= each[0] and each[1] <= end)]
        occupants.append((start, end, number))
