"""Checks and times MiniLM on a caller's GPU tensors and stream, from PyTorch and pycuda."""

from __future__ import annotations

import ctypes
import itertools
import mmap
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import buildsys_runtime
import click
import numpy as np
import torch
from buildsys_runtime.library import DEVICE, Tensor, library

import buildsys
from bench import ROOT, modules
from bench.method import checked_error, interleave

SHAPES = ((1, 16), (1, 128), (2, 37), (4, 64), (8, 128), (1, 311), (16, 50), (3, 200))
WIDTH, CALLS, INT64 = 384, 50, 7
RECIPE = """
model: minilm-caller.onnx
dims: {batch: {min: 1, max: 64, typical: 1}, tokens: {min: 1, max: 512, typical: 128}}
target: %s
precision: fp16
"""


def tensors(shape: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    return modules.make_input("minilm", *shape).cuda(), torch.full((*shape, WIDTH), torch.nan).half().cuda()


class Call:
    """Tensors of its own, and three ways to run on them."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.x, self.y = tensors(shape)
        self.input = Tensor(self.x.data_ptr(), DEVICE, INT64, 2, (ctypes.c_int64 * 2)(*shape))
        self.output = self.y.data_ptr(), self.y.nbytes, DEVICE

    def from_python(self, context: Any) -> None:
        context.run({"x": self.x}, {"y": self.y}, stream=torch.cuda.current_stream().cuda_stream)

    def from_c(self, context: Any) -> None:
        library().buildsys_set_input(context._handle, 0, self.input)
        library().buildsys_set_output(context._handle, 0, *self.output)
        self.replay(context)

    def replay(self, context: Any) -> None:
        library().buildsys_run(context._handle)


class Checks:
    def __init__(self, bundle: Path) -> None:
        self.model = buildsys_runtime.load(bundle, "cuda")
        self.module, self.stream = modules.Module("minilm").cuda(), torch.cuda.Stream()
        torch.cuda.set_stream(self.stream)

    def error(self, x: torch.Tensor, y: Any) -> float:
        return checked_error(y, self.module(x).cpu().numpy(), 1e-2)

    @contextmanager
    def without_host_copies(self, who: str) -> Iterator[None]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield
        names = [event.name for event in profile.events()]
        copies = Counter(name.split()[1] for name in names if name.startswith("Memcpy "))
        print(f"{who}: the profiler saw {len(names)} events, and these copies: {dict(copies)}")
        if copies.keys() != {"DtoD"}:
            raise ValueError("there should have been copies on the device, and no others")

    def between_late_work(self, who: str, stream: int, x: torch.Tensor, y: torch.Tensor, given: Sequence[Any]) -> None:
        """The stream fills `x` late and reads `y` at once, so only a run in its order gives the right answer."""
        context, late = self.model.context(), x.clone()
        self.stream.synchronize()
        context.run({"x": given[0]}, {"y": given[1]}, stream=stream)
        x.zero_(), y.zero_(), self.stream.synchronize()
        with self.without_host_copies(who), torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            seen = torch.empty_like(y)
            torch.cuda._sleep(400_000_000)
            x.copy_(late)
            context.bind({"x": given[0]}, {"y": given[1]}, stream=stream)
            context.submit()
            waited = torch.cuda.current_stream().query()
            seen.copy_(y)
            context.wait()
        if waited:
            raise ValueError("submit waited for the stream")
        print(f"{who}: in the stream's order, without waiting; error {self.error(late, seen.cpu().numpy()):.1e}")

    def pytorch(self) -> None:
        x, y = tensors((4, 64))
        self.between_late_work("PyTorch", self.stream.cuda_stream, x, y, (x, y))

    def pycuda(self) -> None:
        from pycuda import driver, gpuarray

        driver.init()
        driver.Device(0).retain_primary_context().push()
        try:
            stream, ids = driver.Stream(), modules.make_input("minilm", 4, 64).numpy()
            arrays = gpuarray.to_gpu(ids), gpuarray.empty((*ids.shape, WIDTH), np.float16)
            x, y = (torch.as_tensor(array, device="cuda") for array in arrays)  # the same memory
            self.between_late_work("pycuda", stream.handle, x, y, arrays)
        finally:
            driver.Context.pop()

    def imported(self) -> None:
        x, address = tensors((4, 64))[0], ctypes.c_void_p()
        y = np.frombuffer(mmap.mmap(-1, 4 * 64 * WIDTH * 2), np.float16).reshape(4, 64, WIDTH)
        library().buildsys_import(self.model._handle, y.ctypes.data, y.nbytes, address)
        interface = {"data": (address.value, False), "shape": y.shape, "typestr": y.dtype.str}
        for _ in range(3):
            y[:] = np.nan
            self.model.run({"x": x}, {"y": SimpleNamespace(__cuda_array_interface__=interface)})
        library().buildsys_unimport(self.model._handle, y.ctypes.data)
        print(f"imported host memory as an output: error {self.error(x, y):.1e}")

    def latency(self) -> None:
        """Each call is waited for. In `changing`, no call has the shape or the pointers of the one before."""
        changing = [Call(shape) for _ in range(CALLS) for shape in SHAPES]
        shared, steady = self.model.context(), [(Call(shape), self.model.context()) for shape in SHAPES]
        for call, context in (*steady * 3, *((call, shared) for call in changing)):
            call.from_python(context)
        for call in changing[-len(SHAPES) :]:
            self.error(call.x, call.y.cpu().numpy())
        by_shape: dict[tuple[str, Any], list[float]] = {}

        def timed(name: str, way: Callable[[Call, Any], None], calls: Sequence[tuple[Call, Any]]) -> float:
            for call, context in calls:
                start = time.perf_counter()
                way(call, context)
                by_shape.setdefault((name, tuple(call.x.shape)), []).append(time.perf_counter() - start)
            return 0

        repeated = [each for each in steady for _ in range(CALLS)]
        ways = {
            "C replay": (Call.replay, repeated),
            "C changing": (Call.from_c, [(call, shared) for call in changing]),
            "Python steady": (Call.from_python, repeated),
            "Python changing": (Call.from_python, [(call, shared) for call in changing]),
        }
        interleave({name: partial(timed, name, *way) for name, way in ways.items()}, 3)
        print("median us a call:", ", ".join(ways))
        for shape in SHAPES:
            times = [statistics.median(by_shape[name, shape]) * 1e6 for name in ways]
            excess = f"C {times[1] / times[0] - 1:+.0%}, Python {times[3] / times[2] - 1:+.0%}"
            print(f"  {shape!s:10}", *(f"{each:7.1f}" for each in times), "", excess)

    def cache(self) -> None:
        context, (x, y) = self.model.context(), tensors((8, 128))
        context.run({"x": x}, {"y": y})
        for count, (batch, tokens) in enumerate(itertools.product(range(1, 9), range(1, 129)), 1):
            given = x.view(-1)[: batch * tokens].view(batch, tokens)
            context.run({"x": given}, {"y": y.view(-1)[: batch * tokens * WIDTH].view(batch, tokens, WIDTH)})
            if count % 256 == 0:
                free, total = torch.cuda.mem_get_info()
                resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
                print(f"after {count} shapes: {(total - free) >> 20} MiB on the GPU, {resident >> 20} MiB on the host")


@click.command(help=__doc__)
@click.option("--target", default="cuda:sm_90a", show_default=True)
@click.option("--folder", type=Path, default=ROOT / "build" / "bench", help="Keeps the model and its bundle.")
def main(target: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    recipe = folder / "minilm-caller.yaml"
    recipe.write_text(RECIPE % target)
    modules.export("minilm", recipe.with_suffix(".onnx"), "dynamo")
    checks, failed = Checks(buildsys.build(recipe, recipe.with_suffix(".bundle"), lock=False)), False
    print(checks.model.device)
    # The profiler slows every later launch, so timing comes first.
    for check in (checks.latency, checks.cache, checks.imported, checks.pytorch, checks.pycuda):
        try:
            check()
        except Exception as error:
            failed = True
            print(f"{check.__name__} failed: {error!r}")
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
