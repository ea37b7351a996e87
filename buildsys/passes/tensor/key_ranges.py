"""Works out, during a run, which keys an attention's mask leaves to each query, so that its kernel can skip the rest.

Padding, causal and sliding-window masks, and any product of them, leave each query one interval of keys. A few small
kernels find those intervals once for all the layers that share the mask. The attention then neither visits the key
tiles outside them nor evaluates the mask inside them. Any other mask, and any row that is masked whole, gets the score
as the model wrote it.
"""

from __future__ import annotations

import operator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.scalar import Apply, Holds, Literal, Load, Product, Scalar, Value, apply, cast, select
from buildsys.ir.symbolic import Index, Shape, Symbol, ceil_divide, compounds, coordinate, evaluate, minimum, product
from buildsys.ir.tensor import KEY_RANGES, QUERY_BLOCK, Attention, Graph, Map, MaskedAttention, Node, Reduce
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.rewriting import only_symbols, remove_dead_nodes, safe_position

# A score that is lower by this much has a weight of exactly zero, whatever else is added to it.
_HIDING = 1e30
# Smaller attentions would gain less than the extra launches cost.
_FEWEST_KEYS, _FEWEST_SCORES = 256, 1 << 22
_DEEPEST_MASK = 12


def find_key_ranges(graph: Graph, operand_types: tuple[DType, ...]) -> Graph:
    """`operand_types` are those of the kernels that can use the ranges."""
    finder = _Finder(graph)
    for node in graph.nodes:
        if isinstance(node, Attention) and node.operand_type in operand_types:
            node = finder.with_ranges(node)
        finder.nodes.append(node)
    return remove_dead_nodes(replace(graph, nodes=tuple(finder.nodes)))


class _Finder:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.found: dict[tuple[Scalar, Shape], tuple[Scalar, ...]] = {}
        self.hiding: dict[Value, bool] = {}

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.graph)

    def with_ranges(self, node: Attention) -> Node:
        keys, rows, scores = (
            evaluate(product(each), self.graph.dimensions)
            for each in ([node.keys], node.output.shape[-2:-1], [*node.output.shape[:-1], node.keys])
        )
        if keys < _FEWEST_KEYS or rows < QUERY_BLOCK or scores < _FEWEST_SCORES or not self._hides(node.score):
            return node
        if not (parts := self._split(node.score, _DEEPEST_MASK)) or _is_plainly_causal(parts[2]):
            return node
        score, unmasked, mask = parts
        if (key := (mask, node.axes[:-1] + node.inner[:1])) not in self.found:
            self.found[key] = self._add_ranges(node, mask)
        own: dict[str, Any] = {each.name: getattr(node, each.name) for each in fields(node)}
        own |= dict(zip(KEY_RANGES, self.found[key], strict=True), score=score, unmasked=unmasked)
        return MaskedAttention(**own)

    def _hides(self, expression: Scalar) -> bool:
        """Whether it can take a mask's huge negative constant, directly or through maps."""

        def has_constant(part: Scalar) -> bool:
            if not isinstance(part, Load) or not part.dtype.is_float:
                return isinstance(part, Literal) and part.dtype.is_float and part.value <= -_HIDING
            if part.value not in self.hiding:
                data, producer = part.value.data, self.graph.producers.get(part.value)
                from_map = isinstance(producer, Map) and self._hides(producer.body)
                self.hiding[part.value] = from_map or (data is not None and float(data.min(initial=0)) <= -_HIDING)
            return self.hiding[part.value]

        return any(map(has_constant, scalar.walk(expression)))

    def _split(self, part: Scalar, depth: int) -> tuple[Scalar, Scalar, Scalar] | None:
        """`part` with its maps inlined; what it is where the mask is zero; and the mask, as a term of it."""
        zero = scalar.literal(0, DType.FLOAT32)
        if not self._hides(part):
            is_moderate = _has_product(part) or self.ranges.of(part).magnitude < _HIDING / 1e6
            return (part, part, zero) if is_moderate else None
        if depth and isinstance(part, Load) and (position := safe_position(part)) is not None:
            producer = self.graph.producers.get(part.value)
            if isinstance(producer, Map) and self.graph.cuts.after.isdisjoint(producer.origins):
                return self._split(producer.element(position), depth - 1)
        if depth and isinstance(part, Apply) and part.operation == "add":
            left, right = (self._split(each, depth - 1) for each in part.operands)
            return left and right and (left[0] + right[0], left[1] + right[1], left[2] + right[2])
        if depth and isinstance(part, Apply) and part.operation in ("select", "max"):
            *condition, first, second = part.operands
            for kept, other in ((first, second), (second, first)):
                if isinstance(other, Literal) and other.value <= -_HIDING and not any(map(_has_product, condition)):
                    inner = self._split(kept, depth - 1)
                    return inner and (_with(part, kept, inner[0]), inner[1], _with(part, kept, inner[2]))
        return None if _has_product(part) else (part, zero, part)

    def _add_ranges(self, node: Attention, mask: Scalar) -> tuple[Scalar, ...]:
        """The expressions that `KEY_RANGES` names."""
        row = node.axes[-2] if node.axes[-2] in mask.symbols else 0
        batch = [axis for axis in only_symbols(node.axes[:-2]) if axis in mask.symbols]
        shares = [_rows_that_share(mask, axis) for axis in batch]
        own = (*(axis // share for axis, share in zip(batch, shares, strict=True)), row)
        shape = (*(extent_of(axis) // share for axis, share in zip(batch, shares, strict=True)), extent_of(row))
        at, (key,) = coordinates(shape), coordinates([node.keys], "k")
        mask = scalar.substitute(mask, bind((*batch, row), map(operator.mul, at, (*shares, 1))))

        def add(name: str, combiner: str, extents: Shape, terms: Index, body: Scalar) -> Value:
            value = Value(f"{node.output.name}.{name}", DType.INT32, extents)
            is_one = terms == 1
            self.nodes.append(
                Map(value, node.origins, body) if is_one else Reduce(value, node.origins, combiner, (terms,), body)
            )
            return value

        # Each sweep reads the one before, which puts all three in one kernel.
        is_hidden, number = apply("less_equal", mask, -_HIDING), _int32(key)
        firsts = add("first_key", "min", shape, node.keys, select(is_hidden, _int32(node.keys), number))
        first = scalar.load(firsts, at)
        ends = add("end_key", "max", shape, node.keys, select(is_hidden, first, number + 1))
        is_inside = apply("and", apply("less_equal", first, number), apply("less", number, scalar.load(ends, at)))
        is_clear = cast(apply("and", is_inside, apply("equal", mask, 0)), DType.INT32)
        counts = add("clear_keys", "add", shape, node.keys, is_clear)

        blocks = (*shape[:-1], ceil_divide(shape[-1], QUERY_BLOCK))
        rows = 1 if row == 0 else QUERY_BLOCK
        block, (member,) = coordinates(blocks), coordinates([rows], "k")
        place = (*block[:-1], minimum(block[-1] * QUERY_BLOCK + member, shape[-1] - 1))
        first, end, count = (scalar.load(each, place) for each in (firsts, ends, counts))
        # Only beside a key that the mask leaves alone is the weight of a hidden one surely zero.
        can_skip = apply("less", 0, count)
        is_interval = cast(apply("and", can_skip, apply("equal", count, end - first)), DType.INT32)
        of_blocks = (
            add("block_first", "min", blocks, rows, select(can_skip, first, 0)),
            add("block_end", "max", blocks, rows, select(can_skip, end, _int32(node.keys))),
            add("block_is_interval", "min", blocks, rows, is_interval),
        )
        return (
            *(scalar.load(each, own) for each in (firsts, ends)),
            *(scalar.load(each, (*own[:-1], row // QUERY_BLOCK)) for each in of_blocks),
        )


def _rows_that_share(mask: Scalar, axis: Symbol) -> int:
    """How many neighbours along a batch axis have one mask, as heads do where a model merges them with the batch."""
    indices = (index for load in scalar.loads(mask) for index in load.position or ())
    for count in (atom.right for index in indices for atom in compounds(index) if atom.left == axis):
        if isinstance(count, int) and extent_of(axis) % count == 0:
            member = coordinate("member", count)
            split = coordinate("group", extent_of(axis) // count) * count + member
            if member not in scalar.substitute(mask, {axis: split}).symbols:
                return count
    return 1


def _int32(index: Index) -> Scalar:
    return cast(scalar.integer(index), DType.INT32)


def _has_product(expression: Scalar) -> bool:
    return any(isinstance(part, Product) for part in scalar.walk(expression))


def _with(part: Apply, old: Scalar, new: Scalar) -> Scalar:
    operands = [new if each is old else each for each in part.operands]
    return select(*operands) if part.operation == "select" else apply(part.operation, *operands)


def _is_plainly_causal(mask: Scalar) -> bool:
    """One comparison of positions, from which the kernel derives its range by itself."""
    tests = [part for part in scalar.walk(mask) if isinstance(part, Holds)]
    return not scalar.loads(mask) and len(tests) == 1 and not any(compounds(tests[0].index))
