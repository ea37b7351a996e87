"""What ONNX's node cases leave out: dynamic shapes, older opsets, control flow and ONNX Runtime's own operators."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from buildsys.running.samples import generate_sample
from tests.frontend.models import floats, imported, integers, onnx_runtime, parse
from tests.support import Built, assert_close

LAST, FIRST = 2**63 - 1, -(2**63)


@dataclass
class Example:
    """`n` takes each of `sizes`. Inputs are generated, unless `inputs` makes them from `n`."""

    model: object
    sizes: tuple = (1, 2, 7, 12)
    inputs: object = None


def unary(body, shape="n", opset=20, sizes=Example.sizes, **initializers):
    rank = "[" + ",".join("?" * len(shape.split(","))) + "]"
    model = parse(f"(float[{shape}] x) => (float{rank} y) {{ {body} }}", opset, **initializers)
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return Example(model, sizes)


def sliced(start, end, step):
    return unary("y = Slice(x, s, e, a, p)", sizes=(0, 1, 2, 7, 12), s=[start], e=[end], a=[0], p=[step])


def resized(attributes, scale, opset=19):
    scales = np.array([1, 1, scale, 2], np.float32)
    operands = "x, s" if opset < 11 else 'x, "", s'
    return unary(f"y = Resize<{attributes}>({operands})", "1,2,n,3", opset, (4, 7, 12), s=scales)


def recurrent(operator, gates, attributes=""):
    text = f"""(float[n,3,2] x, int32[3] lengths) => (float[n,2,3,4] y, float[2,3,4] h) {{
        y, h = {operator}<hidden_size=4, direction="bidirectional" {attributes}>(x, w, r, b, lengths) }}"""
    model = parse(text, w=floats(2, 4 * gates, 2), r=floats(2, 4 * gates, 4), b=floats(2, 8 * gates))
    return Example(model, (1, 4), lambda n: {"x": floats(n, 3, 2), "lengths": np.array([n, 1, (n + 1) // 2], np.int32)})


def quantized(body, shape="n,4", **initializers):
    wrapped = f"q = QuantizeLinear(x, s, z) r = com.microsoft.{body} y = DequantizeLinear(r, t, z)"
    return unary(wrapped, shape, s=np.float32(0.0213), t=np.float32(0.0377), z=np.uint8(120), **initializers)


def scaled_by_the_run(attributes, opset=19):
    """As exporters resize to a fixed size where an operator takes only scales."""
    body = f"""shape = Shape(x) sizes = Cast<to=1>(shape) last = Gather(sizes, two) ratio = Div(wanted, last)
        s = Concat<axis=0>(ones, ratio) y = Resize<{attributes}>({"x, s" if opset < 11 else 'x, "", s'})"""
    return unary(body, "1,2,n", opset, (4, 7, 12, 1), two=[2], wanted=np.float32([9]), ones=np.float32([1, 1]))


def causal_heads(queries, keys, past=None):
    """ONNX Runtime reads a cache only if it is asked for the new one."""
    cache = f", float[2,2,{past},4] past" if past else ""
    text = f"""(float[2,{queries},8] q, float[2,{keys},8] k {cache}) =>
        (float[2,?,8] y, float[2,2,?,4] keys, float[2,2,?,4] values) {{
        y, keys, values = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(
            q, k, k {', "", "", "", past, past' * bool(past)}) }}"""
    return Example(parse(text))


def grouped_queries(attributes, operands="q, k, k"):
    """A first prompt, then a step and a chunk on caches that are not full, and whose rows differ in length."""
    text = f"""(float[b,n,64] q, float[b,n,32] k, float[b,2,p,16] past, int32[b] lasts, int32[1] total) =>
        (float[b,n,64] y, float[b,2,?,16] keys, float[b,2,?,16] values) {{ packed = Concat<axis=2>(q, k, k)
        y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2 {attributes}>(
            {operands}, past, past, lasts, total{", cosines, sines" * ("do_rotary" in attributes)}) }}"""
    runs = {5: (0, [4, 4]), 1: (6, [6, 3]), 3: (9, [6])}

    def inputs(n):
        past, lasts = runs[n]
        arrays = {
            "q": floats(len(lasts), n, 64),
            "k": floats(len(lasts), n, 32),
            "past": floats(len(lasts), 2, past, 16),
        }
        return arrays | {"lasts": np.int32(lasts), "total": np.int32([max(lasts) + 1])}

    return Example(parse(text, cosines=floats(12, 8), sines=floats(8, 12).T / 2), tuple(runs), inputs)


def rotary(shape, attributes, positions):
    text = f"""(float[{shape}] x, int64[{positions}] at) => (float[{shape}] y) {{
        y = com.microsoft.RotaryEmbedding<{attributes}>(x, at, cosines, sines) }}"""
    return Example(parse(text, cosines=floats(20, 2), sines=floats(2, 20).T / 2))


BYTES = integers(100, 4, 6, dtype=np.int8) - np.int8(50)
EXAMPLES = {
    "slice to the end": sliced(3, LAST, 2),
    "slice from the end": sliced(-5, -1, 1),
    "slice backward": sliced(-2, FIRST, -3),
    "slice past the end": sliced(9, 2, -1),
    "slice by a dimension": unary("n = Shape(x) h = Div(n, two) m = Neg(h) y = Slice(x, m, n)", two=[2]),
    "broadcast the last row": unary("r = Slice(x, s, e) y = Div(x, r)", "n,2", sizes=(0, 1, 7), s=[-1], e=[LAST]),
    "reshape with 0 and -1": unary("y = Reshape(x, s)", "n,4,6", s=[0, -1, 8]),
    "reshape across axes": unary("y = Reshape(x, s)", "n,4,6", s=[3, -1, 2]),
    "size by a product": unary("s = Shape(x) p = ReduceProd(s) y = Reshape(x, p)", "n,3"),
    "size through floats": unary(
        "s = Shape(x) f = Cast<to=1>(s) m = Mul(f, c) u = Ceil(m) e = Cast<to=7>(u) y = Slice(x, z, e)",
        c=np.float32(0.75),
        z=[0],
    ),
    "uneven split": unary("a, y = Split<num_outputs=2>(x)", sizes=(2, 7)),
    "reflect": unary('y = Pad<mode="reflect">(x, p)', sizes=(4, 9), p=[3, 2]),
    "wrap and crop": unary('y = Pad<mode="wrap">(x, p)', sizes=(4, 9), p=[-1, 2]),
    "tile": unary("y = Tile(x, r)", "n,2", r=[3, 2]),
    "last element": unary("y = Gather(x, i)", "n,2", i=np.int64(-1)),
    "old softmax": unary("y = Softmax<axis=1>(x)", "2,n,3", 11),
    "old clip and pad": unary("c = Clip<min=-0.5>(x) y = Pad<pads=[1,2], value=3.0>(c)", opset=9),
    "same padding": unary('y = Conv<auto_pad="SAME_LOWER", strides=[3], group=2>(x, w)', "1,4,n", w=floats(6, 2, 4)),
    "padded at any width": Example(
        parse(
            "(float[n,3,h,w] x) => (float[n,8,?,?] y) { y = Conv<strides=[2,2], pads=[3,3,3,3]>(x, k) }",
            k=floats(8, 3, 7, 7),
        ),
        (1, 2),
        lambda n: {"x": floats(n, 3, 32, 21 + n)},
    ),
    "transposed": unary(
        "y = ConvTranspose<strides=[3], dilations=[2], pads=[1,2], group=2, output_padding=[1]>(x, w, b)",
        "2,4,n",
        w=floats(4, 3, 3),
        b=floats(6),
    ),
    "pool rounding up": unary("y = MaxPool<kernel_shape=[3], strides=[2], pads=[1,1], ceil_mode=1>(x)", "1,2,n"),
    "pool past its padding": unary(
        "y = AveragePool<kernel_shape=[4], strides=[3], pads=[2,1], ceil_mode=1, count_include_pad=1>(x)", "1,2,n"
    ),
    "nearest": resized('mode="nearest"', 1.5),
    "linear": resized('mode="linear", coordinate_transformation_mode="align_corners"', 2),
    "cubic": resized('mode="cubic", exclude_outside=1', 0.75),
    "antialiased": resized('mode="linear", antialias=1', 0.5),
    "old resize": resized('mode="linear"', 2, 10),
    "old resize by computed scales": scaled_by_the_run('mode="nearest"', 10),
    "linear by computed scales": scaled_by_the_run(
        'mode="linear", coordinate_transformation_mode="pytorch_half_pixel"'
    ),
    "long running sum": unary("y = CumSum<reverse=1, exclusive=1>(x, a)", sizes=(1, 33, 1100), a=np.int64(0)),
    "einsum of three": unary('y = Einsum<equation="...i,ij,jk->k...">(x, a, b)', "n,2", a=floats(2, 3), b=floats(3, 4)),
    "top of a few": unary("r = Round(x) v, i = TopK(r, k) y = Cast<to=1>(i)", "2,n", sizes=(3, 50), k=[3]),
    "top of many": unary("r = Round(x) v, i = TopK<axis=0>(r, k) y = Cast<to=1>(i)", "n,2", sizes=(1300, 200), k=[150]),
    "many updates": Example(
        parse(
            """(float[n,2] x, int64[n,1] i) => (float[n,2] y, float[n,2] z) {
            y = ScatterND<reduction="add">(x, i, x)
            u = Gather(x, i) v = Squeeze(u, a) w = Neg(v) z = ScatterND(x, i, w) }""",
            a=[1],
        ),
        (4200, 3),
        lambda n: {"x": floats(n, 2), "i": integers(2 * n, n, 1) - n},
    ),
    "branch on data": unary(
        """s = ReduceSum<keepdims=0>(x) c = Less(s, zero) y = If(c) <
        then_branch = a () => (float[n] p) { p = Neg(x) }, else_branch = b () => (float[n] q) { q = Exp(x) } >""",
        zero=np.float32(0),
    ),
    "branch on a dimension": unary(
        """s = Size(x) c = Less(s, five) y = If(c) <
        then_branch = a () => (float[?] p) { p = Concat<axis=0>(x, x) },
        else_branch = b () => (float[?] q) { q = Gather(x, far) } >""",
        five=np.int64(5),
        far=[4, 0],
    ),
    "loop until": unary(
        """y = Loop(most, yes, x) < body = b (int64 i, bool c, float[n] v) => (bool go, float[n] w) {
        w = Add(v, v) s = ReduceL1<keepdims=0>(w) go = Less(s, limit) } >""",
        most=np.int64(6),
        yes=np.bool_(True),
        limit=np.float32(20),
    ),
    "loop over a dimension": unary(
        """n = Size(x) last, y = Loop(n, yes, zero) <
        body = b (int64 i, bool c, float v) => (bool go, float w, float o) {
        e = Gather(x, i) w = Add(v, e) o = Identity(w) go = Identity(c) } >""",
        yes=np.bool_(True),
        zero=np.float32(0),
    ),
    "scan backward": unary(
        """last, y = Scan(start, x) < num_scan_inputs=1, scan_input_directions=[1], scan_output_axes=[1],
        body = b (float[2] v, float[2] e) => (float[2] w, float[2] o) { w = Max(v, e) o = Neg(w) } >""",
        "n,2",
        start=floats(2),
    ),
    "non-zero": unary("r = Relu(x) i = NonZero(r) t = Transpose(i) y = GatherND(x, t)", "n,3", sizes=(2, 0, 700, 1)),
    "measured twice": unary(
        """e = Exp(x) m = Greater(e, one) a = Compress(e, m) r = Round(a) u, f, v, c = Unique<sorted=0>(r)
        w = Cast<to=1>(c) p = Mul(u, w) g = Gather(p, v) y = Concat<axis=0>(e, g, p)""",
        sizes=(5, 300, 2),
        one=np.float32(0.5),
    ),
    "bounds from data": unary(
        """k = ArgMax(x) j = Neg(k) s = Slice(x, j, k) z = Squeeze(k) r = Range(z, zero, back) f = Cast<to=1>(r)
        p = Concat<axis=0>(k, j) d = Pad(x, p) y = Concat<axis=0>(s, f, d)""",
        zero=np.int64(0),
        back=np.int64(-2),
    ),
    "boxes": unary(
        """t = Transpose<perm=[0,2,1]>(x) i = NonMaxSuppression(x, t, most, overlap, overlap) y = Cast<to=1>(i)""",
        "2,n,4",
        sizes=(1, 40),
        most=[5],
        overlap=np.float32([0.2]),
    ),
    "rnn": recurrent(
        "RNN", 1, ', activations=["LeakyRelu", "HardSigmoid"], activation_alpha=[0.3, 0.4], activation_beta=[0.2]'
    ),
    "gru": recurrent("GRU", 3),
    "gru resetting late": recurrent("GRU", 3, ", linear_before_reset=1"),
    "lstm": recurrent("LSTM", 4, ", clip=1.5, input_forget=1"),
    "sequence": unary(
        """s = SplitToSequence<axis=1, keepdims=0>(x) e = SequenceAt(s, i) t = SequenceErase(s)
        u = SequenceInsert(t, e, i) y = ConcatFromSequence<axis=0, new_axis=1>(u)""",
        "n,4",
        i=np.int64(-2),
    ),
    "unbind": unary("s = SplitToSequence<axis=1, keepdims=0>(x, one) y = SequenceAt(s, one)", "n,4", one=np.int64(1)),
    "gelus": unary(
        "a = com.microsoft.BiasGelu(x, w) b = com.microsoft.FastGelu(a) y = com.microsoft.QuickGelu(b)",
        "n,4",
        w=floats(4),
    ),
    "fused products": unary(
        """a = com.microsoft.FusedMatMul<alpha=0.5, transA=1>(x, x)
        y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.2>(a, w)""",
        "n,4",
        w=floats(4, 3),
    ),
    "fused convolution": unary(
        'y = com.microsoft.FusedConv<activation="Clip", activation_params=[-0.5, 1.0]>(x, w)',
        "1,2,n",
        w=floats(3, 2, 1),
    ),
    "skip norms": unary(
        """a = com.microsoft.SkipLayerNormalization(x, x, g, g, g)
        b = com.microsoft.SkipSimplifiedLayerNormalization(a, x, g)
        y = SimplifiedLayerNormalization(b, g)""",
        "2,n,4",
        g=floats(4),
    ),
    "embedding and attention": Example(
        parse(
            """(int32[2,n] ids, int32[2,n] mask) => (float[2,n,8] y, float[2,n,8] z) {
            e, lengths = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", g, g, mask)
            y = com.microsoft.Attention<num_heads=2>(e, w, b, lengths)
            z = com.microsoft.MultiHeadAttention<num_heads=4, unidirectional=1>(e, y, e, b, mask) }""",
            words=floats(9, 8),
            places=floats(12, 8),
            g=floats(8),
            w=floats(8, 24),
            b=floats(24),
        )
    ),
    "causal heads with any number of keys": causal_heads(3, "n"),
    "causal heads with any number of queries": causal_heads("n", 5),
    "causal heads with a cache and more keys than queries": causal_heads(3, 5, "n"),
    "causal heads with a cache and any number of queries": causal_heads("n", 5, 2),
    "grouped queries": grouped_queries(", do_rotary=1"),
    "packed queries in a window": grouped_queries(", local_window_size=3, softcap=2.0, scale=0.5", 'packed, "", ""'),
    "rotary": rotary("2,n,8", "interleaved=0", "2,n"),
    "rotary in part": rotary("2,3,n,6", "interleaved=1, rotary_embedding_dim=4, num_heads=3", "1"),
    "packed embedding": Example(
        parse(
            """(int64[2,n] ids) => (float[2,n,48] y) {
            y = com.microsoft.GatherBlockQuantized<block_size=16, bits=4>(w, ids, s, z) }""",
            w=integers(256, 5, 24, dtype=np.uint8),
            s=floats(5, 3),
            z=integers(256, 5, 2, dtype=np.uint8),
        )
    ),
    "embedding of 4-bit integers": Example(
        parse(
            """(int64[n] ids) => (float[n,32] y) {
            y = com.microsoft.GatherBlockQuantized<block_size=16>(w, ids, s) }""",
            21,
            w=(integers(16, 5, 32) - 8).astype(ml_dtypes.int4),
            s=floats(5, 2),
        )
    ),
    "quantised lstm": unary(
        """y = com.microsoft.DynamicQuantizeLSTM<hidden_size=3>(x, w, r, b, "", "", "", "", s, z, t, o)""",
        "n,1,2",
        w=BYTES.reshape(1, 2, 12),
        r=integers(100, 1, 3, 12, dtype=np.int8),
        b=floats(1, 24),
        s=abs(floats(1, 12)) / 50,
        z=np.zeros((1, 12), np.int8),
        t=np.float32([0.01]),
        o=np.int8([0]),
    ),
    "quantised choice": unary(
        """c = Less(x, s) q = QuantizeLinear(x, s, z) r = com.microsoft.QLinearWhere(c, q, s, z, q, t, z, t, z)
        y = DequantizeLinear(r, t, z)""",
        s=np.float32(0.0213),
        t=np.float32(0.0377),
        z=np.uint8(120),
    ),
    "dynamic quantisation": unary("y = com.microsoft.DynamicQuantizeMatMul(x, w, s)", "n,4", w=BYTES, s=floats(6)),
    "integers to floats": unary(
        "q, s, z = DynamicQuantizeLinear(x) y = com.microsoft.MatMulIntegerToFloat(q, w, s, t, z)",
        "n,4",
        w=BYTES,
        t=floats(6),
    ),
    "packed weights": unary(
        "y = com.microsoft.MatMulNBits<K=40, N=3, bits=4, block_size=16>(x, w, s, z)",
        "n,40",
        w=integers(256, 3, 3, 8, dtype=np.uint8),
        s=floats(3, 3),
        z=integers(256, 3, 2, dtype=np.uint8),
    ),
    "quantised sum": quantized("QLinearAdd(q, s, z, q, t, z, t, z)"),
    "quantised sigmoid": quantized("QLinearSigmoid(q, s, z, t, z)"),
    "quantised pool": quantized("QLinearGlobalAveragePool(q, s, z, t, z)", "1,2,n,3"),
    "quantised join": quantized("QLinearConcat<axis=0>(t, z, q, s, z, q, t, z)"),
    "quantised product": quantized(
        "QGemm<alpha=0.5>(q, s, z, w, s, o, b, t, z)", w=BYTES, o=np.int8(3), b=np.int32([9] * 6)
    ),
}
COMPILED = (
    "padded at any width",
    "non-zero",
    "measured twice",
    "bounds from data",
    "boxes",
    "transposed",
    "cubic",
    "linear by computed scales",
    "grouped queries",
    "long running sum",
    "many updates",
    "loop over a dimension",
    "lstm",
)


def check(example, make_runner):
    graph = imported(example.model, n=(0, max(example.sizes), example.sizes[0]))
    run = make_runner(graph)
    for size in example.sizes:
        sizes = dict.fromkeys(graph.input_dimensions, size)
        inputs = example.inputs(size) if example.inputs else generate_sample(graph, sizes, seed=size).inputs
        assert_close(run(inputs), onnx_runtime(example.model, inputs), note=f"at n = {size}")


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_imported_graph_matches_onnx_runtime(name):
    check(EXAMPLES[name], lambda graph: lambda inputs: evaluate_graph(graph, inputs))


def test_the_attention_operator_is_fused_and_gives_zeros_for_a_row_that_sees_nothing():
    model = parse(
        "(float[2,4,n,8] q, float[2,2,n,8] k, bool[n,n] m) => (float[2,4,n,8] y) { y = Attention(q, k, k, m) }", 23
    )
    built = Built(compile_graph(imported(model), TargetOptions()))
    inputs = {"q": floats(2, 4, 5, 8), "k": floats(2, 2, 5, 8), "m": np.tri(5, k=-1, dtype=bool)}
    result = built.load().run(inputs)
    assert "attention" in built.templates
    assert not result["y"][:, :, 0].any()
    assert_close(result, {"y": ReferenceEvaluator(model).run(None, inputs)[0]})


@pytest.mark.parametrize("name", COMPILED)
def test_the_bundle_matches_onnx_runtime(name):
    check(EXAMPLES[name], lambda graph: Built(compile_graph(graph, TargetOptions())).load().run)
