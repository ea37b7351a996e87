"""The shared table, run for real on lavapipe."""

import subprocess

import numpy as np
import pytest

from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import TargetOptions
from fuzz.devices import vulkan_prefix
from tests.cases import CASES
from tests.compiler import test_functions
from tests.frontend.test_control_flow import EXAMPLES
from tests.support import Built, Case


def build_validated(case, **options):
    built = case.build(arch="vulkan", **options)
    for module in built.executable.modules:
        command = [vulkan_prefix() / "bin/spirv-val", "--target-env", "vulkan1.3", "--scalar-block-layout", "-"]
        result = subprocess.run(command, input=module.data, capture_output=True)
        # A validator older than the extension cannot judge a module that uses it.
        too_old = "cooperativeMatrix" in module.needs and b"6022" in result.stdout + result.stderr
        assert result.returncode == 0 or too_old, (module.file, result.stdout, result.stderr)
    return built


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(name):
    CASES[name].check(build_validated(CASES[name]))


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("residual_network", DType.FLOAT16),
        ("attention_masked_by_the_lowest_float", DType.FLOAT16),
        ("matmul_with_epilogue", DType.BFLOAT16),
    ],
)
def test_narrow_precisions(name, precision):
    built = build_validated(CASES[name], precision=precision)
    assert any("cooperativeMatrix" in module.needs for module in built.executable.modules) == (
        precision is DType.FLOAT16
    )
    CASES[name].check(built)


@pytest.mark.parametrize("name", ["matmul_with_epilogue", "attention_masked_by_the_lowest_float"])
def test_unbounded_dimensions_and_so_64_bit_indices(name):
    executable = compile_graph(import_model(CASES[name].model()), TargetOptions("vulkan"))
    assert any(kernel.index_type is DType.INT64 for kernel in executable.kernels.values())
    CASES[name].check(Built(executable))


def test_widened_integers_compare_with_constants():
    text = "(int32[9] x) => (bool[9] y) { wide = Cast<to=7>(x)  y = Less(wide, limit) }"
    case = Case(text, {"limit": np.array(4)}, integers_below=9)
    case.check(build_validated(case))


def test_erf():
    test_functions.test_erf_is_accurate_near_zero_and_near_one("vulkan")


@pytest.mark.parametrize("name", ["lstm of any length", "growing state"])
def test_loops(name):
    EXAMPLES[name].check(EXAMPLES[name].build("vulkan").load().run)
