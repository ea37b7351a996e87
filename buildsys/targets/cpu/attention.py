"""The record of templates/cpu/attention.c.j2."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from buildsys.ir.block import Buffer, Dispatch, Function, Kernel, Layout, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import (
    Index,
    Symbol,
    bounds,
    coordinate,
    evaluate,
    maximum,
    minimum,
    round_up,
    substitute,
)
from buildsys.ir.target import TileRequest, choose, require_multiple
from buildsys.ir.tensor import KEY_RANGES
from buildsys.ir.tile import REGION_AXES, Accumulator, Kind, Operation, Program, Region, Schedule, walk
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.passes.tile.attention import find_mask, sharing_heads, unmasked
from buildsys.targets.cpu import machine, shortcuts
from buildsys.targets.cpu.prefetch import panel_lines

_RUN = 16
_TILE_KEYS = 256
_KEYS_AHEAD = 12
_BYTES_AHEAD = 6144  # for few queries
_MOST_HEADS = 4  # in one task
_MOST_BY_KEY = 2
_FEW_ROWS = 4
_MOST_FEW_HEADS = 16
_MOST_PIECES, _FEWEST_PIECES = 16, 4
_KEYS_IN_TWO_PIECES = 128
# Transposing a key costs about as much as multiplying it with this many queries.
_PACKING_IN_ROWS = 12


@dataclass(frozen=True)
class _Few:
    """The path for up to `rows` queries, as few_queries.c.j2 describes it."""

    rows: int
    heads: int
    pieces: Index
    most_pieces: int
    offsets: Mapping[str, int]
    bytes: int
    ahead: Mapping[str, list[tuple[str, Index]]]


@dataclass(frozen=True, kw_only=True)
class _Attention(Record):
    is_bf16: bool
    scores_stride: int
    by_key: list[Buffer]
    few: _Few | None
    ahead: Mapping[str, list[tuple[str, Index]]]
    biases: list[tuple[str, Index]]  # the cache lines that the score's hook reads for `row`, from `key` on
    nan_rows_are_zero: bool
    has_sink: bool
    hides_keys: bool
    key_ranges: tuple[str, ...]  # the regions that bound a row's keys, if the program has them
    visible_keys: Index  # over the symbol `row`


@dataclass(frozen=True)
class AttentionTemplate:
    splits_keys: bool = True  # which needs the threads' common memory to itself
    name: str = "attention"
    kind: Kind = "attention"

    def refusal(self, program: Program) -> str | None:
        return None

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        require_multiple("keys", request.k, machine.PANEL_COLUMNS)
        choose("buffers", request.buffers, (1,), (), "keys are gathered into one buffer")
        keys = request.k or _TILE_KEYS
        whole = {"column": _padded(program, "column"), "key": keys, "depth": _padded(program, "depth")}
        whole |= {"batch": heads} if (heads := sharing_heads(program, _MOST_HEADS)) > 1 else {}
        heights = (32, 64, 128, 256) if _is_bf16(program) else (36, 72, 132, 264)
        tiles = [{"row": rows, **whole} for rows in ([request.m] if request.m else heights)]
        machine.require_scratch(_scratch(program, tiles[0]).bytes)
        return [Schedule(self.name, tile, footprint={"scratch": _scratch(program, tile).bytes}) for tile in tiles]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        batch, rows, keys = (evaluate(program.extent(axis), sizes) for axis in ("batch", "row", "key"))
        row = keys * (schedule.tile["depth"] + schedule.tile["column"]) / machine.MACS_PER_MICROSECOND
        packing = _PACKING_IN_ROWS * (3 if _is_bf16(program) else 1)
        everything = row * (batch * rows + evaluate(schedule.tasks(program), sizes) * packing)
        return float(
            everything / machine.CORES + row * schedule.tile.get("batch", 1) * min(rows, schedule.tile["row"]) / 8
        )

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        tile, tasks = schedule.tile, schedule.tasks(program)
        layout = _scratch(program, tile)
        mask = find_mask(program)
        # Where a row's keys are not one range, its score is the one that the model wrote.
        program = shortcuts.without_divisions(program if mask.has_ranges else mask.within)
        by_key, few = _by_key(program), _few(program, tile, self.splits_keys)
        if few and few.most_pieces > 1:
            is_few = maximum(minimum(few.rows + 1 - program.extent("row"), 1), 0)
            tasks = is_few * (program.extent("batch") // few.heads) * few.pieces + (1 - is_few) * tasks
        record = _Attention(
            "cpu/attention.c.j2",
            grid=tile_grid(program, tile, schedule.reuse),
            is_bf16=_is_bf16(program),
            scores_stride=_scores_stride(tile),
            shared=layout,
            by_key=list(by_key.values()),
            few=few,
            ahead={region: _ahead(program, region, _KEYS_AHEAD) for region in ("key", "value")},
            biases=panel_lines(program, "unmasked" if mask.has_ranges else "score"),
            nan_rows_are_zero=program.nan_rows_are_zero,
            has_sink="sink" in program.regions,
            hides_keys=mask.hides_keys,
            key_ranges=KEY_RANGES if mask.has_ranges else (),
            visible_keys=maximum(0, mask.end),
        )
        hooks = [_hook(program, region, by_key) for region in program.regions]
        for region in ("query", "key", "value") if _is_bf16(program) else ():
            hooks.append(replace(lower_hook(program, region, _RUN, 0, DType.BFLOAT16), name=f"halves_{region}_hook"))
        for operation, buffer in by_key.items():
            alone = replace(program, regions={"score": Region(operation)})
            hooks.append(replace(lower_hook(alone, "score", _RUN, 0, buffer.dtype), name=f"{buffer.name}_hook"))
        scratch_bytes = max(layout.bytes, few.bytes if few else 0)
        return make_kernel(program, schedule, name, record, hooks, Dispatch(tasks, 1, scratch_bytes))


def _hook(program: Program, region: str, by_key: Mapping[Operation, Buffer]) -> Function:
    if region in ("sink", *KEY_RANGES):
        return lower_hook(program, region, 1, 0, DType.FLOAT32 if region == "sink" else DType.INT32)
    if region == "unmasked":
        hook = lower_hook(shortcuts.without_divisions(unmasked(program)), "score", _RUN, 0, fetched=by_key)
        return replace(hook, name="unmasked_hook")
    return lower_hook(program, region, _RUN, 0, fetched=by_key if region == "score" else {})


def _is_bf16(program: Program) -> bool:
    return program.operand_type is DType.BFLOAT16


def _few(program: Program, tile: Mapping[str, int], splits_keys: bool) -> _Few | None:
    rows, sharing, batch, keys = (
        min(_FEW_ROWS, tile["row"]),
        tile.get("batch", 1),
        program.extent("batch"),
        program.extent("key"),
    )
    if bounds(program.extent("row"))[0] > rows:
        return None

    def partial_floats(heads: int) -> int:
        return heads * rows * (tile["column"] + 2) + 15

    heads = max(each for each in range(sharing, _MOST_FEW_HEADS + 1, sharing) if batch % each == 0)
    chunks = max(1, bounds(batch)[1] // heads)
    most_pieces = min(_MOST_PIECES, machine.SCRATCH_BYTES // 2 // (chunks * 4 * partial_floats(heads)))
    # The tasks of several sequences would meet at the same counters.
    has_many_keys = not program.ragged and keys != program.extent("row") and bounds(keys)[1] >= _KEYS_IN_TWO_PIECES
    if not (splits_keys and has_many_keys and most_pieces >= _FEWEST_PIECES and chunks <= machine.COMMON_COUNTERS):
        heads, most_pieces = sharing, 1
    own = machine.place_floats(
        queries=heads * rows * tile["depth"],
        scores=heads * rows * _scores_stride(tile),
        of_keys=_MOST_BY_KEY * 2 * tile["key"],
        partial=partial_floats(heads),
    )
    common = 4 * (machine.COMMON_COUNTERS + chunks * most_pieces * partial_floats(heads)) if most_pieces > 1 else 0
    pieces = minimum(most_pieces, keys // _KEYS_IN_TWO_PIECES * 2 + 2)
    keys_ahead = max(4, _BYTES_AHEAD // (heads // sharing * 4 * max(1, tile["depth"])))
    ahead = {region: _ahead(program, region, keys_ahead) for region in ("key", "value")}
    return _Few(rows, heads, pieces, most_pieces, own.offsets, max(own.bytes, common), ahead)


def _by_key(program: Program) -> dict[Operation, Buffer]:
    """What the scores need that is the same for every query, such as a padding mask, and so is computed once."""
    row, key = program.axes["row"].symbol, program.axes["key"].symbol

    def is_shared(operation: Operation) -> bool:
        return row not in operation.axes and not any(isinstance(part, Accumulator) for part in walk([operation]))

    users = (each for each in program.regions["score"].operations if not is_shared(each))
    found = dict.fromkeys(each for user in users for each in user.children if key in each.axes and is_shared(each))
    return {
        operation: Buffer(f"shared{number}", operation.dtype, "local", _RUN)
        for number, operation in enumerate([each for each in found if each.children][:_MOST_BY_KEY])
    }


def _ahead(program: Program, region: str, keys: int) -> list[tuple[str, Index]]:
    """The cache lines that a later key will need. Keys lie too far apart for the processor to guess."""
    key = coordinate("key", program.extent("key")) + coordinate("first_key", program.extent("key")) + keys
    lines = program.cache_lines(region, bounds(program.extent(REGION_AXES[region][-1]))[1], machine.LINE_BYTES)
    return [
        (f"tensor{parameter}", substitute(offset, {program.axes["key"].symbol: key})) for parameter, offset in lines
    ]


def _padded(program: Program, axis: str) -> int:
    return bounds(round_up(program.extent(axis), 2 * _RUN if axis == "depth" and _is_bf16(program) else _RUN))[1]


def _scores_stride(tile: Mapping[str, int]) -> int:
    """Whole cache lines of bfloat16s, and an odd number, which keeps rows out of each other's cache sets."""
    return tile["key"] + 32


def _scratch(program: Program, tile: Mapping[str, int]) -> Layout:
    rows, keys, depth, width = (tile[axis] for axis in ("row", "key", "depth", "column"))
    heads, stride = tile.get("batch", 1), _scores_stride(tile)
    rows, strip = heads * rows, machine.TILE_STRIP_ROWS if _is_bf16(program) else machine.STRIP_ROWS
    return machine.place_floats(
        queries=rows * depth,
        keys=keys * depth,
        values=stride * width,
        scores=strip * stride,
        narrowed=strip * stride // 2 if _is_bf16(program) else 0,
        of_keys=_MOST_BY_KEY * 2 * keys,  # of up to 8 bytes
        acc=rows * width,
        largest=rows,
        totals=rows,
    )
