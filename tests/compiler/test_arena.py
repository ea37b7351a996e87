"""Tensors whose sizes grow with one dimension are packed as tightly as fixed ones."""

from dataclasses import replace

from buildsys.ir.dtypes import DType
from buildsys.ir.execute import Buffer, Plan
from buildsys.ir.execute_verifier import verify_plan
from buildsys.ir.symbolic import evaluate
from buildsys.passes.execute.packing import pack
from tests.support import Case

WIDE_THEN_NARROW = """(float[n, 8] x) => (float[n, 8] y) {
    wide = MatMul(x, up)  thin = MatMul(wide, down)
    a = MatMul(thin, u)  b = MatMul(a, v)  c = MatMul(b, w)  ab = Mul(a, b)  s = Add(c, ab)  y = MatMul(s, t)
}"""


def test_small_tensors_share_the_place_of_a_large_one():
    case = Case(
        WIDE_THEN_NARROW,
        {"up": (8, 768), "down": (768, 8), "u": (8, 256), "v": (256, 256), "w": (256, 256), "t": (256, 8)},
        ({"n": 1000}, {"n": 3}),
    )
    built = case.build()
    plan = built.executable.plan
    assert evaluate(plan.arena_bytes, plan.dimensions) <= 1000 * 4 * (768 + 128)
    case.check(built)


def test_a_tensor_that_outlives_the_largest_leaves_no_gap():
    # The stem of an inverted residual network. By size alone, `skip` would go on top of all others.
    case = Case(
        """(float[n, 8] x) => (float[n, 8] y) {
             a = MatMul(x, u)  wide = MatMul(a, up)  b = MatMul(wide, down)  skip = MatMul(b, v)
             c = MatMul(skip, w)  d = MatMul(c, z)  e = MatMul(d, t)  s = Add(e, skip)  y = MatMul(s, last)
           }""",
        {"u": (8, 256), "up": (256, 1024), "down": (1024, 256), "v": (256, 128), "w": (128, 512), "z": (512, 512)}
        | {"t": (512, 128), "last": (128, 8)},
        ({"n": 4000}, {"n": 3}),
    )
    plan = case.build().executable.plan
    assert evaluate(plan.arena_bytes, plan.dimensions) == 4000 * 4 * (1024 + 256)


def test_rows_of_any_length_are_packed_with_no_padding():
    case = Case(
        WIDE_THEN_NARROW,
        {"up": (8, 131), "down": (131, 3), "u": (3, 33), "v": (33, 33), "w": (33, 33), "t": (33, 8)},
        ({"n": 20_000}, {"n": 3}, {"n": 1}, {"n": 0}, {"n": 77}),
    )
    built = case.build()
    plan = built.executable.plan
    assert evaluate(plan.arena_bytes, plan.dimensions) <= 20_000 * 4 * (131 + 3) + 1024
    for rows in range(70):
        verify_plan(replace(plan, dimensions=dict.fromkeys(plan.dimensions, rows)))
    case.check(built)


def test_a_long_lived_tensor_does_not_split_the_space_of_the_others():
    sizes, ends = (2, 4, 1, 2, 3), (5, 2, 4, 4, 5)
    buffers = tuple(Buffer("", DType.UINT8, (size << 8,), "arena") for size in sizes)
    assert pack(Plan({}, (), buffers, ()), {n: range(n, end + 1) for n, end in enumerate(ends)}).bytes == 8 << 8
