"""Splits an indirect operand's hook in two, so that a template can look a row up once for many loads."""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import tile
from buildsys.ir.block import Function
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Index, Symbol, ceil_divide, coordinate, substitute, symbols
from buildsys.passes.block.hooks import lower_hook


def split_into_runs(program: tile.Program, region: str, rows: int) -> tuple[Symbol, dict[Symbol, Index]]:
    """A row's place in its run of so many, and the substitution that writes the operand's row by run and place."""
    outer, within = program.axes[tile.REGION_AXES[region][1]], coordinate("within", rows)
    return within, {outer.symbol: coordinate("run", ceil_divide(outer.extent, rows)) * rows + within}


def is_picked_in_runs(program: tile.Program, region: str, rows: int) -> bool:
    """Whether so many rows, from any multiple of that number on, have one lookup, as keys in a block of a cache do."""
    access = program.accesses[region]
    if not isinstance(access, tile.Indirect) or access.along != tile.REGION_AXES[region][2]:
        return False
    within, split = split_into_runs(program, region, rows)
    picks = (substitute(index, split) for each in tile.walk(access.load.gather) for index in each.indices)
    return not any(within in symbols(each) for each in picks)


def lower_row_hook(program: tile.Program, region: str) -> Function:
    """`REGION_row_hook` gives the displacement of a row's elements, or -1 if its index is out of range."""
    access = program.accesses[region]
    assert isinstance(access, tile.Indirect)
    displacement, is_there = access.load.gather
    row = tile.Apply("select", (is_there, displacement, tile.Splat(-1, DType.INT64)), DType.INT64)
    alone = replace(program, regions={region: tile.Region(row)})
    return replace(lower_hook(alone, region, 1, dtype=DType.INT64), name=f"{region}_row_hook")
