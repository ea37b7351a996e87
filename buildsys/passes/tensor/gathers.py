"""Hoists the indices of a gather of single elements, where many of its rows or heads use the same.

They are then wrapped and checked once, and lie as int32 in the order in which the gather's result is written.
"""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Shape, bounds, nonnegative
from buildsys.ir.tensor import Graph, Map, Node
from buildsys.passes.tensor.rewriting import only_symbols, remove_dead_nodes, replace_loads, safe_position

_FEWEST_ELEMENTS, _FEWEST_USES = 1 << 20, 8


def hoist_indices(graph: Graph) -> Graph:
    nodes: list[Node] = []
    tables: dict[tuple[Scalar, Shape], Value] = {}

    def hoisted(node: Map, index: Scalar) -> Scalar:
        axes = tuple(axis for axis in only_symbols(node.axes) if axis in index.symbols)
        shape = tuple(map(extent_of, axes))
        body = scalar.cast(scalar.substitute(index, bind(axes, coordinates(shape))), DType.INT32)
        if (body, shape) not in tables:
            tables[body, shape] = Value(f"{node.output.name}.indices", DType.INT32, shape)
            nodes.append(Map(tables[body, shape], node.origins, body))
        return scalar.cast(scalar.load(tables[body, shape], axes), DType.INT64)

    def with_tables(node: Map) -> Map:
        new = {index: hoisted(node, index) for index in _shared_indices(node, graph)}
        return node.with_bodies(lambda body: scalar.rewrite(body, lambda part: new.get(part, part)))

    for node in graph.nodes:
        if type(node) is not Map or _reader_of(node, graph):
            nodes.append(node)
            continue

        def inlined(load: Load) -> Scalar:
            producer = graph.producers.get(load.value)
            is_moved = isinstance(producer, Map) and _reader_of(producer, graph)
            return producer.element(load.position or ()) if isinstance(producer, Map) and is_moved else load

        nodes.append(with_tables(replace_loads(node, inlined)))
    return remove_dead_nodes(replace(graph, nodes=tuple(nodes)))


def _shared_indices(node: Map, graph: Graph) -> list[Scalar]:
    """Only checked ones, which int32 surely holds. An empty result would not have checked them."""
    elements = graph.typical(node.output.shape)
    if elements < _FEWEST_ELEMENTS or not nonnegative(node.output.size - 1):
        return []
    axes = only_symbols(node.axes)
    return [
        index
        for load in node.loads
        for index, extent in zip(load.indices, load.value.shape, strict=True)
        if isinstance(index, scalar.Apply) and index.operation == "require" and bounds(extent)[1] < 2**31
        if axes[-1] in index.symbols
        if graph.typical(extent_of(axis) for axis in axes if axis not in index.symbols) >= _FEWEST_USES
    ]


def _reader_of(node: Map, graph: Graph) -> Map | None:
    """The map that transposes such a gather, and so decides the order of its table."""
    reader = graph.sole_consumer(node.output)
    if type(node) is not Map or type(reader) is not Map or not isinstance(node.body, Load):
        return None
    loads = [load for load in reader.loads if load.value is node.output]
    position = safe_position(loads[0]) if len(loads) == 1 else None
    if position in (None, reader.axes) or set(only_symbols(position or ())) != set(only_symbols(reader.axes)):
        return None
    moved = replace_loads(reader, lambda load: node.element(position or ()) if load is loads[0] else load)
    return reader if _shared_indices(node, graph) or _shared_indices(moved, graph) else None
