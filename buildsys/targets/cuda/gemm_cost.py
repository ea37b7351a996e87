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
    epilogue_operations: int
    epilogue_bytes: int  # read and written for each element of the result
    filled_left: bool
    filled_right: bool


def microseconds(chip: Chip, work: Work, shape: GemmShape) -> float:
    row_tiles = ceiling(work.rows, shape.rows * shape.multicast) * shape.multicast
    blocks = work.batch * row_tiles * ceiling(work.columns, shape.columns) * shape.split
    cores = chip.cores if shape.cluster <= 2 else chip.cores - 12
    on_core, busy = ceiling(blocks, cores), max(1, min(blocks, cores))
    steps = ceiling(ceiling(max(work.depth, 1), shape.depth), shape.split)

    multiplying = shape.rows / 64 * shape.depth / 16 * max(shape.columns / 2, 16 + shape.columns / 4)
    left, right = 2 * min(shape.rows, work.rows) * shape.depth, 2 * shape.columns * shape.depth
    loading = max((left + right) / 64, (left + right) * busy / 9000)
    filling = (shape.left_bytes * work.filled_left + right * work.filled_right) / 4
    main = steps * max(multiplying * 1.1, loading, filling, 1400 / shape.stages)

    elements = min(shape.rows, work.rows) * shape.columns / shape.split
    finishing = elements * max((work.epilogue_operations + 3) / 80, work.epilogue_bytes * busy / 2500)
    exchanging = (shape.split > 1) * (600 + shape.rows * shape.columns * 4 / 16)
    tail = finishing + exchanging + 300
    if shape.alternate:
        cycles = main + tail + (on_core - 1) * max(main, (main + tail) / 2, tail / 1.5)
    elif shape.persistent:
        cycles = on_core * (main + tail)
    else:
        cycles = main + tail + (on_core - 1) * max(main + tail / 3, (main + tail + 2000) / 2)
    return 1.5 + 0.02 * steps + 0.3 * (shape.multicast > 1) + cycles / chip.cycles_per_microsecond
