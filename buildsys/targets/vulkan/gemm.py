"""The GEMM's schedules. Each gives a module that multiplies by FMA, and in fp16 one on cooperative matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from buildsys.ir.block import Dispatch, Kernel, Layout
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Symbol, evaluate
from buildsys.ir.target import TakesGates, TileRequest, TilingError, choose
from buildsys.ir.tile import Program, Schedule
from buildsys.passes.block.hooks import lower_hook
from buildsys.passes.block.kernel import make_kernel, tile_grid
from buildsys.targets.portable import TILE_K, PortableGemm
from buildsys.targets.vulkan.record import (
    BYTES_PER_MICROSECOND,
    LANES,
    LAUNCH_MICROSECONDS,
    SHARED_BYTES,
    InSpirv,
    VulkanRecord,
    epilogue,
    preferring,
)

_SIDES = (64, 128)
_KS = (16, 32, 64)
_SHALLOW_K = 32
# In fp16: the rows, columns and K of more tiles. Small ones are deep, since each K step waits for memory once. Sides of
# 48 and 96 fill the last wave of SMs where powers of two do not.
_HALF_TILES = (
    *((rows, columns, 64) for rows in (64, 96, 128) for columns in (64, 96, 128)),
    *((128, 32, 64), (64, 96, 128), (64, 48, 128), (64, 32, 128), (32, 96, 128), (32, 64, 128), (32, 32, 128)),
    *((32, 32, 256), (16, 64, 128), (16, 32, 256)),
)
# Fitted to 460 timings of GEMMs in three model families on an H200, with a median error of 5%; of 5% to 9% on a family
# left out. All are per microsecond. A workgroup that shares its SM adds only part of its own time to the other's.
_THREAD_BYTES, _SM_BYTES, _THREAD_RESULTS = 440, 66e3, 35
_SHARING_BYTES, _SHARING_RESULTS = 175e3, 6.8e3
_L2_BYTES = 13e6


@dataclass(frozen=True)
class _Cooperative:
    rows: int
    columns: int
    depth: int
    stages: int

    @staticmethod
    def of(schedule: Schedule) -> _Cooperative:
        (rows, columns, _), options = schedule.tile.values(), schedule.options
        return _Cooperative(rows, columns, options["cooperative_depth"], options["buffers"])

    @property
    def area(self) -> int:
        return self.rows * self.columns

    @property
    def slices(self) -> int:
        return 1 if self.depth < 128 else 4 if self.area <= 1024 else 2

    @property
    def threads(self) -> int:
        return 128 if self.slices == 1 else 256

    @property
    def warps_n(self) -> int:
        return 1 if self.columns % 32 else self.threads // self.slices // 64

    @property
    def workgroups_per_sm(self) -> int:
        """As the timings on NVIDIA's driver show. Vulkan has no launch bounds by which to ask for more."""
        return 1 if self.slices > 1 and self.area > 2048 else 2

    @property
    def operand_bytes(self) -> int:
        return self.stages * (self.rows + self.columns) * (2 * self.depth + 16)

    def staging_bytes(self, rows: int) -> int:
        return self.slices * rows * (4 * self.columns + 32)

    @property
    def staged_rows(self) -> int:
        """Each thread holds what the epilogue fetches for at most 32 results."""
        room, most = max(self.operand_bytes, 24 << 10), min(self.rows, 32 * self.threads // self.columns)
        fitting = (x for x in (64, 48, 32) if self.rows % x == 0 and x <= most and self.staging_bytes(x) <= room)
        return next(fitting, 16)

    @property
    def shared_bytes(self) -> int:
        return max(self.operand_bytes, self.staging_bytes(self.staged_rows))


class VulkanGemm(InSpirv, PortableGemm, TakesGates):
    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        for key, size in request.inner.items():
            choose(f"the inner {key}", size, (16,), (), "a cooperative matrix is 16 x 16")
        choose("k", request.k, _KS, (), f"a tile's K is one of {_KS}")
        tile_k, buffers = request.k or TILE_K, request.buffers or 1
        takes_half_tiles = program.operand_type is DType.FLOAT16 and not request.k and not request.buffers
        in_half = [
            self.schedule(rows, columns, tile_k, buffers=1, cooperative_depth=depth)
            for rows, columns, depth in _HALF_TILES
            if takes_half_tiles and request.m in (None, rows) and request.n in (None, columns)
        ]
        if in_half and not {request.m, request.n} <= {None, *_SIDES}:
            return in_half
        found = [
            self.schedule(rows, columns, tile_k, buffers=buffers, cooperative_depth=request.k or _SHALLOW_K)
            for rows in choose("m", request.m, _SIDES, _SIDES, "a side is 64 or 128")
            for columns in choose("n", request.n, _SIDES, _SIDES, "a side is 64 or 128")
        ] + in_half
        if (needed := found[0].footprint["shared"]) > SHARED_BYTES:
            rows, columns, _ = found[0].tile.values()
            most = SHARED_BYTES // (4 * (rows + columns))
            raise TilingError(
                f"{buffers} buffers of ({rows} + {columns}) x {tile_k} floats are {needed} bytes, and shared memory "
                f"has {SHARED_BYTES}; the nearest legal k times buffers is {most // 16 * 16}"
            )
        return [each for each in found if each.footprint["shared"] <= SHARED_BYTES]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        if program.operand_type is not DType.FLOAT16:
            return LAUNCH_MICROSECONDS + super().cost(program, schedule, sizes)
        shape, tasks = _Cooperative.of(schedule), evaluate(schedule.tasks(program), sizes)
        steps = math.ceil(evaluate(program.extent("depth"), sizes) / shape.depth)
        # A K tile of 32 has too few loads in flight, and takes a quarter longer for its bytes.
        loaded = 2 * steps * max(shape.depth, 40) * (shape.rows + shape.columns)
        alone = 0.2 + 0.02 * steps + loaded / _SM_BYTES
        alone += (loaded / _THREAD_BYTES + shape.area / _THREAD_RESULTS) / shape.threads
        per_sm = math.ceil(tasks / self.gpu.sm_count)
        waves = math.ceil(per_sm / shape.workgroups_per_sm)
        working = waves * alone + (per_sm - waves) * (loaded / _SHARING_BYTES + shape.area / _SHARING_RESULTS)
        reading = _reading_weights(program, sizes) + tasks * loaded / _L2_BYTES
        return float(LAUNCH_MICROSECONDS + math.hypot(working, reading))

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        kernel, shape = super().lower(program, schedule, name), _Cooperative.of(schedule)
        if program.operand_type is not DType.FLOAT16:
            return kernel
        if shape.shared_bytes > SHARED_BYTES and shape.depth > _SHALLOW_K:
            shallow = self._cooperative(program, schedule, name, replace(shape, depth=shape.depth // 2))
            kernel = preferring("cooperative_shallow", shallow, kernel)
        return preferring("cooperative", self._cooperative(program, schedule, name, shape), kernel)

    def _cooperative(self, program: Program, schedule: Schedule, name: str, shape: _Cooperative) -> Kernel:
        grid, depth = tile_grid(program, schedule.tile, schedule.reuse), program.extent("depth")
        has_whole_k_tiles = isinstance(depth, int) and depth > 0 and depth % shape.depth == 0
        fetches, functions = epilogue(program, LANES)
        functions += (lower_hook(program, each, LANES, dtype=DType.FLOAT16) for each in ("left", "right"))
        constants = {
            "TILE_M": shape.rows,
            "TILE_N": shape.columns,
            "TILE_K": shape.depth,
            "STAGES": shape.stages,
            "SLICES": shape.slices,
            "WARPS_N": shape.warps_n,
            "STAGED_ROWS": shape.staged_rows,
            "STORED": LANES,
            "RELOADS_LAST": has_whole_k_tiles and shape.area > 8192,
            "FETCHES_FIRST": shape.area <= 32 * shape.threads,
        }
        record = VulkanRecord(
            "vulkan/cooperative_gemm.slang.j2",
            constants=constants,
            grid=grid,
            shared=Layout(bytes=shape.shared_bytes),
            is_cooperative=True,
            packs_halves=True,
            fetches=fetches,
        )
        dispatch = Dispatch(grid.tasks, shape.threads, shape.shared_bytes)
        return make_kernel(program, schedule, name, record, functions, dispatch)


def _reading_weights(program: Program, sizes: Mapping[Symbol, int]) -> float:
    """In microseconds. The GEMM has fewer loads in flight than `gemv`, and so gets less of the memory's bandwidth."""
    weights = evaluate(program.extent("batch") * program.extent("column") * program.extent("depth"), sizes)
    return float(1.2 * weights * program.bytes_per_weight / BYTES_PER_MICROSECOND)
