"""Proves that a masked encoder gives the same at its tokens however much padding follows them.

A server may then run requests of unequal length as one. That no output reads the padding is not enough: a model may
also divide by the length, or count positions from the end. So no node may use the length, except as the extent of an
axis, or of a reduction whose further terms change nothing.
"""

from __future__ import annotations

from buildsys.ir import scalar
from buildsys.ir.indexing import bounds_conditions
from buildsys.ir.interning import postorder
from buildsys.ir.operations import identity_of
from buildsys.ir.scalar import Holds, Integer, Load, Scalar, Value
from buildsys.ir.symbolic import LARGEST_DIMENSION, Compound, Index, Symbol, substitute, symbols
from buildsys.ir.tensor import Attention, Contract, Graph, Lengthening, Map, Node, Reduce
from buildsys.passes.tensor.masks import assuming, expander
from buildsys.passes.tensor.padding import PaddingProof, prove_padding_unused


def prove_lengthening(graph: Graph, proof: PaddingProof) -> Lengthening | None:
    mask, (batch, length) = proof.mask, proof.mask.shape
    if not isinstance(length, Symbol) or length.low > 1 or mask.dtype.is_float:
        return None
    ends = (*graph.inputs, *graph.outputs.values())
    if any(length in symbols(x) and (axis, x) != (1, length) for end in ends for axis, x in enumerate(end.shape)):
        return None
    # What such outputs hold at the added positions is cut off again.
    unread = [x for x in graph.outputs.values() if proof.obstacle and x.shape[:2] == (batch, length)]
    found = prove_padding_unused(graph, unread) if unread else proof
    if found is None or found.obstacle or not _Proof(found, length).holds():
        return None
    picks = {scalar.as_index(each) for each in found.picked}
    return Lengthening(mask.name, length.name, takes_padded=not unread and picks <= {0, None})


class _Proof:
    def __init__(self, padding: PaddingProof, length: Symbol) -> None:
        self.padding, self.graph, self.length = padding, padding.graph, length
        # A map may use the length and its readers undo that, as a flattened mask does.
        kept = padding.activations.intersection(padding.layouts)
        self.expanded = expander(self.graph, lambda load: load.value not in kept)
        self.is_refuted = False

    def holds(self) -> bool:
        postorder(self.graph.outputs.values(), self._operands)
        return not self.is_refuted

    def _operands(self, value: Value) -> list[Value]:
        """Checks the value's node on the way."""
        if self.is_refuted or value not in self.graph.producers:
            return []
        node = self.padding.by_token.get(value, self.graph.producers[value]).with_bodies(self.expanded)
        indices = (index for part in scalar.walk(*node.bodies) for index in self._indices_in(part))
        self.is_refuted = any(self.length in symbols(index) for index in indices) or not self._reduces_alike(node)
        return list(node.inputs)

    def _indices_in(self, part: Scalar) -> list[Index]:
        if isinstance(part, Integer | Holds):
            return [part.index]
        if not isinstance(part, Load):
            return []
        if layout := self.padding.layouts.get(part.value):
            # The proof of the padding has found which token it reads.
            digits = (*(layout.token(part.indices) or ()), *layout.packed(part.indices, 0))
            return [each for each in digits if not isinstance(each, Scalar)]
        found: list[Index] = []
        for index, extent in zip(part.indices, part.value.shape, strict=True):
            # Past its end a short tensor reads as zero. Of the long ones, only the mask does so too.
            if isinstance(index, Scalar):
                found.append(0 if part.value is self.padding.mask else extent)
            else:
                found += (index, *bounds_conditions([index], [extent]), 0 if extent == self.length else extent)
        return found

    def _reduces_alike(self, node: Node) -> bool:
        if type(node) not in (Map, Reduce, Contract, Attention):
            return False
        varying = [pair for pair in zip(node.inner, node.inner_extents, strict=True) if self.length in symbols(pair[1])]
        if isinstance(node, Attention):
            return len(varying) == (node.output in self.padding.by_token)
        return all(isinstance(axis, Symbol) and self._adds_nothing(node, axis, extent) for axis, extent in varying)

    def _adds_nothing(self, node: Node, axis: Symbol, extent: Index) -> bool:
        """Whether the terms past `extent` are masked, as in a mean, or lie ahead, as in a running sum."""
        if isinstance(extent, Compound) and extent.operator == "min" and isinstance(extent.left, int):
            extent = extent.right
        elif isinstance(extent, Compound) and extent.operator == "min" and isinstance(extent.right, int):
            extent = extent.left
        beyond = {axis: extent + Symbol("excess", 0, LARGEST_DIMENSION)}

        def settled(part: Scalar) -> Scalar:
            return scalar.holds(substitute(part.index, beyond)) if isinstance(part, Holds) else part

        term = scalar.rewrite(node.term if isinstance(node, Contract) else node.bodies[0], settled)
        term = assuming(term, self.padding.mask, lambda load: extent == self.length and load.indices[1] == axis, 0)
        return scalar.is_literal(term, identity_of(node.combiner if isinstance(node, Reduce) else "add", term.dtype))
