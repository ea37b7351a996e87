"""Sequences as outputs, and loops that append items of unequal length."""

import numpy as np
import onnx
import pytest
from buildsys_runtime.sequences import with_lists

from buildsys.frontend.reference import without_lists
from tests.frontend.models import evaluate, floats, onnx_runtime, parse
from tests.frontend.test_init_and_verify import run
from tests.support import assert_close

ITEMS = {
    "by step": "n = Unsqueeze(i, zero)  end = Add(n, one)  item = Slice(x, zero, end, one)  next = Identity(kept)",
    "by state": "next = Concat<axis = 1>(kept, x)  item = Neg(kept)",
    "by data": """f = Cast<to = 1>(i)  top = ReduceSum<keepdims = 0>(x, zero)  some = Less(top, f)
        item = Compress<axis = 1>(x, some)  next = Identity(kept)""",
    "equal": "f = Cast<to = 1>(i)  item = Mul(x, f)  next = Identity(kept)",
}


def looping(item):
    return parse(
        f"""(float[2, 6] x, int64 count) => (seq(float[]) all, float[] y, float[] last) {{ first = SequenceConstruct(x)
        state, all = Loop(count, yes, x, first) <body = b (int64 i, bool c, float[] kept, seq(float[]) s)
            => (bool d, float[] next, seq(float[]) more) {{ d = Identity(c)  {item}  more = SequenceInsert(s, item) }}>
        y = ConcatFromSequence<axis = 1>(all)  last = SequenceAt(all, back) }}""",
        zero=[0],
        one=[1],
        back=-1,
        yes=True,
    )


@pytest.mark.parametrize("item", ITEMS)
def test_a_loop_appends_items(item):
    for count in (0, 4):
        model, inputs = looping(ITEMS[item]), {"x": floats(2, 6), "count": np.array(count)}
        assert_close(without_lists(with_lists(evaluate(model, **inputs))), without_lists(onnx_runtime(model, inputs)))


def test_a_fixed_sequence_is_a_list():
    model = parse("(float[n, 5] x) => (seq(float) y) { y = SplitToSequence<axis = 1>(x, sizes) }", sizes=[2, 3])
    assert [each.shape for each in with_lists(evaluate(model, x=floats(4, 5)))["y"]] == [(4, 2), (4, 3)]


def test_verify_builds_and_compares_sequences(tmp_path):
    onnx.save(looping(ITEMS["by step"]), tmp_path / "model.onnx")
    (tmp_path / "recipe.yaml").write_text("model: model.onnx")
    assert "cpu: matches" in run("verify", tmp_path / "recipe.yaml").output


@pytest.mark.parametrize("split", ["two", "lengths"])
def test_a_split_into_as_many_parts_as_the_run_has(split):
    text = f"(float[3, n] x, int64[m] lengths) => (seq(float[]) y) {{ y = SplitToSequence<axis = 1>(x, {split}) }}"
    model = parse(text, two=2)
    for lengths in ([2, 0, 3], [4]):
        inputs = {"x": floats(3, sum(lengths)), "lengths": np.array(lengths)}
        actual = with_lists(evaluate(model, **inputs))
        assert_close(without_lists(actual), without_lists(onnx_runtime(model, inputs)))


@pytest.mark.parametrize("width", ["m", "4"])
def test_a_longer_item_is_appended_to_a_split(width):
    model = parse(
        f"""(float[b, n] x, float[b, {width}] item) => (seq(float[]) all, float[] y) {{
        parts = SplitToSequence<axis = 1>(x)  all = SequenceInsert(parts, item)
        y = ConcatFromSequence<axis = 1>(all) }}"""
    )
    for rows, count in ((2, 3), (1, 1)):
        inputs = {"x": floats(rows, count), "item": floats(rows, 4)}
        assert_close(without_lists(with_lists(evaluate(model, **inputs))), without_lists(onnx_runtime(model, inputs)))
