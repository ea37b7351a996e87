"""Breaks tile operations into statements that compute a *run*: a few adjacent elements, one in each vector lane."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from buildsys.ir import block, tile
from buildsys.ir.block import Allocate, Assign, Buffer, Copy, Define, Element, Expression, For, If, Number, Statement
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import extent_of, strides_of
from buildsys.ir.interning import postorder
from buildsys.ir.operations import identity_of
from buildsys.ir.symbolic import (
    Index,
    Shape,
    Symbol,
    bounds,
    ceil_divide,
    coordinate,
    minimum,
    nonnegative,
    substitute,
    symbols,
)

# Loops over a window with at most this many steps are unrolled.
_UNROLLED_WINDOW = 3
# A GPU thread overlaps a window's loads only as far as the loop is unrolled, which it is up to this many operations.
_UNROLLED_OPERATIONS = 128
# A serial sum's rounding error grows with its length, so a longer one than this is added up in blocks.
SERIAL_TERMS, BLOCK_TERMS = 256, 64


@dataclass
class Frame:
    """What all the runs of one function share. Without `vector_bytes`, the vendor's compiler vectorises lane loops."""

    parameters: tuple[Buffer, ...]
    lanes: int
    vector_bytes: int
    counter: itertools.count[int] = field(default_factory=itertools.count)
    reductions: tuple[tile.Reduce, ...] = ()  # Those over one window share a loop.
    defers_stores: bool = False  # until all lanes have loaded, since a compiler must assume that they may alias

    @property
    def lane(self) -> Symbol:
        return coordinate("lane", self.lanes)

    def name(self, stem: str) -> str:
        return f"{stem}{next(self.counter)}"

    def local(self, stem: str, dtype: DType, size: int | None = None) -> Buffer:
        return Buffer(self.name(stem), dtype, "local", size or self.lanes)

    def fill(self, buffer: Buffer, value: float) -> Statement:
        assignment = Assign(Element(buffer, self.lane), Number(value, buffer.dtype.arithmetic))
        return For(self.lane, self.lanes, "lanes", (assignment,))


class Run:
    """Collects the statements for `count` lanes. What is the same in every lane is computed once, ahead of them.

    `bindings` gives each of the tile's axes its index, and `known` the operations that have been computed elsewhere.
    """

    def __init__(
        self, frame: Frame, bindings: Mapping[Symbol, Index], count: Index, known: Mapping[tile.Operation, Expression]
    ) -> None:
        self.frame, self.bindings, self.count, self.inherited = frame, bindings, count, known
        self.known = dict(known)
        self.varying: set[Expression] = {each for each in known.values() if isinstance(each, Element)}
        self.before: list[Statement] = []
        self.inside: list[Statement] = []
        self.after: list[Statement] = []
        self.checks: list[Statement] = []  # last, so that no store waits for them

    def statements(self) -> list[Statement]:
        loop = [For(self.frame.lane, self.count, "lanes", tuple(self.inside))] if self.inside else []
        return [*self.before, *loop, *self.after, *self.checks]

    def value(self, root: tile.Operation) -> Expression:
        def pending(operation: tile.Operation) -> tuple[tile.Operation, ...]:
            has_own_loop = isinstance(operation, tile.Reduce | tile.Recompute)
            return () if operation in self.known or has_own_loop else operation.children

        for operation in postorder([root], pending):
            if operation not in self.known:
                self.known[operation] = self._lower(operation)
        return self.known[root]

    def write(self, buffer: Buffer, root: tile.Operation, start: Index = 0) -> None:
        """Puts the run's values of `root` in a local buffer."""
        if isinstance(root, tile.Load) and root.type is buffer.dtype and start == 0:
            for each in root.gather:
                self.value(each)
            copies = self._copy_in(root, buffer)
            if copies:
                self.before += copies
                return
        value = self.value(root)
        self.inside.append(Assign(Element(buffer, start + self.frame.lane), value))

    def accumulate(self, buffer: Buffer, reduce: tile.Reduce) -> None:
        partial, value = Element(buffer, self.frame.lane), self.value(reduce.operand)
        self.inside.append(Assign(partial, block.Apply(reduce.combiner, (partial, value), reduce.type)))

    def store(self, store: tile.Store, conditions: Shape = ()) -> None:
        buffer, offset = self.frame.parameters[store.parameter], substitute(store.offset, self.bindings)
        scatter = [self.value(each) for each in store.scatter]
        guard = block.all_hold((condition for condition in conditions if not nonnegative(condition)), *scatter[1:])
        self.check(store.check)
        start, width = self._vector_access(buffer, offset)
        if scatter:
            width = math.gcd(width, known_factor(store.scatter[0])) if self.varying.isdisjoint(scatter) else 1
        if width > 1:
            staged = self.frame.local("stored", buffer.dtype)
            self.before.append(Allocate(staged))
            self.write(staged, store.value)
            steps = range(0, self.frame.lanes, width)
            self.after += _when(
                guard, [Copy(Element(buffer, start + i, *scatter[:1]), Element(staged, i), width) for i in steps]
            )
        elif self.frame.defers_stores:
            staged, lane = self.frame.local("deferred", buffer.dtype), self.frame.lane
            self.before.append(Allocate(staged))
            self.write(staged, store.value)
            storing = _when(guard, [Assign(Element(buffer, offset), Element(staged, lane))])
            self.after.append(For(lane, self.count, "lanes", tuple(storing)))
        else:
            value = self.value(store.value)
            self.inside += _when(guard, [Assign(Element(buffer, offset, *scatter[:1]), value)])

    def check(self, check: tile.Check | None) -> None:
        if check:
            values, value = self.frame.local("checked", DType.FLOAT32), self.value(check.value)
            self.before += [Allocate(values), *([self.frame.fill(values, 0)] if self.count != self.frame.lanes else [])]
            self.inside.append(Assign(Element(values, self.frame.lane), value))
            code = Element(self.frame.parameters[check.code.parameter], check.code.offset)
            self.checks.append(block.Check(check.kind, values, code))

    def _lower(self, operation: tile.Operation) -> Expression:
        if isinstance(operation, tile.Splat):
            return Number(operation.value, operation.type)
        if isinstance(operation, tile.Iota):
            index = substitute(operation.index, self.bindings)
            index = self._uniform_if_possible(index) if operation.type is DType.BOOL else index
            return self._define(block.Integer(index, operation.type), self.frame.lane in symbols(index))
        if isinstance(operation, tile.Load):
            return self._load(operation)
        if isinstance(operation, tile.Reduce):
            return self._reduce_window(operation)
        if isinstance(operation, tile.Recompute):
            return self._recompute(operation)
        assert isinstance(operation, tile.Apply)
        operands = tuple(self.known[operand] for operand in operation.operands)
        if operation.operation == "require":
            failed = block.Apply("not", operands[1:], DType.BOOL)
            report = If(failed, (Assign(Element(block.STATUS, 0), Number(block.BAD_INDEX, DType.INT32)),))
            (self.inside if operands[1] in self.varying else self.before).append(report)
            return operands[0]
        return self._define(
            block.Apply(operation.operation, operands, operation.type), not self.varying.isdisjoint(operands)
        )

    def _define(self, value: Expression, varies: bool) -> Expression:
        variable = block.Variable(self.frame.name("v"), value.dtype)
        (self.inside if varies else self.before).append(Define(variable, value))
        if varies:
            self.varying.add(variable)
        return variable

    def _uniform_if_possible(self, condition: Index) -> Index:
        """An equivalent condition that is the same in all lanes, if there is one."""
        coarse = condition // self.frame.lanes
        lane = self.frame.lane
        return coarse if lane in symbols(condition) and lane not in symbols(coarse) else condition

    def _conditions(self, load: tile.Load) -> Shape:
        conditions = (self._uniform_if_possible(substitute(condition, self.bindings)) for condition in load.valid)
        return tuple(condition for condition in conditions if not nonnegative(condition))

    def _element(self, load: tile.Load, offset: Index, guarded: bool = True) -> Element:
        gather = [self.known[each] for each in load.gather]
        guard = block.all_hold(self._conditions(load), *gather[1:]) if guarded else None
        return Element(self.frame.parameters[load.parameter], offset, gather[0] if gather else None, guard)

    def _guard_varies(self, load: tile.Load) -> bool:
        in_conditions = any(self.frame.lane in symbols(condition) for condition in self._conditions(load))
        return in_conditions or any(self.known[each] in self.varying for each in load.gather)

    def _load(self, load: tile.Load) -> Expression:
        staged = self.frame.local("loaded", load.type)
        if copies := self._copy_in(load, staged):
            self.before += [Allocate(staged), *copies]
            return self._define(Element(staged, self.frame.lane), True)
        offset = substitute(load.offset, self.bindings)
        return self._define(self._element(load, offset), self.frame.lane in symbols(offset) or self._guard_varies(load))

    def _copy_in(self, load: tile.Load, target: Buffer) -> list[Statement]:
        """Vector moves that do the load, or nothing if they cannot."""
        start, width = self._vector_access(
            self.frame.parameters[load.parameter], substitute(load.offset, self.bindings)
        )
        if load.gather:
            width = math.gcd(width, known_factor(load.gather[0]))
        if width == 1 or self._guard_varies(load):
            return []
        steps = range(0, self.frame.lanes, width)
        copies = tuple(Copy(Element(target, i), self._element(load, start + i, guarded=False), width) for i in steps)
        guard = self._element(load, start).guard
        return [If(guard, copies, (self.frame.fill(target, 0),))] if guard else list(copies)

    def _vector_access(self, buffer: Buffer, offset: Index) -> tuple[Index, int]:
        """The first lane's offset, and the widest move that is provably aligned."""
        affine = strides_of(offset, [self.frame.lane])
        if affine is None or affine[0] != (1,) or self.count != self.frame.lanes:
            return 0, 1
        width = math.gcd(self.frame.lanes, max(1, self.frame.vector_bytes // buffer.dtype.bytes))
        while affine[1] % width != 0:
            width //= 2
        return affine[1], width

    def _reduce_window(self, reduce: tile.Reduce) -> Expression:
        """A reduction over axes of its own is a loop in which each lane keeps its own total."""
        together = [each for each in self.frame.reductions if each.over == reduce.over] or [reduce]
        totals = {each: self.frame.local("totals", each.type) for each in together}
        is_long = math.prod(bounds(extent_of(axis))[1] for axis in reduce.over) > SERIAL_TERMS
        is_blocked = [each for each in together if is_long and each.combiner == "add" and each.type.is_float]
        blocks = {each: self.frame.local("block", each.type) for each in is_blocked}
        step = Run(self.frame, self.bindings, self.count, self.inherited)
        for each, buffer in totals.items():
            step.accumulate(blocks.get(each, buffer), each)
            self.before += [Allocate(buffer), self.frame.fill(buffer, identity_of(each.combiner, each.type))]
        body = step.statements()
        steps, operations = 1, len(tile.walk([reduce.operand]))
        for axis in reversed(reduce.over):
            inner, steps = steps, steps * bounds(extent_of(axis))[1]
            if blocks and inner <= BLOCK_TERMS < steps:
                sums = {buffer: totals[each] for each, buffer in blocks.items()}
                body = [sum_in_blocks(self.frame, axis, extent_of(axis), BLOCK_TERMS // inner, body, sums)]
                continue
            limit = _UNROLLED_OPERATIONS // operations if self.frame.vector_bytes else 0
            unrolled = steps <= max(limit, _UNROLLED_WINDOW * (axis is reduce.over[-1]))
            body = [For(axis, extent_of(axis), "unrolled" if unrolled else "serial", tuple(body))]
        self.before += body
        self.known |= {each: self._define(Element(buffer, self.frame.lane), True) for each, buffer in totals.items()}
        return self.known[reduce]

    def _window_loops(self, reduce: tile.Reduce, total: Element | block.Variable, unrolls: bool) -> list[Statement]:
        step = Run(self.frame, self.bindings, self.count, self.inherited)
        combined = block.Apply(reduce.combiner, (total, step.value(reduce.operand)), reduce.type)
        step.inside.append(Assign(total, combined))
        body = step.statements()
        steps = math.prod(bounds(extent_of(axis))[1] for axis in reduce.over)
        whole = self.frame.vector_bytes and steps * len(tile.walk([reduce.operand])) <= _UNROLLED_OPERATIONS
        for axis in reversed(reduce.over):
            unrolled = whole or (axis is reduce.over[-1] and bounds(extent_of(axis))[1] <= _UNROLLED_WINDOW)
            body = [For(axis, extent_of(axis), "unrolled" if unrolls and unrolled else "serial", tuple(body))]
        return body

    def _recompute(self, operation: tile.Recompute) -> Expression:
        """The run pays a comparison for each lane and one branch, and skips the fallback if every lane is finite."""
        frame, dtype = self.frame, operation.type
        uniform = {each: known for each, known in self.known.items() if known not in self.varying}
        quick = Run(frame, self.bindings, self.count, {**self.inherited, **uniform})
        value = quick.value(operation.value)
        (result, declared), (total, zeroed) = self._zeros("checked", dtype), self._zeros("totals", dtype)
        is_needed = block.Variable(frame.name("needed"), DType.BOOL)
        is_bad = block.Apply("not", (self._is_finite(value),), DType.BOOL)
        quick.inside += [Assign(result, value), Assign(is_needed, block.Apply("or", (is_needed, is_bad), DType.BOOL))]
        loops = self._window_loops(operation.fallback, total, unrolls=False)
        mended = Assign(result, block.Apply("select", (self._is_finite(result), result, total), dtype))
        self.before += [declared[0], Define(is_needed, Number(False, DType.BOOL)), *quick.statements()]
        self.before.append(If(is_needed, (*zeroed, *loops, For(frame.lane, self.count, "lanes", (mended,)))))
        return self._define(result, frame.lanes > 1)

    def _zeros(self, stem: str, dtype: DType) -> tuple[Element | block.Variable, list[Statement]]:
        """A value for each lane, and the statements that declare and zero it. A scalar unit may have no arrays."""
        if self.frame.lanes == 1:
            variable = block.Variable(self.frame.name(stem), dtype)
            return variable, [Define(variable, Number(0, dtype))]
        buffer = self.frame.local(stem, dtype)
        return Element(buffer, self.frame.lane), [Allocate(buffer), self.frame.fill(buffer, 0)]

    def _is_finite(self, value: Expression) -> Expression:
        size = block.Apply("abs", (value,), value.dtype)
        return block.Apply("less", (size, Number(math.inf, value.dtype)), DType.BOOL)


def sum_in_blocks(
    frame: Frame, axis: Symbol, count: Index, length: int, body: list[Statement], sums: Mapping[Buffer, Buffer]
) -> Statement:
    """A loop over `axis` in which each block of steps adds up its own `sums`, and then adds them to the totals."""
    number, step = coordinate(frame.name("part"), ceil_divide(count, length)), coordinate(frame.name("term"), length)
    position = block.DefineIndex(axis, number * length + step)
    steps = length if count % length == 0 else minimum(length, count - number * length)
    statements: list[Statement] = [For(step, steps, "serial", (position, *body))]
    for own, total in sums.items():
        pair = Element(total, frame.lane), Element(own, frame.lane)
        adding = For(frame.lane, frame.lanes, "lanes", (Assign(pair[0], block.Apply("add", pair, own.dtype)),))
        statements = [Allocate(own), frame.fill(own, 0), *statements, adding]
    return For(number, ceil_divide(count, length), "serial", tuple(statements))


def lower_run(
    frame: Frame,
    axis: Symbol,
    chunk: Index,
    known: Mapping[tile.Operation, Expression],
    work: Callable[[Run], None],
    padded: Buffer | None = None,
) -> list[Statement]:
    """Does `work` on the `chunk`th run along `axis`, which may hang over the end; `padded` gets zeros there."""
    bindings = {axis: chunk * frame.lanes + frame.lane}

    def statements(count: Index) -> list[Statement]:
        run = Run(frame, bindings, count, known)
        work(run)
        return run.statements()

    whole = statements(frame.lanes)
    remaining = extent_of(axis) - chunk * frame.lanes
    if extent_of(axis) % frame.lanes == 0:
        return whole
    # A C compiler vectorises a loop of a known count with no remainder loop.
    is_known = not frame.vector_bytes and isinstance(extent_of(axis), int)
    count = extent_of(axis) % frame.lanes if is_known else minimum(frame.lanes, remaining)
    partial = [*([frame.fill(padded, 0)] if padded else []), *statements(count)]
    gains_by_being_whole = not frame.vector_bytes or any(isinstance(part, Copy) for part in block.parts(whole))
    if not gains_by_being_whole or bounds(remaining)[1] < frame.lanes:
        return partial
    return [If(block.Integer(remaining - frame.lanes, DType.BOOL), tuple(whole), tuple(partial))]


def when(conditions: Shape, body: list[Statement]) -> list[Statement]:
    """`body`, under a test of those conditions that are not proved."""
    return _when(block.all_hold(condition for condition in conditions if not nonnegative(condition)), body)


def _when(guard: Expression | None, body: list[Statement]) -> list[Statement]:
    return [If(guard, tuple(body))] if guard else body


def known_factor(operation: tile.Operation) -> int:
    """A number that divides every element of an integer tile."""
    if isinstance(operation, tile.Splat):
        return int(operation.value)
    if isinstance(operation, tile.Apply) and operation.operation in ("add", "mul"):
        left, right = map(known_factor, operation.operands)
        return math.gcd(left, right) if operation.operation == "add" else left * right
    return 1
