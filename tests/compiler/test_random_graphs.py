"""A seeded slice of the fuzzer on each target, and proof that it finds and shrinks planted faults."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from fuzz.oracle import Oracle
from fuzz.trials import TARGETS, draw_trial

ROOT = Path(__file__).parents[2]
GRAPHS = {"cpu": 6, "cuda": 3, "vulkan": 2, "ascend": 3}
WRONG_RELU = r"""
import re
from buildsys.targets.cpu.backend import CpuBackend
render = CpuBackend.render
CpuBackend.render = lambda *given: {
    name: re.sub(r"( > 0.0f [?] \w+ : )0.0f", r"\g<1>1e-2f", text) for name, text in render(*given).items()
}
"""


def python(folder, prelude, *arguments):
    """In a process of its own, since the fuzzer forks and this one has threads."""
    script = f"import sys; sys.path[:0] = {[str(ROOT), str(ROOT / 'runtime/python')]}\n{prelude}\nmain()"
    command = [sys.executable, "-c", script, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    print(result.stdout, result.stderr)
    return result.returncode, result.stdout


def fuzz(folder, family, seed, count, *arguments, planted=""):
    prelude = f"from fuzz.__main__ import main\n{planted}"
    return python(folder, prelude, "--target", family, "--seed", seed, "--count", count, "--jobs", 1, *arguments)


@pytest.mark.parametrize("family", TARGETS)
def test_a_seeded_slice(family, tmp_path, request):
    if family == "vulkan":
        request.getfixturevalue("vulkan_device")
    status, printed = fuzz(tmp_path, family, 1, GRAPHS[family], "--shrink", 0)
    assert status == 0 and f" {GRAPHS[family]}  graphs" in printed and "elements compared" in printed


def first_seed(is_suitable):
    return next(seed for seed in range(999) if is_suitable(draw_trial("cpu", seed)))


def test_a_planted_fault_is_found_and_shrunk(tmp_path):
    """The kernels' ReLU gives 0.01 for zero."""

    def is_suitable(trial):
        operators = [node.operator for node in trial.graph.nodes]
        return trial.precision == "fp32" and "Relu" in operators[1:-1] and len(operators) <= 4

    seed = first_seed(is_suitable)
    status, printed = fuzz(tmp_path, "cpu", seed, 1, planted=WRONG_RELU)
    assert status == 1 and "wrong value" in printed
    folder = tmp_path / f"build/fuzz/cpu-{seed}"
    assert [node.op_type for node in onnx.load(folder / "model.onnx").graph.node] == ["Relu"]
    assert len(list(folder.glob("*.npz"))) == 1
    replay = (folder / "finding.txt").read_text().partition("replay: buildsys ")[2].split()
    verify = "from buildsys.commands.main import main"
    assert "DIFFERS" in python(tmp_path, verify + WRONG_RELU, *replay)[1]
    assert python(tmp_path, verify, *replay)[0] == 0


@pytest.mark.parametrize(
    ("action", "finding"),
    [
        ("time.sleep(60)", "hang: a run did not end"),
        ("os.kill(os.getpid(), signal.SIGFPE)", "crash: a run died of SIGFPE"),
        ("1 / 0", "traceback"),
        ("raise Error('t1 overflows fp16')", "refusal"),
    ],
)
def test_a_run_that_gives_no_answer_is_a_finding(action, finding, tmp_path):
    planted = (
        f"import os, signal, time\nfrom buildsys_runtime import Error, Model\ndef run(*_): {action}\nModel.run = run"
    )
    timeout = 2 if "hang" in finding else 120
    status, printed = fuzz(tmp_path, "cpu", 1, 1, "--shrink", 0, "--timeout", timeout, planted=planted)
    assert status == 1 and finding in printed


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-4), ("fp16", 2e-2), ("bf16", 0.2), ("int8", 0.3)])
def test_tolerances_are_tight(precision, error):
    """In most graphs, a single element that is off by this share of the output's typical size is noticed."""
    trials = [each for each in (draw_trial("cpu", seed) for seed in range(90)) if each.precision == precision][:7]
    noticed = 0
    for trial in trials:
        oracle, name = Oracle(trial), trial.graph.outputs[0]
        inputs = min((run.inputs for run in trial.runs if run.is_ordinary), key=size_unless_empty)
        actual = {each: oracle.evaluate(inputs)[each].astype(np.float32) for each in trial.graph.outputs}
        assert oracle.fault(inputs, actual) is None
        actual[name].flat[:1] += error * np.sqrt(np.nanmean(actual[name] ** 2))
        noticed += oracle.fault(inputs, actual) is not None
    assert noticed > len(trials) / 2


def size_unless_empty(inputs):
    return min(each.size for each in inputs.values()) == 0, sum(each.size for each in inputs.values())
