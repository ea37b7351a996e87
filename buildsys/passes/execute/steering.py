"""Gives each loop that the device drives its first and last launch, which tell the device whether to go on.

Such a loop's addresses never change, so the last launch also copies each carried value back to where the body reads it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from buildsys.ir import block
from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Call, Launch, Plan
from buildsys.ir.symbolic import Symbol, ceil_divide, maximum, minimum, total

_THREADS = 256
_UNIT_BYTES = 16
_MOST_BLOCKS = 256


def steer_loops(plan: Plan, kernels: Mapping[str, Kernel], file: str) -> tuple[Plan, dict[str, Kernel]]:
    made, launches = dict(kernels), list[Launch]()
    moved: list[int] = []
    starts, stops = {}, {}

    def add(flag: int, copies: Sequence[tuple[int, int]]) -> None:
        kernel, call = _steering(plan, file, flag, copies)
        made[kernel.name] = kernel
        launches.append(Launch(kernel.name, (), (call,), (), ()))

    for position, launch in enumerate(plan.launches):
        for row, loop in enumerate(plan.loops):
            if loop.launches.start == position:
                starts[row] = len(launches)
                if loop.copies:
                    add(loop.copies[0][1], ())
        moved.append(len(launches))
        launches.append(replace(launch, after=tuple(moved[each] for each in launch.after), overwrites=()))
        for row, loop in reversed(list(enumerate(plan.loops))):
            if loop.launches[-1] == position:
                if loop.copies:
                    add(loop.copies[0][0], loop.copies[1:])
                stops[row] = len(launches)
    return replace(
        plan,
        launches=tuple(launches),
        measures=tuple(replace(each, launch=moved[each.launch]) for each in plan.measures),
        loops=tuple(replace(each, launches=range(starts[row], stops[row])) for row, each in enumerate(plan.loops)),
    ), made


def _steering(plan: Plan, file: str, flag: int, copies: Sequence[tuple[int, int]]) -> tuple[Kernel, Call]:
    """Its last size is left for the driver, which puts the handle of the loop's condition there."""
    units = [ceil_divide(plan.buffers[source].bytes, _UNIT_BYTES) for source, _ in copies]
    parameters = [block.Buffer("flag", DType.INT64, "global", 1, written=False)]
    for number in range(len(copies)):
        parameters += [block.Buffer(f"{end}{number}", DType.UINT8, "global", 0, end == "to") for end in ("from", "to")]
    sizes = tuple(Symbol(name, 0, 1 << 62) for name in (*(f"units{n}" for n in range(len(copies))), "condition"))
    dispatch = Dispatch(maximum(minimum(ceil_divide(total(units), _THREADS), _MOST_BLOCKS), 1), _THREADS)
    values = {"constants": {"THREADS": _THREADS}, "copies": len(copies)}
    kernel = Kernel(f"steer_loop_{len(copies)}", file, tuple(parameters), sizes, (), Dispatch(0, _THREADS), values)
    return kernel, Call(0, kernel.name, (flag, *(each for pair in copies for each in pair)), (*units, 0), dispatch)
