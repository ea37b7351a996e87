"""ONNX Runtime's attention over packed tokens: sequences end to end, with their offsets in a tensor."""

from __future__ import annotations

import math
from functools import partial

from buildsys.frontend.builder import Builder, broadcast_load, number
from buildsys.frontend.call import Call
from buildsys.frontend.operators.elementwise import clamp
from buildsys.frontend.operators.linear import build_matmul
from buildsys.frontend.operators.microsoft import microsoft, plus
from buildsys.frontend.operators.movement import split, take
from buildsys.frontend.operators.reductions import reduce_over, softmax
from buildsys.frontend.operators.sorting import last_where, sorted_positions
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates
from buildsys.ir.scalar import Product, Scalar, Value, apply, cast, holds, integer, load, require, select
from buildsys.ir.symbolic import Index, Shape, bounds
from buildsys.ir.tensor import RaggedAttention


def _checked_offsets(graph: Builder, given: Value, tokens: Index, longest: Index) -> Value:
    """They must rise from 0 to `tokens` by at most `longest`. In a run that fails so, they still stay in bounds."""

    def body(at: Shape) -> Scalar:
        before, own = (cast(load(given, [at[0] + step]), DType.INT64) for step in (-1, 0))
        most = select(holds(at[0] - 1), integer(longest), 0)
        is_step = apply("and", apply("less_equal", before, own), apply("less_equal", own, before + most))
        is_end = apply("or", holds(given.shape[0] - 2 - at[0]), apply("equal", own, integer(tokens)))
        return apply("min", apply("max", require(own, apply("and", is_step, is_end)), 0), integer(tokens))

    return graph.map(given.shape, body)


def _attend(graph: Builder, call: Call, parts: list[Value], first: int) -> Value:
    """Each of `parts` is [token, head, width]. The operands from `first` on are the two of offsets, and the bias."""
    query, key, value = parts
    (tokens, heads, depth), width, bias = query.shape, value.shape[2], call.optional(first + 2)
    expect(len(call[first].shape) == 2, "token_offset must have the shape (batch, length)")
    sequences, longest = call[first].shape
    graph.agree_shapes(call[first + 1].shape, (sequences + 1,), "the number of offsets, and the batch plus one")
    graph.agree_shapes((*key.shape, *value.shape[:2]), (*query.shape, tokens, heads), "the queries, keys and values")
    offsets = _checked_offsets(graph, call[first + 1], tokens, longest)
    scale = call.get("scale") or 1 / apply("sqrt", number(depth, DType.FLOAT32))

    def token(sequence: Index, position: Index) -> Scalar:
        index = load(offsets, [sequence]) + integer(position)
        return select(apply("less", index, load(offsets, [sequence + 1])), index, -1)

    def padded(x: Value) -> Value:
        return graph.view(x, (sequences, heads, longest, x.shape[2]), lambda at: (token(at[0], at[2]), at[1], at[3]))

    def masked(at: Shape) -> Scalar:
        score = load(scores, at) * scale + (broadcast_load(bias, at) if bias else 0)
        return select(apply("less", token(at[0], at[3]), 0), -math.inf, score)

    def has_ended(at: Shape, inner: Shape) -> Scalar:
        return cast(apply("less_equal", load(offsets, [inner[0] + 1]), integer(at[0])), DType.INT64)

    def unpadded(at: Shape) -> tuple[Index | Scalar, ...]:
        sequence = load(owners, [at[1]])
        return sequence, at[0], integer(at[1]) - load(offsets, [sequence]), at[2]

    scores = build_matmul(graph, padded(query), graph.transpose(padded(key), [0, 1, 3, 2]))
    if bias is not None:
        graph.broadcast_to(bias, scores.shape, "the attention bias")
    mixed = build_matmul(graph, softmax(graph, graph.map(scores.shape, masked), [3]), padded(value), query.dtype)
    owners = graph.reduce("add", [tokens], [sequences], has_ended)
    result = graph.view(mixed, (heads, tokens, width), unpadded)
    if bias is None:
        (head, row, column), (seen, step) = coordinates(result.shape), coordinates((tokens, depth), "k")
        operands = load(query, (row, head, step)), load(key, (seen, head, step)), load(value, (seen, head, column))
        common = (result, (graph.origin,), tokens, depth, *operands, Product() * scale, False)
        graph.offer_ragged(RaggedAttention(*common, offsets=offsets, longest=longest))
    return graph.reshape(graph.transpose(result, [1, 0, 2]), (tokens, heads * width))


def _with_heads(graph: Builder, call: Call, x: Value) -> Value:
    heads = call.need("num_heads")
    expect(len(x.shape) == 2 and heads > 0, "its operands must be (tokens, width), and num_heads positive")
    graph.agree(x.shape[1] // heads * heads, x.shape[1], "the width and a multiple of num_heads")
    return graph.reshape(x, (x.shape[0], heads, x.shape[1] // heads))


@microsoft("RemovePadding")
def remove_padding(graph: Builder, call: Call) -> list[Value]:
    x, given = call[0], call[1]
    expect(len(x.shape) == 3, "the input must have 3 axes")
    batch, length, width = x.shape
    graph.agree_shapes(given.shape, [batch], "the number of lengths and the batch")

    def checked(count: Scalar) -> Scalar:
        count = cast(count, DType.INT64)
        return require(count, apply("equal", count, clamp(count, 0, integer(length))))

    def is_real(at: Shape) -> Scalar:
        return apply("less", integer(at[0] % length), load(counts, [at[0] // length]))

    def before(at: Shape, inner: Shape) -> Scalar:
        return select(holds(at[0] - 1 - inner[0]), load(counts, inner), 0)

    counts = graph.elementwise(checked, given)
    real = graph.map([batch * length], is_real)
    offsets = graph.reduce("add", [batch + 1], [batch], before)
    tokens = graph.measure(load(offsets, [batch]), batch * length, graph.typical(batch * length))
    order, rows = sorted_positions(graph, real, 0, batch * length, True), graph.reshape(x, (batch * length, width))
    longest = reduce_over(graph, "max", given, [0])
    packed = graph.view(rows, (tokens, width), lambda at: (load(order, at[:1]), at[1]))
    places = graph.reshape(graph.convert(order, DType.INT32), (batch, length))
    return [packed, places, graph.convert(offsets, DType.INT32), longest]


@microsoft("RestorePadding")
def restore_padding(graph: Builder, call: Call) -> Value:
    """The places of the real tokens come first in `token_offset`, and rise."""
    x, places = call[0], graph.reshape(call[1], [call[1].size])
    expect(len(x.shape) == len(call[1].shape) == 2, "both inputs must have 2 axes")
    graph.require(places.size - x.shape[0], "there must be a place for every token")

    def token(at: Shape) -> Scalar:
        def compared(test: str, number: Scalar) -> Scalar:
            return apply(test, cast(load(places, [number]), DType.INT64), integer(at[0] * call[1].shape[1] + at[1]))

        last = integer(x.shape[0] - 1)
        found = last_where(partial(compared, "less_equal"), integer(-1), last, bounds(x.shape[0])[1])
        return select(compared("equal", found), found, -1)

    tokens = graph.map(call[1].shape, token)
    return graph.view(x, (*tokens.shape, x.shape[1]), lambda at: (load(tokens, at[:2]), at[2]))


@microsoft("PackedAttention")
def packed_attention(graph: Builder, call: Call) -> Value:
    projected = plus(graph, build_matmul(graph, call[0], call[1], call[0].dtype), call[2])
    widths = call.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    return _attend(graph, call, [_with_heads(graph, call, each) for each in split(graph, projected, 1, widths)], 3)


@microsoft("PackedMultiHeadAttention")
def packed_multi_head_attention(graph: Builder, call: Call) -> Value:
    if len(call[0].shape) == 4:
        graph.agree_shapes(call[0].shape[1:3], (call.need("num_heads"), 3), "the packed axes, and num_heads and 3")
        parts = [take(graph, call[0], 2, number) for number in range(3)]
    else:
        parts = [_with_heads(graph, call, call[number]) for number in range(3)]
    if (bias := call.optional(3)) is not None:
        biases = split(graph, bias, 0, [each.shape[1] * each.shape[2] for each in parts])
        parts = [plus(graph, x, graph.reshape(each, x.shape[1:])) for x, each in zip(parts, biases, strict=True)]
    return _attend(graph, call, parts, 4)
