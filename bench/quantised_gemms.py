"""Times untuned GEMMs on Hopper: a Llama-8B layer's in int4 beside our fp16, and fp8 ones beside `torch._scaled_mm`.

The layer's weights are larger than L2 even in int4. The method is that of `bench.gpu`.
"""

from __future__ import annotations

import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import torch

from bench import ROOT
from bench import quantised_models as models
from bench.gpu import SPAWN, capture, settled_milliseconds
from bench.method import OURS, Result, checked_error, interleave, report
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Interface, TargetOptions
from buildsys.tuning.devices import turn_at_the_device

BLOCKS, ROWS, ROUNDS = (128, 32), (1, 16, 64, 256, models.MOST_ROWS), 3
FP8_SHAPES = ((4096, 4096, 4096), (4096, 14336, 4096), (8192, 3072, 768), (8192, 768, 3072))
FP16, PEER, FAST_PEER = "our fp16", "pytorch", "with fast accumulation"


def build(folder: Path, make: Any, *arguments: Any) -> Path:
    dims = {"rows": Dimension(1, models.MOST_ROWS, 64)} if make is models.layer else {}
    precision = DType.FLOAT16 if make is models.layer else None
    graph = import_model(make(*arguments), Interface(dims=dims))
    write_bundle(
        path := folder / f"{arguments}.bundle", [compile_graph(graph, TargetOptions("cuda:sm_90a", precision))]
    )
    return path


def bound(model: buildsys_runtime.Model, x: torch.Tensor, expected: torch.Tensor) -> tuple[Any, float]:
    """A timer, and the error."""
    context, y = model.context(), torch.empty_like(expected, dtype=torch.float16)
    context.bind({"x": x}, {"y": y}, stream=torch.cuda.current_stream().cuda_stream)
    context.submit()
    context.wait()
    return partial(settled_milliseconds, context.submit), checked_error(y[-64:].cpu(), expected[-64:].cpu(), 1e-2)


def layer_results(block: int, bundles: dict[str, Path], weights: dict[str, torch.Tensor]) -> list[Result]:
    loaded, results = {name: buildsys_runtime.load(path, "cuda") for name, path in bundles.items()}, []
    for rows in ROWS:
        x, result = torch.randn(rows, 4096, device="cuda").half(), Result(f"blocks of {block}, {rows} rows")
        h = (x.float() @ weights["qkv"][:4096].T) @ weights["out"].T + x
        y = (torch.nn.functional.silu(h @ weights["gate"].T) * (h @ weights["up"].T)) @ weights["down"].T + h
        with result.recording_failure(OURS):
            timer, result.errors[OURS] = bound(loaded[OURS], x, y)
            # The fp16 bundle has the weights of the first size of block.
            fp16 = loaded[FP16].context()
            fp16.bind({"x": x}, {"y": (kept := torch.empty_like(x))}, stream=torch.cuda.current_stream().cuda_stream)
            result.rounds = interleave({OURS: timer, FP16: partial(settled_milliseconds, fp16.submit)}, ROUNDS)
            if block == BLOCKS[0]:
                checked_error(kept[-64:].cpu(), y[-64:].cpu(), 1e-2)
        results.append(result)
    return results


def fp8_result(bundle: Path, rows: int, columns: int, depth: int) -> Result:
    result, scale = Result(f"{rows} x {columns} x {depth}"), torch.tensor(0.125, device="cuda")
    x, w = (
        torch.from_numpy(models.fp8_numbers(n, depth, seed).view("B")).cuda() for n, seed in ((rows, 0), (columns, 1))
    )
    a, b = x.view(torch.float8_e4m3fn), w.view(torch.float8_e4m3fn).T
    with result.recording_failure(OURS):
        timers, model = {}, buildsys_runtime.load(bundle, "cuda")
        timers[OURS], result.errors[OURS] = bound(model, x, a.float() @ b.float() * scale**2)
        for name in (PEER, FAST_PEER):
            run = partial(torch._scaled_mm, a, b, scale, scale, out_dtype=torch.float16, use_fast_accum=name != PEER)
            timers[name] = partial(settled_milliseconds, capture(run, torch.cuda.current_stream())[0])
        result.rounds = interleave(timers, ROUNDS)
    return result


@click.command(help=__doc__)
@click.option("--folder", type=Path, default=ROOT / "build" / "quantised", help="Keeps the bundles.")
def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor(mp_context=SPAWN) as pool:
        fp16 = pool.submit(build, folder, models.layer, BLOCKS[0], False)
        int4 = {block: pool.submit(build, folder, models.layer, block, True) for block in BLOCKS}
        fp8 = {shape: pool.submit(build, folder, models.fp8_gemm, *shape) for shape in FP8_SHAPES}
        torch.cuda.set_stream(torch.cuda.Stream())
        weights = {
            n: {name: torch.from_numpy(models.dequantised(name, n)).cuda() for name in models.LAYER} for n in BLOCKS
        }
    title = f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, median of {ROUNDS} rounds"
    with turn_at_the_device():
        layers = [layer_results(n, {OURS: int4[n].result(), FP16: fp16.result()}, weights[n]) for n in BLOCKS]
        passed = [report(title, each, [FP16]) for each in layers]
        passed.append(report(title, [fp8_result(x.result(), *shape) for shape, x in fp8.items()], [PEER, FAST_PEER]))
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
