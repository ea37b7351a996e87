"""Times single GEMMs and attentions beside cuBLAS and cuDNN, in fp16, each replayed as a CUDA graph."""

from __future__ import annotations

import shlex
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import onnx
import onnx.parser
import torch
import yaml
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench import ROOT
from bench.gpu import milliseconds, run_command
from bench.method import OURS, Result, checked_error, interleave, report
from buildsys.tuning.devices import turn_at_the_device

# gemm:M:N:K, and attention or causal:BATCH:HEADS:TOKENS:WIDTH.
CASES = (
    *(f"gemm:{sizes}" for sizes in ("4096:4096:4096", "4096:2304:768", "4096:3072:768", "4096:768:3072")),
    *("gemm:12608:3072:768", "attention:32:12:128:64", "attention:64:12:197:64", "causal:4:32:4096:128"),
)
VENDOR, UNTUNED = "vendor", "untuned"
# A graph repeats its kernel, so that the cost of starting a graph is a small part of either time.
REPEATS = 8


@cache
def make_tensors(case: str) -> list[torch.Tensor]:
    kind, *sizes = case.split(":")
    shape, generator = tuple(map(int, sizes)), torch.Generator().manual_seed(0)
    if kind == "gemm":
        rows, columns, depth = shape
        weights = torch.randn(columns, depth, generator=generator) / depth**0.5
        return [weights.half(), torch.randn(rows, depth, generator=generator).half()]
    return [torch.randn(shape, generator=generator).half() for _ in range(3)]


def write_model(case: str, repeats: int, path: Path) -> None:
    """That many such kernels, which differ in their last input alone."""
    tensors, is_gemm = make_tensors(case), case.startswith("gemm")
    shape = list(tensors[-1].shape)
    result = [shape[0], tensors[0].shape[0]] if is_gemm else shape
    names = [*([] if is_gemm else ["q", "k"]), *(f"x{i}" for i in range(repeats))]
    call = "Gemm<transB = 1>({}, w)" if is_gemm else f"Attention<is_causal = {int('causal' in case)}>(q, k, {{}})"
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 23]> kernels ({", ".join(f"float16{shape} {n}" for n in names)})
        => ({", ".join(f"float16{result} y{i}" for i in range(repeats))})
        {{ {" ".join(f"y{i} = {call.format(f'x{i}')}" for i in range(repeats))} }}"""
    )
    if is_gemm:
        model.graph.initializer.append(onnx.numpy_helper.from_array(tensors[0].numpy(), "w"))
    onnx.save(model, path)


def build(case: str, folder: Path, tuning: str | None) -> dict[str, Path]:
    recipe = folder / f"{case.replace(':', '-')}.yaml"
    write_model(case, REPEATS, recipe.with_suffix(".onnx"))
    # One kernel after another, as the vendor's run.
    in_turn = {"passes": {"parallel_branches": False}, "fusion": {"breadth": False}}
    recipe.write_text(
        yaml.safe_dump(
            {"model": f"{recipe.stem}.onnx", "target": "cuda:sm_90a", "precision": "fp16", "stitch": "graph", **in_turn}
        )
    )
    recipe.with_suffix(".lock").unlink(missing_ok=True)
    untuned, tuned = recipe.with_suffix(".bundle"), recipe.with_suffix(".tuned.bundle")
    run_command("build", recipe, "-o", untuned)
    if tuning is None:
        return {OURS: untuned}
    # Winners are kept by structure, so a model of one kernel tunes for the model of many.
    write_model(case, 1, recipe.with_suffix(".onnx"))
    run_command("tune", recipe, *shlex.split(tuning))
    write_model(case, REPEATS, recipe.with_suffix(".onnx"))
    run_command("build", recipe, "-o", tuned)
    return {OURS: tuned, UNTUNED: untuned}


def sample(tensor: torch.Tensor) -> Any:
    """A few million elements, at a stride that meets every place in a tile."""
    return tensor.flatten()[:: max(1, tensor.numel() >> 22) | 1].cpu().numpy()


def measure(case: str, bundles: dict[str, Path], stream: torch.cuda.Stream) -> Result:
    tensors = [tensor.cuda() for tensor in make_tensors(case)]
    first, second, last = tensors[0], tensors[1], tensors[-1]
    vendor: Callable[[], torch.Tensor] = partial(torch.nn.functional.linear, last, first)
    inputs = {f"x{i}": last for i in range(REPEATS)}
    if not case.startswith("gemm"):
        attend = torch.nn.functional.scaled_dot_product_attention
        vendor = partial(attend, first, second, last, is_causal="causal" in case)
        inputs |= {"q": first, "k": second}
    graph = torch.cuda.CUDAGraph()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        vendor()
        with torch.cuda.graph(graph, stream=stream):
            expected = [vendor() for _ in range(REPEATS)]
    graph.replay()
    result, replays = Result(case), {VENDOR: graph.replay}
    for contender, bundle in bundles.items():
        context = buildsys_runtime.load(bundle, "cuda").context()
        outputs = {f"y{i}": torch.empty(each.shape, dtype=each.dtype, device="cuda") for i, each in enumerate(expected)}
        context.bind(inputs, outputs, stream=stream.cuda_stream)
        for _ in range(3):
            context.submit()
        context.wait()
        result.launches = sum(map(bool, context.kernels()))
        result.errors[contender] = checked_error(*(sample(each) for each in (outputs["y0"], expected[0])), 1e-2)
        replays[contender] = context.submit
    result.rounds = interleave({name: partial(milliseconds, each) for name, each in replays.items()}, 7)
    return result


@click.command(help=__doc__)
@click.argument("cases", nargs=-1)
@click.option("--tune", is_flag=True, help="Run `buildsys tune` on each case first.")
@click.option("--tuning", default="", help="More flags for `buildsys tune`.")
@click.option("--folder", type=Path, default=ROOT / "build" / "bench", help="Keeps the models and bundles.")
def main(cases: tuple[str, ...], tune: bool, tuning: str, folder: Path) -> None:
    cases, folder = cases or CASES, folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(len(cases)) as pool:
        bundles = list(pool.map(partial(build, folder=folder, tuning=tuning if tune else None), cases))
    with turn_at_the_device():
        stream = torch.cuda.Stream()
        torch.cuda.set_stream(stream)
        results = [measure(case, each, stream) for case, each in zip(cases, bundles, strict=True)]
    title = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, fp16, {REPEATS} kernels a graph"
    sys.exit(0 if report(title, results, [VENDOR, *[UNTUNED] * tune]) else 1)


if __name__ == "__main__":
    main()
