"""Mixtures of experts: ONNX Runtime's operators and transformers' spelling, as grouped GEMMs."""

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import evaluate
from buildsys.ir.tensor import Contract, GroupedContract
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower_to_tiles
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target
from tests.frontend.models import floats, imported, integers, onnx_runtime, parse
from tests.support import Built, assert_close

EXPERTS, WIDTH, INNER = 6, 32, 64
SWIGLU = 'activation_type = "swiglu", swiglu_fusion = 1, activation_alpha = 1.702, activation_beta = 1.0'
SPELLED = """top, chosen = TopK(logits, two)  ids = Reshape(chosen, flat)
    each = Unsqueeze(x, one)  twice = Expand(each, copies)  rows = Reshape(twice, column)
    first = Gather(up, ids)  both = MatMul(first, rows)  gate, value = Split<axis = 1, num_outputs = 2>(both)
    open = Sigmoid(gate)  hidden = Mul(open, value)  second = Gather(down, ids)  outputs = MatMul(second, hidden)
    apart = Reshape(outputs, pairs)  shares = Unsqueeze(top, two)  mixed = Mul(apart, shares)
    y = ReduceSum<keepdims = 0>(mixed, one)"""


def layer(body, wide=2 * INNER, **changes):
    weights = {
        "router": floats(WIDTH, EXPERTS) / 4,
        "up_bias": floats(EXPERTS, wide),
        "down_bias": floats(EXPERTS, WIDTH),
    }
    weights |= {"up": floats(EXPERTS, wide, WIDTH) / 4, "down": floats(EXPERTS, WIDTH, INNER) / 4}
    weights |= {
        "one": [1],
        "two": [2],
        "flat": [-1],
        "copies": [1, 2, 1],
        "column": [-1, WIDTH, 1],
        "pairs": [-1, 2, WIDTH],
    }
    return parse(f"(float[t, {WIDTH}] x) => (float[] y) {{ logits = MatMul(x, router)  {body} }}", **weights | changes)


def operator(attributes, wide=2 * INNER):
    return layer(f"y = com.microsoft.MoE<k = 2, {attributes}>(x, logits, up, up_bias, down, down_bias)", wide)


def optimised(model, arch="cpu"):
    return lower_to_tiles(
        imported(model, t=(1, 400, 40)), find_target(arch), TargetOptions(arch), Dump(None, "")
    ).source


@pytest.mark.parametrize(
    ("attributes", "wide"),
    [
        *((f'activation_type = "{name}"', INNER) for name in ("relu", "gelu", "silu", "identity")),
        (f"{SWIGLU}, normalize_routing_weights = 1, swiglu_limit = 1.5", 2 * INNER),
    ],
)
def test_the_operator(attributes, wide):
    model, inputs = operator(attributes, wide), {"x": floats(7, WIDTH)}
    assert_close(evaluate_graph(imported(model), inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize(("bits", "block", "has_zeros"), [(4, 0, False), (8, 0, False), (4, 16, True)])
def test_quantised_experts(bits, block, has_zeros):
    weights = {}
    for name, (n, k) in {"up": (2 * INNER, WIDTH), "down": (WIDTH, INNER)}.items():
        weights[name] = integers(256, EXPERTS, n, k * bits // 8, dtype=np.uint8)
        weights[f"{name}_scale"] = np.abs(floats(EXPERTS, n, *([k // block] if block else []))) / 2**bits
        weights[f"{name}_zero"] = integers(256, EXPERTS, n, k // 32, dtype=np.uint8)
    attributes = (
        f"k = 2, {SWIGLU}, normalize_routing_weights = 1, expert_weight_bits = {bits}"
        + f", block_size = {block}" * bool(block)
    )
    operands = (
        "x, logits, up, up_scale, up_bias, down, down_scale, down_bias" + ", , , , up_zero, down_zero" * has_zeros
    )
    model, inputs = layer(f"y = com.microsoft.QMoE<{attributes}>({operands})", **weights), {"x": floats(7, WIDTH)}
    for graph in (imported(model), optimised(model), optimised(model, "cuda:sm_90a")):
        assert_close(evaluate_graph(graph, inputs), onnx_runtime(model, inputs))
    assert [each.weight_format.bits for each in graph.nodes if isinstance(each, GroupedContract)] == [bits] * 3
    for arch in ("cpu", "cuda:sm_90a") if has_zeros else ():
        with Built(compile_graph(imported(model, t=(1, 64, 8)), TargetOptions(arch))).load() as loaded:
            assert_close(loaded.run(inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize("arch", ["cpu", "cuda:sm_90a"])
@pytest.mark.parametrize("model", [operator(SWIGLU), layer(SPELLED)], ids=["operator", "spelled"])
def test_tokens_are_sorted_once_and_one_token_reads_only_its_experts(model, arch):
    graph = optimised(model, arch)
    gemms = [node for node in graph.nodes if isinstance(node, Contract)][1:]
    assert gemms and all(isinstance(each, GroupedContract) and each.picks is gemms[0].picks for each in gemms)
    assert sum(node.output.name.endswith(".rows") and bool(node.loads[-1].children) for node in graph.nodes) == 1
    assert evaluate(gemms[0].picks.size, dict.fromkeys(graph.dimensions, 1)) == 2
    for inputs in ({"x": floats(1, WIDTH)}, {"x": floats(300, WIDTH)}, {"x": np.ones((200, WIDTH), np.float32)}):
        assert_close(evaluate_graph(graph, inputs), onnx_runtime(model, inputs))


@pytest.mark.parametrize(
    "options",
    [
        TargetOptions(),
        TargetOptions(weight_format="int8"),
        TargetOptions("cuda:sm_90a", precision=DType.FLOAT16),
    ],
    ids=["cpu", "int8", "cuda"],
)
def test_built(options):
    # A router that is spared rounding sends each token where the reference does.
    model = layer(f"y = com.microsoft.MoE<k = 2, {SWIGLU}>(x, given, up, up_bias, down, down_bias)")
    model.graph.input.append(parse(f"(float[t, {EXPERTS}] given) => (float[] y) {{ y = Relu(given) }}").graph.input[0])
    with Built(compile_graph(imported(model, t=(1, 400, 200)), options)).load() as loaded:
        for tokens in (200, 1, 7):
            inputs = {"x": floats(tokens, WIDTH), "given": floats(tokens, EXPERTS)}
            precision = str(DType.BFLOAT16 if options.weight_format else options.precision)
            assert_close(loaded.run(inputs), onnx_runtime(model, inputs), precision)
