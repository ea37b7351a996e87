"""Chooses each group's template and tile: by the recipe's rules, and otherwise by the templates' cost models."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from buildsys.errors import BuildError
from buildsys.ir.symbolic import Symbol, evaluate, minimum, product
from buildsys.ir.target import TakesGates, Target, TileRequest, TilingError
from buildsys.ir.tile import Group, Program, Schedule, TileGraph, Variant
from buildsys.recipe.options import TilingRule

# One more variant is one more kernel to compile and ship, so it must win by this much at some shape.
_WORTHWHILE_GAIN = 1.15
_SWEPT_GAIN = 1.04  # A decoder meets every number of rows, and has few kernels.
_PROBE_SCALES = (1 / 64, 1 / 8, 1 / 2, 2, 4, 8, 16, 32, 64)
_MOST_SWEPT, _SEGMENT_TOKENS = 8192, 32


def choose_schedules(
    graph: TileGraph,
    target: Target,
    rules: Sequence[TilingRule],
    tuned: Mapping[str, str] | None = None,
    refused: Collection[str] = (),
) -> TileGraph:
    """`tuned` names measured winners by `tuning_key`. One that is no longer a candidate is passed over.

    The choices in `refused`, by `choice_key`, are made only where there is no other.
    """
    rules = [rule for rule in rules if rule.request != TileRequest()]
    for rule in rules:
        if not any(_applies(rule, group) for group in graph.groups):
            kind = "without a GEMM" if rule.request.vec else "with a GEMM"
            kind = "with attention" if rule.section == "attention" else kind
            raise BuildError(f"{rule.place}: the tiling rule '{rule.match}' matches no group {kind}")
    chosen: dict[tuple[object, ...], tuple[Variant, ...]] = {}
    groups = []
    for group in graph.groups:
        ruling = ruling_of(group, rules)
        request = ruling.request if ruling else TileRequest()
        typical = typical_sizes(group, graph)
        key = (group.id, repr(request), *typical.values())
        if key not in chosen:
            try:
                candidates = candidate_schedules(group.program, target, request)
                candidates = [each for each in candidates if choice_key(group, each) not in refused] or candidates
                winner = (tuned or {}).get(tuning_key(group, graph))
                sizes = zip(typical, group.dimensions, strict=True)
                swept = [size for size, given in sizes if given in graph.source.swept or _has_tiled_weights(group)]
                choose = _paged_variants if group.program.is_paged and target.variants > 1 else _variants
                variants = choose(group.program, candidates, target, typical, winner, swept)
                chosen[key] = tuple(
                    replace(each, schedule=replace(each.schedule, reuse=request.l1_reuse)) for each in variants
                )
            except TilingError as error:
                place = (
                    f"{ruling.place}: the tiling rule '{ruling.match}' does not fit"
                    if ruling
                    else f"{target.name} cannot run"
                )
                raise BuildError(f"{place} the group of '{group.origins[0].name}': {error}") from None
        groups.append(replace(group, variants=chosen[key]))
    return replace(graph, groups=tuple(groups))


def with_typical_schedules(graph: TileGraph, others: TileGraph) -> TileGraph:
    """Each group's variant for the typical shape takes the one schedule that the same group has in `others`."""

    def updated(group: Group, other: Group) -> Group:
        typical = typical_variant(group, graph)
        new = replace(typical, schedule=other.variants[0].schedule)
        return replace(group, variants=tuple(new if each is typical else each for each in group.variants))

    return replace(graph, groups=tuple(map(updated, graph.groups, others.groups)))


def ruling_of(group: Group, rules: Sequence[TilingRule]) -> TilingRule | None:
    """The last rule that sizes the group, with the keys that only earlier ones give."""
    ruling = None
    for rule in rules:
        if rule.request != TileRequest() and _applies(rule, group):
            ruling = replace(rule, request=ruling.request.overridden_by(rule.request)) if ruling else rule
    return ruling


def typical_sizes(group: Group, graph: TileGraph) -> dict[Symbol, int]:
    return dict(zip(group.program.sizes, (evaluate(d, graph.source.dimensions) for d in group.dimensions), strict=True))


def typical_variant(group: Group, graph: TileGraph) -> Variant:
    return next(each for each in group.variants if evaluate(each.guard, typical_sizes(group, graph)) >= 0)


def tuning_key(group: Group, graph: TileGraph) -> str:
    """The group's structure and its typical sizes: nothing that new weights or new names would change."""
    return " ".join(map(str, (group.id, *typical_sizes(group, graph).values())))


def choice_key(group: Group, schedule: Schedule) -> str:
    return f"{group.id} {replace(schedule, reuse=None)}"


def _applies(rule: TilingRule, group: Group) -> bool:
    kind = "generic" if rule.request.vec else "attention" if rule.section == "attention" else "contract"
    return group.program.kind == kind and any(rule.matches(each.origins, group.id) for each in group.members)


def candidate_schedules(program: Program, target: Target, request: TileRequest) -> list[Schedule]:
    found: list[Schedule] = []
    errors, refusals = [], []
    for template in target.templates:
        if template.kind != program.kind or (program.gates > 1 and not isinstance(template, TakesGates)):
            continue
        if (refusal := template.refusal(program)) is not None:
            refusals.append(refusal)
            continue
        try:
            found += template.schedules(program, request)
        except TilingError as error:
            errors.append(str(error))
    if not found:
        raise TilingError("; ".join(errors or refusals) or f"it has no template for {program.kind}")
    return found


def _has_tiled_weights(group: Group) -> bool:
    """Those are a decoder's, and the best kernel for them changes with each doubling of its rows."""
    return group.program.weight_format is not None and group.program.weight_format.layout == "tiles"


def _paged_variants(
    program: Program,
    candidates: list[Schedule],
    target: Target,
    typical: Mapping[Symbol, int],
    winner: str | None,
    swept: Sequence[Symbol],
) -> tuple[Variant, ...]:
    """By its rows alone, a step in which many sequences decode cannot be told from one with a short prompt."""
    assert program.ragged
    length = program.ragged.length
    decoding, prompts = (
        _variants(program, candidates, target, {**typical, length: tokens}, winner, swept, fixed=length)
        for tokens in (1, min(length.high, _SEGMENT_TOKENS))
    )
    return (*(replace(each, guard=minimum(each.guard, 1 - length)) for each in decoding), prompts[-1])


def _variants(
    program: Program,
    candidates: list[Schedule],
    target: Target,
    typical: Mapping[Symbol, int],
    winner: str | None,
    swept: Sequence[Symbol],
    fixed: Symbol | None = None,
) -> tuple[Variant, ...]:
    """The best schedule at the typical shape, and those that are much better with fewer or more rows."""
    rows = product(program.extent(axis) for axis in ("batch", "row") if axis in program.axes)
    rows *= program.sequences
    probes, most = {evaluate(rows, typical): typical}, target.variants * (2 if swept else 1)
    for size in (each for each in program.sizes if most > 1 and each != fixed):
        near = (round(typical[size] * scale) for scale in _PROBE_SCALES)
        for extent in (2**n for n in range(min(size.high, _MOST_SWEPT).bit_length())) if size in swept else near:
            sizes = {**typical, size: min(max(extent, size.low, 1), size.high)}
            probes.setdefault(evaluate(rows, sizes), sizes)
    costs = [
        {count: max(target.template(each.template).cost(program, each, sizes), 1e-9) for count, sizes in probes.items()}
        for each in candidates
    ]
    for cost, schedule in zip(costs, candidates, strict=True):
        if str(schedule) == winner:
            cost[evaluate(rows, typical)] = min(each[evaluate(rows, typical)] for each in costs) * 0.99
    kept = [min(range(len(candidates)), key=lambda number: costs[number][evaluate(rows, typical)])]
    while len(kept) < most:
        gains = [[max(1, min(costs[k][count] for k in kept) / cost[count]) for count in probes] for cost in costs]
        worthwhile = [n for n, each in enumerate(gains) if max(each) >= (_SWEPT_GAIN if swept else _WORTHWHILE_GAIN)]
        if not worthwhile:
            break
        kept.append(max(worthwhile, key=lambda number: math.prod(gains[number])))
    winners = [(count, min(kept, key=lambda number: costs[number][count])) for count in sorted(probes)]
    variants = [
        Variant(math.isqrt(count * next_count) - rows, candidates[winner])
        for (count, winner), (next_count, next_winner) in pairwise(winners)
        if winner != next_winner
    ]
    return (*variants, Variant(0, candidates[winners[-1][1]]))
