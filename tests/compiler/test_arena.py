"""Tensors whose sizes grow with one dimension are packed as tightly as fixed ones."""

from buildsys.ir.symbolic import evaluate
from tests.support import Case


def test_small_tensors_share_the_place_of_a_large_one():
    case = Case(
        """(float[n, 8] x) => (float[n, 8] y) {
             wide = MatMul(x, up)  thin = MatMul(wide, down)
             a = MatMul(thin, u)  b = MatMul(a, v)  c = MatMul(b, w)  ab = Mul(a, b)  s = Add(c, ab)  y = MatMul(s, t)
           }""",
        {"up": (8, 768), "down": (768, 8), "u": (8, 256), "v": (256, 256), "w": (256, 256), "t": (256, 8)},
        ({"n": 1000}, {"n": 3}),
    )
    built = case.build()
    plan = built.executable.plan
    assert evaluate(plan.arena_bytes, plan.dimensions) <= 1000 * 4 * (768 + 128)
    case.check(built)
