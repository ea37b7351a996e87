"""Operators of com.microsoft, against ONNX Runtime's CPU kernels, or else against their definitions."""

import numpy as np
import pytest

from tests.frontend.models import evaluate, floats, integers, onnx_runtime, parse
from tests.support import assert_close

ROWS, HEADS = floats(2, 5, 16), {"x": floats(2, 5, 12), "w": floats(12, 36), "b": floats(36)}
TURNS = {"x": ROWS, "p": integers(9, 3, 2, 5), "c": np.cos(floats(9, 4)), "s": np.sin(floats(9, 4))}
QKV = {"q": floats(2, 5, 16), "k": floats(2, 5, 8), "v": -floats(2, 5, 8)}
GQA = QKV | {"": None, " ": None, "lasts": np.array([4, 4], np.int32), "total": np.array(5, np.int32)}
CACHED = {"q": ROWS, "k": floats(2, 2, 3, 8), "v": -floats(2, 2, 3, 8), "bias": floats(48)}
REORDERED = {"x": floats(2, 32), "w": integers(256, 3, 2, 8, dtype=np.uint8), "scales": floats(6)}
REORDERED |= {"": None, "g_idx": integers(2, 32, dtype=np.int32)}
EMBEDDED = {"ids": integers(9, 2, 5, dtype=np.int32), "": None, "words": integers(256, 9, 8, dtype=np.uint8)}
EMBEDDED |= {"places": integers(256, 6, 8, dtype=np.uint8), " ": None, "g": integers(256, 8, dtype=np.uint8)}
EMBEDDED |= {"b": integers(99, 8, dtype=np.uint8), "mask": np.ones((2, 5), np.int32)}
EMBEDDED |= {"  " if n == 2 else f"s{n}": None if n == 2 else np.float32(0.01 + n / 100) for n in range(5)}
EMBEDDED |= {"   " if n == 2 else f"z{n}": None if n == 2 else np.uint8(100 + n) for n in range(5)}


def model_of(node, inputs, outputs="y"):
    arrays = {name: np.asarray(x) for name, x in inputs.items() if x is not None}
    types = {"float32": "float"}
    ports = ", ".join(
        f"{types.get(x.dtype.name, x.dtype.name)}{list(x.shape) or ''} {name}" for name, x in arrays.items()
    )
    operands = ", ".join(name.strip() for name in inputs)
    return parse(f"({ports}) => (float[] y) {{ {outputs} = com.microsoft.{node}({operands}) }}"), arrays


@pytest.mark.parametrize(
    ("node", "inputs", "outputs"),
    [
        ("GatedRMSNorm", {"x": ROWS, "scale": floats(4), "gate": -ROWS}, "y"),
        ('GatedRMSNorm<activation = "sigmoid", epsilon = 0.5>', {"x": ROWS, "scale": floats(16), "gate": -ROWS}, "y"),
        ("GatedAdd", {"x": ROWS, "z": ROWS * ROWS, "gate": floats(2, 5, 1)}, "y"),
        ("LinearAttentionGate", {"a": ROWS, "bias": floats(16), "scale": -floats(16), "b": ROWS}, "y, beta"),
        ('LinearAttention<q_num_heads = 4, kv_num_heads = 2, update_rule = "linear">', QKV, "y, state"),
        (
            'CausalConvWithState<ndim = 1, activation = "silu">',
            {"x": ROWS, "w": floats(5, 1, 3), "b": floats(5)},
            "y, state",
        ),
        ("MRotaryEmbedding<num_heads = 2, mrope_section = [1, 2, 1]>", TURNS, "y"),
        ("MRotaryEmbedding<num_heads = 2, mrope_section = [2, 1, 1], mrope_layout = 1, interleaved = 1>", TURNS, "y"),
        ("Attention<num_heads = 2>", HEADS | {"mask": np.array([5, 4, 2, 0], np.int32)}, "y"),
        ("GroupQueryAttention<num_heads = 2, kv_num_heads = 1, causal = 0>", GQA, "y, keys, values"),
        ("QEmbedLayerNormalization", EMBEDDED, "y, lengths"),
        ("MultiHeadAttention<num_heads = 2>", CACHED, "y"),
        ("MatMulNBits<K = 32, N = 3, block_size = 16>", REORDERED, "y"),
        ('CDist<metric = "euclidean">', {"a": floats(4, 3), "b": floats(6, 3)}, "y"),
        ("Trilu<upper = 0>", {"x": ROWS}, "y"),
    ],
)
def test_as_onnx_runtime_has_it(node, inputs, outputs):
    model, arrays = model_of(node, inputs, outputs)
    assert_close(evaluate(model, **arrays), onnx_runtime(model, arrays))


def result(node, inputs, outputs="y"):
    model, arrays = model_of(node, inputs, outputs)
    return evaluate(model, **arrays)


def test_norms_in_group_query_attention():
    node, scale = "GroupQueryAttention<num_heads = 2, kv_num_heads = 1>", floats(8)
    heads = {name: QKV[name].reshape(2, 5, -1, 8) for name in "qk"}
    normal = {
        name: (x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale).reshape(2, 5, -1)
        for name, x in heads.items()
    }
    fused = GQA | {" " * n: None for n in range(2, 9)} | {"q_norm": scale, "k_norm": scale}
    assert_close(result(node, fused, "y, a, b"), onnx_runtime(*model_of(node, GQA | normal, "y, a, b")))


def test_gates_and_biases_by_their_definitions():
    gate, up = np.minimum(ROWS[..., :8], 1), np.clip(ROWS[..., 8:], -1, 1)
    wanted = gate / (1 + np.exp(-2 * gate)) * (up + 1)
    assert_close(
        result("SwiGLU<limit = 1.0, activation_alpha = 2.0, activation_beta = 1.0>", {"x": ROWS}), {"y": wanted}
    )
    for is_inner, bias in ((1, floats(2, 1, 16)), (0, floats(1, 5, 16))):
        wanted = np.exp(ROWS + bias) / np.exp(ROWS + bias).sum(-1, keepdims=True)
        assert_close(
            result(f"BiasSoftmax<axis = 2, is_inner_broadcast = {is_inner}>", {"x": ROWS, "b": bias}), {"y": wanted}
        )
    q = floats(2, 3, 5, 16)
    wanted = q * np.cos(ROWS[:, None]) - 2 * q * np.sin(ROWS[:, None])
    assert_close(
        result("GemmaRotaryEmbedding", {"e": ROWS, "q": q, "r": -2 * q, "k": q, "s": q}, "y, z"), {"y": wanted}
    )


def test_t5_s_buckets():
    table = np.arange(16, dtype=np.float32).reshape(8, 2)
    lengths = {"n": np.int64(10), "m": np.int64(10)}
    (biases,) = result("RelativePositionBias<max_distance = 8, is_bidirectional = 1>", {"t": table} | lengths)["y"]
    assert biases[0, 0].tolist() == [0, 5, 6, 6, 7, 7, 7, 7, 7, 7]
    assert (biases[1, :, 0] - 8).tolist() == [0, 1, 2, 2, 3, 3, 3, 3, 3, 3]


@pytest.mark.parametrize(("before", "resident"), [(0, 5), (3, 4), (9, 6)])
def test_a_cache_that_holds_only_a_window(before, resident):
    node = "GroupQueryAttention<num_heads = 2, kv_num_heads = 1, local_window_size = 3, sliding_window_cache = 1>"
    inputs = {name: x[:1] for name, x in QKV.items()} | {"pk": floats(1, 1, 6, 8), "pv": -floats(1, 1, 6, 8)}
    inputs |= {"lasts": np.array([before + 4], np.int32), "total": np.array(before + 5, np.int32)}
    model, arrays = model_of(node, inputs, "y, keys, values")
    model.graph.output.add(name="keys")
    results = evaluate(model, **arrays), onnx_runtime(model, arrays)
    assert_close(*(each | {"keys": each["keys"][:, :, :resident]} for each in results))


@pytest.mark.parametrize(
    "node", ["ThresholdedRelu", "MeanVarianceNormalization", "MeanVarianceNormalization<across_channels = 1>"]
)
def test_operators_from_before_they_were_standard(node):
    model, x = parse(f"(float[n, 3, 2, 4] x) => (float[] y) {{ y = {node}(x) }}", 8), floats(2, 3, 2, 4)
    assert_close(evaluate(model, x=x), onnx_runtime(model, {"x": x}))


def test_g_idx_picks_the_zero_points_too():
    """ONNX Runtime's CPU kernel leaves them out."""
    zeros, owners = np.array([0x21, 0x9F, 0x40], np.uint8), REORDERED["g_idx"]
    inputs = {name or "zeros": x if name else zeros for name, x in REORDERED.items()}
    model, arrays = model_of("MatMulNBits<K = 32, N = 3, block_size = 16>", inputs)
    fields, points = (np.stack([x & 15, x >> 4], -1).reshape(3, -1).astype(np.float32) for x in (inputs["w"], zeros))
    weights = (fields - points[:, owners]) * inputs["scales"].reshape(3, 2)[:, owners]
    assert_close(evaluate(model, **arrays), {"y": inputs["x"] @ weights.T})
