"""GEMMs, convolutions and attention's two GEMMs on the cube unit, for templates/ascend/cube.cpp.j2.

Each axis is cut into an inner part, along which every operand has one stride, and outer parts that become loops. So a
convolution is an implicit GEMM: a tile's rows lie along one line of the image, and each filter line is a step of K.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from buildsys.ir import block, tile
from buildsys.ir.block import Element, For, Kernel, Statement
from buildsys.ir.block_tiles import GlobalView, Instruction, Part, TileView, new_tile
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, strides_of, unflatten
from buildsys.ir.symbolic import (
    Index,
    Symbol,
    bounds,
    ceil_divide,
    coordinate,
    evaluate,
    from_terms,
    minimum,
    nonnegative,
    product,
    substitute,
    terms,
    total,
)
from buildsys.ir.target import TileRequest, TilingError, choose, require_multiple
from buildsys.ir.tile import Kind, Program, Schedule
from buildsys.passes.block.kernel import parameter_buffers
from buildsys.passes.block.whole_tiles.blocks import named
from buildsys.targets.ascend.chips import Chip
from buildsys.targets.ascend.tasks import Work, first_that_fits, make_core_kernel

_FRACTAL = 16
_MOST_STEPS = 4  # of L0 in one tile of L1: each takes an event
_REUSING_TILES = 4  # tiles of columns in a task, when they can share one tile of rows
_AXES = ("row", "column", "depth")


@dataclass(frozen=True)
class _Matrices:
    """The three tensors' offsets over `outer` and `inner` coordinates of each axis."""

    outer: Mapping[str, Symbol]
    inner: Mapping[str, Symbol]
    accesses: Mapping[str, tuple[int, Index]]  # left, right, store -> parameter, offset

    def extent(self, axis: str) -> Index:
        return self.inner[axis].extent or 0

    def stride(self, operand: str, axis: str) -> Index:
        affine = strides_of(self.accesses[operand][1], [self.inner[axis]])
        return affine[0][0] if affine else -1


@dataclass(frozen=True)
class CubeTemplate:
    chip: Chip
    name: str = "cube"
    kind: Kind = "contract"

    def refusal(self, program: Program) -> str | None:
        return None

    def schedules(self, program: Program, request: TileRequest) -> list[Schedule]:
        matrices = _matrices(program)
        for name, size in (("m", request.m), ("n", request.n), ("k", request.k), ("inner k", request.inner.get("k"))):
            require_multiple(name, size, _FRACTAL)
        for key, whole in (("m", request.m), ("n", request.n)):
            choose(
                f"the inner {key}", request.inner.get(key), (whole or 0,), (), "L0 takes a tile's whole side at once"
            )

        def fitted(axis: str, largest: int) -> int:
            return min(largest, -(-max(1, bounds(matrices.extent(axis))[1]) // _FRACTAL) * _FRACTAL)

        rows, columns = request.m or fitted("row", 128), request.n or fitted("column", 128)
        step = request.inner.get("k") or min(fitted("depth", 256 // program.operand_type.bytes), request.k or 256)
        depth = request.k or -(-fitted("depth", step * _MOST_STEPS) // step) * step
        if depth % step or depth > step * _MOST_STEPS:
            nearest = min(_MOST_STEPS, -(-depth // step)) * step
            raise TilingError(
                f"k is {depth}, but must be 1 to {_MOST_STEPS} times its inner {step}; the nearest is {nearest}"
            )
        whole = bounds(matrices.extent("depth") * (matrices.outer["depth"].extent or 0))[1]
        if (request.l1_reuse or 1) > 1 and (whole > depth or matrices.outer["depth"].extent != 1):
            raise TilingError(
                f"l1_reuse is {request.l1_reuse}, but a tile stays in L1 only if its k of {depth} spans the depth "
                f"of {whole} in one run; the nearest legal value is 1"
            )
        options = {"step": step, "buffers": request.buffers or 2}
        schedule = Schedule(self.name, {"row": rows, "column": columns, "depth": depth}, options, {}, request.l1_reuse)
        return [first_that_fits([schedule], partial(_work, program), self.chip)]

    def cost(self, program: Program, schedule: Schedule, sizes: Mapping[Symbol, int]) -> float:
        """Unmeasured: it only counts tasks."""
        return float(evaluate(schedule.tasks(program), sizes))

    def lower(self, program: Program, schedule: Schedule, name: str) -> Kernel:
        return make_core_kernel(program, schedule, name, _work(program, schedule), self.chip, self.chip.cube_cores)


def _matrices(program: Program) -> _Matrices:
    reads = {name: each.load for name, each in program.accesses.items() if isinstance(each, tile.Read)}
    accesses = {name: (load.parameter, load.offset) for name, load in reads.items()}
    outer, inner = {"batch": program.axes["batch"].symbol}, {}
    for name in _AXES:
        axis = program.axes[name]
        for cut in range(max(1, len(axis.parts))):
            outer[name] = coordinate(f"outer_{name}", product(axis.parts[:cut]))
            inner[name] = coordinate(f"inner_{name}", product(axis.parts[cut:]))
            mapping = {axis.symbol: outer[name] * product(axis.parts[cut:]) + inner[name] if cut else inner[name]}
            attempt = {key: (parameter, substitute(offset, mapping)) for key, (parameter, offset) in accesses.items()}
            if all(strides_of(offset, [inner[name]]) is not None for _, offset in attempt.values()):
                break
        else:
            # Every tensor has one stride along the last part, even where the algebra cannot divide its extent out.
            start = {axis.symbol: outer[name] * axis.parts[-1]}
            attempt = {
                key: (parameter, substitute(offset, start) + inner[name] * _last_stride(offset, axis))
                for key, (parameter, offset) in accesses.items()
            }
        accesses = attempt
    return _Matrices(outer, inner, accesses)


def _last_stride(offset: Index, axis: tile.Axis) -> Index:
    """Within a run of the last part, only the axis itself and its remainder by that part change."""
    moving = (axis.symbol, axis.symbol % axis.parts[-1])
    return total(
        from_terms({tuple(atom for atom in atoms if atom not in moving): factor})
        for atoms, factor in terms(offset).items()
        if any(atom in moving for atom in atoms)
    )


def _work(program: Program, schedule: Schedule) -> Work:
    matrices, size = _matrices(program), schedule.tile
    tiles = {axis: ceil_divide(matrices.extent(axis), size[axis]) for axis in _AXES}
    outer_extents = {name: symbol.extent or 0 for name, symbol in matrices.outer.items()}
    steps = outer_extents["depth"] * tiles["depth"]
    together = (schedule.reuse or _REUSING_TILES) if steps == 1 and tiles["column"] != 1 else 1
    grid = [
        *(outer_extents[name] for name in ("batch", "row", "column")),
        tiles["row"],
        ceil_divide(tiles["column"], together),
    ]
    task = coordinate("task", product(grid))
    per_task: list[Statement] = []
    per_column_tile: list[Statement] = []
    body: list[Statement] = []
    names = ("batch", "outer_row", "outer_column", "row_tile", "column_group")
    *outer, row_tile, column_group = (named(*pair, per_task) for pair in zip(names, unflatten(task, grid), strict=True))
    column_turn, step = coordinate("column_turn", together), coordinate("step", steps)
    depth_outer, depth_tile = unflatten(step if steps != 1 else 0, (outer_extents["depth"], tiles["depth"]))
    column_tile = column_group * together + (column_turn if together > 1 else 0)
    first: dict[str, Index] = {}
    valid: dict[str, Index] = {}
    for axis, number, scope in zip(
        _AXES, (row_tile, column_tile, depth_tile), (per_task, per_column_tile, body), strict=True
    ):
        first[axis], extent = number * size[axis] if tiles[axis] != 1 else 0, matrices.extent(axis)
        count = size[axis] if extent % size[axis] == 0 else minimum(size[axis], extent - first[axis])
        valid[axis] = named(f"{axis}s", count, scope)
    origin = bind(matrices.outer.values(), (*outer, depth_outer)) | {matrices.inner[a]: first[a] for a in _AXES}

    def view(operand: str, down: str, across: str) -> GlobalView:
        parameter, offset = matrices.accesses[operand]
        transposed = matrices.stride(operand, across) != 1
        along, between = (down, across) if transposed else (across, down)
        start = Element(parameter_buffers(program)[parameter], substitute(offset, origin))
        stride = matrices.stride(operand, between) if matrices.extent(between) != 1 else matrices.extent(along)
        return GlobalView(start, valid[down], valid[across], stride, (size[down], size[across]), transposed)

    acc = TileView(new_tile("acc", DType.FLOAT32, size["row"], size["column"]), valid["row"], valid["column"])
    left, right, share = view("left", "row", "depth"), view("right", "depth", "column"), schedule.options["step"]
    for start in range(0, min(size["depth"], bounds(matrices.extent("depth"))[1]), share):
        depth = minimum(share, valid["depth"] - start)
        operands = (
            Part(left, (0, start), valid["row"], depth, (size["row"], share)),
            Part(right, (start, 0), depth, valid["column"], (share, size["column"])),
        )
        accumulates = (
            block.Integer(step - 1, DType.BOOL) if steps != 1 and not start else block.Number(start > 0, DType.BOOL)
        )
        guard = None if not start or nonnegative(depth - 1) else block.Integer(valid["depth"] - start - 1, DType.BOOL)
        body.append(Instruction("matmul", (acc, *operands, accumulates), guard=guard))
    if steps != 1:
        body = [For(step, steps, "serial", tuple(body))]
    body = [*per_column_tile, *body, Instruction("move", (view("store", "row", "column"), acc))]
    if together > 1:
        body = [For(column_turn, minimum(together, tiles["column"] - column_group * together), "serial", tuple(body))]
    return Work(task, product(grid), [*per_task, *body])
