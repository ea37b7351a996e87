"""Wraps a template's functions and numbers into a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import starmap
from operator import mul
from typing import cast

from buildsys.ir import block, tile
from buildsys.ir.block import Buffer, Dispatch, Function, Grid, Kernel, Record
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import unflatten
from buildsys.ir.symbolic import (
    Atom,
    Compound,
    Expr,
    Index,
    Shape,
    Symbol,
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
    divisions = _divisions_of_sizes(program, indices)
    derived = {each: Symbol(f"derived{number}", each.low, each.high) for number, each in enumerate(divisions)}
    return Kernel(
        name,
        record,
        parameters,
        (*program.sizes, *derived.values()),
        functions,
        dispatch,
        index_type=DType.INT32 if all(map(_fits_int32, indices)) else DType.INT64,
        kind=program.kind,
        operand_type=program.operand_type,
        gates=program.gates,
        extents=extents,
        tile=schedule.tile,
        sequences=sequences,
        derived=derived,
    )


def _divisions_of_sizes(program: tile.Program, indices: Iterable[Index]) -> list[Compound]:
    """The outermost ones by a dynamic divisor. Each would delay a GPU thread's first load by 100 cycles."""
    ragged = program.ragged
    given = set(program.sizes) - ({ragged.start, ragged.length, ragged.number, *ragged.columns} if ragged else set())
    found = dict.fromkeys(
        each
        for index in indices
        for each in compounds(index)
        if each.operator in ("//", "%") and isinstance(each.right, Expr) and each.symbols <= given
    )
    inner = {part for each in found for side in (each.left, each.right) for part in compounds(side)}
    own = {atom for index in indices for atoms in terms(index) for atom in atoms}
    return [each for each in found if each in own or each not in inner]


def _fits_int32(index: Index) -> bool:
    """Whether every partial sum on the way to `index` fits in 32 bits."""
    sums = [index, *(side for atom in compounds(index) for side in (atom.left, atom.right))]
    return all(sum(starmap(_magnitude, terms(each).items())) < _INT32_LIMIT for each in sums)


def _magnitude(atoms: tuple[Atom, ...], factor: int) -> int:
    """Bounds a product. `length * (row // length)` is at most `row`, though each factor may be at its own maximum."""
    for atom in atoms:
        if isinstance(atom, Compound) and atom.operator == "//" and atom.right in atoms and nonnegative(atom.left):
            rest = list(atoms)
            rest.remove(atom)
            rest.remove(cast(Atom, atom.right))
            return _magnitude(tuple(rest), factor) * max(bounds(atom.left)[1], *map(abs, bounds(atom.right)))
    return max(map(abs, bounds(from_terms({atoms: factor}))))
