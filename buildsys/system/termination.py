"""Lets a process that is told to end clean up first."""

from __future__ import annotations

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from buildsys.system.children import stop_children
from buildsys.system.scratch import remove_own_folders, sweep

_SIGNALS = (signal.SIGTERM, signal.SIGHUP)
_GRACE_SECONDS = 2


class _Terminated(BaseException):
    pass


@contextmanager
def cleaning_up() -> Iterator[None]:
    """Sweeps up after killed processes, and unwinds the block before SIGTERM or SIGHUP ends this one.

    A signal that the program ignores, as under `nohup`, or handles itself is left to it.
    """
    sweep()
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in _SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    received: list[int] = []

    def unwind(number: int, frame: object) -> None:
        received.append(number)
        if len(received) == 1:  # `timeout` sends its signal twice, and the second must not cut the cleaning short.
            raise _Terminated

    if not numbers:
        yield
        return
    try:
        for number in numbers:
            signal.signal(number, unwind)
        with _deadline_after(unwind):
            yield
    finally:
        if received:
            _leave_nothing()
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        if received:
            signal.raise_signal(received[0])
            os._exit(128 + received[0])  # A container's first process is not ended by a signal that it does not handle.


@contextmanager
def _deadline_after(handler: object) -> Iterator[None]:
    """Python runs no handler while its main thread is in native code, such as a kernel. So a thread listens too."""
    (reading, writing), finished = os.pipe(), threading.Event()

    def listen() -> None:
        while heard := os.read(reading, 1):
            if signal.getsignal(heard[0]) in (handler, signal.default_int_handler):
                stop_children()  # This wakes a main thread that waits for them, if the signal went to another.
            if signal.getsignal(heard[0]) is handler and not finished.wait(_GRACE_SECONDS):
                _leave_nothing()
                os._exit(128 + heard[0])
        os.close(reading)

    os.set_blocking(writing, False)
    if (earlier := signal.set_wakeup_fd(writing)) != -1:  # An event loop needs it.
        signal.set_wakeup_fd(earlier)
    threading.Thread(target=listen, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
        if (current := signal.set_wakeup_fd(-1)) != writing:
            signal.set_wakeup_fd(current)
        os.close(writing)


def _leave_nothing() -> None:
    stop_children()
    remove_own_folders()
