"""What the stitching passes share. They serve shapes near the typical one, and keep the plain launches for the rest."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import reduce
from itertools import pairwise

from buildsys.ir.block import Dispatch
from buildsys.ir.execute import Call, Launch, Plan, Work
from buildsys.ir.symbolic import Index, evaluate, maximum, minimum, nonnegative, terms, total


def typical_call(plan: Plan, launch: Launch) -> Call:
    """The call that the typical shape makes, with a guard that holds only where no earlier one's does."""
    calls = launch.calls
    number = next(n for n, call in enumerate(calls) if evaluate(call.guard, plan.dimensions) >= 0)
    return replace(calls[number], guard=all_of((calls[number].guard, *(-1 - each.guard for each in calls[:number]))))


def all_of(guards: Iterable[Index]) -> Index:
    """One guard for them all, less those that another implies."""
    kept: list[Index] = []
    for guard in map(_in_lowest_terms, guards):
        if not nonnegative(guard) and not any(nonnegative(guard - each) for each in kept):
            kept = [*(each for each in kept if not nonnegative(each - guard)), guard]
    return reduce(minimum, kept) if kept else 0


def _in_lowest_terms(guard: Index) -> Index:
    return guard // (math.gcd(*(factor for atoms, factor in terms(guard).items() if atoms)) or 1)


def skipping(guard: Index, kernel: str) -> Call:
    """A call of no blocks, for a launch whose work `kernel` does."""
    return Call(guard, kernel, (), (), Dispatch(0))


def is_skipping(call: Call) -> bool:
    return not call.buffers


def diverted(launch: Launch, call: Call) -> Launch:
    """Makes `call` wherever its guard holds."""
    if nonnegative(call.guard):
        return replace(launch, calls=(call,))
    reachable = [each for each in launch.calls[:-1] if not nonnegative(call.guard - _in_lowest_terms(each.guard))]
    return replace(launch, calls=(call, *reachable, launch.calls[-1]))


def work_of_all(launches: Iterable[Launch], guard: Index = 0) -> Work:
    """Nothing, where `guard` does not hold."""
    works, holds = [each.work for each in launches], maximum(minimum(guard + 1, 1), 0)
    return Work(total(each.operations for each in works) * holds, total(each.bytes for each in works) * holds)


def between_host_steps(plan: Plan) -> list[range]:
    """The sequences of launches in which no loop begins or ends, and the host reads no extent."""
    ends = {0, len(plan.launches), *(each.launch + 1 for each in plan.measures)}
    ends |= {end for loop in plan.loops for end in (loop.launches.start, loop.launches.stop)}
    return [range(start, stop) for start, stop in pairwise(sorted(ends))]
