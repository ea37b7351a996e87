"""Turns a group with no anchor into instructions on whole tiles. Scalar code does only what those cannot say.

A value's tile has the extent of its form on each axis that it varies along: a full tile, one element a row, or one row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Flag

from buildsys.ir import block, tile
from buildsys.ir.block import Assign, DefineIndex, Element, Expression, For, Number, Statement
from buildsys.ir.block_tiles import GlobalView, Instruction, Operand, TileView, new_tile
from buildsys.ir.dtypes import FP16_OVERFLOW, DType
from buildsys.ir.indexing import extent_of, strides_of
from buildsys.ir.interning import postorder
from buildsys.ir.operations import identity_of
from buildsys.ir.symbolic import Index, Symbol, bounds, ceil_divide, coordinate, minimum, nonnegative, substitute
from buildsys.passes.block.generic import plan_sweeps, row_reductions
from buildsys.passes.block.kernel import parameter_buffers
from buildsys.passes.block.lanes import Frame, Run
from buildsys.passes.block.whole_tiles.abilities import COMPARISONS, is_tile_work
from buildsys.passes.block.whole_tiles.blocks import named

# Any row of this many elements fills whole 32-byte blocks.
_NARROWEST_TILE = 32


class Form(Flag):
    ROWS = 1
    COLUMNS = 2
    FULL = 3


class VectorLowering:
    """Lowers the work on the tile whose first element is at `first_row`, `first_column`."""

    def __init__(self, program: tile.Program, rows: int, columns: int, first_row: Index) -> None:
        self.program, self.shape = program, (rows, columns)
        self.frame = Frame(parameter_buffers(program), 1, 0)
        self.row, self.column = program.axes["row"].symbol, program.axes["column"].symbol
        self.statements: list[Statement] = []
        self.first_row = named("first_row", first_row, self.statements)
        self.rows = named("rows", minimum(rows, program.extent("row") - self.first_row), self.statements)
        self.first_column: Index = 0
        self.columns: Index = 0
        self.tiles: dict[tuple[tile.Operation, Form], TileView] = {}

    def lower(self, first_column: Index) -> list[Statement]:
        self._start_columns_at(first_column)
        sweeps, row_stores = plan_sweeps(self.program)
        for reduces, stores in sweeps:
            totals = {reduce: self._identity(reduce, Form.ROWS) for reduce in reduces}
            with self._along_rows(bool(reduces or stores)):
                for reduce, total in totals.items():
                    self._accumulate(reduce, total)
                for store in stores:
                    self._store(store, Form.FULL)
            self.tiles |= {(reduce, Form.ROWS): total for reduce, total in totals.items()}
        for store in row_stores:
            self._store(store, Form.ROWS)
        return self.statements

    def _start_columns_at(self, first: Index) -> None:
        extent, width = self.program.extent("column"), self.shape[1]
        self.first_column = named("first_column", first, self.statements)
        columns = width if extent % width == 0 else minimum(width, extent - self.first_column)
        self.columns = named("columns", columns, self.statements)

    @contextmanager
    def _nested(self, loops: Sequence[tuple[Symbol, Index]]) -> Iterator[None]:
        outer, known = self.statements, dict(self.tiles)
        self.statements = []
        yield
        for symbol, count in reversed(loops):
            self.statements = [For(symbol, count, "serial", tuple(self.statements))]
        self.statements, self.tiles = outer + self.statements, known

    @contextmanager
    def _along_rows(self, has_work: bool) -> Iterator[None]:
        """A row that is longer than the tile is swept in pieces, and so is one that may be empty."""
        low, high = bounds(self.program.extent("column"))
        if not has_work or not row_reductions(self.program) or (low > 0 and high <= self.shape[1]):
            yield
            return
        pieces = ceil_divide(self.program.extent("column"), self.shape[1])
        piece = coordinate(self.frame.name("piece"), pieces)
        with self._nested([(piece, pieces)]):
            self._start_columns_at(piece * self.shape[1])
            yield
        self.first_column = 0

    def _form(self, operation: tile.Operation) -> Form:
        if self.column not in operation.axes:
            return Form.ROWS
        return Form.FULL if self.row in operation.axes else Form.COLUMNS

    def _new(self, dtype: DType, form: Form) -> TileView:
        rows, height = (self.rows, self.shape[0]) if Form.ROWS in form else (1, 1)
        columns, width = (self.columns, self.shape[1]) if Form.COLUMNS in form else (1, _NARROWEST_TILE)
        return TileView(new_tile(self.frame.name("tile"), dtype, height, width), rows, columns)

    def _emit(self, name: str, result: TileView, *operands: Operand, scratch: TileView | None = None) -> TileView:
        self.statements.append(Instruction(name, (result, *operands), scratch))
        return result

    def _tile(self, root: tile.Operation, form: Form) -> TileView:
        """`root` in its arithmetic type, broadcast to `form`."""

        def pending(operation: tile.Operation) -> list[tile.Operation]:
            if (operation, self._form(operation)) in self.tiles or not isinstance(operation, tile.Apply):
                return []
            return [
                each for each in operation.operands if isinstance(each, tile.Apply) and is_tile_work(each, self.column)
            ]

        if (root, form) in self.tiles:
            return self.tiles[root, form]
        if isinstance(root, tile.Splat) and root.dtype is DType.FLOAT32:
            return self._emit("fill", self._new(root.dtype, form), Number(root.value, root.dtype))
        for operation in postorder([root], pending):
            own = self._form(operation)
            if (operation, own) not in self.tiles and (operation is root or operation.dtype is DType.FLOAT32):
                self.tiles[operation, own] = self._compute(operation, own)
        own = self._form(root)
        if own is not form:
            name = "expand_rows" if own is Form.ROWS else "expand_columns"
            source = self.tiles[root, own]
            if form is Form.COLUMNS:  # A value that varies along no axis is held once for each row, and one is enough.
                source = TileView(source.tile, 1, source.columns)
            self.tiles[root, form] = self._emit(name, self._new(root.dtype, form), source)
        return self.tiles[root, form]

    def _compute(self, operation: tile.Operation, form: Form) -> TileView:
        if isinstance(operation, tile.Reduce):
            total = self._identity(operation, form)
            with self._nested([(axis, extent_of(axis)) for axis in operation.over]):
                self._accumulate(operation, total)
            return total
        if not is_tile_work(operation, self.column):
            return self._by_scalars(operation, operation.dtype, form)
        if isinstance(operation, tile.Load):
            return self._converted(self._load(operation, form), operation.dtype, form)
        assert isinstance(operation, tile.Apply)
        name, operands, result = operation.operation, operation.operands, self._new(operation.dtype, form)
        if name == "cast":
            return self._converted(
                self._converted(self._tile(operands[0], form), operation.type, form), operation.dtype, form
            )
        if name == "select":
            mask = self._mask(operands[0], form)
            scratch = TileView(new_tile(self.frame.name("tile"), DType.UINT32, 1, 16), 1, 16)
            return self._emit(name, result, mask, *(self._tile(each, form) for each in operands[1:]), scratch=scratch)
        if name in ("add", "mul", "min", "max") and isinstance(operands[0], tile.Splat):
            operands = operands[::-1]
        if isinstance(number := operands[-1], tile.Splat) and len(operands) == 2:
            value = Number(-number.value if name == "sub" else number.value, number.type)
            return self._emit("add" if name == "sub" else name, result, self._tile(operands[0], form), value)
        return self._emit(name, result, *(self._tile(each, form) for each in operands))

    def _converted(self, view: TileView, dtype: DType, form: Form) -> TileView:
        return view if view.tile.dtype is dtype else self._emit("convert", self._new(dtype, form), view)

    def _mask(self, condition: tile.Operation, form: Form) -> TileView:
        """One bit an element."""
        if isinstance(condition, tile.Apply) and is_tile_work(condition, self.column):
            mode, sides = COMPARISONS[condition.operation], (condition.operands[0], condition.operands[-1])
        else:
            mode, sides = "not_equal", (tile.Apply("cast", (condition,), DType.FLOAT32), tile.Splat(0.0, DType.FLOAT32))
        left, right = (self._tile(side, form) for side in sides)
        bits = new_tile(self.frame.name("mask"), DType.UINT8, left.tile.rows, -(-left.tile.columns // 256) * 32)
        return self._emit("compare", TileView(bits, left.rows, ceil_divide(left.columns, 8)), left, right, mode)

    def _identity(self, reduce: tile.Reduce, form: Form) -> TileView:
        identity = tile.Splat(identity_of(reduce.combiner, reduce.type), reduce.type)
        return (
            self._tile(identity, form)
            if reduce.type is DType.FLOAT32
            else self._by_scalars(identity, reduce.type, form)
        )

    def _accumulate(self, reduce: tile.Reduce, total: TileView) -> None:
        along_rows = reduce.over == (self.column,)
        form = Form.FULL if along_rows else self._form(reduce)
        if reduce.type is not DType.FLOAT32 or (along_rows and reduce.combiner == "mul"):
            with self._each_element(form, [reduce.operand]) as (run, element):
                place = element(total)
                combined = block.Apply(reduce.combiner, (element(total), run.value(reduce.operand)), reduce.type)
                run.before.append(Assign(place, combined))
            return
        part = self._tile(reduce.operand, form)
        if along_rows:
            scratch = self._new(reduce.type, Form.FULL)
            part = self._emit(f"row_{reduce.combiner}", self._new(reduce.type, Form.ROWS), part, scratch=scratch)
        self._emit(reduce.combiner, total, total, part)

    def _matrix(self, parameter: int, offset: Index, form: Form) -> GlobalView | None:
        """The whole tile as one strided access, if it is one. A transfer's gap between rows cannot be negative."""
        affine, has_rows = strides_of(offset, (self.row, self.column)), self.rows != 1 and Form.ROWS in form
        width = extent_of(self.column) if Form.COLUMNS in form else 1
        if affine is None or affine[0][1] != (Form.COLUMNS in form):
            return None
        if has_rows and not nonnegative(affine[0][0] - width):
            return None
        start = substitute(offset, {self.row: self.first_row, self.column: self.first_column})
        like = self._new(DType.FLOAT32, form)
        shape = (like.tile.rows, like.tile.columns)
        return GlobalView(
            Element(self.frame.parameters[parameter], start),
            like.rows,
            like.columns,
            affine[0][0] if has_rows else like.columns,
            shape,
        )

    def _line(self, start: Element, view: TileView, row: Index) -> tuple[TileView, GlobalView]:
        line = GlobalView(start, 1, view.columns, view.columns, (1, view.tile.columns))
        return TileView(view.tile, 1, view.columns, row), line

    def _load(self, load: tile.Load, form: Form) -> TileView:
        result = self._new(load.type, form)
        if not load.valid and not load.gather and (matrix := self._matrix(load.parameter, load.offset, form)):
            return self._emit("move", result, matrix)
        if load.valid or load.gather:
            self._emit("fill", result, Number(0, load.type))
        with self._each_element(form & Form.ROWS, load.gather) as (run, element):
            gather = [run.value(each) for each in load.gather]
            offset = substitute(load.offset, {self.column: self.first_column})
            start = Element(self.frame.parameters[load.parameter], offset, gather[0] if gather else None)
            line = self._line(start, result, element(result).index // result.tile.columns)
            run.before.append(Instruction("move", line, guard=block.all_hold(load.valid, *gather[1:])))
        return result

    def _store(self, store: tile.Store, form: Form) -> None:
        buffer = self.frame.parameters[store.parameter]
        if store.check:
            self._check(store.check, form)
        if store.value.dtype is DType.FLOAT32:
            source = self._converted(self._tile(store.value, form), buffer.dtype, form)
        else:
            source = self._by_scalars(store.value, buffer.dtype, form)
        affine = strides_of(store.offset, [self.column])
        if matrix := self._matrix(store.parameter, store.offset, form):
            self.statements.append(Instruction("move", (matrix, source)))
        elif form is Form.ROWS or (affine is not None and affine[0] == (1,)):
            with self._each_element(Form.ROWS, []) as (run, element):
                start = Element(buffer, substitute(store.offset, {self.column: self.first_column}))
                line = self._line(start, source, element(source).index // source.tile.columns)
                run.before.append(Instruction("move", line[::-1]))
        else:
            # Scalar stores to global memory go through a cache that cores do not share, so even these are moves.
            single = TileView(new_tile(self.frame.name("tile"), buffer.dtype, 1, _NARROWEST_TILE), 1, 1)
            with self._each_element(form, []) as (run, element):
                run.before.append(Assign(Element(single.tile, 0), element(source)))
                run.before.append(Instruction("move", self._line(Element(buffer, store.offset), single, 0)[::-1]))

    def _check(self, check: tile.Check, form: Form) -> None:
        """The vector unit finds each row's largest finite magnitude, which leaves the scalar unit one test a row."""
        assert check.kind == "fp16"
        size = tile.Apply("abs", (check.value,), DType.FLOAT32)
        is_finite = tile.Apply("less", (size, tile.Splat(math.inf, DType.FLOAT32)), DType.BOOL)
        largest: tile.Operation = tile.Apply("select", (is_finite, size, tile.Splat(0.0, DType.FLOAT32)), DType.FLOAT32)
        with self._nested([]):
            if form is Form.FULL:
                largest = tile.Reduce("max", largest, (self.column,), DType.FLOAT32)
                self.tiles[largest, Form.ROWS] = total = self._identity(largest, Form.ROWS)
                self._accumulate(largest, total)
            with self._each_element(Form.ROWS, [largest]) as (run, _):
                limit = Number(FP16_OVERFLOW, DType.FLOAT32)
                overflows = block.Apply("less_equal", (limit, run.value(largest)), DType.BOOL)
                code = Element(self.frame.parameters[check.code.parameter], check.code.offset)
                run.before.append(block.If(overflows, (Assign(Element(block.STATUS, 0), code),)))

    def _by_scalars(self, operation: tile.Operation, dtype: DType, form: Form) -> TileView:
        result = self._new(dtype, form)
        with self._each_element(form, [operation]) as (run, element):
            value = run.value(operation)
            run.before.append(Assign(element(result), value))
        return result

    @contextmanager
    def _each_element(
        self, form: Form, roots: Sequence[tile.Operation]
    ) -> Iterator[tuple[Run, Callable[[TileView], Element]]]:
        """Scalar loops over a form. What tile instructions can do of `roots` is done first, and read back."""

        def is_read_back(operation: tile.Operation) -> bool:
            is_arithmetic = isinstance(operation, tile.Apply) and operation.dtype is DType.FLOAT32
            return isinstance(operation, tile.Reduce) or (is_arithmetic and is_tile_work(operation, self.column))

        parts = postorder(roots, lambda operation: () if is_read_back(operation) else operation.children)
        views = {each: self._tile(each, self._form(each)) for each in parts if is_read_back(each)}
        down = coordinate("down", self.shape[0]) if Form.ROWS in form else None
        across = coordinate("across", self.shape[1]) if Form.COLUMNS in form else None

        def element(view: TileView) -> Element:
            row = down if down and view.rows != 1 else 0
            return Element(view.tile, row * view.tile.columns + (across if across and view.columns != 1 else 0))

        known: dict[tile.Operation, Expression] = {}
        run = Run(self.frame, {}, 1, known)
        for operation, view in views.items():
            run.known[operation] = variable = block.Variable(self.frame.name("v"), operation.dtype)
            run.before.append(block.Define(variable, element(view)))
        yield run, element
        body = run.statements()
        for step, axis, first, count in (
            (across, self.column, self.first_column, self.columns),
            (down, self.row, self.first_row, self.rows),
        ):
            if step:
                body = [For(step, count, "serial", (DefineIndex(axis, first + step), *body))]
        self.statements += body
