"""Quantised graphs whose GEMMs the CPU's integer kernels must compute exactly."""

import numpy as np

from tests.support import Case

RANDOM = np.random.default_rng(3)


def weights(low, high, *shape, dtype=np.int8):
    """The first two columns are all extremes, which is where 16-bit sums would saturate."""
    table = RANDOM.integers(low, high + 1, shape)
    table[..., 0], table[..., 1] = low, high
    return table.astype(dtype)


def product(w, a_zero, w_zero=None, source="uint8"):
    """The largest byte is added to each input as its first row."""
    depth, columns = w.shape
    tables = {"w": w, "az": np.array(a_zero, source), "wz": np.zeros((), w.dtype) if w_zero is None else w_zero}
    return Case(
        f"""({source}[n, {depth}] x) => (int32[m, {columns}] y) {{
              a = Concat<axis = 0>(top, x)  y = MatMulInteger(a, w, az, wz)
            }}""",
        tables | {"top": np.full((1, depth), np.iinfo(source).max, source)},
        ({"n": 28}, {"n": 0}, {"n": 7}),
        integers_below=256,
    )


# By how many products may be added in 16 bits.
GEMMS = {
    "sums_of_four": (4, product(weights(-32, 32, 64, 80), 0)),
    "sums_of_two": (2, product(weights(-64, 64, 75, 33), 131)),
    "just_too_heavy_for_two": (1, product(weights(-64, 65, 40, 16), 3)),
    "deeper_than_a_tile": (1, product(weights(-128, 127, 4200, 20), -7, source="int8")),
    "unsigned_with_zero_points": (
        1,
        product(weights(0, 255, 50, 70, dtype=np.uint8), 9, RANDOM.integers(0, 256, 70).astype(np.uint8)),
    ),
}
# With scales that are powers of two, floats are exact too, and many roundings are ties.
RESIDUAL_BLOCK = Case(
    """(int8[n, 32, 6, 6] x) => (int8[n, 32, 3, 3] y) {
         image = DequantizeLinear(x, small, low)  filters = DequantizeLinear(f, small)  first = Conv(image, filters)
         q = QuantizeLinear(first, medium, near)  skip = DequantizeLinear(q, medium, near)
         second = Conv(skip, filters)  r = QuantizeLinear(second, medium, near)
         branch = DequantizeLinear(r, medium, near)  sum = Add(branch, skip)
         s = QuantizeLinear(sum, large, low)  active = DequantizeLinear(s, large, low)
         pool = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(active)
         y = QuantizeLinear(pool, large, near)
       }""",
    {"small": np.array(2**-5, "f"), "medium": np.array(2**-4, "f"), "large": np.array(2**-3, "f")}
    | {
        "low": np.array(-128, np.int8),
        "near": np.array(-5, np.int8),
        "f": RANDOM.integers(-9, 10, (32, 32, 1, 1), np.int8),
    },
    ({"n": 3},),
    integers_below=256,
)
CONVOLUTIONS = Case(
    """(uint8[n, 16, 7, 9] x) => (int32[n, 24, 4, 5] y, int32[n, 16, 7, 9] z) {
         y = ConvInteger<pads = [1, 1, 1, 1], strides = [2, 2]>(x, f, xz, fz)
         z = ConvInteger<pads = [1, 1, 1, 1], group = 2>(x, g, xz)
       }""",
    {
        "f": weights(0, 255, 24, 16, 3, 3, dtype=np.uint8),
        "g": weights(0, 100, 16, 8, 3, 3, dtype=np.uint8),
        "xz": np.array(77, np.uint8),
        "fz": np.array(100, np.uint8),
    },
    ({"n": 2},),
    integers_below=256,
)
