"""Sizes the pipeline through which a producer warp streams weights to the tasks of its block."""

from __future__ import annotations

from collections.abc import Iterable

from buildsys.ir.block import Dispatch, Kernel, Needs
from buildsys.ir.symbolic import Index
from buildsys.targets.cuda.chips import KIB, WARP, Chip
from buildsys.targets.cuda.tiles import ceiling

READING_THREADS = 256
USUAL_CHUNK, LARGEST_CHUNK = 16 * KIB, 32 * KIB
ALIGNMENT = 128
_BARRIER_BYTES = 16
_MOST_STAGES = 32
_BYTES_IN_FLIGHT = 32 * KIB  # per SM; about enough to hide DRAM's latency
_L2_BYTES = 128 * KIB  # that an SM may prefetch to L2 while its stages are full


def in_turn(kernels: Iterable[Kernel]) -> Needs:
    """What a block needs to run a task of each, one after another."""
    parts = [each.needs for each in kernels]
    return Needs(
        max(each.threads for each in parts),
        aligned(max(each.shared_bytes for each in parts)),
        max(each.chunk_bytes for each in parts),
        sum(each.chunks for each in parts),
    )


def aligned(count: int) -> int:
    return ceiling(count, ALIGNMENT) * ALIGNMENT


def with_stream(
    needs: Needs, blocks: Index, chip: Chip, is_alone: bool = False, cluster: int = 1
) -> tuple[Dispatch, tuple[int, ...]]:
    """A block that meets `needs` and spends the rest of its shared memory on stages, and its record's `stream`.

    Unless it `is_alone`, it takes half of an SM, so that the next kernel's block can start to stream beside it.
    """
    if not needs.chunks:
        return Dispatch(blocks, needs.threads, needs.shared_bytes, cluster), ()
    start, stage_bytes = aligned(needs.shared_bytes), aligned(needs.chunk_bytes)
    room = (chip.shared_limit(1 if is_alone else 2) - start) // (stage_bytes + _BARRIER_BYTES)
    stages = min(room, _MOST_STAGES if is_alone else needs.chunks, _MOST_STAGES)
    # Weights that all fit in the stages come while earlier kernels run, and should leave those the bandwidth.
    flying_bytes = _BYTES_IN_FLIGHT // (2 if not is_alone and needs.chunks <= room else 1)
    in_flight, l2_bytes = ceiling(flying_bytes, stage_bytes), _L2_BYTES * is_alone
    pace = round(1000 * stage_bytes * chip.sm_count / chip.bytes_per_microsecond)
    pipeline = (start, stages, stage_bytes, in_flight, READING_THREADS // WARP, l2_bytes, pace)
    dispatch = Dispatch(blocks, needs.threads + WARP, start + stages * (stage_bytes + _BARRIER_BYTES), cluster)
    return dispatch, pipeline
