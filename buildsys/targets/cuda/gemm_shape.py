"""One configuration of the warpgroup GEMM, and every number that follows from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from buildsys.ir.block import Layout
from buildsys.ir.tile import Schedule
from buildsys.passes.block.buffers import place_buffers
from buildsys.targets.cuda.chips import KIB, WARP, WARPGROUP
from buildsys.targets.cuda.tiles import ceiling

WGMMA_ROWS = 64  # M of one instruction
BOX_ROWS, BOX_COLUMNS = 16, 64  # of one TMA store
_OPTIONS = ("stages", "consumers", "alternate", "persistent", "split", "multicast", "posts")


@dataclass(frozen=True)
class GemmShape:
    rows: int
    columns: int
    depth: int
    stages: int = 2
    consumers: int = 1  # warpgroups that multiply
    alternate: int = 0  # 1 for ping-pong, where each consumer has its own tiles; else they split each tile's rows
    persistent: int = 0  # 1 if one block on each SM loops over tiles; else one block per tile
    split: int = 1  # split-K over this many blocks of a cluster
    multicast: int = 1  # blocks of a cluster that share the right operand
    posts: int = 0  # `tma_store`, under the name that lock files hold
    # The rest follow from the program.
    element_bytes: int = 2  # of an operand
    result_bytes: int = 2  # of an element in the staging buffer
    tables: int = 0  # per-column constants of the epilogue that are kept in shared memory

    @staticmethod
    def of(schedule: Schedule) -> GemmShape:
        return GemmShape(*(schedule.tile[axis] for axis in ("row", "column", "depth")), **schedule.options)

    def schedule(self, template: str) -> Schedule:
        options = {name: getattr(self, name) for name in _OPTIONS}
        tile = {"row": self.rows, "column": self.columns, "depth": self.depth}
        return Schedule(template, tile, options, {"shared": self.shared_bytes})

    def as_fp16(self) -> GemmShape:
        """An int8 tile takes the room and the time of an fp16 tile with half its K."""
        return replace(self, depth=self.depth_bytes // 2, element_bytes=2)

    @property
    def tma_store(self) -> bool:
        return bool(self.posts)

    @property
    def depth_bytes(self) -> int:
        return self.depth * self.element_bytes

    @cached_property
    def tile_threads(self) -> int:
        return WARPGROUP * (1 if self.alternate else self.consumers)

    @property
    def multiplied_rows(self) -> int:
        """Past a short tile's rows, wgmma multiplies whatever follows in the stage, and those results are dropped."""
        return max(self.rows, WGMMA_ROWS)

    @property
    def epilogue_threads(self) -> int:
        return self.tile_threads * self.rows // self.multiplied_rows

    @property
    def row_blocks(self) -> int:
        """How many wgmmas, of 64 rows each, a consumer issues for each 32 bytes of K."""
        return self.multiplied_rows * WARPGROUP // (WGMMA_ROWS * self.tile_threads)

    @property
    def accumulators(self) -> int:
        """The registers that they take in each consumer thread."""
        return self.multiplied_rows * self.columns // self.tile_threads

    @property
    def cluster(self) -> int:
        return self.split * self.multicast

    @property
    def uses_setmaxnreg(self) -> bool:
        """Whether the producer is a whole warpgroup, which gives its registers to the consumers by `setmaxnreg`."""
        return self.consumers == 2 and bool(self.persistent)

    def threads(self, fills: bool) -> int:
        """One warp can issue TMA loads. A producer that `fills` a tile itself is a warpgroup."""
        return self.consumers * WARPGROUP + (WARPGROUP if fills or self.uses_setmaxnreg else WARP)

    @property
    def left_bytes(self) -> int:
        return self.rows * self.depth_bytes

    @property
    def stage_bytes(self) -> int:
        return self.left_bytes + ceiling(self.columns * self.depth_bytes, KIB) * KIB

    def fragments_per_block(self, lanes: int) -> int:
        """The most accumulator fragments, of `lanes` in each thread of a warp, that one block of a split-K reduces."""
        return ceiling(self.rows * self.columns // (WARP * lanes), self.split)

    @cached_property
    def layout(self) -> Layout:
        fragments = max(self.fragments_per_block(lanes) * WARP * lanes * 4 for lanes in (2, 4, 8))
        return place_buffers(
            stages=self.stages * self.stage_bytes,
            reduction=self.split * fragments if self.split > 1 else 0,
            staging=self.posts * 2 * self.consumers * WARPGROUP // WARP * self.result_bytes * BOX_ROWS * BOX_COLUMNS,
            tables=self.consumers * self.tables * self.columns * 4 if self.split == 1 else 0,
            barriers=8 * (2 * self.stages + 1),
        )

    @property
    def shared_bytes(self) -> int:
        return self.layout.bytes

    def stages_within(self, limit: int) -> int:
        each = self.stage_bytes + 16
        return (limit - (self.shared_bytes - self.stages * each)) // each
