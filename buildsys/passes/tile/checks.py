"""Makes a run fail where a lower precision would change a value beyond rounding, unless that is proved impossible.

fp16 turns a large finite number into an infinity, and int8 turns a NaN or an infinity into an ordinary number. Each
check reads its status code from a constant, so groups of one structure still share a kernel, and keep their id.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Literal, NamedTuple

import numpy as np

from buildsys.ir import scalar, tile
from buildsys.ir.block import FIRST_FAILED_CHECK
from buildsys.ir.dtypes import FP16_OVERFLOW, DType
from buildsys.ir.tensor import Attention, CacheWrite, Contract, Graph, Node, Origin
from buildsys.ir.tile import Accumulator, Apply, Check, Group, Load, Operation, Parameter, Program, Splat, TileGraph

_OVERFLOW, _NOT_FINITE = "overflows fp16, which ends at 65504", "has a NaN or an infinity, which int8 cannot hold"
_CHOOSING = ("select", "min", "max", "neg", "abs", "require")
_FINITE_IF_OPERANDS_ARE = (*_CHOOSING, "add", "sub", "mul", "cast", "tanh", "erf", "round", "floor")


class _Rounding(NamedTuple):
    """Where a program rounds: the result of an operand's region, or a store to `parameter`."""

    region: str
    parameter: int | None
    kind: Literal["fp16", "finite"]
    value: Operation


def add_checks(tiles: TileGraph, precision_of: Callable[[Sequence[Origin]], DType | None]) -> TileGraph:
    roundings: dict[str, set[_Rounding]] = {}
    for group in tiles.groups:
        found = _needed(group, tiles.graph_of(group), precision_of)
        roundings.setdefault(group.id, set()).update(found)
    programs: dict[str, Program] = {}
    messages: list[str] = []
    groups = []
    for group in tiles.groups:
        if checks := sorted(roundings[group.id], key=lambda each: (each.region, each.parameter)):
            if group.id not in programs:
                programs[group.id] = _with_checks(group.program, checks)
            codes = np.arange(len(checks), dtype=np.int32) + FIRST_FAILED_CHECK + len(messages)
            messages += (_message(group, tiles.graph_of(group), each) for each in checks)
            table = scalar.constant(f"{group.nodes[-1].output.name}.status_codes", codes)
            group = replace(group, program=programs[group.id], arguments=(*group.arguments, table))
        groups.append(group)
    return replace(tiles, groups=tuple(groups), failures=tuple(messages))


def is_failed_check(message: str) -> bool:
    """Whether a run's error comes from one of these checks."""
    return _OVERFLOW in message or _NOT_FINITE in message


def _needed(
    group: Group, graph: Graph, precision_of: Callable[[Sequence[Origin]], DType | None]
) -> Iterator[_Rounding]:
    """Types that the model itself gives a tensor are left to behave as the model says."""
    program, fitting = group.program, graph.narrowing.fitting
    for name, region in program.regions.items():
        if region.result and name in tile.OPERANDS and program.operand_type is DType.FLOAT16:
            anchor = graph.producers[group.nodes[0].output]
            operand = getattr(anchor, name)
            is_safe = isinstance(operand, scalar.Load) and (operand.value in fitting or operand.value.data is not None)
            if precision_of(anchor.origins) and not is_safe and not _is_fp16(region.result, program):
                yield _Rounding(name, None, "fp16", region.result)
        for store in region.stores:
            value = group.arguments[store.parameter]
            precision = precision_of(graph.producers[value].origins)
            if value.dtype is DType.FLOAT16 and precision and value not in fitting:
                is_models = value in graph.results and value not in graph.state.completed_by.values()
                is_models &= not isinstance(graph.producers[value], CacheWrite)
                is_models &= value not in graph.narrowing.carried
                if not is_models and not _is_fp16(store.value, program):
                    yield _Rounding(name, store.parameter, "fp16", store.value)
            if precision is DType.INT8 and (unproved := _quantised(store.value, group)):
                yield _Rounding(name, store.parameter, "finite", unproved)
        is_int8 = precision_of(group.nodes[0].origins) is DType.INT8
        if is_int8 and region.result and (unproved := _quantised(region.result, group)):
            yield _Rounding(name, None, "finite", unproved)


def _quantised(root: Operation, group: Group) -> Operation | None:
    """A value that is finite just where all is that `root` rounds to int8, if that is not proved."""
    rounded = (
        each.operands[0] for each in tile.walk([root]) if isinstance(each, Apply) and each.operation == "saturate"
    )
    unproved = [each for each in rounded if each.axes <= root.axes and not _is_finite(each, group)]
    return reduce(lambda a, b: Apply("add", (a, b), a.type), unproved) if unproved else None


def _is_fp16(root: Operation, program: Program) -> bool:
    """Whether it only picks or averages numbers that fp16 holds already."""
    found: dict[Operation, bool] = {}
    for each in tile.walk([root]):
        if isinstance(each, Splat):
            found[each] = not FP16_OVERFLOW <= abs(each.value) < np.inf
        elif isinstance(each, Accumulator):
            found[each] = program.kind == "attention" and program.operand_type is DType.FLOAT16
        elif isinstance(each, tile.Reduce):
            found[each] = each.combiner in _CHOOSING and found[each.operand]
        elif isinstance(each, Apply) and each.operation in _CHOOSING:
            found[each] = all(found[operand] for operand in each.operands if operand.dtype.is_float)
        else:
            found[each] = each.type is DType.FLOAT16
    return found[root]


def _is_finite(root: Operation, group: Group) -> bool:
    """As between two int8 layers, where all that is read is integers and finite scales."""

    def is_finite(each: Operation) -> bool:
        if isinstance(each, Load):
            data = group.arguments[each.parameter].data
            return data is not None and bool(np.isfinite(data).all())
        if isinstance(each, Apply):
            divisor = each.operands[-1]
            is_scaling = each.operation == "div" and isinstance(divisor, Splat) and divisor.value != 0
            return is_scaling or each.operation in _FINITE_IF_OPERANDS_ARE
        return isinstance(each, tile.Reduce) or (isinstance(each, Splat) and bool(np.isfinite(each.value)))

    return all(is_finite(each) for each in tile.walk([root]) if each.dtype.is_float)


def _with_checks(program: Program, checks: list[_Rounding]) -> Program:
    regions = dict(program.regions)
    for offset, place in enumerate(checks):
        coded = Check(place.kind, place.value, Load(len(program.parameters), DType.INT32, offset, (), ()))
        region = regions[place.region]
        if place.parameter is None:
            regions[place.region] = replace(region, check=coded)
        else:
            stores = (replace(x, check=coded) if x.parameter == place.parameter else x for x in region.stores)
            regions[place.region] = replace(region, stores=tuple(stores))
    codes = Parameter(DType.INT32, len(checks), written=False, constant=True)
    return replace(program, regions=regions, parameters=(*program.parameters, codes))


def _message(group: Group, graph: Graph, place: _Rounding) -> str:
    readers: list[Node]
    if place.parameter is None:
        readers = [graph.producers[group.nodes[0].output]]
        value = next((load.value for load in scalar.loads(getattr(readers[0], place.region))), readers[0].output)
    else:
        value = group.arguments[place.parameter]
        # Pinning any node that touches a tensor widens it, but a GEMM that reads it would round it again.
        readers = [node for node in graph.consumers[value] if isinstance(node, Contract | Attention)]
    name = graph.name_in_model(value)
    if place.kind == "finite":
        return f"the tensor '{name}' {_NOT_FINITE}"
    matches = dict.fromkeys(node.origins[0].name for node in readers or [graph.producers[value]])
    rules = ", ".join(f"{{match: {json.dumps(match, ensure_ascii=False)}, precision: fp32}}" for match in matches)
    return f"the tensor '{name}' {_OVERFLOW}; keep it wide with `rules: [{rules}]` under `precision`, or use bf16"
