"""Rejects Tile IR whose grid does not cover an output exactly once, or whose tiles overfill a memory level."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from buildsys.errors import VerifierError
from buildsys.ir.indexing import bind, coordinates, coordinates_in, extent_of, flatten, invert
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import coordinate, evaluate, product, substitute
from buildsys.ir.tensor import STATUS
from buildsys.ir.tile import REGION_AXES, Axis, Group, Load, Program, Reduce, Store, TileGraph
from buildsys.ir.tile_text import format_program

_LARGEST_ENUMERATED = 1 << 20


def verify_tile_graph(graph: TileGraph, memory: Mapping[str, int]) -> None:
    written = {*graph.source.inputs, STATUS}
    foreign = set(graph.source.inputs) - {each.past for each in graph.source.state.tensors if each.is_aliased}
    overwritten: set[Value] = set()
    is_status_read = False
    for loop in (each.loop for each in graph.loops):
        written |= {*loop.results, *(carry.current for carry in loop.carries)}
    checked: set[str] = set()
    for group in graph.groups:
        faults = list(_schedule_faults(group, memory))
        if group.id not in checked and not group.program.custom:
            checked.add(group.id)
            faults += _program_faults(group.program)
        for member in group.members:
            for value, parameter in zip(member.arguments, group.program.parameters, strict=True):
                if parameter.written == (value in written or value.data is not None):
                    faults.append(
                        f"%{value.name} is {'written twice' if parameter.written else 'read before it is written'}"
                    )
            if (member.id, member.dimensions) != (group.id, group.dimensions):
                faults.append("groups of different structure share a launch")
            if not overwritten.isdisjoint(member.arguments):
                faults.append("a tensor is read after a store that aliases it")
        if not foreign.isdisjoint(group.aliased.values()):
            faults.append("a store aliases an input of the caller's")
        if is_status_read and not group.aliased:
            faults.append("only the stores that restore the state may follow the read of the status")
        is_status_read |= any(STATUS in member.arguments for member in group.members)
        written.update(group.written)
        overwritten.update(group.aliased.values())
        if faults:
            raise VerifierError(f"internal error: {faults[0]} in {group.id} = {format_program(group.program)}")
    for name, value in graph.source.outputs.items():
        if value not in written:
            raise VerifierError(f"internal error: no group writes the output '{name}'")


def _schedule_faults(group: Group, memory: Mapping[str, int]) -> Iterator[str]:
    if not group.variants or group.variants[-1].guard != 0:
        yield "some shapes have no schedule"
    for variant in group.variants:
        if min(variant.schedule.tile.values(), default=1) < 1:
            yield "a tile is empty"
        for level, size in variant.schedule.footprint.items():
            if size > memory.get(level, 0):
                yield f"a task needs {size} bytes of {level}, which has {memory.get(level, 0)}"


def _program_faults(program: Program) -> Iterator[str]:
    for name, region in program.regions.items():
        scope = {program.axes[axis].symbol for axis in REGION_AXES[name] if axis in program.axes}
        for root in (region.result,) if region.result else (store.value for store in region.stores):
            if not root.axes <= scope:
                yield f"the {name} region varies along an axis that it does not have"
    for operation in program.operations:
        if isinstance(operation, Load) and program.parameters[operation.parameter].written:
            yield f"tensor{operation.parameter} is both read and written"
    stores = program.regions["store"].stores
    if sorted(store.parameter for store in stores) != [n for n, each in enumerate(program.parameters) if each.written]:
        yield "an output has no store, or two"
    for store in stores:
        if bool(store.scatter) != (program.parameters[store.parameter].aliases is not None):
            yield f"tensor{store.parameter} must be both scattered and aliased, or neither"
        elif not store.scatter and not (_covers_each_sequence if program.ragged else _covers_once)(program, store):
            yield f"the grid does not cover tensor{store.parameter} exactly once"


def _covers_each_sequence(program: Program, store: Store) -> bool:
    """Sequences share the tokens out, so a store must go by a row's token alone, and cover the output over all."""
    assert program.ragged
    ragged, row = program.ragged, program.axes["row"].symbol
    token = coordinate("row", ragged.tokens)
    packed = substitute(store.offset, {ragged.start: 0, row: token})
    if substitute(packed, {token: ragged.start + row}) != store.offset or program.extent("row") != ragged.length:
        return False
    whole = replace(program, axes={**program.axes, "row": Axis(token, (ragged.tokens,))})
    return _covers_once(whole, replace(store, offset=packed))


def _covers_once(program: Program, store: Store) -> bool:
    size, column = program.parameters[store.parameter].size, program.axes["column"].symbol
    if size == 0:
        return True
    if program.gates > 1:
        unit = coordinate("column", program.extent("column") // program.gates)
        by_unit = replace(program, axes={**program.axes, "column": Axis(unit, (extent_of(unit),))}, gates=1)
        return _covers_once(by_unit, replace(store, offset=substitute(store.offset, {column: unit * program.gates})))
    names = [name for name in REGION_AXES["store"] if name in program.axes]
    reduces = any(isinstance(each, Reduce) and each.over == (column,) for each in program.operations)
    if reduces and column not in coordinates_in(store.offset):
        names.remove("column")
    axes = [program.axes[name] for name in names]
    if product(axis.extent for axis in axes) != size:
        return False
    digits = [coordinates(axis.parts, name) for name, axis in zip(names, axes, strict=True)]
    joined = [flatten(each, axis.parts) for each, axis in zip(digits, axes, strict=True)]
    offset = substitute(store.offset, bind((axis.symbol for axis in axes), joined))
    if invert(offset, [digit for each in digits for digit in each], size, 0) is not None:
        return True
    # The algebra cannot undo every reshape, so list the offsets at a small shape: all, or the first million.
    sizes = {each: min(max(each.low, 2), each.high) for each in program.sizes}
    extents = [int(evaluate(axis.extent, sizes)) for axis in axes]
    count = int(np.prod(extents))
    if count <= 0:
        return True
    points = np.unravel_index(np.arange(min(count, _LARGEST_ENUMERATED)), extents)
    offsets = np.unique(evaluate(store.offset, {**sizes, **{a.symbol: p for a, p in zip(axes, points, strict=True)}}))
    return bool(len(offsets) == len(points[0]) and offsets[0] >= 0 and offsets[-1] < count)
