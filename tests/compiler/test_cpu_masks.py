"""The CPU's attention skips the keys that a mask hides, and keeps the model's answer on every row."""

from dataclasses import replace

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor import MaskedAttention
from tests.cases import number
from tests.cuda.test_masks import LOWEST, attention, masks
from tests.support import Case, assert_close

BF16 = {"precision": DType.BFLOAT16}


def causal(hidden, offset=0, score="Identity(raw)"):
    """Two heads share the keys. Row `i` sees the keys up to `i + offset`."""
    text = f"""(float[1, 2, rows, 24] q, float[1, 1, 24, keys] k, float[1, 1, keys, 24] v) => (float[1, 2, ?, 24] y) {{
        product = MatMul(q, k)  raw = Mul(product, scale)  bounded = Tanh(raw)  plain = {score}
        size = Shape<start = 2>(raw)  ones = Expand(true, size)  seen = Trilu<upper = 0>(ones, offset)
        bias = Where(seen, zero, hidden)  scores = Add(plain, bias)  p = Softmax(scores)  y = MatMul(p, v)
    }}"""
    constants = {"scale": number(0.2), "zero": number(0), "hidden": number(hidden), "cap": number(5)}
    constants |= {"true": np.array(True), "offset": np.array(offset)}
    shapes = tuple({"rows": m, "keys": n} for m, n in ((530, 530), (1, 1), (3, 400), (70, 600), (300, 33)))
    return Case(text, constants, shapes, least_size=1)


def skips(model, case, inputs, hidden_keys, rows):
    """A NaN among the values shows in every row that is multiplied with them, even by a weight of zero."""
    expected = case.expected(inputs)["y"][:, :, rows]
    inputs["v"][:, :, hidden_keys] = np.nan
    return np.allclose(model.run(inputs)["y"][:, :, rows], expected, atol=0.05, equal_nan=True)


@pytest.mark.parametrize(
    ("case", "options", "is_skipped"),
    [
        (causal(-np.inf), {}, True),
        (causal(-np.inf, -40), {}, True),
        (causal(-np.inf, 20), BF16, True),
        (causal(-np.inf), {"stitch": "persistent"}, True),
        (causal(LOWEST), {}, True),
        (causal(LOWEST, score="Mul(bounded, cap)"), {}, True),
        (causal(LOWEST, -40), {}, False),  # its first rows weigh every key
        (causal(-100), {}, False),
    ],
)
def test_a_causal_mask(case, options, is_skipped):
    built = case.build(**options)
    case.check(built)
    with built.load() as model:
        assert skips(model, case, case.inputs(case.shapes[0]), slice(128, None), slice(90)) == is_skipped


def check(case, options):
    assert any(isinstance(node, MaskedAttention) for node in case.tiles(**options).source.nodes)
    built = case.build(**options)
    with built.load() as model:
        for length in (500, 65, 4, 1):
            inputs = case.inputs({"batch": 4, "seq": length}) | {"mask": masks(length)}
            assert_close(model.run(inputs), case.expected(inputs), built.executable.precision, str(length))


@pytest.mark.parametrize(
    ("pattern", "spelling", "hidden", "options"),
    [
        ("padding", "multiplied", LOWEST, {}),
        ("padding", "with_a_bias", LOWEST, {}),
        ("padding", "added", -np.inf, BF16),
        ("causal", "added", LOWEST, {}),
        ("causal", "filled", -np.inf, {}),
        ("window", "filled", LOWEST, {}),
        ("window", "with_a_bias", LOWEST, BF16),
        ("window", "added", -np.inf, {"stitch": "persistent"}),
    ],
)
def test_every_row_keeps_the_models_answer(pattern, spelling, hidden, options):
    check(attention(pattern, spelling, hidden), options)


@pytest.mark.parametrize("spelling", ["added", "filled"])
def test_a_float_input_is_a_mask_too(spelling):
    """Where it covers a row's whole window, the keys outside the window weigh as much as those inside."""
    case = attention("window", spelling)
    text = case.text.replace("] mask)", "] mask, float[batch, 1, 1, seq] padding)")
    text = text.replace("raw = Mul(product, scale)", "scaled = Mul(product, scale)  raw = Add(scaled, padding)")
    case = replace(case, text=text)
    inputs = case.inputs({"batch": 4, "seq": 300}) | {"mask": np.ones((4, 300), bool)}
    inputs["padding"] = np.where(masks(300), 0, LOWEST).astype(np.float32)[:, None, None]
    with case.build().load() as model:
        assert_close(model.run(inputs), case.expected(inputs))
        inputs = case.inputs({"batch": 1, "seq": 512}) | {"padding": np.zeros((1, 1, 1, 512), np.float32)}
        assert skips(model, case, inputs, np.r_[:128, 320:512], slice(200, 250))


def test_a_window_skips_keys_on_both_sides_and_threads_change_no_bit():
    case = attention("window", "added")
    built, inputs = case.build(), case.inputs({"batch": 1, "seq": 512})
    with built.load(threads=1) as one, built.load(threads=3) as other:
        np.testing.assert_array_equal(one.run(inputs)["y"], other.run(inputs)["y"])
        assert skips(one, case, inputs, np.r_[:128, 320:512], slice(200, 250))


def constant_mask():
    """Blocks on the diagonal, of which one has a hole, and some rows that see nothing."""
    block = np.arange(512) // 100
    seen = block[:, None] == block
    seen[:100, 50], seen[130:140] = False, False
    text = """(float[16, 1, 512, 16] q, float[16, 1, 16, 512] k, float[16, 1, 512, 16] v) => (float[16, 1, ?, ?] y) {
        product = MatMul(q, k)  scores = Add(product, bias)  p = Softmax(scores)  y = MatMul(p, v)
    }"""
    return Case(text, {"bias": np.where(seen, 0, LOWEST).astype(np.float32)})


def test_a_constant_mask():
    case = constant_mask()
    built = case.build()
    case.check(built)
    with built.load() as model:
        assert skips(model, case, case.inputs({}), slice(256), slice(310, None))


def test_few_queries_split_only_the_keys_that_they_see():
    case = attention("padding", "added", -np.inf)
    case = replace(case, text=case.text.replace("float[batch, 2, seq, 32] q", "float[batch, 2, rows, 32] q"))
    text = case.text.replace("float[batch, 2, seq, 32] y", "float[batch, 2, rows, 32] y")
    case = replace(case, text=text, shapes=({"batch": 64, "rows": 512, "seq": 512},))
    with case.build().load() as model:
        inputs = case.inputs({"batch": 4, "rows": 2, "seq": 500}) | {"mask": masks(500)}
        assert_close(model.run(inputs), case.expected(inputs))
        inputs = case.inputs({"batch": 1, "rows": 2, "seq": 500}) | {"mask": np.arange(500)[None] >= 300}
        assert skips(model, case, inputs, slice(256), slice(None))


def test_with_a_sink_and_no_keys_nothing_is_left_of_the_run_before():
    case = Case(
        """(float[9, 16] q, float[16, n] k, float[n, 16] v, float[9, 1] sink) => (float[9, 16] y) {
             s = MatMul(q, k)  all = Concat<axis = 1>(s, sink)  p = Softmax(all)
             w = Slice(p, first, last, last)  y = MatMul(w, v)
           }""",
        {"first": np.array([0]), "last": np.array([-1])},
        ({"n": 2},),
    )
    built, inputs = case.build(arch="cpu"), case.inputs({"n": 2})
    assert built.templates == ["attention"]
    with built.load(threads=1) as model:
        assert np.isnan(model.run(inputs | {"v": inputs["v"] * np.nan})["y"]).all()
        np.testing.assert_array_equal(model.run(case.inputs({"n": 0}))["y"], np.zeros((9, 16)))
