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
    gathers_patches: bool


def keeps_weights(chip: Chip, work: Work, shape: GemmShape, steps: int) -> bool:
    """Whether a persistent block's tiles all have the same columns, and its ring holds their weights whole."""
    can_keep = shape.persistent and shape.multicast == 1 and work.has_weights and not work.filled_left
    is_steady = work.batch == 1 and chip.sm_count % max(1, ceiling(work.columns, shape.columns)) == 0
    return bool(can_keep) and is_steady and shape.stages % steps == 0


@dataclass(frozen=True)
class _Grid:
    """How a shape's tiles fall on the cores."""

    row_tiles: int
    column_tiles: int
    blocks: int
    per_sm: int  # tiles, on the core that has most
    busy: int  # cores
    steps: int  # of each tile
    is_half: bool  # whether a block leaves room for another on its core


def microseconds(chip: Chip, work: Work, shape: GemmShape) -> float:
    """The constants are cycles, or bytes a cycle, fitted to what kernels add to whole models' runs on Hopper."""
    row_tiles = ceiling(work.rows, shape.rows * shape.multicast) * shape.multicast
    column_tiles = ceiling(work.columns, shape.columns)
    blocks = work.batch * row_tiles * column_tiles * shape.split
    cores = chip.sm_count if shape.cluster <= 2 else chip.sm_count - 12
    per_sm, busy = max(1, ceiling(blocks, cores)), max(1, min(blocks, cores))
    steps = ceiling(ceiling(max(work.depth, 1), shape.depth), shape.split)
    grid = _Grid(row_tiles, column_tiles, blocks, per_sm, busy, steps, shape.shared_bytes <= chip.shared_limit(2))

    main, tail = steps * _step_cycles(chip, work, shape, grid), _tail_cycles(work, shape, grid)
    if shape.alternate:
        cycles = main + tail + (per_sm - 1) * max(main, (main + tail) / 2, tail / 1.5)
    elif shape.persistent:
        cycles = per_sm * (main + tail)
    elif grid.is_half and shape.sums <= 64:
        cycles = main + tail + (per_sm - 1) * max(main + tail * 0.8, (main + tail + 2000) / 2)
    else:
        cycles = per_sm * (main + tail) + (per_sm - 1) * 3100
    cycles += _starting_cycles(chip, work, shape, grid, main)
    weights = work.has_weights * 2 * work.batch * work.columns * work.depth / chip.bytes_per_microsecond
    return 1.0 + weights + 0.027 * steps + cycles / chip.cycles_per_microsecond


def _step_cycles(chip: Chip, work: Work, shape: GemmShape, grid: _Grid) -> float:
    has_many = grid.per_sm > 1
    multiplying = 0.9 * shape.rows / 64 * shape.depth / 16 * max(shape.columns / 2, 16 + shape.columns / 4)
    left, right = 2 * min(shape.rows, work.rows) * shape.depth, 2 * shape.columns * shape.depth
    filling = (shape.left_bytes * work.filled_left + right * work.filled_right) / 4
    loaded = right / grid.per_sm if keeps_weights(chip, work, shape, grid.steps) else right
    # What all cores together ask of the L2 cache. It delivers more while many want the same tile at the same time.
    asked = left * (1.22 if work.gathers_patches else 0.81) + loaded * (0.62 if shape.multicast > 1 else 1)
    asked *= grid.blocks / grid.per_sm
    rate = 11400 - has_many * 4200 * min(1, grid.column_tiles / 12)
    step = max(multiplying, (left + loaded) / 103, asked / rate, filling, 1290 / shape.stages, 180 * has_many)
    step += asked / (17500 if has_many else 19200)  # Even short of its limit, a busier cache answers later.
    awkward = 1 + 0.083 * (shape.columns % 64 > 0) + 0.054 * (shape.rows == 64 and has_many)
    return step * awkward * (1.12 if shape.multicast > 1 else 1)


def _tail_cycles(work: Work, shape: GemmShape, grid: _Grid) -> float:
    elements = min(shape.rows, work.rows) * shape.columns / shape.split
    storing = work.epilogue_bytes * grid.busy / (4900 if shape.posts and grid.per_sm > 1 else 3600)
    finishing = elements * max((work.epilogue_operations + 3) / 72, storing) * (1.22 if shape.columns > 128 else 1)
    finishing *= 1.18 if shape.alternate and shape.rows > 64 and grid.per_sm == 1 else 1  # One consumer is idle.
    # With no registers to fetch ahead into, each run of a residual is a trip to memory.
    stalling = (work.epilogue_reads_rows and shape.sums > 160) * shape.sums * 120
    exchanging = (shape.split > 1) * (290 + shape.rows * shape.columns / 3) + 520 * (shape.split > 4)
    return finishing + stalling + exchanging + 230


def _starting_cycles(chip: Chip, work: Work, shape: GemmShape, grid: _Grid, main: float) -> float:
    """A block starts and fetches its weights at no cost if it finds room beside the kernel before it.

    So every core that a kernel takes is a cost, to itself and to the next one, and a short kernel does best on half.
    """
    is_short, share = grid.per_sm == 1, grid.busy / chip.sm_count
    # Where there is room for two blocks, some cores get two of one kernel while others have none.
    crowding = 500 + (0.4 * main * is_short if grid.is_half else 1300)
    # An activation feeds another product, which has the most weights to fetch early.
    feeds_a_product = work.epilogue_operations > 8 and grid.row_tiles <= 8
    crowding += 1400 * (is_short and feeds_a_product and not grid.is_half and grid.steps <= shape.stages)
    setting_up = 380 * is_short if shape.persistent else 90 * (shape.consumers - 1)
    # Weights are fetched ahead in vain once there are many rows to share them.
    prefetching = 45 * max(0, grid.steps - shape.stages) * (grid.row_tiles > 8 and not shape.persistent)
    return share * crowding + setting_up + prefetching + 250 * (shape.multicast > 1)
