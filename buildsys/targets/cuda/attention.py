"""Flash attention on tensor cores: with wgmma and TMA on Hopper, with mma.sync elsewhere."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from buildsys.ir.block import Ability, Dispatch, Kernel, Layout
from buildsys.ir.dtypes import HALF_TYPES, DType
from buildsys.ir.symbolic import Index, Symbol, bounds, coordinate, evaluate, maximum, minimum, substitute
from buildsys.ir.target import WIDEST_HEAD, TileRequest, TilingError, choose
from buildsys.ir.tensor import KEY_RANGES
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.buffers import place_buffers
from buildsys.passes.block.fetches import Fetch, lower_with_fetches, score_biases, varies_by_row
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.passes.tile.attention import find_mask, plain_scale, unmasked
from buildsys.targets.cuda.chips import KIB, WARPGROUP, Chip, Feature, register_limit
from buildsys.targets.cuda.operands import (
    as_matrix,
    has_wide_indices,
    is_light,
    operand_hooks,
    plan_copied_operand,
    plan_operand,
    slab_width,
)
from buildsys.targets.cuda.paged_attention import PagedAttention
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import (
    ceiling,
    check_inner,
    extents_at,
    not_wasteful,
    tensor_core_refusal,
)

_DEEPEST_HEAD = 512
# With 256 columns the accumulators take half of a thread's registers. 128 leave room for more keys or blocks.
_USUAL_COLUMNS, _MOST_COLUMNS = 128, 256
_ROWS = (64, 128)
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232
_MULTIPLES_OF_16 = range(16, 257, 16)
_TMA_ROW_CYCLES = 3  # for each row of a box, however narrow


@dataclass(frozen=True)
class _Shape:
    rows: int
    columns: int
    keys: int
    depth: int
    stages: int  # of keys and values, for each team
    teams: int = 1  # that share the queries and take turns at the keys
    persistent: int = 0  # 1 if one block on each SM loops over tiles, with a producer warp; else one block per tile

    @staticmethod
    def of(schedule: Schedule) -> _Shape:
        return _Shape(*schedule.tile.values(), **schedule.options)

    def schedule(self, template: str) -> Schedule:
        tile = {"row": self.rows, "column": self.columns, "key": self.keys, "depth": self.depth}
        options = {"stages": self.stages, "teams": self.teams, "persistent": self.persistent}
        return Schedule(template, tile, options, {"shared": self.shared_bytes})

    @property
    def threads(self) -> int:
        return 2 * self.rows * self.teams + WARPGROUP * self.persistent

    @property
    def register_limit(self) -> int:
        return _CONSUMER_REGISTERS if self.persistent else register_limit(self.threads, 1) - 8

    @property
    def values_at(self) -> int:
        return ceiling(2 * self.keys * self.depth, KIB) * KIB

    @property
    def stage_bytes(self) -> int:
        return self.values_at + ceiling(2 * self.keys * self.columns, KIB) * KIB

    @property
    def layout(self) -> Layout:
        merging = (self.teams - 1) * 2 * self.rows * (2 * self.columns + 16)
        return place_buffers(
            queries=(1 + self.persistent) * 2 * self.rows * self.depth,
            stages=max(self.teams * self.stages * self.stage_bytes, merging),
            barriers=32 + 32 * self.stages if self.persistent else 8 + 16 * self.teams * self.stages,
        )

    @property
    def shared_bytes(self) -> int:
        return self.layout.bytes


@dataclass(frozen=True, kw_only=True)
class _Record(CudaRecord):
    biases: list[Fetch]
    has_sink: bool
    key_ranges: tuple[str, ...]  # the regions that bound a row's keys, if the program has them
    scale: float | None  # if the score is nothing but Q times K times this


@dataclass(frozen=True)
class FlashAttention:
    """A request's m counts queries, n columns of the result, and k keys."""

    chip: Chip
    name: str
    kind: Kind = "attention"

    @property
    def by_warpgroups(self) -> bool:
        return self.chip.has(Feature.WGMMA | Feature.TMA)

    def widest_heads(self) -> dict[DType, int]:
        """Queries stay in shared memory at their full depth, beside at least one stage of keys and values."""
        smallest = (_Shape(_ROWS[0], _USUAL_COLUMNS, 16, depth, 1) for depth in range(32, _DEEPEST_HEAD + 1, 32))
        fitting = (each.depth for each in smallest if each.shared_bytes <= self.chip.shared_limit())
        return dict.fromkeys(HALF_TYPES, max(fitting, default=0))

    def refusal(self, program: Program) -> str | None:
        if refusal := tensor_core_refusal(program):
            return refusal
        if bounds(program.extent("depth"))[1] > _DEEPEST_HEAD:
            return f"its heads may be deeper than {_DEEPEST_HEAD}"
        return None

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        if PagedAttention(self.chip).refusal(program) is None:
            return []  # This template would read the cache once for each head of a group.
        check_inner(request, {"m": (64,), "n": (request.n or 64,), "k": (16,)}, "one wgmma is 64 x n x 16")
        # The usual tiles, then fewer keys, then one stage: deep queries leave little of shared memory.
        for smaller in (TileRequest(), TileRequest(k=16), TileRequest(k=16, buffers=1)):
            shapes = list(self._shapes(program, smaller.overridden_by(request)))
            if fitting := [shape.schedule(self.name) for shape in shapes if self._fits(program, shape)]:
                return fitting
        least = min(shapes, key=lambda shape: shape.shared_bytes)
        raise TilingError(
            f"the tile needs {least.shared_bytes} bytes of shared memory and {self._registers(program, least)} "
            f"registers a thread; there are {self.chip.shared_limit()} and {least.register_limit}"
        )

    def _fits(self, program: Program, shape: _Shape) -> bool:
        has_registers = self._registers(program, shape) <= shape.register_limit
        return has_registers and shape.shared_bytes <= self.chip.shared_limit()

    def _shapes(self, program: Program, request: TileRequest) -> Iterator[_Shape]:
        most_keys = bounds(program.extent("key"))[1]
        even_shares = {_padded(ceiling(most_keys, steps)) for steps in (1, 2, 3, 4)}
        # Each step reads all of Q from shared memory again, so a wide head gains by as many keys as fit beside it.
        key_counts = {32, 48, 64, 128} if _is_wide(program) else {32, 64, 128}
        usual_keys = not_wasteful(sorted(key_counts | {k for k in even_shares if k <= 256}), program.extent("key"))
        widths = self._widths(program)
        can_stream = self.by_warpgroups and all(as_matrix(program, each) for each in ("query", "key", "value"))
        can_stream &= not program.ragged  # A streaming block would have to enter another sequence for each tile.
        choose("n", request.n, _MULTIPLES_OF_16, (), "columns come in sixteens, up to 256")
        choose("buffers", request.buffers, range(1, 5), (), "there are 1 to 4 buffers")
        for rows, (depth, columns), keys in product(
            choose("m", request.m, _ROWS, not_wasteful(_ROWS, program.extent("row")), "a tile has 64 or 128 rows"),
            [(widths[0][0], request.n)] if request.n else widths,
            choose("k", request.k, _MULTIPLES_OF_16, usual_keys, "keys come in sixteens, up to 256"),
        ):
            steps = max(1, ceiling(most_keys, keys))
            tile = _Shape(rows, columns, keys, depth, request.buffers or 0)
            for teams in range(1, min(4, steps) + 1) if rows == 64 and self.by_warpgroups else (1,):
                yield replace(tile, stages=tile.stages or min(2, ceiling(steps, teams)), teams=teams)
            if rows == 128 and can_stream and tile.stages != 1:
                pipelines = [replace(tile, stages=tile.stages or stages, persistent=1) for stages in (4, 3, 2)]
                yield next((each for each in pipelines if each.shared_bytes <= self.chip.shared_limit()), pipelines[-1])

    def _widths(self, program: Program) -> list[tuple[int, int]]:
        """A tile's depth and columns. TMA copies an odd multiple of 16 in 32-byte rows, so more padding can pay."""
        widths = []
        for tight in product([_padded(program.extent("depth"))], _column_tiles(program)):
            depth, columns = (each + each % 32 * (each > 32 and self.by_warpgroups) for each in tight)
            widths += [tight, (depth, columns)]
        return list(dict.fromkeys(widths))

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        shape, extent = _Shape.of(schedule), extents_at(program, sizes)
        tasks = extent("batch") * ceiling(extent("row"), shape.rows) * ceiling(extent("column"), shape.columns)
        tasks *= int(evaluate(program.sequences, sizes))
        steps, per_sm = ceiling(extent("key"), shape.keys), ceiling(tasks, self.chip.sm_count)
        # Cycles of one step: of the SM's units, and from its start to its end in a team that is alone.
        multiplying = shape.rows * shape.keys * (shape.depth + shape.columns) / self.chip.macs_per_cycle
        weighing = shape.rows * (shape.keys / 14 + shape.columns / 64)
        slabs = sum(each // slab_width(each) for each in (shape.depth, shape.columns))
        loading = self.by_warpgroups * _TMA_ROW_CYCLES * shape.keys * slabs
        if shape.persistent:
            cycles = 2500 + per_sm * (500 + steps * (100 + max(multiplying * 1.25, weighing * 1.25, loading)))
            return 0.7 + cycles / self.chip.cycles_per_microsecond
        busy = steps * max(weighing + 0.5 * multiplying, loading) + shape.teams * shape.rows * 3
        latency = 2200 + ceiling(steps, shape.teams) * (350 + multiplying + 2 * weighing)
        latency += (shape.teams > 1) * (700 + 100 * shape.teams)
        waves = per_sm / min(max(per_sm, 1), self._blocks_per_sm(program, shape))
        return 0.7 + math.hypot(waves * latency, per_sm * busy) / self.chip.cycles_per_microsecond

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        shape, plan = _Shape.of(schedule), plan_operand if self.by_warpgroups else plan_copied_operand
        masked, mask = program, find_mask(program)
        program, has_ranges, is_causal = mask.within, mask.has_ranges, mask.hides_keys
        operands = [
            plan(program, "query", shape.rows, shape.depth),
            plan(program, "key", shape.keys, shape.depth),
            plan(program, "value", shape.keys, shape.columns),
        ]
        score_lanes, ahead = 2 if program.extent("key") % 2 == 0 else 1, score_biases(program)
        fetch_lanes = [score_lanes if varies_by_row(program, each) else 1 for each in ahead]
        biases, score_functions = lower_with_fetches(program, "score", score_lanes, ahead, fetch_lanes)
        grid = tile_grid(program, schedule.tile)
        # Under a causal mask the last rows have the most keys, so their blocks start first.
        if is_causal:
            grid = grid._replace(row=(program.extent("row") - 1) // shape.rows * shape.rows - grid.row)
        any_row = coordinate("row", program.extent("row") + shape.rows)
        last_keys = program.extent("key") % shape.keys
        constants = {
            "TEAMS": shape.teams,
            "TEAM_THREADS": shape.threads // shape.teams,
            "BLOCKS_PER_SM": self._blocks_per_sm(program, shape),
            "ROWS": shape.rows,
            "COLUMNS": shape.columns,
            "KEYS": shape.keys,
            "DEPTH": shape.depth,
            "STAGES": shape.stages,
            "DEPTH_SPAN": 2 * slab_width(shape.depth),
            "COLUMN_SPAN": 2 * slab_width(shape.columns),
            **{f"{each.name.upper()}_BYTES": each.bytes for each in operands},
            "STAGE_BYTES": shape.stage_bytes,
            "VALUES_AT": shape.values_at,
            "SCORE_LANES": score_lanes,
            "MANY_STEPS": bounds(program.extent("key"))[1] > shape.keys * shape.teams,
            "RAGGED_ROWS": program.extent("row") % shape.rows != 0,
            "RAGGED_KEYS": is_causal or last_keys != 0,
            "ALWAYS_VISIBLE": 0 if is_causal else bounds(last_keys)[0],
            "RAGGED_COLUMNS": program.extent("column") % shape.columns != 0,
            "NAN_IS_ZERO": program.nan_rows_are_zero,
        }
        if shape.persistent:
            constants |= {"PRODUCER_REGISTERS": _PRODUCER_REGISTERS, "CONSUMER_REGISTERS": _CONSUMER_REGISTERS}
        record = _Record(
            f"cuda/{'streaming_attention' if shape.persistent else self.name}.cu.j2",
            abilities=Ability.NEVER_SPILLS
            if all(each.map for each in operands) and _is_light(program)
            else Ability.NONE,
            constants=constants,
            shared=shape.layout,
            grid=grid,
            operands=operands,
            biases=biases,
            has_sink="sink" in program.regions,
            key_ranges=KEY_RANGES if has_ranges else (),
            scale=plain_scale(program.regions["score"].result),
            visible_keys=maximum(0, substitute(mask.end, {program.axes["row"].symbol: any_row})),
        )
        functions = [*operand_hooks(program, operands), *score_functions, lower_hook(program, "store", 4)]
        if record.has_sink:
            functions.append(lower_hook(program, "sink", 1))
        if has_ranges:
            fetched = {operation: each.buffer for operation, each in zip(ahead, biases, strict=True)}
            hook = lower_hook(masked, "score", score_lanes, fetched=fetched)
            functions.append(replace(hook, name="masked_score_hook"))
            functions += (lower_hook(masked, each, 1, dtype=DType.INT32) for each in KEY_RANGES)
        maps = tuple(each.map for each in operands if each.map)
        blocks = minimum(grid.tasks, self.chip.sm_count) if shape.persistent else grid.tasks
        dispatch = Dispatch(blocks, shape.threads, shape.shared_bytes, 1, maps)
        return make_kernel(program, schedule, name, record, functions, dispatch)

    def _blocks_per_sm(self, program: Program, shape: _Shape) -> int:
        return self.chip.blocks_per_sm(shape.threads, self._registers(program, shape), shape.shared_bytes)

    def _registers(self, program: Program, shape: _Shape) -> int:
        ranges, program = 8 * ("unmasked" in program.regions), unmasked(program)
        biases = ranges + sum(shape.keys // 2 if varies_by_row(program, each) else 8 for each in score_biases(program))
        working = (40 if _is_light(program) else 72) + 8 * has_wide_indices(program)
        addresses = 0 if self.by_warpgroups else 32
        # A streaming block holds one step's weights beside the next step's scores.
        overlaps = shape.persistent and bounds(program.extent("key"))[1] > shape.keys
        return (
            shape.keys // 2 + shape.keys // (4 if overlaps else 8) + shape.columns // 2 + biases + working + addresses
        )


def _is_wide(program: Program) -> bool:
    return any(_padded(program.extent(axis)) > WIDEST_HEAD for axis in ("depth", "column"))


def _column_tiles(program: Program) -> list[int]:
    """Each tile of columns computes Q K^T anew, so a wide head may be cut evenly into as few as registers allow."""
    columns = _padded(program.extent("column"))
    if not _is_wide(program):
        return [min(_USUAL_COLUMNS, columns)]
    counts = range(ceiling(columns, _MOST_COLUMNS), ceiling(columns, _USUAL_COLUMNS) + 1)
    return [_padded(ceiling(columns, count)) for count in counts]


def _padded(extent: Index) -> int:
    return 16 * max(1, ceiling(bounds(extent)[1], 16))


def _is_light(program: Program) -> bool:
    return is_light(program, "score") and is_light(program, "store")
