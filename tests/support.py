"""Builds small models for the tests, and compares their bundles with ONNX Runtime."""

import re
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import onnx
import onnx.parser
import onnxruntime

from buildsys.bundle.writer import write_bundle
from buildsys.frontend import import_model
from buildsys.ir.dtypes import DType
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower_to_tiles
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, Interface, TargetOptions
from buildsys.running.opening import has_emulator, open_bundle
from buildsys.targets import find_target
from buildsys.targets.cpu.machine import ARCHITECTURES


@dataclass(frozen=True)
class Case:
    """A graph in ONNX's text format. `weights` gives random initializers their shapes, and `shapes` the runs to make.

    A weight whose name starts with `positive` is so. Integer inputs are below `integers_below`, and an input named
    `mask` is a padding mask.
    """

    text: str
    weights: dict = field(default_factory=dict)
    shapes: tuple = ({},)
    launches: int | None = None
    integers_below: int = 2
    opset: int = 20
    least_size: int = 0

    def model(self):
        opsets = f'"" : {self.opset}' + ', "com.microsoft" : 1' * ("com.microsoft" in self.text)
        model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> case {self.text}")
        random = np.random.default_rng(1)
        for name, shape in self.weights.items():
            if isinstance(shape, np.ndarray):
                data = shape
            elif name.startswith("positive"):
                data = random.uniform(0.5, 1.5, shape).astype(np.float32)
            else:
                terms = np.prod(shape[1:]) if len(shape) > 2 else shape[0] if len(shape) == 2 else 4
                data = (random.standard_normal(shape) / np.sqrt(terms)).astype(np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
        for node in model.graph.node:
            node.name = node.output[0]
        return model

    def graph(self):
        """Each dimension ranges up to the largest size that the case runs, so that the maximum is tested too."""
        largest = {name: max(sizes[name] for sizes in self.shapes) for name in self.shapes[0]}
        dims = {name: Dimension(self.least_size, size, self.shapes[0][name] or 1) for name, size in largest.items()}
        return import_model(self.model(), Interface(dims=dims))

    def inputs(self, sizes):
        random = np.random.default_rng(2)
        arrays = {}
        for value in self.model().graph.input:
            shape = [
                sizes[axis.dim_param] if axis.dim_param else axis.dim_value for axis in value.type.tensor_type.shape.dim
            ]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type)
            if value.name == "mask":
                # The last row is masked altogether, where graphs differ most.
                lengths = np.linspace(shape[1], 0, shape[0]) if shape[0] > 1 else np.full(shape[0], shape[1])
                data = np.arange(shape[1]) < lengths[:, None]
            elif dtype.kind == "f":
                data = random.standard_normal(shape)
            else:
                data = random.integers(0, self.integers_below, shape)
            arrays[value.name] = np.asarray(data).astype(dtype)
        return arrays

    def expected(self, inputs):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        session = onnxruntime.InferenceSession(self.model().SerializeToString(), options)
        return dict(zip((output.name for output in session.get_outputs()), session.run(None, inputs), strict=True))

    def tiles(self, **options):
        """The scheduled groups, without compiling anything."""
        options = TargetOptions(**options)
        return lower_to_tiles(self.graph(), find_target(options.arch), options, Dump(None, ""))

    def build(self, every_level=False, **options):
        """For the CPU, only this machine's instruction sets are compiled, until a test loads another."""
        with patch.dict(ARCHITECTURES, {} if every_level else {"cpu": levels_of_this_machine()}):
            built = Built(compile_graph(self.graph(), TargetOptions(**options)))
        built.with_every_level = None if every_level else cache(partial(self.build, True, **options))
        return built

    def check(self, built, **load_options):
        """Runs every shape on one context, and then the first again, so that memory both grows and is reused."""
        with built.load(**load_options) as model:
            for sizes in (*self.shapes, *self.shapes[:1][: len(self.shapes) - 1]):
                inputs = self.inputs(sizes)
                assert_close(model.run(inputs), self.expected(inputs), built.executable.precision, note=str(sizes))


def levels_of_this_machine():
    flags, whole = Path("/proc/cpuinfo").read_text().split(), ARCHITECTURES["cpu"]
    unused = ("avx_vnni", "avx2", "baseline") if "avx512vl" in flags else ("amx", "avx512") * ("avx2" in flags)
    return replace(whole, levels=tuple(each for each in whole.levels if not each.name.startswith(unused)))


class Built:
    with_every_level = None

    def __init__(self, executable):
        self.executable = executable
        self.folder = tempfile.TemporaryDirectory()
        self.path = Path(self.folder.name, "case.bundle")
        write_bundle(self.path, [executable])

    def load(self, **options):
        if "cpu_level" in options and self.with_every_level:
            return self.with_every_level().load(**options)
        target = self.executable.target
        return open_bundle(self.path, target, **{"emulate": has_emulator(target), **options})

    @property
    def templates(self):
        return [re.sub(r"_\w{10}$", "", launch.calls[-1].kernel) for launch in self.executable.plan.launches]


def assert_close(actual, expected, precision="model", note=""):
    """buildsys's own tolerances, as a share of each output's largest magnitude. Integers must be equal."""
    tolerance = {str(DType.FLOAT16): 1e-2, str(DType.TFLOAT32): 1e-2, str(DType.BFLOAT16): 4e-2}.get(precision, 1e-4)
    assert actual.keys() == expected.keys()
    for name, wanted in expected.items():
        got = actual[name]
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), f"{name} {note}"
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(got, wanted, err_msg=f"{name} {note}")
            continue
        largest = float(np.abs(wanted[np.isfinite(wanted)]).max(initial=0))
        limit = largest * (max(tolerance, 1e-2) if wanted.dtype == np.float16 else tolerance)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=f"{name} {note}")
