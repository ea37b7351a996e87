"""Evaluates Tensor IR with NumPy, for folding constants and for checking passes. No bundle ever runs through it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from buildsys.ir import scalar, symbolic
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, bounds_conditions, coordinates, extent_of, strides_of
from buildsys.ir.operations import Array, compute, from_fp8, identity_of
from buildsys.ir.scalar import Apply, Holds, Integer, Literal, Load, Scalar, Value
from buildsys.ir.symbolic import Shape, Symbol
from buildsys.ir.tensor import (
    STATUS,
    Attention,
    Contract,
    Graph,
    Loop,
    Map,
    Node,
    RaggedAttention,
    Recompute,
    Reduce,
    Scatter,
)

# Is shown each graph or body whenever it has run, with all values so far and the dimensions' sizes.
Observer: TypeAlias = Callable[[Graph, Mapping[Value, Array], Mapping[Symbol, int]], None]

_REDUCERS: dict[str, np.ufunc] = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
_REDUCERS["or"] = np.bitwise_or


def evaluate_graph(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    arrays = evaluate_values(graph, inputs)
    return {name: arrays[value] for name, value in graph.outputs.items()}


def dimensions_of(inputs: Mapping[Value, Array]) -> dict[Symbol, int]:
    axes = (axis for value, array in inputs.items() for axis in zip(value.shape, array.shape, strict=True))
    return {extent: size for extent, size in axes if isinstance(extent, Symbol)}


def as_declared(graph: Graph, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """With the defaults, and with axes of 1 repeated, as the runtime has them."""
    arrays = {**graph.leeway.defaults, **inputs}
    given = [x for x in graph.inputs if x.name in arrays and np.ndim(arrays[x.name]) == len(x.shape)]
    axes = [axis for x in given for axis in zip(x.shape, np.shape(arrays[x.name]), strict=True)]
    sizes = {x: size for x, size in sorted(axes, key=lambda axis: axis[1] != 1) if isinstance(x, Symbol)}
    for value in given:
        for axis, extent in enumerate(value.shape):
            if (value.name, axis) in graph.leeway.stretches and arrays[value.name].shape[axis] == 1:
                arrays[value.name] = np.repeat(arrays[value.name], symbolic.evaluate(extent, sizes), axis)
    return arrays


def evaluate_values(graph: Graph, inputs: Mapping[str, Array], observe: Observer | None = None) -> dict[Value, Array]:
    """Every value that the graph computes. Raises ValueError for shapes that break one of its requirements."""
    inputs = as_declared(graph, inputs)
    arrays = {value: np.asarray(inputs[value.name]) for value in graph.inputs}
    sizes = dimensions_of(arrays)
    arrays[STATUS] = np.zeros(1, np.int32)
    _run_graph(graph, arrays, sizes, observe)
    return arrays


def _run_graph(graph: Graph, arrays: dict[Value, Array], sizes: dict[Symbol, int], observe: Observer | None) -> None:
    measured = {value: symbol for symbol, value in graph.measured.items()}

    def check_requirements() -> None:
        for each in graph.requirements:
            if symbolic.symbols(each.condition) <= sizes.keys() and symbolic.evaluate(each.condition, sizes) < 0:
                raise ValueError(each.message)

    check_requirements()
    ended = 0
    for node in graph.nodes:
        for loop in graph.loops_before(node)[ended:]:
            _run_loop(loop, arrays, sizes, observe)
            check_requirements()
            ended += 1
        arrays[node.output] = evaluate_node(node, arrays, sizes)
        if symbol := measured.get(node.output):
            sizes[symbol] = _measure(symbol, arrays[node.output])
            check_requirements()
    if observe:
        observe(graph, arrays, sizes)


def _run_loop(loop: Loop, arrays: dict[Value, Array], sizes: dict[Symbol, int], observe: Observer | None) -> None:
    state = [arrays[carry.initial] for carry in loop.carries]
    history: dict[Value, list[Array]] = {row: [] for row in loop.collected}
    latest = {symbol: symbol.low for symbol in loop.symbols}
    for counter in itertools.count():
        arrays |= {carry.current: array for carry, array in zip(loop.carries, state, strict=True)}
        head = {symbol: _measure(symbol, arrays[value]) for symbol, value in loop.measured.items()}
        head[loop.counter] = counter
        if symbolic.evaluate(loop.condition, sizes | head) < 0 or (loop.flag and not arrays[loop.flag]):
            break
        latest = sizes | head
        _run_graph(loop.body, arrays, latest, observe)
        state = [arrays[carry.next] for carry in loop.carries]
        for row, earlier in history.items():
            earlier.append(arrays[row].reshape(-1))
    sizes |= latest | head
    arrays |= {carry.final: array for carry, array in zip(loop.carries, state, strict=True)}
    for row, rows in loop.collected.items() if counter or not loop.keeps_rows else ():
        arrays[rows] = np.zeros([max(0, symbolic.evaluate(extent, sizes)) for extent in rows.shape], rows.dtype.numpy)
        for position, array in enumerate(history[row]):
            arrays[rows][position, : array.size] = array


def _measure(symbol: Symbol, array: Array) -> int:
    if not symbol.low <= int(array) <= symbol.high:
        raise ValueError(f"the data makes the extent {symbol} {int(array)}")
    return int(array)


def evaluate_node(node: Node, arrays: Mapping[Value, Array], sizes: Mapping[Symbol, int]) -> Array:
    space = Space(node.axes + node.inner, arrays, sizes)
    rank = len(node.axes)
    if isinstance(node, Scatter):
        return _scattered(node, space)
    with np.errstate(all="ignore"):
        if isinstance(node, Recompute):
            result = _mended(Space(node.axes, arrays, sizes).evaluate(node.body), node, space)
        elif isinstance(node, Map):
            result = space.evaluate(node.body)
        elif isinstance(node, Reduce):
            body = np.broadcast_to(space.evaluate(node.body), space.shape)
            # Sums of floats are made in float64, where NumPy's order of addition no longer shows.
            result = _REDUCERS[node.combiner].reduce(
                body,
                axis=tuple(range(rank, body.ndim)),
                dtype=np.float64 if node.body.dtype.is_float else body.dtype,
                initial=identity_of(node.combiner, node.body.dtype),
            )
        elif isinstance(node, Contract):
            inner = range(rank, len(space.shape))
            left, right = map(space.evaluate, node.bodies)
            if node.is_fp8:
                result = space.contract(from_fp8(left), from_fp8(right), *inner)
            elif node.operand_type is DType.INT8:  # Floats hold these sums exactly, and NumPy is far quicker with them.
                result = space.contract(left.astype(np.float32), right.astype(np.float32), *inner).astype(np.int64)
            else:
                result = space.contract(left, right, *inner)
            result = result.reshape(result.shape[:rank])
            result = result if node.terms is None else _mended(result, node, space)
        elif isinstance(node, RaggedAttention):
            result = _attend_within_sequences(node, space)
        else:
            assert isinstance(node, Attention)
            result = _attend(node, space)
        return np.broadcast_to(np.asarray(result).astype(node.output.dtype.numpy, copy=False), space.shape[:rank])


def _scattered(node: Scatter, space: Space) -> Array:
    result = space.arrays[node.place.value].copy()
    parts = (index if isinstance(index, Scalar) else scalar.integer(index) for index in node.place.indices)
    indices = [np.broadcast_to(space.evaluate(each), space.shape) for each in parts]
    is_inside = np.all([(index >= 0) & (index < n) for index, n in zip(indices, result.shape, strict=True)], axis=0)
    updates = np.broadcast_to(space.evaluate(node.update), space.shape)
    result[tuple(index[is_inside] for index in indices)] = updates[is_inside]
    return result


def _mended(sums: Array, node: Recompute | Contract, space: Space) -> Array:
    """With those that are not finite added up term by term."""
    if np.isfinite(sums).all():
        return sums
    terms = np.broadcast_to(space.evaluate(node.term), space.shape)
    return np.where(np.isfinite(sums), sums, terms.sum(tuple(range(len(node.axes), terms.ndim)), np.float64))


class Space:
    """All points of some coordinates at once. Arrays have one axis a coordinate, of extent 1 where they do not vary."""

    def __init__(self, axes: Shape, arrays: Mapping[Value, Array], sizes: Mapping[Symbol, int]) -> None:
        self.axes, self.arrays, self.sizes = axes, arrays, sizes
        self.shape = tuple(max(0, int(symbolic.evaluate(extent_of(axis), sizes))) for axis in axes)
        self.bindings: dict[Symbol, Any] = dict(sizes)
        for position, axis in enumerate(axes):
            if isinstance(axis, Symbol):
                self.bindings[axis] = np.arange(self.shape[position]).reshape(-1, *[1] * (len(axes) - 1 - position))

    def evaluate(self, root: Scalar, product: Array | None = None, widens: bool = True) -> Array:
        """Unless it `widens`, a bare load keeps the tensor's own type, so that 16-bit weights need no copy."""
        if 0 in self.shape:
            return np.zeros(self.shape, root.dtype.numpy)
        done: dict[Scalar, Array] = {}
        for part in scalar.walk(root):
            if isinstance(part, Literal):
                result: Any = part.value
            elif isinstance(part, Integer):
                result = symbolic.evaluate(part.index, self.bindings)
            elif isinstance(part, Holds):
                result = symbolic.evaluate(part.index, self.bindings) >= 0
            elif isinstance(part, Load):
                result = self._load(part, done)
            elif isinstance(part, Apply):
                result = compute(part.operation, [done[operand] for operand in part.operands], part.type)
            else:
                result = product
            is_kept = not widens and part is root and isinstance(part, Load)
            done[part] = np.asarray(result, None if is_kept else part.dtype.numpy)
        return done[root][(np.newaxis,) * (len(self.shape) - done[root].ndim) + (...,)]

    def contract(self, left: Array, right: Array, *summed: int) -> Array:
        """The sum of `left * right` over the axes `summed`, which are kept with extent 1."""
        kept = [
            1 if axis in summed else max(pair) for axis, pair in enumerate(zip(left.shape, right.shape, strict=True))
        ]
        if 0 in self.shape:
            return np.zeros([1 if axis in summed else extent for axis, extent in enumerate(self.shape)], left.dtype)
        left = np.broadcast_to(left, [self.shape[a] if a in summed else extent for a, extent in enumerate(left.shape)])
        operands: list[Any] = []
        for operand in (left, right):
            wide = operand.squeeze().astype(np.float64 if operand.dtype.kind == "f" else operand.dtype)
            operands += [wide, [axis for axis, extent in enumerate(operand.shape) if extent != 1]]
        result = np.einsum(*operands, [axis for axis, extent in enumerate(kept) if extent != 1], optimize=True)
        return np.asarray(result).reshape(kept)

    def _load(self, load: Load, done: Mapping[Scalar, Array]) -> Array:
        array = load.value.data if load.value.data is not None else self.arrays[load.value]
        if array.size == 0:
            return np.zeros((), array.dtype)
        if (view := self._strided_view(load, array)) is not None:
            return view
        indices = [done[i] if isinstance(i, Scalar) else symbolic.evaluate(i, self.bindings) for i in load.indices]
        clipped = tuple(np.clip(index, 0, extent - 1) for index, extent in zip(indices, array.shape, strict=True))
        valid: Any = True
        for index, safe in zip(indices, clipped, strict=True):
            valid = valid & (index == safe)
        return np.where(valid, array[clipped], np.zeros((), array.dtype))

    def _strided_view(self, load: Load, array: Array) -> Array | None:
        """Reads without a copy or an index array, which matters for weights."""
        if load.position is None or bounds_conditions(load.position, load.value.shape):
            return None
        if not load.symbols <= {*self.axes, *self.sizes}:  # The caller has bound a symbol to an array of its own.
            return None
        steps = [index * (stride // array.itemsize) for index, stride in zip(load.position, array.strides, strict=True)]
        affine = strides_of(symbolic.total(steps), self.axes)
        if affine is None:
            return None
        strides = [int(symbolic.evaluate(stride, self.sizes)) * array.itemsize for stride in affine[0]]
        origin = {**self.sizes, **{axis: 0 for axis in self.axes if isinstance(axis, Symbol)}}
        starts: list[Any] = [slice(int(symbolic.evaluate(index, origin)), None) for index in load.position]
        corner = array[tuple(starts)] if starts else array
        shape = [extent if stride else 1 for extent, stride in zip(self.shape, strides, strict=True)]
        # as_strided knows only NumPy's own types.
        bits = np.lib.stride_tricks.as_strided(corner.view(f"u{array.itemsize}"), shape, strides, writeable=False)
        return bits.view(array.dtype)


def _attend_within_sequences(node: RaggedAttention, space: Space) -> Array:
    result = np.zeros(space.shape[: len(node.axes)])
    number, *positions = node.places
    start, length = Symbol("start"), Symbol("length")
    row, key = own = coordinates((length, length), "own")
    mapping = bind((node.axes[-2], node.inner[0], *positions), (start + row, start + key, *own))
    alone = node.with_bodies(lambda body: scalar.substitute(body, mapping))
    axes = (*node.axes[:-2], row, node.axes[-1], key, node.inner[1])
    for sequence, (first, end) in enumerate(itertools.pairwise(space.arrays[node.offsets].tolist())):
        sizes = {**space.sizes, **bind([number], [sequence]), start: first, length: end - first}
        if end > first:
            result[..., first:end, :] = _attend(alone, Space(axes, space.arrays, sizes))
    return result


def _attend(node: Attention, space: Space) -> Array:
    keys, depth = len(space.shape) - 2, len(space.shape) - 1
    if space.shape[keys] == 0:
        return np.zeros(space.shape[:keys])
    product = space.contract(space.evaluate(node.query), space.evaluate(node.key), depth)
    scores = space.evaluate(node.score, product).astype(np.float64)
    scores = np.broadcast_to(scores, (*scores.shape[:keys], space.shape[keys], scores.shape[depth]))
    sink = space.evaluate(node.sink) if node.sink else -np.inf
    largest = np.maximum(scores.max(axis=keys, keepdims=True), sink)
    weights = np.exp(scores - largest)
    weights = weights / (weights.sum(axis=keys, keepdims=True) + np.exp(sink - largest))
    if node.nan_rows_are_zero:
        weights = np.where(np.isnan(weights), 0, weights)
    return space.contract(weights, space.evaluate(node.value), keys)[..., 0, 0]
