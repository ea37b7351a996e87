"""The step that adds attention, as exporters spell it out or as ONNX's operator."""

from __future__ import annotations

import numpy as np

from fuzz.graphs import MASKED
from fuzz.grower import Grower, Unfit, with_extent
from fuzz.steps import project

LENGTHS = (1, 2, 4, 5, 9, 17, 33, 65, 70, 130)


def attention(g: Grower, x: str) -> str:
    if len(g.shapes[x]) != 3:
        raise Unfit
    batch, queries, _ = g.shapes[x]
    key_heads, sharing = g.pick(1, 1, 2, 3, 4), g.pick(1, 1, 1, 2, 4)
    heads, depth = key_heads * sharing, g.pick(4, 8, 16, 20, 32, 64, 64, 80, 128, 320)
    width = g.pick(depth, depth, depth, 8, 24)

    def split(count: int, size: int) -> str:
        return g.transpose(g.reshape(project(g, x, count * size), batch, queries, count, size), 0, 2, 1, 3)

    query = split(heads, depth) if g.chance(0.6) else g.input(batch, heads, queries, depth)
    # ONNX defines its operator through a Reshape that takes an extent of 0 to mean another, so that needs a key.
    is_operator = g.chance(0.2)
    if g.span(queries)[0] >= is_operator and g.chance(0.4):
        key, value = split(key_heads, depth), split(key_heads, width)
    else:
        keys = g.extent(*LENGTHS, 257, 300, 600, dynamic=0.7, least=int(is_operator))
        key, value = g.input(batch, key_heads, keys, depth), g.input(batch, key_heads, keys, width)
    shape = (batch, heads, queries, width)
    if is_operator:
        work = 2 * depth * g.span(g.shapes[key][2])[1] // width + 1
        y = g.add("Attention", query, key, value, shape=shape, depth=work, is_causal=g.pick(0, 1))
    else:
        key, value = (_repeated(g, each, sharing) for each in (key, value))
        keys = g.shapes[key][2]
        scores = g.add("MatMul", query, g.transpose(key, 0, 1, 3, 2), shape=(batch, heads, queries, keys), depth=depth)
        scores = g.map(*g.pick(("Mul", scores, g.constant(depth**-0.5)), ("Div", scores, g.constant(depth**0.5))))
        if g.chance(0.15):
            cap = g.constant(g.pick(2.0, 30.0))
            scores = g.map("Mul", g.map("Tanh", g.map("Div", scores, cap)), cap)
        y = g.add("MatMul", _weights(g, _masked(g, scores)), value, shape=shape, depth=keys)
    return g.reshape(g.transpose(y, 0, 2, 1, 3), batch, queries, heads * width) if g.chance(0.6) else y


def _weights(g: Grower, scores: str) -> str:
    shape = g.shapes[scores]
    if g.chance(0.8):
        # A softmax over the queries is a near miss, which must not be fused.
        return g.map("Softmax", scores, axis=-1 if g.chance(0.93) else -2)
    size = g.add("Concat", _extents(g, scores, 0, 3), g.integers(1), shape=None, axis=0)
    sinks = g.add("Expand", g.input(shape[1], 1, 1), size, shape=None)
    joined = g.add("Softmax", g.add("Concat", scores, sinks, shape=None, axis=3, stem=MASKED), shape=None, axis=-1)
    return g.add("Slice", joined, g.integers(0), g.integers(-1), g.integers(3), g.integers(1), shape=shape)


def _repeated(g: Grower, x: str, times: int) -> str:
    """Each head, for the queries' heads that share it."""
    shape = g.shapes[x]
    if times == 1:
        return x
    indices = np.arange(g.span(shape[1])[1] * times) // times
    repeated = with_extent(shape, 1, len(indices))
    if g.chance(0.2):
        return g.add("Gather", x, g.constant(indices), shape=repeated, axis=1)
    lifted = g.add("Unsqueeze", x, g.integers(2), shape=with_extent(shape, 1, shape[1], 1))
    copies = g.add("Expand", lifted, g.integers(1, 1, times, 1, 1), shape=with_extent(shape, 1, shape[1], times))
    parts = (_extents(g, x, 0, 1), g.integers(len(indices)), _extents(g, x, 2, 4))
    return g.add("Reshape", copies, g.add("Concat", *parts, shape=None, axis=0), shape=repeated, allowzero=1)


def _extents(g: Grower, x: str, start: int, end: int) -> str:
    return g.add("Shape", x, shape=None, start=start, end=end)


def _masked(g: Grower, scores: str) -> str:
    batch, _, queries, keys = shape = g.shapes[scores]
    kind = g.pick("none", "bias", "causal", "padding")
    if kind == "none":
        return scores
    if kind == "causal":
        ones = g.add("Expand", g.constant(np.array(True)), _extents(g, scores, 2, 4), shape=None)
        seen = g.add("Trilu", ones, shape=None, upper=0)
    else:
        given = g.input(*g.pick((batch, 1, 1, keys), (queries, keys), (batch, 1, queries, keys)))
        if kind == "bias":
            return g.map("Add", scores, given)
        seen = g.add("Greater", given, g.constant(-0.5), shape=None)
    hidden = g.constant(g.pick(-np.inf, float(np.finfo(np.float32).min), -1e4), stem=f"{MASKED}_score")
    if g.chance(0.5):
        return g.add("Where", seen, scores, hidden, shape=shape, stem=MASKED)
    mask = g.add("Where", seen, g.constant(0.0), hidden, shape=None, stem=MASKED)
    return g.add("Add", scores, mask, shape=shape, stem=MASKED)
