"""The shared table, run for real on lavapipe."""

import subprocess

import pytest

from buildsys.ir.dtypes import DType
from tests.cases import CASES
from tests.compiler.test_random_graphs import SEEDS, random_case


def build_validated(case, **options):
    built = case.build(arch="vulkan", **options)
    for module in built.executable.modules:
        command = ["spirv-val", "--target-env", "vulkan1.3", "--scalar-block-layout", "-"]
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


@pytest.mark.parametrize("seed", SEEDS[1::4])
def test_random_graph(seed):
    case = random_case(seed)
    case.check(build_validated(case))
