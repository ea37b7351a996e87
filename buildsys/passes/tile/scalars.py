"""Groups that differ only in scalar constants, such as the scales of a quantised model's layers, share one kernel."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.tile import Apply, Group, Load, Operation, Parameter, Program, Reduce, Splat, TileGraph
from buildsys.passes.tile.programs import program_id

# A literal is a little faster than a load, so up to this many kernels of one form are worth compiling.
_MOST_ALIKE = 4


def share_programs(graph: TileGraph) -> TileGraph:
    """The constants in which they differ are loaded from small tables instead."""
    programs = {group.id: group.program for group in graph.groups}
    alike: dict[str, list[str]] = {}
    for id, program in programs.items():
        numbered: dict[Operation, Operation] = {x: Splat(n, x.type) for n, x in enumerate(_scalars(program))}
        alike.setdefault(program_id(_rewritten(program, numbered)), []).append(id)
    shared: dict[str, tuple[str, Program, list[scalar.Value]]] = {}
    for ids in (each for each in alike.values() if len(each) > _MOST_ALIKE):
        rows = [_scalars(programs[id]) for id in ids]
        differing = [position for position, column in enumerate(zip(*rows, strict=True)) if len(set(column)) > 1]
        for id, row in zip(ids, rows, strict=True):
            program, tables = _with_tables(programs[id], [row[position] for position in differing], id)
            shared[id] = program_id(program), program, tables

    def updated(group: Group) -> Group:
        if group.id not in shared:
            return group
        id, program, tables = shared[group.id]
        return replace(group, id=id, program=program, arguments=(*group.arguments, *tables))

    return replace(graph, groups=tuple(map(updated, graph.groups)))


def _scalars(program: Program) -> list[Splat]:
    """Those of attention's scores stay literals, which templates fold into the softmax."""
    kept = set(program.regions["score"].operations if "score" in program.regions else ())
    return [x for x in program.operations if isinstance(x, Splat) and x.dtype is not DType.BOOL and x not in kept]


def _with_tables(program: Program, lifted: list[Splat], name: str) -> tuple[Program, list[scalar.Value]]:
    tables: list[scalar.Value] = []
    loads: dict[Operation, Operation] = {}
    for dtype in dict.fromkeys(each.dtype for each in lifted):
        members, parameter = [each for each in lifted if each.dtype is dtype], len(program.parameters) + len(tables)
        loads |= {each: Load(parameter, dtype, offset, (), ()) for offset, each in enumerate(members)}
        tables.append(scalar.constant(f"{name}.{dtype}", np.array([each.value for each in members], dtype.numpy)))
    added = (Parameter(table.dtype, table.size, written=False, constant=True) for table in tables)
    return replace(_rewritten(program, loads), parameters=(*program.parameters, *added)), tables


def _rewritten(program: Program, replaced: Mapping[Operation, Operation]) -> Program:
    done = dict(replaced)
    for each in program.operations:
        children = tuple(done[child] for child in each.children)
        match each:
            case Apply():
                done[each] = Apply(each.operation, children, each.type)
            case Load():
                done[each] = Load(each.parameter, each.type, each.offset, each.valid, children)
            case Reduce():
                done[each] = Reduce(each.combiner, children[0], each.over, each.type)
            case _:
                done.setdefault(each, each)
    return replace(program, regions={name: each.rewritten(done) for name, each in program.regions.items()})
