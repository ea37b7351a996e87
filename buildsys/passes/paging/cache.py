"""The paged form of one tensor of a KV cache, and of the attention that reads it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, coordinates, extent_of, flatten, unflatten
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, Symbol, divide, product, substitute, symbols
from buildsys.ir.tensor import Attention, CacheWrite, Map, Node, Origin, PagedAttention
from buildsys.passes.paging.step import BLOCK_TOKENS, Step
from buildsys.passes.tensor.rows import Layout

_MOST_HEADS_IN_GROUP = 128


@dataclass(frozen=True)
class Cache:
    """Stands for a tensor of the model that has a sequence's tokens along `axis`."""

    write: CacheWrite
    axis: int
    table: Symbol

    @staticmethod
    def of(
        name: str, updates: Value, slot: Scalar, origins: tuple[Origin, ...], axis: int, table: Symbol, step: Step
    ) -> Cache:
        """`updates` is [token, ..., depth], and `slot` is over its first coordinate.

        Within a block a head's tokens are contiguous, so that a kernel reads long runs of one head.
        """
        _, *heads, depth = updates.shape
        before = Value(name, updates.dtype, (step.blocks, *heads, BLOCK_TOKENS, depth))
        _, *head, column = coordinates(updates.shape)
        slot = scalar.cast(slot, DType.INT64)
        block = scalar.select(scalar.apply("less", slot, 0), -1, slot / BLOCK_TOKENS)
        place = Load(before, (block, *head, scalar.apply("rem", slot, BLOCK_TOKENS), column))
        return Cache(CacheWrite(replace(before, name=f"{name}.written"), origins, place, updates), axis, table)

    def element(self, position: Shape, step: Step) -> Scalar:
        """`position` is in the model's tensor, for a batch of one."""
        block, within = divide(position[self.axis], BLOCK_TOKENS)
        *head, column = (*position[: self.axis], *position[self.axis + 1 :])
        return scalar.load(self.write.output, (step.read("entries", self.table + block), *head, within, column))


def paged_attention(
    node: Attention,
    layout: Layout,
    caches: Mapping[Value, Cache],
    step: Step,
    length: Symbol,
    is_causal: bool,
    typical_keys: int,
) -> list[Node]:
    """`node` has one query for each token, and keys along the dimension `length`. It becomes a view of a new one."""
    segment, tokens, shape = step.segment, step.tokens, node.output.shape
    outer = shape[layout.axis] // tokens // layout.inner
    digits = (*shape[: layout.axis], outer, layout.inner, *shape[layout.axis + 1 : -1])
    result = Value(f"{node.output.name}.paged", node.output.dtype, (product(digits), tokens, shape[-1]))
    (head, token, column), most = coordinates(result.shape), step.length if is_causal else step.source_length
    key, depth = coordinates((most, node.depth), "k")
    position, parts = segment.past + token - segment.start, unflatten(head, digits)
    joined = (parts[layout.axis] * tokens + token) * layout.inner + parts[layout.axis + 1]
    axes = (*parts[: layout.axis], joined, *parts[layout.axis + 2 :], column)
    mapping = bind(node.axes + node.inner, (*axes, key, depth))
    mapping[length] = position if is_causal else segment.source_length
    assert isinstance(token, Symbol)

    def from_cache(part: Scalar) -> Scalar:
        if not isinstance(part, Load) or part.value not in caches or part.position is None:
            return part
        return caches[part.value].element(tuple(substitute(x, {token: 0, tokens: 1}) for x in part.position), step)

    bodies: dict[str, Any] = {
        name: scalar.rewrite(scalar.substitute(body, mapping), from_cache)
        for name, body in zip(node.body_fields, node.bodies, strict=True)
    }
    if is_causal:
        bodies["score"] = scalar.select(scalar.holds(position - key), bodies["score"], -float("inf"))
    paged = PagedAttention(
        result,
        node.origins,
        most,
        node.depth,
        nan_rows_are_zero=node.nan_rows_are_zero,
        **bodies,
        segments=step.numbers,
        count=step.segments,
        longest=step.longest,
        segment=segment,
        seen=segment.past + segment.length if is_causal else segment.source_length,
        typical_keys=min(typical_keys, most - 1),
    )
    at, place = node.axes, node.axes[layout.axis]
    own = (*at[: layout.axis], place // layout.inner // tokens, place % layout.inner, *at[layout.axis + 1 : -1])
    view = scalar.load(result, (flatten(own, digits), layout.row_at(at, tokens), at[-1]))
    return [paged, Map(node.output, node.origins, view)]


def heads_in_group(node: PagedAttention) -> int:
    """How many neighbouring heads read the same keys."""
    head = node.axes[0]
    indices = [index for load in scalar.loads(node.key) for index in load.indices if not isinstance(index, Scalar)]
    moving: list[Index] = [index for index in indices if head in symbols(index)]

    def place(number: int) -> list[Index]:
        return [substitute(index, bind([head], [number])) for index in moving]

    heads = extent_of(head)
    most = min(heads, _MOST_HEADS_IN_GROUP) if isinstance(heads, int) else 1
    return next((number for number in range(1, most) if place(number) != place(0)), most)
