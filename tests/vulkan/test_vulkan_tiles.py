"""The portable GEMM and attention, in each way that Vulkan's tiles lay out their threads and shared memory."""

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.passes.tile.schedule import candidate_schedules
from buildsys.recipe.options import TilingRule
from buildsys.targets import find_target
from tests.compiler.test_non_finite import check_attention
from tests.cuda.graphs import attention, dense
from tests.vulkan.test_vulkan_cases import build_validated

DENSE = dense(75, 131, 65, 0, 1, 127, 129)
SHAPES = [(2, 70, 67), (1, 1, 1), (2, 9, 0), (1, 33, 129)]
GEMM_TILES = [
    TileRequest(m=64, n=64, k=16, buffers=3),
    TileRequest(m=128, n=64),
    TileRequest(m=64, n=64, k=64),
    TileRequest(m=128, n=128, k=16, buffers=2),  # fills shared memory, and so has no padding
]


@pytest.mark.parametrize(("tile", "precision"), list(zip(GEMM_TILES, [DType.FLOAT32, DType.FLOAT16] * 2, strict=True)))
def test_gemm(tile, precision):
    DENSE.check(build_validated(DENSE, precision=precision, tiling=(TilingRule("product", tile),)))


@pytest.mark.parametrize("tile", [TileRequest(m=96, n=128), TileRequest(m=64, n=48), TileRequest(m=32, n=96)])
def test_gemm_with_sides_that_are_no_powers_of_two(tile):
    DENSE.check(build_validated(DENSE, precision=DType.FLOAT16, tiling=(TilingRule("product", tile),)))


@pytest.mark.parametrize(
    ("depth", "columns", "queries", "keys"),
    [(21, 70, 64, 32), (64, 64, 32, 32), (32, 24, 64, 64), (16, 6, 8, 64), (40, 40, 8, 8), (250, 250, 32, 32)],
)
def test_attention(depth, columns, queries, keys):
    case = attention(depth, columns, SHAPES)
    built = build_validated(case, tiling=(TilingRule("y", TileRequest(m=queries, k=keys), section="attention"),))
    assert "attention" in built.templates
    case.check(built)


def test_a_row_that_is_masked_altogether_is_nan():
    case = attention(16, 16, SHAPES[:1], guarded=False)
    assert np.isnan(case.expected(case.inputs(case.shapes[0]))["y"]).any()
    case.check(build_validated(case))


def test_attention_does_not_weigh_padded_keys():
    check_attention(20, build_validated)


@pytest.mark.parametrize(("head", "side"), [(64, 32), (128, 16), (256, 8)])
def test_the_tiles_in_lock_files_of_release_0_1_0_are_candidates(head, side):
    groups = attention(head, head, SHAPES).tiles(arch="vulkan").groups
    (program,) = (each.program for each in groups if each.program.kind == "attention")
    candidates = map(str, candidate_schedules(program, find_target("vulkan"), TileRequest()))
    assert f"attention row={side} key={side} column={head}" in candidates
