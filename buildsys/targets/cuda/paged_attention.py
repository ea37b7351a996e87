"""The schedules of attention over a paged KV cache, and the constants of templates/cuda/paged_attention.cu.j2."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from buildsys.ir.block import Dispatch, Kernel, Layout, TensorMap
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import strides_of
from buildsys.ir.symbolic import Index, Symbol, bounds, coordinate, evaluate, substitute, symbols
from buildsys.ir.target import TileRequest, TilingError, choose
from buildsys.ir.tensor import Segment
from buildsys.ir.tile import Apply, Indirect, Kind, Program, Region, Schedule
from buildsys.passes.block.buffers import place_buffers
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.indirect import is_picked_in_runs, split_into_runs
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.passes.block.lanes import known_factor
from buildsys.passes.tile.attention import find_mask, sharing_heads
from buildsys.targets.cuda.chips import WARP, Chip, Feature
from buildsys.targets.cuda.operands import UNIT, Operand, operand_hooks, plan_copied_operand, slab_width
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import ceiling, check_inner, extents_at, per_program, tensor_core_refusal

_THREADS, _KEYS, _WARP_ROWS = 128, 64, 16
_WIDEST_HEAD = 256
_STAGES = range(2, 5)
_SPLITS = (2, 4, 8)
_PARTIAL_BYTES = 32
_REGISTERS, _FEWEST_REGISTERS = 112, 64  # beside the accumulators
_MOST_BLOCKS_PER_SM = 4


@dataclass(frozen=True)
class _Shape:
    rows: int
    columns: int
    depth: int
    group: int  # heads that share their keys
    element_bytes: int  # of the cache
    stages: int
    split: int = 1
    high_occupancy: int = 0  # 1 if it gives up stages and registers for more blocks on an SM

    @staticmethod
    def of(program: Program, schedule: Schedule) -> _Shape:
        return _Shape(
            columns=schedule.tile["column"],
            depth=schedule.tile["depth"],
            group=schedule.tile["batch"],
            element_bytes=_as_cached(program).operand_type.bytes,
            **schedule.options,
        )

    def schedule(self, template: str) -> Schedule:
        tile = {"batch": self.group, "row": self.tokens, "column": self.columns, "key": _KEYS, "depth": self.depth}
        options = {"rows": self.rows, "stages": self.stages, "split": self.split, "high_occupancy": self.high_occupancy}
        return Schedule(template, tile, options, {"shared": self.layout.bytes})

    @property
    def tokens(self) -> int:
        return self.rows // self.group

    @property
    def stage_bytes(self) -> int:
        return self.element_bytes * _KEYS * (self.depth + self.columns)

    @property
    def layout(self) -> Layout:
        return place_buffers(
            queries=2 * self.rows * self.depth,
            stages=max(self.stages * self.stage_bytes, 4 * _THREADS // WARP * _WARP_ROWS * (self.columns + 8)),
            reduction=(self.split > 1) * _WARP_ROWS * self.columns // 4 * _PARTIAL_BYTES,
            barriers=8 * (1 + self.stages * _THREADS // WARP),
        )


@dataclass(frozen=True, kw_only=True)
class _Record(CudaRecord):
    has_sink: bool
    cached: str  # the argument that is `Segment.cached`
    visible_keys: Index  # over the symbol `row`


@dataclass(frozen=True)
class PagedAttention:
    """A request's m counts a block's rows, which are queries of several heads."""

    chip: Chip
    name: str = "paged_attention"
    kind: Kind = "attention"

    def refusal(self, program: Program) -> str | None:
        if not program.is_paged:
            return "it reads no paged KV cache"
        if max(_padded(program, "depth"), _padded(program, "column")) > _WIDEST_HEAD:
            return f"its heads are wider than {_WIDEST_HEAD}"
        fits = self._shape(program, _WARP_ROWS, _STAGES[0]).layout.bytes <= self.chip.shared_limit()
        return tensor_core_refusal(program) or (None if fits else "two tiles of its keys overfill shared memory")

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        check_inner(request, {"m": (16,), "n": (8,), "k": (16,)}, "one MMA is 16 x 8 x 16")
        choose("n", request.n, (_padded(program, "column"),), (), "a block takes whole heads")
        choose("k", request.k, (_KEYS,), (), f"a block takes {_KEYS} keys at a time")
        counts = choose("buffers", request.buffers, _STAGES, _STAGES, "there are 2 to 4 buffers")
        found = []
        for rows in choose("m", request.m, (16, 64), (16, 64), "a block has 16 or 64 rows"):
            quads, can_split = _padded(program, "column") // 4, rows == _WARP_ROWS and self.chip.has(Feature.CLUSTERS)
            for split in (1, *(each for each in _SPLITS if can_split and quads % each == 0)):
                shapes = [replace(self._shape(program, rows, stages), split=split) for stages in counts]
                # With two blocks on an SM, one loads while the other starts or ends.
                limits = (self.chip.shared_limit(2), self.chip.shared_limit())
                fitting = (each for limit in limits for each in reversed(shapes) if each.layout.bytes <= limit)
                if not (shape := next(fitting, None)):
                    continue
                found.append(shape.schedule(self.name))
                if rows != _WARP_ROWS or split > 1:
                    continue
                # Where blocks are many and short, more of them on an SM hide more than deeper stages do.
                shallow = max((replace(each, high_occupancy=1) for each in reversed(shapes)), key=self._blocks_per_sm)
                if self._blocks_per_sm(shallow) > self._blocks_per_sm(shape):
                    found.append(shallow.schedule(self.name))
        if not found:
            raise TilingError(f"its buffers overfill the {self.chip.shared_limit()} bytes of shared memory")
        return found

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        assert program.ragged
        shape, extent = _Shape.of(program, schedule), extents_at(program, sizes)
        heads = evaluate(program.ragged.sequences, sizes) * extent("batch") // shape.group
        tasks = heads * ceiling(extent("row"), shape.tokens)
        steps = ceiling(ceiling(extent("key"), shape.split), _KEYS)
        # A cluster must fit in one GPC, so large ones leave some SMs without a block.
        sms = self.chip.sm_count - 12 * (shape.split > 2)
        waves = ceiling(tasks * shape.split, sms * self._blocks_per_sm(shape))
        is_wide = min(extent("row"), shape.tokens) * shape.group > _WARP_ROWS
        step_cycles = 600 + (shape.depth + shape.columns) * (8 if is_wide else 3)
        latency = waves * (2500 + 2000 * (shape.split > 1) + steps * step_cycles) / self.chip.cycles_per_microsecond
        reading = heads * extent("key") * shape.stage_bytes / _KEYS / self.chip.bytes_per_microsecond
        # Memory idles while a block starts and ends, which the blocks of a cluster do more often, and together.
        reading = reading * (1.2 if shape.split > 1 else 1) + 3 * (waves - 1) + 2 * shape.high_occupancy
        return 0.7 + max(latency, reading + 1) + 0.5 * (shape.rows > _WARP_ROWS and not is_wide)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        shape, mask = _Shape.of(program, schedule), find_mask(program)
        program, grid = mask.within, tile_grid(program, schedule.tile)
        assert program.ragged
        cached = _as_cached(program)
        operands = [
            plan_copied_operand(cached, "key", _KEYS, shape.depth),
            plan_copied_operand(cached, "value", _KEYS, shape.columns),
        ]
        warps_load = all(_is_in_runs(cached, each) for each in operands)
        if warps_load and self.chip.has(Feature.TMA):
            operands = [_by_tma(cached, each) for each in operands]
        constants = {
            "BLOCKS_PER_SM": self._blocks_per_sm(shape),
            "GROUP": shape.group,
            "TOKENS": shape.tokens,
            "ROWS": shape.rows,
            "COLUMNS": shape.columns,
            "KEYS": _KEYS,
            "DEPTH": shape.depth,
            "STAGES": shape.stages,
            "SPLIT": shape.split,
            "FP8_CACHE": shape.element_bytes == 1,
            "QUERY_SPAN": 2 * slab_width(shape.depth),
            "DEPTH_SPAN": operands[0].span,
            "COLUMN_SPAN": operands[1].span,
            "STAGE_BYTES": shape.stage_bytes,
            "VALUES_AT": operands[0].bytes,
            "WARPS_LOAD": warps_load,
            "NAN_IS_ZERO": program.nan_rows_are_zero,
        }
        record = _Record(
            "cuda/paged_attention.cu.j2",
            constants=constants,
            shared=shape.layout,
            grid=grid,
            operands=operands,
            cached=Segment(*program.ragged.columns).cached.name,
            has_sink="sink" in program.regions,
            visible_keys=mask.end,
        )
        functions = [
            *operand_hooks(cached, operands),
            lower_hook(program, "query", UNIT, dtype=program.operand_type),
            lower_hook(program, "store", 4),
            *(lower_hook(program, each, 1) for each in ("score", "sink") if each in program.regions),
        ]
        maps = tuple(each.map for each in operands if each.map)
        dispatch = Dispatch(grid.tasks * shape.split, _THREADS, shape.layout.bytes, shape.split, maps)
        return make_kernel(program, schedule, name, record, functions, dispatch)

    def _shape(self, program: Program, rows: int, stages: int) -> _Shape:
        sizes = (_padded(program, "column"), _padded(program, "depth"), _group(program))
        return _Shape(rows, *sizes, _as_cached(program).operand_type.bytes, stages)

    def _blocks_per_sm(self, shape: _Shape) -> int:
        registers = (_FEWEST_REGISTERS if shape.high_occupancy else _REGISTERS) + shape.columns // 2
        return min(_MOST_BLOCKS_PER_SM, self.chip.blocks_per_sm(_THREADS, registers, shape.layout.bytes))


def _is_in_runs(program: Program, operand: Operand) -> bool:
    """Whether each warp's 16 keys are one contiguous, aligned piece of memory that can be copied as it is."""
    access = program.accesses[operand.name]
    if not isinstance(access, Indirect) or not operand.copied or operand.copied.conditions:
        return False
    within, split = split_into_runs(program, operand.name, _WARP_ROWS)
    strides = strides_of(substitute(access.load.offset, split), [within])
    width = operand.inner_extent
    if not isinstance(width, int) or not strides or strides[0] != (width,):
        return False
    start = substitute(
        operand.copied.offset, {each: 0 for each in symbols(operand.copied.offset) if each.name == "position"}
    )
    is_of_whole_rows = start % width == 0 and known_factor(access.load.gather[0]) % width == 0
    return is_of_whole_rows and is_picked_in_runs(program, operand.name, _WARP_ROWS)


def _by_tma(program: Program, operand: Operand) -> Operand:
    """The cache as a matrix, of which a warp loads 16 rows. Before the wait it loads only what no kernel is writing."""
    access, width = program.accesses[operand.name], operand.inner_extent
    assert isinstance(access, Indirect)
    rows = program.parameters[access.load.parameter].size // width
    cache = TensorMap(access.load.parameter, 0, (width, rows), (width,), (operand.slab_width, _WARP_ROWS), operand.span)
    at = (coordinate("inner", operand.width + 1), coordinate("outer", rows + 1))
    return replace(operand, map=cache, at=at, constant=True, may_stream=True)


@per_program
def _as_cached(program: Program) -> Program:
    """For a cache in fp8, a program whose keys and values are its bytes."""
    results = {name: program.regions[name].result for name in ("key", "value")}
    codes = {n: Region(x.operands[0]) for n, x in results.items() if isinstance(x, Apply) and x.operation == "from_fp8"}
    return replace(program, regions={**program.regions, **codes}, operand_type=DType.UINT8) if codes else program


@per_program
def _group(program: Program) -> int:
    return sharing_heads(program, _WARP_ROWS)


def _padded(program: Program, axis: str) -> int:
    """To 32 bytes, which is the narrowest swizzle."""
    multiple = 32 // _as_cached(program).operand_type.bytes
    return multiple * max(1, ceiling(bounds(program.extent(axis))[1], multiple))
