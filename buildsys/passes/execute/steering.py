"""Gives each loop that the device drives two launches, before and after its body, that tell it whether to go on.

Such a loop's addresses never change, so the second also copies each carried value back to where the body reads it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from buildsys.ir import block
from buildsys.ir.block import Dispatch, Kernel, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Call, Launch, Plan
from buildsys.ir.symbolic import Symbol, ceil_divide, maximum, minimum, total

_THREADS = 256
_UNIT_BYTES = 16
_MOST_BLOCKS = 256


def steer_loops(plan: Plan, kernels: Mapping[str, Kernel], record: Record) -> tuple[Plan, dict[str, Kernel]]:
    """They are listed after all other launches, so that those keep their numbers."""
    made, launches, loops = dict(kernels), list(plan.launches), list(plan.loops)
    for row, loop in enumerate(plan.loops):
        if not loop.copies:
            continue
        (following, current), *carried = loop.copies
        for kernel, call in (_steering(plan, record, current, ()), _steering(plan, record, following, carried)):
            made[kernel.name] = kernel
            launches.append(Launch(kernel.name, (), (call,), (), ()))
        loops[row] = replace(loop, steering=(len(launches) - 2, len(launches) - 1))
    return replace(plan, launches=tuple(launches), loops=tuple(loops)), made


def _steering(plan: Plan, record: Record, flag: int, copies: Sequence[tuple[int, int]]) -> tuple[Kernel, Call]:
    """Its last size is left for the driver, which puts the handle of the loop's condition there."""
    units = [ceil_divide(plan.buffers[source].bytes, _UNIT_BYTES) for source, _ in copies]
    parameters = [block.Buffer("flag", DType.INT64, "global", 1)]
    for number in range(len(copies)):
        parameters += [block.Buffer(f"{end}{number}", DType.UINT8, "global", 0, end == "to") for end in ("from", "to")]
    status = [number for number, each in enumerate(plan.buffers) if each.place == "status"]
    parameters += [block.STATUS] * len(status)
    sizes = tuple(Symbol(name, 0, 1 << 62) for name in (*(f"units{n}" for n in range(len(copies))), "condition"))
    dispatch = Dispatch(maximum(minimum(ceil_divide(total(units), _THREADS), _MOST_BLOCKS), 1), _THREADS)
    kernel = Kernel(f"steer_loop_{len(copies)}", record, tuple(parameters), sizes, (), Dispatch(0, _THREADS))
    return kernel, Call(
        0, kernel.name, (flag, *(each for pair in copies for each in pair), *status), (*units, 0), dispatch
    )
