"""Finds the kernels whose modelled time is far from their roofline, or whose grid leaves the device idle."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import evaluate
from buildsys.ir.target import Target
from buildsys.ir.tensor import Contract, Graph, Reduce
from buildsys.ir.tile import Group, TileGraph
from buildsys.passes.block.generic_time import GenericTime
from buildsys.passes.execute.plan import kernel_name
from buildsys.passes.execute.work import work_of
from buildsys.passes.tile.schedule import typical_sizes, typical_variant

# How many times its roofline a launch may take. The models can be off by a small factor, but a grid is known exactly.
_SLOW, _SLOW_IF_IDLE = 8, 2
# A loss counts from this many microseconds a launch, and this share of the run for all launches of the kernel.
_LEAST_LOSS, _LEAST_SHARE = 25, 0.1
_SHORTEST_K = 128  # of a split that is worth advising


@dataclass(frozen=True)
class Timing:
    """Of one launch at the typical shape. A target with no peak rates has no roofline."""

    microseconds: float
    roofline: float | None = None
    warning: str | None = None
    advice: str | None = None  # what the warning ends with


def time_launches(tiles: TileGraph, target: Target) -> list[Timing | None]:
    """For each group; None where nothing models it. Launches of one kernel at one size have the same warning."""
    keys = [
        (kernel_name(group, typical_variant(group, tiles).schedule), *typical_sizes(group, tiles).values())
        for group in tiles.groups
    ]
    firsts, counts = dict(zip(reversed(keys), reversed(tiles.groups), strict=True)), Counter(keys)
    timings = {
        key: _time(group, tiles, target)
        for key, group in firsts.items()
        if target.has_cost_model and group.program.kind != "custom"
    }
    run = sum(each.microseconds * counts[key] for key, each in timings.items())
    for key, each in timings.items():
        loss = 0 if each.roofline is None else each.microseconds - each.roofline
        if loss >= _LEAST_LOSS and loss * counts[key] >= _LEAST_SHARE * run:
            timings[key] = _with_warning(firsts[key], tiles, target, each, counts[key], run)
    return [timings.get(key) for key in keys]


def _time(group: Group, tiles: TileGraph, target: Target) -> Timing:
    program, schedule, sizes = group.program, typical_variant(group, tiles).schedule, typical_sizes(group, tiles)
    peak, members = target.peak, len(group.members)
    if peak is None:
        return Timing(target.template(schedule.template).cost(program, schedule, sizes) * members)
    work = work_of(group)
    operations, traffic = (int(evaluate(each, tiles.source.dimensions)) for each in (work.operations, work.bytes))
    if program.kind == "generic":
        generic = GenericTime(program, schedule, sizes, members, traffic)
        microseconds = generic.microseconds(peak, _is_gpu(target))
        computing = generic.operations() / peak.operations[DType.FLOAT32]
    else:
        microseconds = target.template(schedule.template).cost(program, schedule, sizes) * members
        computing = operations / peak.operations[program.multiplied_type]
    return Timing(microseconds, max(computing, traffic / peak.bytes))


def _is_gpu(target: Target) -> bool:
    return bool(target.concurrency and target.concurrency.is_gpu)


def _with_warning(group: Group, tiles: TileGraph, target: Target, timing: Timing, launches: int, run: float) -> Timing:
    assert target.peak and timing.roofline is not None
    schedule, cores = typical_variant(group, tiles).schedule, target.peak.cores
    grid = target.template(schedule.template).lower(group.program, schedule, "probe").dispatch.blocks
    tasks = evaluate(grid, typical_sizes(group, tiles)) * len(group.members)
    is_idle = 2 * tasks <= cores
    # A CPU's GEMM and attention are costed without their memory traffic, and the same however narrow the weights are.
    if not (is_idle or _is_gpu(target) or group.program.kind == "generic"):
        return timing
    if timing.microseconds < (_SLOW_IF_IDLE if is_idle else _SLOW) * timing.roofline:
        return timing
    node, share = group.origins[0], timing.microseconds * launches / run
    task, core = ("block", "SMs") if _is_gpu(target) else ("task", "cores")
    advice = _advice(group, tiles.source, cores // max(tasks, 1))
    warning = (
        f"the kernel of '{node.name}' ({node.operator}) is modelled at {_figure(timing.microseconds)} us, "
        f"and its roofline is {_figure(timing.roofline)} us. "
        + (f"It has {tasks} {task}{'s' * (tasks != 1)} for {cores} {core}. " if is_idle else "")
        + (f"Its {launches} launches are" if launches > 1 else "It is")
        + f" {share:.0%} of the run. {advice}"
    )
    return replace(timing, warning=warning, advice=advice)


def _figure(microseconds: float) -> str:
    return f"{float(f'{microseconds:.2g}'):,.{0 if microseconds >= 10 else 1}f}"


def _advice(group: Group, graph: Graph, cores_per_task: int) -> str:
    kind, match, is_idle = group.program.kind, f"match: {group.id}", cores_per_task > 1
    for gemm in (node for node in group.nodes if isinstance(node, Contract) and kind == "contract"):
        factor = min(cores_per_task, graph.typical(gemm.extents) // _SHORTEST_K)
        if factor > 1 and gemm.operand_type is not DType.INT8:
            # By name, since the model's other GEMMs would lose by it.
            rule = f'match: "{gemm.origins[0].name}", split_k: {factor * _splits(gemm, graph)}'
            return f"Try splitting K, as in `tiling: [{{{rule}}}]`"
    if kind != "generic":
        tile = "cube: {m: M, n: N}" if kind == "contract" else "attention: {queries: Q}"
        return f"Try `buildsys tune`, or another tile: `tiling: [{{{match}, {tile}}}]`"
    if any(isinstance(node, Reduce) and not node.split_step for node in group.nodes) and is_idle:
        return "Leave the pass `split_reductions` on, or give the reduction more rows, as with a larger typical batch"
    return (
        "Try a layout in which it reads along the last axis, `buildsys tune`, "
        f"or another tile: `tiling: [{{{match}, vec: [ROWS, COLUMNS]}}]`"
    )


def _splits(gemm: Contract, graph: Graph) -> int:
    """How many ways its K is split already. A `split_k` rule replaces that split."""
    reader = graph.sole_consumer(gemm.output)
    is_split = isinstance(reader, Reduce) and reader.origins == gemm.origins
    return graph.typical(gemm.output.shape[:1]) if is_split else 1
