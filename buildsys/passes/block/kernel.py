"""Wraps a template's functions and numbers into a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from operator import mul

from buildsys.ir import block, tile
from buildsys.ir.block import Buffer, Dispatch, Function, Grid, Kernel, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import unflatten
from buildsys.ir.symbolic import (
    Expr,
    Index,
    Shape,
    bounds,
    ceil_divide,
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
_INT32_LIMIT = 2**30


def parameter_buffers(program: tile.Program) -> tuple[Buffer, ...]:
    """The table of a paged step is an input that no kernel writes, so to each of them it is a constant."""
    table = program.ragged.offsets if program.ragged and program.is_paged else None
    return tuple(
        Buffer(f"tensor{position}", each.dtype, "global", each.size, each.written, each.constant or position == table)
        for position, each in enumerate(program.parameters)
    )


def reports_errors(program: tile.Program) -> bool:
    requires = any(isinstance(each, tile.Apply) and each.operation == "require" for each in program.operations)
    return requires or any(region.checks for region in program.regions.values())


def _locate_task(grid: Shape, band: int | None) -> Shape:
    """The (batch, row, column) tile of `task`. With `band`, tiles are rasterised in bands of that many columns."""
    task = coordinate("task", product(grid))
    batches, rows, columns = grid
    if band is None or nonnegative(band - columns):
        return unflatten(task, grid)
    batch, within_batch = unflatten(task, (batches, rows * columns))
    passed, within_band = divide(within_batch, rows * band)
    row, column = divide(within_band, maximum(minimum(band, columns - passed * band), 1))
    return batch, row, passed * band + column


def tile_grid(program: tile.Program, sizes: Mapping[str, int], reuse: int | None = None) -> Grid:
    """A task for each tile of those `sizes`, which are 1 on any axis that they leave out."""
    steps = [sizes.get(axis, 1) for axis in tile.REGION_AXES["store"]]
    shape = tuple(map(ceil_divide, map(program.extent, tile.REGION_AXES["store"]), steps))
    return Grid(product(shape), *map(mul, _locate_task(shape, reuse), steps))


def make_kernel(
    program: tile.Program,
    schedule: tile.Schedule,
    name: str,
    record: Record,
    functions: Iterable[Function],
    dispatch: Dispatch,
) -> Kernel:
    """It indexes in 32 bits if every index in it is proved to fit."""
    parameters = parameter_buffers(program) + ((block.STATUS,) if reports_errors(program) else ())
    extents, functions = {axis: program.extent(axis) for axis in program.axes}, tuple(functions)
    sequences = None
    if ragged := program.ragged:
        own = ragged.start, ragged.length, ragged.number, dispatch.blocks, ragged.columns, ragged.conditions
        sequences = block.Sequences(parameters[ragged.offsets].name, *own)
        dispatch = replace(dispatch, blocks=dispatch.blocks * ragged.sequences)
    parts = block.parts((parameters, functions, dispatch.blocks, extents, record))
    indices = (*(part for part in parts if isinstance(part, Expr)), *(parameter.size for parameter in parameters))
    return Kernel(
        name,
        record,
        parameters,
        program.sizes,
        functions,
        dispatch,
        index_type=DType.INT32 if all(map(_fits_int32, indices)) else DType.INT64,
        kind=program.kind,
        operand_type=program.operand_type,
        gates=program.gates,
        extents=extents,
        tile=schedule.tile,
        sequences=sequences,
    )


def _fits_int32(index: Index) -> bool:
    """Whether every partial sum on the way to `index` fits in 32 bits."""
    sums = [index, *(side for atom in compounds(index) for side in (atom.left, atom.right))]
    return all(
        sum(max(map(abs, bounds(from_terms({atoms: factor})))) for atoms, factor in terms(each).items()) < _INT32_LIMIT
        for each in sums
    )
