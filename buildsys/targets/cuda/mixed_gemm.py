"""The GEMM of quantised weights for Hopper: its schedules, and the constants of templates/cuda/mixed_gemm.cu.j2."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import product

from buildsys.ir.block import Ability, Dispatch, Kernel, Layout
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Symbol, bounds, minimum
from buildsys.ir.target import TakesGates, TileRequest, choose
from buildsys.ir.tile import Kind, Packed, Program, Schedule
from buildsys.ir.weight_formats import WeightFormat
from buildsys.ir.weight_layouts import TILE
from buildsys.passes.block.buffers import place_buffers
from buildsys.passes.block.fetches import lower_epilogue, pieces_ahead
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.cuda.chips import KIB, WARP, WARPGROUP, Chip, Feature, register_limit
from buildsys.targets.cuda.generic import small_constants
from buildsys.targets.cuda.operands import as_matrix, is_light, plan_operand
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import band_of, ceiling, check_inner, extents_at, not_wasteful

_ROWS = (8, 16, 32, 64, 128)
_MOST_WARP_ROWS = 16
_PREFETCHED_STEPS = 4  # to L2, beyond the stages, while the kernel before still runs
_SPLITS = (1, 2, 3, 4, 6, 8)
_FEWEST_STAGES, _MOST_STAGES = 3, 8
_CONSUMER_THREADS = 2 * WARPGROUP
_GROUP = 2  # steps of 16 along K, from one wait for the tensor cores to the next
_WIDE_REGISTERS = 232  # of a consumer with two panels, after `setmaxnreg`


@dataclass(frozen=True, kw_only=True)
class _Record(CudaRecord):
    words: str
    scales: str
    zeros: str | None
    zero_point: int | DType
    consumer_registers: int  # 0 without `setmaxnreg`


@dataclass(frozen=True)
class _Shape:
    format: WeightFormat
    rows: int
    columns: int
    split: int
    stages: int = 0

    @staticmethod
    def of(program: Program, schedule: Schedule) -> _Shape:
        assert program.weight_format
        return _Shape(program.weight_format, schedule.tile["row"], schedule.tile["column"], **schedule.options)

    @property
    def panels(self) -> int:
        return self.columns // TILE

    @property
    def by_warps(self) -> bool:
        return self.rows <= _MOST_WARP_ROWS and self.panels == 1

    @property
    def threads(self) -> int:
        """With two panels the producer is a whole warpgroup, which gives the consumers its registers."""
        return _CONSUMER_THREADS + (WARPGROUP if self.panels > 1 else 2 * WARP)

    @property
    def registers(self) -> int:
        """The accumulators, two sets of unpacked weights, a stage's fields and scales, and addresses."""
        return self.panels * (self.rows // 2 + 8 * _GROUP + 2 * self.format.bits + 2 * TILE // self.format.block) + 32

    @property
    def weight_bytes(self) -> int:
        return int(self.columns * TILE * self.format.bytes)

    @property
    def stage_bytes(self) -> int:
        return 2 * self.rows * TILE + ceiling(self.weight_bytes, KIB) * KIB

    @property
    def fragments_per_block(self) -> int:
        return ceiling(_CONSUMER_THREADS // WARP * self.rows // 4, self.split)

    @property
    def layout(self) -> Layout:
        return place_buffers(
            stages=self.stages * self.stage_bytes,
            reduction=(self.split > 1) * self.split * self.fragments_per_block * WARP * 2 * self.panels * 4,
            barriers=8 * (2 * self.stages + 1),
        )


@dataclass(frozen=True)
class MixedGemm(TakesGates):
    chip: Chip
    name: str = "mixed_gemm"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        if not program.weight_format or program.weight_format.layout != "tiles":
            return "its right operand is not tiles of quantised weights"
        if program.gates > 2:
            return "a thread holds only two adjacent columns"
        return None if as_matrix(program, "left") else "TMA cannot load its left operand"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        assert program.weight_format
        check_inner(request, {"m": (request.m or 16,), "n": (64,), "k": (16,)}, "one wgmma is m x 64 x 16")
        choose("k", request.k, (TILE,), (), f"quantised weights come {TILE} of K at a time")
        choose("buffers", request.buffers, range(2, _MOST_STAGES + 1), (), f"a pipeline has 2 to {_MOST_STAGES} stages")
        widths = not_wasteful((TILE, 2 * TILE) if is_light(program, "store") else (TILE,), program.extent("column"))
        steps, found = _steps(program), []
        for rows, columns, split in product(
            choose(
                "m", request.m, _ROWS, not_wasteful(_ROWS, program.extent("row")), f"a tile has one of {_ROWS} rows"
            ),
            choose(
                "n", request.n, (TILE, 2 * TILE), widths, f"a tile of quantised weights is {TILE} or twice that wide"
            ),
            _SPLITS if self.chip.has(Feature.CLUSTERS) else (1,),
        ):
            if (split > 1 or rows < 16) and (columns > TILE or split > steps):
                continue
            shape = _Shape(program.weight_format, rows, columns, split)
            needed = _MOST_STAGES if columns > TILE else min(_MOST_STAGES, max(2, ceiling(steps, split)))
            room = (
                self.chip.shared_limit(each) - shape.layout.bytes for each in range(1, self._most_blocks(shape) + 1)
            )
            fitting = [min(needed, each // (shape.stage_bytes + 16)) for each in room]
            usual = [each for each in dict.fromkeys(fitting) if each >= min(needed, _FEWEST_STAGES)]
            for stages in [request.buffers] * (request.buffers <= fitting[0]) if request.buffers else usual:
                tile, used = {"row": rows, "column": columns, "depth": TILE}, replace(shape, stages=stages).layout.bytes
                found.append(Schedule(self.name, tile, {"stages": stages, "split": split}, {"shared": used}))
        return found

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        shape, extent, sms = _Shape.of(program, schedule), extents_at(program, sizes), self.chip.sm_count
        panels = extent("batch") * ceiling(extent("column"), shape.columns)
        blocks, steps = panels * ceiling(extent("row"), shape.rows) * shape.split, ceiling(_steps(program), shape.split)
        per_sm, resident = ceiling(blocks, sms), self._blocks_per_sm(shape)
        # In cycles, fitted on an H100. A step is bound by unpacking, or by the tensor cores if it has many rows.
        wgmmas = shape.columns // 64 * TILE // 16
        step = 240 + 15 * shape.rows if shape.by_warps else wgmmas * max(29 + shape.rows * 0.33, shape.rows * 0.6)
        step = max(step, (2 * shape.rows * TILE + shape.weight_bytes) / 32 * min(1, blocks / sms))
        step *= 1.2 if shape.rows - extent("row") >= _ROWS[0] else 1  # TMA is slow to fill in rows of zeros.
        # One block's warps are too few to hide their own latency.
        alone = 700 if shape.by_warps else step * (1.1 if shape.panels == 1 else 1)
        working = steps * max(alone, min(per_sm, resident) * step) * max(1, per_sm / resident)
        reading = panels * _steps(program) * shape.weight_bytes / self.chip.bytes_per_microsecond
        slower, faster = sorted((working / self.chip.cycles_per_microsecond, reading), reverse=True)
        ending = ceiling(per_sm, resident) * shape.rows * shape.columns / 10
        if shape.split > 1:
            # Clusters that share SMs wait for each other's blocks. If they need all the room, some wait to start too.
            ending += (
                (10 if shape.by_warps else 30) * shape.rows * per_sm
                + 2400 * max(0, blocks / sms - 1)
                + 1000 * (blocks > 0.9 * resident * sms > sms)
            )
        return 1.5 + slower + 0.47 * faster + ending / self.chip.cycles_per_microsecond

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        shape, weights = _Shape.of(program, schedule), program.accesses["right"]
        assert isinstance(weights, Packed) and weights.scales
        left, is_wide = plan_operand(program, "left", shape.rows, TILE), shape.panels > 1
        assert left.map
        pieces = sharers = shape.rows // 4
        if shape.split > 1:
            pieces, sharers = ceiling(shape.fragments_per_block, _CONSUMER_THREADS // WARP), 1
        fetches, epilogue = lower_epilogue(program, 2 * shape.panels)
        registers = _WIDE_REGISTERS if is_wide else register_limit(shape.threads, self._blocks_per_sm(shape))
        grid = tile_grid(
            program, {"row": shape.rows, "column": shape.columns}, band_of(program, schedule, shape.format.bytes)
        )
        constants = {
            "BLOCKS_PER_SM": self._blocks_per_sm(shape),
            "TILE_THREADS": _CONSUMER_THREADS,
            "PERSISTENT": is_wide,
            "BY_WARPS": shape.by_warps,
            "PREFETCHED_STEPS": _PREFETCHED_STEPS * shape.by_warps,
            "SPLIT_K": shape.split,
            "CLUSTER": shape.split,
            "ROWS": shape.rows,
            "DEPTH": TILE,
            "PANELS": shape.panels,
            "ALL_PANELS": ceiling(bounds(program.extent("column"))[1], TILE),
            "STEPS": _steps(program),
            "BITS": shape.format.bits,
            "BLOCKS": TILE // shape.format.block,
            "GROUP": _GROUP,
            "STAGES": shape.stages,
            "LEFT_BYTES": left.bytes,
            "STAGE_BYTES": shape.stage_bytes,
            "LANES": 2 * shape.panels,
            "PIECES": pieces,
            "SHARERS": sharers,
            "AHEAD": pieces_ahead(fetches, registers - shape.registers + 20 * (not is_wide), pieces, sharers),
            "ROW_RESIDUE": program.extent("row") % shape.rows != 0,
            "COLUMN_RESIDUE": program.extent("column") % shape.columns != 0,
        }
        record = _Record(
            "cuda/mixed_gemm.cu.j2",
            abilities=Ability.STORES_IN_PLACE,
            constants=constants,
            shared=shape.layout,
            grid=grid,
            operands=[left],
            fetches=fetches,
            small_constants=() if is_wide else small_constants(program),
            words=f"tensor{weights.words.parameter}",
            scales=f"tensor{weights.scales.parameter}",
            zeros=f"tensor{weights.zeros.parameter}" if weights.zeros else None,
            zero_point=shape.format.zero_point,
            consumer_registers=registers * is_wide,
        )
        blocks = minimum(grid.tasks, self.chip.sm_count) if is_wide else grid.tasks * shape.split
        dispatch = Dispatch(blocks, shape.threads, shape.layout.bytes, shape.split, (left.map,))
        return make_kernel(program, schedule, name, record, epilogue, dispatch)

    def _most_blocks(self, shape: _Shape) -> int:
        """On one SM, by their registers."""
        fitting = (
            each for each in (3, 2) if shape.panels == 1 and register_limit(shape.threads, each) >= shape.registers
        )
        return next(fitting, 1)

    def _blocks_per_sm(self, shape: _Shape) -> int:
        return min(self._most_blocks(shape), self.chip.shared_bytes // (shape.layout.bytes + KIB))


def _steps(program: Program) -> int:
    return ceiling(bounds(program.extent("depth"))[1], TILE)
