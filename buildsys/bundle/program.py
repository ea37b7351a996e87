"""Turns one target's plan into the tables that the runtime follows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import reduce

from buildsys.bundle.archive import StoredFile
from buildsys.bundle.schema import DTYPES, LARGEST, NONE, SMALLEST, Row, Tables
from buildsys.errors import BuildError, VerifierError
from buildsys.ir.block import TensorMap
from buildsys.ir.execute import IN_SLOTS, Buffer, Call, Executable, Plan
from buildsys.ir.symbolic import Compound, Expr, Index, Symbol, bounds
from buildsys.ir.tensor import Leeway

_OPERATIONS = {"//": "divide", "%": "remainder", "min": "minimum", "max": "maximum"}


def encode_program(executable: Executable, weights: Mapping[int, StoredFile], modules: Sequence[StoredFile]) -> bytes:
    """`weights` has the file of each weight or default, by its buffer's position; `modules` that of each module."""
    plan, tables = executable.plan, Tables()
    expression = _Expressions(tables, list(plan.dimensions))
    _add_dimensions(tables, plan)
    for symbol, following in plan.carried.items():
        tables.add("carries", dimension=list(plan.dimensions).index(symbol), next=expression(following))
    for requirement in plan.requirements:
        tables.add("requirements", condition=expression(requirement.condition), message=requirement.message)
    tables.extend("failures", ({"message": message} for message in plan.failures))
    for position, buffer in enumerate(plan.buffers):
        axes = tables.extend("axes", ({"extent": expression(each), "label": str(each)} for each in buffer.shape))
        _add_leeway(tables, plan.leeway, buffer, axes[0], weights.get(position))
        tables.add(
            "buffers",
            name=buffer.name,
            dtype=DTYPES[buffer.dtype.value],
            place=buffer.place,
            axes=axes,
            offset=expression(buffer.offset),
            file=tables.add("files", **asdict(weights[position])) if buffer.place == "weight" else NONE,
            slot=expression(buffer.slot),
            role=buffer.role,
        )
    kernels = _add_kernels(tables, executable, modules)
    for launch in plan.launches:
        calls = tables.extend("calls", (_call(tables, expression, call, kernels[call.kernel]) for call in launch.calls))
        after = tables.extend("edges", ({"launch": earlier} for earlier in launch.after))
        tables.add("launches", name=launch.group, calls=calls, after=after)
        tables.add("works", operations=expression(launch.work.operations), bytes=expression(launch.work.bytes))
    tables.add(
        "programs",
        stitch=executable.stitch,
        arena_bytes=expression(plan.arena_bytes),
        steps=tables.extend("steps", _steps(tables, expression, plan)),
        slots=max((bounds(buffer.slot)[1] + 1 for buffer in plan.buffers if buffer.place in IN_SLOTS), default=0),
        measures_internally=int(plan.measures_internally),
    )
    return tables.to_bytes()


def _add_leeway(tables: Tables, leeway: Leeway, buffer: Buffer, first_axis: int, file: StoredFile | None) -> None:
    if buffer.place == "input" and file:
        shape = tables.extend("extents", ({"value": each} for each in leeway.defaults[buffer.name].shape))
        tables.add("defaults", file=tables.add("files", **asdict(file)), shape=shape)
    for axis in range(len(buffer.shape)):
        if buffer.place == "input" and (buffer.name, axis) in leeway.stretches:
            tables.add("stretches", axis=first_axis + axis, group=leeway.stretches[buffer.name, axis])
        if buffer.place == "output" and (buffer.name, axis) in leeway.squeezes:
            tables.add("squeezes", axis=first_axis + axis)


def _steps(tables: Tables, expression: _Expressions, plan: Plan) -> list[Row]:
    dimensions = {symbol: row for row, symbol in enumerate(plan.dimensions)}
    steps: list[Row] = []
    heads, ends = {}, {}
    steering = {number for loop in plan.loops for number in loop.steering}
    for number in (each for each in range(len(plan.launches)) if each not in steering):
        for row, loop in enumerate(plan.loops):
            if loop.launches.start == number:
                heads[row] = len(steps)
                steps += [{"kind": "measure", "row": dimensions[symbol]} for symbol in loop.measured]
                steps.append({"kind": "test", "row": row})
                steps += [{"kind": "launch", "row": each} for each in loop.steering[:1]]
        steps.append({"kind": "launch", "row": number})
        steps += [{"kind": "measure", "row": dimensions[m.symbol]} for m in plan.measures if m.launch == number]
        for row in reversed(range(len(plan.loops))):
            if plan.loops[row].launches[-1] == number:
                steps += [{"kind": "launch", "row": each} for each in plan.loops[row].steering[1:]]
                ends[row] = len(steps)
                steps.append({"kind": "again", "row": row})
    for row, loop in enumerate(plan.loops):
        tables.add(
            "loops",
            counter=dimensions[loop.counter],
            condition=expression(loop.condition),
            head=heads[row],
            end=ends[row],
            ends_segments=int(loop.ends_segments),
            on_device=int(bool(loop.copies)),
        )
    return steps


class _Expressions:
    """Flattens indices into rows that refer only to earlier rows, each computed once."""

    def __init__(self, tables: Tables, dimensions: Sequence[Symbol]) -> None:
        self._tables, self._dimensions = tables, dimensions
        self._rows: dict[tuple[str, int, int], int] = {}
        self._indices: dict[Index, int] = {}

    def __call__(self, index: Index) -> int:
        if index not in self._indices:
            self._indices[index] = self._flatten(index)
        return self._indices[index]

    def _flatten(self, index: Index) -> int:
        if not isinstance(index, Expr):
            if not SMALLEST <= index <= LARGEST:
                raise BuildError(f"a size in the model, {index}, does not fit 64 bits")
            return self._row("constant", int(index))
        if isinstance(index, Symbol):
            if index not in self._dimensions:
                raise VerifierError(f"the plan uses {index}, which is not one of its dimensions")
            return self._row("dimension", self._dimensions.index(index))
        if isinstance(index, Compound):
            return self._row(_OPERATIONS[index.operator], self(index.left), self(index.right))
        products = [
            self._fold("multiply", [*map(self, atoms), *([] if atoms and factor == 1 else [self(factor)])])
            for atoms, factor in index.terms.items()
        ]
        return self._fold("add", products)

    def _fold(self, operation: str, rows: Sequence[int]) -> int:
        return reduce(lambda left, right: self._row(operation, left, right), rows)

    def _row(self, operation: str, left: int, right: int = 0) -> int:
        key = (operation, left, right)
        if key not in self._rows:
            self._rows[key] = self._tables.add("expressions", operation=operation, left=left, right=right)
        return self._rows[key]


def _add_dimensions(tables: Tables, plan: Plan) -> None:
    sources: dict[Index, Mapping[str, int]] = {
        each.symbol: {"buffer": each.buffer, "axis": 0} for each in plan.measures
    }
    sources |= {symbol: {"buffer": NONE, "axis": 0} for symbol in plan.carried}
    for loop in plan.loops:
        sources[loop.counter] = {"buffer": NONE, "axis": 0}
        sources |= {symbol: {"buffer": buffer, "axis": 0} for symbol, buffer in loop.measured.items()}
    for position, buffer in enumerate(plan.buffers):
        for axis, extent in enumerate(buffer.shape if buffer.place == "input" else ()):
            sources.setdefault(extent, {"buffer": position, "axis": axis})
    for symbol, typical in plan.dimensions.items():
        if symbol not in sources:
            raise VerifierError(f"the dimension {symbol} is not the extent of any input's axis")
        tables.add("dimensions", name=symbol.name, low=symbol.low, high=symbol.high, typical=typical, **sources[symbol])


def _add_kernels(tables: Tables, executable: Executable, files: Sequence[StoredFile]) -> dict[str, int]:
    sources: dict[str, list[Row]] = {call.kernel: [] for launch in executable.plan.launches for call in launch.calls}
    for module, file in zip(executable.modules, files, strict=True):
        needs = tables.extend("needs", ({"name": need} for need in module.needs))
        row = tables.add("modules", file=tables.add("files", **asdict(file)), needs=needs)
        for kernel in module.kernels:
            if kernel in sources:
                sources[kernel].append({"module": row})
    return {name: tables.add("kernels", name=name, sources=tables.extend("sources", sources[name])) for name in sources}


def _call(tables: Tables, expression: _Expressions, call: Call, kernel: int) -> Row:
    dispatch = call.dispatch
    maps = (_tensor_map(tables, expression, each, call.buffers[each.parameter]) for each in dispatch.tensor_maps)
    return {
        "guard": expression(call.guard),
        "kernel": kernel,
        "pointers": tables.extend("pointers", ({"buffer": buffer} for buffer in call.buffers)),
        "sizes": tables.extend("sizes", ({"value": expression(size)} for size in call.sizes)),
        "blocks": expression(dispatch.blocks),
        "threads": dispatch.threads,
        "shared_bytes": dispatch.shared_bytes,
        "cluster": dispatch.cluster,
        "tensor_maps": tables.extend("tensor_maps", maps),
        "siblings": dispatch.members - 1,
    }


def _tensor_map(tables: Tables, expression: _Expressions, tensor_map: TensorMap, buffer: int) -> Row:
    rank, im2col = len(tensor_map.extents), bool(tensor_map.corners)
    strides: tuple[Index, ...] = (1, *tensor_map.strides)
    boxes = (tensor_map.box[0], *[0] * (rank - 1)) if im2col else tensor_map.box
    corners = ((0, 0), *tensor_map.corners, (0, 0)) if im2col else ((0, 0),) * rank
    axes: list[Row] = [
        {
            "extent": expression(extent),
            "stride": expression(stride),
            "box": box,
            "step": step,
            "lower_corner": lower,
            "upper_corner": upper,
        }
        for extent, stride, box, step, (lower, upper) in zip(
            tensor_map.extents, strides, boxes, tensor_map.steps or (1,) * rank, corners, strict=True
        )
    ]
    return {
        "kind": "im2col" if im2col else "tiled",
        "buffer": buffer,
        "base": expression(tensor_map.base),
        "axes": tables.extend("map_axes", axes),
        "swizzle_bytes": tensor_map.swizzle,
        "pixels": tensor_map.box[1] if im2col else 0,
    }
