"""The least that a launch must compute and move, which gives a profiler its roofline."""

from __future__ import annotations

from buildsys.ir import tile
from buildsys.ir.execute import Work
from buildsys.ir.indexing import bind, extent_of
from buildsys.ir.symbolic import Index, minimum, product, substitute, symbols, total
from buildsys.passes.tile.attention import sharing_heads

_MOST_HEADS = 128


def work_of(group: tile.Group) -> Work:
    program, members = group.program, len(group.members)
    sizes = bind(program.sizes, group.dimensions)
    traffic = total(_touched(program, number) * each.dtype.bytes for number, each in enumerate(program.parameters))
    return Work(substitute(_operations(program), sizes) * members, substitute(traffic, sizes) * members)


def _operations(program: tile.Program) -> Index:
    """Those of GEMMs, two for a multiply-add. All else is bound by memory."""
    if program.kind == "contract":
        return 2 * product(map(program.extent, ("batch", "row", "column", "depth")))
    if program.kind == "attention":
        rows = program.ragged.tokens if program.ragged else program.extent("row")
        scores = program.extent("batch") * rows * program.extent("key")
        return 2 * scores * (program.extent("depth") + program.extent("column"))
    return 0


def _touched(program: tile.Program, parameter: int) -> Index:
    """A gather, a scatter or a slice moves only as many elements as it has points."""
    if program.parameters[parameter].aliases is not None:
        return product(axis.extent for axis in program.axes.values())
    if any(each.aliases == parameter for each in program.parameters):
        return 0
    size = program.parameters[parameter].size
    loads = [each for each in program.operations if isinstance(each, tile.Load) and each.parameter == parameter]
    points = total(product(map(extent_of, load.axes)) for load in loads)
    if program.pick and any(program.pick in symbols(each.offset) for each in loads):
        return minimum(size, points * program.extent("batch"))
    if program.ragged and program.is_paged:  # Heads that share their keys read them once.
        is_shared = any(each.gather for each in loads)
        points = points * program.ragged.sequences // (sharing_heads(program, _MOST_HEADS) if is_shared else 1)
    elif program.ragged:
        return size
    return minimum(size, points) if loads else size
