"""Describes a lowered graph for people: what `buildsys explain` prints, and what its page and the profile's show."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from buildsys.ir.block_text import format_kernel
from buildsys.ir.execute import Plan
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import evaluate
from buildsys.ir.target import Target
from buildsys.ir.tensor import Graph
from buildsys.ir.tensor_text import format_node
from buildsys.ir.tile import Group, TileGraph
from buildsys.ir.tile_text import format_program
from buildsys.passes.cliffs import Timing, time_launches
from buildsys.passes.execute.calls import is_skipping, typical_call
from buildsys.passes.execute.plan import Lowered, kernel_name
from buildsys.passes.tile.schedule import typical_variant


def describe(lowered: Lowered, target: Target) -> dict[str, Any]:
    """Sizes and costs are those of the typical shape."""
    tiles = lowered.tiles
    writers = {value: number for number, group in enumerate(tiles.groups) for value in group.written}
    writers |= {whole: writers[added] for whole, added in tiles.source.state.completed_by.items()}
    structures = {group.id: group for group in reversed(tiles.groups)}
    posts = (not lowered.posted.isdisjoint(each.writes) for each in lowered.unstitched.launches)
    return {
        "dims": {symbol.name: size for symbol, size in tiles.source.dimensions.items()},
        **({"padding": tiles.source.padding} if tiles.source.padding else {}),
        "launches": [
            _launch(group, tiles, writers) | _timing(timing) | {"chained_with": chained, "is_posted": is_posted}
            for group, timing, chained, is_posted in zip(
                tiles.groups, time_launches(tiles, target), _chains(lowered.unstitched), posts, strict=True
            )
        ]
        + list(_steering(lowered.plan)),
        "arena": list(_arena(lowered.unstitched)),
        "groups": {
            id: {"tensor": "\n".join(map(format_node, group.nodes)), "tile": format_program(group.program)}
            for id, group in sorted(structures.items())
        },
        "blocks": {name: format_kernel(kernel) for name, kernel in lowered.kernels.items()},
    }


def warnings_in(report: Mapping[str, Any]) -> list[str]:
    """One for each kernel that is slow, however often it is launched."""
    slow = (launch for launch in reversed(report["launches"]) if launch["warning"])
    return list({launch["kernel"]: launch["warning"] for launch in slow}.values())[::-1]


def _timing(timing: Timing | None) -> dict[str, Any]:
    """Rounded, since the last digits of a logarithm may differ between hosts and the bundle's bytes may not."""
    figures = (timing.microseconds, timing.roofline) if timing else (None, None)
    microseconds, roofline = (each and float(f"{each:.3g}") for each in figures)
    warning, advice = (timing.warning, timing.advice) if timing else (None, None)
    return {"microseconds": microseconds, "roofline": roofline, "warning": warning, "advice": advice}


def _launch(group: Group, tiles: TileGraph, writers: Mapping[Value, int]) -> dict[str, Any]:
    program, schedule = group.program, typical_variant(group, tiles).schedule
    stored = dict.fromkeys(str(each.dtype) for each in program.parameters if each.written)
    multiplies = program.kind in ("contract", "attention")
    graph = tiles.graph_of(group)
    weights = f" by {program.weight_format.name} weights" if program.weight_format else ""
    return {
        "group": group.id,
        "members": len(group.members),
        "nodes": list(dict.fromkeys(origin.name for each in group.members for origin in each.origins)),
        "kernel": kernel_name(group, schedule),
        "template": schedule.template,
        "tiles": schedule.settings,
        "other_shapes": list(dict.fromkeys(str(each.schedule) for each in group.variants if each.schedule != schedule)),
        "precision": f"multiplies {program.multiplied_type}{weights}, " * multiplies + f"stores {' and '.join(stored)}",
        "kept_wide": _kept_wide(group, graph),
        "checked": list(_checked(group, graph)),
        "on_chip_bytes": dict(schedule.footprint),
        "not_fused": list(_refusals(group, writers)),
    }


def _kept_wide(group: Group, graph: Graph) -> list[dict[str, Any]]:
    """The tensors that it computes or reads in fp32, though the recipe asks for 16 bits."""
    by_reason: dict[str, dict[str, None]] = {}
    for member in group.members:
        for value in (*(x for x in member.arguments if x.data is not None), *(node.output for node in member.nodes)):
            reason = graph.narrowing.kept_wide.get(value)
            if value in graph.narrowing.multiplied_wide:
                reason = f"multiplied in fp32, since {graph.narrowing.multiplied_wide[value]}"
            if reason:
                by_reason.setdefault(reason, {})[graph.name_in_model(value)] = None
    return [{"tensors": list(names), "reason": reason} for reason, names in by_reason.items()]


def _checked(group: Group, graph: Graph) -> Iterator[str]:
    tests = {"fp16": "overflow of fp16", "finite": "NaN and infinity"}
    for name, region in group.program.regions.items():
        if region.check:
            yield f"the {name} operand, for {tests[region.check.kind]}"
        for member, store in product(group.members, region.stores):
            if store.check:
                yield f"{graph.name_in_model(member.arguments[store.parameter])}, for {tests[store.check.kind]}"


def _steering(plan: Plan) -> Iterator[dict[str, Any]]:
    """The launches that no group has, which come last."""
    for number in sorted(each for loop in plan.loops for each in loop.steering):
        name = plan.launches[number].group
        entry: dict[str, Any] = {
            key: [] for key in ("nodes", "other_shapes", "not_fused", "chained_with", "kept_wide", "checked")
        }
        entry |= {"group": name, "kernel": name, "members": 1, "template": "steer_loop", "tiles": ""}
        yield entry | {"precision": "copies bytes", "on_chip_bytes": {}, "is_posted": False} | _timing(None)


def _chains(plan: Plan) -> Iterator[list[int]]:
    """For each launch, the others that run in the same kernel."""
    first = 0
    for last, launch in enumerate(plan.launches):
        if not is_skipping(typical_call(plan, launch)):
            chain, first = range(first, last + 1), last + 1
            yield from ([other for other in chain if other != number] for number in chain)


def _refusals(group: Group, writers: Mapping[Value, int]) -> Iterator[dict[str, Any]]:
    """For each launch that it reads from, why it is not part of that one."""
    reasons: dict[int, str] = {}
    for member in group.members:
        if member.refused and member.refused in writers:
            reasons[writers[member.refused]] = member.refusals[0]
        for value in set(member.arguments).difference(member.written) & writers.keys():
            reasons.setdefault(writers[value], "it also needs a later group, and could join only that")
    return ({"launch": number, "reason": reason} for number, reason in sorted(reasons.items()))


def _arena(plan: Plan) -> Iterator[dict[str, Any]]:
    for number, users in plan.users().items():
        if (buffer := plan.buffers[number]).place == "arena":
            offset, size = (int(evaluate(each, plan.dimensions)) for each in (buffer.offset, buffer.bytes))
            yield {"name": buffer.name, "offset": offset, "bytes": size, "first": users[0], "last": max(users)}
