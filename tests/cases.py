"""The one table of graphs that every target must get right. `launches` pins how far each is fused."""

import numpy as np

from tests.support import Case


def integers(*values):
    return np.array(values, np.int64)


def number(value):
    return np.array(value, np.float32)


def each(name, *sizes):
    return tuple({name: size} for size in sizes)


def scaled_layers(count):
    layer = "p{0} = MatMul(x{0}, w)  s{0} = Div(p{0}, scale{0})  x{1} = Max(s{0}, floor{0})"
    body = "  ".join(layer.format(n, n + 1) for n in range(count))
    scalars = {
        f"{name}{n}": number(first + n / 16) for n in range(count) for name, first in (("scale", 1.1), ("floor", -1))
    }
    text = f"(float[rows, 32] x0) => (float[rows, 32] x{count}) {{ {body} }}"
    return Case(text, {"w": (32, 32), **scalars}, each("rows", 19, 1))


def encoder_layer(heads, width, masked_score, shapes):
    """A transformer's layer as exporters write it, with the guard against NaN after the softmax."""
    hidden = heads * width
    square, vector = (hidden, hidden), (hidden,)
    text = f"""(float[batch, seq, {hidden}] x, bool[batch, seq] mask) => (float[batch, seq, {hidden}] y) {{
        q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, split)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
        k0 = MatMul(x, wk)  k1 = Add(k0, bk)  k2 = Reshape(k1, split)  k = Transpose<perm = [0, 2, 3, 1]>(k2)
        v0 = MatMul(x, wv)  v1 = Add(v0, bv)  v2 = Reshape(v1, split)  v = Transpose<perm = [0, 2, 1, 3]>(v2)
        scaled = Mul(q, scale)  raw = MatMul(scaled, k)
        wide = Unsqueeze(mask, middle)  bias = Where(wide, zero, masked)  scores = Add(raw, bias)
        p = Softmax(scores)  undefined = IsNaN(p)  guarded = Where(undefined, zero, p)
        c0 = MatMul(guarded, v)  c1 = Transpose<perm = [0, 2, 1, 3]>(c0)  c = Reshape(c1, join)
        o0 = MatMul(c, wo)  o1 = Add(o0, x)  y = LayerNormalization(o1, positive_gain, bo)
    }}"""
    weights = {f"w{name}": square for name in "qkvo"} | {f"b{name}": vector for name in "qkvo"}
    weights |= {"split": integers(0, 0, heads, width), "join": integers(0, 0, hidden), "middle": integers(1, 2)}
    weights |= {
        "scale": number(width**-0.5),
        "zero": number(0),
        "masked": number(masked_score),
        "positive_gain": vector,
    }
    return Case(text, weights, tuple({"batch": batch, "seq": seq} for batch, seq in shapes), launches=4)


RESIDUAL_NETWORK = Case(
    """(float[batch, 3, 20, 20] x) => (float[batch, 10] y) {
        stem = Conv<strides = [2, 2], pads = [3, 3, 3, 3]>(x, w0)
        normed = BatchNormalization(stem, gain, shift, mean, positive_variance)  active = Relu(normed)
        pooled = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(active)
        a0 = Conv(pooled, w1, b1)  a = Relu(a0)
        c = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(a, w2)
        shortcut = Conv<strides = [2, 2]>(pooled, w3)  sum = Add(c, shortcut)  block = Relu(sum)
        averaged = GlobalAveragePool(block)  flat = Flatten(averaged)  y = Gemm<transB = 1>(flat, w4, b4)
    }""",
    {"w0": (32, 3, 7, 7), "w1": (64, 32, 1, 1), "b1": (64,), "w2": (48, 64, 3, 3), "w3": (48, 32, 1, 1)}
    | dict.fromkeys(("gain", "shift", "mean", "positive_variance"), (32,))
    | {"w4": (10, 48), "b4": (10,)},
    each("batch", 1, 3),
    launches=8,
)

CASES = {
    "elementwise_with_broadcasts": Case(
        """(float[rows, 1, 37] a, float[5, 1] b) => (float[rows, 5, 37] y) {
            s = Add(a, b)  t = Tanh(s)  e = Erf(a)  m = Mul(t, e)  g = Sigmoid(m)  y = Max(g, c)
        }""",
        {"c": (37,)},
        each("rows", 7, 0, 1, 129),
    ),
    "dot_product": Case(
        "(float[37] a, float[37] b) => (float y, float z) { y = MatMul(a, b)  z = MatMul(a, w) }", {"w": (37,)}
    ),
    "fused_values_are_outputs_too": Case(
        "(float[n] x) => (float[n] e, float[n] y, bool[n] big) { e = Exp(x)  y = Sqrt(e)  big = Greater(x, one) }",
        {"one": number(1)},
        each("n", 1000, 1, 15, 16, 17, 4099),
    ),
    "views": Case(
        """(float[batch, 6, 8] x) => (float[batch, 8, 11] y) {
            t = Transpose<perm = [0, 2, 1]>(x)  s = Slice(t, start, stop, last, back)
            p = Pad(s, pads, fill)  y = Concat<axis = 2>(p, t)
        }""",
        {"start": integers(-1), "stop": integers(-7), "last": integers(2), "back": integers(-2)}
        | {"pads": integers(0, 0, 1, 0, 0, 1), "fill": number(9)},
        each("batch", 2, 5),
        launches=1,
    ),
    "integers": Case(
        """(int32[n] a, int32[n] b) => (int64[n] y) {
            d = Sub(a, offset)  divisor = Add(b, one)  q = Div(d, divisor)  r = Mod(d, divisor)
            s = Mul(q, r)  y = Cast<to = 7>(s)
        }""",
        {"offset": np.array(20, np.int32), "one": np.array(1, np.int32)},
        each("n", 100),
        launches=1,
        integers_below=40,
    ),
    "embedding_and_norm": Case(
        """(int64[batch, 5] ids) => (float[batch, 5, 96] y) {
            rows = Gather(table, ids)  sum = Add(rows, positions)  y = LayerNormalization(sum, positive_gain, shift)
        }""",
        {"table": (50, 96), "positions": (5, 96), "positive_gain": (96,), "shift": (96,)},
        each("batch", 2, 13),
        launches=1,
        integers_below=50,
    ),
    "softmax_of_any_length": Case(
        "(float[3, n] x) => (float[3, n] y) { y = Softmax(x) }", {}, each("n", 100, 1, 31, 32, 33, 5003), launches=1
    ),
    "reductions": Case(
        """(float[rows, 12, 40] x) => (float[rows, 40] across, float[rows] along, float all) {
            across = ReduceMax<keepdims = 0>(x, middle)  along = ReduceMean<keepdims = 0>(x, trailing)
            all = ReduceSumSquare<keepdims = 0>(x)
        }""",
        {"middle": integers(1), "trailing": integers(1, 2)},
        each("rows", 3, 1, 17),
    ),
    "spelled_out_norm_of_large_values": Case(
        """(float[rows, 64] x) => (float[rows, 64] y) {
            projected = MatMul(x, w)  large = Mul(projected, scale)  squares = Mul(large, large)
            mean = ReduceMean(squares, last)  root = Sqrt(mean)  y = Div(large, root)
        }""",
        {"w": (64, 64), "scale": number(1000), "last": integers(-1)},
        each("rows", 5),
        launches=2,
    ),
    "matmul_with_epilogue": Case(
        """(float[rows, 136] x, float[rows, 200] skip) => (float[rows, 200] y) {
            product = MatMul(x, w)  biased = Add(product, b)  active = Gelu(biased)  y = Add(active, skip)
        }""",
        {"w": (136, 200), "b": (200,)},
        each("rows", 64, 0, 1, 63, 65, 131),
    ),
    "matmul_with_prologue_and_odd_sizes": Case(
        "(float[rows, 67] x) => (float[rows, 29] y) { t = Tanh(x)  y = MatMul(t, w) }",
        {"w": (67, 29)},
        each("rows", 7, 70),
        launches=1,
    ),
    "deep_matmul": Case("(float[9, 2100] x) => (float[9, 130] y) { y = MatMul(x, w) }", {"w": (2100, 130)}),
    "batched_matmul_of_two_inputs": Case(
        "(float[2, 1, m, k] a, float[3, k, n] b) => (float[2, 3, m, n] y) { y = MatMul(a, b) }",
        {},
        ({"m": 17, "k": 33, "n": 19}, {"m": 1, "k": 1, "n": 1}, {"m": 70, "k": 80, "n": 66}),
    ),
    "convolutions": Case(
        """(float[1, 16, height, 11] x) => (float[1, 24, ?, ?] y) {
            dilated = Conv<dilations = [2, 1], pads = [2, 0, 1, 1]>(x, w0, b0)  active = Relu(dilated)
            depthwise = Conv<group = 16, pads = [1, 1, 1, 1]>(active, w1)
            y = Conv<group = 2, strides = [2, 1]>(depthwise, w2)
        }""",
        {"w0": (16, 16, 3, 2), "b0": (16,), "w1": (16, 1, 3, 3), "w2": (24, 8, 2, 2)},
        each("height", 9, 14),
    ),
    "grouped_convolutions": Case(
        """(float[batch, 8, 7, 6] x) => (float[batch, 48, 4, 6] y) {
            wide = Conv(x, w0)  narrow = Conv<group = 16, pads = [1, 1, 1, 1]>(wide, w1, b1)  active = Relu(narrow)
            y = Conv<group = 2, pads = [1, 1, 1, 1], strides = [2, 1]>(active, w2)
        }""",
        {"w0": (64, 8, 1, 1), "w1": (64, 4, 3, 3), "b1": (64,), "w2": (48, 32, 3, 3)},
        each("batch", 2, 1),
    ),
    "layers_that_differ_in_scalars": scaled_layers(7),
    "residual_network": RESIDUAL_NETWORK,
    "attention_masked_by_the_lowest_float": encoder_layer(2, 32, np.finfo(np.float32).min, [(2, 16), (1, 1), (3, 67)]),
    "attention_masked_by_infinity": encoder_layer(2, 24, -np.inf, [(3, 13), (1, 261)]),
    "causal_attention_with_grouped_heads": Case(
        """(float[1, 4, seq, 64] q, float[1, 2, seq, 64] k, float[1, 2, seq, 64] v) => (float[1, 4, seq, 64] y) {
            y = Attention<is_causal = 1>(q, k, v)
        }""",
        {},
        each("seq", 20, 129),
        opset=23,
    ),
}
