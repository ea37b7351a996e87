"""`build` warns of a slow kernel, and a sweep of operators, layouts and sizes has none but the known ones."""

import json
import os
import random
import re
from fnmatch import fnmatchcase

import numpy as np
import pytest

from buildsys.ir.dtypes import DType
from buildsys.passes.cliffs import time_launches
from buildsys.targets import find_target
from tests.cases import integers
from tests.compiler.sweep import cases
from tests.project.conftest import Project
from tests.steering.recipes import options_of
from tests.support import Case

CUDA = "cuda:sm_90a"
SETTINGS = {"cpu": {"arch": "cpu"}, "cuda": {"arch": CUDA, "precision": DType.FLOAT16}}
SWEEP = cases()
UNSPLIT = frozenset({"split_reductions"})
# What the compiler still warns of: patterns over the target and the case, a case that shows each, and why.
KNOWN = {
    "*/top_*": ("cuda/top_50_along_1/16384x4096", "sorting compares pairs and merges, where a radix select would not"),
    "*/least_*": ("cpu/least_50_along_1/4096x1000", "as for the largest"),
    "cpu/log_*_along_1/4194304x3": ("cpu/log_softmax_along_1/4194304x3", "a row of 3 leaves most of a vector empty"),
    "cuda/gram_along_1/200x70001": ("cuda/gram_along_1/200x70001", "TMA cannot load rows of an odd length"),
    "cuda/one_filter_channels_last/4x512x1x32000": (
        "cuda/one_filter_channels_last/4x512x1x32000",
        "a block that reduces one pixel's window shares no loads with its neighbours",
    ),
}


def timings(case, **options):
    return time_launches(case.tiles(**options), find_target(options["arch"]))


def warnings(case, **options):
    return [each.warning for each in timings(case, **options) if each.warning]


def sampled(operator):
    """Two of its sizes, or all of them under `WHOLE_SWEEP=1`."""
    names = [name for name in SWEEP if name.startswith(f"{operator}/")]
    return names if os.environ.get("WHOLE_SWEEP") else random.Random(operator).sample(names, min(2, len(names)))


@pytest.mark.parametrize("operator", dict.fromkeys(name.partition("/")[0] for name in SWEEP))
def test_the_sweep_has_no_cliff(operator):
    found = {
        f"{target}/{name}": warnings(SWEEP[name], **options)
        for name in sampled(operator)
        for target, options in SETTINGS.items()
    }
    assert not {name: each for name, each in found.items() if each and not any(fnmatchcase(name, x) for x in KNOWN)}


@pytest.mark.parametrize(
    "example", [pytest.param(name, marks=pytest.mark.xfail(reason=why, strict=True)) for name, why in KNOWN.values()]
)
def test_a_known_cliff_is_gone(example):
    target, _, name = example.partition("/")
    assert not warnings(SWEEP[name], **SETTINGS[target])


@pytest.mark.parametrize(
    ("target", "name", "grid"),
    [
        ("cuda", "mean_along_1/2x16777216", "2 blocks for 132 SMs"),
        ("cpu", "mean_along_1/2x16777216", "2 tasks for 8 cores"),
        ("cuda", "group_norm_32/2x128x512x512", "64 blocks for 132 SMs"),
        ("cuda", "group_norm_32_channels_last/2x128x512x512", "64 blocks for 132 SMs"),
        ("cuda", "gram_along_1/2x16777216", "split_k"),
    ],
)
def test_an_unsplit_reduction_is_warned_of(target, name, grid):
    assert not warnings(SWEEP[name], **SETTINGS[target])
    assert any(grid in each for each in warnings(SWEEP[name], **SETTINGS[target], disabled_passes=UNSPLIT))


def test_sampling_from_a_large_vocabulary_is_no_cliff_on_a_gpu():
    assert not warnings(SWEEP["top_50_along_1/32x151936"], **SETTINGS["cuda"])


@pytest.mark.parametrize("target", SETTINGS)
def test_a_step_of_decoding_with_narrow_weights_is_no_cliff(target):
    case = Case("(float[1, 2048] x) => (float[] y) { y = MatMul(x, w) }", {"w": (2048, 4096)})
    options = options_of(SETTINGS[target]["arch"], "precision: {default: fp16, weights: int4}")
    assert not warnings(case, **vars(options))


def test_two_blocks_do_not_reach_the_bandwidth_of_the_chip():
    (timing,) = timings(SWEEP["mean_along_1/2x16777216"], arch=CUDA, disabled_passes=UNSPLIT)
    assert timing.roofline == pytest.approx(2 * 4 * 2**24 / 2.9e6, rel=0.01)
    assert timing.microseconds > 20 * timing.roofline


def test_a_loss_that_is_short_or_a_small_share_of_the_run_is_passed_over():
    def beside_a_gemm(length, side):
        text = f"""(float[2, {length}] x, float[{side}, {side}] a) => (float[] y, float[] z) {{
            y = ReduceMean(x, last)  z = MatMul(a, a)
        }}"""
        return warnings(Case(text, {"last": integers(1)}), arch=CUDA, disabled_passes=UNSPLIT)

    assert beside_a_gemm(1 << 22, 8) and not beside_a_gemm(1 << 16, 8) and not beside_a_gemm(1 << 22, 8192)


def test_build_warns_once_for_a_kernel_and_explain_for_each_launch(tmp_path, cli):
    case = Case(
        """(float[2, 4194304] x) => (float[2, 4194304] y) {
             a = LpNormalization(x)  b = MatMul(w, a)  c = LpNormalization(b)  y = MatMul(w, c)
           }""",
        {"w": np.eye(2, dtype=np.float32)},
    )
    project = Project(tmp_path, case, "target: cpu\npasses: {split_reductions: false}")
    printed = cli("build", project.recipe, "-o", project.bundle)
    launches = json.loads(cli("explain", project.recipe, "--json"))["cpu"]
    slow = [each for each in launches if "2 tasks for 8 cores" in (each["warning"] or "")]
    assert len(slow) == 2 and all(each["microseconds"] > 2 * each["roofline"] for each in slow)
    assert printed.count("2 tasks for 8 cores") == 1 and f"warning: on cpu, {slow[0]['warning']}" in printed
    assert "'a' (LpNormalization)" in printed and "Its 2 launches" in printed and "split_reductions" in printed
    assert cli("explain", project.recipe).count("2 tasks for 8 cores") == 2


def test_advice_to_split_k_names_the_node_and_goes_beyond_the_present_split():
    case = Case("(float[64, 48001] x, float[48001, 64] w) => (float[64, 64] y) { y = MatMul(x, w) }")

    def advice(rule):
        tiling = options_of(CUDA, f"tiling: [{rule}]").tiling
        return " ".join(warnings(case, arch=CUDA, tiling=tiling))

    rule = re.search(r'{match: "y", split_k: (\d+)}', advice("{match: y, split_k: 8}"))
    assert int(rule[1]) > 8
    assert "split_k" not in advice(rule[0])
