"""Models and contexts. All the work is done by the C library."""

from __future__ import annotations

import ctypes
import itertools
import json
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack

import numpy as np

from buildsys_runtime.arrays import DEFAULT_STREAM, Array, View, numpy_dtype, view_of
from buildsys_runtime.library import DEVICE, HOST, Error, LoadOptions, Status, Tensor, dtype_number, library, text
from buildsys_runtime.sequences import PART, with_lists

if TYPE_CHECKING:
    from buildsys_runtime.text.encoder import Encoder
    from buildsys_runtime.text.generator import Generation, Generator, Prompt, Sampling
    from buildsys_runtime.text.tokenizer import Tokenizer


class Limits(TypedDict, total=False):
    """For a bundle with a task. Only `step_tokens` bears on embedding and reranking."""

    step_tokens: int  # the most that one run computes
    cache_tokens: int  # the KV cache's size
    max_running: int
    max_waiting: int
    share_prefixes: bool


@dataclass(frozen=True)
class TensorInfo:
    name: str
    dtype: str  # NumPy's name for it
    shape: tuple[int | str, ...]  # a string where the extent depends on the inputs


def load(
    bundle: str | os.PathLike[str] | bytes | bytearray | memoryview,
    target: str | None = None,
    *,
    threads: int | None = None,
    device: int = 0,
    sha256: str | None = None,
    cpu_level: str | None = None,
    stitch: str | None = None,
    driver_library: str | os.PathLike[str] | None = None,
    module_folder: str | os.PathLike[str] | None = None,
    **limits: Unpack[Limits],
) -> Model:
    """Loads a bundle from its path, the folder it was unpacked into, or its bytes. Raises `Error`.

    With no `target`, it takes the best one that fits the machine. A bundle holds native code: load only trusted ones,
    and give `sha256` to accept only the one that a lock file names. `buildsys_runtime.h` describes every option.
    """
    if unknown := limits.keys() - Limits.__annotations__.keys():
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown)!r}")
    for name, number in (("threads", threads or 0), ("device", device), *limits.items()):
        if not hasattr(number, "__index__"):
            raise Error(f"{name} must be a whole number, not {number!r}")
    options = LoadOptions(size=ctypes.sizeof(LoadOptions), device=device, threads=threads or 0)
    texts = dict(target=target, sha256=sha256, cpu_level=cpu_level, stitch=stitch)
    for name, value in (texts | dict(driver_library=driver_library, module_folder=module_folder)).items():
        setattr(options, name, None if value is None else os.fsencode(value))
    handle = ctypes.c_void_p()
    if isinstance(bundle, bytes | bytearray | memoryview):
        source: bytes | Path = bytes(bundle)
        library().buildsys_load_memory(source, len(bytes(source)), options, handle)
    else:
        source = Path(os.fsdecode(bundle))
        library().buildsys_load(os.fsencode(bundle), options, handle)
    first, *others = itertools.takewhile(
        lambda name: name is not None, (library().buildsys_entry_name(handle, n) for n in itertools.count())
    )
    model = Model(handle, device, text(first))
    for name in others:  # Each is loaded from the one before, and so shares weights with all of them.
        earlier, handle = handle, ctypes.c_void_p()
        library().buildsys_load_entry(earlier, name, options, handle)
        model._others[text(name)] = Model(handle, device, text(name))
    for each in (model, *model._others.values()):
        each._keep_tokenizer(source)
        each._limits = limits
    return model


def devices() -> dict[str, list[str] | str]:
    """For each back end of the runtime, a description of each device; or why it has none."""
    found: dict[str, list[str] | str] = {}
    description = ctypes.create_string_buffer(256)
    for backend in itertools.takewhile(bool, map(library().buildsys_backend, itertools.count())):
        names: list[str] = []
        try:
            while True:
                library().buildsys_describe_device(backend, len(names), description, len(description))
                names.append(text(description.value))
        except Error as error:
            found[text(backend)] = names or str(error)
    return found


class _Resource:
    """Owns a handle, which is freed by `close`, at the end of a `with` block, or when the object is dropped."""

    def __init__(self, handle: ctypes.c_void_p, free: Callable[[ctypes.c_void_p], None]) -> None:
        self._open_handle: ctypes.c_void_p | None = handle
        self._free = weakref.finalize(self, free, handle)
        self._free.atexit = False  # Another thread may still be running it then.

    @property
    def _handle(self) -> ctypes.c_void_p:
        if self._open_handle is None:
            raise Error(f"the {type(self).__name__.lower()} is closed")
        return self._open_handle

    def close(self) -> None:
        self._open_handle = None
        self._free()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Model(_Resource):
    """A loaded bundle, which any number of threads may run at once. It is its own first entry point."""

    def __init__(self, handle: ctypes.c_void_p, device_index: int, entry_name: str = "") -> None:
        super().__init__(handle, library().buildsys_model_free)
        self.entry_name = entry_name
        self._others: dict[str, Model] = {}
        self.target = text(library().buildsys_model_target(handle))
        self.device = text(library().buildsys_model_device(handle))
        self.device_index = device_index
        self.inputs = _describe(library().buildsys_input_info, handle)
        self.optional_inputs = _describe(library().buildsys_optional_input_info, handle)  # They have defaults.
        self.outputs = _describe(library().buildsys_output_info, handle)
        self._has_sequences = any(PART.fullmatch(info.name) for info in self.outputs)
        self.has_state = bool(library().buildsys_has_state(handle))
        self._idle: list[Context] = []
        # With state there is one sequence of runs, so threads take turns at one context.
        self._turn: AbstractContextManager[object] = threading.Lock() if self.has_state else nullcontext()
        self._limits: Limits = {}
        self._tokenizer_file = b""
        self._starting = threading.Lock()
        self._encoder: Encoder | None = None
        self._generator: Generator | None = None

    def __repr__(self) -> str:
        return f"<buildsys_runtime.Model for {self.target} on {self.device}>"

    @cached_property
    def manifest(self) -> dict[str, Any]:
        return dict(json.loads(self._manifest_text()))

    @property
    def interface(self) -> Mapping[str, Any]:
        """The part of the manifest that describes this entry point."""
        return dict(self.manifest["entries"][self.entry_name]) if self.entry_name else self.manifest

    @property
    def task(self) -> str | None:
        return self.interface.get("task")

    @property
    def entries(self) -> tuple[str, ...]:
        """The names of the bundle's entry points; none unless the recipe has `entries`."""
        return (self.entry_name, *self._others) if self.entry_name else ()

    def entry(self, name: str | None) -> Model:
        """The entry point with that name, with inputs and outputs of its own."""
        if name in (None, self.entry_name):
            return self
        if name not in self._others:
            raise Error(
                f"the bundle has no entry point {name!r}; it has {', '.join(map(repr, self.entries)) or 'none'}"
            )
        return self._others[name]

    def context(self) -> Context:
        return Context(self)

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        stream: int | None = None,
        entry: str | None = None,
    ) -> dict[str, Any]:
        """As `Context.run`, on a context that no other thread is using. An output that is a sequence is a list."""
        if (model := self.entry(entry)) is not self:
            return model.run(inputs, outputs, stream=stream)
        with self._turn:
            try:
                context = self._idle.pop()
            except IndexError:
                context = self.context()
            try:
                results = context.run(inputs, outputs, stream=stream)
                return with_lists(results) if self._has_sequences and not outputs else results
            finally:
                self._idle.append(context)

    def generate(self, prompt: Prompt, **sampling: Unpack[Sampling]) -> Generation:
        """Starts an answer to text, token ids or chat messages. Iterating over it gives the pieces of its text."""
        from buildsys_runtime.text.generator import Generation

        return Generation(self.generator(), prompt, sampling)

    def generator(self) -> Generator:
        """What `generate` runs on. The first call reserves the KV cache."""
        from buildsys_runtime.text.generator import Generator

        self._require("generate")
        with self._starting:
            self._generator = self._generator or Generator(self, self._limits)
            return self._generator

    def embed(self, texts: Iterable[str] | Iterable[Sequence[int]], *, truncate: bool = False) -> Array:
        """A float32 row for each text, or list of token ids. One that is too long is an error, unless `truncate`."""
        return self.encoder("embed").embed(texts, truncate).result()

    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = False) -> Array:
        """A score for each document, higher where it answers the query better."""
        return self.encoder("rerank").rerank(query, documents, truncate).result()

    def encoder(self, task: str) -> Encoder:
        """What `embed` and `rerank` run on, for a caller that must not block."""
        from buildsys_runtime.text.encoder import Encoder

        self._require(task)
        with self._starting:
            self._encoder = self._encoder or Encoder(self, self.tokenizer, self._limits.get("step_tokens"))
            return self._encoder

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if not self._tokenizer_file:
            return None
        from buildsys_runtime.text.tokenizer import Tokenizer

        return Tokenizer(self._tokenizer_file)

    def reset(self) -> None:
        """Forgets the state that `run` keeps. A context's is its own."""
        with self._turn:
            for context in self._idle if self.has_state else ():
                context.reset()
        for other in self._others.values():
            other.reset()

    def close(self) -> None:
        self._idle.clear()
        with self._starting:
            if self._encoder:
                self._encoder.close()
            if self._generator:
                self._generator.engine.close()
            self._encoder = self._generator = None
            for other in self._others.values():
                other.close()
            super().close()

    def _require(self, task: str) -> None:
        if self.task != task:
            has = f"its task is {self.task}" if self.task else "it has no task"
            raise Error(f"the bundle cannot {task}, since {has}: that needs `task: {task}` in its recipe")

    def _manifest_text(self) -> bytes:
        size = ctypes.c_size_t()
        address = library().buildsys_model_manifest(self._handle, size)
        return ctypes.string_at(address, size.value)

    def _keep_tokenizer(self, bundle: Path | bytes) -> None:
        """Now, since the bundle may be overwritten later. Most have none, and are spared parsing the manifest."""
        if b'"tokenizer"' in self._manifest_text() and (listed := self.interface.get("text", {}).get("tokenizer")):
            from buildsys_runtime.contents import read_listed

            self._tokenizer_file = read_listed(bundle, listed)


class Context(_Resource):
    """The memory and threads of one run at a time. It keeps its model's weights alive."""

    def __init__(self, model: Model) -> None:
        handle = ctypes.c_void_p()
        library().buildsys_context_create(model._handle, handle)
        super().__init__(handle, library().buildsys_context_free)
        self._inputs = {info.name: info for info in (*model.inputs, *model.optional_inputs)}
        self._required = len(model.inputs)
        self._outputs = {info.name: info for info in model.outputs}
        self._device_index = model.device_index
        self._has_default_stream = model.target.startswith("cuda")
        self._model = model._handle  # The context retains it.
        self._shapes_depend_on_data = bool(library().buildsys_shapes_depend_on_data(model._handle))
        self._has_state = model.has_state
        self._entry_name, self._other_models = model.entry_name, model._others
        self._others: dict[str, Context] = {}
        self._launches: int = library().buildsys_launch_count(model._handle)
        self._bound: list[View] | None = None
        self._in_use: list[list[View]] = []  # by runs that were submitted and not waited for

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Mapping[str, Any] | None = None,
        *,
        stream: int | None = None,
        entry: str | None = None,
    ) -> dict[str, Any]:
        """Runs an entry point, the first by default, and returns every output by name. The rest is as for `bind`."""
        if entry is not None and entry != self._entry_name:
            if entry not in self._other_models:
                raise Error(f"the bundle has no entry point {entry!r}")
            if entry not in self._others:
                self._others[entry] = self._other_models[entry].context()
            return self._others[entry].run(inputs, outputs, stream=stream)
        if self._shapes_depend_on_data and (outputs is None or (isinstance(outputs, Mapping) and not outputs)):
            self._bound = None
            self._bind_inputs(inputs, stream)
            return {
                name: self._copy_output(position, info) for position, (name, info) in enumerate(self._outputs.items())
            }
        results = self._bind(inputs, outputs, stream, kept=False)
        try:
            library().buildsys_run(self._handle)
        finally:
            self._bound = None
        self._in_use.clear()
        return results

    def bind(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None = None, *, stream: int | None = None
    ) -> dict[str, Any]:
        """Checks and binds arrays for `submit`, and returns the outputs, which each run then fills.

        An array is NumPy's, or anything with DLPack or `__cuda_array_interface__`. An output that is not in `outputs`
        becomes a new NumPy array. `stream` is a CUDA stream's handle; with device arrays it defaults to the stream
        that they name, or else to the default stream. Each run reads the inputs in place, so they must be contiguous.
        """
        return self._bind(inputs, outputs, stream, kept=True)

    def _bind(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, Any] | None, stream: int | None, *, kept: bool
    ) -> dict[str, Any]:
        self._bound = None
        self._refuse_a_hidden_run()
        outputs = {} if outputs is None else outputs
        _check_names("output", outputs, self._outputs)
        views = self._bind_inputs(inputs, stream, kept)
        results = {}
        for position, (name, info) in enumerate(self._outputs.items()):
            shape = self._output_shape(position)
            array = results[name] = outputs[name] if name in outputs else np.empty(shape, numpy_dtype(info.dtype))
            view = view_of(array, f"output {name!r}", stream, written=True)
            if (view.dtype, view.shape) != (info.dtype, shape):
                raise Error(
                    f"output {name!r} is {view.dtype} {list(view.shape)}, but must be {info.dtype} {list(shape)}"
                )
            capacity = math.prod(shape) * library().buildsys_dtype_bytes(dtype_number(info.dtype))
            library().buildsys_set_output(self._handle, position, view.address, capacity, view.memory)
            views.append(view)
        library().buildsys_set_stream(self._handle, self._choose_stream(views, stream))
        self._bound = views
        return results

    def output_shapes(self, inputs: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        """The shape that each output has for these inputs. It runs only a model whose shapes depend on data."""
        self._bound = None
        self._refuse_a_hidden_run()
        self._bind_inputs(inputs, None)
        return {name: self._output_shape(position) for position, name in enumerate(self._outputs)}

    def submit(self, launch: int | str | None = None) -> None:
        """Starts a run on what is bound, without waiting; or only one launch, by its position or its kernel's name."""
        if self._bound is None:
            raise Error("nothing is bound: call bind() before submit()")
        if not self._in_use or self._in_use[-1] is not self._bound:
            self._in_use.append(self._bound)
        if isinstance(launch, str):
            position = ctypes.c_size_t()
            library().buildsys_find_launch(self._handle, launch.encode(), position)
            launch = position.value
        if launch is None:
            library().buildsys_submit(self._handle)
        else:
            library().buildsys_submit_launch(self._handle, launch)

    def wait(self) -> None:
        """Waits for every submitted run, and raises `Error` if one of them failed."""
        library().buildsys_wait(self._handle)
        self._in_use.clear()

    def kernels(self) -> list[str | None]:
        """The kernel of each launch at the latest shapes; None where there is nothing to do."""
        names, name = [], ctypes.c_char_p()
        for position in range(self._launches):
            library().buildsys_launch_kernel(self._handle, position, name)
            names.append(text(name.value) if name.value else None)
        return names

    def work(self, launch: int) -> tuple[int, int]:
        """The operations of a launch's GEMMs, and the bytes that it must move, at the latest shapes."""
        operations, moved = ctypes.c_int64(), ctypes.c_int64()
        library().buildsys_launch_work(self._handle, launch, operations, moved)
        return operations.value, moved.value

    def trace(self, capacity: int) -> tuple[Array, int]:
        """Runs what is bound. Returns a row of launch, lane, start and end for each task, and the room they need."""
        if self._bound is None:
            raise Error("nothing is bound: call bind() before trace()")
        tasks, count = np.empty((capacity, 4), np.int64), ctypes.c_size_t()
        library().buildsys_trace(self._handle, tasks.ctypes.data, capacity, count)
        return tasks[: count.value], count.value

    def reset(self) -> None:
        """Waits, then forgets the bindings and whatever earlier runs left behind."""
        self._bound = None
        library().buildsys_context_reset(self._handle)
        self._in_use.clear()
        for other in self._others.values():
            other.reset()

    def close(self) -> None:
        self._others.clear()
        super().close()

    def _refuse_a_hidden_run(self) -> None:
        if self._shapes_depend_on_data and self._has_state:
            raise Error("only a run tells this model's output shapes, and it would move the state on: use run(inputs)")

    def _bind_inputs(self, inputs: Mapping[str, Any], stream: int | None, kept: bool = False) -> list[View]:
        _check_names("input", inputs, self._inputs)
        views = []
        for position, (name, info) in enumerate(self._inputs.items()):
            if name not in inputs and position >= self._required:
                library().buildsys_set_input(self._handle, position, None)
                continue
            if name not in inputs:
                raise Error(f"input {name!r} is missing; the model takes {_listed(self._inputs)}", Status.INVALID_INPUT)
            view = view_of(inputs[name], f"input {name!r}", stream, kept=kept)
            if view.dtype != info.dtype:
                raise Error(f"input {name!r} is {view.dtype}, but must be {info.dtype}", Status.INVALID_INPUT)
            shape = (ctypes.c_int64 * len(view.shape))(*view.shape)
            tensor = Tensor(view.address, view.memory, dtype_number(info.dtype), len(view.shape), shape)
            library().buildsys_set_input(self._handle, position, tensor)
            views.append(view)
        if self._shapes_depend_on_data:  # Only a run tells the outputs' shapes.
            for position in range(len(self._outputs)):
                library().buildsys_set_output(self._handle, position, None, 0, HOST)
            library().buildsys_set_stream(self._handle, self._choose_stream(views, stream))
            library().buildsys_run(self._handle)
        return views

    def _copy_output(self, position: int, info: TensorInfo) -> Array:
        tensor = Tensor()
        library().buildsys_get_output(self._handle, position, tensor)
        array = np.empty(tensor.shape[: tensor.rank], numpy_dtype(info.dtype))
        library().buildsys_copy(self._model, array.ctypes.data, HOST, tensor.data, tensor.memory, array.nbytes)
        return array

    def _output_shape(self, position: int) -> tuple[int, ...]:
        tensor = Tensor()
        library().buildsys_get_output(self._handle, position, tensor)
        return tuple(tensor.shape[: tensor.rank])

    def _choose_stream(self, views: list[View], stream: int | None) -> int | None:
        on_device = [view for view in views if view.memory == DEVICE]
        for view in on_device:
            if view.device not in (None, self._device_index):
                raise Error(f"an array is on device {view.device}, and the model on device {self._device_index}")
        if not self._has_default_stream:
            return stream
        if stream is not None:
            return stream or DEFAULT_STREAM
        streams = {DEFAULT_STREAM if view.device is not None else view.stream for view in on_device} - {None}
        if len(streams) > 1:
            raise Error("the arrays belong to different streams: order their work, and say which one with `stream`")
        return streams.pop() if streams else DEFAULT_STREAM if on_device else None


class DeviceArray(_Resource):
    """A copy of a NumPy array on a model's GPU, for callers with no array library of their own."""

    def __init__(self, model: Model, array: Array) -> None:
        source, address = np.asarray(array, order="C"), ctypes.c_void_p()
        self.shape, self.dtype = source.shape, source.dtype
        self._model = owner = model._handle
        library().buildsys_allocate(owner, source.nbytes, address)
        library().buildsys_model_retain(owner)

        def free(data: ctypes.c_void_p) -> None:
            library().buildsys_deallocate(owner, data)
            library().buildsys_model_free(owner)

        super().__init__(address, free)
        library().buildsys_copy(self._model, address, DEVICE, source.ctypes.data, HOST, source.nbytes)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        typestr = self.dtype.name if self.dtype.kind == "V" else self.dtype.str  # The protocol has no bfloat16.
        return {"version": 3, "data": (self._handle.value, False), "shape": self.shape, "typestr": typestr}

    def numpy(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        library().buildsys_copy(self._model, array.ctypes.data, HOST, self._handle, DEVICE, array.nbytes)
        return array


def _describe(info_at: Callable[..., Any], model: ctypes.c_void_p) -> tuple[TensorInfo, ...]:
    found: list[TensorInfo] = []
    while pointer := info_at(model, len(found)):
        info = pointer.contents
        shape = tuple(
            text(info.labels[axis]) if info.shape[axis] < 0 else info.shape[axis] for axis in range(info.rank)
        )
        found.append(TensorInfo(text(info.name), text(library().buildsys_dtype_name(info.dtype)), shape))
    return tuple(found)


def _check_names(noun: str, given: Mapping[str, Any], known: Mapping[str, TensorInfo]) -> None:
    if not hasattr(given, "keys"):
        raise Error(f"the {noun}s must be a mapping from names to arrays, not {type(given).__name__}")
    for name in given:
        if name not in known:
            raise Error(f"the model has no {noun} {name!r}; it has {_listed(known)}", Status.INVALID_INPUT)


def _listed(names: Mapping[str, TensorInfo]) -> str:
    return ", ".join(map(repr, names)) or "none"
