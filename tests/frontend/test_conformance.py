"""A sample of ONNX's node cases, chosen by name so that it stays the same as cases are added."""

import zlib

import numpy as np
import pytest

from bench.conformance import FRONT_END, numeric_cases, run_case, unexpected
from bench.float64_reference import evaluate_in_float64, is_nearer
from tests.frontend.models import onnx_runtime


@pytest.mark.parametrize(("target", "one_in"), [(FRONT_END, 2), ("cpu", 61)])
def test_node_cases_pass(target, one_in):
    names = [name for name in numeric_cases() if zlib.crc32(name.encode()) % one_in == 0]
    outcomes = {name: run_case(numeric_cases()[name], target) for name in names}
    assert len(outcomes) > 20
    assert unexpected(outcomes, target) == {}


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("test_logsoftmax_small_log_probability_float32_axis_0_expanded", "passed"),
        ("test_logsoftmax_small_log_probability_float64_axis_1_expanded_ver18", "passed"),
        ("test_dft_inverse", "nearer to float64"),
        ("test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True", "nearer to float64"),
    ],
)
def test_cases_where_rounding_or_the_expected_values_decide(name, status):
    assert run_case(numeric_cases()[name], "cpu").status == status


def test_only_an_answer_that_float64_bears_out_counts_as_nearer():
    exact, expected = np.array([1.0, 2.0]), np.float32([1, 2.1])
    assert is_nearer(np.float32([1, 2]), expected, exact, 1e-3, 0)
    for wrong in ([1, 2.05], [1.1, 2], [1, np.nan]):
        assert not is_nearer(np.float32(wrong), expected, exact, 1e-3, 0)


def test_the_float64_average_pool_matches_onnx_runtime():
    cases = [case for name, case in numeric_cases().items() if name.startswith("test_averagepool") and "ceil" in name]
    assert len(cases) > 4
    for case in cases:
        x = case.data_sets[0][0][0]
        wanted = onnx_runtime(case.model, {"x": x})["y"]
        np.testing.assert_allclose(evaluate_in_float64(case.model, [x])[0], wanted, atol=1e-6)
