"""The spellings of attention that are fused, with sinks, soft caps and deep heads, and the near misses that are not."""

from dataclasses import replace

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor import Attention, Contract, MaskedAttention
from buildsys.ir.tile import Strided
from tests.cases import integers, number
from tests.cuda import test_masks
from tests.cuda.devices import AMPERE, HOPPER, TURING, build
from tests.cuda.test_masks import LOWEST
from tests.support import Case, assert_close

POWERS = "m = ReduceMax(s, last)  d = Sub(s, m)  e = Exp(d)  t = ReduceSum(e, last)"
COLUMN = "dims = Shape<end = 3>(s)  size = Concat<axis = 0>(dims, single)  column = Expand(sinks, size)"
WEIGH = "y = MatMul(p, v)"
# As transformers writes gpt-oss.
SINKS = f"""{COLUMN}  joined = Concat<axis = -1>(s, column)  top = ReduceMax(joined, last)  lowered = Sub(joined, top)
    all = Softmax(lowered)  p = Slice(all, start, last, last)"""
ADDED_SINKS = """top = ReduceMax(s, last)  m = Max(top, sinks)  d = Sub(s, m)  e = Exp(d)  sum = ReduceSum(e, last)
    lowered = Sub(sinks, m)  further = Exp(lowered)  t = Add(further, sum)"""
SPELLINGS = {
    "reciprocal": f"{POWERS}  r = Reciprocal(t)  p = Mul(r, e)  {WEIGH}",
    "late division": f"{POWERS}  o = MatMul(e, v)  y = Div(o, t)",
    "late reciprocal": f"{POWERS}  o = MatMul(e, v)  r = Div(one, t)  y = Mul(o, r)",
    "late division, transposed": f"""{POWERS}  o = MatMul(e, v)  ot = Transpose<perm = [0, 2, 1, 3]>(o)
        tt = Transpose<perm = [0, 2, 1, 3]>(t)  y = Div(ot, tt)""",
    "maximum subtracted twice": f"m = ReduceMax(s, last)  d = Sub(s, m)  p = Softmax(d)  {WEIGH}",
    "soft cap": f"c = Div(s, cap)  h = Tanh(c)  capped = Mul(h, cap)  p = Softmax(capped)  {WEIGH}",
    "sinks": f"{SINKS}  {WEIGH}",
    "sinks, guarded": f"{SINKS}  bad = IsNaN(p)  g = Where(bad, zero, p)  y = MatMul(g, v)",
    "sinks first": f"""{COLUMN}  joined = Concat<axis = -1>(column, s)  all = Softmax(joined)
        p = Slice(all, single, end, last)  {WEIGH}""",
    "sinks added, late division": f"{ADDED_SINKS}  o = MatMul(e, v)  y = Div(o, t)",
}
NEAR_MISSES = {
    "two over the total": f"{POWERS}  r = Div(cap, t)  p = Mul(r, e)  {WEIGH}",
    "times the total": f"{POWERS}  o = MatMul(e, v)  y = Mul(o, t)",
    "total over the result": f"{POWERS}  a = Abs(v)  o = MatMul(e, a)  y = Div(t, o)",
    "another total": f"{POWERS}  o = MatMul(e, v)  u = ReduceSumSquare(e, last)  y = Div(o, u)",
    "another head's total": f"{POWERS}  o = MatMul(e, v)  u = Slice(t, start, single, single)  y = Div(o, u)",
    "result needed undivided": f"{POWERS}  o = MatMul(e, v)  n = Div(o, t)  y = Add(n, o)",
    "total with an epsilon": f"{POWERS}  u = Add(t, one)  p = Div(e, u)  {WEIGH}",
    "wrong column dropped": f"{SINKS.replace('start, last, last', 'single, end, last')}  {WEIGH}",
    "two sinks": f"""{COLUMN}  joined = Concat<axis = -1>(s, column, column)  all = Softmax(joined)
        p = Slice(all, start, before_last, last)  {WEIGH}""",
    "last key dropped": """all = Softmax(s)  p = Slice(all, start, last, last)
        fewer = Slice(v, start, last, before_last)  y = MatMul(p, fewer)""",
    "sink not shifted": f"{ADDED_SINKS.replace('Exp(lowered)', 'Exp(sinks)')}  p = Div(e, t)  {WEIGH}",
    "sink outside the maximum": f"{ADDED_SINKS.replace('Max(top, sinks)', 'Identity(top)')}  p = Div(e, t)  {WEIGH}",
}
CONSTANTS = {"zero": number(0), "one": number(1), "cap": number(2), "start": integers(0), "single": integers(1)}
CONSTANTS |= {"last": integers(-1), "before_last": integers(-2), "end": integers(2**63 - 1), "middle": integers(1, 2)}
CONSTANTS |= {"sinks": np.array([3, -1], np.float32).reshape(2, 1, 1)}


def attention(rest, hidden=-np.inf, depth=32, width=32, shapes=((3, 70, 150), (2, 1, 300), (1, 5, 2))):
    """The last sequence of a batch is masked whole."""
    text = f"""(float[batch, 2, rows, {depth}] q, float[batch, 2, keys, {depth}] k, float[batch, 2, keys, {width}] v,
        bool[batch, keys] mask) => (float[?, ?, ?, ?] y) {{
        kt = Transpose<perm = [0, 1, 3, 2]>(k)  product = MatMul(q, kt)  raw = Mul(product, scale)
        wide = Unsqueeze(mask, middle)  bias = Where(wide, zero, hidden)  s = Add(raw, bias)  {rest}
    }}"""
    sizes = tuple(dict(zip(("batch", "rows", "keys"), shape, strict=True)) for shape in shapes)
    return Case(text, CONSTANTS | {"hidden": number(hidden), "scale": number(depth**-0.5)}, sizes, least_size=1)


def anchors(case, **options):
    return [type(node) for node in case.tiles(**options).source.nodes if isinstance(node, Attention | Contract)]


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
def test_a_spelling_is_one_kernel(name, hidden):
    case = attention(SPELLINGS[name], hidden)
    built = case.build()
    assert built.templates == ["attention"]
    case.check(built)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_two_gemms(name):
    case = attention(NEAR_MISSES[name])
    assert anchors(case) == [Contract, Contract]
    case.check(case.build())


@pytest.mark.parametrize("name", ["late reciprocal", "soft cap", "sinks"])
def test_every_target_takes_the_spellings(name, arch):
    case = attention(SPELLINGS[name])
    assert anchors(case, arch=arch) == ([Contract, Contract] if arch.startswith("ascend") else [Attention])
    case.check(case.build(arch=arch))


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_fused_at_fixed_sizes(name):
    case = attention(SPELLINGS[name])
    text = case.text.replace("batch", "2").replace("rows", "9").replace("keys", "20")
    assert anchors(replace(case, text=text, shapes=({},))) == [Attention]


@pytest.mark.parametrize("name", ["late division", "sinks", "sinks added, late division"])
def test_no_keys_at_all(name):
    case = replace(attention(SPELLINGS[name], shapes=((2, 9, 20), (2, 9, 0))), least_size=0)
    assert anchors(case) == [Attention]
    case.check(case.build())


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        (HOPPER, {"template": "warpgroup_attention", "teams": 2}),
        (HOPPER, {"template": "query_attention", "split": 2}),
        (AMPERE, {"template": "warp_attention"}),
    ],
)
def test_each_cuda_kernel_takes_sinks(arch, options):
    case = attention(SPELLINGS["sinks"])
    case.check(build(case, arch=arch, **options))


@pytest.mark.parametrize("sinks", [(np.inf, -np.inf), (np.nan, 200)])
def test_extreme_sinks(sinks):
    case = attention(SPELLINGS["sinks"])
    case = replace(case, weights=case.weights | {"sinks": np.array(sinks, np.float32).reshape(2, 1, 1)})
    case.check(case.build())


def test_sinks_leave_keys_and_values_to_tma():
    groups = attention(SPELLINGS["sinks"]).tiles(arch=HOPPER, precision=DType.FLOAT16).groups
    (program,) = (each.program for each in groups if each.program.kind == "attention")
    assert all(isinstance(program.accesses[each], Strided) for each in ("key", "value"))


def with_sinks(case, sinks=(3, -1)):
    """For a case of test_masks.py."""
    text = case.text.replace("p = Softmax(scores)", f"s = Identity(scores)  {SINKS.replace('last', 'final')}")
    constants = {"final": integers(-1), "sinks": np.array(sinks, np.float32).reshape(2, 1, 1)}
    return replace(case, text=text, weights=CONSTANTS | case.weights | constants)


@pytest.mark.parametrize(("hidden", "sinks"), [(LOWEST, (3, -np.inf)), (-np.inf, (3, -1))])
@pytest.mark.parametrize(("arch", "precision"), [("cpu", DType.FLOAT32), (HOPPER, DType.FLOAT16)])
def test_sinks_under_a_sliding_window(arch, precision, hidden, sinks):
    """A sink takes all the weight of a row that is masked whole, unless it is lower than the mask."""
    case = with_sinks(test_masks.attention("window", "added", hidden), sinks)
    assert anchors(case, arch=arch, precision=precision) == [MaskedAttention]
    with (case.build() if arch == "cpu" else build(case)).load() as model:
        for length in (300, 3):
            inputs = case.inputs({"batch": 4, "seq": length}) | {"mask": test_masks.masks(length)}
            assert_close(model.run(inputs), case.expected(inputs), str(precision))


def test_sinks_in_the_persistent_flash_kernel():
    case = with_sinks(test_masks.attention("causal", "added"))
    test_masks.check(case, build(case, template="warpgroup_attention", persistent=1))


def test_sinks_beside_a_plain_scale_on_cuda():
    """The kernel then keeps its maxima unscaled."""
    case = attention(SPELLINGS["sinks"])
    case = replace(case, text=case.text.replace("Add(raw, bias)", "Identity(raw)"))
    case.check(build(case, template="warpgroup_attention"))


@pytest.mark.parametrize(
    ("depth", "width", "precision"), [(512, 512, DType.FLOAT32), (257, 40, DType.FLOAT32), (64, 300, DType.BFLOAT16)]
)
def test_the_cpu_fuses_deep_heads(depth, width, precision):
    case = attention(f"p = Softmax(s)  {WEIGH}", depth=depth, width=width)
    assert anchors(case, precision=precision) == [Attention]
    case.check(case.build(precision=precision))


@pytest.mark.parametrize(
    ("arch", "precision", "depth"),
    [
        (HOPPER, DType.FLOAT16, 513),
        (HOPPER, None, 257),
        (HOPPER, DType.TFLOAT32, 512),
        (TURING, DType.FLOAT16, 384),
        (TURING, DType.BFLOAT16, 320),
        ("vulkan", DType.FLOAT16, 512),
        ("cpu", None, 513),
    ],
)
def test_a_head_that_is_too_deep_stays_two_gemms(arch, precision, depth):
    case = attention(f"p = Softmax(s)  {WEIGH}", depth=depth, width=depth)
    assert anchors(case, arch=arch, precision=precision) == [Contract, Contract]


def test_a_batch_of_at_most_one_is_fused():
    text = """(float[batch, 20, 16] x) => (float[batch, 20, 16] y) {
        q = MatMul(x, w)  k = Transpose<perm = [0, 2, 1]>(x)  s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x)
    }"""
    case = Case(text, {"w": (16, 16)}, ({"batch": 1}, {"batch": 0}))
    assert [(each.low, each.high) for each in case.graph().dimensions] == [(0, 1)]
    built = case.build()
    assert "attention" in built.templates
    case.check(built)
