"""A sample of ONNX's node cases, chosen by name so that it stays the same as cases are added."""

import zlib

import pytest

from bench.conformance import FRONT_END, numeric_cases, run_case, unexpected


@pytest.mark.parametrize(("target", "one_in"), [(FRONT_END, 2), ("cpu", 61)])
def test_node_cases_pass(target, one_in):
    names = [name for name in numeric_cases() if zlib.crc32(name.encode()) % one_in == 0]
    outcomes = {name: run_case(numeric_cases()[name], target) for name in names}
    assert len(outcomes) > 20
    assert unexpected(outcomes, target) == {}
