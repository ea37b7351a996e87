"""What the target chooses, what it refuses, and what it asks of nvcc."""

from dataclasses import replace

import numpy as np
import pytest

from buildsys.cache.jobs import run_jobs
from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.passes.execute.plan import lower_kernels
from buildsys.recipe.options import TilingRule
from buildsys.targets import find_target
from buildsys.targets.cuda.backend import CudaBackend
from buildsys.targets.cuda.chips import CHIPS
from tests.cases import CASES
from tests.cuda.devices import AMPERE, HOPPER
from tests.cuda.graphs import dense
from tests.support import Case

LAYER = CASES["attention_masked_by_the_lowest_float"]


def variants(case, arch=HOPPER, precision=DType.FLOAT16, **request):
    rules = (TilingRule("MatMul", TileRequest(**request)),) if request else ()
    return case.tiles(arch=arch, precision=precision, tiling=rules).groups[-1].variants


def test_few_rows_get_small_tiles_and_many_get_persistent_blocks():
    schedules = (variant.schedule for variant in variants(dense(3072, 768, 128, 16384)))
    first, *_, last = (each for each in schedules if "gemv" not in each.template)
    assert first.tile["column"] <= 64
    assert first.options["split"] > 1
    assert last.options["persistent"]


@pytest.mark.parametrize(
    ("arch", "precision", "templates"),
    [
        (HOPPER, DType.FLOAT16, {"warpgroup_gemm", "sliced_gemm", "warpgroup_attention"}),
        (AMPERE, DType.BFLOAT16, {"warp_gemm", "sliced_gemm", "warp_attention"}),
        (HOPPER, DType.FLOAT32, {"plain_gemm", "plain_attention"}),
    ],
)
def test_only_16_bit_floats_go_to_tensor_cores(arch, precision, templates):
    groups = LAYER.tiles(arch=arch, precision=precision).groups
    chosen = {variant.schedule.template for group in groups for variant in group.variants}
    assert chosen - {"gemv", "streaming_gemv", "query_attention"} <= templates | {"generic"}
    assert chosen & templates


def test_a_tiling_rule_is_honoured_in_every_variant():
    for variant in variants(dense(768, 768, 128, 4096), m=64, n=80, k=64, inner={"k": 16}, buffers=3):
        assert variant.schedule.tile == {"row": 64, "column": 80, "depth": 64}
        assert variant.schedule.options["stages"] == 3


@pytest.mark.parametrize(
    ("arch", "request_", "message"),
    [
        (HOPPER, {"m": 100}, "m is 100.*nearest legal value is 128"),
        (HOPPER, {"m": 256, "n": 256}, "more accumulators than"),
        (HOPPER, {"m": 128, "n": 128, "buffers": 9}, "9 buffers of 32768 bytes.*at most 7 fit"),
        (HOPPER, {"k": 64, "inner": {"k": 32}}, "the inner k is 32"),
        (AMPERE, {"m": 128, "n": 128, "k": 64, "buffers": 4}, "need 131072 bytes"),
    ],
)
def test_an_impossible_rule_is_refused_with_its_arithmetic(arch, request_, message):
    with pytest.raises(BuildError, match=message):
        variants(dense(768, 768, 4096), arch, **request_)


def test_a_rule_never_moves_a_gemm_off_the_tensor_cores():
    with pytest.raises(BuildError, match="m is 16"):
        variants(dense(768, 768, 4096), m=16)


def kernels_of(target, case):
    return list(lower_kernels(case.tiles(arch=target.name, precision=DType.FLOAT16), target).values())


@pytest.mark.parametrize("architecture", [each for each in CHIPS if each not in ("sm_80", "sm_90a")])
def test_nvcc_compiles_for(architecture):
    target = find_target(f"cuda:{architecture}")
    kernels = kernels_of(target, replace(LAYER, shapes=LAYER.shapes[:1]))
    modules = target.backend.compile(kernels, target.backend.render(kernels), None, run_jobs).modules
    assert {(module.data[:4], module.needs) for module in modules} == {(b"\x7fELF", (architecture,))}


HOARD = """uint32_t hoard[400], seed = thread;
_Pragma("unroll") for (int i = 0; i < 400; ++i) seed = hoard[i] = shuffle_xor(seed + i, 1);
_Pragma("unroll") for (int i = 0; i < 400; ++i) seed = shuffle_xor(seed + hoard[399 - i], 1);
barrier_arrive(seed);"""


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("Fetched fetched;", f"Fetched fetched; {HOARD}", "bytes spill stores"),
        ("  multiply_commit();", "  multiply_commit(); acc[0][0] += 1;", "is injected"),
    ],
    ids=["spill", "serialised wgmma"],
)
def test_a_slow_compilation_fails_the_build(old, new, message):
    target, rule = find_target(HOPPER), TilingRule("MatMul", TileRequest(m=64, n=64, k=64, buffers=2))
    tiles = dense(768, 128, 64).tiles(arch=HOPPER, precision=DType.FLOAT16, tiling=(rule,))
    kernels = list(lower_kernels(tiles, target).values())[-1:]
    sources = {name: text.replace(old, new) for name, text in target.backend.render(kernels).items()}
    with pytest.raises(BuildError, match=message):
        target.backend.compile(kernels, sources, None, run_jobs)


def test_a_tile_that_spills_gives_way_to_the_next(monkeypatch):
    def spilling(self, kernels):
        sources = render(self, kernels)
        hoarding = {f"{name}.cu" for name in first.kernels} & sources.keys()
        return sources | {
            name: sources[name].replace("Fetched fetched;", f"Fetched fetched; {HOARD}") for name in hoarding
        }

    case = Case("(float16[512, 256] x) => (float16[512, 256] y) { y = MatMul(x, w) }", {"w": np.eye(256, dtype="f2")})
    first, render = case.build(arch=HOPPER).executable, CudaBackend.render
    monkeypatch.setattr(CudaBackend, "render", spilling)
    second, third = (case.build(arch=HOPPER).executable for _ in range(2))
    assert len(second.refused) == 1 and not second.kernels.keys() & first.kernels.keys()
    assert second.modules == third.modules


def test_an_unknown_architecture_or_compiler_is_named():
    with pytest.raises(BuildError, match=r"no target 'cuda:sm_70'.*cuda:sm_90a"):
        find_target("cuda:sm_70")
    with pytest.raises(BuildError, match="'no-such-nvcc' was not found"):
        find_target(HOPPER).backend.toolchain("no-such-nvcc")
    with pytest.raises(BuildError, match="is not nvcc"):
        find_target(HOPPER).backend.toolchain("true")


def test_a_kernel_is_compiled_from_what_it_includes_and_no_other_kernel():
    sources = {
        "a.cu": '#include "link.cuh"\n#include <stdint.h>',
        "link.cuh": '#if 1\n  # include "common.cuh"\n#endif',
        "common.cuh": '#include "link.cuh"',
        "other.cuh": "",
    }
    compiled = CudaBackend("sm_90a").compile_traced(sources, lambda jobs: [set(job.files) for job in jobs])
    assert compiled == {"a.cubin": {"a.cu", "link.cuh", "common.cuh"}}


def test_rows_that_tma_cannot_load_are_copied_first():
    case = Case("(float16[n, 793] x) => (float16[n, 512] y) { y = MatMul(x, w) }", {"w": np.ones((793, 512), "e")})
    for rows, kinds in ((4096, ["generic", "contract"]), (64, ["contract"])):
        tiles = replace(case, shapes=({"n": rows},)).tiles(arch=HOPPER)
        assert [each.program.kind for each in tiles.groups] == kinds
