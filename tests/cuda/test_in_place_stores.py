"""Each template that declares it stores in place, at sizes around its tile."""

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.passes.block import fetches
from buildsys.recipe.options import TilingRule
from tests.cases import integers
from tests.compiler.test_in_place import assert_same_bits, residual, taken
from tests.cuda.devices import AMPERE, HOPPER, TURING, build
from tests.support import Case

pytestmark = pytest.mark.usefixtures("always_in_place")

HALF, ROWS = DType.FLOAT16, (65, 0, 1, 63, 129, 257)
INT4 = {"weight_format": "int4"}
TEMPLATES = {
    "plain": (residual(37, 131, *ROWS), DType.FLOAT32, "plain_gemm", TileRequest(m=16, n=64), HOPPER, {}, {}),
    "gemv": (residual(1100, 43, 1, 3, 5), HALF, "gemv", None, HOPPER, {}, {"row": 2}),
    "streaming": (residual(600, 150, 2, 1, 3), HALF, "streaming_gemv", None, HOPPER, {}, {"row": 2}),
    "sliced": (residual(100, 41, 17, 1, 33), HALF, "sliced_gemm", None, HOPPER, {}, {"row": 32, "column": 32}),
    "warps": (residual(200, 136, *ROWS), HALF, "warp_gemm", TileRequest(m=128, n=128, k=32), AMPERE, {}, {}),
    "slices": (residual(520, 72, 65, 1), HALF, "warp_gemm", TileRequest(m=32, n=32), TURING, {}, {"slices": 4}),
    "mixed": (residual(640, 301, 5, 40), HALF, "mixed_gemm", None, HOPPER, INT4, {"row": 32, "split": 1}),
    "mixed split": (residual(576, 200, 5, 19), HALF, "mixed_gemm", None, HOPPER, INT4, {"row": 16, "split": 3}),
} | {
    name: (residual(depth, columns, *ROWS), HALF, "warpgroup_gemm", tile, HOPPER, {}, options)
    for name, depth, columns, tile, options in (
        ("warpgroups", 72, 41, TileRequest(m=64, n=16), {"split": 1, "persistent": 0}),
        ("split", 448, 96, TileRequest(m=64, n=64), {"split": 3}),
        ("multicast", 136, 200, TileRequest(m=128, n=128), {"alternate": 1, "multicast": 2, "posts": 0}),
    )
}
# bf16 needs no checks, so its TMA stores are in place at the edges too.
TEMPLATES["TMA store"] = (
    residual(136, 320, *ROWS),
    DType.BFLOAT16,
    "warpgroup_gemm",
    TileRequest(m=128, n=128),
    HOPPER,
    {},
    {"posts": 1},
)


@pytest.mark.parametrize("fetches_ahead", [True, False], ids=["fetched", "loaded at the store"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_a_gemm_stores_each_element_once(name, fetches_ahead, monkeypatch):
    """Two threads with one element would both fetch it before either stores, unless nothing is fetched ahead."""
    case, precision, template, tile, arch, settings, options = TEMPLATES[name]
    if not fetches_ahead:
        monkeypatch.setattr(fetches, "_MOST_FETCHES", 0)
    built, apart = (
        build(case, precision, template, tile, arch, settings | {"disabled_passes": frozenset(off)}, **options)
        for off in ((), ("reuse_memory",))
    )
    assert taken(built.executable.plan) == {"sum": "skip"}
    assert_same_bits(case, built, apart)


def amplified(middle, rows):
    """`b` is in fp16's range, and would not be if it were taken for `a`."""
    text = f"""(float[{rows}, 64] x, float[{rows}, 64] z) => (float16[{rows}, 64] y) {{
        p = MatMul(x, u)  a = Sigmoid(p)  {middle}  c = MatMul(b, v)  y = Cast<to = 10>(c)
    }}"""
    weights = {"u": (64, 64), "w": (64, 64), "v": np.eye(64, dtype=np.float32)[::-1] / 8}
    return Case(text, weights | {"large": np.full(64, 5000, np.float32), "last": integers(-1)})


@pytest.mark.parametrize(("rows", "is_in_place"), [(256, True), (129, False)])
def test_a_tma_store_checks_what_it_loads_beyond_the_edge(rows, is_in_place):
    case = amplified("q = MatMul(z, w)  r = Add(q, large)  b = Mul(a, r)", rows)
    built = build(case, HALF, "warpgroup_gemm", TileRequest(m=128, n=64), posts=1)
    case.check(built)
    assert bool(taken(built.executable.plan)) == is_in_place


@pytest.mark.parametrize(("rows", "is_in_place"), [(16, True), (17, False)])
def test_threads_past_the_last_row_check_it_again(rows, is_in_place):
    case = amplified("m = ReduceMax(z, last)  s = Add(a, m)  b = Mul(s, large)", rows)
    built = build(case, HALF, settings={"tiling": (TilingRule("m", TileRequest(vec=(16, 64))),)})
    case.check(built)
    assert bool(taken(built.executable.plan)) == is_in_place
