"""Works out, during a run, which keys an attention's mask leaves to each query, so that its kernel can skip the rest.

Padding, causal and sliding-window masks, and any mix of them, leave each query one interval of keys. A few small
kernels find those intervals once for all the layers that share the mask. The attention then neither visits the key
tiles outside them nor evaluates the mask inside them. Any other mask gets the score as the model wrote it.
"""

from __future__ import annotations

import math
import operator
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of
from buildsys.ir.scalar import Apply, Holds, Literal, Load, Product, Scalar, Value, apply, cast, select
from buildsys.ir.symbolic import Index, Shape, Symbol, ceil_divide, compounds, coordinate, minimum
from buildsys.ir.tensor import (
    KEY_RANGES,
    QUERY_BLOCK,
    Attention,
    Contract,
    Graph,
    Map,
    MaskedAttention,
    Node,
    RaggedAttention,
    RaggedMaskedAttention,
    Reduce,
)
from buildsys.passes.tensor.ranges import Ranges
from buildsys.passes.tensor.rewriting import only_symbols, remove_dead_nodes, safe_position

# A score that is lower by this much has a weight of exactly zero, whatever else is added to it.
_HIDING = 1e30
# Float32 rounds a sum of such terms away beside that, so a row that is masked whole weighs all keys alike.
_ABSORBED = _HIDING / 2**30
_FEWEST_KEYS = 256  # Fewer have hardly a tile to skip.
_DEEPEST_MASK = 12
_WITH_RANGES = {Attention: MaskedAttention, RaggedAttention: RaggedMaskedAttention}


def find_key_ranges(graph: Graph, operand_types: tuple[DType, ...], fewest_scores: int) -> Graph:
    """`operand_types` are those of the kernels that can use the ranges."""
    finder = _Finder(graph, fewest_scores)
    for node in graph.nodes:
        if not (
            isinstance(node, Attention)
            and type(node) in _WITH_RANGES
            and node.operand_type in operand_types
            and finder.add_masked(node)
        ):
            finder.nodes.append(node)
    return remove_dead_nodes(replace(graph, nodes=tuple(finder.nodes)))


class _Found(NamedTuple):
    ranges: list[Scalar]  # as `KEY_RANGES` names them
    averages: Scalar | None  # whether a row's result is the mean of all values


def score_coordinates(node: Attention) -> Shape:
    """Those that a mask varies along: of the batch, then of the row and the key within their sequence."""
    if isinstance(node, RaggedAttention):
        return (node.places[0], *node.axes[:-2], *node.places[1:])
    return (*node.axes[:-1], node.inner[0])


class _Finder:
    def __init__(self, graph: Graph, fewest_scores: int) -> None:
        self.graph, self.fewest_scores = graph, fewest_scores
        self.nodes: list[Node] = []
        self.found: dict[tuple[Scalar, Shape], _Found] = {}
        self.hiding: dict[Value, bool] = {}
        self.moderate: dict[Scalar, bool] = {}

    @cached_property
    def ranges(self) -> Ranges:
        return Ranges(self.graph)

    def add_masked(self, node: Attention) -> bool:
        """Whether it has a mask that is worth the trouble."""
        along = score_coordinates(node)
        keys, rows, scores = (self.graph.typical(map(extent_of, each)) for each in (along[-1:], along[-2:-1], along))
        if keys < _FEWEST_KEYS or rows < QUERY_BLOCK or scores < self.fewest_scores or not self._hides(node.score):
            return False
        if not (parts := self._split(node.score, _DEEPEST_MASK)) or _is_plainly_causal(parts[2]):
            return False
        score, unmasked, mask = parts
        if any(each.extent is not None and each not in along for each in mask.symbols):
            return False
        if (key := (mask, along)) not in self.found:
            self.found[key] = self._add_ranges(node, mask)
        found = self.found[key]
        own: dict[str, Any] = {each.name: getattr(node, each.name) for each in fields(node)}
        own |= zip(KEY_RANGES, found.ranges, strict=True)
        own |= {"score": score, "unmasked": unmasked}
        if found.averages:
            self._add_with_averages(MaskedAttention(**own), found.averages, mask)
        else:
            self.nodes.append(_WITH_RANGES[type(node)](**own))
        return True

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

    def _is_moderate(self, part: Scalar) -> bool:
        """Whether it cannot offset a mask. A GEMM's result is taken not to, but a float input may be a mask itself."""
        if part not in self.moderate:
            terms = part.children if isinstance(part, Apply) else ()
            if isinstance(part, Apply) and part.operation in ("mul", "div") and _has_product(part):
                terms = tuple(filter(_has_product, terms))  # The other is the scores' scale.
            producer = self.graph.producers.get(part.value) if isinstance(part, Load) else None
            terms = (producer.body,) if isinstance(producer, Map | Reduce) else terms
            self.moderate[part] = (
                isinstance(part, Product)
                or isinstance(producer, Contract | Attention)
                or not part.dtype.is_float
                or self.ranges.of(part).magnitude < _ABSORBED
                or (bool(terms) and all(map(self._is_moderate, terms)))
            )
        return self.moderate[part]

    def _split(self, part: Scalar, depth: int) -> tuple[Scalar, Scalar, Scalar] | None:
        """`part` with its maps inlined; what it is where the mask is zero; and the mask, as a term of it."""
        zero = scalar.literal(0, DType.FLOAT32)
        if not self._hides(part) and self._is_moderate(part):
            return part, part, zero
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

    def _add(self, name: str, node: Node, combiner: str, shape: Shape, terms: Index, body: Scalar) -> Value:
        value = Value(f"{node.output.name}.{name}", body.dtype, shape)
        reduce = Reduce(value, node.origins, combiner, (terms,), body)
        self.nodes.append(Map(value, node.origins, body) if terms == 1 else reduce)
        return value

    def _add_ranges(self, node: Attention, mask: Scalar) -> _Found:
        *batch, position, key_position = score_coordinates(node)
        most = extent_of(key_position)
        (key,) = coordinates([most], "k")
        own, shape, mask = _over_own_axes(scalar.substitute(mask, bind([key_position], [key])), tuple(batch), position)
        at, row = coordinates(shape), own[-1]
        number, keys, at_first_key = _int32(key), _int32(most), scalar.substitute(mask, bind([key], [0]))
        # Each sweep reads the one before, which puts all three in one kernel.
        is_hidden = apply("less_equal", mask, -_HIDING)
        firsts = self._add("first_key", node, "min", shape, most, select(is_hidden, keys, number))
        first = scalar.load(firsts, at)
        ends = self._add("end_key", node, "max", shape, most, select(is_hidden, first, number + 1))
        # In a row that is masked whole, this counts the keys that are masked just as the first is.
        usual = select(apply("equal", first, scalar.load(ends, at)), at_first_key, 0)
        counts = self._add("usual_keys", node, "add", shape, most, cast(apply("equal", mask, usual), DType.INT32))

        def is_uniform(place: Shape) -> Scalar:
            return apply("and", *(apply("equal", scalar.load(each, place), keys) for each in (firsts, counts)))

        blocks = (*shape[:-1], ceil_divide(shape[-1], QUERY_BLOCK))
        rows = 1 if row == 0 else QUERY_BLOCK
        block, (member,) = coordinates(blocks), coordinates([rows], "k")
        place = (*block[:-1], minimum(block[-1] * QUERY_BLOCK + member, shape[-1] - 1))
        first, end, count = (scalar.load(each, place) for each in (firsts, ends, counts))
        # Without a mask for each row, only an empty sequence is masked whole, which is too rare to provide for.
        is_left_out = is_uniform(place) if row != 0 else scalar.literal(False, DType.BOOL)
        if isinstance(node, RaggedAttention):
            # No later node replaces a row here. Those past the sequence's end are the ones that no kernel computes.
            sequence = place[own.index(batch[0])] if isinstance(batch[0], Symbol) and batch[0] in own else 0
            length = scalar.load(node.offsets, [sequence + 1]) - scalar.load(node.offsets, [sequence])
            is_left_out = apply("less_equal", length, scalar.integer(place[-1]))
        # Only beside a key that the mask leaves alone is the weight of a hidden one surely zero.
        can_skip = apply("and", apply("less", first, end), apply("less", 0, count))
        is_interval = apply("or", is_left_out, apply("and", can_skip, apply("equal", count, end - first)))
        of_blocks = (
            self._add("block_first", node, "min", blocks, rows, select(is_left_out, keys, select(can_skip, first, 0))),
            self._add("block_end", node, "max", blocks, rows, select(is_left_out, 0, select(can_skip, end, keys))),
            self._add("block_is_interval", node, "min", blocks, rows, cast(is_interval, DType.INT32)),
        )
        ranges = [scalar.load(each, own) for each in (firsts, ends)]
        ranges += (scalar.load(each, (*own[:-1], row // QUERY_BLOCK)) for each in of_blocks)
        # Minus infinity throughout gives no weights at all, just as an empty range does.
        is_finite = apply("less", -math.inf, at_first_key)
        if row == 0 or scalar.is_literal(is_finite, False) or isinstance(node, RaggedAttention):
            return _Found(ranges, None)
        averaging = self._add("averages", node, "max", shape, 1, apply("and", is_uniform(at), is_finite))
        return _Found(ranges, scalar.load(averaging, own))

    def _add_with_averages(self, node: Attention, averages: Scalar, mask: Scalar) -> None:
        """A huge finite mask absorbs every score, so a row that it covers weighs all values alike.

        Such rows are the padding under a sliding window. One mean serves them all, in place of a pass over every key.
        """
        own, shape, value = _over_own_axes(node.value, node.axes[:-2], node.axes[-1])
        total = self._add("value_sum", node, "add", shape, node.keys, value)
        count = cast(scalar.integer(node.keys), DType.FLOAT32)
        if node.sink:
            count += apply("exp", node.sink - scalar.substitute(mask, bind(node.inner[:1], [0])))
        mean = scalar.load(total, own) / count
        weighed = Value(f"{node.output.name}.weighed", DType.FLOAT32, node.output.shape)
        body = select(averages, mean, scalar.load(weighed, node.axes))
        self.nodes += [replace(node, output=weighed), Map(node.output, node.origins, body)]


def _over_own_axes(expression: Scalar, batch: Shape, last: Index) -> tuple[Shape, Shape, Scalar]:
    """For a tensor over just the axes that `expression` varies along: where to read it, its shape, and its element."""
    axes = [axis for axis in only_symbols(batch) if axis in expression.symbols]
    shares = [*(_rows_that_share(expression, axis) for axis in axes), 1]
    pairs = list(zip((*axes, last if last in expression.symbols else 0), shares, strict=True))
    shape = tuple(extent_of(axis) // share for axis, share in pairs)
    mapping = bind((axis for axis, _ in pairs), map(operator.mul, coordinates(shape), shares))
    return tuple(axis // share for axis, share in pairs), shape, scalar.substitute(expression, mapping)


def _rows_that_share(expression: Scalar, axis: Symbol) -> int:
    """How many neighbours along a batch axis read the same, as the heads of a group do."""
    indices = (index for load in scalar.loads(expression) for index in load.position or ())
    for count in (atom.right for index in indices for atom in compounds(index) if atom.left == axis):
        if isinstance(count, int) and extent_of(axis) % count == 0:
            member = coordinate("member", count)
            split = coordinate("group", extent_of(axis) // count) * count + member
            if member not in scalar.substitute(expression, {axis: split}).symbols:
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
