"""Graphs at the edges of the strips, lines and tiles in which bfloat16s are multiplied."""

from tests.support import Case

GEMMS = Case(
    """(float[n, 96] x, float[n, 2150] deep) => (float[n, 23] y, float[n, 80] z) {
         a = MatMul(x, u)  b = Add(a, bias)  r = Relu(b)  y = MatMul(r, v)  z = MatMul(deep, w)
       }""",
    {"u": (96, 147), "bias": (147,), "v": (147, 23), "w": (2150, 80)},
    ({"n": 70}, {"n": 1}, {"n": 17}, {"n": 48}),
)
# Three query heads share each head of keys, which are more than a tile.
SHARED_KEYS = Case(
    """(float[1, 6, n, 40] q, float[1, 2, m, 40] k, float[1, 2, m, 24] v, float[1, 6, 1, m] bias)
         => (float[1, 6, n, 24] y) { y = Attention(q, k, v, bias) }""",
    {},
    ({"n": 37, "m": 275}, {"n": 1, "m": 275}, {"n": 4, "m": 3}, {"n": 5, "m": 33}),
    opset=23,
)
