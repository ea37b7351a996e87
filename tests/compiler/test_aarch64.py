"""Bundles for cpu:aarch64, run by a cross-compiled runtime under qemu."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from buildsys_runtime.compile import WARNINGS, compile_with_runtime

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from tests.cases import CASES
from tests.compiler.integer_cases import CONVOLUTIONS, GEMMS
from tests.support import assert_close

ARCH, COMPILER = "cpu:aarch64", "aarch64-linux-gnu-gcc"
EVERY_CASE = CASES | {"integer_convolutions": CONVOLUTIONS, "integer_matmul": GEMMS["sums_of_two"][1]}


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    if not (shutil.which("qemu-aarch64") and shutil.which(COMPILER)):
        needs = "apt-get install qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the Arm tests need: {needs}")
    program = tmp_path_factory.mktemp("arm") / "run"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", COMPILER)
        compile_with_runtime(program, [str(Path(__file__).with_name("run_from_files.c")), *WARNINGS])
    return ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program]


def check(runner, case, expect, **options):
    built = case.build(arch=ARCH, **options)
    folder = built.path.parent
    for inputs in map(case.inputs, case.shapes):
        for number, array in enumerate(inputs.values()):
            (folder / f"in{number}").write_bytes(np.array(array.shape, np.int64).tobytes() + array.tobytes())
        subprocess.run([*runner, built.path, folder], check=True, timeout=120)
        expected, actual = expect(inputs), {}
        for number, (name, wanted) in enumerate(expected.items()):
            data = (folder / f"out{number}").read_bytes()
            shape = np.frombuffer(data[: 8 * wanted.ndim], np.int64)
            actual[name] = np.frombuffer(data[8 * wanted.ndim :], wanted.dtype).reshape(shape)
        assert_close(actual, expected, str(options.get("precision")))


@pytest.mark.parametrize("name", EVERY_CASE)
def test_matches_the_reference(name, runner):
    check(runner, EVERY_CASE[name], EVERY_CASE[name].expected)


def test_sixteen_bit_storage(runner):
    case = CASES["attention_masked_by_the_lowest_float"]
    check(runner, case, case.expected, precision=DType.FLOAT16)


def test_quantised_weights(runner):
    case = CASES["residual_network"]
    defined = case.tiles(arch=ARCH, weight_format="int4").source
    assert any(getattr(node, "weight_format", None) for node in defined.nodes)
    check(runner, case, lambda inputs: evaluate_graph(defined, inputs), weight_format="int4")
