"""Attention under masks that come from data: it skips what they hide, and keeps the model's answer on every row."""

from dataclasses import replace

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor import MaskedAttention
from buildsys.ir.tensor_evaluator import evaluate_values
from tests.cases import integers, number
from tests.cuda.devices import AMPERE, HOPPER, build
from tests.support import Case, assert_close

LOWEST = np.finfo(np.float32).min
PATTERNS = {
    "padding": "seen = Identity(wide)",
    "causal": "near = GreaterOrEqual(gap, none)  seen = And(wide, near)",
    "window": "far = Abs(gap)  near = LessOrEqual(far, reach)  seen = And(wide, near)",
}
SPELLINGS = {
    "added": "bias = Where(seen, zero, hidden)  scores = Add(raw, bias)",
    "filled": "scores = Where(seen, raw, hidden)",
    "multiplied": "f = Cast<to = 1>(seen)  g = Sub(one, f)  bias = Mul(g, hidden)  scores = Add(raw, bias)",
    "with_a_bias": "t = Gather(table, gap)  m = Where(seen, zero, hidden)  b = Add(t, m)  scores = Add(raw, b)",
}


def attention(pattern, spelling, hidden=LOWEST, depth=32):
    tensor = f"float[batch, 2, seq, {depth}]"
    text = f"""({tensor} q, {tensor} k, {tensor} v, bool[batch, seq] mask) => ({tensor} y) {{
        n = Shape<start = 1>(mask)  length = Squeeze(n)  positions = Range(none, length, step)
        rows = Unsqueeze(positions, last)  gap = Sub(rows, positions)  wide = Unsqueeze(mask, middle)
        {PATTERNS[pattern]}
        t0 = Transpose<perm = [0, 1, 3, 2]>(k)  product = MatMul(q, t0)  raw = Mul(product, scale)
        {SPELLINGS[spelling]}  p = Softmax(scores)  y = MatMul(p, v)
    }}"""
    constants = {"zero": number(0), "one": number(1), "hidden": number(hidden), "scale": number(0.2), "table": (1024,)}
    constants |= {name: np.array(value) for name, value in (("none", 0), ("step", 1), ("reach", 40))}
    constants |= {"last": integers(1), "middle": integers(1, 2)}
    return Case(text, constants, ({"batch": 64, "seq": 512},), least_size=1)


def masks(length):
    """Padded on the right, on the left, with holes, and empty."""
    keys = np.arange(length)
    return np.stack([keys < length * 2 // 3, keys >= length // 2, keys % 7 != 3, keys < 0])


def check(case, built):
    assert any(isinstance(node, MaskedAttention) for node in built.graph.nodes)
    with built.load() as model:
        for length in (300, 65, 1):
            inputs = case.inputs({"batch": 4, "seq": length}) | {"mask": masks(length)}
            assert_close(model.run(inputs), case.expected(inputs), "float16", str(length))


@pytest.mark.parametrize(
    ("pattern", "spelling", "hidden"),
    [
        ("padding", "multiplied", LOWEST),
        ("padding", "with_a_bias", LOWEST),
        ("causal", "added", LOWEST),
        ("causal", "filled", -np.inf),
        ("window", "filled", LOWEST),
        ("window", "with_a_bias", LOWEST),
    ],
)
def test_every_row_keeps_the_models_answer(pattern, spelling, hidden):
    case = attention(pattern, spelling, hidden)
    check(case, build(case))


@pytest.mark.parametrize(
    ("arch", "options"),
    [
        (HOPPER, {"template": "warpgroup_attention", "persistent": 1}),
        (HOPPER, {"template": "warpgroup_attention", "teams": 2}),
        (HOPPER, {"template": "warpgroup_attention", "row": 128, "persistent": 0}),
        (AMPERE, {"template": "warp_attention"}),
    ],
)
def test_each_kernel_takes_key_ranges(arch, options):
    case = attention("window", "added")
    check(case, build(case, arch=arch, **options))


@pytest.mark.parametrize("largest", [1e20, 5e23])
def test_a_bias_that_the_mask_does_not_absorb_still_weighs_a_row_that_is_masked_whole(largest):
    case = attention("window", "with_a_bias", -1e30)
    table = np.random.default_rng(0).uniform(-largest, largest, 1024).astype(np.float32)
    case = replace(case, weights=case.weights | {"table": table})
    inputs = case.inputs({"batch": 4, "seq": 300}) | {"mask": masks(300)}
    with case.build().load() as model:
        assert_close(model.run(inputs), case.expected(inputs))


def test_hidden_key_tiles_are_never_read():
    case = attention("causal", "added")
    inputs = case.inputs({"batch": 1, "seq": 512}) | {"mask": np.arange(512)[None] < 100}
    expected = case.expected(inputs)
    inputs["v"][:, :, 256:] = np.nan
    with build(case).load() as model:
        assert_close(model.run(inputs), expected, "float16")


def test_a_window_leaves_each_block_of_queries_a_short_range():
    case = attention("window", "added")
    graph = case.tiles(arch=HOPPER, precision=DType.FLOAT16).source
    arrays = evaluate_values(graph, case.inputs({"batch": 1, "seq": 256}) | {"mask": np.ones((1, 256), bool)})
    (node,) = (each for each in graph.nodes if isinstance(each, MaskedAttention))
    found = (arrays[each.value].ravel().tolist() for each in (node.block_first, node.block_end, node.block_is_interval))
    assert list(found) == [[0, 24, 88, 152], [104, 168, 232, 256], [1] * 4]


def test_padded_queries_under_a_window_take_no_keys():
    case = attention("window", "added")
    graph = case.tiles(arch=HOPPER, precision=DType.FLOAT16).source
    arrays = evaluate_values(graph, case.inputs({"batch": 1, "seq": 256}) | {"mask": np.arange(256)[None] < 60})
    (node,) = (each for each in graph.nodes if isinstance(each, MaskedAttention))
    assert arrays[node.block_end.value].ravel().tolist() == [60, 60, 0, 0]


def test_a_mask_that_only_lowers_scores_skips_nothing():
    graph = attention("padding", "added", -100).tiles(arch=HOPPER, precision=DType.FLOAT16).source
    assert not any(isinstance(node, MaskedAttention) for node in graph.nodes)


@pytest.mark.parametrize(("scale", "dtype"), [(1, DType.FLOAT16), (100, DType.FLOAT32)])
def test_a_bias_that_the_batch_shares_is_tiled_and_only_a_small_one_is_rounded(scale, dtype):
    tensor, random = "float[batch, 2, 67, 16]", np.random.default_rng(0)
    text = f"""({tensor} q, {tensor} k, {tensor} v) => ({tensor} y) {{
        t = Transpose<perm = [0, 1, 3, 2]>(k)  raw = MatMul(q, t)
        picked = Gather(table, places)  bias = Transpose<perm = [2, 0, 1]>(picked)
        scores = Add(raw, bias)  p = Softmax(scores)  y = MatMul(p, v)
    }}"""
    weights = {"table": random.normal(0, scale, (99, 2)).astype("f"), "places": random.integers(0, 99, (67, 67))}
    case = Case(text, weights, ({"batch": 512},))
    built, inputs = build(case), case.inputs({"batch": 2})
    (bias,) = (x for node in built.graph.nodes for x in node.inputs if x.name.endswith(".tiled"))
    assert (bias.shape, bias.dtype) == ((2, 9, 67, 8), dtype)
    with built.load() as model:
        assert_close(model.run(inputs), case.expected(inputs), "float16")
