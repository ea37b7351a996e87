"""Each template, in each of its configurations, at sizes around its tile."""

import re
from dataclasses import replace

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import evaluate, symbols
from buildsys.ir.target import TileRequest
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower_to_tiles
from buildsys.passes.tile.schedule import candidate_schedules
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target
from tests.cases import CASES
from tests.cuda.devices import AMPERE, HOPPER, TURING, build, source_of
from tests.cuda.graphs import attention, convolution, dense
from tests.support import Case

LOWEST = -3.4028235e38


@pytest.mark.parametrize("precision", [DType.FLOAT32, DType.FLOAT16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_common_cases(name, precision):
    CASES[name].check(build(CASES[name], precision))


@pytest.mark.parametrize(
    ("depth", "columns", "tile", "options"),
    [
        (200, 96, TileRequest(m=64, n=48, buffers=2), {"split": 1, "persistent": 0}),
        (72, 41, TileRequest(m=64, n=16, k=16, buffers=1), {"split": 1, "persistent": 0}),
        (520, 160, TileRequest(m=128, n=64, k=128), {"split": 1, "persistent": 0}),
        (448, 96, TileRequest(m=64, n=64), {"split": 3}),
        (1024, 50, TileRequest(m=128, n=32, k=32, buffers=3), {"split": 8}),
        (136, 192, TileRequest(m=128, n=128, buffers=2), {"alternate": 1, "multicast": 2}),
        (136, 200, TileRequest(m=256, n=64), {"persistent": 1, "alternate": 0, "multicast": 2}),
        (67, 64, TileRequest(m=64, n=64), {"alternate": 1}),
        (136, 320, TileRequest(m=128, n=128), {"alternate": 1, "multicast": 2, "posts": 1}),
        (72, 224, TileRequest(m=128, n=192), {"alternate": 0, "posts": 1}),
    ],
)
def test_warpgroup_gemm(depth, columns, tile, options):
    case = dense(depth, columns, 65, 0, 1, 63, 64, 127, 129, 257, narrow="posts" in options)
    case.check(build(case, DType.FLOAT16, "warpgroup_gemm", tile, **options))


@pytest.mark.parametrize("split", [1, 3])
def test_a_tile_may_have_fewer_rows_than_a_wgmma(split):
    case = dense(384, 2740, 5, 33)
    built = build(case, DType.FLOAT16, "warpgroup_gemm", row=32, column=128, split=split)
    assert "tma_stream(" in source_of(built, "warpgroup_gemm")
    case.check(built)


def test_weights_that_overfill_l2_are_taken_in_bands():
    def order(columns):
        (group,) = lower_to_tiles(dense(4096, columns, 256).graph(), target, options, Dump(None, "")).groups[-1:]
        (schedule, *_) = candidate_schedules(group.program, target, TileRequest(m=128, n=128))
        grid, sizes = (
            target.template(schedule.template).lower(group.program, schedule, "k").record.grid,
            {group.program.sizes[0]: 256},
        )
        (task,) = (each for each in symbols(grid.row) if each.name == "task")
        return [evaluate(grid.row, sizes | {task: n}) for n in (15, 16, 32)]

    target, options = find_target(HOPPER), TargetOptions(HOPPER, DType.FLOAT16)
    assert order(3072) == [0, 0, 128]
    assert order(3200) == [0, 128, 0]


@pytest.mark.parametrize(
    "options", [{"alternate": 1, "posts": 1}, {"alternate": 1, "multicast": 2}, {"alternate": 0, "posts": 1}], ids=str
)
def test_a_persistent_block_takes_tile_after_tile(options):
    """With 132 blocks, these rows give some of them three tiles and others two."""
    case = dense(72, 64, 128 * 270 + 1, narrow="posts" in options)
    case.check(
        build(case, DType.FLOAT16, "warpgroup_gemm", TileRequest(m=128, n=64, buffers=3), persistent=1, **options)
    )


@pytest.mark.parametrize(("columns", "buffers", "keeps"), [(128, 4, True), (128, 3, False), (320, 4, False)])
def test_a_block_keeps_weights_that_would_come_again(columns, buffers, keeps):
    """There are two steps to a tile, and some blocks have three tiles."""
    case = dense(72, columns, 64 * 270 * 64 // columns + 1)
    built = build(case, DType.FLOAT16, "warpgroup_gemm", TileRequest(m=64, n=64, k=64, buffers=buffers), persistent=1)
    assert keeps == bool(re.search("KEEPS_WEIGHTS = (true|1)", source_of(built, "warpgroup_gemm")))
    case.check(built)


@pytest.mark.parametrize(
    ("case", "copy"),
    [
        (convolution(64, (9, 7), 32, (3, 3), "pads = [1, 1, 1, 1]"), "tma_load_im2col"),
        (
            convolution(24, (11, 12), 40, (3, 2), "strides = [2, 3], dilations = [2, 1], pads = [2, 0, 1, 1]"),
            "tma_load_im2col",
        ),
        (convolution(16, (70,), 16, (5,), "pads = [4, 0]"), "tma_load_im2col"),
        (convolution(8, (4, 5, 6), 16, (2, 3, 3), "pads = [0, 1, 1, 0, 1, 1]"), "tma_load_im2col"),
        (convolution(3, (23, 21), 32, (7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]"), "tma_load_im2col"),
        (convolution(1, (9, 14), 16, (3, 3), "pads = [1, 1, 1, 1]"), "tma_load_im2col"),
        (convolution(3, (72, 64), 32, (8, 8), "strides = [8, 8]"), "tma_load"),
        (convolution(8, (40, 9), 16, (10, 3), "strides = [9, 1]"), "fill_left"),
        (convolution(96, (9, 7), 64, (3, 3), "pads = [1, 1, 1, 1]", groups=2), "tma_load_im2col"),
        (convolution(128, (9, 7), 96, (3, 3), "strides = [2, 1]", groups=16), "tma_load_im2col"),
        (
            convolution(
                16,
                ("height", "width"),
                16,
                (3, 3),
                "strides = [2, 2], pads = [1, 1, 1, 1]",
                ({"batch": 2, "height": 9, "width": 12}, {"batch": 1, "height": 1, "width": 2}),
            ),
            "left",
        ),
    ],
    ids=["plain", "strided", "line", "volume", "stem", "grey", "patches", "far", "groups", "merged groups", "any size"],
)
def test_convolution(case, copy):
    built = build(case, template="warpgroup_gemm")
    assert copy in source_of(built, "warpgroup_gemm")
    case.check(built)


SHAPES = ((2, 65, 65), (1, 1, 1), (2, 3, 63), (1, 129, 64), (3, 17, 193), (1, 0, 5))


@pytest.mark.parametrize(
    ("depth", "columns", "tile", "teams", "masked", "guarded"),
    [
        (64, 64, TileRequest(m=64, k=64), 1, LOWEST, False),
        (64, 64, TileRequest(m=64, k=32, buffers=1), 3, float("-inf"), True),
        (32, 32, TileRequest(m=128, k=48, buffers=3), 1, None, False),
        (128, 128, TileRequest(m=128, k=64, buffers=1), 1, float("-inf"), False),
        (80, 40, TileRequest(m=64, k=64), 2, None, True),
        (21, 150, TileRequest(m=64, k=32), 2, LOWEST, True),
    ],
)
def test_warpgroup_attention(depth, columns, tile, teams, masked, guarded):
    case = attention(depth, columns, SHAPES, masked, guarded)
    case.check(build(case, DType.FLOAT16, "warpgroup_attention", tile, teams=teams))


@pytest.mark.parametrize(
    ("depth", "shapes", "tile", "masked"),
    [
        (64, ((2, 129, 193), (1, 1, 1), (1, 65, 64), (1, 0, 5)), TileRequest(m=128, k=64, buffers=2), LOWEST),
        (16, ((135, 65, 70),), TileRequest(m=128, k=32, buffers=3), None),
        (128, ((1, 131, 80),), TileRequest(m=128, k=80), float("-inf")),
    ],
    ids=["masked", "tile after tile", "one step"],
)
def test_streaming_attention(depth, shapes, tile, masked):
    case = attention(depth, depth, shapes, masked, narrow=True)
    case.check(build(case, DType.FLOAT16, "warpgroup_attention", tile, persistent=1))


@pytest.mark.parametrize(
    ("precision", "depth", "tile"),
    [
        (DType.FLOAT16, 1100, {"row": 1, "column": 8, "depth": 512}),
        (DType.FLOAT16, 37, {"row": 2, "column": 2, "depth": 256}),
        (DType.FLOAT32, 1100, {"row": 4, "column": 8, "depth": 512}),
    ],
)
def test_gemv(precision, depth, tile):
    case = dense(depth, 43, 1, 0, 3, 5)
    case.check(build(case, precision, "gemv", **tile))


@pytest.mark.parametrize(
    ("case", "template", "tile", "is_copied"),
    [
        (dense(200, 136, 129, 0, 1, 127), "warp_gemm", TileRequest(m=128, n=128, k=32), True),
        (dense(67, 41, 33, 31), "warp_gemm", TileRequest(m=32, n=32, k=64, buffers=2), False),
        (convolution(16, (9, 7), 32, (3, 3), "pads = [1, 1, 1, 1]"), "warp_gemm", TileRequest(m=64), True),
        (convolution(3, (13, 11), 32, (7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]"), "warp_gemm", None, True),
        (attention(64, 64, SHAPES[:3], LOWEST), "warp_attention", TileRequest(m=64, k=32), True),
        (attention(21, 40, SHAPES[:3], None), "warp_attention", TileRequest(m=128, k=48, buffers=1), False),
    ],
    ids=["gemm", "odd gemm", "convolution", "stem", "attention", "odd attention"],
)
def test_templates_for_chips_without_warpgroups(case, template, tile, is_copied):
    built = build(case, DType.FLOAT16, template, tile, AMPERE)
    assert is_copied == (re.search("(left|key)_hook", source_of(built, template)) is None)
    case.check(built)


@pytest.mark.parametrize(("arch", "rows", "slices"), [(AMPERE, 64, 2), (TURING, 32, 4)])
def test_warps_slice_the_k_of_a_small_tile(arch, rows, slices):
    case = dense(520, 72, 65, 1)
    case.check(build(case, DType.FLOAT16, "warp_gemm", TileRequest(m=rows, n=rows), arch, slices=slices))


@pytest.mark.parametrize("precision", [DType.FLOAT16, DType.BFLOAT16], ids=str)
def test_turing_runs_attention_in_either_16_bit_type(precision):
    case = attention(64, 64, SHAPES[:3], LOWEST)
    case.check(build(case, precision, arch=TURING))


@pytest.mark.parametrize(("head", "stitch"), [(256, "graph"), (128, "persistent")])
def test_wide_heads_fit_in_turings_shared_memory(head, stitch):
    case = replace(attention(head, head, [(5, 70, 300), (5, 5, 17)], LOWEST), least_size=5)
    built = case.build(arch=TURING, precision=DType.FLOAT16, stitch=stitch)
    case.check(built)


@pytest.mark.parametrize("tile", [TileRequest(m=16, n=64), TileRequest(m=128, n=128)], ids=["small", "large"])
def test_plain_gemm(tile):
    case = dense(37, 131, 17, 0, 1, 15, 16, 127, 129)
    case.check(build(case, DType.FLOAT32, "plain_gemm", tile))


@pytest.mark.parametrize(("masked", "guarded"), [(LOWEST, False), (float("-inf"), True), (float("-inf"), False)])
def test_plain_attention(masked, guarded):
    case = attention(21, 70, SHAPES, masked, guarded)
    case.check(build(case, DType.FLOAT32, "plain_attention"))


@pytest.mark.parametrize(
    ("case", "template"),
    [(dense(136, 96, 70), "warpgroup_gemm"), (attention(64, 64, SHAPES[:1]), "warpgroup_attention")],
)
def test_bfloat16(case, template):
    built = build(case, DType.BFLOAT16, template)
    assert "typedef BFloat Operand" in source_of(built, template)
    case.check(built)


@pytest.mark.parametrize(
    ("arch", "template", "rows", "persistent"),
    [
        (HOPPER, "warpgroup_attention", 64, 0),
        (HOPPER, "warpgroup_attention", 128, 1),
        (AMPERE, "warp_attention", 64, 0),
    ],
)
def test_a_causal_mask_skips_the_keys_that_it_hides(arch, template, rows, persistent):
    text = """(float16[1, 2, rows, 32] q, float16[1, 1, keys, 32] k, float16[1, 1, keys, 32] v)
        => (float16[1, 2, rows, 32] y) {
        y = Attention<is_causal = 1>(q, k, v)
    }"""
    shapes = tuple({"rows": rows, "keys": keys} for rows, keys in ((131, 131), (1, 1), (64, 200), (150, 33)))
    case = Case(text, {}, shapes, opset=23)
    built = build(case, DType.FLOAT16, template, TileRequest(m=rows, k=32), arch, persistent=persistent)
    assert re.search(r"return \(lesser\(.*row \+ 1", source_of(built, template))
    case.check(built)


@pytest.mark.parametrize(("offset", "skips"), [(0, True), (1, False)])
def test_a_mask_of_the_lowest_float_skips_keys_only_if_every_row_sees_one(offset, skips):
    """The mask is built as transformers does, with a test for packed sequences that always holds."""
    text = """(float[1, seq, 32] q, float[1, 32, seq] k, float[1, seq, 32] v) => (float[1, seq, 32] y) {
        shape = Shape(q)  length = Gather(shape, one)  at = Range(zero, length, one)
        earlier = Sub(at, one)  clamped = Max(earlier, zero)  first = Equal(at, zero)
        before = Where(first, minus, clamped)  step = Sub(at, before)  follows = Equal(step, one)
        jumps = Not(follows)  counted = Cast<to = 7>(jumps)  sequence = CumSum(counted, zero)
        own = Unsqueeze(sequence, last)  same = Equal(own, sequence)
        rows = Unsqueeze(at, last)  shifted = Add(at, offset)  causal = LessOrEqual(shifted, rows)
        seen = And(causal, same)  mask = Where(seen, nothing, lowest)
        scores = MatMul(q, k)  scaled = Mul(scores, scale)  masked = Add(scaled, mask)
        weights = Softmax(masked)  y = MatMul(weights, v)
    }"""
    whole = {k: np.array(n) for k, n in {"zero": 0, "one": 1, "minus": -1, "last": [1], "offset": offset}.items()}
    real = {name: np.array(n, np.float32) for name, n in {"nothing": 0, "lowest": LOWEST, "scale": 0.2}.items()}
    case = Case(text, whole | real, ({"seq": 131}, {"seq": 1}))
    built = build(case, DType.FLOAT16, "warpgroup_attention", TileRequest(m=64, k=32))
    assert not any("sequence" in each.nodes for each in built.executable.plan.launches)
    assert skips == bool(re.search(r"return \(.*row \+ 1", source_of(built, "warpgroup_attention")))
    case.check(built)


@pytest.mark.parametrize(
    ("depth", "columns", "options"),
    [(256, 48, {"row": 16, "column": 16, "warps": 8}), (100, 41, {"row": 32, "column": 32, "warps": 4})],
)
def test_sliced_gemm(depth, columns, options):
    case = dense(depth, columns, 17, 0, 1, 16, 33)
    case.check(build(case, DType.FLOAT16, "sliced_gemm", **options))
