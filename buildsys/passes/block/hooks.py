"""Turns a fused region into a hook: a function that a hand-written template calls for a few adjacent elements."""

from __future__ import annotations

from collections.abc import Mapping

from buildsys.ir import tile
from buildsys.ir.block import (
    Apply,
    Buffer,
    Define,
    DefineIndex,
    Element,
    Expression,
    Function,
    Number,
    Statement,
    Variable,
)
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import extent_of
from buildsys.ir.symbolic import ceil_divide, coordinate
from buildsys.passes.block.kernel import parameter_buffers
from buildsys.passes.block.lanes import Frame, Run, lower_run


def lower_hook(
    program: tile.Program,
    region: str,
    lanes: int,
    vector_bytes: int = 16,
    dtype: DType = DType.FLOAT32,
    fetched: Mapping[tile.Operation, Buffer] | None = None,
    takes_row: bool = False,
) -> Function:
    """`REGION_hook(arguments, i0, i1, i2, values)`, with the indices of `tile.REGION_AXES`.

    It handles `lanes` elements along the last axis, from `i2`, which is a multiple of `lanes`. All three indices must
    be in range. An operand's hook fills `values`, with zeros past the end of the axis; the score's rewrites them in
    place; the store's takes the accumulators in them. Operations that the caller has `fetched` ahead of time come in
    further buffers, after `values`. With gates, those buffers and the results have one element for each hidden unit.
    The hook of an indirect operand that `takes_row` is given what `lower_row_hook` found, in a last buffer.
    """
    gates = program.gates if region == "store" else 1
    assert lanes % gates == 0
    frame = Frame(parameter_buffers(program), lanes // gates, vector_bytes)
    indices = tuple(program.axes[name].symbol for name in tile.REGION_AXES[region])
    body = program.regions[region]
    values = Buffer("values", dtype, "local", lanes, written=body.result is not None)
    known: dict[tile.Operation, Expression] = {
        operation: Element(values, frame.lane * gates + (operation.gate or 0))
        for operation in body.operations
        if isinstance(operation, tile.Accumulator)
    }
    fetched = fetched or {}
    known |= {operation: Element(buffer, frame.lane) for operation, buffer in fetched.items()}
    buffers, first = [values, *fetched.values()], list[Statement]()
    if takes_row:
        access, row = program.accesses[region], Buffer("picked", DType.INT64, "local", 1, written=False)
        assert isinstance(access, tile.Indirect)
        displacement, is_there = Variable("displacement", DType.INT64), Variable("is_there", DType.BOOL)
        is_in_range = Apply("less_equal", (Number(0, DType.INT64), displacement), DType.BOOL)
        first += Define(displacement, Element(row, 0)), Define(is_there, is_in_range)
        known |= zip(access.load.gather, (displacement, is_there), strict=True)
        buffers.append(row)

    def work(run: Run) -> None:
        if body.result is not None:
            run.check(body.check)
            run.write(values, body.result)
        for store in body.stores:
            run.store(store)

    # Indexing by whole vectors lets the index algebra prove which accesses are contiguous and aligned.
    along = indices[-1]
    chunk = coordinate("chunk", ceil_divide(program.extent(tile.REGION_AXES[region][-1]), lanes))
    if gates > 1:
        assert extent_of(along) % lanes == 0
        work(run := Run(frame, {along: chunk * lanes + frame.lane * gates}, frame.lanes, known))
        statements = run.statements()
    else:
        statements = lower_run(frame, along, chunk, known, work, None if region in ("score", "store") else values)
    first.append(DefineIndex(chunk, along // lanes))
    return Function(f"{region}_hook", indices, tuple(buffers), (*first, *statements))
