"""Generates the whole task of a group with no GEMM or attention: maps, window reductions and row reductions.

A row is swept once for each level of reduction (a layer norm three times). What a later sweep needs again is kept in
the thread's own memory when the row is short enough, and recomputed otherwise.
"""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import block, tile
from buildsys.ir.block import Allocate, Assign, Buffer, Define, DefineIndex, Element, Expression, For, Statement
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates_in
from buildsys.ir.interning import postorder
from buildsys.ir.operations import identity_of
from buildsys.ir.symbolic import Index, bounds, ceil_divide, coordinate, minimum
from buildsys.passes.block.kernel import parameter_buffers
from buildsys.passes.block.lanes import BLOCK_TERMS, SERIAL_TERMS, Frame, Run, lower_run, sum_in_blocks, when

# How many elements of a row one thread may keep: in registers where threads share a row, else on its stack.
KEPT_IN_REGISTERS = 64
_KEPT_ON_STACK = 4096
_MOST_UNROLLED_STEPS, _MOST_UNROLLED_OPERATIONS = 8, 48


def row_reductions(program: tile.Program) -> list[tile.Reduce]:
    column = program.axes["column"].symbol
    return [each for each in program.operations if isinstance(each, tile.Reduce) and each.over == (column,)]


def plan_sweeps(program: tile.Program) -> tuple[list[tuple[list[tile.Reduce], list[tile.Store]]], list[tile.Store]]:
    """The reductions and stores of each sweep along a row; and the stores of one element a row, which come last."""
    reductions, column = row_reductions(program), program.axes["column"].symbol
    level: dict[tile.Operation, int] = {}
    for operation in program.operations:
        level[operation] = max((level[each] for each in operation.children), default=0) + (operation in reductions)
    stores = program.regions["store"].stores
    row_stores = [store for store in stores if reductions and column not in coordinates_in(store.offset)]
    sweeps = [
        (
            [reduce for reduce in reductions if level[reduce.operand] == number],
            [store for store in stores if level[store.value] == number and store not in row_stores],
        )
        for number in range(max(level.values()) + 1)
    ]
    return sweeps, row_stores


def task_count(program: tile.Program, schedule: tile.Schedule) -> Index:
    # A reduction over an empty row still has a result to write.
    return schedule.tiles_along(program, "row") if row_reductions(program) else schedule.tasks(program)


class TaskBuilder:
    """Threads form a grid of `row_threads` by `column_threads`, and step over the tile in runs of `lanes`."""

    def __init__(self, program: tile.Program, schedule: tile.Schedule, warp: int, vector_bytes: int) -> None:
        self.program, self.schedule, self.warp = program, schedule, warp
        reductions = tuple(each for each in program.operations if isinstance(each, tile.Reduce))
        self.frame = Frame(parameter_buffers(program), schedule.options["lanes"], vector_bytes, reductions=reductions)
        self.row_threads, self.column_threads = schedule.options["row_threads"], schedule.options["column_threads"]
        self.threads = self.row_threads * self.column_threads
        self.task = coordinate("task", task_count(program, schedule))
        self.thread = coordinate("thread", self.threads)
        self.row, self.column = program.axes["row"].symbol, program.axes["column"].symbol
        self.reductions = row_reductions(program)
        self.column_tiles = 1 if self.reductions else schedule.tiles_along(program, "column")
        self.chunks = ceil_divide(program.extent("column"), self.frame.lanes)
        self.tile_chunks = self.chunks if self.reductions else schedule.tile["column"] // self.frame.lanes
        self.steps = ceil_divide(self.tile_chunks, self.column_threads)
        self.step = coordinate("step", self.steps)
        self.known: dict[tile.Operation, Expression] = {}
        self.store_conditions: tuple[Index, ...] = ()
        self.shared_bytes = 0

    def build(self) -> block.Function:
        """`run_task(arguments, task, thread, shared)`"""
        rows, tile_rows = self.program.extent("row"), self.schedule.tile["row"]
        turn = coordinate("turn", tile_rows // self.row_threads)
        first = self.task // self.column_tiles * tile_rows
        wanted = first + turn * self.row_threads + self.thread // self.column_threads
        in_range = () if rows % tile_rows == 0 or self.row_threads == 1 else (rows - 1 - wanted,)
        if self.reductions:
            # Threads past the last row recompute it and store nothing, so that all of them reach every shuffle.
            self.store_conditions = in_range
            body = [DefineIndex(self.row, minimum(wanted, rows - 1) if in_range else wanted), *self._sweeps()]
        else:
            body = when(in_range, [DefineIndex(self.row, wanted), *self._sweeps()])
        ragged = self.row_threads == 1 and rows % tile_rows != 0
        turns = minimum(tile_rows, rows - first) if ragged else tile_rows // self.row_threads
        shared = Buffer("shared", DType.UINT8, "shared", self.shared_bytes)
        return block.Function(
            "run_task", (self.task, self.thread), (shared,), (For(turn, turns, "serial", tuple(body)),)
        )

    @property
    def recomputes(self) -> bool:
        """Whether threads past an edge, in what `build` made, compute elements that other threads store."""
        return bool(self.store_conditions) or self._is_unrolled()

    def _is_unrolled(self) -> bool:
        """Whether a thread's steps along a row are few, and each is a short scalar map."""
        operations, stores = self.program.operations, self.program.regions["store"].stores
        is_map = not any(isinstance(each, tile.Reduce | tile.Recompute) for each in operations)
        is_short = len(operations) <= _MOST_UNROLLED_OPERATIONS and not any(each.scatter for each in stores)
        has_few_steps = isinstance(self.steps, int) and 1 < self.steps <= _MOST_UNROLLED_STEPS
        return is_map and is_short and has_few_steps and self.frame.lanes == 1 and self.threads > 1

    def _unrolled(self) -> list[Statement]:
        """The steps become the lanes of one run, so that their loads are all in flight at once.

        A step past the end repeats the last column and stores nothing, which keeps branches away from those loads.
        """
        frame = replace(self.frame, lanes=bounds(self.steps)[1], defers_stores=True)
        in_tile = frame.lane * self.column_threads + self.thread % self.column_threads
        wanted, last = self.task % self.column_tiles * self.tile_chunks + in_tile, self.chunks - 1
        run = Run(frame, {self.column: minimum(wanted, last)}, frame.lanes, self.known)
        for store in self.program.regions["store"].stores:
            run.store(store, (last - wanted, self.tile_chunks - 1 - in_tile))
        return run.statements()

    def _sweeps(self) -> list[Statement]:
        if self._is_unrolled():
            return self._unrolled()
        sweeps, row_stores = plan_sweeps(self.program)
        roots = [[r.operand for r in reduces] + [s.value for s in written] for reduces, written in sweeps]
        statements: list[Statement] = []
        for (reduces, written), kept in zip(sweeps, self._worth_keeping(roots), strict=True):
            if reduces or written:
                statements += self._sweep(reduces, written, kept)
        if row_stores:
            run = Run(Frame(self.frame.parameters, 1, 0, self.frame.counter), {self.column: 0}, 1, self.known)
            for store in row_stores:
                run.store(store, (*self.store_conditions, -(self.thread % self.column_threads)))
            statements += run.statements()
        return statements

    def _worth_keeping(self, roots: list[list[tile.Operation]]) -> list[list[tile.Operation]]:
        """For each sweep, the operations that it computes first and a later sweep reads."""
        kept: list[list[tile.Operation]] = [[] for _ in roots]
        limit = KEPT_IN_REGISTERS if self.frame.vector_bytes else _KEPT_ON_STACK
        if bounds(self.steps)[1] * self.frame.lanes > limit:
            return kept
        first_sweep: dict[tile.Operation, int] = {}
        for number, needed in enumerate(roots):
            for operation in postorder(
                needed, lambda o: () if o in first_sweep or isinstance(o, tile.Reduce) else o.children
            ):
                earlier = first_sweep.get(operation)
                costly = operation.children or (isinstance(operation, tile.Load) and self.frame.vector_bytes)
                if earlier is None and costly and self.column in operation.axes:
                    first_sweep[operation] = number
                elif earlier is not None and operation not in kept[earlier]:
                    kept[earlier].append(operation)
        return kept

    def _sweep(
        self, reduces: list[tile.Reduce], stores: list[tile.Store], kept: list[tile.Operation]
    ) -> list[Statement]:
        frame = self.frame
        partials = {reduce: frame.local("partial", reduce.type) for reduce in reduces}
        is_long = bounds(self.steps)[1] > SERIAL_TERMS
        blocks = {
            r: frame.local("block", r.type) for r in reduces if is_long and r.combiner == "add" and r.type.is_float
        }
        size = max(1, bounds(self.steps)[1]) * frame.lanes
        copies = {operation: frame.local("kept", operation.dtype, size) for operation in kept}

        def work(run: Run) -> None:
            for reduce, partial in partials.items():
                run.accumulate(blocks.get(reduce, partial), reduce)
            for operation, copy in copies.items():
                value = run.value(operation)
                run.inside.append(Assign(Element(copy, self.step * frame.lanes + frame.lane), value))
            for store in stores:
                run.store(store, self.store_conditions)

        chunk = coordinate("chunk", self.chunks)
        in_tile = self.step * self.column_threads + self.thread % self.column_threads
        first = self.task % self.column_tiles * self.tile_chunks
        body = [DefineIndex(chunk, first + in_tile), *lower_run(frame, self.column, chunk, self.known, work)]
        if self.column_threads == 1:
            steps = minimum(self.steps, self.chunks - first)
        else:
            steps = self.steps
            body = when(tuple(dict.fromkeys((self.tile_chunks - 1 - in_tile, self.chunks - 1 - first - in_tile))), body)
        in_registers = frame.vector_bytes and bounds(self.steps)[1] * frame.lanes <= KEPT_IN_REGISTERS
        statements: list[Statement] = [Allocate(buffer) for buffer in (*copies.values(), *partials.values())]
        statements += [frame.fill(partial, identity_of(r.combiner, r.type)) for r, partial in partials.items()]
        if blocks:
            sums = {own: partials[reduce] for reduce, own in blocks.items()}
            statements.append(sum_in_blocks(frame, self.step, steps, BLOCK_TERMS, body, sums))
        else:
            is_unrolled = in_registers and self.reductions
            statements.append(For(self.step, steps, "unrolled" if is_unrolled else "serial", tuple(body)))
        self.known |= {each: Element(copy, self.step * frame.lanes + frame.lane) for each, copy in copies.items()}
        for reduce, partial in partials.items():
            statements += self._combine(reduce, partial)
        return statements

    def _combine(self, reduce: tile.Reduce, partial: Buffer) -> list[Statement]:
        """Folds the lanes, then the threads of a warp, then the warps; always in the same order."""
        statements: list[Statement] = []
        width = self.frame.lanes
        while width > 1:
            width //= 2
            lane = coordinate("lane", width)
            pair = (Element(partial, lane), Element(partial, lane + width))
            statements.append(
                For(lane, width, "lanes", (Assign(pair[0], block.Apply(reduce.combiner, pair, reduce.type)),))
            )
        total = self.known[reduce] = block.Variable(self.frame.name("total"), reduce.type)
        statements.append(Define(total, Element(partial, 0)))
        together = min(self.warp, self.column_threads)
        if together > 1:
            statements.append(block.Exchange(total, reduce.combiner, together))
        warps = self.column_threads // together
        if warps > 1:
            shared = Buffer(self.frame.name("warps"), reduce.type, "shared", self.threads // together)
            statements.append(Allocate(shared, self.shared_bytes))
            self.shared_bytes += self.threads // together * 8
            first, other = self.thread // self.column_threads * warps, coordinate("other", warps - 1)
            more = Assign(total, block.Apply(reduce.combiner, (total, Element(shared, first + other + 1)), reduce.type))
            statements += when((-(self.thread % together),), [Assign(Element(shared, self.thread // together), total)])
            statements += [block.Barrier(), Assign(total, Element(shared, first))]
            statements.append(For(other, warps - 1, "unrolled" if warps <= 8 else "serial", (more,)))
            if self.schedule.tile["row"] > self.row_threads:
                statements.append(block.Barrier())  # the next turn writes the buffer again
        return statements
