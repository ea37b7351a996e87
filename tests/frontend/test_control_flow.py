"""Loops and branches that are decided during the run, against ONNX Runtime and on every target."""

from dataclasses import dataclass, field

import buildsys_runtime
import numpy as np
import pytest

from buildsys.errors import BuildError
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.ir.tensor_text import format_graph
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from tests.cuda.devices import OnBestDevice
from tests.frontend.models import floats, imported, onnx_runtime, parse
from tests.support import Built, assert_close


@dataclass
class Example:
    text: str
    runs: list
    weights: dict = field(default_factory=dict)
    waits: bool = True  # whether the host takes part in the run

    def check(self, run):
        for inputs in (*self.runs, self.runs[0]):
            inputs = {name: np.asarray(x) for name, x in inputs.items()}
            assert_close(run(inputs), onnx_runtime(self.model(), inputs), note=str(inputs))

    def model(self):
        return parse(self.text, **self.weights)

    def build(self, arch="cpu"):
        return Built(compile_graph(imported(self.model()), TargetOptions(arch)))


HEAD = "(int64 i, bool c"
EXAMPLES = {
    "lstm of any length": Example(
        """(float[n,b,5] x) => (float[n,2,b,8] y, float[2,b,8] h, float[2,b,8] c) {
            y, h, c = LSTM<hidden_size=8, direction="bidirectional">(x, w, r, bias) }""",
        [{"x": floats(n, b, 5)} for n, b in ((3, 2), (1, 1), (70, 3), (4, 2))],
        {"w": floats(2, 32, 5) / 2, "r": floats(2, 32, 8) / 3, "bias": floats(2, 64)},
        waits=False,
    ),
    "gru with lengths": Example(
        """(float[n,3,5] x, int32[3] lengths) => (float[n,1,3,4] y, float[1,3,4] h) {
            y, h = GRU<hidden_size=4, direction="reverse">(x, w, r, "", lengths) }""",
        [{"x": floats(n, 3, 5), "lengths": np.int32([n, 1, n - 1])} for n in (2, 11)],
        {"w": floats(1, 12, 5) / 2, "r": floats(1, 12, 4) / 2},
        waits=False,
    ),
    "count from data": Example(
        f"""(float[n,4] x, int64 m) => (float[n,4] y, float[?] sums, float[n,4] z) {{
            a = Tanh(x)  t = Transpose(w)  z = Identity(x)
            y, sums = Loop(m, yes, x) <body = b {HEAD}, float[n,4] s) => (bool d, float[n,4] u, float v) {{
                d = Identity(c)  p = MatMul(s, t)  q = Tanh(p)  k = MatMul(q, t)  u = Add(k, a)
                v = ReduceSum<keepdims=0>(s) }}> }}""",
        [{"x": floats(n, 4), "m": m} for n, m in ((2, 3), (5, 0), (2, 12), (40, 1), (2, -1))],
        {"w": floats(4, 4) / 3, "yes": True},
    ),
    "while": Example(
        f"""(float[3] x, bool go) => (float[3] y, int64[?] steps, float[3] z) {{
            y, z, steps = Loop("", go, x, x) <body = b {HEAD}, float[3] s, float[3] t) =>
                    (bool d, float[3] u, float[3] v, int64 j) {{
                u = Add(s, t)  v = Identity(s)  top = ReduceMax<keepdims=0>(u)  d = Less(top, limit)
                j = Identity(i) }}> }}""",
        [{"x": np.float32([x, 0, -1]), "go": go} for x, go in ((1, True), (1, False), (500, True), (1e-9, True))],
        {"limit": np.float32(100)},
    ),
    "growing state": Example(
        f"""(float[n,4] x, int64 m) => (float[?,4] y, float[?,4] rows) {{
            y, rows = Loop(m, yes, x) <body = b {HEAD}, float[?,4] s) => (bool d, float[?,4] u, float[4] v) {{
                d = Identity(c)  e = Softmax<axis=0>(s)  p = Mul(e, s)  k = ReduceSum(p, zero)
                u = Concat<axis=0>(s, k)  v = Squeeze(k, zero) }}> }}""",
        [{"x": floats(n, 4), "m": m} for n, m in ((2, 3), (1, 40), (3, 0))],
        {"yes": True, "zero": [0]},
    ),
    "selection in a body": Example(
        f"""(float[n] x, int64 m) => (float[?] y, float[?,?] rows) {{
            y, rows = Loop(m, yes, x) <body = b {HEAD}, float[?] s) => (bool d, float[?] u, float[?] v) {{
                d = Identity(c)  mean = ReduceMean(s)  above = GreaterOrEqual(s, mean)  u = Compress(s, above)
                positive = Greater(x, nought)  chosen = Compress(x, positive)  v = Add(chosen, mean) }}> }}""",
        [{"x": floats(n), "m": m} for n, m in ((30, 3), (7, 1), (200, 4))],
        {"yes": True, "nought": np.float32(0)},
    ),
    "nested": Example(
        f"""(float[n,3] x) => (float[3] y, float[?,3] rows) {{
            shape = Shape(x)  n = Gather(shape, zero)  first = Gather(x, zero)
            y, rows = Loop(n, yes, first) <body = outer {HEAD}, float[3] s) => (bool d, float[3] u, float[3] v) {{
                d = Identity(c)
                u = Loop(i, yes, s) <body = inner (int64 j, bool e, float[3] t) => (bool f, float[3] w) {{
                    f = Identity(e)  row = Gather(x, j)  sum = Add(t, row)  w = Tanh(sum) }}>
                top = ReduceMax<keepdims=0>(u)  large = Greater(top, half)
                v = If(large) <then_branch = a () => (float[3] p) {{ p = Softmax(u) }},
                               else_branch = b () => (float[3] q) {{ q = MatMul(s, m) }}> }}> }}""",
        [{"x": floats(n, 3)} for n in (5, 1, 12)],
        {"yes": True, "zero": 0, "half": np.float32(0.5), "m": floats(3, 3)},
    ),
    "nested counts": Example(
        """(float[n,k] x) => (float[n,k] y) {
            y = Scan(x) <num_scan_inputs=1, body = outer (float[k] row) => (float[k] sums) {
                last, sums = Scan(nought, row) <num_scan_inputs=1, body = inner (float s, float e) =>
                    (float u, float v) { u = Add(s, e)  v = Identity(u) }> }> }""",
        [{"x": floats(n, k)} for n, k in ((2, 3), (5, 4), (1, 70))],
        {"nought": np.float32(0)},
        waits=False,
    ),
    "branches of other shapes": Example(
        """(float[n] x, bool c) => (float[?] y) { y = If(c) <
            then_branch = a () => (float[?] p) { k = Greater(x, nought)  p = Compress(x, k) },
            else_branch = b () => (float[?] q) { r = Reshape(x, pairs)  q = ReduceSum<keepdims=0>(r, one) }> }""",
        [{"x": floats(n), "c": c} for n, c in ((6, False), (7, True), (90, True), (2, False))],
        {"nought": np.float32(0), "pairs": [-1, 2], "one": [1]},
    ),
    "branch on a dimension": Example(
        """(float[n] x) => (float[?] y) { n = Size(x)  c = Greater(n, four)  y = If(c) <
            then_branch = a () => (float[?] p) { p, places = TopK(x, five) },
            else_branch = b () => (float[?] q) { q = Softmax(x) }> }""",
        [{"x": floats(n)} for n in (9, 2, 5)],
        {"four": 4, "five": [5]},
        waits=False,
    ),
    "a list that grows": Example(
        f"""(float[3,n] x) => (float[3,?] y, float[?] z, int64 m) {{
            columns = SplitToSequence<axis=1, keepdims=0>(x)  n = SequenceLength(columns)
            last = SequenceAt(columns, back)  first = SequenceConstruct(last)
            list, total = Loop(n, yes, first, last) <body = b {HEAD}, seq(float) s, float[3] t) =>
                    (bool d, seq(float) w, float[3] u) {{
                d = Identity(c)  column = SequenceAt(columns, i)  u = Add(t, column)
                v = SequenceInsert(s, u)  w = SequenceInsert(v, t) }}>
            longer = SequenceInsert(list, total)  m = SequenceLength(longer)
            y = ConcatFromSequence<axis=1, new_axis=1>(longer)  z = ConcatFromSequence<axis=0>(list) }}""",
        [{"x": floats(3, n)} for n in (4, 1, 20)],
        {"yes": True, "back": -1},
        waits=False,
    ),
    "many boxes": Example(
        """(float[1,n,4] boxes, float[1,2,n] scores) => (int64[?,3] y) {
            y = NonMaxSuppression(boxes, scores, most, overlap, least) }""",
        [{"boxes": floats(1, n, 4), "scores": floats(1, 2, n)} for n in (6, 40, 1)],
        {"most": [2**63 - 1], "overlap": np.float32([0.3]), "least": np.float32([-0.5])},
    ),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_on_the_cpu(name):
    example = EXAMPLES[name]
    graph, built = imported(example.model()), example.build()
    assert "loop over" in format_graph(graph)
    example.check(lambda inputs: evaluate_graph(graph, inputs))
    example.check(built.load().run)
    plan = built.executable.plan
    assert bool(plan.measures or any(loop.ends_segments for loop in plan.loops)) == example.waits


@pytest.mark.parametrize("name", ["lstm of any length", "growing state"])
@pytest.mark.parametrize("arch", ["cuda:sm_90a", "ascend:a2"])
def test_on_accelerators(name, arch):
    executable = EXAMPLES[name].build(arch).executable
    built = OnBestDevice(executable) if arch.startswith("cuda") else Built(executable)
    EXAMPLES[name].check(built.load().run)


def test_a_failure_within_a_loop_is_named_and_harms_no_later_run():
    example = Example(
        f"""(float[n] x, float[m] w) => (float[m] y) {{ m = Size(w)
            y = Loop(m, yes) <body = b {HEAD}) => (bool d, float v) {{
                d = Identity(c)  [pick] v = Gather(x, i) }}> }}""",
        [{"x": floats(5), "w": floats(4)}],
        {"yes": True},
    )
    context = example.build().load().context()
    for _ in range(2):
        with pytest.raises(buildsys_runtime.Error, match=r"pick|out of range"):
            context.run({"x": floats(2), "w": floats(4)})
    example.check(context.run)


def test_rows_of_different_shapes_are_an_error_of_the_run():
    example = Example(
        f"""(float[n] x, int64 m) => (float[?,?] y) {{
            y = Loop(m, yes) <body = b {HEAD}) => (bool d, float[?] v) {{
                d = Identity(c)  end = Unsqueeze(i, zero)  v = Slice(x, zero, end) }}> }}""",
        [],
        {"yes": True, "zero": [0]},
    )
    with pytest.raises(buildsys_runtime.Error, match="same shape"):
        example.build().load().run({"x": floats(5), "m": np.array(3)})


def test_short_fixed_loops_and_loops_over_sequences_are_unrolled():
    text = f"""(float[2] x) => (float[?] y) {{ empty = SequenceEmpty()
        parts = Loop(m, yes, empty) <body = b {HEAD}, seq(float) s) => (bool d, seq(float) u) {{
            d = Identity(c)  u = SequenceInsert(s, x) }}>
        y = ConcatFromSequence<axis=0>(parts) }}"""
    graph = imported(parse(text, m=20, yes=True))
    assert (graph.loops, graph.outputs["y"].shape) == ((), (40,))
    with pytest.raises(BuildError, match="may only append"):
        imported(parse(text.replace("float[2] x", "float[2] x, int64 m").replace("(s, x)", "(s, x, i)"), yes=True))
    lstm = EXAMPLES["lstm of any length"].model()
    assert [len(imported(lstm, n=(n, n)).loops) for n in (8, 9)] == [0, 1]


@pytest.mark.parametrize("steps", [3, 30])
def test_each_iteration_draws_other_random_numbers(steps):
    text = f"""(float[4] x) => (float[?,4] y) {{ y = Loop(m, yes) <body = b {HEAD}) => (bool d, float[4] v) {{
        d = Identity(c)  v = RandomUniformLike<seed=1.0>(x) }}> }}"""
    drawn = evaluate_graph(imported(parse(text, m=steps, yes=True)), {"x": floats(4)})["y"]
    assert len(np.unique(drawn)) == 4 * steps
