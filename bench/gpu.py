"""Times fp16 bundles beside PyTorch on a GPU, all replayed as CUDA graphs on the same stream and tensors.

Each case has a process, in which its export and build run beside torch.compile. When all are ready, they are checked
against the module in float32 and timed one case at a time.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import shlex
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import buildsys_runtime
import click
import numpy as np
import torch
import yaml
from filelock import FileLock

from bench import ROOT, modules
from bench.method import OURS, Result, checked_error, cosine_of, interleave, report
from buildsys.bundle.writer import write_bundle
from buildsys.frontend import import_model
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower
from buildsys.pipeline import compile_lowered
from buildsys.recipe.loader import load_recipe
from buildsys.targets.cuda import chip_target
from buildsys.targets.cuda.chips import CHIPS
from buildsys.tuning.devices import turn_at_the_device

CASES = ("resnet50:1", "resnet50:64", "bert:1", "bert:32", "vit:1", "vit:64", "minilm:1", "gpt2:1")
PEERS = ("eager", "compile")
VULKAN = "vulkan"  # our own other GPU target, which can be timed as one more peer
# Other builds of the case, which can be timed as peers too: by the cost model alone, and that for a range of shapes.
STITCHED = ("off", "persistent")
# And in other precisions, each with its largest error and least cosine. A clipped value can put one element far off.
PRECISIONS = {"bf16": (4e-2, 0.999), "int8": (0.5, 0.99), "fp8": (0.5, 0.99), "fp8-dynamic": (0.5, 0.99)}
MMA_SYNC = "mma.sync"  # the templates of the chips before Hopper, compiled for Hopper
BUILDS = ("untuned", "dynamic", MMA_SYNC, *STITCHED, *PRECISIONS)
CALIBRATION_BATCH = 4
REPLAYS = 20
SETTLING_SECONDS, MOST_SETTLING_REPLAYS = 0.12, 100
SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Settings:
    peers: tuple[str, ...]
    target: str
    dynamic: bool
    exporter: str
    options: dict[str, Any]
    rounds: int
    launches: bool
    folder: Path
    slang: str | None
    tune: bool
    tuning: str
    replays: int


def parse_case(case: str) -> tuple[str, int, int]:
    name, *sizes = case.split(":")
    if name not in modules.IMAGE_MODELS | modules.TEXT_MODELS or len(sizes) > 2 or not all(map(str.isdecimal, sizes)):
        raise click.BadParameter(f"{case!r} is not MODEL[:BATCH[:TOKENS]], as in {', '.join(CASES)}")
    batch, tokens = (*map(int, sizes), *(1, 128)[len(sizes) :])
    return name, batch, tokens


def build_bundle(case: str, settings: Settings, contender: str = OURS) -> Path:
    name, batch, tokens = parse_case(case)
    model = settings.folder / f"{name}-{settings.exporter}.onnx"
    exported = model.with_suffix(".exported")
    with FileLock(model.with_suffix(".busy")):
        if not exported.exists():
            modules.export(name, model, settings.exporter)
            exported.touch()
    sizes = {"batch": (batch, 64)} | ({"tokens": (tokens, 512)} if name in modules.TEXT_MODELS else {})
    is_dynamic = settings.dynamic or contender == "dynamic"
    dims = {
        dimension: {"min": 1, "max": max(size, most), "typical": size} if is_dynamic else size
        for dimension, (size, most) in sizes.items()
    }
    recipe = settings.folder / f"{case.replace(':', '-')}-{contender}.yaml"
    content = {"model": model.name, "dims": dims, "target": settings.target, "precision": "fp16"}
    if contender == VULKAN:
        content |= {"target": VULKAN} | ({"compiler": settings.slang} if settings.slang else {})
    if contender in PRECISIONS:
        content |= {"precision": contender.removesuffix("-dynamic")}
    if contender in ("int8", "fp8"):
        # Calibration runs in NumPy, so the bundle also takes a small batch. Its samples are not the timed input.
        few, samples = min(batch, CALIBRATION_BATCH), recipe.with_suffix(".npz")
        np.savez(samples, x=modules.make_input(name, few, tokens, seed=2).numpy())
        batches = dims["batch"] if is_dynamic else {"min": few, "max": batch, "typical": batch}
        content |= {"samples": samples.name, "dims": dims | {"batch": batches}}
    content |= {"stitch": contender if contender in STITCHED else "graph"}
    recipe.write_text(yaml.safe_dump(content | settings.options))
    recipe.with_suffix(".lock").unlink(missing_ok=True)
    bundle = recipe.with_suffix(".bundle")
    if contender == MMA_SYNC:
        build_without_hopper_features(recipe, bundle)
    else:
        run_command("build", recipe, "-o", bundle)
    return bundle


def build_without_hopper_features(path: Path, bundle: Path) -> None:
    """With an A100's features and shared memory, and an H100's SMs and rates. There mma.sync has 5/8 of wgmma's."""
    recipe, hopper, ampere = load_recipe(path), CHIPS["sm_90a"], CHIPS["sm_80"]
    memory = {"shared_bytes": ampere.shared_bytes, "least_shared_bytes": ampere.least_shared_bytes}
    chip = replace(hopper, features=ampere.features, macs_per_cycle=hopper.macs_per_cycle * 5 // 8, **memory)
    (options,) = recipe.targets
    target = chip_target(options.arch, chip)
    lowered = lower(import_model(recipe.model, recipe.interface), target, options, Dump(None, ""))
    sources = target.backend.render(list(lowered.kernels.values()))
    write_bundle(bundle, [compile_lowered(lowered, sources, target, options)])


def run_command(*arguments: object) -> None:
    command = [sys.executable, "-m", "buildsys", *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if process.returncode:
        raise RuntimeError(process.stderr[-3000:])


class Case:
    def __init__(self, case: str, settings: Settings) -> None:
        self.settings, self.result = settings, Result(case)
        self.stream = torch.cuda.Stream()
        self.contenders: dict[str, tuple[Callable[[], None], torch.Tensor]] = {}
        self.cosines: dict[str, float] = {}  # the least of any member of the batch
        self.vulkan: buildsys_runtime.Context | None = None
        self.alive: list[object] = []  # what the captured graphs point into
        torch.cuda.set_stream(self.stream)
        torch.set_grad_enabled(False)
        name, batch, tokens = parse_case(case)
        others = [p for p in settings.peers if p in (*BUILDS, VULKAN) and p != "untuned"]
        with ProcessPoolExecutor(1 + len(others), SPAWN) as pool:
            building = pool.submit(build_bundle, case, settings)
            own = {p: pool.submit(build_bundle, case, settings, p) for p in others}
            own["untuned"] = building
            module, self.input = modules.Module(name).cuda(), modules.make_input(name, batch, tokens).cuda()
            torch.backends.cudnn.allow_tf32 = False
            self.reference = module(self.input)
            module = module.half().to(
                memory_format=torch.channels_last if name in modules.CONVOLUTIONAL_MODELS else torch.preserve_format
            )
            for peer in settings.peers:
                with self.recording_failure(peer):
                    if peer == VULKAN:
                        self.add_vulkan(own[peer].result())
                    elif peer in BUILDS:
                        self.contenders[peer] = self.bind(own[peer].result())
                    else:
                        self.add_peer(peer, module)
            with self.recording_failure(OURS):
                self.bundle = building.result()
        torch.cuda.synchronize()

    @contextmanager
    def recording_failure(self, contender: str) -> Iterator[None]:
        with self.result.recording_failure(contender):
            yield
        if contender in self.result.failures:
            self.contenders.pop(contender, None)

    def add_peer(self, peer: str, module: Any) -> None:
        function = torch.compile(module) if peer == "compile" else module
        self.alive.append(function)
        self.contenders[peer] = capture(partial(function, self.input), self.stream)

    def add_vulkan(self, bundle: Path) -> None:
        """Its tensors stay on the device too."""
        model = buildsys_runtime.load(bundle, VULKAN)
        given = buildsys_runtime.DeviceArray(model, self.input.cpu().numpy())
        output = buildsys_runtime.DeviceArray(model, torch.full_like(self.reference, torch.nan).cpu().numpy())
        context = model.context()
        context.bind({"x": given}, {"y": output})
        self.alive += [model, given]
        context.submit()
        context.wait()
        self.result.errors[VULKAN] = checked_error(output.numpy(), self.reference.cpu().numpy(), 1e-2)
        self.vulkan = context

    def bind(self, bundle: Path, stitch: str | None = None) -> tuple[Callable[[], None], torch.Tensor]:
        self.model = buildsys_runtime.load(bundle, "cuda", stitch=stitch)
        self.context, output = self.model.context(), torch.empty_like(self.reference)
        self.context.bind({"x": self.input}, {"y": output}, stream=self.stream.cuda_stream)
        self.result.launches = sum(map(bool, self.context.kernels()))
        return self.context.submit, output

    def tune(self) -> None:
        with self.recording_failure(OURS):
            recipe, self.bundle = self.bundle.with_suffix(".yaml"), self.bundle.with_suffix(".tuned.bundle")
            run_command("tune", recipe, *shlex.split(self.settings.tuning))
            run_command("build", recipe, "-o", self.bundle)

    def check(self, contender: str) -> None:
        replay, output = self.contenders[contender]
        for _ in range(3):
            output.fill_(torch.nan)
            replay()
        if contender == OURS:
            self.context.wait()
        actual, expected = output.cpu().numpy(), self.reference.cpu().numpy()
        self.result.errors[contender] = checked_error(actual, expected, *PRECISIONS.get(contender, (1e-2, 0.9999)))
        self.cosines[contender] = min(map(cosine_of, actual, expected))

    def check_replays(self) -> None:
        replay, output = self.contenders[OURS]
        first, changed = output.view(torch.int16).clone(), torch.zeros((), dtype=torch.int64, device="cuda")
        for _ in range(self.settings.replays):
            output.fill_(torch.nan)
            replay()
            changed += (output.view(torch.int16) != first).any()
        if changed.item():
            raise ValueError(f"{changed.item()} of {self.settings.replays} replays gave other bits than the first")
        print(f"{self.result.case}: {self.settings.replays} replays gave identical bits", flush=True)

    def measure(self) -> Result:
        if OURS not in self.result.failures:
            with self.recording_failure(OURS):
                self.contenders[OURS] = self.bind(self.bundle)
        for contender in list(self.contenders):
            with self.recording_failure(contender):
                self.check(contender)
        timers = {name: partial(settled_milliseconds, replay) for name, (replay, _) in self.contenders.items()}
        if self.vulkan:
            timers[VULKAN] = partial(host_milliseconds, self.vulkan)
        self.result.rounds = interleave(timers, self.settings.rounds)
        for name in PRECISIONS.keys() & self.result.rounds.keys() if OURS in self.result.rounds else ():
            gain = self.result.median(OURS) / self.result.median(name)
            accuracy = f"error {self.result.errors[name]:.1e}, least cosine {self.cosines[name]:.5f}"
            print(f"{self.result.case}: {name} is {gain:.2f} times as fast as fp16; {accuracy}", flush=True)
        if self.settings.replays and OURS in self.result.errors:
            with self.recording_failure("the replays"):
                self.check_replays()
        if self.settings.launches and OURS in self.result.errors:
            with self.recording_failure("the table of launches"):
                self.bind(self.bundle, stitch="off")
                print_launches(self.result.case, self.model, self.context)
        return self.result


def capture(function: Callable[[], torch.Tensor], stream: torch.cuda.Stream) -> tuple[Callable[[], None], torch.Tensor]:
    """Warms a PyTorch function up, which compiles it if it is to be. Returns its graph's replay, and its output."""
    from torch._inductor import config

    config.freezing = True
    torch.backends.cudnn.benchmark = True
    for _ in range(3):
        function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = function()
    return graph.replay, output


def print_launches(case: str, model: buildsys_runtime.Model, context: buildsys_runtime.Context) -> None:
    """Kernels overlap in a graph, so the model must have been loaded to launch them one at a time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(REPLAYS):
            context.submit()
        context.wait()
    times = defaultdict(list)
    for event in profile.events():
        times[event.name].append(event.device_time)
    print(f"\n{case}: total us, launches, us each, kernel, first node")
    kernels = model.manifest["targets"][model.target]["kernels"]
    for kernel in sorted(kernels, key=lambda kernel: -sum(times[kernel["name"]])):
        if each := times[kernel["name"]]:
            numbers = f"{sum(each) / REPLAYS:8.1f} {len(each) / REPLAYS:3.0f} {sum(each) / len(each):7.1f}"
            print(numbers, kernel["name"], *kernel["nodes"][:1], flush=True)


def settled_milliseconds(replay: Callable[[], None]) -> float:
    """A card at its power limit takes a tenth of a second to settle, and until then a time depends on what ran before.

    Runs that are short enough to stop sooner do not reach that limit.
    """
    deadline = time.perf_counter() + SETTLING_SECONDS
    for _ in range(MOST_SETTLING_REPLAYS // 5):
        if time.perf_counter() < deadline:
            milliseconds(replay, 4)
    return milliseconds(replay)


def milliseconds(replay: Callable[[], None], replays: int = REPLAYS) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    replay()
    start.record()
    for _ in range(replays):
        replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / replays


def host_milliseconds(context: buildsys_runtime.Context) -> float:
    """CUDA's events cannot see a Vulkan queue. The runs are queued back to back, as the other contenders' are."""
    context.submit()
    context.wait()
    start = time.perf_counter()
    for _ in range(REPLAYS):
        context.submit()
    context.wait()
    return (time.perf_counter() - start) * 1e3 / REPLAYS


def serve(name: str, prepare: Callable[[str], Any], parent: Connection) -> None:
    case = prepare(name)
    parent.send("ready")
    if parent.recv() == "tune":
        case.tune()
        parent.send("ready")
        parent.recv()
    with turn_at_the_device():
        parent.send(case.measure())
    parent.recv()  # Tearing down now would disturb the next case.


def tune_together(pipes: list[Connection]) -> None:
    start = time.perf_counter()
    for pipe in pipes:
        with suppress(EOFError, OSError):
            pipe.recv()
            pipe.send("tune")
    for pipe in pipes:
        pipe.poll(None)
    print(f"Tuned in {time.perf_counter() - start:.0f} s", flush=True)


def run_cases(cases: tuple[str, ...], prepare: Callable[[str], Any], tunes: bool = False) -> list[Result]:
    """`prepare` makes a `Case`, or anything else that can `measure`."""
    workers, start = {}, time.perf_counter()
    for case in cases:
        ours, theirs = SPAWN.Pipe()
        process = SPAWN.Process(target=serve, args=(case, prepare, theirs))
        process.start()
        theirs.close()
        workers[case] = process, ours
    for _, pipe in workers.values():
        pipe.poll(None)
    print(f"Exported, built and compiled in {time.perf_counter() - start:.0f} s", flush=True)
    if tunes:
        tune_together([pipe for _, pipe in workers.values()])
    results = []
    for case, (_, pipe) in workers.items():
        try:
            pipe.recv()
            pipe.send("measure")
            results.append(result := pipe.recv())
            print(f"{case}:", ", ".join(f"{each} {result.median(each):.4f} ms" for each in result.rounds), flush=True)
        except (EOFError, OSError):
            results.append(Result(case, failures={OURS: "its process died; see above"}))
    for process, _ in workers.values():
        process.terminate()
        process.join()
    return results


@click.command(help=__doc__)
@click.argument("cases", nargs=-1)
@click.option(
    "--peers",
    default=",".join(PEERS),
    show_default=True,
    help="Also untuned, dynamic, mma.sync, off, persistent, bf16, int8, fp8, fp8-dynamic, vulkan; or none.",
)
@click.option("--tune", is_flag=True, help="Run `buildsys tune` on each case first.")
@click.option("--tuning", default="", help="More flags for `buildsys tune`.")
@click.option("--replays", type=click.IntRange(0), default=0, help="Check that this many runs give identical bits.")
@click.option("--slang", help="A folder with Slang's libraries, for 'vulkan' without the package.")
@click.option("--target", default="cuda:sm_90a", show_default=True)
@click.option("--dynamic", is_flag=True, help="Build for a range of shapes, with the case's as the typical one.")
@click.option("--exporter", type=click.Choice(["dynamo", "legacy"]), default="dynamo", show_default=True)
@click.option("--options", default="{}", help="More keys for every recipe, as YAML.")
@click.option("--rounds", type=click.IntRange(1), default=7, show_default=True)
@click.option("--launches", is_flag=True, help="Also print each kernel's time.")
@click.option("--folder", type=Path, default=ROOT / "build" / "bench", help="Keeps the models and bundles.")
@click.option("--json", "json_file", type=Path, help="Also write every round's time to this file.")
def main(cases: tuple[str, ...], peers: str, options: str, folder: Path, json_file: Path | None, **rest: Any) -> None:
    cases = tuple(dict.fromkeys(cases or CASES))
    for case in cases:
        parse_case(case)
    chosen = () if peers == "none" else tuple(peers.split(","))
    if not set(chosen) <= {*PEERS, *BUILDS, VULKAN}:
        raise click.BadParameter(f"the peers are {', '.join(PEERS + BUILDS)} and {VULKAN}")
    if not torch.cuda.is_available():
        raise click.UsageError("PyTorch finds no GPU")
    folder.mkdir(parents=True, exist_ok=True)
    threads = str(max(2, len(os.sched_getaffinity(0)) // len(cases)))
    os.environ.update(OMP_NUM_THREADS=threads, TORCHINDUCTOR_COMPILE_THREADS=threads)
    settings = Settings(chosen, options=yaml.safe_load(options), folder=folder.resolve(), **rest)
    results = run_cases(cases, partial(Case, settings=settings), settings.tune)
    if json_file:
        json_file.write_text(json.dumps([asdict(result) for result in results], indent=1))
    title = f"\n{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, fp16, median of {rest['rounds']} rounds"
    sys.exit(0 if report(title, results, chosen) else 1)


if __name__ == "__main__":
    main()
