"""The record of attention on Hopper's tensor cores."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.symbolic import Index, Symbol, bounds
from buildsys.ir.target import TileRequest, TilingError
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel
from buildsys.targets.cuda.chips import KIB, Chip
from buildsys.targets.cuda.fetches import lower_with_fetches, score_biases, varies_by_row
from buildsys.targets.cuda.operands import has_wide_indices, is_light, operand_hooks, plan_operand, slab_width
from buildsys.targets.cuda.tiles import NARROW, ceiling, check_inner, choose, extents_at, grid, not_wasteful

_DEEPEST_HEAD = 256
_MULTIPLES_OF_16 = range(16, 257, 16)
_MOST_REGISTERS = 240


@dataclass(frozen=True)
class WarpgroupAttention:
    """A tiling rule's m counts queries, n columns of the result, and k keys."""

    chip: Chip
    name: str = "warpgroup_attention"
    kind: Kind = "attention"

    def refusal(self, program: Program) -> str | None:
        if program.operand_type not in NARROW:
            return f"tensor cores do not multiply {program.operand_type}"
        if bounds(program.extent("depth"))[1] > _DEEPEST_HEAD:
            return f"its heads may be deeper than {_DEEPEST_HEAD}"
        return None

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        check_inner(request, {"m": (64,), "n": (request.n or 64,), "k": (16,)}, "one product is 64 x n x 16")
        depth, most_keys = _padded(program.extent("depth")), bounds(program.extent("key"))[1]
        even_shares = {_padded(ceiling(most_keys, steps)) for steps in (1, 2, 3)}
        usual_keys = not_wasteful(sorted({32, 64, 128} | {k for k in even_shares if k <= 256}), program.extent("key"))
        usual_columns = [min(128, _padded(program.extent("column")))]
        schedules, needs = [], []
        for rows, columns, keys in product(
            choose(
                "m", request.m, (64, 128), not_wasteful((64, 128), program.extent("row")), "a tile has 64 or 128 rows"
            ),
            choose("n", request.n, _MULTIPLES_OF_16, usual_columns, "columns come in sixteens, up to 256"),
            choose("k", request.k, _MULTIPLES_OF_16, usual_keys, "keys come in sixteens, up to 256"),
        ):
            usual_stages = [min(2, max(1, ceiling(most_keys, keys)))]
            for stages in choose("buffers", request.buffers, range(1, 9), usual_stages, "there are 1 to 8 buffers"):
                shared = _barriers_at(rows, columns, keys, depth, stages) + 8 + 16 * stages
                registers = _registers(program, columns, keys)
                needs.append((shared, registers))
                if shared <= self.chip.shared_limit() and registers <= _MOST_REGISTERS:
                    tile = {"row": rows, "column": columns, "key": keys, "depth": depth}
                    schedules.append(Schedule(self.name, tile, {"stages": stages}, {"shared": shared}))
        if not schedules:
            shared, registers = min(needs)
            raise TilingError(
                f"the tile needs {shared} bytes of shared memory and {registers} registers a thread, "
                f"and a block has {self.chip.shared_limit()} and {_MOST_REGISTERS}"
            )
        return schedules

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        rows, columns, keys, depth = (schedule.tile[axis] for axis in ("row", "column", "key", "depth"))
        extent = extents_at(program, sizes)
        tasks = extent("batch") * ceiling(extent("row"), rows) * ceiling(extent("column"), columns)
        steps, on_core = ceiling(extent("key"), keys), ceiling(tasks, self.chip.cores)
        multiplying = rows * keys * (depth + columns) / self.chip.products_per_cycle
        weighing = rows * (keys / 14 + columns / 64)
        loading = 2 * (rows * depth + steps * keys * (depth + columns)) / 28
        alone = 2000 + steps * (300 + multiplying + 1.4 * weighing)
        together = max(steps * (weighing + 0.4 * multiplying), loading)
        cycles = max(ceiling(on_core, self._blocks_per_core(program, schedule)) * alone, on_core * together + 1500)
        return 1 + (cycles + 0.1 * on_core * (together + alone / 4)) / self.chip.cycles_per_microsecond

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        rows, columns, keys, depth = (schedule.tile[axis] for axis in ("row", "column", "key", "depth"))
        stages = schedule.options["stages"]
        shapes = {"query": (rows, depth), "key": (keys, depth), "value": (keys, columns)}
        operands = [plan_operand(program, region, *shape) for region, shape in shapes.items()]
        lanes, score_lanes = 8 if columns % 32 == 0 else 2, 2 if program.extent("key") % 2 == 0 else 1
        ahead = score_biases(program)
        fetch_lanes = [score_lanes if varies_by_row(program, each) else 1 for each in ahead]
        biases, score_functions = lower_with_fetches(program, "score", score_lanes, ahead, fetch_lanes)
        tasks, corner = grid(program, rows, columns)
        constants = {
            "THREADS": 2 * rows,
            "BLOCKS_PER_CORE": self._blocks_per_core(program, schedule),
            "ROWS": rows,
            "COLUMNS": columns,
            "KEYS": keys,
            "DEPTH": depth,
            "STAGES": stages,
            "DEPTH_SPAN": 2 * slab_width(depth),
            "COLUMN_SPAN": 2 * slab_width(columns),
            **{f"{each.name.upper()}_BYTES": each.bytes for each in operands},
            "STAGE_BYTES": _stage_bytes(columns, keys, depth),
            "VALUES_AT": _aligned(2 * keys * depth),
            "BARRIERS_AT": _barriers_at(rows, columns, keys, depth, stages),
            "LANES": lanes,
            "SCORE_LANES": score_lanes,
            "RAGGED_KEYS": program.extent("key") % keys != 0,
            "NAN_IS_ZERO": program.nan_rows_are_zero,
        }
        values = {
            "constants": constants,
            "operand_type": program.operand_type,
            "operands": operands,
            **{each.name: each for each in operands},
            "biases": biases,
            "corner": corner,
            "keys_seen": program.extent("key"),
            "counts_registers": all(each.map for each in operands) and _is_light(program),
        }
        functions = [*operand_hooks(program, operands), *score_functions, lower_hook(program, "store", lanes)]
        maps = tuple(each.map for each in operands if each.map)
        dispatch = Dispatch(tasks, 2 * rows, schedule.footprint["shared"], 1, maps)
        return make_kernel(program, name, "cuda/warpgroup_attention.cu.jinja", functions, dispatch, values)

    def _blocks_per_core(self, program: Program, schedule: Schedule) -> int:
        registers = _registers(program, schedule.tile["column"], schedule.tile["key"])
        return self.chip.blocks_per_core(2 * schedule.tile["row"], registers, schedule.footprint["shared"])


def _padded(extent: Index) -> int:
    return 16 * max(1, ceiling(bounds(extent)[1], 16))


def _aligned(size: int) -> int:
    return ceiling(size, KIB) * KIB


def _stage_bytes(columns: int, keys: int, depth: int) -> int:
    return _aligned(2 * keys * depth) + _aligned(2 * keys * columns)


def _barriers_at(rows: int, columns: int, keys: int, depth: int, stages: int) -> int:
    return 2 * rows * depth + stages * _stage_bytes(columns, keys, depth)


def _is_light(program: Program) -> bool:
    return is_light(program, "score") and is_light(program, "store")


def _registers(program: Program, columns: int, keys: int) -> int:
    biases = sum(keys // 2 if varies_by_row(program, each) else 8 for each in score_biases(program))
    return (
        keys // 2
        + keys // 8
        + columns // 2
        + biases
        + (40 if _is_light(program) else 72)
        + 8 * has_wide_indices(program)
    )
