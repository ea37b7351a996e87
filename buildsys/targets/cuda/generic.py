"""The launch shell of groups that have no anchor."""

from __future__ import annotations

from dataclasses import dataclass, replace

from buildsys.ir.block import Ability, Buffer, Kernel
from buildsys.ir.tile import Load, Program, Schedule
from buildsys.passes.block.generic_template import GenericTemplate
from buildsys.passes.block.kernel import parameter_buffers
from buildsys.targets.cuda.record import CudaRecord

GENERIC = CudaRecord("cuda/generic.cu.j2", abilities=Ability.SPLITS_AT_WAIT)
_SMALL_BYTES = 32 * 1024


@dataclass(frozen=True)
class GenericShell(GenericTemplate):
    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        kernel = super().lower(program, schedule, name)
        record = replace(GENERIC, abilities=kernel.record.abilities, small_constants=small_constants(program))
        return replace(kernel, record=record)


def small_constants(program: Program) -> list[Buffer]:
    """Biases and scales: a kernel of few rows would otherwise stall on each one's first trip to memory."""
    read = {each.parameter for each in program.operations if isinstance(each, Load)}
    return [
        buffer
        for number, buffer in enumerate(parameter_buffers(program))
        if number in read
        and buffer.constant
        and isinstance(buffer.size, int)
        and 0 < buffer.size * buffer.dtype.bytes <= _SMALL_BYTES
    ]
