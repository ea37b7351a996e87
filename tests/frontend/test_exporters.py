"""What exporters and optimisers really write: wrong names of axes, and operators from outside the standard."""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from buildsys_runtime import Error
from buildsys_runtime.samples import in_types
from click.testing import CliRunner

from buildsys import BuildError
from buildsys.commands import init
from buildsys.frontend import import_model
from buildsys.frontend.operators.sorting import last_where
from buildsys.frontend.reference import Reference
from buildsys.ir.scalar import apply, as_index, integer
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.pipeline import compile_graph
from buildsys.recipe import model_file
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import HubFile, Interface, TargetOptions
from buildsys.recipe.sample_files import read_arrays
from tests.frontend.models import evaluate, floats, imported, onnx_runtime, parse
from tests.support import Built, assert_close

IMAGE = "(float[b, 6, 5, 8] x) => (float[] y)"


def built(graph, inputs, arch="cpu"):
    with Built(compile_graph(graph, TargetOptions(arch))).load() as model:
        return model.run(inputs)


def test_a_name_that_is_a_wrong_formula_fixes_nothing():
    model = parse(
        """(float[new, 4] x, float[past, 4] cache, float["past + 1", 4] mask) => (float[] y) {
             all = Concat<axis = 0>(cache, x)  y = Mul(all, mask)
           }"""
    )
    for new, past in ((3, 4), (1, 2)):
        inputs = {"x": floats(new, 4), "cache": floats(past, 4), "mask": floats(new + past, 4)}
        assert_close(evaluate(model, **inputs), onnx_runtime(model, inputs))


def test_an_if_takes_the_branch_with_which_the_model_is_valid():
    model = parse(
        """(float[b, 16, t] x) => (float[b, 4] y) {
             s = Shape<start = 2>(x)  is_one = Equal(s, one)
             z = If(is_one) <then_branch = a () => (float[] a) { a = Squeeze(x, two) },
                             else_branch = b () => (float[] b) { b = Identity(x) }>
             y = Gemm(z, w)
           }""",
        one=[1],
        two=[2],
        w=floats(16, 4),
    )
    assert imported(model).inputs[0].shape[2] == 1
    assert_close(evaluate(model, x=floats(3, 16, 1)), onnx_runtime(model, {"x": floats(3, 16, 1)}))


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha = 2.0, beta = -1.0>(x)",
        "Scale<scale = 0.25>(x)",
        "ScaledTanh<alpha = 2.0, beta = 0.5>(x)",
        "ParametricSoftplus<alpha = 2.0, beta = 0.5>(x)",
        "ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]>(x)",
        "Crop<border = [1, 2, 3, 1]>(x)",
        "Crop<border = [1, 2, 0, 0], scale = [2, 5]>(x)",
        "DynamicSlice(x, starts, ends, axes)",
    ],
)
def test_the_experimental_operators(node):
    model = parse(f"{IMAGE} {{ y = {node} }}", 8, starts=[1, -3], ends=[4, 99], axes=[1, 3])
    assert_close(evaluate(model, x=floats(2, 6, 5, 8)), onnx_runtime(model, {"x": floats(2, 6, 5, 8)}))


GROUP_NORM = """f = Transpose<perm = [0, 3, 1, 2]>(s)  n = GroupNormalization<num_groups = 2>(f, gamma, beta)
    l = Transpose<perm = [0, 2, 3, 1]>(n)"""


@pytest.mark.parametrize(
    ("fused", "plain"),
    [
        (
            "y = @GroupNorm<groups = 2, activation = 1>(x, gamma, beta)",
            f"s = Identity(x)  {GROUP_NORM}  g = Sigmoid(l)  y = Mul(l, g)",
        ),
        (
            """t = Transpose<perm = [0, 3, 1, 2]>(x)
               y = @GroupNorm<groups = 2, activation = 0, channels_last = 0>(t, gamma, beta)""",
            f"s = Identity(x)  {GROUP_NORM}  y = Identity(n)",
        ),
        (
            "l, s = @SkipGroupNorm<groups = 2, activation = 0>(x, gamma, beta, skip, gamma)  y = Mul(l, s)",
            f"s = Sum(x, skip, gamma)  {GROUP_NORM}  y = Mul(l, s)",
        ),
        (
            "y = @BiasSplitGelu(x, beta)",
            "a = Add(x, beta)  l, r = Split<axis = 3, num_outputs = 2>(a)  g = Gelu(r)  y = Mul(l, g)",
        ),
        ("y = @BiasAdd(x, beta, x)", "y = Sum(x, beta, x)"),
        ("y = @GemmFastGelu(x, w, beta)", 'p = MatMul(x, w)  a = Add(p, beta)  y = Gelu<approximate = "tanh">(a)'),
        (
            "y = @NhwcConv<pads = [1, 0, 1, 0], strides = [2, 1]>(x, filter, beta)",
            """f = Transpose<perm = [0, 3, 1, 2]>(x)  k = Transpose<perm = [0, 3, 1, 2]>(filter)
               c = Conv<pads = [1, 0, 1, 0], strides = [2, 1]>(f, k, beta)  y = Transpose<perm = [0, 2, 3, 1]>(c)""",
        ),
    ],
)
def test_a_fused_operator_equals_what_it_replaces(fused, plain):
    """ONNX Runtime has only GPU kernels for these."""
    weights = {"gamma": floats(8), "beta": floats(9)[1:], "skip": floats(1, 8), "w": floats(8, 8)}
    fused, plain = (
        parse(f"{IMAGE} {{ {body.replace('@', 'com.microsoft.')} }}", 21, filter=floats(8, 3, 2, 8), **weights)
        for body in (fused, plain)
    )
    assert_close(evaluate(fused, x=floats(2, 6, 5, 8)), onnx_runtime(plain, {"x": floats(2, 6, 5, 8)}))


def test_multi_head_attention_takes_packed_inputs():
    def model(inputs):
        text = f"({inputs}) => (float[] y) {{ y = com.microsoft.MultiHeadAttention<num_heads = 2>(NAMES) }}"
        return parse(
            text.replace("NAMES", ", ".join(each.split()[-1] for each in inputs.split("; "))).replace(";", ",")
        )

    packed = floats(2, 5, 2, 3, 4)
    q, k, v = (np.ascontiguousarray(packed[:, :, :, which].reshape(2, 5, 8)) for which in range(3))
    wanted = onnx_runtime(model("float[2, 5, 8] q; float[2, 5, 8] k; float[2, 5, 8] v"), {"q": q, "k": k, "v": v})
    assert_close(evaluate(model("float[2, 5, 2, 3, 4] x"), x=packed), wanted)
    assert_close(evaluate(model("float[2, 5, 8] q; float[2, 5, 2, 2, 4] x"), q=q, x=packed[:, :, :, 1:]), wanted)


def test_packing_mode_equals_attention_with_padding():
    weights = {"w": floats(16, 48) / 4, "bias": floats(48)}
    head = "(float[b, s, 16] x, int32[b] lengths) => (float[b, s, 16] y"
    packed = parse(
        f"""{head}, int32[b, s] places, int32[1] most) {{
              tokens, places, offsets, most = com.microsoft.RemovePadding(x, lengths)
              a = com.microsoft.PackedAttention<num_heads = 2>(tokens, w, bias, places, offsets)
              y = com.microsoft.RestorePadding(a, places)
            }}""",
        **weights,
    )
    padded = parse(f"{head}) {{ y = com.microsoft.Attention<num_heads = 2>(x, w, bias, lengths) }}", **weights)
    inputs = {"x": floats(3, 4, 16), "lengths": np.array([1, 2, 4], np.int32)}
    wanted = {
        "y": onnx_runtime(padded, inputs)["y"] * (np.arange(4) < inputs["lengths"][:, None])[..., None],
        "places": np.array([0, 4, 5, 8, 9, 10, 11, 1, 2, 3, 6, 7], np.int32).reshape(3, 4),
        "most": np.array([4], np.int32),
    }
    assert_close(built(imported(packed, b=(1, 4), s=(1, 8)), inputs), wanted)


def test_tensorrt_s_fp8_pair_rounds_and_saturates():
    body = "q = trt.TRT_FP8QuantizeLinear(x, s)  y = trt.TRT_FP8DequantizeLinear(q, s)"
    x = floats(50) * 200
    wanted = np.clip(x * 2, -448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) / 2
    assert_close(evaluate(parse(f"(float[50] x) => (float[50] y) {{ {body} }}", s=np.float32(0.5)), x=x), {"y": wanted})


def test_external_data_may_be_in_the_hub_cache_s_shared_blobs_and_nowhere_else(tmp_path):
    model = parse("(float[2, 64] x) => (float[2, 64] y) { y = MatMul(x, w) }", w=floats(64, 64))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="data")
    snapshot = tmp_path / "hub" / "models--a--b" / "snapshots" / "0123" / "onnx"
    for name, blob in (("model.onnx", "models--a--b/blobs/1"), ("data", "blobs/ab/ab12")):
        for folder in (snapshot, (tmp_path / "hub" / blob).parent):
            folder.mkdir(parents=True, exist_ok=True)
        (snapshot / name).symlink_to((tmp_path / name).rename(tmp_path / "hub" / blob))
    inputs = {"x": floats(2, 64)}
    assert_close(evaluate_graph(import_model(snapshot / "model.onnx"), inputs), {"y": inputs["x"] @ floats(64, 64)})
    outside = Path(snapshot / "data").resolve().rename(tmp_path / "private")
    (snapshot / "data").unlink()
    (snapshot / "data").symlink_to(outside)
    with pytest.raises(BuildError, match="outside the model's folder"):
        import_model(snapshot / "model.onnx")


def test_an_error_in_a_text_model_is_plain_text(tmp_path):
    (tmp_path / "bad.onnxtxt").write_text("<ir_version: 10> g (float[2] x) => (float[2] y) { y = = }")
    with pytest.raises(BuildError, match="ParseError") as caught:
        import_model(tmp_path / "bad.onnxtxt")
    assert "b'" not in str(caught.value) and "\\n" not in str(caught.value)


@pytest.mark.parametrize(("attribute", "sinks"), [("", ", , , , , sinks"), (", smooth_softmax = 1", "")])
def test_grouped_query_attention_with_sinks_is_fused(attribute, sinks):
    model = parse(
        f"""(float[1, s, 64] q, float[1, s, 32] k, float[1, 2, p, 16] past, int32[1] last, int32 total)
            => (float[] y) {{
              y, keys, values = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2 {attribute}>(
                  q, k, k, past, past, last, total {sinks})
            }}""",
        sinks=floats(4),
    )
    inputs = {"q": floats(1, 1, 64), "k": floats(1, 1, 32), "past": floats(1, 2, 5, 16)}
    inputs |= {"last": np.array([5], np.int32), "total": np.array(6, np.int32)}
    executable = compile_graph(imported(model, s=(1, 8), p=(0, 8)), TargetOptions("cpu"))
    assert "attention" in Built(executable).templates
    with Built(executable).load() as loaded:
        assert_close(loaded.run(inputs), onnx_runtime(model, inputs))


def test_samples_take_the_model_s_types_where_no_value_changes(tmp_path):
    arrays = {"real": np.array([0.1, np.inf], ">f8"), "whole": np.array([7], ">i4"), "counts": np.array([3.0, -2.0])}
    np.savez(tmp_path / "sample.npz", **arrays)
    types = {"real": "f4", "whole": "i8", "counts": "i8"}
    got = in_types(read_arrays(tmp_path / "sample.npz"), {name: np.dtype(each) for name, each in types.items()})
    assert [got[name].dtype for name in types] == list(map(np.dtype, types.values()))
    assert got["real"].tolist() == [np.float32(0.1), np.inf] and got["whole"] == 7
    assert got["counts"].tolist() == [3, -2]


@pytest.mark.parametrize(("value", "dtype"), [(1e5, "f2"), (1 << 40, "i4"), (0.5, "i8"), (np.nan, "i8"), (-1.0, "u1")])
def test_a_sample_s_value_that_would_change_is_named(value, dtype):
    with pytest.raises(Error, match=f"'x' is {np.dtype(dtype)}, which cannot hold the value {value}"):
        in_types({"x": np.array(value)}, {"x": np.dtype(dtype)})


def test_the_reference_does_not_round_activations(tmp_path):
    node = "com.microsoft.MatMulNBits<K = 64, N = 8, bits = 4, block_size = 32, accuracy_level = 4>(x, w, s)"
    weights = np.random.default_rng(0).integers(0, 256, (8, 2, 16), np.uint8)
    model = parse(f"(float[3, 64] x) => (float[3, 8] y) {{ y = {node} }}", w=weights, s=floats(16))
    onnx.save(model, tmp_path / "model.onnx")
    assert_close(
        evaluate(model, x=floats(3, 64)), Reference(tmp_path / "model.onnx", Interface()).run({"x": floats(3, 64)})
    )


def test_init_takes_a_hub_name_proposes_state_and_says_what_will_not_build(tmp_path, monkeypatch):
    text = "(float[1, 4] x, float[p, 4] past_key_values_0) => (float[t, 4] present_0) { present_0 = NODE }"
    onnx.save(parse(text.replace("NODE", "Concat<axis = 0>(past_key_values_0, x)")), tmp_path / "cached.onnx")
    onnx.save(parse(text.replace("NODE", "local.Unknown(x)")), tmp_path / "unknown.onnx")
    monkeypatch.chdir(tmp_path)
    assert "does not build as it is" in CliRunner().invoke(init.command, ["unknown.onnx"]).output
    monkeypatch.setattr(model_file, "locate_model", lambda hub, companions: tmp_path / "cached.onnx")
    assert "build it with" in CliRunner().invoke(init.command, ["someone/tiny"]).output
    Path("tiny.yaml").write_text(Path("tiny.yaml").read_text().replace("# state", "state"))
    recipe = load_recipe(Path("tiny.yaml"))
    assert recipe.model == HubFile("someone/tiny", "onnx/model.onnx")
    assert import_model("cached.onnx", recipe.interface).feedback == {"present_0": "past_key_values_0"}


def test_an_assignment_to_a_slice_needs_no_search():
    model = parse(
        """(float[n, 4] x, float[m, 4] new) => (float[] y) {
             sizes = Shape(new)  count = Gather(sizes, zero)  end = Add(count, one)  rows = Range(one, end, one)
             places = Unsqueeze(rows, last)  y = ScatterND(x, places, new)
           }""",
        zero=0,
        one=1,
        last=[-1],
    )
    inputs = {"x": floats(6, 4), "new": floats(3, 4)}
    assert_close(evaluate(model, **inputs), onnx_runtime(model, inputs))
    assert not any(node.inner for node in imported(model).nodes)


def test_a_search_over_a_product_of_unbounded_extents():
    found = last_where(lambda n: apply("less_equal", n, 1234), integer(0), integer(9999), 2**93)
    assert as_index(found) == 1234


@pytest.mark.parametrize("call", ["GatherND(x, places)", "ScatterND(x, places, updates)"])
def test_each_axis_of_constant_nd_indices_has_its_own_extent(call):
    """transformers gathers its mask so, when it is exported at a fixed shape."""
    constants = {"places": np.array([[0, 19], [2, -20], [-2, 7]]), "updates": floats(3)}
    model, x = parse(f"(float[3, 20] x) => (float[] y) {{ y = {call} }}", **constants), floats(3, 20)
    assert_close(evaluate(model, x=x), onnx_runtime(model, {"x": x}))
    with pytest.raises(BuildError, match="indices -2 to 2 must lie within an extent of 2"):
        imported(parse(f"(float[2, 20] x) => (float[] y) {{ y = {call} }}", **constants))
