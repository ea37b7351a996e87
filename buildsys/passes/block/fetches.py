"""Loads of a fused region that a template issues early, so that their latency hides behind other work."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from buildsys.ir import tile
from buildsys.ir.block import Buffer, Function
from buildsys.ir.dtypes import DType
from buildsys.ir.interning import postorder
from buildsys.ir.symbolic import bounds
from buildsys.ir.tile import Program, Region
from buildsys.passes.block.hooks import lower_hook

_MOST_FETCHES = 4
TABLE_LANES = 4  # words that a thread moves to or from a table in shared memory


@dataclass(frozen=True)
class Fetch:
    """The function `fetch_NAME` fills `buffer`, which the region's hook takes. Unless `by_row`, all rows share it.

    One that `is_tabled` goes through shared memory, which holds it for all the columns of a tile.
    """

    buffer: Buffer
    by_row: bool
    is_tabled: bool = False


def epilogue_loads(program: Program) -> list[tile.Operation]:
    """The loads of the store region that run along the columns: biases, scales, residuals."""
    column = program.axes["column"].symbol
    values = [store.value for store in program.regions["store"].stores]
    reached = postorder(values, lambda each: () if isinstance(each, tile.Reduce) else each.children)
    loads = (each for each in reached if isinstance(each, tile.Load) and column in each.axes and not each.gather)
    return list(islice(loads, _MOST_FETCHES * program.gates))


def table_loads(program: Program) -> list[tile.Operation]:
    """The per-column 32-bit constants, if there are several: registers could not hold them far enough ahead."""
    shared = [each for each in epilogue_loads(program) if not varies_by_row(program, each)]
    words = [each for each in shared if held_type(each).bytes == 4]
    return words if len(words) > 1 and program.gates == 1 else []


def score_biases(program: Program) -> list[tile.Operation]:
    """The largest parts of the score that load along the keys and do not depend on Q K^T: masks, mostly."""
    region = program.regions["score"]
    needs_gemm: set[tile.Operation] = set()
    for each in region.operations:
        if isinstance(each, tile.Accumulator) or not needs_gemm.isdisjoint(each.children):
            needs_gemm.add(each)
    operands = (child for each in region.operations if each in needs_gemm for child in each.children)
    return [
        each
        for each in dict.fromkeys(operands)
        if each not in needs_gemm
        and program.axes["key"].symbol in each.axes
        and each.dtype.bytes <= 4
        and any(isinstance(part, tile.Load) for part in tile.walk([each]))
    ][:2]


def varies_by_row(program: Program, operation: tile.Operation) -> bool:
    return program.axes["row"].symbol in operation.axes


def held_type(operation: tile.Operation) -> DType:
    return operation.type if isinstance(operation, tile.Load) else operation.dtype


def lower_with_fetches(
    program: Program, region: str, lanes: int, operations: Sequence[tile.Operation], fetch_lanes: Iterable[int]
) -> tuple[list[Fetch], list[Function]]:
    """The function that fetches each of `operations`, and then the region's hook."""
    buffers, functions = _lower_fetches(program, region, lanes, operations, fetch_lanes)
    fetches = [Fetch(buffer, varies_by_row(program, operation)) for operation, buffer in buffers.items()]
    return fetches, [*functions, lower_hook(program, region, lanes, fetched=buffers)]


def _lower_fetches(
    program: Program, region: str, lanes: int, operations: Sequence[tile.Operation], fetch_lanes: Iterable[int]
) -> tuple[dict[tile.Operation, Buffer], list[Function]]:
    buffers = {
        operation: Buffer(f"ahead{number}", held_type(operation), "local", lanes // program.gates, written=False)
        for number, operation in enumerate(operations)
    }
    functions = []
    for (operation, buffer), count in zip(buffers.items(), fetch_lanes, strict=True):
        alone = replace(program, regions={**program.regions, region: Region(operation)})
        functions.append(replace(lower_hook(alone, region, count, dtype=buffer.dtype), name=f"fetch_{buffer.name}"))
    return buffers, functions


def lower_epilogue(
    program: Program, lanes: int, tabled: Sequence[tile.Operation] = (), staged: tile.Operation | None = None
) -> tuple[list[Fetch], list[Function]]:
    """A GEMM's fetches, and a hook that stores its accumulators. For a TMA store the hook computes `staged` instead."""
    loads = epilogue_loads(program)
    counts = [TABLE_LANES if each in tabled else lanes for each in loads]
    if staged:
        (store,) = program.regions["store"].stores
        program = replace(program, regions={**program.regions, "store": Region(staged, check=store.check)})
    buffers, functions = _lower_fetches(program, "store", lanes, loads, counts)
    fetches = [Fetch(buffer, varies_by_row(program, each), each in tabled) for each, buffer in buffers.items()]
    if not staged:
        hook = lower_hook(program, "store", lanes, dtype=program.accumulator_type, fetched=buffers)
        return fetches, [*functions, hook]
    axes = tuple(program.axes[name].symbol for name in tile.REGION_AXES["store"])
    buffers[tile.Accumulator(axes, program.accumulator_type, None)] = Buffer(
        "acc", program.accumulator_type, "local", lanes, written=False
    )
    return fetches, [*functions, lower_hook(program, "store", lanes, fetched=buffers)]


def pieces_ahead(fetches: list[Fetch], spare_registers: int, pieces: int, sharers: int) -> int:
    """For how many pieces of the epilogue (see epilogue.cu.j2) the spare registers can hold the loads."""
    each_piece = sum(
        max(1, bounds(each.buffer.size)[1] * each.buffer.dtype.bytes / 4) / (1 if each.by_row else sharers)
        for each in fetches
        if not each.is_tabled
    )
    return max(0, min(pieces, int((spare_registers - 12) / max(each_piece, 0.01))))
