"""The operators that ONNX Runtime's optimiser and model builder put in decoders."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from buildsys.frontend.builder import Builder, broadcast_load, number, relu, replaced
from buildsys.frontend.call import Call, normal_axis, operator
from buildsys.frontend.operators.casts import widen
from buildsys.frontend.operators.gathers import checked_index
from buildsys.frontend.operators.generators import only_element, only_integer
from buildsys.frontend.operators.linear import build_matmul
from buildsys.frontend.operators.microsoft import microsoft, unpack
from buildsys.frontend.operators.microsoft_attention import join_heads, split_heads
from buildsys.frontend.operators.movement import concatenate, section, split
from buildsys.frontend.operators.normalization import normalize, scale_and_shift
from buildsys.frontend.operators.reductions import softmax
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, holds, integer, load, require, select
from buildsys.ir.symbolic import Index, Shape, ceil_divide, divide, maximum

Position = Callable[[Index, Index], Scalar]  # of a row's token


def _rotate(graph: Builder, x: Value, position: Position, cosines: Value, sines: Value, interleaved: bool) -> Value:
    """`x` is [batch, head, token, width]. The tables have a column for each pair that turns."""
    expect(len(cosines.shape) == 2, "the tables of cosines and sines must be matrices")
    rows, pairs = graph.agree_shapes(cosines.shape, sines.shape, "the extents of the cosines and the sines")
    graph.require(x.shape[3] - 2 * pairs, "the tables of cosines and sines must not be wider than half a head")

    def checked(at: Shape) -> Scalar:
        row = position(*at)
        return require(row, apply("and", apply("less_equal", 0, row), apply("less", row, integer(rows))))

    places = graph.map((x.shape[0], x.shape[2]), checked)

    def turned(at: Shape) -> Scalar:
        side, pair = divide(at[3], 2)[::-1] if interleaved else divide(at[3], pairs)
        partner = load(x, (*at[:3], at[3] + (1 - 2 * side) * (1 if interleaved else pairs)))
        cosine, sine = (load(table, (load(places, (at[0], at[2])), pair)) for table in (cosines, sines))
        result = load(x, at) * cosine + select(holds(-side), -partner, partner) * sine
        return select(holds(2 * pairs - 1 - at[3]), result, load(x, at))

    return graph.map(x.shape, turned, x.dtype)


def _given_positions(graph: Builder, ids: Value, x: Value) -> Position:
    """A single number is the first token's."""
    if len(ids.shape) < 2:
        return lambda row, token: only_element(ids) + integer(token)
    graph.agree_shapes(ids.shape, (x.shape[0], x.shape[2]), "the extents of the positions and the tokens")
    return lambda row, token: load(ids, (row, token))


@microsoft("RotaryEmbedding", "MRotaryEmbedding")
def rotary_embedding(graph: Builder, call: Call) -> Value:
    x, turning = call[0], 2 * call[2].shape[-1]
    call.choice("is_packed_batching", 0)
    call.choice("scale", 1.0)
    heads, declared = call.get("num_heads"), call.get("rotary_embedding_dim")
    if len(x.shape) == 3:
        x = split_heads(graph, x, heads or divide(x.shape[2], turning)[0])
    expect(len(x.shape) == 4, "the input must have 3 or 4 axes")
    graph.agree(declared or x.shape[3], turning, "the width that turns and twice that of the tables")
    if call.operator == "RotaryEmbedding":
        # ONNX Runtime refuses more tokens than the tables have rows, even where every position is in range.
        graph.sample_rules.conditions.append(spare := call[2].shape[0] - x.shape[2])
        if len(call[1].shape) < 2:
            graph.sample_rules.limits[call[1]] = spare + 1
        y = _rotate(graph, x, _given_positions(graph, call[1], x), call[2], call[3], call.get("interleaved"))
    else:
        y = _rotate_in_sections(graph, call, x)
    return join_heads(graph, y) if len(call[0].shape) == 3 else y


def _rotate_in_sections(graph: Builder, call: Call, x: Value) -> Value:
    """Each pair turns by one of a token's three positions: in time, in height or in width."""
    sizes, pairs = call.need("mrope_section"), np.arange(graph.typical(call[2].shape[-1]))
    expect(len(sizes) == 3 and sum(sizes) == len(pairs), "mrope_section must divide the pairs in three")
    streams = np.repeat(range(3), sizes)
    if call.choice("mrope_layout", 0, 1):
        streams = np.where(pairs < 3 * np.take(sizes, pairs % 3), pairs % 3, 0)
    table = graph.constant(streams)
    graph.agree_shapes(call[1].shape, (3, x.shape[0], x.shape[2]), "the extents of the positions and the tokens")

    def by_token(angles: Value) -> Value:
        def place(at: Shape) -> tuple[Scalar | Index, ...]:
            row = load(call[1], (load(table, at[1:]), *divide(at[0], x.shape[2])))
            return require(
                row, apply("and", apply("less_equal", 0, row), apply("less", row, integer(angles.shape[0])))
            ), at[1]

        return graph.view(angles, (x.shape[0] * x.shape[2], len(pairs)), place)

    tables = by_token(call[2]), by_token(call[3])
    return _rotate(graph, x, lambda row, token: integer(row * x.shape[2] + token), *tables, call.get("interleaved"))


def _cached_counts(graph: Builder, lasts: Value, tokens: Index, past: Index, total: Index) -> Value:
    """How many tokens of each row came before these. A first prompt may be padded on the right, and has none."""

    def count(at: Shape) -> Scalar:
        cached = select(holds(tokens - total), 0, cast(load(lasts, at), DType.INT64) + integer(1 - tokens))
        fits = apply("and", apply("less_equal", cached, integer(past)), apply("less_equal", 0, cached))
        return require(cached, apply("and", fits, apply("less_equal", cached, integer(maximum(past, total) - tokens))))

    return graph.map(lasts.shape, count)


def _evicted(graph: Builder, counts: Value, capacity: Index, window: int) -> Value:
    """How many of so many tokens a windowed cache has dropped. When full, it drops all that it can spare."""
    step = integer(capacity - window + 1)
    return graph.elementwise(lambda count: (relu(count - integer(capacity)) + step - 1) / step * step, counts)


def _appended(graph: Builder, past: Value | None, new: Value, cached: Value, length: Index) -> Value:
    if past is not None:
        graph.agree_shapes(replaced(past.shape, 2), replaced(new.shape, 2), "the extents of the cache and the tokens")
        graph.expect_alike("cache", past.shape[2])

    def element(at: Shape) -> Scalar:
        token = integer(at[2]) - load(cached, at[:1])
        fresh = load(new, replaced(at, 2, token))
        return fresh if past is None else select(apply("less", token, 0), load(past, at), fresh)

    return graph.map(replaced(new.shape, 2, length), element, new.dtype)


@microsoft("GroupQueryAttention")
def group_query_attention(graph: Builder, call: Call) -> list[Value]:
    heads, shared, past, bias = call.need("num_heads"), call.need("kv_num_heads"), call.optional(3), call.optional(10)
    expect(heads > 0 and shared > 0 and heads % shared == 0, "num_heads must be a multiple of kv_num_heads")
    expect(
        not any((*call.operands[12:14], *call.operands[16:])), "a quantised cache and query lengths are not supported"
    )
    call.choice("qk_output", 0)
    is_causal, epsilon = call.choice("causal", 1, 0), call.get("qk_norm_epsilon", 1e-6)
    counts = [heads, shared, shared]
    if call.optional(1) is None:
        query, key, value = split(graph, split_heads(graph, call[0], sum(counts)), 1, counts)
    else:
        query, key, value = (split_heads(graph, call[n], count) for n, count in enumerate(counts))
    if call.optional(14):
        query, key = (
            scale_and_shift(graph, normalize(graph, x, [3], call.get(name, epsilon), False)[0], call[n], None, x.dtype)
            for x, n, name in ((query, 14, "q_norm_epsilon"), (key, 15, "k_norm_epsilon"))
        )
    tokens = graph.agree(query.shape[2], key.shape[2], "the numbers of queries and of new keys")
    total, capacity = only_integer(graph, call[6], "total_sequence_length"), past.shape[2] if past else 0
    graph.agree(call[5].size, query.shape[0], "the number of lengths and the batch")
    lasts = graph.reshape(call[5], query.shape[:1])
    # A cache that stays on the device holds every token, which gives the same results as one that evicts.
    window, evicts = call.get("local_window_size", -1), call.get("sliding_window_cache") and not graph.has_state
    cached = _cached_counts(graph, lasts, tokens, total if evicts else capacity, total)
    length, evicted = maximum(capacity, total), None
    if evicts:
        expect(window > 0 and bias is None, "sliding_window_cache needs a local_window_size, and takes no bias")
        graph.require(capacity - window, "the cache must hold a window")
        length, evicted = capacity + tokens, _evicted(graph, cached, capacity, window)
    held = graph.elementwise(Scalar.__sub__, cached, evicted) if evicted else cached

    def position(row: Index, token: Index) -> Scalar:
        return load(cached, [row]) + integer(token)

    interleaved = call.get("rotary_interleaved")
    if call.get("do_rotary"):
        turns = _given_positions(graph, call[9], query) if call.optional(9) else position
        query, key = (_rotate(graph, each, turns, call[7], call[8], interleaved) for each in (query, key))
    present = [_appended(graph, call.optional(n), x, held, length) for n, x in ((3, key), (4, value))]
    key, value = (
        graph.view(x, replaced(x.shape, 1, heads), lambda at: replaced(at, 1, at[1] // (heads // shared)))
        for x in present
    )
    scores = build_matmul(graph, query, graph.transpose(key, [0, 1, 3, 2]))
    scale = call.get("scale") or 1 / apply("sqrt", number(query.shape[3], scores.dtype))
    cap = call.get("softcap")
    if bias is not None:
        graph.broadcast_to(bias, scores.shape, "the attention bias")

    def masked(at: Shape) -> Scalar:
        seen = integer(at[3]) + load(evicted, at[:1]) if evicted else integer(at[3])
        score, distance = load(scores, at) * scale, position(at[0], at[2]) - seen
        score = apply("tanh", score / cap) * cap if cap else score
        last = distance if is_causal else cast(load(lasts, at[:1]), DType.INT64) - seen
        is_seen = apply("less_equal", 0, last)
        is_seen = apply("and", is_seen, apply("less", distance, window)) if window >= 0 else is_seen
        return select(is_seen, score + (broadcast_load(bias, at) if bias else 0), -math.inf)

    sinks, logits = call.optional(11), graph.map(scores.shape, masked)
    if sinks is not None:
        graph.agree_shapes(sinks.shape, [heads], "the number of sinks and of heads")
    if call.get("smooth_softmax") == 1 or sinks is not None:  # The former is a sink of zero.
        sink = graph.map(
            replaced(scores.shape, 3, 1), lambda at: load(sinks, at[1:2]) if sinks else number(0, logits.dtype)
        )
        weights = section(graph, softmax(graph, concatenate(graph, [logits, sink], 3), [3]), 3, 0, scores.shape[3])
    else:
        weights = softmax(graph, logits, [3])
    if evicted:
        ends = graph.elementwise(lambda last: cast(last, DType.INT64) + 1, lasts)
        moves = graph.elementwise(Scalar.__sub__, _evicted(graph, ends, capacity, window), evicted)
        present = [
            graph.view(
                x, replaced(x.shape, 2, capacity), lambda at: replaced(at, 2, load(moves, at[:1]) + integer(at[2]))
            )
            for x in present
        ]
    return [join_heads(graph, build_matmul(graph, weights, value, query.dtype)), *present]


@operator("com.microsoft.GatherBlockQuantized", low_bit=True)
def gather_block_quantized(graph: Builder, call: Call) -> Value:
    table, indices, scales, zeros = call[0], call[1], call[2], call.optional(3)
    rank, block, bits = len(table.shape), call.get("block_size", 128), call.choice("bits", 4, 2, 8)
    axis, along = (normal_axis(call.get(*each), rank) for each in (("gather_axis", 0), ("quantize_axis", 1)))
    is_packed = graph.type(table) is DType.UINT8
    if not (is_packed or graph.type(table) in ("int4", "uint4")) or block < 1:
        raise Refusal("only uint8, int4 and uint4 data in blocks is supported")
    expect(not is_packed or along == rank - 1 != axis, "uint8 data must be quantised along its last axis")
    shape = replaced(table.shape, along, table.shape[along] * (8 // bits if is_packed else 1))
    blocks = replaced(shape, along, ceil_divide(shape[along], block))
    graph.agree_shapes(scales.shape, blocks, "the extents of the scales and of the blocks")
    if zeros is not None:
        packed = replaced(blocks, along, ceil_divide(blocks[along] * bits, 8)) if is_packed else blocks
        graph.agree_shapes(zeros.shape, packed, "the extents of the zero points and of the blocks")
    table, zeros, end = widen(graph, table), zeros and widen(graph, zeros), axis + len(indices.shape)

    def read(value: Value, at: tuple[Any, ...]) -> Scalar:
        return unpack(value, at[:-1], at[-1], bits) if is_packed else cast(load(value, at), DType.FLOAT32)

    def element(at: Shape) -> Scalar:
        source = (*at[:axis], checked_index(graph, indices, at[axis:end], shape[axis]), *at[end:])
        within = source[along]
        where = replaced(source, along, within / block if isinstance(within, Scalar) else within // block)
        zero = read(zeros, where) if zeros else 2 ** (bits - 1) * is_packed
        return (read(table, source) - zero) * load(scales, where)

    return graph.map(replaced(shape, axis, *indices.shape), element, scales.dtype)
