"""The emulator is worth only the faults that it catches, so each of these is planted in a kernel that works."""

from dataclasses import replace
from functools import cache

import buildsys_runtime
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from tests.cuda.devices import AMPERE, build
from tests.cuda.graphs import attention, dense
from tests.support import Built

GEMM = dense(328, 96, 70)
ATTENTION = attention(64, 64, ((2, 20, 150),))


@cache
def working(name):
    return {
        "gemm": lambda: build(GEMM, DType.FLOAT16, "warpgroup_gemm", TileRequest(m=64, n=48, k=64, buffers=2), split=1),
        "warp gemm": lambda: build(GEMM, DType.FLOAT16, "warp_gemm", TileRequest(m=64, n=64), AMPERE),
        "attention": lambda: build(ATTENTION, DType.FLOAT16, "warpgroup_attention", TileRequest(m=64, k=32), teams=1),
    }[name]().executable


WRONG = (AssertionError, "Not equal to tolerance")
FAULTS = {
    "no wait for the operands": (
        "gemm",
        "barrier_wait(full_barrier(pipeline.stage), pipeline.phase);",
        "",
        Exception,
        "barrier|copy",
    ),
    "no wait for the wgmmas": ("gemm", "if (REFILLS) multiply_wait<(STAGES > 1)>();", "", *WRONG),
    "a stage never handed back": (
        "gemm",
        "barrier_arrive(empty_barrier(stage))",
        "{}",
        buildsys_runtime.Error,
        "deadlock",
    ),
    "the wrong swizzle": ("gemm", "describe<SPAN>(right", "describe<64>(right", *WRONG),
    "no fence": ("gemm", "multiply_begin();", "", buildsys_runtime.Error, "no fence"),
    "no wait for earlier kernels": (
        "gemm",
        "wait_for_earlier_kernels();",
        "",
        buildsys_runtime.Error,
        "before waiting",
    ),
    "a wild store": ("gemm", "at.batch, at.row,", "at.batch, at.row + 9000,", buildsys_runtime.Error, "out of bounds"),
    "a copy that is not waited for": ("warp gemm", "copy_wait<STAGES - 2>()", "copy_wait<STAGES - 1>()", *WRONG),
    "no barrier after the copies": ("warp gemm", ", sync_block();", ";", *WRONG),
    "values not waited for": ("attention", "barrier_wait(value_full(stage), phase);", "", Exception, "barrier|copy"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails(fault):
    name, old, new, error, message = FAULTS[fault]
    executable = working(name)
    sources = {
        file: text.replace(old, new) if file.startswith("warp") else text for file, text in executable.sources.items()
    }
    assert sources != executable.sources
    with pytest.raises(error, match=message):
        (ATTENTION if name == "attention" else GEMM).check(Built(replace(executable, sources=sources)))


@pytest.mark.parametrize("name", ["gemm", "warp gemm", "attention"])
def test_without_the_fault_it_passes(name):
    (ATTENTION if name == "attention" else GEMM).check(Built(working(name)))
