"""How many resident blocks a persistent kernel has, and how large they are."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildsys.ir.block import POSTED_UNIT, Ability, Dispatch, Kernel, PersistentRecord, Record, TaskTables
from buildsys.ir.dtypes import DType
from buildsys.ir.target import Template
from buildsys.passes.block.buffers import place_buffers
from buildsys.targets.cuda.chips import KIB, Chip, Feature
from buildsys.targets.cuda.generic import GENERIC
from buildsys.targets.cuda.printer import POSTED_TYPES
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.stream import ALIGNMENT, LARGEST_CHUNK, aligned, in_turn, with_stream
from buildsys.targets.cuda.tiles import ceiling

_OWN_BYTES = 64  # beside the tables
_REGISTERS = 128
_MOST_TURNS = 10  # 16-byte loads of posted results that a thread has in flight


def as_tasks_see_it(chip: Chip) -> Chip:
    """Tasks share one block's threads, registers and arguments, so none may use wgmma, tensor maps or clusters.

    The block's shared memory also holds the tables and, with TMA, at least two stages of streamed weights.
    """
    taken = 33 * KIB + chip.has(Feature.TMA) * (2 * LARGEST_CHUNK + KIB)
    return replace(chip, features=Feature.NONE, shared_bytes=chip.shared_bytes - taken)


@dataclass(frozen=True, kw_only=True)
class _Persistent(CudaRecord, PersistentRecord):
    turns: Sequence[int]  # for each part, the 16-byte units of posted results that a thread polls
    blocks_per_sm: int


@dataclass(frozen=True)
class CudaPersistence:
    chip: Chip
    templates: tuple[Template, ...]
    clearing: tuple[Record, int] = (GENERIC, 256)
    takes_winners: bool = False  # A tuned schedule may count on several blocks per SM, and here there may be one.

    def may_post(self, dtype: DType, kernels: Sequence[Kernel]) -> bool:
        """Only a float has a spare value for the sentinel, and a custom kernel may store in any way. Among generic
        kernels alone, posting is not known to pay."""
        kinds, can_collect = {each.kind for each in kernels}, all(each.can(Ability.SPLITS_AT_WAIT) for each in kernels)
        return dtype in POSTED_TYPES and can_collect and "custom" not in kinds and kinds != {"generic"}

    def receive_buffer(self, kernel: Kernel) -> range:
        needs = kernel.needs
        start = aligned(needs.shared_bytes)
        end = start + _MOST_TURNS * needs.threads * POSTED_UNIT
        return range(start, min(end, as_tasks_see_it(self.chip).shared_limit()))

    def launch(
        self, tables: TaskTables, parts: Sequence[Kernel], receive_bytes: Sequence[int], table_bytes: int
    ) -> tuple[Dispatch, Record]:
        """With weights to stream, each block has a whole SM."""
        needs, chip = in_turn(parts), self.chip
        receive_buffers = list(zip(parts, receive_bytes, strict=True))
        task_bytes = max(self.receive_buffer(each).start + size for each, size in receive_buffers)
        layout = place_buffers(ALIGNMENT, tasks=task_bytes, own=table_bytes + _OWN_BYTES)
        own = replace(needs, shared_bytes=layout.bytes)
        per_sm = 1 if needs.chunks else chip.blocks_per_sm(own.threads, _REGISTERS, own.shared_bytes)
        dispatch, stream = with_stream(own, (chip.most_sms or chip.sm_count) * per_sm, chip, is_alone=True)
        return dispatch, _Persistent(
            "cuda/persistent.cu.j2",
            tables,
            tuple(parts),
            shared=layout,
            needs=own,
            stream=stream,
            turns=[ceiling(size, each.needs.threads * POSTED_UNIT) for each, size in receive_buffers],
            blocks_per_sm=per_sm,
        )
