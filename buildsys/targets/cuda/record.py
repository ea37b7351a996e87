"""What templates/cuda/shell.cu.j2 and the files that it includes take from any CUDA kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from buildsys.ir.block import Buffer, Record
from buildsys.passes.block.fetches import Fetch
from buildsys.targets.cuda.operands import Operand


@dataclass(frozen=True, kw_only=True)
class CudaRecord(Record):
    operands: Sequence[Operand] = ()  # that reach the tensor cores through shared memory
    result: Operand | None = None  # if it leaves by TMA store
    fetches: Sequence[Fetch] = ()
    small_constants: Sequence[Buffer] = ()  # to prefetch while earlier kernels still run
    is_fp8: bool = False  # as in `Contract`
    stream: tuple[int, ...] = ()  # the arguments of `Pipeline` in stream.cu.j2, if a producer warp streams weights
