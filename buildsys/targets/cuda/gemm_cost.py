"""The cost model of the warpgroup GEMM, which needs no GPU."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from buildsys.targets.cuda.chips import Chip
from buildsys.targets.cuda.gemm_shape import GemmShape
from buildsys.targets.cuda.tiles import ceiling


class Constants(NamedTuple):
    """The chief ones, in cycles or in bytes a cycle. bench/fit_costs.py fits them to measured times."""

    launch_microseconds: float = 1.0
    step_microseconds: float = 0.027
    wgmma_share: float = 0.9  # of its nominal cycles
    sm_bytes: float = 103  # from L2 to one SM
    l2_bytes: float = 11400  # to all SMs
    filled_bytes: float = 4  # by a warpgroup, where TMA cannot load
    load_latency: float = 1290
    shortest_step: float = 180
    epilogue_operations: float = 72  # a cycle
    stored_bytes: float = 3600  # by all SMs
    tma_stored_bytes: float = 4900
    epilogue_start: float = 230
    crowding: float = 500


_SHIPPED = Constants()


@dataclass(frozen=True)
class Facts:
    """What holds for a program under every schedule. An operand that TMA cannot load is filled in by threads."""

    filled_left: bool
    filled_right: bool
    gathers_patches: bool  # by TMA in im2col mode
    is_light: bool  # whether the epilogue needs few registers
    can_store_by_tma: bool
    working_registers: int  # that a consumer needs besides its accumulators and the epilogue's prefetched loads
    has_weights: bool
    epilogue_operations: int
    epilogue_reads_rows: bool
    epilogue_bytes: int  # read and written for each element of the result
    stores_int8: bool  # and nothing wider
    tables: int  # per-column constants of the epilogue that are kept in shared memory
    gates: int  # as `Program.gates`

    @property
    def fills(self) -> bool:
        return self.filled_left or self.filled_right


@dataclass(frozen=True)
class Work:
    """A GEMM at one shape, whatever its tiling."""

    batch: int
    rows: int
    columns: int
    depth: int
    facts: Facts


def keeps_weights(chip: Chip, work: Work, shape: GemmShape, steps: int) -> bool:
    """Whether all tiles of a persistent block have the same columns, and its stages hold all their weights."""
    can_keep = shape.persistent and shape.multicast == 1 and work.facts.has_weights and not work.facts.filled_left
    is_steady = work.batch == 1 and chip.sm_count % max(1, ceiling(work.columns, shape.columns)) == 0
    return bool(can_keep) and is_steady and shape.stages % steps == 0


@dataclass(frozen=True)
class _Grid:
    """How tiles are spread over the SMs."""

    row_tiles: int
    column_tiles: int
    blocks: int
    per_sm: int  # tiles, on the SM that has most
    busy: int  # SMs
    steps: int  # of each tile's main loop
    is_half: bool  # whether a block leaves room for another on its SM


def microseconds(chip: Chip, work: Work, shape: GemmShape, fit: Constants = _SHIPPED) -> float:
    """The time that the kernel adds to a whole model on Hopper."""
    row_tiles = ceiling(work.rows, shape.rows * shape.multicast) * shape.multicast
    column_tiles = ceiling(work.columns, shape.columns)
    blocks = work.batch * row_tiles * column_tiles * shape.split
    sms = chip.sm_count if shape.cluster <= 2 else chip.sm_count - 12
    per_sm, busy = max(1, ceiling(blocks, sms)), max(1, min(blocks, sms))
    steps = ceiling(ceiling(max(work.depth, 1), shape.depth), shape.split)
    grid = _Grid(row_tiles, column_tiles, blocks, per_sm, busy, steps, shape.shared_bytes <= chip.shared_limit(2))
    if shape.rows < shape.multiplied_rows:
        return _short_microseconds(chip, work, shape, grid)

    main, epilogue = steps * _step_cycles(chip, work, shape, grid, fit), _epilogue_cycles(work, shape, grid, fit)
    if shape.alternate:
        cycles = main + epilogue + (per_sm - 1) * max(main, (main + epilogue) / 2, epilogue / 1.5)
    elif shape.persistent:
        cycles = per_sm * (main + epilogue)
    elif grid.is_half and shape.accumulators <= 64:
        cycles = main + epilogue + (per_sm - 1) * max(main + epilogue * 0.8, (main + epilogue + 2000) / 2)
    else:
        cycles = per_sm * (main + epilogue) + (per_sm - 1) * 3100
    cycles += _prologue_cycles(chip, work, shape, grid, main, fit)
    weights = work.facts.has_weights * 2 * work.batch * work.columns * work.depth / chip.bytes_per_microsecond
    return fit.launch_microseconds + weights + fit.step_microseconds * steps + cycles / chip.cycles_per_microsecond


def _short_microseconds(chip: Chip, work: Work, shape: GemmShape, grid: _Grid) -> float:
    """Of a tile with fewer rows than a wgmma. It ranks some 150 trials within a decoder's step, on an H100."""
    weights = 2 * work.batch * work.columns * work.depth / chip.bytes_per_microsecond
    loading = grid.per_sm * grid.steps * shape.stage_bytes / 1e5 + 0.01 * grid.steps
    # SMs that it leaves free start on the next kernel's weights. After a gated unit, that is another GEMM at once.
    crowding = 0.012 * grid.busy * work.facts.gates
    exchanging = (shape.split > 1) * (0.1 * (1 + shape.split) + 0.004 * shape.columns)
    return max(1.3 + 1.05 * weights, 0.6 * weights + loading + crowding + exchanging) * grid.row_tiles


def _step_cycles(chip: Chip, work: Work, shape: GemmShape, grid: _Grid, fit: Constants) -> float:
    has_many = grid.per_sm > 1
    multiplying = (
        fit.wgmma_share * shape.multiplied_rows / 64 * shape.depth / 16 * max(shape.columns / 2, 16 + shape.columns / 4)
    )
    left, right = 2 * min(shape.rows, work.rows) * shape.depth, 2 * shape.columns * shape.depth
    filling = (shape.left_bytes * work.facts.filled_left + right * work.facts.filled_right) / fit.filled_bytes
    loaded = right / grid.per_sm if keeps_weights(chip, work, shape, grid.steps) else right
    # The bytes that all SMs ask of L2. It delivers more while many want the same tile at the same time.
    asked = left * (1.22 if work.facts.gathers_patches else 0.81) + loaded * (0.62 if shape.multicast > 1 else 1)
    asked *= grid.blocks / grid.per_sm
    rate = fit.l2_bytes * (1 - has_many * 7 / 19 * min(1, grid.column_tiles / 12))
    loading = max((left + loaded) / fit.sm_bytes, asked / rate, filling, fit.load_latency / shape.stages)
    step = max(multiplying, loading, fit.shortest_step * has_many)
    step += asked / (17500 if has_many else 19200)  # Even short of its limit, a busier cache answers later.
    awkward = 1 + 0.083 * (shape.columns % 64 > 0) + 0.054 * (shape.rows == 64 and has_many)
    return step * awkward * (1.12 if shape.multicast > 1 else 1)


def _epilogue_cycles(work: Work, shape: GemmShape, grid: _Grid, fit: Constants) -> float:
    # Few rows leave a cell's long epilogue to one warp, which takes as long as if all had their share.
    rows = shape.rows if work.facts.gates > 1 else min(shape.rows, work.rows)
    elements = rows * shape.columns / shape.split / work.facts.gates
    rate = fit.tma_stored_bytes if shape.tma_store and grid.per_sm > 1 else fit.stored_bytes
    storing, computing = work.facts.epilogue_bytes * grid.busy / rate, work.facts.epilogue_operations + 3
    finishing = elements * max(computing / fit.epilogue_operations, storing) * (1.22 if shape.columns > 128 else 1)
    finishing *= 1.18 if shape.alternate and shape.rows > 64 and grid.per_sm == 1 else 1  # One consumer is idle.
    # With no registers to prefetch into, each load of a residual stalls.
    stalling = (work.facts.epilogue_reads_rows and shape.accumulators > 160) * shape.accumulators * 120
    exchanging = (shape.split > 1) * (290 + shape.rows * shape.columns / 3) + 520 * (shape.split > 4)
    return finishing + stalling + exchanging + fit.epilogue_start


def _prologue_cycles(chip: Chip, work: Work, shape: GemmShape, grid: _Grid, main: float, fit: Constants) -> float:
    """A block's prologue and first loads of weights are free if it fits on an SM beside the previous kernel.

    So each SM that a kernel fills is a cost, to itself and the next one, and a short kernel does best on half of them.
    """
    is_short, share = grid.per_sm == 1, grid.busy / chip.sm_count
    # Where there is room for two blocks, some SMs get two of one kernel while others get none.
    crowding = fit.crowding + (0.4 * main * is_short if grid.is_half else 1300)
    # A long epilogue is an activation, which feeds the GEMM that has the most weights to prefetch.
    feeds_a_gemm = work.facts.epilogue_operations > 8 and grid.row_tiles <= 8
    crowding += 1400 * (is_short and feeds_a_gemm and not grid.is_half and grid.steps <= shape.stages)
    setting_up = 380 * is_short if shape.persistent else 90 * (shape.consumers - 1)
    # Prefetching weights to L2 is wasted once many tiles of rows share them.
    prefetching = 45 * max(0, grid.steps - shape.stages) * (grid.row_tiles > 8 and not shape.persistent)
    return share * crowding + setting_up + prefetching + 250 * (shape.multicast > 1)
