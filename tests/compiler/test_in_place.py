"""A result takes the memory of an operand that dies in its launch, and the near misses that must not."""

from dataclasses import replace

import numpy as np
import pytest

from buildsys.errors import VerifierError
from buildsys.ir.block import Ability
from buildsys.ir.dtypes import DType
from buildsys.ir.execute_verifier import verify_plan
from buildsys.ir.launch_verifier import verify_launches
from buildsys.ir.symbolic import evaluate
from buildsys.ir.target import TileRequest
from buildsys.passes.dump import Dump
from buildsys.passes.execute.in_place import store_in_place
from buildsys.passes.execute.plan import list_launches
from buildsys.passes.order import lower
from buildsys.recipe.options import TargetOptions, TilingRule
from buildsys.targets import find_target
from tests.cases import each, integers, number
from tests.support import Case

HOPPER = "cuda:sm_90a"
UNFUSED = frozenset({"fuse_attention"})  # or a softmax between two GEMMs has no tensor of its own


def residual(depth, columns, *rows):
    text = f"""(float[rows, {depth}] x, float[rows, {depth}] z) => (float[rows, {2 * columns}] y) {{
        first = MatMul(z, u)  skip = Relu(first)  product = MatMul(x, w)  sum = Add(product, skip)
        y = Concat<axis = 1>(sum, sum)
    }}"""
    return Case(text, {"w": (depth, columns), "u": (depth, columns)}, each("rows", *rows))


def between_gemms(middle, weights=None):
    """`middle` makes `b` of `a`. A row of `a` is too long for a thread to keep."""
    text = f"(float[n, 8] x) => (float[n, 8] y) {{ a = MatMul(x, u)  {middle}  y = MatMul(b, v) }}"
    return Case(text, {"u": (8, 4100), "v": (4100, 8)} | (weights or {}), each("n", 5, 1, 33))


def square(middle, weights=None):
    text = f"(float[96, 8] x) => (float[96, 8] y) {{ t = MatMul(x, u)  a = Softmax(t)  {middle}  y = MatMul(b, v) }}"
    return Case(text, {"u": (8, 96), "v": (96, 8), "w": (96, 96)} | (weights or {}))


def lowered(case, arch="cpu", **options):
    return lower(case.graph(), find_target(arch), TargetOptions(arch, **options), Dump(None, ""))


def taken(plan):
    """By result, the operand whose memory it takes."""
    names = [each.name.partition(".")[0] for each in plan.buffers]
    return {names[n]: names[x.in_place_of] for n, x in enumerate(plan.buffers) if x.in_place_of is not None}


def allowed(case, arch="cpu", **options):
    """As `taken`, whether or not the arena gains by it."""
    made = lowered(case, arch, disabled_passes=UNFUSED | {"reuse_memory"}, **options)
    return taken(store_in_place(made.unstitched, made.tiles.groups, made.kernels))


def assert_same_bits(case, built, other):
    with built.load() as model, other.load() as reference:
        for inputs in map(case.inputs, case.shapes):
            np.testing.assert_array_equal(model.run(inputs)["y"], reference.run(inputs)["y"])


@pytest.mark.parametrize(
    ("precision", "tile"),
    [(DType.FLOAT32, TileRequest()), (DType.FLOAT32, TileRequest(k=50)), (DType.BFLOAT16, TileRequest())],
    ids=["whole", "K in blocks", "bf16"],
)
@pytest.mark.usefixtures("always_in_place")
def test_a_sum_takes_the_place_of_its_residual(precision, tile):
    case = residual(200, 137, 64, 0, 1, 7, 131)
    options = {"precision": precision, "tiling": (TilingRule("product", tile),)}
    built = case.build(**options)
    plan = built.executable.plan
    assert taken(plan) == {"sum": "skip"}
    case.check(built)
    assert_same_bits(case, built, case.build(**options, disabled_passes=frozenset({"reuse_memory"})))


@pytest.mark.parametrize("arch", ["cpu", HOPPER])
@pytest.mark.parametrize("middle", ["b = Softmax(a)", "b = LayerNormalization(a, positive)"])
def test_a_row_is_overwritten_only_in_its_last_sweep(arch, middle):
    case = between_gemms(middle, {"positive": (4100,)})
    built = case.build(arch=arch, disabled_passes=UNFUSED | {"chain_launches", "split_reductions"})
    assert taken(built.executable.plan) == {"b": "a"}
    case.check(built)


def test_results_that_follow_each_other_in_place_are_packed_as_one():
    layers = "  ".join(
        f"h{n} = MatMul(s{n}, down)  p{n} = MatMul(h{n}, up)  s{n + 1} = Add(p{n}, s{n})" for n in range(3)
    )
    case = Case(
        f"""(float[n, 8] x) => (float[n, 8] y) {{
              wide = MatMul(x, u)  thin = MatMul(wide, v)  s0 = MatMul(thin, w)  {layers}  y = MatMul(s3, last)
            }}""",
        {"u": (8, 768), "v": (768, 8), "w": (8, 512), "down": (512, 256), "up": (256, 512), "last": (512, 8)},
        each("n", 2048, 3),
    )
    built = case.build()
    plan = built.executable.plan
    assert len(taken(plan)) == 3
    assert evaluate(plan.arena_bytes, plan.dimensions) <= 2048 * 4 * (768 + 16)
    case.check(built)


NEAR_MISSES = {
    "an operand of the GEMM too": square("p = MatMul(a, w)  b = Add(p, a)"),
    "transposed": square("p = MatMul(x, u2)  turned = Transpose(a)  b = Add(p, turned)", {"u2": (8, 96)}),
    "transposed too": square("turned = Transpose(a)  s = Add(a, turned)  b = Softmax(s)"),
    "gathered": square(
        "i = ArgMax<axis = 1, keepdims = 0>(x)  g = Gather(a, i)  s = Add(g, a)  b = Softmax(s)",
    ),
    "read later": square("p = MatMul(x, u2)  c = Add(p, a)  b = MatMul(a, c)", {"u2": (8, 96)}),
    # The second sweep loads `a` again, after the first has stored `c`.
    "two results": between_gemms(
        "z = MatMul(x, u2)  c = Softmax(z)  s = Add(c, a)  d = LayerNormalization(s, positive)"
        "  e = MatMul(d, v)  f = MatMul(e, u)  b = Add(f, s)",
        {"u2": (8, 4100), "positive": (4100,)},
    ),
}


@pytest.mark.usefixtures("always_in_place")
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_an_operand_that_is_needed_after_a_store_keeps_its_memory(name):
    case = NEAR_MISSES[name]
    built = case.build(disabled_passes=UNFUSED)
    case.check(built)
    assert "a" not in taken(built.executable.plan).values()


def test_an_operand_of_another_width_keeps_its_memory():
    case = Case(
        """(float[n, 8] x) => (float16[n, 192] y) {
             a = MatMul(x, u)  s = Softmax(a)  b = Cast<to = 10>(s)  y = Concat<axis = 1>(b, b)
           }""",
        {"u": (8, 96)},
        each("n", 5),
    )
    assert not allowed(case)


def test_a_result_of_one_element_a_row_does_not():
    case = Case(
        """(float[n, 8] x, float[n, 64] z) => (float[n, 2] y) {
             a = MatMul(x, u)  m = ReduceMax(z, last)  b = Add(m, a)  y = Concat<axis = 1>(b, b)
           }""",
        {"u": (8, 1), "last": integers(-1)},
        each("n", 5),
    )
    assert not allowed(case)


@pytest.mark.usefixtures("always_in_place")
def test_what_a_scatter_aliases_is_left_to_it():
    case = Case(
        """(float[640, 8] x, int64[3, 1] i, float[3, 96] new) => (float[640, 8] y) {
             t = MatMul(x, u)  a = Softmax(t)  s = ScatterND(a, i, new)  b = Softmax(s)  y = MatMul(b, v)
           }""",
        {"u": (8, 96), "v": (96, 8)},
    )
    built = case.build(disabled_passes=UNFUSED)
    assert any(each.aliases is not None for each in built.executable.plan.buffers) and not taken(built.executable.plan)
    case.check(built)


def test_what_a_loop_captures_outlives_each_iteration():
    case = Case(
        """(float[n, 16] x) => (float[n, 16] y) {
             a = Softmax(x)
             y = Loop(trips, , x) <body = body (int64 i, bool on, float[n, 16] h) => (bool go, float[n, 16] next) {
               go = Identity(on)  p = MatMul(h, w)  s = Add(p, a)  next = MatMul(s, w)
             }>
           }""",
        {"w": (16, 16), "trips": np.array(40)},
        each("n", 3),
    )
    assert lowered(case).plan.loops and not allowed(case)
    case.check(case.build())


def test_the_launch_waits_for_readers_on_other_branches():
    case = Case(
        """(float[256, 64] x, float[256, 32] z) => (float[256, 8] side, float[256, 128] y) {
             skip = Softmax(x)  side = MatMul(skip, u)  p = MatMul(z, w)  sum = Add(p, skip)
             y = Concat<axis = 1>(sum, sum)
           }""",
        {"u": (64, 8), "w": (32, 64)},
    )
    plan = lowered(case, HOPPER, disabled_passes=frozenset({"chain_launches"})).plan
    reader, writer = (next(n for n, x in enumerate(plan.launches) if name in x.nodes) for name in ("side", "sum"))
    assert taken(plan) == {"sum": "skip"} and reader in plan.launches[writer].after
    launches = list(plan.launches)
    launches[writer] = replace(launches[writer], after=tuple(set(launches[writer].after) - {reader}))
    with pytest.raises(VerifierError, match="overlap while both are live"):
        verify_plan(replace(plan, launches=tuple(launches)))


def test_members_of_one_launch_take_only_what_no_other_reads():
    def members(second):
        return Case(
            f"""(float[16, 8] x, float[16, 8] z, float[16, 24] k, float[16, 24] l) => (float[16, 48] y) {{
                  a = Softmax(k)  c = Softmax(l)  p = MatMul(x, u)  s = Add(p, a)  q = MatMul(z, v)
                  t = Add(q, {second})  y = Concat<axis = 1>(s, t)
                }}""",
            {"u": (8, 24), "v": (8, 24)},
        )

    assert allowed(members("c")) == {"s": "a", "t": "c"} and not allowed(members("a"))
    for case in map(members, "ca"):
        case.check(case.build())


@pytest.mark.usefixtures("always_in_place")
def test_every_variant_must_be_able_to():
    made = lowered(residual(256, 128, 256, 4096), HOPPER, precision=DType.FLOAT16)
    (launch,) = (x for x in made.plan.launches if "sum" in x.nodes)
    assert taken(made.plan) and len(launch.calls) > 1
    for call in launch.calls:
        kernel = made.kernels[call.kernel]
        kernels = made.kernels | {kernel.name: replace(kernel, record=replace(kernel.record, abilities=Ability.NONE))}
        assert not taken(store_in_place(list_launches(made.tiles, kernels), made.tiles.groups, kernels))
        with pytest.raises(VerifierError, match="cannot store in place"):
            verify_launches(made.plan, kernels, find_target(HOPPER).memory)


def test_a_chain_does_not():
    """Each of its blocks reads the whole of the lead's operand."""
    case = between_gemms("s = Softmax(a)  b = Mul(s, two)", {"two": number(2)})
    case = replace(case, weights=case.weights | {"u": (8, 512), "v": (512, 8)}, shapes=each("n", 1, 9))
    assert allowed(case) and not allowed(case, HOPPER)
    assert any(name.startswith("chain") for name in lowered(case, HOPPER, disabled_passes=UNFUSED).kernels)


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        ("cpu", {"stitch": "persistent"}),
        (HOPPER, {"stitch": "persistent"}),
        ("cpu", {"disabled_passes": frozenset({"reuse_memory"})}),
        ("vulkan", {}),
        ("ascend:a2", {}),
    ],
    ids=str,
)
@pytest.mark.usefixtures("always_in_place")
def test_where_nothing_is_stored_in_place(arch, options):
    assert not taken(lowered(residual(64, 64, 64), arch, **options).plan)
