"""How long a generic kernel takes, from the addresses that a few of its tasks touch.

The template's own cost only has to rank the schedules of one program, and is asked for each of them. This is for the
one that was chosen, and can be set beside a roofline. It finds the busiest resource and assumes that the rest overlap
with it. It also assumes that a gather's neighbouring indices pick neighbouring elements, so it errs on the fast side.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from buildsys.ir import tile
from buildsys.ir.indexing import coordinates_in, extent_of
from buildsys.ir.interning import postorder
from buildsys.ir.operations import TRANSCENDENTAL, Array
from buildsys.ir.symbolic import Index, Symbol, evaluate
from buildsys.ir.target import Peak
from buildsys.ir.tile import Program, Schedule
from buildsys.passes.block import register_tiles
from buildsys.passes.block.generic import KEPT_IN_REGISTERS, plan_sweeps, row_reductions, task_count
from buildsys.passes.block.lanes import known_factor

_SAMPLED_TASKS, _SAMPLED_TAPS, _SAMPLED_STEPS = 4, 16, 8
_SLOW_OPERATION = 6  # instructions of a division or a transcendental function

# A GPU's caches move sectors, and L1 looks up one line a cycle. L2 has about twice the bandwidth of DRAM.
_SECTOR, _LINE, _WARP, _SCHEDULERS, _L2_BYTES_A_CYCLE, _L2_SPEEDUP = 32, 128, 32, 4, 64, 2
_L2_BYTES, _RESIDENT_THREADS = 32 << 20, 1536
# The microseconds of a loop's step that waits for memory, with four in flight, and of one that hits L1. The first is
# from a mean of 2 x 16M floats by two blocks, which takes 1,195 us on an H100.
_MISS, _HIT = 0.145, 0.02
_LOCATING = 30  # instructions with which a thread finds its elements

_CPU_LINE, _CPU_LANES, _CPU_PORTS = 64, 8, 2
# As much of a tile, or of one row that is reduced, as stays in a core's caches.
_CPU_SAMPLED_ROWS, _CPU_SAMPLED_COLUMNS, _CPU_SAMPLED_ROW = 16, 256, 1 << 16
_CPU_ROW_CYCLES, _CPU_TASK_MICROSECONDS = 4, 0.1


@dataclass(frozen=True)
class _Access:
    """A load or store. `addresses` has bytes by [task, tap, row, column], and is negative where nothing is touched."""

    addresses: Array
    bytes: int  # of an element
    repeats: float  # how often it is made for each element of the tile

    @property
    def is_vector(self) -> bool:
        """Whether nearly all neighbouring columns touch neighbouring elements, or the same one."""
        left, right = self.addresses[..., :-1], self.addresses[..., 1:]
        steps = (right - left)[(left >= 0) & (right >= 0)]
        return not steps.size or bool(max(np.mean(steps == 0), np.mean(steps == self.bytes)) > 0.8)

    def fetched(self, unit: int) -> float:
        """The bytes that come into the nearest cache for each element of the tile, in whole units."""
        by_task = (self.addresses // unit).reshape(len(self.addresses), -1)
        return unit * self.repeats * _distinct(by_task) / self.addresses.size


def _distinct(rows: Array) -> int:
    """The number of different nonnegative values in each row, summed."""
    ordered = np.sort(rows, axis=-1)
    return int(np.count_nonzero((np.diff(ordered, axis=-1, prepend=-1) != 0) & (ordered >= 0)))


class GenericTime:
    """One launch of `members` equal groups, which has to move `least_bytes`."""

    def __init__(
        self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int], members: int, least_bytes: int
    ) -> None:
        self.program, self.options, self.sizes, self.least_bytes = program, schedule.options, sizes, least_bytes
        self.members, self.tasks = members, members * int(evaluate(task_count(program, schedule), sizes))
        self.rows, self.columns = (int(evaluate(program.extent(axis), sizes)) for axis in ("row", "column"))
        self.height, self.width = min(self.rows, schedule.tile["row"]), min(self.columns, schedule.tile["column"])
        self.reductions = row_reductions(program)
        self.row, self.column = (program.axes[name].symbol for name in ("row", "column"))

    def operations(self) -> float:
        """Floating-point work, in which an instruction that cannot be half of a multiply-add counts as a whole one."""
        return (
            self.members
            * self.rows
            * sum(
                _float_operations(each) * self._taps(each) * (self.columns if self._varies(each) else 1)
                for each in self.program.operations
            )
        )

    def microseconds(self, peak: Peak, is_gpu: bool) -> float:
        if not self.tasks or not self.width:
            return 0.0
        return self._on_gpu(peak) if is_gpu else self._on_cpu(peak)

    def _on_gpu(self, peak: Peak) -> float:
        lanes, down, across = (self.options[name] for name in ("lanes", "row_threads", "column_threads"))
        together = self.options.get("together", 1)
        gain = register_tiles.gain(self.program, together)
        along = math.ceil(self.width / (across * lanes))
        steps, warps = along * math.ceil(self.height / down), math.ceil(down * across / _WARP)
        counts = self._counts(is_kept=along * lanes <= KEPT_IN_REGISTERS)
        sampled = min(self.height, down * together), min(self.width, across * lanes * _SAMPLED_STEPS)
        instructions = lanes * _arithmetic(counts)
        lookups = fetched = waiting = 0.0
        for access in self._accesses(counts, *sampled):
            is_vector = access.is_vector
            instructions += access.repeats / gain * (2 if is_vector else 3 * lanes)
            lookups += access.repeats / gain * _lines_of_a_warp(access, lanes, across, is_vector)
            fetched += (moved := access.fetched(_SECTOR))
            waiting = max(waiting, access.repeats * _HIT / gain + _MISS * min(access.repeats, moved / access.bytes))
        fetched *= self.height * self.width
        issuing = (steps * instructions + _LOCATING + 10 * len(self.reductions)) * warps
        per_sm, resident = math.ceil(self.tasks / peak.cores), _RESIDENT_THREADS // (down * across)
        cycles = per_sm * max(issuing / _SCHEDULERS, steps * warps * lookups, fetched / _L2_BYTES_A_CYCLE)
        # Another sweep finds its row in L2 only if all the rows that are in flight fit there.
        is_swept_again = any(count > self._taps(each) for each, count in counts.items())
        is_evicted = is_swept_again and self.least_bytes * min(1, resident * peak.cores / self.tasks) > _L2_BYTES
        traffic = max(self.least_bytes, self.tasks * fetched / (1 if is_evicted else _L2_SPEEDUP))
        latency = math.ceil(per_sm / resident) * steps / together * waiting
        return 1 + math.hypot(latency, max(cycles / peak.cycles, traffic / peak.bytes))

    def _on_cpu(self, peak: Peak) -> float:
        counts = self._counts(is_kept=False)
        columns = min(self.width, _CPU_SAMPLED_ROW if self.reductions else _CPU_SAMPLED_COLUMNS)
        sampled = min(self.height, _CPU_SAMPLED_ROWS, _CPU_SAMPLED_ROW // columns), columns
        vectors = math.ceil(self.width / _CPU_LANES)
        instructions, fetched = vectors * _arithmetic(counts) + _CPU_LANES * len(self.reductions), 0.0
        for access in self._accesses(counts, *sampled):
            instructions += access.repeats * (vectors if access.is_vector else 2 * self.width)
            fetched += access.fetched(_CPU_LINE) / access.repeats * min(1, access.repeats)
        computing = self.height * (_CPU_ROW_CYCLES + instructions / _CPU_PORTS) / peak.cycles
        moving = max(self.least_bytes / self.tasks, self.height * self.width * fetched) / (peak.bytes / peak.cores)
        return float(math.ceil(self.tasks / peak.cores) * (_CPU_TASK_MICROSECONDS + max(computing, moving)))

    def _counts(self, is_kept: bool) -> dict[tile.Operation, float]:
        """How often each operation runs for an element of the tile. What `is_kept` is not redone in a later sweep."""
        sweeps = dict.fromkeys(self.program.operations, 0)
        for reduces, stores in () if is_kept else plan_sweeps(self.program)[0]:
            roots = [each.operand for each in reduces] + [each.value for each in stores]
            for each in postorder(roots, lambda part: () if part in self.reductions else part.children):
                sweeps[each] += 1
        # What is the same all along a row is computed once for all lanes.
        return {
            each: max(1, count) * self._taps(each) / (1 if self._varies(each) else self.options["lanes"])
            for each, count in sweeps.items()
        }

    def _varies(self, operation: tile.Operation) -> bool:
        return self.column in operation.axes or operation in self.reductions

    def _window(self, operation: tile.Operation) -> list[Symbol]:
        axes = operation.axes.union(operation.over if isinstance(operation, tile.Reduce) else ())
        return sorted(axes - {self.row, self.column}, key=lambda axis: axis.name)

    def _taps(self, operation: tile.Operation) -> int:
        return math.prod(map(self._extent, self._window(operation)))

    def _extent(self, axis: Index) -> int:
        return int(evaluate(extent_of(axis), self.sizes))

    def _accesses(self, counts: Mapping[tile.Operation, float], rows: int, columns: int) -> Iterator[_Access]:
        """Of the first `rows` and `columns` of tasks that are spread evenly over the grid."""
        places = (np.arange(_SAMPLED_TASKS).reshape(-1, 1, 1, 1) + 0.5) / _SAMPLED_TASKS
        top, left = (
            (places * (extent // size)).astype(np.int64) * size
            for extent, size in ((self.rows, self.height), (self.columns, self.width))
        )
        at: dict[Symbol, Array | int] = {
            **self.sizes,
            self.row: top + np.arange(rows).reshape(-1, 1),
            self.column: left + np.arange(columns),
        }
        for load in (each for each in counts if isinstance(each, tile.Load) and counts[each]):
            window = self._window(load)
            extents = [self._extent(axis) for axis in window]
            taps = np.arange(min(_SAMPLED_TAPS, math.prod(extents))).reshape(-1, 1, 1)
            within = dict(zip(window, np.unravel_index(taps, extents), strict=True)) if window else {}
            yield _sampled(load, at | within, (_SAMPLED_TASKS, len(taps), rows, columns), counts[load])
        for store in self.program.regions["store"].stores:
            dtype = self.program.parameters[store.parameter].dtype
            load = tile.Load(store.parameter, dtype, store.offset, (), store.scatter)
            yield _sampled(load, at, (_SAMPLED_TASKS, 1, rows, columns), 1 if self._varies(load) else 1 / self.width)


def _instructions(operation: tile.Operation) -> int:
    if isinstance(operation, tile.Apply) and (operation.operation in TRANSCENDENTAL or operation.operation == "div"):
        return _SLOW_OPERATION
    return int(isinstance(operation, tile.Apply | tile.Reduce | tile.Iota))


def _float_operations(operation: tile.Operation) -> int:
    if not isinstance(operation, tile.Apply | tile.Reduce) or not operation.type.is_float:
        return 0
    name = operation.operation if isinstance(operation, tile.Apply) else operation.combiner
    return {"select": 0, "cast": 0, "add": 1, "sub": 1, "mul": 1}.get(name, 2 * _instructions(operation))


def _arithmetic(counts: Mapping[tile.Operation, float]) -> float:
    return sum(count * _instructions(each) for each, count in counts.items())


def _sampled(load: tile.Load, at: Mapping[Symbol, Array | int], shape: tuple[int, ...], repeats: float) -> _Access:
    offsets = np.broadcast_to(evaluate(load.offset, at), shape)
    if load.gather:
        # Where the offset itself moves along the columns, the best that the indices can do is to stay the same.
        fixed = {axis: 0 for axis in coordinates_in(load.offset) if axis.name == "column"}
        sources = (index for part in tile.walk(load.gather[:1]) for index in part.indices[:1])
        key = np.broadcast_to(sum(evaluate(index, defaultdict(int, {**at, **fixed})) for index in sources), shape)
        offsets = offsets + np.unique(key, return_inverse=True)[1].reshape(shape) * known_factor(load.gather[0])
    for condition in load.valid:
        offsets = np.where(evaluate(condition, at) >= 0, offsets, -1)
    return _Access(offsets * load.type.bytes, load.type.bytes, repeats)


def _lines_of_a_warp(access: _Access, lanes: int, across: int, is_vector: bool) -> float:
    """The L1 lookups of one step. A thread that cannot load its lanes as a vector makes one request for each."""
    warp = access.addresses[:, :, : max(1, _WARP // across), : min(across, _WARP) * lanes] // _LINE
    requests = [warp] if is_vector else [warp[..., lane::lanes] for lane in range(min(lanes, warp.shape[-1]))]
    samples: int = warp.shape[0] * warp.shape[1]
    return sum(_distinct(each.reshape(samples, -1)) for each in requests) / samples
