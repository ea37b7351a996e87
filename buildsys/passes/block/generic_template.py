"""The template for groups with no GEMM or attention, on any target that has SIMD or SIMT lanes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from buildsys.ir import tile
from buildsys.ir.block import Ability, Dispatch, Kernel, Record
from buildsys.ir.indexing import coordinates_in, extent_of, strides_of
from buildsys.ir.symbolic import Index, Symbol, bounds, coordinate, evaluate, substitute
from buildsys.ir.target import TileRequest, TilingError, choose
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block import register_tiles
from buildsys.passes.block.generic import TaskBuilder, row_reductions, task_count
from buildsys.passes.block.kernel import make_kernel, reports_errors

_SIMD_LANES = 16
_WIDEST_TILE = 4096
_LONG_ROW = 8192
_LONG_TASK = 1 << 17  # terms of window reductions, past which one row is worth sharing among cores
# The threads whose indices an SM computes in a microsecond, and the scalar elements per thread that amortise that.
_THREADS_LOCATED, _STEPS = 3000, 8
# GPU caches move 32-byte sectors and look up one line a cycle, in which time DRAM gives an SM about 12 bytes.
_SECTOR, _LINE, _WARP, _MEMORY_BYTES_A_CYCLE = 32, 128, 32, 12
# Register tiling of a window reduction: the rows per thread, the most accumulators, and the least gain that pays.
_ROWS_TOGETHER, _MOST_ACCUMULATORS, _WORTHWHILE_GAIN = (2, 4, 7, 8), 32, 1.5
_WIDE_WINDOW = 25  # taps, below which a CPU waits for memory and not for multiply-adds
_OVERLAPPING = 2.5  # a gain that takes overlapping windows, and not just an operand that rows share
_EVICTED_SLOWDOWN = 4
_BLOCK_MICROSECONDS, _MANY_BLOCKS = 0.0012, 8192  # An H200 starts 80,000 blocks in 99 us.


@dataclass(frozen=True)
class GenericTemplate:
    """`record` is that of the launch shell, which calls `run_task(arguments, task, thread, shared)`.

    The defaults fit an H100. With `threads` of 1 and no `vector_bytes` it describes a CPU.
    A `warp` of 1 uses shared memory alone.
    """

    record: Record
    threads: int = 128
    most_threads: int = 128  # of a block that reduces a long row
    warp: int = 32
    vector_bytes: int = 16
    cores: int = 132  # a CPU's cores, or a GPU's SMs
    bytes_per_microsecond: float = 2.5e6
    name: str = "generic"
    kind: Kind = "generic"

    def refusal(self, program: Program) -> str | None:
        return None

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        longest = max(1, bounds(program.extent("column"))[1])
        reduces = bool(row_reductions(program))
        if request.vec:
            rows, columns = request.vec
            choose("buffers", request.buffers, (1,), (), "this target computes such a tile as it loads it")
            if reduces and columns < longest:
                raise TilingError(
                    f"the group reduces rows of up to {longest} elements, so its tile cannot be {columns} wide; "
                    f"the nearest legal value is [{rows}, {longest}]"
                )
            return [self._requested(program, rows, columns)]
        lanes = self._lanes(program)
        if self.threads == 1:
            return self._for_one_thread(program, longest, lanes)
        widths = [1 << power for power in reversed(range(self.threads.bit_length()))]
        shapes = [(1, count) for count in dict.fromkeys((self._lanes(program, in_runs=True), lanes))]
        shapes += (
            (together, min(lanes, 1 << (_MOST_ACCUMULATORS // together).bit_length() - 1))
            for together in _ROWS_TOGETHER
            if register_tiles.gain(program, together) >= _WORTHWHILE_GAIN
        )
        found = []
        for together, count in shapes:
            # A block of more threads keeps more of a long row in flight, and in registers between sweeps.
            wider = (each for each in (256, 512) if each <= self.most_threads and each * count * 4 <= longest)
            for width in (*widths, *(wider if reduces and longest > _LONG_ROW else ())):
                rows = max(1, self.threads // width)
                columns = longest if reduces else width * count
                found.append(self._schedule(rows * together, columns, count, rows, width, together))
        if lanes == 1 and not reduces and longest >= _STEPS * _WARP:
            found += (self._schedule(self.threads // x, x * _STEPS, 1, self.threads // x, x) for x in widths[:5])
        if not reduces and _gathers(program):
            found += [replace(x, tile={**x.tile, "row": x.tile["row"] * _STEPS}) for x in found if len(x.options) == 3]
        return found

    def _for_one_thread(self, program: Program, longest: int, lanes: int) -> list[Schedule]:
        reduces, taps = bool(row_reductions(program)), _most_taps(program)
        columns = longest if reduces else min(_WIDEST_TILE, -(-longest // lanes) * lanes)
        tiles = [(rows, columns) for rows in (1, 4, 16, 64, 256, 1024)]
        if _is_transposition(program):
            tiles += ((rows, min(columns, lanes)) for rows in (64, 256))
        if not reduces and columns * taps > _LONG_TASK:
            tiles += ((1, each) for each in (1024, 256, 64, 16) if each < columns)
        # With one accumulator, each multiply-add of a wide window would wait for the one before it.
        counts = reversed(_ROWS_TOGETHER) if taps >= _WIDE_WINDOW else ()
        together = next((each for each in counts if register_tiles.gain(program, each) >= _OVERLAPPING), 1)
        return [self._schedule(rows * together, columns, lanes, 1, 1, together) for rows, columns in tiles]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        options, lanes = schedule.options, schedule.options["lanes"]
        tasks = evaluate(task_count(program, schedule), sizes)
        rows, columns = (evaluate(program.extent(axis), sizes) for axis in ("row", "column"))
        reductions = row_reductions(program)
        windows = [each for each in program.operations if isinstance(each, tile.Reduce) and each not in reductions]
        repeats = 1 + sum(math.prod(evaluate(extent_of(axis), sizes) for axis in each.over) for each in windows)
        element_bytes = repeats * sum(each.dtype.bytes for each in program.parameters if not each.constant)
        if self.threads == 1:
            height, width = min(rows, schedule.tile["row"]), min(columns, schedule.tile["column"])
            # Each column has a cache line of its own, and a wide tile evicts it before the next row can use it.
            is_evicted = height < _SIMD_LANES or width > _SIMD_LANES
            elements = height * width * (_EVICTED_SLOWDOWN if is_evicted and _is_transposition(program) else 1)
            return float(math.ceil(tasks / self.cores) * (0.1 + elements * element_bytes / self.bytes_per_microsecond))
        width = options["column_threads"]
        steps = (
            math.ceil(min(columns, schedule.tile["column"]) / (lanes * width))
            * schedule.tile["row"]
            // options["row_threads"]
        )
        coalesced = min(1, width * lanes / min(32, max(columns, 1)))
        gain = register_tiles.gain(program, options.get("together", 1))
        traffic = tasks * max(self.threads, width) * steps * lanes * element_bytes / gain
        if transposing := self._transposing_cost(program, schedule, sizes):
            traffic *= transposing / self.bytes_per_microsecond
        else:
            traffic /= self.bytes_per_microsecond * coalesced
        latency = 1 + 0.1 * steps * repeats / gain + 0.1 * len(reductions) * (width > self.warp)
        latency += 0.15 * (bool(reductions) and columns % (lanes * width) != 0)  # A test at each step of each sweep.
        locating = tasks * self.threads / (self.cores * _THREADS_LOCATED) if lanes == 1 and not reductions else 0
        starting = max(0, tasks - _MANY_BLOCKS) * _BLOCK_MICROSECONDS if not reductions and _gathers(program) else 0
        return float(latency + traffic + locating + starting)

    def _transposing_cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float | None:
        """How many times slower than a copy the tile is, if an access runs along its rows and not its columns.

        Such an access uses only the tile's rows of each sector, and takes a cycle of the L1 cache for each column.
        """
        lanes, across = schedule.options["lanes"], min(schedule.options["column_threads"], _WARP)
        column, used, moved, cycles, is_transposing = program.axes["column"].symbol, 0, 0.0, 0.0, False
        for each in _accesses(program):
            size, affine = program.parameters[each.parameter].dtype.bytes, strides_of(each.offset, [column])
            stride = evaluate(affine[0][0], sizes) if affine and not coordinates_in(affine[0][0]) else 1
            is_transposed = abs(stride) * size >= _SECTOR
            run = schedule.tile["row"] if is_transposed else schedule.options["column_threads"] * lanes
            used, moved = used + size, moved + max(size, _SECTOR / run)
            cycles += across / _WARP if is_transposed else max(size / _LINE, 1 / (across * lanes))
            is_transposing |= is_transposed
        return (moved + cycles * _MEMORY_BYTES_A_CYCLE) / used if is_transposing else None

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        together = schedule.options.get("together", 1)
        tiled = replace(schedule, tile={**schedule.tile, "row": schedule.tile["row"] // together})
        builder = TaskBuilder(register_tiles.with_rows_together(program, together), tiled, self.warp, self.vector_bytes)
        function = builder.build()
        dispatch = Dispatch(task_count(program, schedule), builder.threads, builder.shared_bytes)
        record = self.record
        if builder.recomputes and reports_errors(program):
            record = replace(record, abilities=record.abilities & ~Ability.STORES_IN_PLACE)
        return make_kernel(program, schedule, name, record, [function], dispatch)

    def _schedule(
        self, rows: int, columns: int, lanes: int, row_threads: int, column_threads: int, together: int = 1
    ) -> Schedule:
        options = {"lanes": lanes, "row_threads": row_threads, "column_threads": column_threads}
        options |= {"together": together} if together > 1 else {}
        return Schedule(self.name, {"row": rows, "column": columns}, options)

    def _requested(self, program: Program, rows: int, columns: int) -> Schedule:
        lanes = self._lanes(program) if row_reductions(program) else math.gcd(self._lanes(program), columns)
        column_threads = min(self.threads, 1 << max(1, columns // lanes).bit_length() - 1)
        return self._schedule(rows, columns, lanes, math.gcd(self.threads // column_threads, rows), column_threads)

    def _lanes(self, program: Program, in_runs: bool = False) -> int:
        """With `in_runs`, an access counts as contiguous if it is so within each vector."""
        extent = program.extent("column")
        if not self.vector_bytes:
            return min(_SIMD_LANES, 1 << (max(1, bounds(extent)[1]) - 1).bit_length())
        column = program.axes["column"].symbol
        accesses = _accesses(program)
        contiguous = [each for each in accesses if (strides_of(each.offset, [column]) or [()])[0] == (1,)]
        if in_runs and not contiguous:
            limits = ((x.offset, self.vector_bytes // program.parameters[x.parameter].dtype.bytes) for x in accesses)
            return max(_longest_run(offset, column, limit) for offset, limit in limits)
        narrowest = min(
            (program.parameters[each.parameter].dtype.bytes for each in contiguous), default=self.vector_bytes
        )
        lanes = min(8, self.vector_bytes // narrowest)
        # Rows of ragged length start unaligned, and then neighbouring threads do best with neighbouring elements.
        while extent % lanes != 0 and program.extent("row") != 1:
            lanes //= 2
        return lanes


def _gathers(program: Program) -> bool:
    """Repeated rows come from the cache, so starting blocks of one vector a thread takes longer than their traffic."""
    return any(isinstance(each, tile.Load) and each.gather for each in program.operations)


def _is_transposition(program: Program) -> bool:
    """Whether it is a map in which some access steps to another cache line with each column."""
    if _gathers(program) or any(isinstance(each, tile.Reduce | tile.Recompute) for each in program.operations):
        return False
    found = (strides_of(each.offset, [program.axes["column"].symbol]) for each in _accesses(program))
    return any(affine and bounds(affine[0][0])[1] >= _SIMD_LANES for affine in found)


def _most_taps(program: Program) -> int:
    windows = (each for each in program.operations if isinstance(each, tile.Reduce))
    return max((math.prod(bounds(extent_of(axis))[1] for axis in each.over) for each in windows), default=1)


def _accesses(program: Program) -> list[tile.Load | tile.Store]:
    return [*(each for each in program.operations if isinstance(each, tile.Load)), *program.regions["store"].stores]


def _longest_run(offset: Index, column: Symbol, limit: int) -> int:
    """The most lanes, up to `limit`, for which every run along the columns is contiguous."""
    for count in (each for each in (8, 4, 2) if each <= limit and extent_of(column) % each == 0):
        lane = coordinate("lane", count)
        at = substitute(offset, {column: coordinate("chunk", extent_of(column) // count) * count + lane})
        if (strides_of(at, [lane]) or [()])[0] == (1,):
            return count
    return 1
