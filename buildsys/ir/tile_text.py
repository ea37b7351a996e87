"""Prints Tile IR. A program's text says all of it. Its id is a hash of that text, taken before checks are added."""

from __future__ import annotations

from buildsys.ir.indexing import extent_of
from buildsys.ir.tile import (
    Accumulator,
    Apply,
    Group,
    Iota,
    Load,
    Operation,
    Program,
    Recompute,
    Reduce,
    Region,
    Splat,
    TileGraph,
)


def format_tile_graph(graph: TileGraph) -> str:
    programs = {group.id: group.program for group in graph.groups}
    sections = [*map(format_group, graph.groups), *(f"{id} = {format_program(each)}" for id, each in programs.items())]
    sections += [f"groups {each.span.start}..{each.span[-1]} repeat over {each.loop.counter}" for each in graph.loops]
    return "\n\n".join(sections) + "\n"


def format_group(group: Group) -> str:
    lines: list[str] = []
    for each in group.members:
        arguments = [*(f"%{value.name}" for value in each.arguments), *map(str, each.dimensions)]
        lines.append(f"{'beside ' * bool(lines)}{each.id}({', '.join(arguments)})")
        lines.append(f"    nodes: {', '.join(origin.name for origin in each.origins)}")
        lines += [f"    not fused further back: {reason}" for reason in each.refusals]
    if accesses := group.program.accesses:
        lines.append(f"    accesses: {', '.join(f'{name} {type(each).__name__}' for name, each in accesses.items())}")
    for variant in group.variants:
        schedule = variant.schedule
        sizes = "".join(f" {level}:{size}B" for level, size in schedule.footprint.items())
        condition = f"if {variant.guard} >= 0" if variant.guard != 0 else "use"
        lines.append(f"    {condition}: {schedule}{sizes}")
    return "\n".join(lines)


def format_program(program: Program) -> str:
    lines: list[str] = [program.kind]
    if program.kind in ("contract", "attention"):
        lines[0] += f" in {program.operand_type}" + (f", weights in panels of {program.panel}" if program.panel else "")
        lines[0] += f", {program.int16_terms} to a short sum" if program.int16_terms > 1 else ""
        lines[0] += f", {program.gates} gates" if program.gates > 1 else ""
        lines[0] += ", left may be rounded to int8" if program.may_round_left else ""
        lines[0] += ", as fp8" if program.is_fp8 else ""
        lines[0] += ", as TF32" if program.is_tf32 else ""
        lines[0] += ", NaN rows are zero" if program.nan_rows_are_zero else ""
    lines += [f"    {size}: {size.low}..{size.high}" for size in program.sizes]
    for number, each in enumerate(program.parameters):
        access = "output" if each.written else "constant" if each.constant else "input"
        lines.append(f"    tensor{number}: {access} {each.dtype}[{each.size}]")
        lines[-1] += f", in place of tensor{each.aliases}" if each.aliases is not None else ""
    lines += [f"    axis {name}: {' x '.join(map(str, axis.parts)) or 1}" for name, axis in program.axes.items()]
    lines += [f"    {program.window}"] if program.window else []
    if ragged := program.ragged:
        lines.append(
            f"    {ragged.start}, {ragged.length}: of each of {ragged.sequences} sequences in tensor{ragged.offsets}"
        )
        lines += [f"    sizes in its row: {list(ragged.columns)}"] if ragged.columns else []
    if program.custom:
        kernel = program.custom.kernel
        lines += [f"    tensor{number} as {list(shape)}" for number, shape in program.custom.tensors]
        lines += [f"    {family}: {each.sha256}" for family, each in sorted(kernel.templates.items())]
        lines.append(f"    output {kernel.output}, attributes {dict(kernel.attributes)}")
    for name, region in program.regions.items():
        lines += [f"    {name}:", *(f"        {line}" for line in _format_region(region))]
    return "\n".join(lines)


def _format_region(region: Region) -> list[str]:
    names = {operation: f"%{number}" for number, operation in enumerate(region.with_fallbacks)}
    lines = [
        f"{name}: {each.dtype}[{', '.join(sorted(axis.name for axis in each.axes))}] = {_format_operation(each, names)}"
        for each, name in names.items()
    ]
    for store in region.stores:
        place = _format_operation(Load(store.parameter, store.value.type, store.offset, (), store.scatter), names)
        lines.append(f"{place} = {names[store.value]}")
    lines += [
        f"check {each.kind} {names[each.value]} else {_format_operation(each.code, names)}" for each in region.checks
    ]
    return lines + ([f"yield {names[region.result]}"] if region.result else [])


def _format_operation(operation: Operation, names: dict[Operation, str]) -> str:
    operands = [names[child] for child in operation.children]
    match operation:
        case Splat(value):
            return repr(value)
        case Iota(index):
            return f"{index}{'' if operation.dtype.is_integer else ' >= 0'}"
        case Accumulator(gate=gate):
            return "accumulator" if gate is None else f"accumulator of gate {gate}"
        case Load(parameter, _, offset, valid):
            conditions = [*(f"{condition} >= 0" for condition in valid), *operands[1:]]
            place = f"tensor{parameter}[{' + '.join([str(offset), *operands[:1]])}]"
            return f"{place} where {', '.join(conditions)}" if conditions else place
        case Recompute(_, fallback):
            return f"{operands[0]} if finite, else {names[fallback]}"
        case Reduce(combiner, _, over):
            return f"reduce {combiner} {operands[0]} over {', '.join(f'{axis} < {extent_of(axis)}' for axis in over)}"
    assert isinstance(operation, Apply)
    return (
        f"{operation.operation}{f' to {operation.type}' if operation.operation == 'cast' else ''} {', '.join(operands)}"
    )
