"""A GEMM of one or two rows, whose weights TMA streams through shared memory. Each SM takes an equal share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from buildsys.ir import tile
from buildsys.ir.block import Ability, Kernel, Needs
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import strides_of
from buildsys.ir.symbolic import Index, Symbol, bounds, substitute
from buildsys.ir.target import TakesGates, TileRequest
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.ir.weight_formats import WeightFormat
from buildsys.passes.block.fetches import epilogue_loads, lower_with_fetches
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.cuda.chips import WARP, Chip
from buildsys.targets.cuda.gemv import Gemv, run_lanes
from buildsys.targets.cuda.generic import small_constants
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.stream import READING_THREADS, USUAL_CHUNK, with_stream
from buildsys.targets.cuda.tiles import ceiling, extents_at, not_wasteful

_ROWS = (1, 2)
_TEAM_WARPS = (1, 2, 4, 8)
_TEAM_COLUMNS = (1, 2, 4, 8)
# Vectors of the left operand in a thread's registers. Teams grow until the usual count is reached.
_USUAL_VECTORS, _MOST_VECTORS = 4, 8


@dataclass(frozen=True)
class _Weights:
    parameter: int
    column_start: Index  # in elements, over the symbols `batch` and `column`
    column_bytes: int


@dataclass(frozen=True)
class _Record(CudaRecord):
    weights: _Weights
    format: WeightFormat | None


@dataclass(frozen=True)
class StreamingGemv(TakesGates):
    chip: Chip
    name: str = "streaming_gemv"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        if refusal := Gemv(self.chip).refusal(program):
            return refusal
        if not program.operand_type.is_float or program.pick or _packed_weights(program) is None:
            return "its right operand is not packed weights"
        form = program.weight_format
        if form and (form.layout != "columns" or form.codes or form.zero_type is DType.FLOAT32):
            return "its weights are not columns of integers"
        if form and form.block % _lanes(program):
            return "a thread's 16 bytes of weights have more than one scale"
        return (
            None
            if _vectors(program, _TEAM_WARPS[-1]) <= _MOST_VECTORS
            else "its left operand does not fit in registers"
        )

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        """None if a rule gives a tile size, which is meant for the GEMM templates."""
        if request != TileRequest(split_k=request.split_k):
            return []
        found = []
        for rows in not_wasteful(_ROWS, program.extent("row")):
            warps = next((w for w in _TEAM_WARPS if _vectors(program, w) * rows <= _USUAL_VECTORS), _TEAM_WARPS[-1])
            if _vectors(program, warps) * rows > _MOST_VECTORS:
                continue
            width = bounds(program.extent("column"))[1] // program.gates
            sms = max(1, self.chip.sm_count // bounds(program.extent("batch"))[1])
            turns = ceiling(width, sms * (READING_THREADS // rows))  # A thread stores at most one result.
            for columns in dict.fromkeys(program.gates * ceiling(width, sms * each) for each in (turns, 2 * turns)):
                sizes = {"row": rows, "column": columns, "depth": warps * WARP * _lanes(program)}
                found.append(Schedule(self.name, sizes, {}, {"shared": 4 * warps * rows * columns}))
        return found

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        (rows, columns, _), extent = schedule.tile.values(), extents_at(program, sizes)
        tasks = extent("batch") * ceiling(extent("row"), rows) * ceiling(extent("column"), columns)
        task_bytes = columns * extent("depth") * program.bytes_per_weight
        # One SM cannot take much more than twice its share of the memory's bandwidth.
        reading = task_bytes * max(tasks, self.chip.sm_count / 2) / self.chip.bytes_per_microsecond
        return 1.1 + reading + 0.1 * rows * ceiling(tasks, self.chip.sm_count)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        (rows, columns, depth), lanes = schedule.tile.values(), _lanes(program)
        warps, weights = depth // lanes // WARP, _packed_weights(program)
        assert weights
        teams, column_bytes = READING_THREADS // WARP // warps, weights.column_bytes
        useful = not_wasteful(_TEAM_COLUMNS, ceiling(columns, teams))
        usual = USUAL_CHUNK * 5 // 4 if program.weight_format else USUAL_CHUNK  # Scales come on top.
        team_columns = max((each for each in useful if teams * each * column_bytes <= usual), default=1)
        chunk = teams * team_columns
        needs = Needs(READING_THREADS, schedule.footprint["shared"], chunk * column_bytes, ceiling(columns, chunk))
        grid = tile_grid(program, schedule.tile)
        dispatch, stream = with_stream(needs, grid.tasks, self.chip)
        ahead = epilogue_loads(program)
        fetches, functions = lower_with_fetches(program, "store", program.gates, ahead, [program.gates] * len(ahead))
        record = _Record(
            "cuda/streaming_gemv.cu.j2",
            weights,
            program.weight_format,
            abilities=Ability.SPLITS_AT_WAIT | Ability.HOSTS_CHAIN | Ability.STORES_IN_PLACE,
            constants={
                "ROWS": rows,
                "COLUMNS": columns,
                "LANES": lanes,
                "GATES": program.gates,
                "STEPS": _steps(program, warps),
                "TEAM_WARPS": warps,
                "TEAM_COLUMNS": team_columns,
                "COLUMN_BYTES": column_bytes,
            },
            grid=grid,
            fetches=fetches,
            small_constants=small_constants(program),
            needs=needs,
            stream=stream,
        )
        functions.append(lower_hook(program, "left", lanes, dtype=program.operand_type))
        return make_kernel(program, schedule, name, record, functions, dispatch)


def _lanes(program: Program) -> int:
    """The weights in 16 bytes."""
    return 128 // program.weight_format.bits if program.weight_format else run_lanes(program)


def _steps(program: Program, warps: int) -> int:
    return ceiling(bounds(program.extent("depth"))[1], warps * WARP * _lanes(program))


def _vectors(program: Program, warps: int) -> int:
    """How many vectors, of up to eight elements, a thread holds of one row."""
    return _steps(program, warps) * ceiling(_lanes(program), 8)


def _packed_weights(program: Program) -> _Weights | None:
    """Packing fills the gap between columns with zeros. A quantised column's scales follow its words."""
    access = program.accesses["right"]
    if isinstance(access, tile.Packed):
        load = access.words
    elif program.panel and isinstance(access, tile.Strided) and access.strides["depth"] == 1:
        load = access.load
    else:
        return None
    start = substitute(load.offset, {program.axes["depth"].symbol: 0})
    (pitch,) = (strides_of(start, [program.axes["column"].symbol]) or [(0,)])[0]
    return _Weights(load.parameter, start, pitch * load.type.bytes) if isinstance(pitch, int) and pitch > 0 else None
