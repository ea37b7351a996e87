"""Attention over packed sequences: on a ragged axis where the target has one, and on padded copies elsewhere."""

from itertools import pairwise

import buildsys_runtime
import numpy as np
import onnx.parser
import pytest

from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.tensor.ragged import use_ragged_axes
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Interface, TargetOptions
from tests.cuda.devices import OnBestDevice
from tests.support import Built, assert_close

HEADS, WIDTH = 2, 32
LENGTHS = ([5], [1, 0, 70, 64, 3], [129, 2], [0, 0])


def graph(body="a = com.microsoft.PackedMultiHeadAttention<num_heads = 2>(q, k, v, , places, offsets)", more=""):
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
        case (float[tokens, 64] q, float[tokens, 64] k, float[tokens, 64] v,
              int32[batch, longest] places, int32[ends] offsets {more})
        => (float[tokens, 64] y) {{ {body}  y = Add(a, q) }}"""
    )
    dims = {"tokens": Dimension(0, 200, 140), "batch": Dimension(1, 8, 4), "longest": Dimension(0, 130, 70)}
    return import_model(model, Interface(dims=dims))


def build(arch, precision=None, **options):
    executable = compile_graph(graph(), TargetOptions(arch, precision, **options))
    return (OnBestDevice if arch == "cuda:sm_90a" else Built)(executable)


def inputs_for(lengths):
    random = np.random.default_rng(len(lengths))
    arrays = {name: random.standard_normal((sum(lengths), HEADS * WIDTH), np.float32) for name in "qkv"}
    places = np.zeros((len(lengths), max(lengths)), np.int32)
    return arrays | {"places": places, "offsets": np.cumsum([0, *lengths]).astype(np.int32)}


def expected(inputs):
    q, k, v = (inputs[name].astype(np.float64).reshape(-1, HEADS, WIDTH).transpose(1, 0, 2) for name in "qkv")
    result = np.zeros_like(q)
    for number, (start, end) in enumerate(pairwise(inputs["offsets"])):
        scores = q[:, start:end] @ k[:, start:end].transpose(0, 2, 1) / np.sqrt(WIDTH)
        weights = np.exp(scores + (inputs["bias"][number, :, : end - start, : end - start] if "bias" in inputs else 0))
        result[:, start:end] = weights / weights.sum(-1, keepdims=True) @ v[:, start:end]
    return {"y": (result.transpose(1, 0, 2).reshape(-1, HEADS * WIDTH) + inputs["q"]).astype(np.float32)}


@pytest.mark.parametrize(
    ("arch", "precision", "stitch"),
    [
        ("cpu", None, "graph"),
        ("cpu", DType.BFLOAT16, "persistent"),
        ("cuda:sm_90a", None, "graph"),
        ("cuda:sm_90a", DType.FLOAT16, "graph"),
        ("cuda:sm_90a", DType.FLOAT16, "persistent"),
        ("cuda:sm_80", DType.FLOAT16, "graph"),
        ("vulkan", None, "graph"),
        ("ascend:a2", None, "graph"),
    ],
    indirect=["arch"],
)
def test_each_sequence_attends_to_itself_alone(arch, precision, stitch):
    built = build(arch, precision, stitch=stitch)
    is_ragged = any(kernel.sequences for kernel in built.executable.kernels.values())
    assert is_ragged != arch.startswith("ascend")
    with built.load() as model:
        for lengths in LENGTHS:
            inputs = inputs_for(lengths)
            assert_close(model.run(inputs), expected(inputs), built.executable.precision, str(lengths))
        inputs = inputs_for([9, 20, 7])
        clean = model.run(inputs)["y"]
        inputs["k"][9:29] = inputs["v"][9:29] = np.nan
        np.testing.assert_array_equal(*(np.delete(y, slice(9, 29), 0) for y in (model.run(inputs)["y"], clean)))


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a"])
def test_offsets_that_do_not_share_out_the_tokens_fail_the_run(arch):
    inputs = inputs_for([4, 6, 2])
    with build(arch).load() as model:
        for offsets in ([1, 4, 10, 12], [0, 4, 10, 11], [0, 6, 4, 12], [0, 1, 2, 12], [0, -5, 1 << 30, 12]):
            with pytest.raises(buildsys_runtime.Error, match="index"):
                model.run(inputs | {"offsets": np.array(offsets, np.int32)})


def test_both_forms_mean_the_same_at_the_tensor_level():
    inputs = inputs_for(LENGTHS[1])
    for is_ragged in (True, False):
        assert_close(evaluate_graph(use_ragged_axes(graph(), is_ragged), inputs), expected(inputs))


def test_a_bias_is_taken_by_position_within_each_sequence():
    body = "a = com.microsoft.PackedMultiHeadAttention<num_heads = 2>(q, k, v, , places, offsets, bias)"
    inputs = inputs_for([3, 7]) | {"bias": np.random.default_rng(0).standard_normal((2, 2, 7, 7), np.float32)}
    assert_close(evaluate_graph(graph(body, ", float[batch, 2, longest, longest] bias"), inputs), expected(inputs))


@pytest.mark.parametrize(
    "body",
    [
        """s = Constant<value_ints = [0, 2, 1, 32]>()  qs = Reshape(q, s)  ks = Reshape(k, s)  vs = Reshape(v, s)
           all = Concat<axis = 2>(qs, ks, vs)
           a = com.microsoft.PackedMultiHeadAttention<num_heads = 2>(all, , , , places, offsets)""",
        """x = Concat<axis = 1>(q, k, v)  s = Constant<value_ints = [192, 192]>()  n = Constant<value_ints = [192]>()
           z = ConstantOfShape(s)  w = EyeLike(z)  b = ConstantOfShape(n)
           a = com.microsoft.PackedAttention<num_heads = 2>(x, w, b, places, offsets)""",
    ],
)
def test_the_other_packed_forms(body):
    inputs = inputs_for(LENGTHS[1])
    with Built(compile_graph(graph(body), TargetOptions("cpu"))).load() as model:
        assert_close(model.run(inputs), expected(inputs))
