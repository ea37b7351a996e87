"""Times recipes' bundles beside IREE, on the CPU or on a Vulkan device, in fp32 at the recipe's typical shape.

IREE is given the same ONNX file with that shape fixed, and the options that its documentation recommends.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import iree.runtime
import onnx
import onnx.version_converter
import onnxruntime

from bench import ROOT
from bench.cpu import milliseconds
from bench.method import OURS, Result, checked_error, interleave, report
from buildsys import BuildError
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import fetch_model, import_model
from buildsys.pipeline import compile_graph
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import TargetOptions
from buildsys.running.samples import generate_sample

PEER = "iree"
OLDEST_OPSET = 17  # that IREE imports well
DRIVERS = {"cpu": "local-task", "vulkan": "vulkan"}
FLAGS = {
    "cpu": (
        *("--iree-hal-target-device=local", "--iree-hal-local-target-device-backends=llvm-cpu"),
        *("--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-opt-data-tiling"),
        *("--iree-global-opt-use-im2col-for-convs", "--iree-llvmcpu-stack-allocation-limit=131072"),
    ),
    # IREE's portable Vulkan profile has no 64-bit integers.
    "vulkan": ("--iree-hal-target-device=vulkan", "--iree-opt-level=O3", "--iree-input-demote-i64-to-i32"),
}


def run_tool(*command: str | Path) -> None:
    process = subprocess.run(
        [Path(sys.executable).with_name(str(command[0])), *command[1:]], capture_output=True, text=True
    )
    if process.returncode:
        raise RuntimeError(f"{command[0]} failed: {process.stderr[-600:]}")


def read_back(array: Any, device: Any) -> Any:
    """IREE's own `to_host` hands Vulkan a host pointer that is not aligned as lavapipe demands."""
    runtime, source = iree.runtime, array._buffer_view.get_buffer()
    staging = device.allocator.allocate_buffer(
        runtime.MemoryType.HOST_LOCAL | runtime.MemoryType.DEVICE_VISIBLE,
        runtime.BufferUsage.TRANSFER_TARGET | runtime.BufferUsage.MAPPING_SCOPED,
        source.byte_length(),
    )
    semaphore = device.create_semaphore(0)
    start, end = (runtime.HalFence.create_at(semaphore, moment) for moment in (0, 1))
    device.queue_copy(source, staging, wait_semaphores=start, signal_semaphores=end)
    end.wait()
    return staging.map().asarray(array.shape, array.dtype).copy()


def load_iree(
    model_file: Path, inputs: Mapping[str, Any], outputs: list[Any], target: str, folder: Path
) -> Callable[[], list[Any]]:
    model = onnx.load(model_file)
    if max(each.version for each in model.opset_import if not each.domain) < OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, OLDEST_OPSET)
    arrays = [*(inputs[value.name] for value in model.graph.input), *outputs]
    for value, array in zip([*model.graph.input, *model.graph.output], arrays, strict=True):
        value.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.tensor_type.elem_type, array.shape))
    del model.graph.value_info[:]
    # IREE fails on a shape that it cannot prove fixed, so the arithmetic on shapes is folded for it.
    folding = onnxruntime.SessionOptions()
    folding.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    folding.optimized_model_filepath = str(folder / "fixed.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), folding)
    run_tool("iree-import-onnx", folder / "fixed.onnx", "-o", folder / "model.mlir")
    run_tool("iree-compile", folder / "model.mlir", *FLAGS[target], "-o", folder / "model.vmfb")
    config = iree.runtime.Config(DRIVERS[target])
    module = iree.runtime.VmModule.copy_buffer(config.vm_instance, (folder / "model.vmfb").read_bytes())
    function = iree.runtime.load_vm_module(module, config)[model.graph.name]
    arguments = [iree.runtime.asdevicearray(config.device, inputs[value.name]) for value in model.graph.input]

    def run() -> list[Any]:
        results = function(*arguments)
        results = results if isinstance(results, tuple | list) else [results]
        return [read_back(each, config.device) if target == "vulkan" else each.to_host() for each in results]

    return run


def measure(path: Path, target: str, threads: int, rounds: int) -> Result:
    recipe = load_recipe(path)
    model_file = fetch_model(recipe.model)
    graph = import_model(model_file, recipe.interface)
    sample = generate_sample(graph, dict(graph.dimensions))
    expected = onnxruntime.InferenceSession(onnx.load(model_file).SerializeToString()).run(None, sample.inputs)
    result = Result(f"{path.stem} ({sample.label})")

    def load_ours(folder: Path) -> Callable[[], list[Any]]:
        write_bundle(folder / "bundle", [compile_graph(graph, TargetOptions(target))])
        model = buildsys_runtime.load(folder / "bundle", target, threads=threads)
        result.launches = model.manifest["targets"][target]["launches"]
        return lambda: list(model.run(sample.inputs).values())

    timers = {}
    for name, load in ((OURS, load_ours), (PEER, partial(load_iree, model_file, sample.inputs, expected, target))):
        try:
            with tempfile.TemporaryDirectory() as folder:
                run = load(Path(folder))
            result.errors[name] = max(checked_error(*pair, 1e-4) for pair in zip(run(), expected, strict=True))
            timers[name] = partial(milliseconds, run)
        except (RuntimeError, ValueError) as error:
            result.failures[name] = str(error)[:800]
    result.rounds = interleave(timers, rounds)
    return result


@click.command(help=__doc__)
@click.argument("recipes", type=Path, nargs=-1)
@click.option("--target", type=click.Choice(list(DRIVERS)), default="cpu", show_default=True)
@click.option("--threads", type=click.IntRange(1), default=len(os.sched_getaffinity(0)), show_default=True)
@click.option("--rounds", type=click.IntRange(1), default=5, show_default=True)
def main(recipes: tuple[Path, ...], target: str, threads: int, rounds: int) -> None:
    iree.runtime.flags.parse_flags(f"--task_topology_group_count={threads}")
    paths = recipes or (ROOT / "recipes" / "minilm.yaml", ROOT / "recipes" / "resnet50.yaml")
    try:
        results = [measure(path, target, threads, rounds) for path in paths]
    except (BuildError, buildsys_runtime.Error) as error:
        raise click.ClickException(str(error)) from None
    title = f"{target}, {threads} threads, IREE {metadata.version('iree-base-compiler')}, median of {rounds} rounds"
    sys.exit(0 if report(title, results, [PEER]) else 1)


if __name__ == "__main__":
    main()
