"""The ring of shared memory through which one warp streams weights to the tasks of its block."""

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
_MOST_SLOTS = 32
_BYTES_IN_FLIGHT = 32 * KIB  # of each core; about what the memory's latency calls for
_OVERFLOW_BYTES = 128 * KIB  # that a core may have waiting in the L2 cache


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
    """A block that meets `needs` and spends the rest of its shared memory on slots, and its record's `stream`.

    Unless it `is_alone`, it takes half of a core, so that the next kernel's block can start to stream beside it.
    """
    if not needs.chunks:
        return Dispatch(blocks, needs.threads, needs.shared_bytes, cluster), ()
    start, slot_bytes = aligned(needs.shared_bytes), aligned(needs.chunk_bytes)
    room = (chip.shared_limit(1 if is_alone else 2) - start) // (slot_bytes + _BARRIER_BYTES)
    slots = min(room, _MOST_SLOTS if is_alone else needs.chunks, _MOST_SLOTS)
    in_flight, overflow = ceiling(_BYTES_IN_FLIGHT, slot_bytes), _OVERFLOW_BYTES * is_alone
    pace = round(1000 * slot_bytes * chip.sm_count / chip.bytes_per_microsecond)
    ring = (start, slots, slot_bytes, in_flight, READING_THREADS // WARP, overflow, pace)
    dispatch = Dispatch(blocks, needs.threads + WARP, start + slots * (slot_bytes + _BARRIER_BYTES), cluster)
    return dispatch, ring
