"""What tuning needs of a device besides the runtime: arrays on it, a clock, and a turn at it alone."""

from __future__ import annotations

import copy
import importlib
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import buildsys_runtime
import numpy as np
from filelock import FileLock

from buildsys.cache.store import Cache
from buildsys.ir.operations import Array


class Device:
    """Any device, through the runtime's own arrays and the host's clock."""

    stream: int | None = None

    def __init__(self, model: buildsys_runtime.Model) -> None:
        self.model = model

    def shared_with(self, model: buildsys_runtime.Model) -> Device:
        """The same device and clock, for another model that is loaded on it."""
        other = copy.copy(self)
        other.model = model
        return other

    def put(self, array: Array) -> Any:
        return array.copy() if self.model.target.startswith("cpu") else buildsys_runtime.DeviceArray(self.model, array)

    def seconds(self, context: buildsys_runtime.Context, submit: Callable[[], None]) -> float:
        """How long the work of `submit` takes, without what was submitted before."""
        context.wait()
        start = time.perf_counter()
        submit()
        context.wait()
        return time.perf_counter() - start

    def cool_down(self, busy_seconds: float) -> None:
        """Between timings that must tell small differences apart. A CPU would only go to sleep."""
        if not self.model.target.startswith("cpu"):
            time.sleep(busy_seconds)  # At half load a GPU stays under its power limit, and its clock holds still.


@dataclass(frozen=True)
class _CudaArray:
    allocation: object
    __cuda_array_interface__: dict[str, Any]


class CudaDevice(Device):
    """Through pycuda. Events queue up behind earlier work, so a kernel that outruns the host is still timed truly."""

    def __init__(self, model: buildsys_runtime.Model, driver: Any) -> None:
        super().__init__(model)
        self.driver, self.queue, self.start, self.end = driver, driver.Stream(), driver.Event(), driver.Event()
        self.stream = self.queue.handle

    def put(self, array: Array) -> Any:
        allocation = self.driver.mem_alloc(max(1, array.nbytes))
        if array.nbytes:
            self.driver.memcpy_htod(allocation, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        typestr = array.dtype.name if array.dtype.kind == "V" else array.dtype.str  # The protocol has no bfloat16.
        interface = {"version": 3, "data": (int(allocation), False), "shape": array.shape, "typestr": typestr}
        return _CudaArray(allocation, interface)

    def seconds(self, context: buildsys_runtime.Context, submit: Callable[[], None]) -> float:
        with suppress(self.driver.Error):  # If a kernel has failed, the runtime says so below.
            self.start.record(self.queue)
            submit()
            self.end.record(self.queue)
            self.end.synchronize()
        context.wait()
        return float(self.end.time_since(self.start)) / 1e3


def has_events() -> bool:
    return _pycuda() is not None


@contextmanager
def device_of(model: buildsys_runtime.Model) -> Iterator[Device]:
    driver = _pycuda() if model.target.startswith("cuda") else None
    if driver is None:
        yield Device(model)
        return
    driver.init()
    context = driver.Device(model.device_index).retain_primary_context()  # which the runtime works in too
    context.push()
    try:
        yield CudaDevice(model, driver)
    finally:
        context.pop()


def turn_at_the_device() -> FileLock:
    """Processes that share a cache compile side by side, and time one at a time."""
    folder = Cache.from_environment().folder
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / "tuning.lock")


def _pycuda() -> Any:
    try:
        return importlib.import_module("pycuda.driver")
    except ImportError:
        return None
