"""The warp-specialised GEMM for Hopper: its legal schedules, and the constants of templates/cuda/warpgroup_gemm.cu.j2.

A program's axes `row`, `column` and `depth` are M, N and K, and its operands `left` and `right` are A and B.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product

from buildsys.ir import tile
from buildsys.ir.block import Ability, Dispatch, Kernel
from buildsys.ir.symbolic import Index, Symbol, bounds, ceil_divide, coordinate, maximum, minimum
from buildsys.ir.target import TakesGates, TileRequest, TilingError, choose
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.fetches import (
    TABLE_LANES,
    epilogue_loads,
    lower_epilogue,
    pieces_ahead,
    table_loads,
    varies_by_row,
)
from buildsys.passes.block.kernel import make_kernel, reports_errors, tile_grid
from buildsys.targets.cuda.chips import WARP, WARPGROUP, Chip, Feature, register_limit
from buildsys.targets.cuda.gemm_cost import Facts, Work, keeps_weights, microseconds
from buildsys.targets.cuda.gemm_shape import BOX_COLUMNS, BOX_ROWS, WGMMA_ROWS, GemmShape
from buildsys.targets.cuda.generic import small_constants
from buildsys.targets.cuda.operands import (
    as_matrix,
    as_patches,
    can_step_by,
    has_wide_indices,
    is_light,
    most_pairs,
    operand_hooks,
    padded_depth,
    plan_operand,
    result_operand,
    rounding_of,
    slab_width,
)
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.tiles import (
    band_of,
    ceiling,
    check_inner,
    extents_at,
    not_wasteful,
    per_program,
    tensor_core_refusal,
)

_ROWS = (64, 128, 256)
_SHORT_ROWS = 32
_STREAMED_BYTES = 2 << 20  # A model whose matrices are this large is too large to stay in L2 from run to run.
_USUAL_COLUMNS = (16, 32, 48, 64, 96, 128, 192, 256)
# A tile's K, by the bytes of an element.
_DEPTHS = {
    4: (8, 16, 32, 64, 96, 128),
    2: (16, 32, 64, 128, 192, 256),
    1: (32, 64, 128, 192, 256, 384, 512),
}
_SPLITS = (1, 2, 3, 4, 6, 8)
_MOST_STAGES = 16
_FEWEST_KEEPING_STAGES = 4  # of a pipeline that keeps B in its stages
_MOST_ACCUMULATORS = 192  # registers of one thread


@dataclass(frozen=True, kw_only=True)
class _Record(CudaRecord):
    first_step: Index  # of this block's share of K, over the symbol `rank`
    steps: Index
    picks: str | None  # of a grouped GEMM
    rounding: str | None  # the operation by which a TMA store's results become bytes
    producer_registers: int  # for `setmaxnreg`; 0 if it is not used
    consumer_registers: int


@dataclass(frozen=True)
class WarpgroupGemm(TakesGates):
    chip: Chip
    name: str = "warpgroup_gemm"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        return tensor_core_refusal(program)

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        size = program.operand_type.bytes
        inner = {"m": (WGMMA_ROWS,), "n": (request.n or 64,), "k": (32 // size,)}
        check_inner(request, inner, f"one wgmma is 64 x n x {32 // size}")
        choose(
            "buffers", request.buffers, range(1, _MOST_STAGES + 1), (), f"a pipeline has up to {_MOST_STAGES} stages"
        )
        rows, columns = (
            not_wasteful(_ROWS, program.extent("row")),
            not_wasteful(_USUAL_COLUMNS, program.extent("column")),
        )
        depths, usual = [each for each in _DEPTHS[size] if can_step_by(program, each)], _usual_depth(program)
        # A longer K step saves barrier waits. That pays for a small tile, or one whose filter taps are 64 bytes each.
        deeper = {128: 2 * usual, 64: 3 * usual}.get(usual * size, 0)
        usual_depths = [usual, *[deeper] * (deeper in depths and bounds(_steps(program, deeper))[0] > 1)]
        tiles = product(
            choose("m", request.m, _ROWS, rows, f"a tile has one of {_ROWS} rows"),
            choose("n", request.n, range(16, 257, 16), columns, "a tile's N is a multiple of 16, up to 256"),
            choose("k", request.k, depths, usual_depths, f"a tile's K is one of {tuple(depths)}"),
        )
        sized = (_for_program(GemmShape(*sizes), program) for sizes in tiles)
        shapes = [shape for each in sized for shape in self._shapes(program, each, request)]
        shapes += _short_shapes(program, shapes, self.chip) if request == TileRequest() else []
        fitting = [shape for shape in shapes if shape.shared_bytes <= self.chip.shared_limit()]
        if shapes and not fitting:
            least = min(shapes, key=lambda shape: shape.shared_bytes)
            raise TilingError(
                f"{least.stages} buffers of {least.stage_bytes} bytes overfill the {self.chip.shared_limit()} of "
                f"shared memory; at most {least.stages_within(self.chip.shared_limit())} fit"
            )
        if not shapes:
            most = (
                2 * WARPGROUP * (_MOST_ACCUMULATORS if _facts(program).is_light and not _facts(program).fills else 96)
            )
            raise TilingError(f"a tile of that m and n has more accumulators than the {most} that registers hold")
        return [shape.schedule(self.name) for shape in fitting]

    def _shapes(self, program: Program, tile: GemmShape, request: TileRequest) -> Iterator[GemmShape]:
        """Every combination of options, for one tile size, that fits in the registers."""
        facts, least_steps, most_steps = _facts(program), *bounds(_steps(program, tile.depth))
        splits = [
            each for each in _SPLITS if each == 1 or (2 * each <= least_steps and tile.rows * tile.columns <= 8192)
        ]
        consumers = 1 if tile.rows == WGMMA_ROWS else 2
        shapes = [replace(tile, consumers=consumers, split=split) for split in splits]
        can_multicast = not facts.fills and tile.columns % 64 == 0 and bounds(program.extent("row"))[1] > tile.rows
        for multicast in (1, 2) if can_multicast else (1,):
            persistent = replace(tile, consumers=2, persistent=1, multicast=multicast)
            shapes += [replace(persistent, alternate=1)] * (tile.rows <= 128) + [persistent] * (tile.rows >= 128)
        shapes += [storing for shape in shapes if _can_store_by_tma(program, storing := replace(shape, posts=1))]
        for shape in (each for each in shapes if each.cluster == 1 or self.chip.has(Feature.CLUSTERS)):
            is_small = not shape.persistent and shape.rows * shape.columns <= 8192
            if request.k is None and shape.depth_bytes > 192 and not is_small:
                continue
            free_registers = _consumer_registers(shape, facts, 1) - facts.working_registers
            if shape.accumulators > min(_MOST_ACCUMULATORS, free_registers):
                continue
            # With half of an SM's shared memory the next kernel's block can start early; with all, it has more stages.
            needed = _MOST_STAGES if shape.persistent else min(_MOST_STAGES, ceiling(most_steps, shape.split))
            whole, half = (min(needed, shape.stages_within(self.chip.shared_limit(blocks))) for blocks in (1, 2))
            usual = [max(1, whole), *([half] if not shape.persistent and 3 <= half < whole else [])]
            # With a multiple of the K steps as stages, each stage always holds the same tile of B.
            keeping = replace(shape, stages=whole // most_steps * most_steps)
            if keeping.stages >= _FEWEST_KEEPING_STAGES and self._keeps_weights(program, keeping):
                usual = [keeping.stages]
            yield from (replace(shape, stages=stages) for stages in ([request.buffers] if request.buffers else usual))

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        time = microseconds(self.chip, work_of(program, sizes), shape_of(program, schedule).as_fp16())
        # A hook has to gather each weight from tiles that are in the order of `mixed_gemm`'s threads.
        return time * (4 if program.weight_format and program.weight_format.layout == "tiles" else 1)

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        shape, facts = shape_of(program, schedule), _facts(program)
        pairs = _pairs(program, shape)
        left = plan_operand(program, "left", shape.rows, shape.depth)
        right = plan_operand(program, "right", shape.columns, shape.depth, pairs, shape.multicast)
        right = replace(right, may_stream=_may_stream_weights(program, shape))
        by_tma = [each for each in (left, right) if each.map]

        # How the epilogue is divided: see epilogue.cu.j2.
        lanes, sharers, pieces = 2 * pairs, 2 * shape.row_blocks, shape.accumulators // (2 * pairs)
        if shape.split > 1:
            sharers, pieces = 1, ceiling(shape.fragments_per_block(lanes), shape.epilogue_threads // WARP)
        result, staged, rounding = None, None, None
        if shape.tma_store:
            result, store = result_operand(program, BOX_ROWS, BOX_COLUMNS), program.regions["store"].stores[0]
            rounding = rounding_of(store)
            staged = store.value.children[0] if rounding else store.value
        tabled = table_loads(program) if shape.split == 1 and lanes >= TABLE_LANES else []
        fetches, epilogue = lower_epilogue(program, lanes, tabled, staged)
        blocks_per_sm = self._blocks_per_sm(shape, facts)
        spare = _consumer_registers(shape, facts, blocks_per_sm) - shape.accumulators - facts.working_registers

        band = band_of(program, schedule, shape.element_bytes * facts.has_weights)
        grid = tile_grid(program, {"row": shape.rows * shape.multicast, "column": shape.columns}, band)
        steps, rank = _steps(program, shape.depth), coordinate("rank", shape.cluster)
        part: Index = rank if shape.split > 1 else 0
        first_step = part * steps // shape.split
        constants = {
            "BLOCKS_PER_SM": blocks_per_sm,
            "PRODUCER_THREADS": WARPGROUP if facts.fills else 1,
            "FULL_ARRIVALS": WARPGROUP * facts.fills + bool(by_tma),
            "CONSUMERS": shape.consumers,
            "TILE_THREADS": shape.tile_threads,
            "PING_PONG": bool(shape.alternate),
            "PERSISTENT": bool(shape.persistent),
            "SPLIT_K": shape.split,
            "MULTICAST": shape.multicast,
            "CLUSTER": shape.cluster,
            "TMA_STORE": shape.tma_store,
            "KEEPS_WEIGHTS": band is None and self._keeps_weights(program, shape),
            "ROWS": shape.rows,
            "COLUMNS": shape.columns,
            "DEPTH": shape.depth,
            "ROW_BLOCKS": shape.row_blocks,
            "DEPTH_BYTES": shape.depth_bytes,
            "SPAN": left.span,
            "STAGES": shape.stages,
            "REFILLS": bool(shape.persistent) or ceiling(bounds(steps)[1], shape.split) > shape.stages,
            "LEFT_BYTES": shape.left_bytes,
            "TMA_BYTES": sum(each.bytes for each in by_tma),
            "STAGE_BYTES": shape.stage_bytes,
            "PAIRS": pairs,
            "LANES": lanes,
            "PIECES": pieces,
            "SHARERS": sharers,
            "AHEAD": pieces_ahead(fetches, spare, pieces, sharers),
            "ROW_RESIDUE": program.extent("row") % (shape.rows * shape.multicast) != 0,
            "COLUMN_RESIDUE": program.extent("column") % shape.columns != 0,
        }
        if shape.rows < WGMMA_ROWS:
            constants["EPILOGUE_THREADS"] = shape.epilogue_threads
        if shape.rows <= WGMMA_ROWS and not shape.persistent and right.may_stream and _is_plain(program):
            # The next kernel's blocks may start loading at once, unless they would slow this one's many K steps.
            constants["STARTS_LATER_AT_ONCE"] = not constants["REFILLS"] or (shape.split == 1 and facts.gates == 1)
        abilities = Ability.NEVER_SPILLS if facts.is_light and not facts.fills else Ability.NONE
        # Before a TMA store, pieces beyond the edge are computed and checked too, from loads that are clamped.
        if not (result and (constants["ROW_RESIDUE"] or constants["COLUMN_RESIDUE"]) and reports_errors(program)):
            abilities |= Ability.STORES_IN_PLACE
        record = _Record(
            "cuda/warpgroup_gemm.cu.j2",
            abilities=abilities,
            constants=constants,
            shared=shape.layout,
            grid=grid._replace(row=grid.row + (rank * shape.rows if shape.multicast > 1 else 0)),
            operands=[left, right],
            fetches=fetches,
            small_constants=() if shape.persistent else small_constants(program),
            result=result,
            rounding=rounding,
            is_fp8=program.is_fp8,
            first_step=first_step,
            picks=f"tensor{program.pick.parameter}" if program.pick else None,
            steps=(part + 1) * steps // shape.split - first_step,
            producer_registers=_producer_registers(facts) if shape.uses_setmaxnreg else 0,
            consumer_registers=_consumer_registers(shape, facts, 1),
        )
        clusters = minimum(grid.tasks, self.chip.sm_count // shape.cluster) if shape.persistent else grid.tasks
        maps = tuple(each.map for each in (*by_tma, result) if each and each.map)
        dispatch = Dispatch(
            clusters * shape.cluster, shape.threads(facts.fills), shape.shared_bytes, shape.cluster, maps
        )
        functions = [*operand_hooks(program, (left, right)), *epilogue]
        return make_kernel(program, schedule, name, record, functions, dispatch)

    def _keeps_weights(self, program: Program, shape: GemmShape) -> bool:
        """Whether B can stay in the stages at every shape, which requires that only M is dynamic."""
        steps = _steps(program, shape.depth)
        if not isinstance(steps, int) or not all(isinstance(program.extent(each), int) for each in ("batch", "column")):
            return False
        return keeps_weights(self.chip, work_of(program, {each: each.high for each in program.sizes}), shape, steps)

    def _blocks_per_sm(self, shape: GemmShape, facts: Facts) -> int:
        enough = _consumer_registers(shape, facts, 2) >= shape.accumulators + facts.working_registers + 8
        return 2 if enough and not shape.persistent and shape.shared_bytes <= self.chip.shared_limit(2) else 1


def _short_shapes(program: Program, shapes: list[GemmShape], chip: Chip) -> list[GemmShape]:
    """For the few rows of a decoding step. TMA is slow to fill a tile with zeros, which also take the weights' room."""
    found: list[GemmShape] = []
    if not _is_plain(program):
        return []
    for shape in (x for x in shapes if x.rows == WGMMA_ROWS and x.columns >= _SHORT_ROWS and not x.persistent):
        short, steps = replace(shape, rows=_SHORT_ROWS), ceiling(bounds(_steps(program, shape.depth))[1], shape.split)
        # The next kernel's blocks need room to start in: half of each SM's shared memory, or else half of the SMs.
        blocks = ceiling(bounds(program.extent("column"))[1], shape.columns)
        leaves_half = shape.split == 1 and 2 * blocks <= chip.sm_count
        stages = min(_MOST_STAGES, steps, short.stages_within(chip.shared_limit(1 if leaves_half else 2)))
        if stages >= min(steps, 3) and _may_stream_weights(program, short):
            found.append(replace(short, stages=stages))
    return list(dict.fromkeys(found))


def _is_plain(program: Program) -> bool:
    """As a decoder's GEMMs are."""
    facts = _facts(program)
    return not (facts.fills or facts.gathers_patches or facts.tables or program.pick)


def _may_stream_weights(program: Program, shape: GemmShape) -> bool:
    """Whether they are large, and at some shape one tile has all the rows, so that each weight is read once."""
    facts, columns, depth = _facts(program), *(bounds(program.extent(axis))[1] for axis in ("column", "depth"))
    is_large = facts.has_weights and columns * depth * shape.element_bytes >= _STREAMED_BYTES
    return is_large and facts.gates <= 2 and shape.multicast == 1 and bounds(program.extent("row"))[0] <= shape.rows


def shape_of(program: Program, schedule: Schedule) -> GemmShape:
    return _for_program(GemmShape.of(schedule), program)


def work_of(program: Program, sizes: Mapping[Symbol, int]) -> Work:
    """With K counted in fp16 elements, like `GemmShape.as_fp16`."""
    batch, rows, columns, depth = map(extents_at(program, sizes), ("batch", "row", "column", "depth"))
    return Work(batch, rows, columns, ceiling(depth * program.operand_type.bytes, 2), _facts(program))


@per_program
def _facts(program: Program) -> Facts:
    region, right = program.regions["store"], as_matrix(program, "right")
    streams = [each.type for each in epilogue_loads(program) if varies_by_row(program, each)]
    streams += [program.parameters[store.parameter].dtype for store in region.stores]
    tables = len(table_loads(program))
    weights = {"erf": 7, "exp": 3, "tanh": 2, "div": 2}
    return Facts(
        filled_left=not (as_matrix(program, "left") or as_patches(program)),
        filled_right=not right,
        gathers_patches=bool(as_patches(program)),
        has_weights=right is not None and program.parameters[right.parameter].constant,
        is_light=is_light(program, "store"),
        can_store_by_tma=result_operand(program, BOX_ROWS, BOX_COLUMNS) is not None,
        working_registers=(40 if is_light(program, "store") else 100) + 16 * has_wide_indices(program) + 8 * tables,
        epilogue_operations=sum(weights.get(o.operation, 1) for o in region.operations if isinstance(o, tile.Apply)),
        epilogue_reads_rows=len(streams) > len(region.stores),
        epilogue_bytes=sum(dtype.bytes for dtype in streams),
        stores_int8=all(program.parameters[store.parameter].dtype.bytes == 1 for store in region.stores),
        tables=tables,
        gates=program.gates,
    )


def _for_program(shape: GemmShape, program: Program) -> GemmShape:
    facts = _facts(program)
    result_bytes = 1 if facts.stores_int8 else 2
    return replace(shape, element_bytes=program.operand_type.bytes, result_bytes=result_bytes, tables=facts.tables)


def _pairs(program: Program, shape: GemmShape) -> int:
    """Adjacent pairs of columns for each thread. A 16-byte store takes four of fp16, or eight of int8.

    Eight also keep the writes to a staging buffer free of bank conflicts.
    """
    return most_pairs(program, shape.columns // shape.multicast, 8 if shape.tma_store or shape.result_bytes == 1 else 4)


def _can_store_by_tma(program: Program, shape: GemmShape) -> bool:
    """A TMA store pays only if the block has further tiles to overlap it with. Boxes must fill one at a time."""
    fits = shape.persistent and shape.columns % BOX_COLUMNS == 0 and _facts(program).can_store_by_tma
    return bool(fits) and _pairs(program, shape) >= (4 if shape.row_blocks == 1 and shape.result_bytes == 2 else 8)


def _usual_depth(program: Program) -> int:
    """The tile's K, of 128, 64 or 32 bytes, that wastes least on padding and on the fixed cost of each step."""
    patches = as_patches(program)
    run = patches.window.channels if patches else bounds(program.extent("depth"))[1]
    least = 32 // program.operand_type.bytes
    depths = (each for each in (4 * least, 2 * least, least) if can_step_by(program, each))
    return min(depths, key=lambda depth: ceiling(run, depth) * (depth + least))


def _steps(program: Program, depth: int) -> Index:
    return maximum(1, ceil_divide(padded_depth(program, slab_width(depth, program.operand_type.bytes)), depth))


def _producer_registers(facts: Facts) -> int:
    """Issuing TMA loads takes few. Computing an operand's tile takes more."""
    return 104 if facts.fills else 40


def _consumer_registers(shape: GemmShape, facts: Facts, blocks_per_sm: int) -> int:
    even_share = register_limit(shape.threads(facts.fills), blocks_per_sm)
    return even_share + (even_share - _producer_registers(facts)) // 2 if shape.uses_setmaxnreg else even_share
