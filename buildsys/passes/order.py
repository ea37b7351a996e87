"""Every pass, in the order in which it runs. Each level is verified after every change."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from buildsys.errors import BuildError, VerifierError
from buildsys.ir.block_text import format_kernels
from buildsys.ir.dtypes import HALF_TYPES, DType
from buildsys.ir.execute_text import format_plan
from buildsys.ir.execute_verifier import verify_plan
from buildsys.ir.launch_verifier import verify_launches
from buildsys.ir.target import Target
from buildsys.ir.tensor import Graph, Node, PagedAttention
from buildsys.ir.tensor_text import format_graph
from buildsys.ir.tensor_verifier import verify_graph
from buildsys.ir.tile import TileGraph
from buildsys.ir.tile_text import format_tile_graph
from buildsys.ir.tile_verifier import verify_tile_graph
from buildsys.passes.dump import Dump
from buildsys.passes.execute.arena import in_one_line, least_arena, plan_arena, plan_roomy_arena
from buildsys.passes.execute.chains import chain_launches
from buildsys.passes.execute.in_place import store_in_place
from buildsys.passes.execute.persistent import stitch_persistent
from buildsys.passes.execute.plan import Lowered, kernel_name, list_launches, lower_kernels
from buildsys.passes.execute.steering import steer_loops
from buildsys.passes.paging.heads import collapse_heads
from buildsys.passes.released_ids import with_released_weights
from buildsys.passes.rules import bind_rules, fuses_in_depth, mark_cuts
from buildsys.passes.tensor import accuracy
from buildsys.passes.tensor.aligned_rows import align_rows
from buildsys.passes.tensor.attention import fuse_attention
from buildsys.passes.tensor.batches import split_batches
from buildsys.passes.tensor.biases import copy_biases
from buildsys.passes.tensor.convolutions import choose_algorithms
from buildsys.passes.tensor.device_loops import hand_loops_to_device
from buildsys.passes.tensor.experts import group_experts
from buildsys.passes.tensor.fp8 import use_fp8
from buildsys.passes.tensor.fp8_cache import use_fp8_cache
from buildsys.passes.tensor.functions import compose_functions
from buildsys.passes.tensor.gates import interleave_gated, split_gated
from buildsys.passes.tensor.gathers import hoist_indices
from buildsys.passes.tensor.groups import split_groups
from buildsys.passes.tensor.images import repack_images
from buildsys.passes.tensor.integers import lift_scales, lower_int8_gemms
from buildsys.passes.tensor.isolate import isolate_contractions
from buildsys.passes.tensor.key_ranges import find_key_ranges
from buildsys.passes.tensor.layouts import choose_layouts
from buildsys.passes.tensor.non_finite import recompute_non_finite
from buildsys.passes.tensor.pack_tokens import pack_tokens
from buildsys.passes.tensor.precision import choose_precision
from buildsys.passes.tensor.precision_in_effect import idle_settings
from buildsys.passes.tensor.quantize import quantize
from buildsys.passes.tensor.quantize_weights import quantize_weights
from buildsys.passes.tensor.ragged import use_ragged_axes
from buildsys.passes.tensor.recurrent_steps import fuse_recurrent_steps
from buildsys.passes.tensor.requantize import requantize
from buildsys.passes.tensor.rewriting import remove_dead_nodes
from buildsys.passes.tensor.rounding import fold_rounding
from buildsys.passes.tensor.sampling import obstacle_to_evaluation, require_evaluable
from buildsys.passes.tensor.scatters import alias_scatters, protect_overwritten
from buildsys.passes.tensor.shipped_weights import keep_quantised_weights
from buildsys.passes.tensor.simplify import (
    common_subexpressions,
    demote,
    fold_constants,
    inline_views,
    take_faster_bodies,
)
from buildsys.passes.tensor.split_depth import split_depth
from buildsys.passes.tensor.split_operands import split_operands
from buildsys.passes.tensor.split_reductions import split_reductions
from buildsys.passes.tensor.state import keep_state
from buildsys.passes.tensor.unroll import unroll_loops
from buildsys.passes.tensor.weights import fold_scales, merge_contractions, pack_weights
from buildsys.passes.tensor.wide_heads import has_wide_heads_in_float32, head_limit
from buildsys.passes.tensor.zero_padding import pad_with_zeros
from buildsys.passes.tile.breadth import fuse_breadth
from buildsys.passes.tile.checks import add_checks
from buildsys.passes.tile.fuse import fuse
from buildsys.passes.tile.loops import fuse_with_loops
from buildsys.passes.tile.scalars import share_programs
from buildsys.passes.tile.schedule import choose_schedules, with_typical_schedules
from buildsys.recipe.options import TargetOptions


def tensor_passes(
    target: Target, options: TargetOptions, takes_wide_heads: bool = True
) -> list[tuple[str, Callable[[Graph], Graph]]]:
    may_alias = target.aliases_stores and "scatter_in_place" not in options.disabled_passes
    may_be_ragged = target.has_ragged_axes and "fuse_attention" not in options.disabled_passes
    # Calibrated ranges, and the rules that exempt weights from quantising, go by the model's own GEMMs.
    interleaves = target.takes_gates and "interleave_gated" not in options.disabled_passes
    interleaves &= not (options.is_calibrated or options.asks_for_fp8)
    interleaves &= not (options.weight_format and options.precision_rules)
    splitting = target.concurrency if target.splits_depth and not options.weight_format else None
    scores, heads = target.many_scores, head_limit(target, options, takes_wide_heads)
    quantizing = with_released_weights if options.forms_released_groups else quantize_weights
    passes: list[tuple[str, Callable[[Graph], Graph]]] = [
        ("use_ragged_axes", partial(use_ragged_axes, limit=heads, is_allowed=may_be_ragged)),
        ("take_faster_bodies", take_faster_bodies),
        ("alias_scatters", partial(alias_scatters, is_allowed=may_alias)),
        ("dead_code", remove_dead_nodes),
        ("mark_cuts", partial(mark_cuts, fusion=options.fusion)),
        ("inline_views", inline_views),
        ("lift_scales", lift_scales),
        ("keep_quantised_weights", keep_quantised_weights),
        ("fold_constants", fold_constants),
        ("inline_views", inline_views),
        ("common_subexpressions", common_subexpressions),
        ("keep_state", partial(keep_state, target=target, precision_of=options.precision_of)),
        ("unroll_loops", partial(unroll_loops, depth=options.stitch_depth, workspace=options.workspace)),
        ("inline_views", inline_views),
        ("fuse_attention", partial(fuse_attention, limit=heads)),
        ("split_batches", split_batches),
        ("pack_tokens", partial(pack_tokens, is_allowed=may_be_ragged)),
        ("group_experts", partial(group_experts, target=target)),
        ("inline_views", inline_views),
        ("fold_scales", fold_scales),
        ("merge_contractions", merge_contractions),
        ("inline_views", inline_views),
        ("split_gated", partial(split_gated, at_any_size=interleaves and options.precision in HALF_TYPES)),
        ("choose_layouts", choose_layouts),
        ("choose_algorithms", partial(choose_algorithms, options=options, rates=target.rates)),
        ("split_groups", partial(split_groups, target=target, precision=options.precision)),
        ("lower_int8_gemms", lower_int8_gemms),
        ("requantize", requantize),
        ("demote", demote),
        ("choose_precision", partial(choose_precision, target=target, precision_of=options.precision_of)),
        ("use_fp8_cache", use_fp8_cache),
        ("collapse_heads", collapse_heads),
        ("fuse_recurrent_steps", fuse_recurrent_steps),
        ("interleave_gated", interleave_gated),
        ("split_operands", partial(split_operands, rules=options.tiling)),
        ("pad_with_zeros", pad_with_zeros),
        ("repack_images", partial(repack_images, target=target)),
        ("quantize", partial(quantize, options=options, target=target)),
        ("use_fp8", partial(use_fp8, target=target, options=options)),
        ("fold_rounding", partial(fold_rounding, precision_of=options.precision_of)),
        ("pad_with_zeros", pad_with_zeros),
        ("recompute_non_finite", recompute_non_finite),
        ("split_depth", partial(split_depth, rules=options.tiling, device=splitting)),
        ("demote", demote),
        ("find_key_ranges", partial(find_key_ranges, operand_types=target.skips_keys_in, fewest_scores=scores)),
        ("copy_biases", partial(copy_biases, rows_together=target.bias_rows, fewest_scores=scores)),
        ("hoist_indices", hoist_indices),
        ("align_rows", partial(align_rows, target=target)),
        ("split_reductions", partial(split_reductions, device=target.concurrency, rules=options.tiling)),
        ("isolate_contractions", isolate_contractions),
        ("compose_functions", partial(compose_functions, names=target.composed_functions)),
        ("quantize_weights", partial(quantizing, target=target, options=options)),
        ("pack_weights", partial(pack_weights, target=target)),
        ("protect_overwritten", protect_overwritten),
    ]
    wanted = {
        "interleave_gated": interleaves,
        "align_rows": target.copy_alignment.get(DType.FLOAT16, 1) > 1,
        "fuse_recurrent_steps": target.takes_gates and not options.is_quantised,
        "split_operands": target.splits_operands and not options.is_quantised,
        "lift_scales": DType.INT8 in target.operand_types,
        "lower_int8_gemms": DType.INT8 in target.operand_types,
        "requantize": DType.INT8 in target.operand_types,
        "pad_with_zeros": DType.INT8 in target.copy_alignment,
        "use_fp8": DType.FLOAT8 in target.operand_types,
        "use_fp8_cache": options.cache_type is DType.FLOAT8,
        "quantize": options.is_calibrated,
        "fold_rounding": options.is_calibrated,
        "keep_quantised_weights": target.unpacks_weights,
        "quantize_weights": target.unpacks_weights,
        "copy_biases": bool(target.bias_rows),
        "fuse_attention": target.has_attention,
        "mark_cuts": bool(options.fusion.rules or options.fusion.boundaries),
        "choose_algorithms": bool(target.rates) or any(rule.algorithm for rule in options.tiling),
        "isolate_contractions": not target.fuses_into_anchors,
        "compose_functions": bool(target.composed_functions),
    }
    return [(name, run) for name, run in passes if wanted.get(name, True) and name not in options.disabled_passes]


def _everywhere(run: Callable[[Graph], Graph], graph: Graph) -> Graph:
    loops = tuple(replace(loop, body=_everywhere(run, loop.body)) for loop in graph.loops)
    return run(replace(graph, loops=loops) if loops else graph)


def _optimise(graph: Graph, target: Target, options: TargetOptions, dump: Dump) -> Graph:
    optimised = _run_passes(graph, tensor_passes(target, options), dump)
    if has_wide_heads_in_float32(optimised, target):
        return _run_passes(graph, tensor_passes(target, options, takes_wide_heads=False), dump)
    return optimised


def _run_passes(graph: Graph, passes: list[tuple[str, Callable[[Graph], Graph]]], dump: Dump) -> Graph:
    dump.after("imported", "tensor", partial(format_graph, graph))
    verified: set[Node] = set()
    for name, run in passes:
        graph = _everywhere(run, graph)
        dump.after(name, "tensor", partial(format_graph, graph))
        try:
            verify_graph(graph, verified)
        except VerifierError as error:
            raise VerifierError(f"internal error after the pass {name}: {error}") from None
        verified = {node for each in graph.nested() for node in each.nodes}
    return graph


def _form_groups(graph: Graph, target: Target, options: TargetOptions, dump: Dump) -> TileGraph:
    graph = _optimise(graph, target, options, dump)
    if graph.loops and target.steering and options.stitch != "off":
        graph = hand_loops_to_device(graph)
        dump.after("hand_loops_to_device", "tensor", partial(format_graph, graph))
        verify_graph(graph, set())
    tiles = fuse_with_loops(graph, lambda each: fuse(each, fuses_in_depth(options.fusion), target))
    dump.after("fuse", "tile", partial(format_tile_graph, tiles))
    tiles = share_programs(tiles)
    dump.after("share_programs", "tile", partial(format_tile_graph, tiles))
    tiles = add_checks(tiles, options.precision_of)
    dump.after("add_checks", "tile", partial(format_tile_graph, tiles))
    return tiles


def bound_options(graph: Graph, target: Target, options: TargetOptions) -> TargetOptions:
    is_paged = any(isinstance(node, PagedAttention) for node in graph.nodes)
    if is_paged or obstacle_to_evaluation(graph):
        options = replace(options, samples=())  # fp8 and int4 do without, and the other settings are refused below.
    if is_paged:
        if not (target.has_ragged_axes and target.aliases_stores):
            raise BuildError(
                f"{target.name} has no paged KV cache, which `task: generate` needs; the other targets have"
            )
        if options.needs_samples:
            raise BuildError(
                "`task: generate` takes no `precision: int8`, `cosine` or `agreement`; try `weights: int8`"
            )
    if options.weight_format and not target.unpacks_weights:
        raise BuildError(f"{target.name} has no kernels for `weights: {options.weight_format}`; the other targets have")
    if options.cache_type and DType.FLOAT8 not in target.operand_types:
        raise BuildError(f"{target.name} cannot convert fp8, which `kv_cache: fp8` needs; cuda:sm_89 and later can")
    if options.asks_for_fp8 and DType.FLOAT8 not in target.operand_types:
        raise BuildError(
            f"{target.name} has no fp8 tensor cores, which `precision: fp8` needs; cuda:sm_89 and later have"
        )
    if options.is_calibrated:
        if DType.INT8 not in target.operand_types:
            raise BuildError(
                f"{target.name} has no integer kernels, so it cannot take `precision: int8`; the CPU and CUDA can"
            )
        require_evaluable(graph, "precision: int8")
    if options.checks_accuracy:
        require_evaluable(graph, accuracy.key_of(options))
    if graph.feedback and options.pins_ranges:
        _optimise(graph, target, options.with_state_as_inputs(), Dump(None, ""))  # It measures the ranges.
    return bind_rules(graph, target, options, lambda others: _form_groups(graph, target, others, Dump(None, "")))


def lower_to_tiles(graph: Graph, target: Target, options: TargetOptions, dump: Dump) -> TileGraph:
    persistent = target.as_persistent() if options.stitch == "persistent" and target.persistence else None
    options = bound_options(graph, target, options)
    groups = _form_groups(graph, target, options, dump)
    tuned = options.tuned if target.takes_winners(options.stitch) else None
    choose = partial(choose_schedules, groups, rules=options.tiling, tuned=tuned, refused=options.refused)
    tiles = with_typical_schedules(choose(target), choose(persistent)) if persistent else choose(target)
    if options.checks_accuracy:
        asked = options.with_state_as_inputs()
        exact = replace(asked, precision=DType.FLOAT32, precision_rules=(), weight_format=None)
        layered = replace(asked, disabled_passes=asked.disabled_passes | {"fold_rounding"})
        optimised = partial(_optimise, graph, target, dump=Dump(None, ""))
        lowered = optimised(asked) if graph.feedback else tiles.source
        accuracy.check_accuracy(lowered, optimised(exact), partial(optimised, layered), options)
    dump.after("choose_schedules", "tile", partial(format_tile_graph, tiles))
    tiles = fuse_breadth(tiles, lambda group: options.fusion.allows("breadth", group.origins))
    dump.after("fuse_breadth", "tile", partial(format_tile_graph, tiles))
    verify_tile_graph(tiles, target.memory)
    return tiles


def lower(graph: Graph, target: Target, options: TargetOptions, dump: Dump) -> Lowered:
    tiles = lower_to_tiles(graph, target, options, dump)
    for message in idle_settings(tiles.source, options):
        logging.getLogger("buildsys").warning("warning: %s", message)
    return lower_tiles(tiles, target, options, dump)


def lower_tiles(tiles: TileGraph, target: Target, options: TargetOptions, dump: Dump) -> Lowered:
    persistence = target.persistence if options.stitch == "persistent" else None
    kernels = lower_kernels(tiles, target, persistence)
    dump.after("lower_kernels", "block", partial(format_kernels, kernels.values()))
    plan, reuse = list_launches(tiles, kernels), "reuse_memory" not in options.disabled_passes
    schedules = {kernel_name(group, each.schedule): each.schedule for group in tiles.groups for each in group.variants}
    if target.chaining and "chain_launches" not in options.disabled_passes:
        plan, kernels = chain_launches(plan, tiles, kernels, schedules, target.chaining, options.fusion)
    if persistence:
        plan = plan_roomy_arena(plan, reuse, options.workspace)
    else:
        # Tensors that follow each other in place live as long as all together, which may pack worse.
        in_place = store_in_place(plan, tiles.groups, kernels) if reuse else plan
        plans = [plan, in_place] if any(each.in_place_of is not None for each in in_place.buffers) else [plan]
        plan = least_arena(plan_arena(each, reuse) for each in plans)
    if "parallel_branches" in options.disabled_passes:
        plan = in_one_line(plan)
    dump.after("plan_arena", "execute", partial(format_plan, plan))
    verify_plan(plan)
    lowered = Lowered(plan, kernels, schedules, tiles, plan)
    if persistence:
        posts = options.disabled_passes.isdisjoint(("post_results", "parallel_branches"))
        plan, kernels, posted = stitch_persistent(plan, tiles.groups, kernels, schedules, persistence, posts)
        lowered = replace(lowered, posted=posted)
        dump.after("stitch_persistent", "execute", partial(format_plan, plan))
    if target.steering and any(loop.copies for loop in plan.loops):
        plan, kernels = steer_loops(plan, kernels, target.steering)
        dump.after("steer_loops", "execute", partial(format_plan, plan))
    called = {call.kernel for launch in plan.launches for call in launch.calls}
    kernels = {name: each for name, each in kernels.items() if name in called or each.is_stitched}
    verify_launches(plan, kernels, target.memory)
    return replace(lowered, plan=plan, kernels=kernels)
