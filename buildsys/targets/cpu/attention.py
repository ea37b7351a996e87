"""The record of templates/cpu/attention.c.j2."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from buildsys.ir.block import Buffer, Dispatch, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Index, Symbol, bounds, coordinate, evaluate, round_up, substitute, symbols
from buildsys.ir.target import TileRequest, choose, require_multiple
from buildsys.ir.tile import REGION_AXES, Accumulator, Apply, Kind, Operation, Program, Region, Schedule, Splat, walk
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, task_origin
from buildsys.targets.cpu import machine

_RUN = 16
_TILE_KEYS = 256
_KEYS_AHEAD = 24
_MOST_HEADS = 4  # in one task
_MOST_BY_KEY = 2
_FEW_ROWS = 4  # no more than a strip
# Transposing a key costs about as much as multiplying it with this many queries.
_PACKING_IN_ROWS = 12


class AttentionTemplate:
    name = "attention"
    kind: Kind = "attention"

    def refusal(self, program: Program) -> str | None:
        return None

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        require_multiple("keys", request.k, machine.PANEL_COLUMNS)
        choose("buffers", request.buffers, (1,), (), "keys are gathered into one buffer")
        keys = request.k or _TILE_KEYS
        whole = {"column": _padded(program, "column"), "key": keys, "depth": _padded(program, "depth")}
        whole |= {"batch": heads} if (heads := _sharing_heads(program)) > 1 else {}
        heights = (32, 64, 128, 256) if _has_halves(program) else (36, 72, 132, 264)
        tiles = [{"row": rows, **whole} for rows in ([request.m] if request.m else heights)]
        machine.require_scratch(_scratch(program, tiles[0])[1])
        return [Schedule(self.name, tile, footprint={"scratch": _scratch(program, tile)[1]}) for tile in tiles]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        batch, rows, keys = (evaluate(program.extent(axis), sizes) for axis in ("batch", "row", "key"))
        row = keys * (schedule.tile["depth"] + schedule.tile["column"]) / machine.PRODUCTS_PER_MICROSECOND
        packing = _PACKING_IN_ROWS * (3 if _has_halves(program) else 1)
        everything = row * (batch * rows + evaluate(schedule.tasks(program), sizes) * packing)
        return float(
            everything / machine.CORES + row * schedule.tile.get("batch", 1) * min(rows, schedule.tile["row"]) / 8
        )

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        tile, tasks = schedule.tile, schedule.tasks(program)
        offsets, scratch_bytes = _scratch(program, tile)
        program = replace(program, regions={**program.regions, "score": _without_divisions(program.regions["score"])})
        by_key = _by_key(program)
        values = {
            "heads": tile.get("batch", 1),
            "has_halves": _has_halves(program),
            "scores_stride": _scores_stride(tile),
            "tile_rows": tile["row"],
            "tile_keys": tile["key"],
            "padded_depth": tile["depth"],
            "padded_width": tile["column"],
            **task_origin(program, schedule),
            "offsets": offsets,
            "by_key": list(by_key.values()),
            "few_rows": _FEW_ROWS,
            "ahead": {region: _ahead(program, region) for region in ("key", "value")},
            "nan_rows_are_zero": program.nan_rows_are_zero,
        }
        hooks = [
            lower_hook(program, name, _RUN, 0, fetched=by_key if name == "score" else {}) for name in program.regions
        ]
        for region in ("query", "key", "value") if _has_halves(program) else ():
            hooks.append(replace(lower_hook(program, region, _RUN, 0, DType.BFLOAT16), name=f"halves_{region}_hook"))
        for operation, buffer in by_key.items():
            alone = replace(program, regions={"score": Region(operation)})
            hooks.append(replace(lower_hook(alone, "score", _RUN, 0, buffer.dtype), name=f"{buffer.name}_hook"))
        return make_kernel(program, name, "cpu/attention.c.j2", hooks, Dispatch(tasks, 1, scratch_bytes), values)


def _has_halves(program: Program) -> bool:
    return program.operand_type is DType.BFLOAT16


def _sharing_heads(program: Program) -> int:
    """How many neighbouring heads have the same keys and values."""
    batch = program.axes["batch"]
    indices = [
        index for name in ("key", "value") for each in program.regions[name].operations for index in each.indices
    ]
    for heads in range(_MOST_HEADS, 1, -1):
        if batch.extent % heads == 0:
            head = coordinate("head", heads)
            split = {batch.symbol: coordinate("shared", batch.extent // heads) * heads + head}
            if not any(head in symbols(substitute(index, split)) for index in indices):
                return heads
    return 1


def _without_divisions(score: Region) -> Region:
    """Dividing the products by a constant would take as long as their exponentials do."""
    done: dict[Operation, Operation] = {}
    for old in score.operations:
        new = (
            Apply(old.operation, tuple(done[each] for each in old.operands), old.type)
            if isinstance(old, Apply)
            else old
        )
        if isinstance(new, Apply) and new.operation == "div" and isinstance(new.operands[0], Accumulator):
            product, divisor = new.operands
            if isinstance(divisor, Splat) and 1e-30 < abs(divisor.value) < 1e30:
                new = Apply("mul", (product, Splat(1 / divisor.value, divisor.type)), new.type)
        done[old] = new
    return Region(done[score.operations[-1]])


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


def _ahead(program: Program, region: str) -> list[tuple[str, Index]]:
    """The cache lines that a later key will need. Keys lie too far apart for the processor to guess."""
    load, along = program.plain_load(region), REGION_AXES[region][-1]
    if load is None:
        return []
    key = coordinate("key", program.extent("key")) + coordinate("first_key", program.extent("key")) + _KEYS_AHEAD
    starts = range(0, bounds(program.extent(along))[1], 64 // load.type.bytes)
    places = ({program.axes["key"].symbol: key, program.axes[along].symbol: start} for start in starts)
    return [(f"tensor{load.parameter}", substitute(load.offset, place)) for place in places]


def _padded(program: Program, axis: str) -> int:
    return bounds(round_up(program.extent(axis), 2 * _RUN if axis == "depth" and _has_halves(program) else _RUN))[1]


def _scores_stride(tile: Mapping[str, int]) -> int:
    """Whole cache lines of bfloat16s, and an odd number, which keeps rows out of each other's cache sets."""
    return tile["key"] + 32


def _scratch(program: Program, tile: Mapping[str, int]) -> tuple[dict[str, int], int]:
    rows, keys, depth, width = (tile[axis] for axis in ("row", "key", "depth", "column"))
    heads, stride = tile.get("batch", 1), _scores_stride(tile)
    rows, strip = heads * rows, machine.TILE_STRIP_ROWS if _has_halves(program) else machine.STRIP_ROWS
    floats = {
        "queries": rows * depth,
        "keys": keys * depth,
        "values": stride * width,
        "scores": max(strip, heads * _FEW_ROWS) * stride,
        "narrowed": strip * stride // 2 if _has_halves(program) else 0,
        "of_keys": _MOST_BY_KEY * 2 * keys,  # of up to 8 bytes
    }
    return machine.lay_out(floats | {"sums": rows * width, "largest": rows, "totals": rows})
