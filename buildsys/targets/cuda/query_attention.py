"""The record of attention for one query at a time, which splits the keys among the blocks of a cluster."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from buildsys.ir.block import Ability, Dispatch, Kernel, Layout
from buildsys.ir.symbolic import Index, Symbol, bounds
from buildsys.ir.target import TileRequest
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.buffers import place_buffers
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.cuda.chips import WARP, Chip, Feature
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import ceiling, extents_at

_FEW_ROWS = 4
_THREADS = 256
_LANES = 8
_MOST_RUNS = 2
_SPLITS = (1, 2, 4, 8)
_LOADED_BYTES = 64  # of keys that a thread has in flight, and as many of values
_PARTIAL_BYTES = 16
_LINE_BYTES = 128
_PREFETCHED_KEYS = 1024


@dataclass(frozen=True)
class _Record(CudaRecord):
    lines: list[tuple[int, Index]]  # as `Program.cache_lines`
    has_sink: bool
    runs: int  # of LANES, that a thread takes of a key's depth
    has_column_tiles: bool


@dataclass(frozen=True)
class QueryAttention:
    chip: Chip
    name: str = "query_attention"
    kind: Kind = "attention"

    def refusal(self, program: Program) -> str | None:
        if program.ragged:
            return "its keys are prefetched before a sequence's offsets can be read"
        if bounds(program.extent("row"))[0] > _FEW_ROWS:
            return f"it has more than {_FEW_ROWS} queries"
        return None if _runs(program) <= _MOST_RUNS else "its heads are too deep for one warp"

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        """None for a rule that sizes a tile: those are the sizes of flash attention."""
        if request != TileRequest():
            return []
        width = _key_threads(program) * _LANES
        found = []
        for split in _SPLITS if self.chip.has(Feature.CLUSTERS) else _SPLITS[:1]:
            sizes = {"row": 1, "column": width, "key": _THREADS // _key_threads(program) * _turn(program, split)}
            found.append(Schedule(self.name, sizes, {"split": split}, {"shared": _layout(width, split).bytes}))
        return found

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        extent, split = extents_at(program, sizes), schedule.options["split"]
        tasks = extent("batch") * extent("row") * ceiling(extent("column"), schedule.tile["column"])
        per_sm, loads = ceiling(tasks * split, self.chip.sm_count), _turn(program, split) * (1 + _runs(program))
        steps = ceiling(ceiling(extent("key"), split), schedule.tile["key"])
        cycles = 2400 + 600 * (split > 1) + per_sm * (500 + steps * (350 + 55 * loads))
        return 0.7 + cycles / self.chip.cycles_per_microsecond

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        split = schedule.options["split"]
        grid = tile_grid(program, schedule.tile)
        lanes = dict.fromkeys(("query", "key"), _runs(program) * _LANES) | {"value": _LANES}
        hooks = [lower_hook(program, each, count, dtype=program.operand_type) for each, count in lanes.items()]
        hooks += [lower_hook(program, each, 1) for each in ("score", "sink", "store") if each in program.regions]
        constants = {
            "LANES": _LANES,
            "KEY_THREADS": _key_threads(program),
            "TURN": _turn(program, split),
            "SPLIT": split,
            "PREFETCHED_KEYS": _PREFETCHED_KEYS,
            "NAN_IS_ZERO": program.nan_rows_are_zero,
        }
        keys, values = (
            program.cache_lines(name, bounds(program.extent(axis))[0], _LINE_BYTES)
            for name, axis in (("key", "depth"), ("value", "column"))
        )
        record = _Record(
            "cuda/query_attention.cu.j2",
            [*keys, *values],
            "sink" in program.regions,
            _runs(program),
            bounds(program.extent("column"))[1] > schedule.tile["column"],
            abilities=Ability.SPLITS_AT_WAIT | Ability.HOSTS_CHAIN,
            constants=constants,
            grid=grid,
            shared=_layout(schedule.tile["column"], split),
        )
        dispatch = Dispatch(grid.tasks * split, _THREADS, schedule.footprint["shared"], split)
        kernel = make_kernel(program, schedule, name, record, hooks, dispatch)
        return replace(kernel, partial_bytes=(split > 1) * schedule.tile["column"] * _PARTIAL_BYTES)


def _layout(width: int, split: int) -> Layout:
    row = width * _PARTIAL_BYTES
    return place_buffers(warp_partials=_THREADS // WARP * row, block_partials=split * row, barrier=8)


def _key_threads(program: Program) -> int:
    widest = max(bounds(program.extent(axis))[1] for axis in ("depth", "column"))
    return min(WARP, 1 << (ceiling(widest, _LANES) - 1).bit_length())


def _runs(program: Program) -> int:
    """A dot product is summed by shuffles, so one warp must span a key's depth. Columns can go to other blocks."""
    return max(1, ceiling(bounds(program.extent("depth"))[1], WARP * _LANES))


def _turn(program: Program, split: int) -> int:
    """Keys that a team takes at a time. Blocks that split them have few, and with fewer registers start sooner."""
    return max(1, _LOADED_BYTES // min(split, 2) // (_runs(program) * _LANES * program.operand_type.bytes))
