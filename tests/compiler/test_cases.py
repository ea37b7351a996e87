"""The shared table on the CPU, at every instruction set that this machine has."""

import re
from dataclasses import replace
from pathlib import Path

import buildsys_runtime
import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.recipe.options import OPTIONAL_PASSES, Fusion
from tests.cases import CASES
from tests.support import Case


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    case = CASES[name]
    built = case.build(every_level=True)
    assert case.launches in (None, len(built.executable.plan.launches))
    for level in ("avx512", "avx2", "baseline"):
        case.check(built, cpu_level=level, threads=2)


@pytest.mark.parametrize("precision", [DType.FLOAT16, DType.BFLOAT16])
@pytest.mark.parametrize("name", ["spelled_out_norm_of_large_values", "attention_masked_by_the_lowest_float"])
def test_narrow_storage_keeps_the_range_of_squares_and_masks(name, precision):
    # With no bias before it, the norm's input would be of unknown scale, and so stay in float32.
    case = CASES[name]
    case = replace(
        case, text=case.text.replace("MatMul(x, w) ", "Gemm(x, w, offset) "), weights=case.weights | {"offset": (64,)}
    )
    for fusion in (Fusion(), Fusion(depth=False)) if precision is DType.FLOAT16 else (Fusion(),):
        built = case.build(
            precision=precision, fusion=fusion, disabled_passes=frozenset(() if fusion.depth else OPTIONAL_PASSES)
        )
        assert any(buffer.dtype is precision for buffer in built.executable.plan.buffers)
        for level in ("avx2", "baseline"):
            case.check(built, cpu_level=level)


@pytest.mark.parametrize("name", ["residual_network", "attention_masked_by_infinity"])
def test_no_optional_pass_and_no_fusion_is_needed_for_the_answer(name):
    case = CASES[name]
    built = case.build(fusion=Fusion(depth=False), disabled_passes=frozenset(OPTIONAL_PASSES))
    assert len(built.executable.plan.launches) > case.launches
    case.check(built)


def test_a_system_compiler_will_do():
    case = CASES["attention_masked_by_infinity"]
    built = case.build(compiler="cc")
    assert "ziglang" not in built.executable.toolchain
    case.check(built)


@pytest.mark.parametrize(("channels", "is_winograd"), [(8, False), (64, True)])
def test_the_cost_model_takes_winograds_algorithm_for_wide_convolutions(channels, is_winograd):
    case = Case(
        f"(float[1, {channels}, h, 9] x) => (float[1, {channels}, h, 9] y) {{ y = Conv<pads = [1, 1, 1, 1]>(x, f) }}",
        {"f": (channels, channels, 3, 3)},
        ({"h": 16}, {"h": 3}),
    )
    (product,) = (group.program for group in case.tiles().groups if group.program.kind == "contract")
    assert product.extent("batch") == (16 if is_winograd else 1)
    case.check(case.build())


def test_a_large_tables_unused_rows_are_not_resident():
    table = np.arange(6 << 20, dtype=np.float32).reshape(-1, 256)
    case = Case("(int64[2] ids) => (float[2, 256] y) { y = Gather(table, ids) }", {"table": table}, integers_below=9000)
    built = case.build()

    def resident():
        return int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10

    built.load().close()  # The first load brings in libraries.
    before = resident()
    with built.load() as model:
        model.run({"ids": np.array([5, 20000])})
        assert resident() - before < table.nbytes // 4
    case.check(built)
    with buildsys_runtime.load(built.path.read_bytes()) as model:  # This copy has no file to come back from.
        np.testing.assert_array_equal(model.run({"ids": np.array([5, 20000])})["y"], table[[5, 20000]])
