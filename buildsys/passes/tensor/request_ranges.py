"""Takes the ranges of dynamic quantisation for each request of a batch, so that a server may join requests.

An optional input says how many rows a request has. By default it has them all, which is what ONNX defines.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates
from buildsys.ir.operations import identity_of
from buildsys.ir.scalar import Load, Value
from buildsys.ir.symbolic import Symbol, divide
from buildsys.ir.tensor import REQUEST_ROWS, Graph, Map, Node, Reduce
from buildsys.passes.tensor.rewriting import remove_dead_nodes
from buildsys.passes.tensor.rows import Layout, find_rows, prove_independent_rows, reading_row, with_rows_in_front

_QUANTISERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")


def range_by_request(graph: Graph) -> Graph:
    """Unchanged, unless that is all it takes for the rows to be independent."""
    ranges = {x for x in graph.nodes if isinstance(x, Reduce) and not x.output.shape}
    ranges = {x for x in ranges if x.origins[0].operator in _QUANTISERS}
    batch = next((extent for value in graph.inputs[:1] for extent in value.shape[:1]), None)
    if not ranges or not isinstance(batch, Symbol) or graph.as_named or graph.loops:
        return graph
    live = remove_dead_nodes(graph).nodes
    layouts = find_rows(replace(graph, nodes=tuple(x for x in live if x not in ranges)), batch)
    if isinstance(layouts, str):
        return graph
    request_rows, nodes, by_row = Value(REQUEST_ROWS, DType.INT64, ()), list[Node](), dict[Value, Value]()
    for node in live:
        if isinstance(node, Reduce) and node in ranges and (layout := layouts.get(node.inputs[0])):
            nodes += _by_request(node, layout, batch, request_rows)
            by_row[node.output] = nodes[-1].output
        elif by_row.keys().isdisjoint(node.inputs):
            nodes.append(node)
        elif layout := layouts.get(node.output):
            nodes.append(reading_row(node, by_row, layout.row_at(node.axes, batch)))
        elif type(node) is Map and node.output not in graph.results:  # a scale, or its product with the weights'
            wider = with_rows_in_front(node, batch)
            nodes.append(reading_row(wider, by_row, wider.axes[0]))
            by_row[node.output] = wider.output
        else:
            return graph
    leeway = replace(graph.leeway, defaults={**graph.leeway.defaults, REQUEST_ROWS: np.array(0, np.int64)})
    joinable = replace(graph, inputs=(*graph.inputs, request_rows), nodes=tuple(nodes), leeway=leeway)
    return joinable if by_row and prove_independent_rows(joinable).dimension else graph


def _by_request(node: Reduce, layout: Layout, batch: Symbol, request_rows: Value) -> list[Node]:
    """The extreme of each row, and then of each row's request."""
    assert isinstance(node.body, Load)
    (row,), (other,) = coordinates([batch]), coordinates([batch], "k")
    extents = tuple(x // batch if axis == layout.axis else x for axis, x in enumerate(node.extents))
    position = list(coordinates(extents, "k"))
    outer, inner = divide(position[layout.axis], layout.inner)
    position[layout.axis] = (outer * batch + row) * layout.inner + inner
    own, shared = (replace(node.output, name=f"{node.output.name}.{x}", shape=(batch,)) for x in ("rows", "requests"))
    # An integer divided by zero is zero, so with that default all rows are of one request.
    count = scalar.load(request_rows, ())
    is_together = scalar.apply("equal", scalar.integer(row) / count, scalar.integer(other) / count)
    extreme = scalar.select(is_together, scalar.load(own, (other,)), identity_of(node.combiner, own.dtype))
    return [
        Reduce(own, node.origins, node.combiner, extents, scalar.substitute(node.body, bind(node.inner, position))),
        Reduce(shared, node.origins, node.combiner, (batch,), extreme),
    ]
