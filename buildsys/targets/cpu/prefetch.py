"""Finds what a hook will touch, so that a template can prefetch it while the micro-kernel runs."""

from __future__ import annotations

from buildsys.ir.indexing import strides_of
from buildsys.ir.symbolic import Index, symbols
from buildsys.ir.tile import REGION_AXES, Load, Program, Store
from buildsys.targets.cpu.machine import LINE_BYTES, PANEL_COLUMNS


def panel_lines(program: Program, name: str) -> list[tuple[str, Index]]:
    """The cache lines that a region reads and writes for one row of a panel, over the symbols of its axes."""
    region, (_, row, along) = program.regions[name], (program.axes[axis].symbol for axis in REGION_AXES[name])
    accesses: list[Load | Store] = [each for each in region.operations if isinstance(each, Load) and not each.gather]
    return [
        (f"tensor{each.parameter}", each.offset + first)
        for each in (*accesses, *region.stores)
        if row in symbols(each.offset) and (strides_of(each.offset, [along]) or [()])[0] == (1,)
        for first in range(0, PANEL_COLUMNS, LINE_BYTES // program.parameters[each.parameter].dtype.bytes)
    ]
