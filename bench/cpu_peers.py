"""Loads a model into each contender of the CPU benchmark, and measures the memory that it then takes to run."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from importlib import util
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import buildsys_runtime
import numpy as np
import onnxruntime

Inputs = dict[str, np.ndarray]
Run = Callable[[], list[np.ndarray]]

HAS_OPENVINO = util.find_spec("openvino") is not None
if HAS_OPENVINO:
    # Importing its model converter sends a usage event. OpenVINO does without one that cannot be imported.
    sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
    import openvino


def load_bundle(path: Path, inputs: Inputs, outputs: list[str], threads: int, **options: Any) -> Run:
    model = buildsys_runtime.load(path, threads=threads, **options)
    return lambda: list(map(model.run(inputs).get, outputs))


def load_onnxruntime(path: Path, inputs: Inputs, outputs: list[str], threads: int) -> Run:
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = threads, 3
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return partial(session.run, outputs, inputs)


def openvino_has_bf16() -> bool:
    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def load_openvino(path: Path, inputs: Inputs, outputs: list[str], threads: int, precision: str = "f32") -> Run:
    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    settings = {"INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(map(request.infer(inputs, share_inputs=True).__getitem__, outputs))


def peak_mebibytes(load: Callable[[], Run]) -> float:
    """The most that a fresh process has resident during two runs, less what it had before it loaded the model."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_peak_mebibytes, load).result()


def _peak_mebibytes(load: Callable[[], Run]) -> float:
    def status(field: str) -> float:
        return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024

    before, run = status("VmRSS"), load()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak that loading reached
    run(), run()
    return status("VmHWM") - before
