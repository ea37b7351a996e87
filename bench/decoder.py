"""Times one decoding step of a Llama-shaped model in each stitching mode, beside torch.compile as a CUDA graph."""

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
from buildsys.ir.weight_formats import WEIGHT_FORMATS
from buildsys.tuning.devices import turn_at_the_device

EAGER, COMPILE, UNTUNED = "eager", "compile", "untuned"
OTHER_MODES = ("off", "persistent")
WEIGHT_ONLY = ("int8", "int8-persistent", "int4", "int4-persistent")
SPARE_TOKENS = 64  # in PyTorch's static cache
LONGEST_CACHE = 8192
ROUNDS = 5  # Each fills the cache again.


def build(model: Path, cached: int, contender: str, tuning: str | None = None) -> dict[str, Path]:
    """The contender is a mode, a width of weights with or without one, or ours as it is by default."""
    recipe = model.with_name(f"{model.stem}-{contender}.yaml")
    untuned, tuned = recipe.with_suffix(".bundle"), recipe.with_suffix(".tuned.bundle")
    words = contender.split("-")
    precision = {"default": "fp16", "weights": words[0]} if contender in WEIGHT_ONLY else "fp16"
    stitch = words[-1] if words[-1] in OTHER_MODES else "graph"
    dims = {"cached": {"min": 0, "max": LONGEST_CACHE, "typical": cached}}
    content = {"model": model.name, "dims": dims, "state": {"present.*": "past.*"}}
    recipe.write_text(yaml.safe_dump(content | {"target": "cuda:sm_90a", "precision": precision, "stitch": stitch}))
    recipe.with_suffix(".lock").unlink(missing_ok=True)
    run_command("build", recipe, "-o", untuned)
    if tuning is None:
        return {contender: untuned}
    run_command("tune", recipe, *shlex.split(tuning))
    run_command("build", recipe, "-o", tuned)
    return {OURS: tuned, UNTUNED: untuned}


class Decoder:
    """A bundle whose cache is its state, so that each run makes it one token longer."""

    def __init__(self, model: buildsys_runtime.Model, steps: Tensor, logits: Tensor, stream: torch.cuda.Stream) -> None:
        """The model's inputs are a token and its position, and so is each of `steps`."""
        self.context, self.steps, self.logits, self.stream = model.context(), steps, logits, stream
        self.inputs = {each.name: steps.new_zeros([1] * len(each.shape)) for each in model.inputs}

    def restart(self, cached: int) -> None:
        """Runs that many of the steps from an empty cache, and leaves the next one's inputs bound."""
        self.context.reset()
        self.context.bind(self.inputs, {"logits": self.logits}, stream=self.stream.cuda_stream)
        for number, step in enumerate(self.steps[: cached + 1]):
            for tensor, value in zip(self.inputs.values(), step, strict=True):
                tensor.copy_(value)
            if number < cached:
                self.context.submit()

    def milliseconds(self, cached: int) -> float:
        """The timed steps start from `cached` tokens, so most have a few more."""
        self.restart(cached - 1)
        return milliseconds(self.context.submit)


class Contest:
    """Times the contenders that leave the `reference` in `logits`."""

    def __init__(self, case: str, steps: Tensor, logits: Tensor, reference: Tensor, stream: torch.cuda.Stream) -> None:
        self.result, self.steps, self.logits, self.reference = Result(case), steps, logits, reference
        self.stream = stream
        self.timers: dict[str, Callable[[], float]] = {}

    def admit(self, contender: str, run: Callable[[], None], timer: Callable[[], float]) -> None:
        self.logits.fill_(torch.nan)
        run()
        try:
            self.result.errors[contender] = checked_error(self.logits.cpu().numpy(), self.reference.cpu().numpy(), 1e-2)
            self.timers[contender] = timer
        except ValueError as error:
            self.result.failures[contender] = str(error)

    def admit_model(self, contender: str, model: buildsys_runtime.Model) -> Decoder:
        """All the steps but the last fill its cache."""
        decoder, cached = Decoder(model, self.steps, self.logits, self.stream), len(self.steps) - 1
        decoder.restart(cached)
        self.admit(contender, decoder.context.submit, partial(decoder.milliseconds, cached))
        return decoder

    def run(self) -> Result:
        self.result.rounds = interleave(self.timers, ROUNDS)
        return self.result


def round_to_four_bits(module: llama.Llama) -> None:
    """So that quantising loses nothing, and every contender can be held to the same tolerance."""
    for weight in (each for each in module.parameters() if each.ndim == 2):
        blocks = weight.view(-1, WEIGHT_FORMATS["int4"].block)
        scales = blocks.abs().amax(1, keepdim=True) / 8
        fields = (blocks.float() / scales).round().clamp(max=7)
        fields[:, 0], fields[:, 1] = -8, 7  # The block's range then gives the same scale again.
        blocks.copy_(fields * scales)


def reference_run(module: llama.Llama, steps: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The last step's logits in float32, and the static cache after it."""
    wide = copy.deepcopy(module).float()
    cache = [torch.zeros_like(each).float() for each in llama.make_inputs(module, len(steps) + SPARE_TOKENS - 1)[2]]
    for token, position in steps:
        logits = wide.with_static_cache(token.view(1, 1), position.view(1), cache)
    return logits, [each.half() for each in cache]


@click.command(help=__doc__)
@click.option("--cached", type=click.IntRange(1, LONGEST_CACHE // 2), default=512, show_default=True, help="Tokens.")
@click.option("--shape", type=click.Choice(list(llama.SHAPES)), default=next(iter(llama.SHAPES)), show_default=True)
@click.option("--tune", is_flag=True, help="Run `buildsys tune` first.")
@click.option("--tuning", default="", help="More flags for `buildsys tune`.")
@click.option("--narrow", is_flag=True, help="Also time int8 and int4 weights. All then get weights that 4 bits hold.")
@click.option("--eager", is_flag=True, help="Time eager PyTorch instead, which is quicker to start.")
@click.option("--launches", is_flag=True, help="Also print each kernel's time.")
@click.option("--folder", type=Path, default=ROOT / "build" / "bench", help="Keeps the model and bundles.")
def main(
    cached: int, shape: str, tune: bool, tuning: str, narrow: bool, eager: bool, launches: bool, folder: Path
) -> None:
    path, stream = folder.resolve() / shape / "llama.onnx", torch.cuda.Stream()
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.cuda.set_stream(stream)
    torch.set_grad_enabled(False)
    with torch.device("cuda"):
        module = llama.Llama(llama.SHAPES[shape])
    others = (*OTHER_MODES, *WEIGHT_ONLY * narrow)
    if narrow:
        round_to_four_bits(module)
    steps = torch.stack((torch.randint(module.shape.vocabulary, (cached + 1,)), torch.arange(cached + 1)), 1).cuda()
    llama.export(module, path)
    with ThreadPoolExecutor(1 + len(others)) as pool:
        building = [pool.submit(build, path, cached, each) for each in others]
        building.append(pool.submit(build, path, cached, OURS, tuning if tune else None))
        reference, cache = reference_run(module, steps)
        token, position = steps[-1:, :1].clone(), steps[-1, 1:].clone()
        compiled = module.with_static_cache if eager else torch.compile(module.with_static_cache)
        replay, logits = capture(partial(compiled, token, position, cache), stream)
        bundles = {name: bundle for each in building for name, bundle in each.result().items()}

    contest = Contest(f"{shape}:{cached}", steps, logits, reference, stream)
    with turn_at_the_device():
        peer = EAGER if eager else COMPILE
        contest.admit(peer, replay, partial(milliseconds, replay))
        for contender, bundle in bundles.items():
            decoder = contest.admit_model(contender, buildsys_runtime.load(bundle, "cuda"))
            if contender == OURS:
                contest.result.launches = sum(map(bool, decoder.context.kernels()))
        result = contest.run()
        title = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, fp16"
        is_whole = report(title, [result], [peer, *[UNTUNED] * tune, *others])
        if launches:
            model = buildsys_runtime.load(bundles[OURS], "cuda", stitch="off")
            decoder = Decoder(model, steps, logits, stream)
            decoder.restart(cached)
            print_launches(result.case, model, decoder.context)
    sys.exit(0 if is_whole else 1)


if __name__ == "__main__":
    main()
