"""Proves which part of a tensor a launch's tasks touch, so that one may start before all of its producer has ended."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from buildsys.ir import tile
from buildsys.ir.indexing import bind
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Index, divide, product, substitute
from buildsys.passes.block.generic import row_reductions


@dataclass(frozen=True)
class Bands:
    """A band is `tasks` consecutive tasks. For a tensor that `elements` gives an `n`, band `b` touches only elements
    `b * n` to `(b + 1) * n`. It may touch any part of other tensors."""

    count: Index
    tasks: Index
    elements: Mapping[Value, Index]


def find_bands(group: tile.Group, schedule: tile.Schedule) -> Bands | None:
    """A band is a row of tiles; or, where there is a batch, all the tiles of one place on its first axis."""
    program = group.program
    if (
        group.siblings
        or group.aliased
        or program.ragged
        or program.custom
        or schedule.reuse
        or schedule.tile.get("batch", 1) > 1
    ):
        return None
    if "batch" in program.axes and program.extent("batch") != 1:
        batch = program.axes["batch"]
        count = units = batch.parts[0]
        unit, height = batch.symbol // product(batch.parts[1:]), 1
        tasks = product((*batch.parts[1:], *(schedule.tiles_along(program, axis) for axis in ("row", "column"))))
    elif program.kind == "attention":
        return None  # Its templates may take the rows in any order.
    else:
        unit, units, height = program.axes["row"].symbol, program.extent("row"), schedule.tile["row"]
        count = schedule.tiles_along(program, "row")
        tasks = 1 if program.kind == "generic" and row_reductions(program) else schedule.tiles_along(program, "column")
    sizes, elements = bind(program.sizes, group.dimensions), {}
    for number, (value, parameter) in enumerate(zip(group.arguments, program.parameters, strict=True)):
        share, left_over = divide(parameter.size, units)
        loads = [each for region in program.regions.values() for each in region.loads if each.parameter == number]
        offsets = [each.offset for each in program.regions["store"].stores if each.parameter == number]
        offsets += [each.offset for each in loads]
        is_plain = left_over == 0 and share != 0 and not any(each.gather for each in loads)
        if is_plain and all(offset // share == unit for offset in offsets):
            elements[value] = substitute(share * height, sizes)
    return Bands(substitute(count, sizes), substitute(tasks, sizes), elements) if count != 1 else None
