"""What the passes do to a graph's structure, and the near misses that they must leave alone."""

import math

import numpy as np
import pytest

from buildsys import BuildError
from buildsys.ir.target import TileRequest
from buildsys.recipe.options import OPTIONAL_PASSES, TilingRule
from tests.cases import CASES, RESIDUAL_NETWORK, each, number, scaled_layers
from tests.support import Case

ENCODER = CASES["attention_masked_by_infinity"]
REPEATED = Case(
    "(float[4, 8] x) => (float[4, 8] y) { a = MatMul(x, w)  b = MatMul(x, w)  c = Exp(b)  y = Add(a, c) }",
    {"w": (8, 8)},
)


def kinds(case, **options):
    return [group.program.kind for group in case.tiles(**options).groups]


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("common_subexpressions", REPEATED),
        ("fold_scales", RESIDUAL_NETWORK),
        ("choose_layouts", RESIDUAL_NETWORK),
        ("merge_contractions", ENCODER),
        ("fuse_attention", ENCODER),
    ],
)
def test_an_optional_pass_changes_the_kernels(name, case):
    assert name in OPTIONAL_PASSES
    with_it, without = ([group.id for group in case.tiles(disabled_passes=off).groups] for off in ((), (name,)))
    assert with_it != without


def test_reuse_saves_memory_and_threads_and_reuse_change_no_bit():
    reusing, spread = (RESIDUAL_NETWORK.build(disabled_passes=off) for off in ((), ("reuse_memory",)))
    offsets = [{buffer.offset for buffer in each.executable.plan.buffers} for each in (reusing, spread)]
    assert len(offsets[0]) < len(offsets[1])
    inputs = RESIDUAL_NETWORK.inputs({"batch": 3})
    with reusing.load(threads=1) as one, spread.load(threads=3) as other:
        np.testing.assert_array_equal(one.run(inputs)["y"], other.run(inputs)["y"])


def attention(middle):
    return Case(
        f"""(float[2, 6, 8] q, float[2, 8, 6] k, float[2, 6, 8] v) => (float[2, 6, 8] y) {{
            s = MatMul(q, k)  {middle}  y = MatMul(p, v)
        }}""",
        {"two": number(2), "bias": (6, 6), "last": np.array([-1]), "middle": np.array([1])},
    )


SPELLED_OUT = "m = ReduceMax(s, {})  d = Sub(s, m)  e = Exp(d)  t = ReduceSum({}, last)  p = Div(e, t)"


@pytest.mark.parametrize(
    ("middle", "is_attention"),
    [
        ("t = Div(s, two)  capped = Tanh(t)  b = Add(capped, bias)  p = Softmax(b)", True),
        (SPELLED_OUT.format("last", "e"), True),
        (SPELLED_OUT.format("middle", "e"), False),
        ("a = Abs(s)  " + SPELLED_OUT.format("last", "a"), False),
        ("p = Softmax<axis = 1>(s)", False),
        ("w = Softmax(s)  p = Mul(w, bias)", False),
        ("t = Transpose<perm = [0, 2, 1]>(s)  b = Add(s, t)  p = Softmax(b)", False),
    ],
)
def test_attention_and_its_near_misses(middle, is_attention):
    case = attention(middle)
    assert ("attention" in kinds(case)) == is_attention
    case.check(case.build())


def test_a_refusal_keeps_its_reason():
    assert "does not span the reduced axis" in ENCODER.tiles().groups[-1].refusals[0]


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a", "ascend:a2"])
@pytest.mark.parametrize(
    ("name", "match", "request_"),
    [
        ("matmul_with_epilogue", "prod*", TileRequest(m=128, n=64)),
        ("deep_matmul", "MatMul", TileRequest(split_k=8)),
        ("fused_values_are_outputs_too", "Exp", TileRequest(vec=(1, 192))),
    ],
)
def test_a_tiling_rule_changes_the_kernels_and_keeps_the_answer(arch, name, match, request_):
    case, rules = CASES[name], (TilingRule(match, request_),)
    plain, ruled = ([(g.id, g.variants) for g in case.tiles(arch=arch, tiling=tiling).groups] for tiling in ((), rules))
    assert plain != ruled
    case.check(case.build(arch=arch, tiling=rules))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (
            TilingRule("Conv", TileRequest(m=8), place="r.yaml:3:5"),
            "r.yaml:3:5: the tiling rule 'Conv' matches no group",
        ),
        (TilingRule("MatMul", TileRequest(n=100)), "n is 100, but must be a multiple of 64; the nearest is 128"),
        (TilingRule("MatMul", TileRequest(split_k=5000)), "sums only 2100 terms"),
    ],
)
def test_a_rule_that_cannot_apply_is_an_error(rule, message):
    with pytest.raises(BuildError, match=message):
        CASES["deep_matmul"].tiles(tiling=(rule,))


@pytest.mark.parametrize("operator", ["Exp", "Erf", "Tanh"])
def test_vector_functions_over_their_whole_range(operator):
    case = Case(f"(float[n] x) => (float[n] y) {{ y = {operator}(x) }}", {}, each("n", 30000))
    x = np.concatenate([np.linspace(-87, 88.7, 9000), np.linspace(-5, 5, 9000), np.logspace(-30, 0, 900)])
    x = np.append(x, [0, -200, 200, np.inf, -np.inf, np.nan]).astype(np.float32)
    function = {"Exp": np.exp, "Tanh": np.tanh, "Erf": np.vectorize(math.erf)}[operator]
    with np.errstate(over="ignore"):
        expected = function(x.astype(np.float64)).astype(np.float32)
    built = case.build()
    for level in ("avx512", "baseline"):
        with built.load(cpu_level=level) as model:
            np.testing.assert_allclose(model.run({"x": x})["y"], expected, rtol=4e-7)


def test_float16_conversions_are_exact_without_the_instructions():
    widen = Case("(float16[n] x) => (float[n] y) { y = Cast<to = 1>(x) }", {}, each("n", 1 << 16)).build()
    narrow = Case("(float[n] x) => (float16[n] y) { y = Cast<to = 10>(x) }", {}, each("n", 1 << 20)).build()
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    floats = (np.arange(1 << 20, dtype=np.uint32) << 12).view(np.float32)  # every tie is among them
    with widen.load(cpu_level="baseline") as wide, narrow.load(cpu_level="baseline") as thin, np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide.run({"x": halves})["y"], halves.astype(np.float32))
        np.testing.assert_array_equal(thin.run({"x": floats})["y"], floats.astype(np.float16))


def test_a_long_chain_of_views_is_stored_before_its_indices_explode():
    steps = (f"t{n} = Transpose<perm=[0,2,1]>(x{n}) x{n + 1} = Reshape(t{n}, shape)" for n in range(24))
    text = f"(float[b,t,6] x0) => (float[b,t,6] x24) {{ shape = Shape(x0) {' '.join(steps)} }}"
    case = Case(text, shapes=({"b": 2, "t": 5}, {"b": 1, "t": 7}))
    built = case.build()
    assert 1 < len(built.templates) < 12
    case.check(built)


@pytest.mark.parametrize(("layers", "programs"), [(4, 4), (5, 1)])
def test_many_groups_that_differ_only_in_scalars_share_a_program(layers, programs):
    assert len({group.id for group in scaled_layers(layers).tiles().groups}) == programs


@pytest.mark.parametrize(("outputs", "kinds"), [("", ["contract"] * 2), (", float[] b", ["contract", "generic"])])
def test_a_gate_fuses_into_the_halves_of_its_gemm(outputs, kinds):
    case = Case(
        f"""(float[n, 16] x) => (float[n, 32] y{outputs}) {{
              p = MatMul(x, w)  b = Add(p, bias)  up, gate = Split<axis = 1, num_outputs = 2>(b)
              g = Gelu(gate)  y = Mul(up, g)
            }}""",
        {"w": (16, 64), "bias": (64,)},
        ({"n": 1 << 16}, {"n": 3}),
    )
    assert [group.program.kind for group in case.tiles().groups] == kinds
    case.check(case.build())
