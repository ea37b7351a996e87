"""How long the warpgroup GEMM takes, in a model that needs no GPU."""

from __future__ import annotations

from dataclasses import dataclass

from buildsys.targets.cuda.chips import Chip
from buildsys.targets.cuda.gemm_shape import GemmShape
from buildsys.targets.cuda.tiles import ceiling


@dataclass(frozen=True)
class Work:
    """What a program asks of any tiling, at one shape."""

    batch: int
    rows: int
    columns: int
    depth: int
    has_weights: bool
    epilogue_operations: int
    epilogue_reads_rows: bool
    epilogue_bytes: int  # read and written for each element of the result
    filled_left: bool
    filled_right: bool


def keeps_weights(chip: Chip, work: Work, shape: GemmShape, steps: int) -> bool:
    """Whether a persistent block's tiles all have the same columns, and its ring holds their weights whole."""
    can_keep = shape.persistent and shape.multicast == 1 and work.has_weights and not work.filled_left
    is_steady = work.batch == 1 and chip.cores % max(1, ceiling(work.columns, shape.columns)) == 0
    return bool(can_keep) and is_steady and shape.stages % steps == 0


def microseconds(chip: Chip, work: Work, shape: GemmShape) -> float:
    """The constants are cycles, or bytes a cycle, fitted to timings on Hopper."""
    row_tiles = ceiling(work.rows, shape.rows * shape.multicast) * shape.multicast
    column_tiles = ceiling(work.columns, shape.columns)
    blocks = work.batch * row_tiles * column_tiles * shape.split
    cores = chip.cores if shape.cluster <= 2 else chip.cores - 12
    on_core, busy = max(1, ceiling(blocks, cores)), max(1, min(blocks, cores))
    steps = ceiling(ceiling(max(work.depth, 1), shape.depth), shape.split)

    multiplying = shape.rows / 64 * shape.depth / 16 * max(shape.columns / 2, 16 + shape.columns / 4)
    left, right = 2 * min(shape.rows, work.rows) * shape.depth, 2 * shape.columns * shape.depth
    filling = (shape.left_bytes * work.filled_left + right * work.filled_right) / 4
    loaded = right / on_core if keeps_weights(chip, work, shape, steps) else right
    # The L2 cache delivers twice as much while many cores ask it for the same tile at the same time.
    rate = 9000 if on_core == 1 else 10500 - 5300 * min(1, column_tiles / 12)
    loading = max((left + loaded) / 64, (left + loaded * (0.7 if shape.multicast > 1 else 1)) * blocks / on_core / rate)
    step = max(multiplying * 1.2, loading, filling, 1400 / shape.stages)
    step = max(step, 250, (left + 1.25 * loaded) / 64) if on_core > 1 else step
    main = steps * step * (1.05 if shape.multicast > 1 else 1)

    elements = min(shape.rows, work.rows) * shape.columns / shape.split
    storing = work.epilogue_bytes * busy / (3000 if shape.posts and on_core > 1 else 2500)
    finishing = elements * max((work.epilogue_operations + 3) / 80, storing)
    finishing *= 1.3 if shape.alternate and shape.rows > 64 and on_core == 1 else 1  # The other consumer is idle.
    # With no registers to fetch ahead into, each run of a residual is a trip to memory.
    stalling = (work.epilogue_reads_rows and shape.sums > 160) * shape.sums * 150
    exchanging = (shape.split > 1) * (600 + shape.rows * shape.columns / 4) + 500 * (shape.split > 4)
    tail = finishing + stalling + exchanging + 300
    if shape.alternate:
        cycles = main + tail + (on_core - 1) * max(main, (main + tail) / 2, tail / 1.5)
    elif shape.persistent:
        cycles = on_core * (main + tail)
    elif shape.shared_bytes <= chip.shared_limit(2) and shape.sums <= 64:
        cycles = main + tail + (on_core - 1) * max(main + tail * 0.65, (main + tail + 2000) / 2)
    else:
        cycles = on_core * (main + tail) + (on_core - 1) * 3000
    # Weights are fetched ahead for nothing once there are many rows to share them.
    cycles += 20 * max(0, steps - shape.stages) * (row_tiles > 8 and not shape.persistent)
    # An activation feeds another product, which fetches its weights early only if it finds room on the cores.
    is_crowding = shape.shared_bytes > chip.shared_limit(2) and steps <= shape.stages and busy > 0.9 * chip.cores
    cycles += 700 * (on_core == 1 and row_tiles <= 8 and is_crowding and work.epilogue_operations > 8)
    weights = work.has_weights * 2 * work.batch * work.columns * work.depth / chip.bytes_per_microsecond
    return 1.5 + weights + 0.02 * steps + 0.25 * (shape.multicast > 1) + cycles / chip.cycles_per_microsecond
