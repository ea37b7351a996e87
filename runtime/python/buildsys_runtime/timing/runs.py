"""The run that `bench` and `profile` repeat: its inputs, and for a bundle with state the runs that lead up to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from buildsys_runtime.arrays import Array, numpy_dtype
from buildsys_runtime.library import Error
from buildsys_runtime.model import Context, DeviceArray, Model
from buildsys_runtime.samples import read_arrays, with_model_types


class Runs:
    def __init__(self, model: Model, files: Sequence[Path], dims: Sequence[str]) -> None:
        if files and dims:
            raise Error("--dim is for generated inputs, so it cannot go with --input")
        if len(files) > 1 and not model.has_state:
            raise Error("--input is given more than once, which only a bundle with state can use")
        manifest = model.interface
        given = [with_model_types(read_arrays(each), model) for each in files]
        *self._earlier, inputs = given or [generate_inputs(manifest, dims)]
        self.model, self.context, self.steps = model, model.context(), manifest["targets"][model.target]["steps"]
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in inputs.items())
        self.label = f"{files[-1] if files else 'generated inputs'}: {shapes}"
        self._inputs: Mapping[str, Any] = {name: each.copy("C") for name, each in inputs.items()}
        self._outputs: Mapping[str, Any] = {}
        self._bind()

    def move_to_device(self) -> None:
        sides = (self._inputs, self._outputs)
        self._inputs, self._outputs = ({n: DeviceArray(self.model, each) for n, each in side.items()} for side in sides)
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


def generate_inputs(manifest: Mapping[str, Any], dims: Sequence[str]) -> dict[str, Array]:
    """Floats are normal. Everything else is 1, which keeps a mask open and is an index into any table of two rows."""
    sizes = {}
    for name, _, size in (text.rpartition("=") for text in dims):
        if not name or not size.isdecimal():
            raise Error("--dim takes NAME=SIZE, as in batch=8")
        if name not in (known := manifest["dims"]):
            raise Error(f"the model has no dimension {name!r}; it has {', '.join(known) or 'none'}")
        if not known[name]["min"] <= int(size) <= known[name]["max"]:
            raise Error(f"{name} is {size}, but must be from {known[name]['min']} to {known[name]['max']}")
        sizes[name] = int(size)
    random, inputs = np.random.default_rng(0), {}
    for tensor in manifest["inputs"]:
        axes = zip(tensor["shape"], tensor["typical_shape"], strict=True)
        shape, dtype = [sizes.get(extent, typical) for extent, typical in axes], tensor["dtype"]
        inputs[tensor["name"]] = np.asarray(
            random.standard_normal(shape) if "float" in dtype else np.ones(shape), numpy_dtype(dtype)
        )
    return inputs
