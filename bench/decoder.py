"""Times one decoding step of a Llama-3.2-1B-shaped model beside torch.compile, in fp16, each as a CUDA graph."""

from __future__ import annotations

import copy
import shlex
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import buildsys_runtime
import click
import torch
import yaml
from torch import Tensor

from bench import ROOT, llama
from bench.gpu import capture, milliseconds, print_launches, run_command
from bench.method import OURS, Result, checked_error, interleave, report
from buildsys.tuning.devices import turn_at_the_device

COMPILE, UNTUNED = "compile", "untuned"
SPARE_TOKENS = 64  # in PyTorch's static cache
LONGEST_CACHE = 8192


def build(model: Path, cached: int, tuning: str | None) -> dict[str, Path]:
    recipe, untuned, tuned = (model.with_suffix(suffix) for suffix in (".yaml", ".bundle", ".tuned.bundle"))
    dims = {"cached": {"min": 1, "max": LONGEST_CACHE, "typical": cached}}
    recipe.write_text(yaml.safe_dump({"model": model.name, "dims": dims, "target": "cuda:sm_90a", "precision": "fp16"}))
    recipe.with_suffix(".lock").unlink(missing_ok=True)
    run_command("build", recipe, "-o", untuned)
    if tuning is None:
        return {OURS: untuned}
    run_command("tune", recipe, *shlex.split(tuning))
    run_command("build", recipe, "-o", tuned)
    return {OURS: tuned, UNTUNED: untuned}


def bind(
    model: buildsys_runtime.Model, inputs: dict[str, Tensor], stream: torch.cuda.Stream
) -> tuple[buildsys_runtime.Context, Tensor]:
    context = model.context()
    shapes = context.output_shapes(inputs)
    outputs = {name: torch.empty(shape, dtype=torch.float16, device="cuda") for name, shape in shapes.items()}
    context.bind(inputs, outputs, stream=stream.cuda_stream)
    return context, outputs["logits"]


@click.command(help=__doc__)
@click.option("--cached", type=click.IntRange(1, LONGEST_CACHE), default=512, show_default=True, help="Tokens.")
@click.option("--layers", type=click.IntRange(1), default=llama.LAYERS, show_default=True)
@click.option("--vocabulary", type=click.IntRange(2), default=llama.VOCABULARY, show_default=True)
@click.option("--tune", is_flag=True, help="Run `buildsys tune` first.")
@click.option("--tuning", default="", help="More flags for `buildsys tune`.")
@click.option("--launches", is_flag=True, help="Also print each kernel's time.")
@click.option("--folder", type=Path, default=ROOT / "build" / "bench", help="Keeps the model and bundles.")
def main(cached: int, layers: int, vocabulary: int, tune: bool, tuning: str, launches: bool, folder: Path) -> None:
    path, stream = folder.resolve() / "llama.onnx", torch.cuda.Stream()
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.cuda.set_stream(stream)
    torch.set_grad_enabled(False)
    with torch.device("cuda"):
        module = llama.Llama(layers, vocabulary)
    token, position, past = llama.make_inputs(module, cached)
    reference = copy.deepcopy(module).float()(token, position, [each.float() for each in past])[0].cpu().numpy()
    llama.export(module, path)
    with ThreadPoolExecutor(1) as pool:
        building = pool.submit(build, path, cached, tuning if tune else None)
        cache = [torch.nn.functional.pad(each, (0, 0, 0, SPARE_TOKENS)) for each in past]
        compiled = torch.compile(module.with_static_cache)
        contenders: dict[str, tuple[Callable[[], None], Tensor]] = {
            COMPILE: capture(partial(compiled, token, position, cache), stream)
        }
        bundles = building.result()
    result = Result(f"llama:{cached}")
    inputs = {"token": token, "position": position} | {f"past.{number}": each for number, each in enumerate(past)}
    with turn_at_the_device():
        for contender, bundle in bundles.items():
            context, logits = bind(buildsys_runtime.load(bundle, "cuda"), inputs, stream)
            contenders[contender], result.launches = (context.submit, logits), sum(map(bool, context.kernels()))
        for contender, (replay, logits) in contenders.items():
            for _ in range(3):
                logits.fill_(torch.nan)
                replay()
            result.errors[contender] = checked_error(logits.cpu().numpy(), reference, 1e-2)
        result.rounds = interleave({name: partial(milliseconds, replay) for name, (replay, _) in contenders.items()}, 7)
        title = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, fp16, {layers} layers"
        is_whole = report(title, [result], [COMPILE, *[UNTUNED] * tune])
        if launches:
            model = buildsys_runtime.load(bundles[OURS], "cuda", stitch="off")
            print_launches(result.case, model, bind(model, inputs, stream)[0])
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
