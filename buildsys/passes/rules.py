"""Works out which of the model's nodes each of a recipe's rules means, and refuses a rule that means none."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from buildsys.errors import BuildError
from buildsys.ir.target import Target
from buildsys.ir.tensor import Attention, Contract, Cuts, Graph, Map, Node, Origin
from buildsys.ir.tile import TileGraph
from buildsys.passes.released_ids import as_released
from buildsys.passes.tensor.attention import fuse_attention
from buildsys.passes.tensor.convolutions import check_algorithm, is_convolution
from buildsys.passes.tensor.simplify import common_subexpressions, fold_constants, inline_views
from buildsys.recipe.options import Fusion, Rule, TargetOptions, TilingRule
from buildsys.recipe.suggestions import suggest

_GROUP_ID = re.compile(r"(generic|contract|attention)_[0-9a-f]{10}")


def bind_rules(
    graph: Graph, target: Target, options: TargetOptions, group: Callable[[TargetOptions], TileGraph]
) -> TargetOptions:
    """`group` forms the graph's groups under other options."""
    bound = _bind_names(graph, target, _with_groups_as_nodes(options, lambda o: group(_bind_names(graph, target, o))))
    return _with_released_tiling(bound, group)


def _with_released_tiling(options: TargetOptions, group: Callable[[TargetOptions], TileGraph]) -> TargetOptions:
    """A tiling rule whose id only the release gave goes to that group's first node."""
    named = {rule.match for rule in options.tiling if _GROUP_ID.fullmatch(rule.match) and not rule.nodes}
    if not named or not (gone := named - {each.id for each in group(options).groups}):
        return options
    groups = group(as_released(options)).groups
    nodes = {id: frozenset(each.origins[0] for each in groups if each.id == id) for id in gone}
    tiling = (replace(rule, nodes=nodes[rule.match]) if nodes.get(rule.match) else rule for rule in options.tiling)
    return replace(options, tiling=tuple(tiling))


def _bind_names(graph: Graph, target: Target, options: TargetOptions) -> TargetOptions:
    nodes = _all_nodes(graph)
    fusion = replace(
        options.fusion, boundaries=tuple(_bind_boundary(each, nodes) for each in options.fusion.boundaries)
    )
    for noun, rules in (("fusion rule", fusion.rules), ("boundary", fusion.boundaries)):
        for rule in rules:
            _require_match(noun, rule, nodes)
    for rule in options.precision_rules:
        _require_match("precision rule", rule, nodes)
    tiling = tuple(bound for rule in options.tiling for bound in _bind_tiling(rule, graph, target))
    return replace(options, fusion=fusion, tiling=tiling)


def mark_cuts(graph: Graph, fusion: Fusion) -> Graph:
    """Where depth fusion is off everywhere, the fuser needs no marks."""
    origins = {origin for node in graph.nodes for origin in node.origins}
    apart = {origin for origin in origins if not fusion.allows("depth", [origin])} if fuses_in_depth(fusion) else set()
    # A view is no work of its own, so it stays a way of reading unless a boundary names it.
    apart &= {o for node in graph.nodes if not (isinstance(node, Map) and node.is_view) for o in node.origins}
    ends = {origin for origin in origins if any(rule.matches([origin]) for rule in fusion.boundaries)}
    return replace(graph, cuts=Cuts(frozenset(apart), frozenset(apart | ends)))


def fuses_in_depth(fusion: Fusion) -> bool:
    return fusion.depth or any(rule.depth for rule in fusion.rules)


def _all_nodes(graph: Graph) -> list[Node]:
    return [node for each in graph.nested() for node in each.nodes]


def _with_groups_as_nodes(options: TargetOptions, group: Callable[[TargetOptions], TileGraph]) -> TargetOptions:
    """A rule that reshapes a group changes its id. Such a rule means the group as it is without any rule by id."""
    fusion = options.fusion
    early: list[Rule] = [*fusion.rules, *fusion.boundaries, *options.precision_rules]
    early += [rule for rule in options.tiling if rule.section == "conv" or rule.request.split_k]
    by_id = [rule for rule in early if _GROUP_ID.fullmatch(rule.match)]
    if not by_id:
        return options

    def with_rules(change: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> TargetOptions:
        changed = replace(fusion, rules=change(fusion.rules), boundaries=change(fusion.boundaries))
        return replace(
            options, fusion=changed, tiling=change(options.tiling), precision_rules=change(options.precision_rules)
        )

    plain = with_rules(lambda rules: tuple(rule for rule in rules if rule not in by_id))
    groups = group(plain).groups
    if gone := {rule.match for rule in by_id} - {each.id for each in groups}:
        groups += tuple(each for each in group(as_released(plain)).groups if each.id in gone)

    def bound(rule: Rule) -> Rule:
        matched = [each.origins for each in groups if each.id == rule.match]
        if not matched:
            raise BuildError(f"{rule.place}: the rule '{rule.match}' matches no group; `buildsys explain` lists them")
        is_boundary = type(rule) is Rule
        return replace(
            rule, nodes=frozenset(o for origins in matched for o in (origins[-1:] if is_boundary else origins))
        )

    return with_rules(lambda rules: tuple(bound(rule) if rule in by_id else rule for rule in rules))


def _bind_boundary(rule: Rule, nodes: list[Node]) -> Rule:
    named = [node for node in nodes if rule.match == node.output.name or fnmatchcase(node.output.name, rule.match)]
    if not named or any(rule.matches(node.origins) for node in nodes):
        return rule
    return replace(rule, nodes=_origins(named))


def _require_match(noun: str, rule: Rule, nodes: list[Node], wanted: str = "node") -> None:
    if not any(rule.matches(node.origins) for node in nodes):
        names = {name for origin in _origins(nodes) for name in (origin.name, origin.operator)}
        hint = suggest(rule.match, sorted(names))
        raise BuildError(f"{rule.place}: the {noun} '{rule.match}' matches no {wanted}{hint}")


def _origins(nodes: list[Node]) -> frozenset[Origin]:
    return frozenset(origin for node in nodes for origin in node.origins)


def _bind_tiling(rule: TilingRule, graph: Graph, target: Target) -> Iterator[TilingRule]:
    if rule.section == "conv":
        convolutions = [node for each in _simplified(graph) for node in each.nodes if is_convolution(node)]
        _require_match("tiling rule", rule, convolutions, "convolution")
        matched = [node for node in convolutions if rule.matches(node.origins)]
        check_algorithm(rule, [node for node in matched if isinstance(node, Contract)])
        yield replace(rule, nodes=_origins(matched))
    elif rule.section == "attention" and not target.has_attention:
        yield from _as_rules_for_its_gemms(rule, graph)
    else:
        yield rule


def _simplified(graph: Graph) -> list[Graph]:
    return [common_subexpressions(inline_views(fold_constants(inline_views(each)))) for each in graph.nested()]


def _as_rules_for_its_gemms(rule: TilingRule, graph: Graph) -> Iterator[TilingRule]:
    """Where attention is not fused, keys are the N of its first GEMM and the K of its second."""
    simple = _simplified(graph)
    found: list[Node] = [node for each in simple for node in fuse_attention(each).nodes if isinstance(node, Attention)]
    _require_match("tiling rule", rule, found, "attention")
    products = _origins([node for each in simple for node in each.nodes if isinstance(node, Contract)])
    pairs = [[o for o in node.origins if o in products] for node in found if rule.matches(node.origins)]
    scoring = replace(rule.request, n=rule.request.k, k=None)
    yield replace(rule, request=scoring, section=None, nodes=frozenset(pair[0] for pair in pairs))
    yield replace(rule, section=None, nodes=frozenset(pair[-1] for pair in pairs))
