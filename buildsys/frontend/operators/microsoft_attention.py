"""ONNX Runtime's fused attention operators, spelled out so that the attention pass finds them like any other."""

from __future__ import annotations

import math
from functools import reduce

from buildsys.frontend.builder import Builder, broadcast_load, number
from buildsys.frontend.call import Call
from buildsys.frontend.operators.linear import build_matmul
from buildsys.frontend.operators.microsoft import microsoft, plus
from buildsys.frontend.operators.movement import concatenate, split, stack, take
from buildsys.frontend.operators.quantization import integer_matmul, rescale
from buildsys.frontend.operators.reductions import softmax
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, holds, integer, load, select
from buildsys.ir.symbolic import Index, Shape, maximum, minimum, nonnegative


def split_heads(graph: Builder, x: Value, heads: Index) -> Value:
    """[batch, position, heads * width] becomes [batch, head, position, width]."""
    expect(len(x.shape) == 3 and nonnegative(heads - 1), "its input must have 3 axes, and num_heads must be positive")
    graph.agree(x.shape[2] // heads * heads, x.shape[2], "the width and a multiple of num_heads")
    return graph.transpose(graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), [0, 2, 1, 3])


def join_heads(graph: Builder, x: Value) -> Value:
    batch, heads, positions, width = x.shape
    return graph.reshape(graph.transpose(x, [0, 2, 1, 3]), (batch, positions, heads * width))


def _is_visible(graph: Builder, mask: Value, shape: Shape, at: Shape) -> Scalar:
    batch, _, queries, keys = shape
    if len(mask.shape) == 1:
        # The ends come first. Starts follow them if the padding is on the left; or else two lists of offsets.
        is_counted = apply("less", integer(at[3]), cast(load(mask, at[:1]), DType.INT64))
        forms = [maximum(mask.shape[0] - size, size - mask.shape[0]) for size in (batch, 2 * batch, 3 * batch + 2)]
        graph.require(-reduce(minimum, forms), "the mask must have 1 or 2 numbers for each row, or 3 and two more")
        start = select(holds(-forms[1]), cast(load(mask, [batch + at[0]]), DType.INT64), 0)
        return is_counted if forms[0] == 0 else apply("and", is_counted, apply("less_equal", start, integer(at[3])))
    per_query = len(mask.shape) == 3
    graph.agree_shapes(mask.shape, (batch, queries, keys) if per_query else (batch, keys), "the mask's extents")
    return apply("less", 0, load(mask, (at[0], *at[2 if per_query else 3 :])))


def _attend(
    graph: Builder,
    call: Call,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    bias: Value | None,
    past: Index,
) -> Value:
    """`past` is how many of the keys come from the cache."""
    scores = build_matmul(graph, query, graph.transpose(key, [0, 1, 3, 2]))
    scale = call.get("scale") or 1 / apply("sqrt", number(query.shape[3], scores.dtype))
    penalty, is_causal = call.get("mask_filter_value", -10000.0), call.get("unidirectional")
    if bias is not None:
        graph.broadcast_to(bias, scores.shape, "the attention bias")

    def masked(at: Shape) -> Scalar:
        score = load(scores, at) * scale + (broadcast_load(bias, at) if bias else 0)
        if mask is not None:
            score = select(_is_visible(graph, mask, scores.shape, at), score, score + penalty)
        if not is_causal:
            return score
        # ONNX Runtime lines the first query up with the first new key, and hides nothing from the last query.
        is_seen = holds(past + at[2] - at[3])
        if not nonnegative(past + query.shape[2] - key.shape[2]):
            is_seen = apply("or", is_seen, holds(at[2] + 1 - query.shape[2]))
        return select(is_seen, score, -math.inf)

    mixed = build_matmul(graph, softmax(graph, graph.map(scores.shape, masked), [3]), value, query.dtype)
    return join_heads(graph, mixed)


@microsoft("Attention", "QAttention")
def attention(graph: Builder, call: Call) -> list[Value]:
    for name in ("do_rotary", "past_present_share_buffer"):
        call.choice(name, 0)
    if call.operator == "Attention":
        projected = build_matmul(graph, call[0], call[1], call[0].dtype)
        mask, past, bias = call.optional(3), call.optional(4), call.optional(5)
    else:
        summed = integer_matmul(graph, call[0], call.optional(6), call[1], call.optional(7))
        projected = graph.convert(rescale(graph, summed, (call[3], -1), (call[4], -1)), call[3].dtype)
        mask, past, bias = call.optional(5), call.optional(8), None
    projected = plus(graph, projected, call.optional(2))
    widths = call.get("qkv_hidden_sizes") or [projected.shape[-1] // 3] * 3
    query, key, value = (
        split_heads(graph, part, call.need("num_heads")) for part in split(graph, projected, 2, widths)
    )
    if past is not None:
        key, value = (concatenate(graph, [take(graph, past, 0, n), new], 2) for n, new in enumerate((key, value)))
    present = [stack(graph, [key, value], 0)] if call.wants(1) else []
    return [_attend(graph, call, query, key, value, mask, bias, key.shape[2] - query.shape[2]), *present]


@microsoft("MultiHeadAttention")
def multi_head_attention(graph: Builder, call: Call) -> list[Value]:
    bias, heads, parts = call.optional(3), call.need("num_heads"), list[Value]()
    for x in filter(None, map(call.optional, range(3))):
        if len(x.shape) == 5:  # Several of Q, K and V together, as [batch, position, head, which, width].
            expect(x.shape[2] == heads and x.shape[3] == 3 - len(parts), "its packed input has wrong extents")
            flat = (*x.shape[:2], heads * x.shape[4])
            parts += [graph.reshape(take(graph, x, 3, which), flat) for which in range(3 - len(parts))]
        else:
            parts.append(x)
    expect(len(parts) == 3, "it needs queries, keys and values")
    expect(not any(call.operands[8:]), "a shared cache is not supported")
    if bias is not None:
        widths = [part.shape[2] if len(part.shape) == 3 else heads * part.shape[3] for part in parts]
        # Keys and values that are split into heads come from a cache, and have had their bias.
        pairs = zip(parts, split(graph, bias, 0, widths), strict=True)
        parts = [plus(graph, part, each) if len(part.shape) == 3 else part for part, each in pairs]
    key, value = (part if len(part.shape) == 4 else split_heads(graph, part, heads) for part in parts[1:])
    past: Index = 0
    if call.optional(6) is not None:
        past = call[6].shape[2]
        key, value = concatenate(graph, [call[6], key], 2), concatenate(graph, [call[7], value], 2)
    query = split_heads(graph, parts[0], heads)
    return [_attend(graph, call, query, key, value, call.optional(4), call.optional(5), past), key, value]
