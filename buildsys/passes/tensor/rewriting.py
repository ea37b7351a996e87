"""What Tensor passes share: redirecting loads, and turning constant expressions into tables."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from typing import TypeVar

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, bounds_conditions, coordinates, coordinates_in, extent_of, flatten
from buildsys.ir.operations import TRANSCENDENTAL, Array
from buildsys.ir.scalar import Apply, Load, Scalar, Value
from buildsys.ir.symbolic import Expr, Index, Shape, Symbol, compounds
from buildsys.ir.tensor import Contract, Graph, Map, Node, Origin, Reduce
from buildsys.ir.tensor_evaluator import Space

AnyNode = TypeVar("AnyNode", bound=Node)

_MOST_INDEX_STEPS = 32
_FEW_WEIGHTS = 32
_CHEAP_OPERATIONS = 12


class Rewriter:
    """Builds a graph anew, node by node. Later loads of a value in `redirects` are replaced by what it gives."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.redirects: dict[Value, Callable[[Load], Scalar]] = {}

    def redirect(self, old: Value, new: Value) -> None:
        self.redirects[old] = lambda load: scalar.load(new, load.indices)

    def updated(self, node: AnyNode) -> AnyNode:
        if not any(value in self.redirects for value in node.inputs):
            return node
        return replace_loads(
            node, lambda load: self.redirects[load.value](load) if load.value in self.redirects else load
        )

    def finish(self) -> Graph:
        return remove_dead_nodes(replace(self.graph, nodes=tuple(self.nodes)))


def remove_dead_nodes(graph: Graph) -> Graph:
    needed = set(graph.results)
    kept = []
    for node in reversed(graph.nodes):
        if node.output in needed:
            needed.update(node.inputs)
            kept.append(node)
    return replace(graph, nodes=tuple(reversed(kept)))


def replace_loads(node: AnyNode, change: Callable[[Load], Scalar]) -> AnyNode:
    return node.with_bodies(lambda body: scalar.rewrite(body, lambda p: change(p) if isinstance(p, Load) else p))


def joined_origins(nodes: Iterable[Node]) -> tuple[Origin, ...]:
    return tuple(dict.fromkeys(origin for node in nodes for origin in node.origins))


def named(node: Node) -> str:
    return f"node '{node.origins[0].name}' ({node.origins[0].operator})" if node.origins else f"'{node.output.name}'"


def safe_position(load: Load) -> Shape | None:
    """The load's indices, if they depend on no data and are proved to lie inside the tensor."""
    position = load.position
    return None if position is None or bounds_conditions(position, load.value.shape) else position


def offset_of(load: Load) -> Index | None:
    return None if load.position is None else flatten(load.position, load.value.shape)


def is_tangled(node: Node) -> bool:
    """Whether its indices are too deep to put into others. Each reshape of a chain multiplies their size."""
    indices = (index for load in node.loads for index in load.indices if isinstance(index, Expr))
    steps = (part for index in indices for part in compounds(index) if coordinates_in(part))
    return next(islice(steps, _MOST_INDEX_STEPS, None), None) is not None


def is_cheap(node: Map) -> bool:
    """Whether computing an element again costs no more than loading it."""
    operations = [part.operation for part in scalar.walk(node.body) if isinstance(part, Apply)]
    tensors = [load for load in node.loads if load.value.data is None]
    gathers = any(load.position is None for load in node.loads)
    return (
        len(operations) <= _CHEAP_OPERATIONS
        and TRANSCENDENTAL.isdisjoint(operations)
        and len(tensors) <= 1
        and not gathers
    )


def reads_windows(node: Node) -> bool:
    """Whether it reads several elements of one tensor for each that it writes, as a pool or a resize does."""
    tensors = [load.value for load in node.loads if load.value.data is None]
    return isinstance(node, Reduce) or (isinstance(node, Map) and len(set(tensors)) < len(tensors))


def has_few_weights(node: Contract) -> bool:
    """Whether a convolution's groups are too small for a GEMM, though it has columns: a transposed depthwise one."""
    batch, _, columns = node.roles
    extents = static_extents(columns + node.inner)
    return bool(batch and columns and extents) and len(node.inner) > 1 and math.prod(extents or ()) <= _FEW_WEIGHTS


def is_constant(expression: Scalar) -> bool:
    """Whether it can be evaluated now: it reads only constants, and depends on no dimension."""
    static = all(symbol.extent is not None and not isinstance(symbol.extent, Expr) for symbol in expression.symbols)
    return static and all(load.value.data is not None for load in scalar.loads(expression))


def evaluate_over(expression: Scalar, axes: Shape, widens: bool = True) -> Array:
    space = Space(axes, {}, {})
    return np.broadcast_to(space.evaluate(expression, widens=widens), space.shape)


def tabulate(name: str, expression: Scalar, order: Shape, dtype: DType) -> Scalar:
    """A load from a new constant that holds `expression`, with its coordinates in the order of `order`."""
    axes = tuple(axis for axis in order if axis in expression.symbols)
    return scalar.load(scalar.constant(name, evaluate_over(expression, axes).astype(dtype.numpy)), axes)


def static_extents(axes: Shape) -> list[int] | None:
    extents = [extent_of(axis) for axis in axes]
    return None if any(isinstance(extent, Expr) for extent in extents) else [e for e in extents if isinstance(e, int)]


def only_symbols(axes: Shape) -> tuple[Symbol, ...]:
    """The coordinates of the axes whose extent is not 1."""
    return tuple(axis for axis in axes if isinstance(axis, Symbol))


def row_absmax(node: Contract, rows: tuple[Index, ...], name: str) -> Reduce:
    """The largest magnitude in each row of the left operand, which sets that row's scale."""
    largest = Value(name, DType.FLOAT32, tuple(map(extent_of, rows)))
    element = scalar.substitute(node.left, bind(rows, coordinates(largest.shape)))
    return Reduce(largest, node.origins, "max", node.extents, scalar.apply("abs", element))
