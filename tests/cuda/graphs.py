"""Graphs that reach each path of the CUDA templates."""

import numpy as np

from tests.cases import each, integers, number
from tests.support import Case


def dense(depth, columns, *rows, narrow=False):
    result, cast = ("float16", "Cast<to = 10>") if narrow else ("float", "Identity")
    text = f"""(float[rows, {depth}] x, float[rows, {columns}] skip) => ({result}[rows, {columns}] y) {{
        product = MatMul(x, w)  biased = Add(product, b)  active = Gelu(biased)
        sum = Add(active, skip)  y = {cast}(sum)
    }}"""
    return Case(text, {"w": (depth, columns), "b": (columns,)}, each("rows", *rows))


def convolution(channels, image, filters, kernel, attributes, shapes=({"batch": 1}, {"batch": 3}), groups=1):
    unknown = ", ?" * len(image)
    text = f"""(float[batch, {channels}, {", ".join(map(str, image))}] x) => (float[batch, {filters}{unknown}] y) {{
        convolved = Conv<{attributes}, group = {groups}>(x, w, b)  y = Relu(convolved)
    }}"""
    return Case(text, {"w": (filters, channels // groups, *kernel), "b": (filters,)}, shapes)


def attention(depth, columns, shapes, masked=-np.inf, guarded=True, narrow=False):
    """Two heads. The last sequence of a batch is masked altogether."""
    guard = "undefined = IsNaN(p)  q2 = Where(undefined, zero, p)" if guarded else "q2 = Identity(p)"
    scores = "Identity(scaled)" if masked is None else "Add(scaled, bias)"
    text = f"""({"float16" if narrow else "float"}[batch, 2, rows, {depth}] x, float[batch, 2, keys, {depth}] k,
                float[batch, 2, keys, {columns}] v, bool[batch, keys] mask) => (float[batch, 2, rows, {columns}] y) {{
        q = Cast<to = 1>(x)  turned = Transpose<perm = [0, 1, 3, 2]>(k)
        raw = MatMul(q, turned)  scaled = Mul(raw, scale)
        wide = Unsqueeze(mask, middle)  bias = Where(wide, zero, masked)  scores = {scores}
        p = Softmax(scores)  {guard}  y = MatMul(q2, v)
    }}"""
    weights = {"scale": number(depth**-0.5), "zero": number(0), "masked": number(masked or 0), "middle": integers(1, 2)}
    return Case(text, weights, tuple(dict(zip(("batch", "rows", "keys"), sizes, strict=True)) for sizes in shapes))
