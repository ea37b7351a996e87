"""Flash attention by FMA, and in fp16 on cooperative matrices too; and attention for the single queries of decoding."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

from buildsys.ir.block import Buffer, Kernel, Layout, Needs
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Symbol, bounds, evaluate
from buildsys.ir.target import TileRequest, TilingError, choose
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.buffers import place_buffers
from buildsys.passes.block.indirect import is_picked_in_runs
from buildsys.passes.tile.attention import sharing_heads
from buildsys.targets.portable import PortableAttention, attention_kernel, with_heads_as_rows
from buildsys.targets.vulkan.record import (
    GPU,
    LANES,
    LAUNCH_MICROSECONDS,
    SHARED_BYTES,
    InSpirv,
    VulkanRecord,
    preferring,
)

_SIDES = (64, 32, 16, 8)
_VALUE_COLUMNS = 128  # a wider head may be split among tasks, to spare registers and shared memory
_MOST_HEADS = 16
_OWN_KEYS = 16  # the fewest scores that a thread weighs, which is the K of a cooperative matrix
_FEW_QUERIES = 4
_QUERY_THREADS, _PREFERRED_QUERY_THREADS = 256, 512


@dataclass(frozen=True)
class _Cooperative:
    rows: int
    keys: int
    columns: int
    depth: int

    @property
    def threads(self) -> int:
        return min(128, self.rows * self.keys // _OWN_KEYS)

    @property
    def layout(self) -> Layout:
        tile = self.keys * (2 * max(self.depth, self.columns) + 16)
        layout = place_buffers(operand=tile, scores=self.rows * (4 * self.keys + 16))
        return replace(layout, bytes=max(layout.bytes, self.rows * (2 * self.depth + 16), self._staging_bytes(16)))

    @property
    def staged_rows(self) -> int:
        return next(x for x in (64, 32, 16) if x <= self.rows and self._staging_bytes(x) <= self.layout.bytes)

    @property
    def shared_bytes(self) -> int:
        return self.layout.bytes + 4 * (self.rows + self.threads)

    def _staging_bytes(self, rows: int) -> int:
        return rows * (4 * self.columns + 32)


def _cooperative(program: Program, tile: Mapping[str, int]) -> _Cooperative | None:
    """None if the tile is too small for cooperative matrices, or too large for shared memory."""
    shape = _Cooperative(tile["row"], tile["key"], tile["column"], _padded(program, "depth", 16))
    if program.operand_type is not DType.FLOAT16 or shape.rows < 16 or shape.keys < 32 or shape.threads < 64:
        return None
    # Each thread needs a whole fragment's share of the output, and the grid of subgroups may be as wide as the tile.
    unit = LANES * shape.threads // shape.rows
    shape = replace(shape, columns=math.ceil(shape.columns / unit) * unit)
    return shape if shape.shared_bytes <= SHARED_BYTES else None


class VulkanAttention(InSpirv, PortableAttention):
    def heads(self, program: Program) -> int:
        return sharing_heads(program, _MOST_HEADS)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        choose("buffers", request.buffers, (1,), (), "keys have one buffer")
        head, is_half = _padded(program, "column", 4), program.operand_type is DType.FLOAT16
        # Few queries leave room for more keys, and each step waits for memory once.
        long_step = {"row": 16, "key": 128, "column": head}
        is_wanted = request.m in (None, 16) and request.k in (None, 128) and _cooperative(program, long_step)
        longer = [self._schedule(program, long_step)] if is_wanted else []
        if longer and request.k:
            return longer
        found = [
            self._schedule(program, {"row": rows, "key": keys, "column": columns})
            for rows in choose("queries", request.m, _SIDES, _SIDES, "a tile has 8 to 64")
            # With up to 32 keys, eight threads share a row, and so shuffles serve in subgroups of eight.
            for keys in choose("keys", request.k, _SIDES, _SIDES[not is_half :], "a step has 8 to 64")
            for columns in sorted({head, min(head, _VALUE_COLUMNS)})
        ]
        found += longer
        if (needed := min(each.footprint["shared"] for each in found)) > SHARED_BYTES:
            raise TilingError(
                f"the tile needs {needed} bytes, and shared memory has {SHARED_BYTES}; "
                "the nearest legal tile has half the keys"
            )
        return [each for each in found if each.footprint["shared"] <= SHARED_BYTES]

    def _schedule(self, program: Program, tile: dict[str, int]) -> Schedule:
        return replace(self._by_fma(program, tile), tile=tile)

    def _by_fma(self, program: Program, tile: Mapping[str, int]) -> Schedule:
        """Beside a cooperative module, this one takes fewer keys at a time if it must."""
        counts = [x for x in _SIDES if x <= tile["key"]] if _cooperative(program, tile) else [tile["key"]]
        found = [self.schedule(**{**tile, "key": keys}) for keys in counts]
        return next((each for each in found if each.footprint["shared"] <= SHARED_BYTES), found[0])

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        grouped, shape = with_heads_as_rows(program, self.heads(program)), _cooperative(program, schedule.tile)
        if shape is None:
            return super().cost(grouped, schedule, sizes) + 4
        per_sm = math.ceil(evaluate(schedule.tasks(grouped) * program.sequences, sizes) / GPU.sm_count)
        steps = math.ceil(evaluate(program.extent("key"), sizes) / shape.keys)
        busy = shape.keys * (
            shape.rows * (0.1 + (shape.depth + shape.columns) / 1000) + (shape.depth + shape.columns) / 30
        )
        # With 64 rows and 64 keys a thread holds 32 scores, and too few workgroups fit on an SM.
        busy *= 2 if shape.rows * shape.keys > _OWN_KEYS * shape.threads else 1
        cycles = max(2500 + steps * (800 + busy), per_sm * (500 + steps * (100 + busy)))
        return float(LAUNCH_MICROSECONDS + cycles / GPU.cycles_per_microsecond)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        kernel = super().lower(program, replace(self._by_fma(program, schedule.tile), reuse=schedule.reuse), name)
        if (shape := _cooperative(program, schedule.tile)) is None:
            return kernel
        constants = {"TILE_M": shape.rows, "TILE_N": shape.columns, "KEYS": shape.keys, "DEPTH": shape.depth}
        constants |= {"SLICES": 1, "WARPS_N": 1, "STAGED_ROWS": shape.staged_rows}
        record = VulkanRecord(
            "vulkan/cooperative_attention.slang.j2",
            constants=constants,
            shared=shape.layout,
            is_cooperative=True,
            packs_halves=True,
        )
        needs, heads = Needs(shape.threads, shape.shared_bytes), self.heads(program)
        better = attention_kernel(program, schedule, name, record, needs, heads, LANES, DType.FLOAT16, LANES)
        return preferring("cooperative", better, kernel)


@dataclass(frozen=True)
class QueryAttention(InSpirv):
    name: str = "query_attention"
    kind: Kind = "attention"

    def refusal(self, program: Program) -> str | None:
        if bounds(program.extent("row"))[0] > _FEW_QUERIES:
            return f"it has more than {_FEW_QUERIES} queries"
        return super().refusal(program)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        """None if a rule gives a tile size, which is meant for flash attention."""
        tile = {"row": 1, "column": _width(program) * LANES}
        schedule = Schedule(
            self.name, tile, {"steps": 16 // program.operand_type.bytes}, {"shared": _query_bytes(_QUERY_THREADS)}
        )
        return [schedule] if request == TileRequest() else []

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        per_sm = math.ceil(evaluate(schedule.tasks(program) * program.sequences, sizes) / GPU.sm_count)
        vectors = evaluate(program.extent("key"), sizes) * _width(program)
        microseconds = LAUNCH_MICROSECONDS + per_sm * (1200 + 0.8 * vectors) / GPU.cycles_per_microsecond
        return float(microseconds * max(1, evaluate(program.extent("row"), sizes) / _FEW_QUERIES))

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        dtype, steps = program.operand_type, schedule.options["steps"]
        is_paged = all(is_picked_in_runs(program, each, steps) for each in ("key", "value"))
        record = VulkanRecord(
            "vulkan/query_attention.slang.j2",
            constants={"WIDTH": _width(program), "STEPS": steps, "PAGED": is_paged},
            packs_halves=True,
            vectors=[Buffer("operand", dtype, "local", LANES)],
        )
        lower = partial(attention_kernel, program, schedule, name, record, given_rows=("key", "value") * is_paged)
        better, kernel = (
            lower(Needs(each, _query_bytes(each)), 1, LANES, dtype, 1)
            for each in (_PREFERRED_QUERY_THREADS, _QUERY_THREADS)
        )
        return preferring("wide", better, kernel)


def _query_bytes(threads: int) -> int:
    """Enough for each thread's sums and a value to exchange, and each warp's maximum and total."""
    return 4 * threads * (LANES + 2)


def _width(program: Program) -> int:
    """The threads that share a key."""
    vectors = max(_padded(program, axis, LANES) for axis in ("depth", "column")) // LANES
    return 1 << (vectors - 1).bit_length()


def _padded(program: Program, axis: str, multiple: int) -> int:
    return multiple * max(1, math.ceil(bounds(program.extent(axis))[1] / multiple))
