"""The modules on cooperative matrices, as they ship. Lavapipe's are 8 x 8 x 8, in subgroups of 8."""

import math
import os
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.recipe.options import TilingRule
from buildsys.targets.vulkan.gemm import _HALF_TILES, VulkanGemm, _Cooperative
from buildsys.targets.vulkan.record import SHARED_BYTES
from fuzz.devices import vulkan_prefix
from tests.cuda.graphs import attention, convolution, dense
from tests.support import Built, Case
from tests.vulkan.test_vulkan_cases import build_validated

DENSE = dense(300, 131, 65, 0, 1, 129)


@pytest.fixture(autouse=True)
def subgroups_of_eight(on_a_device, monkeypatch):
    if vulkan_prefix() == Path("/usr") and not os.environ.get("BUILDSYS_TEST_GPU"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("cooperative matrices need `make lavapipe`")
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "256")


def check_without_fallbacks(case, **options):
    executable = build_validated(case, precision=DType.FLOAT16, **options).executable
    cooperative = {each.kernels for each in executable.modules if "cooperativeMatrix" in each.needs}
    modules = [
        each for each in executable.modules if "cooperativeMatrix" in each.needs or each.kernels not in cooperative
    ]
    assert cooperative
    case.check(Built(replace(executable, modules=tuple(modules))))


def prefer_tile(tile, monkeypatch):
    def cost(self, program, schedule, sizes):
        return 1e9 * ((schedule.tile["row"], schedule.tile["column"], schedule.options["cooperative_depth"]) != tile)

    monkeypatch.setattr(VulkanGemm, "cost", cost)


@pytest.mark.parametrize(
    ("case", "tile"),
    [
        (DENSE, (128, 128, 64)),  # too deep for 32 KiB, so its shallow module runs
        (DENSE, (16, 32, 256)),
        (dense(192, 131, 65, 1, 129), (96, 128, 64)),  # whole K tiles, so the last is loaded twice
        (convolution(24, (9, 7), 56, (3, 3), "pads = [1, 0, 1, 2]"), (64, 48, 128)),
    ],
)
def test_gemm(case, tile, monkeypatch):
    prefer_tile(tile, monkeypatch)
    check_without_fallbacks(case)


@pytest.mark.parametrize("tile", _HALF_TILES)
def test_subgroups_share_a_tile_evenly_on_every_device_that_the_runtime_takes(tile):
    shape = _Cooperative(*tile, stages=1)
    for each in {shape, replace(shape, depth=shape.depth // 2) if shape.shared_bytes > SHARED_BYTES else shape}:
        for subgroup, m, n in product((8, 16, 32, 64), (8, 16), (8, 16)):
            subgroups = each.threads // each.slices // subgroup
            height = math.gcd(math.ceil(subgroups / each.warps_n), each.rows // m)
            assert m * n > 8 * subgroup or each.columns // n % (subgroups // height) == 0


def test_gemm_with_gates_and_two_stages():
    text = (
        "(float[40, 72] x) => (float[40, 88] y) { a = MatMul(x, u)  b = MatMul(x, v)  s = Sigmoid(a)  y = Mul(s, b) }"
    )
    case, rules = Case(text, {"u": (72, 88), "v": (72, 88)}), (TilingRule("MatMul", TileRequest(k=16, buffers=2)),)
    assert case.tiles(arch="vulkan", precision=DType.FLOAT16, tiling=rules).groups[-1].program.gates == 2
    check_without_fallbacks(case, tiling=rules)


@pytest.mark.parametrize(("depth", "columns", "queries", "keys"), [(32, 32, 64, 32), (21, 40, 16, 64)])
def test_attention(depth, columns, queries, keys):
    case = attention(depth, columns, [(2, 70, 67), (1, 1, 1), (2, 9, 0)], guarded=queries == 64)
    assert np.isnan(case.expected(case.inputs(case.shapes[0]))["y"]).any() == (queries != 64)
    check_without_fallbacks(case, tiling=(TilingRule("y", TileRequest(m=queries, k=keys), section="attention"),))


def test_few_queries_can_take_128_keys_at_a_time():
    case = attention(32, 32, [(2, 20, 131), (1, 17, 5)])
    check_without_fallbacks(case, tiling=(TilingRule("y", TileRequest(k=128), section="attention"),))
