"""Helpers that the CUDA templates share to list their schedules."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import TypeVar

from buildsys.ir.dtypes import HALF_TYPES, DType
from buildsys.ir.symbolic import Index, Symbol, bounds, evaluate
from buildsys.ir.target import TileRequest, TilingError, choose
from buildsys.ir.tile import Program, Schedule

# Half of an H100's L2; and the side of the square that one wave of large tiles covers, which makes it read the least.
_CACHED_WEIGHT_BYTES, _BAND_COLUMNS = 24 << 20, 2048
_BANDED_ROWS = 128

_Result = TypeVar("_Result")


def check_inner(request: TileRequest, legal: Mapping[str, Sequence[int]], what: str) -> None:
    if request.vec:
        raise TilingError("vec is for groups with no GEMM; this one takes cube")
    for key, wanted in request.inner.items():
        choose(f"the inner {key}", wanted, legal[key], (), what)


def not_wasteful(sizes: Sequence[int], extent: Index) -> list[int]:
    """Those of the ascending `sizes` that are no larger than the first to span the extent."""
    enough = next((size for size in sizes if size >= bounds(extent)[1]), sizes[-1])
    return [size for size in sizes if size <= enough]


def extents_at(program: Program, sizes: Mapping[Symbol, int]) -> Callable[[str], int]:
    return lambda axis: int(evaluate(program.extent(axis), sizes))


def ceiling(count: int, divisor: int) -> int:
    return -(-count // divisor)


def per_program(compute: Callable[[Program], _Result]) -> Callable[[Program], _Result]:
    """Remembers the result for the latest program, which a cost model asks about hundreds of times in a row."""
    latest: list[tuple[Program, _Result] | None] = [None]

    @wraps(compute)
    def remembering(program: Program) -> _Result:
        known = latest[0]
        if known is None or known[0] is not program:
            known = latest[0] = (program, compute(program))
        return known[1]

    return remembering


def tensor_core_refusal(program: Program) -> str | None:
    takes = program.operand_type in HALF_TYPES or (program.kind, program.operand_type) == ("contract", DType.INT8)
    return None if takes or program.is_tf32 else f"tensor cores do not multiply {program.operand_type}"


def band_of(program: Program, schedule: Schedule, weight_bytes: float) -> int | None:
    """Tiles of columns in a band of the grid. Row by row, weights that overfill L2 are read again for each wave."""
    columns, depth = (bounds(program.extent(axis))[1] for axis in ("column", "depth"))
    is_large = columns * depth * weight_bytes > _CACHED_WEIGHT_BYTES and isinstance(program.extent("column"), int)
    has_rows = bounds(program.extent("row"))[1] > schedule.tile["row"] >= _BANDED_ROWS
    return schedule.reuse or (_BAND_COLUMNS // schedule.tile["column"] if is_large and has_rows else None)
