"""Times untuned bundles of many model families beside torch.compile on a GPU, both replayed as CUDA graphs.

Each family is exported as users do, in float32 with masks and dynamic shapes. The method is that of `bench.gpu`.
A case is FAMILY for fp16 on both sides. With FAMILY:fp32 or FAMILY:tf32, PyTorch multiplies in TF32.
A single operator reads and writes fp16 on both sides, and its peer is eager PyTorch.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import torch
import yaml

from bench import ROOT
from bench.families import FAMILIES, HELD_OUT, OPERATORS, Module
from bench.gpu import capture, print_launches, run_cases, run_command, settled_milliseconds
from bench.kernel_times import added_microseconds, append_rows, gemms_of
from bench.method import OURS, Result, checked_error, interleave, report

PEER = "pytorch"
# Our largest error and least cosine. The peer also rounds between kernels that we fuse, so it gets more.
TOLERANCES, PEER_TOLERANCE = {"fp16": (1e-2, 0.9999), "tf32": (1e-2, 0.9999), "fp32": (1e-5, 0.9999)}, (1e-1, 0.99)
PLAIN_CASES = FAMILIES | HELD_OUT | OPERATORS
CASES = [*PLAIN_CASES, *(f"{family}:{precision}" for family in FAMILIES for precision in ("fp32", "tf32"))]


@dataclass(frozen=True)
class Settings:
    folder: Path
    has_peer: bool
    launches: bool
    rounds: int
    kernel_times: Path | None


class Case:
    def __init__(self, name: str, settings: Settings) -> None:
        self.settings, self.result = settings, Result(name)
        self.contenders: dict[str, tuple[Callable[[], None], torch.Tensor]] = {}
        torch.cuda.set_stream(stream := torch.cuda.Stream())
        torch.set_grad_enabled(False)
        torch.backends.cudnn.allow_tf32 = False
        family, _, precision = name.partition(":")
        self.precision, name = precision or "fp16", name.replace(":", "-")
        module, recipe = Module(PLAIN_CASES[family]), settings.folder / f"{name}.yaml"
        self.is_operator, self.stream, self.bundle = family in OPERATORS, stream, recipe.with_suffix(".bundle")
        self.reference, self.mebibytes = module(*module.feed.values()), dict[str, float]()
        if self.is_operator:
            module.half().feed = {name: each.half() for name, each in module.feed.items()}
        self.feed = module.feed
        content = {"model": f"{name}.onnx", "dims": module.export(recipe.with_suffix(".onnx")), "target": "cuda:sm_90a"}
        recipe.write_text(yaml.safe_dump(content | {"precision": self.precision}))
        torch.cuda.empty_cache()
        with ThreadPoolExecutor(1) as pool:
            building = pool.submit(run_command, "build", recipe, "-o", self.bundle)
            with self.result.recording_failure(PEER):
                self.alive = self._add_peer(module) if settings.has_peer else None
            with self.result.recording_failure(OURS):
                self.gemms = gemms_of(recipe) if settings.kernel_times and family in FAMILIES and not precision else {}
                building.result()
                self.contenders[OURS] = self._bind()
        torch.cuda.synchronize()

    def _add_peer(self, module: Any) -> object:
        """Returns what its graph points into."""
        dtype = torch.float16 if self.precision == "fp16" else torch.float32
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
        function = (
            module if self.is_operator else torch.compile(module.to(dtype=dtype, memory_format=torch.channels_last))
        )
        inputs = [each.to(dtype) if each.is_floating_point() else each for each in self.feed.values()]
        self.contenders[PEER] = capture(partial(function, *inputs), self.stream)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        function(*inputs)
        weights = sum(each.nbytes for each in module.parameters())
        self.mebibytes[PEER] = (weights + torch.cuda.max_memory_allocated() - before) / 2**20
        return function, inputs

    def _bind(self, stitch: str | None = None) -> tuple[Callable[[], None], torch.Tensor]:
        self.model = buildsys_runtime.load(self.bundle, "cuda", stitch=stitch)
        self.context = self.model.context()
        dtype = getattr(torch, self.model.outputs[0].dtype)
        output = torch.empty_like(self.reference, dtype=dtype, memory_format=torch.contiguous_format)
        self.context.bind(self.feed, {"y": output}, stream=self.stream.cuda_stream)
        target = self.model.manifest["targets"][self.model.target]
        self.mebibytes[OURS] = (target["weight_bytes"] + target["typical_arena_bytes"] + output.nbytes) / 2**20
        self.result.launches = sum(map(bool, self.context.kernels()))
        return self.context.submit, output

    def measure(self) -> Result:
        real = self.feed["mask"].bool() if "mask" in self.feed else ...  # Padded positions are not compared.
        for name, (replay, output) in self.contenders.items():
            with self.result.recording_failure(name):
                replay()
                if name == OURS:
                    self.context.wait()
                pair = (each[real].float().cpu().numpy() for each in (output, self.reference))
                tolerance = TOLERANCES[self.precision] if name == OURS else PEER_TOLERANCE
                self.result.errors[name] = checked_error(*pair, *tolerance)
        timers = {name: partial(settled_milliseconds, self.contenders[name][0]) for name in self.result.errors}
        self.result.rounds = interleave(timers, self.settings.rounds)
        sizes = ", ".join(f"{name} {size:.1f}" for name, size in self.mebibytes.items())
        print(f"{self.result.case}: MiB of weights, intermediates and output: {sizes}", flush=True)
        print(f"{self.result.case}: errors:", ", ".join(f"{n} {x:.1e}" for n, x in self.result.errors.items()))
        if self.settings.kernel_times and OURS in timers and self.gemms:
            append_rows(self.settings.kernel_times, self.result.case, self.gemms, added_microseconds(self.context))
        if self.settings.launches and OURS in timers:
            self._bind(stitch="off")
            print_launches(self.result.case, self.model, self.context)
        return self.result


@click.command(help=__doc__)
@click.argument("cases", nargs=-1, type=click.Choice(CASES), metavar="[CASE]...")
@click.option("--peer/--no-peer", "has_peer", default=True)
@click.option("--launches", is_flag=True, help="Also print each kernel's time.")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--kernel-times", type=Path, help="Add each GEMM's time to this CSV file, for bench.fit_costs.")
@click.option("--together", type=click.IntRange(1), default=os.cpu_count(), help="How many cases are prepared at once.")
@click.option("--folder", type=Path, default=ROOT / "build" / "zoo", help="Keeps the models and bundles.")
def main(cases: tuple[str, ...], folder: Path, together: int, **rest: Any) -> None:
    if not torch.cuda.is_available():
        raise click.UsageError("PyTorch finds no GPU")
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="2", TORCHINDUCTOR_COMPILE_THREADS="2")
    settings, names = Settings(folder.resolve(), **rest), cases or tuple(PLAIN_CASES)
    waves = (names[first : first + together] for first in range(0, len(names), together))
    results = [result for wave in waves for result in run_cases(wave, partial(Case, settings=settings))]
    title = f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, median of {settings.rounds} rounds"
    tables = [[each for each in results if each.case in names] for names in (FAMILIES, HELD_OUT, OPERATORS)]
    tables += [[each] for each in results if ":" in each.case]
    passed = [report(title, table, [PEER] * settings.has_peer) for table in tables if table]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
