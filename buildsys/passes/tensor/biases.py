"""Copies a bias of attention's scores, such as a table of relative positions, into the order in which kernels read it.

A CPU reads along the keys. On tensor cores the lanes of a warp hold eight rows, so there each key's eight are adjacent:
one load of a warp then touches one cache line, and not eight.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property, partial

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of, strides_of
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import ceil_divide, minimum
from buildsys.ir.tensor import Attention, Graph, Map, MaskedAttention, Node, PagedAttention
from buildsys.passes.tensor.key_ranges import score_coordinates
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.rewriting import is_cheap, is_constant, offset_of, remove_dead_nodes, tabulate

_FEWEST_READS = 4  # of each element, for a copy to pay where the bias already runs along the keys
_LARGEST_IN_FP16 = 16  # Rounding such a bias changes a weight by at most 0.4%, as the rounding of Q and K does.


def copy_biases(graph: Graph, rows_together: int, fewest_scores: int) -> Graph:
    copier = _Copier(graph, rows_together, fewest_scores)
    for node in graph.nodes:
        copier.nodes.append(copier.with_copies(node) if isinstance(node, Attention) else node)
    return remove_dead_nodes(replace(graph, nodes=tuple(copier.nodes)))


class _Copier:
    def __init__(self, graph: Graph, rows_together: int, fewest_scores: int) -> None:
        self.graph, self.rows_together, self.fewest_scores = graph, rows_together, fewest_scores
        self.nodes: list[Node] = []
        self.copies: dict[Scalar, Scalar] = {}

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.graph)

    def with_copies(self, node: Attention) -> Attention:
        along = score_coordinates(node)
        if isinstance(node, PagedAttention) or self.graph.typical(map(extent_of, along)) < self.fewest_scores:
            return node
        # With key ranges, the whole score is evaluated only for a mask that leaves no interval.
        usual = node.unmasked if isinstance(node, MaskedAttention) else node.score
        copies: dict[Scalar, Scalar] = {x: self._copy(node, x) for x in scalar.loads(usual) if self._gains(node, x)}
        change = partial(scalar.rewrite, replace=lambda part: copies.get(part, part))
        if isinstance(node, MaskedAttention):
            node = replace(node, unmasked=change(node.unmasked))
        return replace(node, score=change(node.score))

    def _gains(self, node: Attention, bias: Load) -> bool:
        *batch, row, key = score_coordinates(node)
        offset, producer = offset_of(bias), self.graph.producers.get(bias.value)
        if offset is None or not bias.dtype.is_float or not {row, key} <= bias.symbols:
            return False
        if any(each.extent is not None and each not in (*batch, row, key) for each in bias.symbols):
            return False
        if isinstance(producer, Map) and is_cheap(producer):
            return False  # The kernel computes it, and nothing is stored.
        reads = self.graph.typical(extent_of(axis) for axis in batch if axis not in bias.symbols)
        is_shared = self._rows_together(node) > 1 and reads >= _FEWEST_READS
        return is_shared or (strides_of(offset, [key]) or [()])[0] not in ((1,), (-1,))

    def _rows_together(self, node: Attention) -> int:
        return self.rows_together if node.operand_type.bytes == 2 else 1

    def _copy(self, node: Attention, bias: Load) -> Scalar:
        if bias in self.copies:
            return self.copies[bias]
        (*batch, row, key), together = score_coordinates(node), self._rows_together(node)
        batch = [axis for axis in batch if axis in bias.symbols]
        shape = (*map(extent_of, batch), ceil_divide(extent_of(row), together), extent_of(key), together)
        *outer, block, own_key, member = own = coordinates(shape)
        own_row = minimum(block * together + member, extent_of(row) - 1)
        element = scalar.substitute(bias, bind((*batch, row, key), (*outer, own_row, own_key)))
        is_narrow = node.operand_type is DType.FLOAT16 and self.ranges.of(bias).magnitude <= _LARGEST_IN_FP16
        name, dtype = f"{bias.value.name}.tiled", DType.FLOAT16 if is_narrow else bias.value.dtype
        place = (*batch, row // together, key, row % together)
        if is_constant(element):
            self.copies[bias] = scalar.substitute(tabulate(name, element, own, dtype), bind(own, place))
        else:
            self.nodes.append(Map(Value(name, dtype, shape), node.origins, element))
            self.copies[bias] = scalar.load(self.nodes[-1].output, place)
        return self.copies[bias]
