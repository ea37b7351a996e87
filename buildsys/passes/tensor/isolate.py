"""For a matrix unit that only loads and stores strided tensors, as Ascend's: gives each GEMM just such operands.

Whatever else they involve becomes a map before or after it. A convolution gets a padded copy of its image, never its
patch matrix.
"""

from __future__ import annotations

from dataclasses import replace

from buildsys.ir import scalar
from buildsys.ir.indexing import bind, coordinates, coordinates_in, extent_of, strides_of
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, maximum, minimum, nonnegative, product, substitute
from buildsys.ir.tensor import Contract, Graph, Map, Node, Requirement
from buildsys.passes.tensor.layouts import with_inner_in_memory_order
from buildsys.passes.tensor.rewriting import offset_of, only_symbols, remove_dead_nodes, safe_position
from buildsys.passes.tensor.weights import has_weights


def isolate_contractions(graph: Graph) -> Graph:
    nodes: list[Node] = []
    requirements = list(graph.requirements)
    for node in graph.nodes:
        if not isinstance(node, Contract):
            nodes.append(node)
            continue
        has_terms = minimum(node.output.size, 1) * (product(node.extents) - 1)
        if not nonnegative(product(node.extents) - 1):
            requirements.append(
                Requirement(has_terms, f"this target cannot sum over nothing in '{node.origins[0].name}'")
            )
        if len(node.inner) > 1 and not _is_matrix(node, node.left, node.inner):
            node = with_inner_in_memory_order(_with_padded_image(node, nodes))
        batch, rows, columns = node.roles
        if not _is_matrix(node, node.left, node.inner):
            node = replace(node, left=_copy(node, "left", batch + rows + node.inner, nodes))
        if not (has_weights(node) or _is_matrix(node, node.right, node.inner) or _is_matrix(node, node.right, columns)):
            node = replace(node, right=_copy(node, "right", batch + columns + node.inner, nodes))
        nodes += _with_columns_last(node)
    return remove_dead_nodes(replace(graph, nodes=tuple(nodes), requirements=tuple(dict.fromkeys(requirements))))


def _is_matrix(node: Contract, operand: Scalar, contiguous: Shape) -> bool:
    if not isinstance(operand, Load) or safe_position(operand) is None or operand.value.dtype is not node.operand_type:
        return False
    axes = node.axes + node.inner
    affine = strides_of(offset_of(operand) or 0, axes)
    if affine is None or not all(map(nonnegative, affine[0])):
        return False
    return affine[0][axes.index(only_symbols(contiguous)[-1])] == 1


def _copy(node: Contract, side: str, order: Shape, nodes: list[Node]) -> Scalar:
    axes = only_symbols(order)
    copy = Value(f"{node.output.name}.{side}", node.operand_type, tuple(map(extent_of, axes)))
    nodes.append(Map(copy, node.origins, scalar.substitute(getattr(node, side), bind(axes, coordinates(copy.shape)))))
    return scalar.load(copy, axes)


def _with_padded_image(node: Contract, nodes: list[Node]) -> Contract:
    image = node.left
    if not isinstance(image, Load) or image.position is None:
        return node
    lines = [strides_of(index, node.axes + node.inner) for index in image.position]
    starts = [line[1] for line in lines if line is not None and all(map(nonnegative, line[0]))]
    if len(starts) < len(lines):
        return node
    indices = [index - start for index, start in zip(image.position, starts, strict=True)]
    order = sorted(range(len(indices)), key=lambda axis: indices[axis] != 0 and indices[axis] in node.inner)
    copy = Value(f"{node.output.name}.padded", node.operand_type, tuple(_reach(indices[axis]) for axis in order))
    source = dict(zip(order, coordinates(copy.shape), strict=True))
    nodes.append(
        Map(copy, node.origins, scalar.load(image.value, (source[a] + start for a, start in enumerate(starts))))
    )
    return replace(node, left=scalar.load(copy, (indices[axis] for axis in order)))


def _reach(index: Index) -> Index:
    """One more than the largest value of an increasing index."""
    return maximum(substitute(index, {axis: extent_of(axis) - 1 for axis in coordinates_in(index)}) + 1, 0)


def _with_columns_last(node: Contract) -> list[Node]:
    batch, rows, columns = node.roles
    if only_symbols(node.axes)[-1] == columns[-1]:
        return [node]
    order = batch + rows + columns
    result = Value(f"{node.output.name}.product", node.output.dtype, tuple(map(extent_of, order)))
    mapping = bind(order, coordinates(result.shape))
    moved = replace(node.with_bodies(lambda body: scalar.substitute(body, mapping)), output=result)
    return [moved, Map(node.output, node.origins, scalar.load(result, order))]
