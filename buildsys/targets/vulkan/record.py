"""What Vulkan's templates have in common: their record, and the GPU of their cost models, which is an H100."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildsys.ir import tile
from buildsys.ir.block import Buffer, Function, Kernel, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import TRANSCENDENTAL
from buildsys.ir.tile import Program
from buildsys.passes.block.fetches import Fetch, lower_epilogue
from buildsys.targets.portable import Gpu

# Every desktop driver offers this much, and most mobile ones.
SHARED_BYTES = 32 << 10
LANES = 8  # operands that a thread loads at once
BYTES_PER_MICROSECOND = 2.6e6
LAUNCH_MICROSECONDS = 3  # with the barrier after it


@dataclass(frozen=True, kw_only=True)
class VulkanRecord(Record):
    # Versions for devices that have more, best first, each with its module's suffix. Grid and arguments are alike.
    preferred: tuple[tuple[str, Kernel], ...] = ()
    is_cooperative: bool = False
    packs_halves: bool = False  # whether hooks pass eight halves as the four words that one load gives
    fetches: Sequence[Fetch] = ()
    vectors: Sequence[Buffer] = ()  # what the operands' hooks fill


GPU = Gpu(VulkanRecord("vulkan/portable.slang.j2"), 132, 1750, SHARED_BYTES, warp=128, exchange_bytes=4)


class InSpirv:
    def refusal(self, program: Program) -> str | None:
        for each in program.operations:
            if isinstance(each, tile.Apply) and each.operation in TRANSCENDENTAL and each.dtype is DType.FLOAT64:
                return f"SPIR-V has no {each.operation} for float64"
        return None


def preferring(suffix: str, better: Kernel, kernel: Kernel) -> Kernel:
    assert isinstance(kernel.record, VulkanRecord) and better.dispatch.blocks == kernel.dispatch.blocks
    better = replace(better, sizes=kernel.sizes, derived=kernel.derived)
    return replace(kernel, record=replace(kernel.record, preferred=((suffix, better), *kernel.record.preferred)))


def epilogue(program: Program, lanes: int) -> tuple[list[Fetch], list[Function]]:
    """For epilogue.slang.j2. An array's length is part of its type in Slang, and gates shorten what is fetched."""
    fetches, (*fetching, store) = lower_epilogue(program, lanes)
    sized = (replace(each, buffers=(replace(each.buffers[0], size=lanes // program.gates),)) for each in fetching)
    return fetches, [*sized, store]
