"""The generation engine over token ids. A thread of its own steps it while there are requests."""

from __future__ import annotations

import ctypes
import logging
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import POINTER, byref, c_float, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias

import numpy as np

from buildsys_runtime.library import HOST, Error, Status, Tensor, dtype_number, library, text

if TYPE_CHECKING:
    from buildsys_runtime.model import Model

Finish: TypeAlias = Literal["stop", "length", "cancelled", "failed"]

ENCODER = "encoder"
MOST_LOGPROBS = 20
_FINISHES: tuple[Finish | None, ...] = (None, "stop", "length", "cancelled", "failed")
_LARGEST = 2**31 - 1


class Event(NamedTuple):
    """A request's last event has a `finish`. Log-probabilities are after penalties and before temperature."""

    token: int | None
    logprob: float
    top: tuple[tuple[int, float], ...]
    finish: Finish | None
    message: str
    status: int = 0  # of a failure


@dataclass(frozen=True)
class Statistics:
    """As `buildsys_engine_statistics`."""

    waiting: int
    running: int
    blocks: int
    free_blocks: int
    block_tokens: int
    max_length: int
    steps: int
    computed_tokens: int
    shared_tokens: int
    preemptions: int


class _Statistics(ctypes.Structure):
    _fields_ = (("size", c_size_t), *((each.name, c_int64) for each in fields(Statistics)))


class _Options(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("cache_tokens", c_int64),
        *((name, c_int32) for name in ("max_running", "max_waiting", "step_tokens", "no_prefix_sharing")),
        ("encoder", c_void_p),
    )


class _Request(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("prompt", c_void_p),
        ("prompt_count", c_size_t),
        ("end_tokens", c_void_p),
        ("end_count", c_size_t),
        ("max_tokens", c_int64),
        ("seed", c_uint64),
        ("temperature", c_float),
        ("top_p", c_float),
        ("top_k", c_int32),
        *((name, c_float) for name in ("presence_penalty", "frequency_penalty", "repetition_penalty")),
        ("top_logprobs", c_int32),
        ("source", POINTER(Tensor)),
    )


class _Event(ctypes.Structure):
    _fields_ = (
        ("request", c_uint64),
        ("finish", ctypes.c_int),
        ("token", c_int32),
        ("logprob", c_float),
        ("top_count", c_int32),
        ("top_tokens", c_int32 * MOST_LOGPROBS),
        ("top_logprobs", c_float * MOST_LOGPROBS),
        ("status", ctypes.c_int),
        ("message", ctypes.c_char_p),
    )


class Engine:
    """An option of 0 is chosen by the engine. Requests come from any thread, and share its steps."""

    def __init__(
        self,
        model: Model,
        cache_tokens: int = 0,
        max_running: int = 0,
        max_waiting: int = 0,
        step_tokens: int = 0,
        share_prefixes: bool = True,
    ) -> None:
        self.encoder = model.entry(ENCODER) if ENCODER in model.entries else None
        counts = map(_int32, (max_running, max_waiting, step_tokens, not share_prefixes))
        options = _Options(
            ctypes.sizeof(_Options), _int32(cache_tokens), *counts, self.encoder and self.encoder._handle
        )
        self._handle = c_void_p()
        library().buildsys_engine_create(model._handle, byref(options), byref(self._handle))
        self._free = weakref.finalize(self, library().buildsys_engine_free, self._handle)
        self._free.atexit = False  # Its thread may still be in a step.
        self._changed = threading.Condition()
        self._listeners: dict[int, Callable[[Event], None]] = {}
        self._thread: threading.Thread | None = None
        self._is_closed = False

    def submit(
        self,
        prompt: Sequence[int],
        on_event: Callable[[Event], None],
        *,
        source: Any = None,
        end_tokens: Sequence[int] = (),
        max_tokens: int = 0,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        repetition_penalty: float = 1.0,
        seed: int = 0,
        top_logprobs: int = 0,
    ) -> int:
        """Gives the request's number. `on_event` is called on the engine's thread, and should return at once.

        With an encoder, `source` is its input without the batch's axis, and `prompt` is the decoder's first tokens.
        """
        tokens, ends = _as_tokens(prompt), _as_tokens(end_tokens)
        top_k = 1 if c_float(top_p).value == 0 else top_k  # To the C library, 0 asks for the default.
        numbers = (_int32(max_tokens), seed % 2**64, temperature, top_p, _int32(top_k))
        penalties = (presence_penalty, frequency_penalty, repetition_penalty)
        pointers = (tokens.ctypes.data, tokens.size, ends.ctypes.data, ends.size)
        request, number = (
            _Request(ctypes.sizeof(_Request), *pointers, *numbers, *penalties, _int32(top_logprobs)),
            c_uint64(),
        )
        if source is not None:
            array = self._as_source(source)
            shape = (c_int64 * array.ndim)(*array.shape)
            request.source = ctypes.pointer(
                Tensor(array.ctypes.data, HOST, dtype_number(array.dtype.name), array.ndim, shape)
            )
        with self._changed:
            self._check_open()
            library().buildsys_engine_add(self._handle, byref(request), byref(number))
            self._listeners[number.value] = on_event
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="buildsys engine", daemon=True)
                self._thread.start()
            self._changed.notify_all()
        return number.value

    def cancel(self, number: int) -> None:
        with self._changed:
            if number in self._listeners:
                library().buildsys_engine_cancel(self._handle, number)

    def statistics(self) -> Statistics:
        found = _Statistics(ctypes.sizeof(_Statistics))
        with self._changed:
            self._check_open()
            library().buildsys_engine_measure(self._handle, byref(found))
        return Statistics(*(getattr(found, each.name) for each in fields(Statistics)))

    def close(self) -> None:
        """Cancels every request, and frees the cache."""
        with self._changed:
            self._is_closed = True
            for number in self._listeners:
                self.cancel(number)
            self._changed.notify_all()
            if (thread := self._thread) is None:
                self._free()
        if thread not in (None, threading.current_thread()):
            thread.join()

    def __enter__(self) -> Engine:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise Error("the engine is closed")

    def _as_source(self, source: Any) -> np.ndarray[Any, Any]:
        if self.encoder is None:
            raise Error("the model has no encoder to take a source", Status.INVALID_INPUT)
        wanted = next(each for each in self.encoder.inputs if "mask" not in each.name)
        if np.dtype(wanted.dtype).kind == "i":
            return _as_tokens(source).astype(wanted.dtype)[None]
        # The C library's refusals would count the batch's axis, which the caller does not give.
        shape = wanted.shape[1:]
        with suppress(TypeError, ValueError):
            array = np.ascontiguousarray(source, wanted.dtype)
            if all(want == has or isinstance(want, str) for want, has in zip(shape, array.shape, strict=True)):
                return array[None]
        raise Error(f"the source must be numbers of the shape {list(shape)}, with no batch axis", Status.INVALID_INPUT)

    def _run(self) -> None:
        events, count = POINTER(_Event)(), c_size_t()
        while self._has_work():
            try:
                library().buildsys_engine_step(self._handle, byref(events), byref(count))
            except Error:
                logging.getLogger("buildsys").exception("a step failed, and will be tried again")
                continue
            for each in events[: count.value]:
                self._deliver(each)

    def _has_work(self) -> bool:
        """An idle thread ends after a moment, so that it does not keep the engine alive."""
        with self._changed:
            self._changed.wait_for(lambda: self._listeners or self._is_closed, timeout=1)
            if not self._listeners:
                self._thread = None
                if self._is_closed:
                    self._free()
            return bool(self._listeners)

    def _deliver(self, raw: _Event) -> None:
        listed, finish = raw.top_count, _FINISHES[raw.finish]
        top = tuple(zip(raw.top_tokens[:listed], raw.top_logprobs[:listed], strict=True)) if listed else ()
        failure = (text(raw.message or b""), raw.status) if finish else ("", 0)
        event = Event(raw.token if raw.token >= 0 else None, raw.logprob, top, finish, *failure)
        with self._changed:
            listener = self._listeners.pop(raw.request) if finish else self._listeners[raw.request]
        try:
            listener(event)
        except Exception:
            logging.getLogger("buildsys").exception("a request's listener failed, so the request is cancelled")
            self.cancel(raw.request)


def _int32(number: int) -> int:
    """ctypes would wrap a number that is too large."""
    return max(-_LARGEST, min(int(number), _LARGEST))


def _as_tokens(tokens: Sequence[int]) -> np.ndarray[Any, np.dtype[np.int32]]:
    array = np.asarray(tokens)
    if array.ndim != 1 or (array.size and (array.dtype.kind not in "iu" or np.abs(array).max() > _LARGEST)):
        raise Error("tokens must be a list of token ids", Status.INVALID_INPUT)
    return np.ascontiguousarray(array, np.int32)
