"""Attention with heads of 257 to 512, whose columns are cut into tiles and whose queries fill most of shared memory."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest

from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.ir.tensor import Attention, MaskedAttention
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower
from buildsys.passes.tile.schedule import typical_variant
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Interface, PrecisionRule, TargetOptions, TilingRule
from buildsys.targets import find_target
from buildsys.targets.cuda.chips import CHIPS
from tests.cases import number
from tests.cuda import test_masks
from tests.cuda.devices import AMPERE, HOPPER, TURING, OnBestDevice, build, working_kernels
from tests.cuda.graphs import attention
from tests.cuda.test_masks import LOWEST
from tests.runtime.test_state import DECODER, STATE, check_sequence
from tests.support import Case, assert_close

SHAPES = ((2, 131, 101), (1, 1, 1), (1, 65, 32), (1, 0, 5))


def operator(depth, shapes, is_causal=False, heads=2):
    """All heads share one KV head."""
    queries, keys = f"float16[1, {heads}, rows, {depth}]", f"float16[1, 1, keys, {depth}]"
    text = f"({queries} q, {keys} k, {keys} v) => ({queries} y) {{ y = Attention<is_causal = {is_causal:d}>(q, k, v) }}"
    return Case(text, {}, tuple({"rows": rows, "keys": keys} for rows, keys in shapes), opset=23, least_size=1)


def is_fused(case, **options):
    return any(isinstance(node, Attention) for node in case.tiles(**options).source.nodes)


@pytest.mark.parametrize(
    ("depth", "columns", "precision", "masked", "options"),
    [
        (512, 512, DType.FLOAT16, LOWEST, {"row": 128, "column": 256}),
        (512, 512, DType.BFLOAT16, -np.inf, {"row": 64, "column": 256, "key": 48}),
        (512, 512, DType.FLOAT16, None, {"column": 176}),
        (384, 384, DType.FLOAT16, LOWEST, {"column": 192, "teams": 2}),
        (320, 320, DType.FLOAT16, -np.inf, {"column": 160, "persistent": 1}),
        (64, 512, DType.FLOAT16, None, {"column": 256, "persistent": 1}),
        (257, 300, DType.FLOAT16, LOWEST, {}),
    ],
)
def test_padded_keys_on_hopper(depth, columns, precision, masked, options):
    case = attention(depth, columns, SHAPES, masked, narrow=precision is DType.FLOAT16)
    case.check(build(case, precision, "warpgroup_attention", **options))


@pytest.mark.parametrize(
    ("arch", "template", "depth"),
    [
        (HOPPER, "warpgroup_attention", 512),
        (HOPPER, "warpgroup_attention", 320),
        (AMPERE, "warp_attention", 512),
        (AMPERE, "warp_attention", 384),
        (TURING, "warp_attention", 320),
    ],
)
def test_a_causal_mask(arch, template, depth):
    case = operator(depth, ((131, 131), (1, 1), (20, 70)), is_causal=True)
    case.check(build(case, template=template, arch=arch))


@pytest.mark.parametrize(("arch", "template"), [(HOPPER, "warpgroup_attention"), (AMPERE, "warp_attention")])
def test_key_ranges(arch, template):
    case = test_masks.attention("window", "added", depth=512)
    built = build(case, template=template, arch=arch, column=256)
    assert any(isinstance(node, MaskedAttention) for node in built.graph.nodes)
    inputs = case.inputs({"batch": 4, "seq": 131}) | {"mask": test_masks.masks(131)}
    inputs["q"] /= 4  # The case's scale is that of a head of 32.
    with built.load() as model:
        assert_close(model.run(inputs), case.expected(inputs), "float16")


@pytest.mark.parametrize(
    ("arch", "depth", "columns", "split"),
    [(HOPPER, 512, 512, 4), (HOPPER, 300, 40, 2), (HOPPER, 64, 300, 1), (AMPERE, 328, 384, 1)],
)
def test_few_queries(arch, depth, columns, split):
    case = attention(depth, columns, ((2, 1, 70), (1, 3, 1), (1, 2, 17)), LOWEST)
    case.check(build(case, template="query_attention", arch=arch, split=split))


@pytest.mark.parametrize("stitch", ["graph", "persistent"])
@pytest.mark.parametrize("shapes", [((1, 700), (70, 70)), ((70, 70), (1, 700))], ids=["decoding", "prompt"])
def test_one_bundle_takes_prompts_and_single_queries(shapes, stitch):
    case = operator(512, shapes)
    case.check(case.build(arch=HOPPER, stitch=stitch))


def test_a_single_query_splits_its_keys():
    assert "query_attention" in working_kernels(build(operator(512, ((1, 4096), (70, 70)))))


def test_a_rule_that_asks_for_more_keys_gets_fewer_stages():
    case = operator(512, ((131, 200),))
    case.check(build(case, template="warpgroup_attention", request=TileRequest(m=128, k=64), column=256, stages=1))


def test_packed_sequences():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 20, "com.microsoft" : 1]>
        case (float[tokens, 512] x, int32[batch, longest] places, int32[ends] offsets) => (float[tokens, 512] y) {
            y = com.microsoft.PackedMultiHeadAttention<num_heads = 1, scale = 0.002>(x, x, x, , places, offsets)
        }"""
    )
    dims = {"tokens": Dimension(0, 200, 140), "batch": Dimension(1, 8, 4), "longest": Dimension(0, 130, 70)}
    executable = compile_graph(import_model(model, Interface(dims=dims)), TargetOptions(HOPPER, DType.FLOAT16))
    assert any(kernel.sequences for kernel in executable.kernels.values())
    x, offsets = np.random.default_rng(0).standard_normal((73, 512), np.float32), np.array([0, 3, 3, 73], np.int32)
    parts = [(np.exp(0.002 * each @ each.T), each) for each in np.split(x, offsets[1:-1])]
    expected = np.concatenate([weights / weights.sum(-1, keepdims=True) @ each for weights, each in parts])
    built = OnBestDevice(executable)
    with built.load() as loaded:
        found = loaded.run({"x": x, "places": np.zeros((3, 70), np.int32), "offsets": offsets})
    assert_close(found, {"y": expected}, "float16")


@pytest.mark.parametrize("arch", [HOPPER, AMPERE])
@pytest.mark.parametrize("depth", [320, 384, 512])
def test_the_scores_are_never_in_memory(arch, depth):
    def shapes(**options):
        graph = replace(operator(depth, ((4096, 4096),)), least_size=4096).graph()
        plan = lower(graph, find_target(arch), TargetOptions(arch, **options), Dump(None, "")).plan
        return [np.prod(each.shape) for each in plan.buffers]

    assert max(shapes()) == 2 * 4096 * depth
    assert max(shapes(disabled_passes=frozenset({"fuse_attention"}))) >= 2 * 4096 * 4096


def test_many_queries_take_the_widest_tile():
    tiles = operator(512, ((4096, 4096),)).tiles(arch=HOPPER)
    (group,) = (each for each in tiles.groups if each.program.kind == "attention")
    assert typical_variant(group, tiles).schedule.tile["column"] == 256


@pytest.mark.parametrize("stitch", ["graph", "persistent"])
@pytest.mark.parametrize("chip", CHIPS)
def test_a_head_is_fused_just_if_the_chip_has_a_tile_for_it(chip, stitch):
    target = find_target(f"cuda:{chip}")
    widest = (target.as_persistent() if stitch == "persistent" else target).widest_heads[DType.FLOAT16]
    assert widest == 512 or chip == "sm_75" or stitch == "persistent"
    for depth in {widest - 8, widest, widest + 1, 512} - {248, 256}:
        case = replace(attention(depth, depth, ((1, 200, 200),), LOWEST), least_size=1)
        assert is_fused(case, arch=target.name, precision=DType.FLOAT16, stitch=stitch) == (depth <= widest)


@pytest.mark.parametrize("stitch", ["graph", "persistent"])
def test_a_decoder_reads_its_cache_in_place(stitch):
    text = DECODER.text.replace("16]", "512]").replace("p = Softmax(s)", "t = Mul(s, scale)  p = Softmax(t)")
    case = Case(text, {"wk": (512, 512), "wv": (512, 512), "scale": number(512**-0.5)})
    dims = {"batch": Dimension(1, 2, 1), "seq": Dimension(1, 64, 1), "past": Dimension(0, 1024, 512)}
    graph = import_model(case.model(), Interface(dims=dims, state=STATE))
    built = OnBestDevice(compile_graph(graph, TargetOptions(HOPPER, DType.FLOAT16, stitch=stitch)))
    assert any(name.startswith("query_attention") for name in built.executable.kernels)
    with built.load() as model:
        check_sequence(case, model.run, [{"batch": 1, "seq": seq} for seq in (37, 1, 1)], "float16")


def test_operands_beyond_fp16_run_as_two_gemms():
    case = attention(512, 512, ((2, 20, 70),), LOWEST)
    text = case.text.replace("y = MatMul(q2, v)", "large = Add(v, offset)  y = MatMul(q2, large)")
    case = replace(case, text=text, weights=case.weights | {"offset": np.linspace(-1e30, 1e30, 512, dtype=np.float32)})
    assert not is_fused(case, arch=HOPPER, precision=DType.FLOAT16)
    case.check(build(case))


def test_few_tiles_of_queries_with_many_keys_run_as_two_gemms():
    assert not is_fused(operator(512, ((64, 4096),)), arch=HOPPER)
    assert is_fused(operator(256, ((64, 4096),)), arch=HOPPER)


def test_constant_keys_and_values_can_still_be_quantised():
    text = "(float[64, 512] x) => (float[64, 512] y) { s = MatMul(x, k)  p = Softmax(s)  y = MatMul(p, v) }"
    tiles = Case(text, {"k": (512, 128), "v": (128, 512)}).tiles(
        arch=HOPPER, precision=DType.FLOAT16, weight_format="int8"
    )
    assert sum(group.program.weight_format is not None for group in tiles.groups) == 2


@pytest.mark.parametrize(
    "rules",
    [
        {"precision": DType.FLOAT16, "tiling": (TilingRule("MatMul", TileRequest(m=128, n=128)),)},
        {"precision": DType.FLOAT32, "precision_rules": (PrecisionRule("y", DType.FLOAT16),)},
    ],
    ids=["tiling", "precision"],
)
def test_a_rule_for_one_of_its_gemms_keeps_them_apart(rules):
    case = attention(512, 512, ((2, 200, 200),), LOWEST)
    assert is_fused(case, arch=HOPPER, precision=DType.FLOAT16)
    assert not is_fused(case, arch=HOPPER, **rules)
