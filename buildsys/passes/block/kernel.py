"""Wraps a template's functions and numbers into a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from buildsys.ir import block, tile
from buildsys.ir.block import Buffer, Dispatch, Function, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import unflatten
from buildsys.ir.symbolic import (
    Expr,
    Index,
    Shape,
    bounds,
    compounds,
    coordinate,
    divide,
    from_terms,
    maximum,
    minimum,
    nonnegative,
    product,
    terms,
)

# Half of int32's range, which leaves templates room to step a tile past the end of an axis.
_NARROW_LIMIT = 2**30


def parameter_buffers(program: tile.Program) -> tuple[Buffer, ...]:
    return tuple(
        Buffer(f"tensor{position}", each.dtype, "global", each.size, each.written, each.constant)
        for position, each in enumerate(program.parameters)
    )


def reports_errors(program: tile.Program) -> bool:
    requires = any(isinstance(each, tile.Apply) and each.operation == "require" for each in program.operations)
    return requires or any(region.checks for region in program.regions.values())


def locate_task(grid: Shape, band: int | None) -> Shape:
    """Where in a grid of (batch, row, column) tiles `task` is. Bands of that many columns are finished one by one."""
    task = coordinate("task", product(grid))
    batches, rows, columns = grid
    if band is None or nonnegative(band - columns):
        return unflatten(task, grid)
    batch, within_batch = unflatten(task, (batches, rows * columns))
    passed, within_band = divide(within_batch, rows * band)
    row, column = divide(within_band, maximum(minimum(band, columns - passed * band), 1))
    return batch, row, passed * band + column


def task_origin(program: tile.Program, schedule: tile.Schedule) -> dict[str, Index]:
    """`batch`, `first_row` and `first_column` of the tile that a template's variable `task` numbers."""
    grid = tuple(schedule.tiles_along(program, axis) for axis in tile.REGION_AXES["store"])
    batch, row, column = locate_task(grid, schedule.reuse)
    return {"batch": batch, "first_row": row * schedule.tile["row"], "first_column": column * schedule.tile["column"]}


def make_kernel(
    program: tile.Program,
    name: str,
    template_file: str,
    functions: Iterable[Function],
    dispatch: Dispatch,
    values: Mapping[str, Any] | None = None,
) -> Kernel:
    """The template also gets `extents`: the extent of each of the program's axes."""
    parameters = parameter_buffers(program) + ((block.STATUS,) if reports_errors(program) else ())
    values = {"extents": {axis: program.extent(axis) for axis in program.axes}, **(values or {})}
    functions = tuple(functions)
    indices = [part for part in block.parts((parameters, functions, dispatch.blocks, values)) if isinstance(part, Expr)]
    narrow = all(_stays_narrow(index) for index in (*indices, *(parameter.size for parameter in parameters)))
    index_type = DType.INT32 if narrow else DType.INT64
    return Kernel(name, template_file, parameters, program.sizes, functions, dispatch, values, index_type)


def _stays_narrow(index: Index) -> bool:
    """Whether every partial sum on the way to `index` fits in 32 bits."""
    sums = [index, *(side for atom in compounds(index) for side in (atom.left, atom.right))]
    return all(
        sum(max(map(abs, bounds(from_terms({atoms: factor})))) for atoms, factor in terms(each).items()) < _NARROW_LIMIT
        for each in sums
    )
