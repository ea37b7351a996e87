"""Every key that steers a target must change its kernels or its plan, and must not change the answer."""

from dataclasses import replace

import pytest

from buildsys.recipe.schema import TARGET_KEYS
from tests.cases import CASES, number
from tests.compiler.test_scatters import INTERMEDIATE
from tests.compiler.test_unrolling import MAPPING
from tests.cuda.test_float32 import layer
from tests.cuda.test_masks import attention
from tests.runtime.test_cuda_driver import Driver
from tests.steering.recipes import checked, rendered
from tests.support import Case

MATMUL = Case("(float[150, 128] x) => (float[150, 400] y) { y = MatMul(x, w) }", {"w": (128, 400)})
MAP = Case("(float[37, 500] x) => (float[37, 500] y) { e = Exp(x)  y = Add(e, x) }")
CONVOLUTION = Case(
    "(float[2, 32, 9, 70] x) => (float[2, 136, 9, 70] y) { y = Conv<pads = [1, 1, 1, 1]>(x, w) }",
    {"w": (136, 32, 3, 3)},
)
ATTENTION = Case(
    """(float[2, 140, 16] q, float[2, 16, 140] k, float[2, 140, 16] v) => (float[2, 140, 16] y) {
         s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)
       }"""
)
PADDED = replace(attention("padding", "added"), shapes=({"batch": 8, "seq": 512},))
TWINS = Case("(float[5, 64] a, float[5, 64] b) => (float[5, 64] y, float[5, 64] z) { y = Exp(a)  z = Exp(b) }")
FORK = Case(
    "(float[5, 64] a, float[9, 3] b) => (float[5, 64] y, float[9, 3] z) { y = MatMul(a, w)  z = Neg(b) }",
    {"w": (64, 64)},
)
CHAIN = Case(
    """(float[20, 32] x) => (float[20, 32] y) {
         a = MatMul(x, w)  b = Mul(a, two)  c = MatMul(b, w)  d = MatMul(c, w)  y = MatMul(d, w)
       }""",
    {"w": (32, 32), "two": number(2)},
)
GATED = Case(
    """(float[4096, 16] x) => (float[4096, 512] y) {
         p = MatMul(x, w)  up, gate = Split<axis = 1, num_outputs = 2>(p)  y = Mul(up, gate)
       }""",
    {"w": (16, 1024)},
)
LONG_ROW = Case("(float[1, 300000] x) => (float[1, 1] y) { y = ReduceSumSquare(x) }")
REPEATED = Case("(float[4, 64] x) => (float[4, 64] y) { a = Softmax(x)  b = Softmax(x)  y = Add(a, b) }")
SHARED_INPUT = Case(
    "(float[20, 32] x) => (float[20, 20] y) { a = MatMul(x, u)  b = MatMul(x, v)  y = Gemm<transB = 1>(a, b) }",
    {"u": (32, 16), "v": (32, 16)},
)


def tiling(case, rule, first, second, **exceptions):
    """`exceptions` has the two values for the families that cannot take the usual ones."""

    def settings(family):
        return [f"tiling: [{{match: y, {rule.replace('?', str(v))}}}]" for v in exceptions.get(family, (first, second))]

    return case, settings


def switch(case, second, first=""):
    return case, lambda family: (first, second)


KEYS = {
    "tiling.vec": tiling(MAP, "vec: ?", [2, 128], [4, 256]),
    "tiling.cube.m": tiling(MATMUL, "cube: {m: ?}", 64, 128),
    "tiling.cube.n": tiling(MATMUL, "cube: {n: ?}", 64, 128),
    "tiling.cube.k": tiling(MATMUL, "cube: {k: ?}", 64, 128, vulkan=(16, 64)),
    "tiling.cube.split_k": tiling(MATMUL, "cube: {split_k: ?}", 1, 3),
    "tiling.split_k": tiling(MATMUL, "split_k: ?", 1, 2),
    "tiling.buffers": tiling(MATMUL, "buffers: ?", 1, 2),
    "tiling.l1_reuse": tiling(MATMUL, "cube: {m: 64, n: 64}, l1_reuse: ?", 1, 3),
    "tiling.conv.m": tiling(CONVOLUTION, "conv: {m: ?}", 64, 128),
    "tiling.conv.n": tiling(CONVOLUTION, "conv: {n: ?}", 64, 128),
    "tiling.conv.k": tiling(CONVOLUTION, "conv: {k: ?}", 32, 64),
    "tiling.conv.split_k": tiling(CONVOLUTION, "conv: {split_k: ?}", 1, 3),
    "tiling.conv.algorithm": tiling(CONVOLUTION, "conv: {algorithm: ?}", "implicit", "winograd"),
    "tiling.attention.queries": tiling(ATTENTION, "attention: {queries: ?}", 64, 128, vulkan=(32, 8)),
    "tiling.attention.keys": tiling(ATTENTION, "attention: {keys: ?}", 128, 64, vulkan=(16, 64)),
    "fusion.depth": switch(MAP, "fusion: {depth: false}"),
    "fusion.breadth": switch(TWINS, "fusion: {breadth: true}", "fusion: {breadth: false}"),
    "fusion.rules.depth": switch(MAP, "fusion: {rules: [{match: Exp, depth: false}]}"),
    "fusion.rules.breadth": switch(TWINS, "fusion: {rules: [{match: z, breadth: false}]}"),
    "fusion.boundaries": switch(MAP, "fusion: {boundaries: [e]}"),
    "precision.default": switch(CHAIN, "precision: {default: fp16}", "precision: fp32"),
    "precision.rules.precision": switch(
        CHAIN, "precision: {default: fp16, rules: [{match: c, precision: fp32}]}", "precision: fp16"
    ),
    "stitch.mode": switch(CHAIN, "stitch: {mode: persistent}"),
    "stitch.depth": switch(MAPPING, "stitch: {depth: 4}", "stitch: {depth: 0}"),
    "stitch.workspace": switch(MAPPING, "stitch: {workspace: 8KiB}"),
    "passes.common_subexpressions": switch(REPEATED, "passes: {common_subexpressions: false}"),
    "passes.fold_scales": switch(CHAIN, "passes: {fold_scales: false}"),
    "passes.merge_contractions": switch(SHARED_INPUT, "passes: {merge_contractions: false}"),
    "passes.split_gated": switch(GATED, "passes: {split_gated: false}"),
    "passes.interleave_gated": switch(GATED, "precision: fp16\npasses: {interleave_gated: false}", "precision: fp16"),
    "passes.split_operands": switch(layer(), "precision: fp32\npasses: {split_operands: false}", "precision: fp32"),
    "passes.scatter_in_place": switch(INTERMEDIATE, "passes: {scatter_in_place: false}"),
    "passes.fuse_attention": switch(ATTENTION, "passes: {fuse_attention: false}"),
    "passes.find_key_ranges": switch(PADDED, "passes: {find_key_ranges: false}"),
    "passes.choose_layouts": switch(CASES["residual_network"], "passes: {choose_layouts: false}"),
    "passes.split_reductions": switch(LONG_ROW, "passes: {split_reductions: false}"),
    "passes.reuse_memory": switch(CHAIN, "passes: {reuse_memory: false}"),
    "passes.parallel_branches": switch(FORK, "passes: {parallel_branches: false}"),
}
WITHOUT = {
    "passes.scatter_in_place": ("ascend:a2",),
    "passes.fuse_attention": ("ascend:a2",),
    "passes.split_reductions": ("ascend:a2",),
    "passes.split_operands": ("cpu", "vulkan", "ascend:a2"),
    "passes.interleave_gated": ("cpu", "ascend:a2"),
    "passes.find_key_ranges": ("vulkan", "ascend:a2"),
}


def paths(schema, prefix):
    if "properties" in schema:
        return {path for key, each in schema["properties"].items() for path in paths(each, f"{prefix}.{key}")}
    inner = [*schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else [])]
    return {path for each in inner for path in paths(each, prefix)} - {prefix} or {prefix}


# `compiler` changes no source. The others are in tests/compiler/ and tests/cuda/.
ELSEWHERE = {
    "compiler",
    "passes.pack_tokens",
    "passes.chain_launches",
    "passes.post_results",
    "precision.weights",
    "precision.kv_cache",
    "precision.cosine",
    "precision.agreement",
    "passes.keep_quantised_weights",
}


def test_every_key_of_the_schema_is_walked():
    found = {path for key, each in TARGET_KEYS.items() for path in paths(each.kind.json_schema(), key)}
    assert {path for path in found if not path.endswith(".match")} - ELSEWHERE == KEYS.keys()


@pytest.mark.parametrize("key", KEYS)
def test_a_key_changes_the_kernels_or_the_plan_and_keeps_the_answer(key, arch):
    if arch in WITHOUT.get(key, ()):
        pytest.skip("this target has no such pass to switch off")
    case, settings = KEYS[key]
    first, second = settings(arch.partition(":")[0])
    if key == "stitch.mode" and arch in ("vulkan", "ascend:a2"):
        assert rendered(case, arch, first) == rendered(case, arch, second)  # They build a graph instead.
        second = "stitch: {mode: off}"
    else:
        assert rendered(case, arch, first) != rendered(case, arch, second)
    checked(case, arch, second)


@pytest.mark.parametrize(("mode", "captures"), [("graph", 1), ("off", 0)])
def test_the_stitch_mode_decides_whether_a_run_is_a_cuda_graph(mode, captures, tmp_path):
    """These two modes have the same kernels and plan, so the difference shows only in the calls to the driver."""
    driver = Driver(tmp_path, checked(FORK, "cuda:sm_90a", f"stitch: {{mode: {mode}}}"))
    with driver.load() as model:
        model.run(FORK.inputs({}))
    assert driver.take("captures") == captures


@pytest.mark.parametrize("algorithm", ["im2col", "direct", "winograd"])
def test_an_algorithm_keeps_the_answer_at_any_image_size(algorithm):
    case = Case(
        """(float[1, 3, h, w] x) => (float[1, 8, p, q] y) {
             a = Conv<pads = [2, 1, 0, 1]>(x, f, b)  r = Relu(a)  c = Conv(r, g)  y = Conv<strides = [2, 2]>(c, e)
           }""",
        {"f": (16, 3, 3, 3), "b": (16,), "g": (9, 16, 3, 3), "e": (8, 9, 3, 3)},
        ({"h": 12, "w": 9}, {"h": 5, "w": 6}),
    )
    settings = f"tiling: [{{match: Conv, conv: {{algorithm: {algorithm}}}}}]"
    assert rendered(case, "cpu", settings) != rendered(case, "cpu")
    checked(case, "cpu", settings)
