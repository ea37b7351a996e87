"""The run that `bench` and `profile` repeat: its inputs, and for a bundle with state the runs that lead up to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from buildsys_runtime.arrays import Array, View, numpy_dtype
from buildsys_runtime.library import HOST, Error
from buildsys_runtime.model import Context, DeviceArray, Model
from buildsys_runtime.samples import read_arrays, with_model_types

_USUAL_PAST = 512


class Runs:
    def __init__(self, model: Model, files: Sequence[Path], dims: Sequence[str]) -> None:
        if files and dims:
            raise Error("--dim is for generated inputs, so it cannot go with --input")
        if len(files) > 1 and not model.has_state:
            raise Error("--input is given more than once, which only a bundle with state can use")
        manifest, is_decoder = model.interface, model.interface.get("task") == "generate"
        given = [with_model_types(read_arrays(each), model) for each in files]
        *self._earlier, inputs = given or [(decoding_step if is_decoder else generate_inputs)(manifest, dims)]
        self.model, self.context, self.steps = model, model.context(), manifest["targets"][model.target]["steps"]
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        self.label = f"{files[-1] if files else 'generated inputs'}: {shapes}"
        if is_decoder and not files:
            self.label = f"a decoding step with batch={inputs['sizes'].shape[1]}, past={inputs['step'][2]}"
        self._inputs: Mapping[str, Any] = {n: x if isinstance(x, View) else x.copy("C") for n, x in inputs.items()}
        self._outputs: Mapping[str, Any] = {}
        self._bind()

    def move_to_device(self) -> None:
        sides = (self._inputs, self._outputs)
        self._inputs, self._outputs = (
            {n: x if isinstance(x, View) else DeviceArray(self.model, x) for n, x in side.items()} for side in sides
        )
        self._bind()

    def ready(self) -> Context:
        """The context, bound, and with its state as it is before the run."""
        if self.model.has_state:
            self._bind()
        return self.context

    def _bind(self) -> None:
        self.context.reset()
        for inputs in self._earlier:
            self.context.run(inputs)
        self._outputs = self.context.bind(self._inputs, self._outputs)


def _chosen_sizes(dims: Sequence[str], known: Mapping[str, Mapping[str, int]]) -> dict[str, int]:
    sizes = {}
    for name, _, size in (text.rpartition("=") for text in dims):
        if not name or not size.isdecimal():
            raise Error("--dim takes NAME=SIZE, as in batch=8")
        if name not in known:
            raise Error(f"the model has no dimension {name!r}; it has {', '.join(known) or 'none'}")
        if not known[name]["min"] <= int(size) <= known[name]["max"]:
            raise Error(f"{name} is {size}, but must be from {known[name]['min']} to {known[name]['max']}")
        sizes[name] = int(size)
    return sizes


def decoding_step(manifest: Mapping[str, Any], dims: Sequence[str]) -> dict[str, Any]:
    """What the engine gives the model when `batch` sequences, of `past` tokens each, get their next."""
    block_tokens, _, longest, _ = constants = manifest["inputs"][0]["typical_shape"][-4:]
    known, typical = manifest["dims"], manifest["dims"]["sampled"]["typical"]
    sizes = _chosen_sizes(dims, {"batch": known["sampled"] | {"min": 1}, "past": {"min": 0, "max": longest - 1}})
    batch, past = sizes.get("batch", typical), sizes.get("past", min(_USUAL_PAST, longest - 1))
    source = known["source_tokens"]["typical"] if "source_tokens" in known else 0
    blocks, row = max(past, source) // block_tokens + 1, np.arange(batch)
    tables = [
        (row, 1, past, row * blocks, source, row * blocks, past),
        (0, past, row * blocks * block_tokens + past, -1),
        (row, 0, 0, 0, 0, 0, 0),
        (np.arange(batch * blocks),),
    ]
    step = np.concatenate([np.stack(np.broadcast_arrays(*columns), 1).ravel() for columns in tables])
    shape = (0, batch, batch, 1, batch, 0, 0, batch * blocks, batch * blocks, *constants)
    encoded = {
        each["name"]: np.zeros((1, 0, *each["typical_shape"][2:]), numpy_dtype(each["dtype"]))
        for each in manifest["inputs"][2:]
    }
    # It has no elements, but NumPy refuses an array whose other extents multiply to more than 64 bits.
    empty = View(0, HOST, "int32", shape, None)
    return {"sizes": empty, "step": step.astype(np.int32), **encoded}


def generate_inputs(manifest: Mapping[str, Any], dims: Sequence[str]) -> dict[str, Array]:
    """Floats are normal. Everything else is 1, which keeps a mask open and is an index into any table of two rows."""
    sizes = _chosen_sizes(dims, manifest["dims"])
    random, inputs = np.random.default_rng(0), {}
    for tensor in manifest["inputs"]:
        axes = zip(tensor["shape"], tensor["typical_shape"], strict=True)
        shape, dtype = [sizes.get(extent, typical) for extent, typical in axes], tensor["dtype"]
        inputs[tensor["name"]] = np.asarray(
            random.standard_normal(shape) if "float" in dtype else np.ones(shape), numpy_dtype(dtype)
        )
    return inputs
