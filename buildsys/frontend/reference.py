"""Runs the original model with somebody else's implementation, to check a bundle against."""

from __future__ import annotations

import importlib.util
import logging
import os
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, ValueInfoProto

from buildsys.errors import BuildError
from buildsys.frontend.attempts import import_model
from buildsys.frontend.heads import OUTPUTS, SHORTEST_NORM, has_head
from buildsys.frontend.labels import class_labels
from buildsys.frontend.model_reader import TEXT_SUFFIX, TensorReader, all_nodes, read_model
from buildsys.frontend.signature import output_names
from buildsys.ir.dtypes import DType
from buildsys.ir.interning import postorder
from buildsys.ir.operations import Array
from buildsys.ir.tensor import Head
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.recipe.options import Interface

_INTEGER_PRODUCTS = frozenset(
    {"QLinearConv", "QLinearMatMul", "QGemm", "QAttention", "MatMulInteger", "MatMulIntegerToFloat"}
    | {"DynamicQuantizeMatMul", "DynamicQuantizeLSTM"}
)
_RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli", "Multinomial")
_TIE = 1e-5
_OWN = "the imported model in NumPy (this checks the passes and kernels, but not how its operators were read)"


class Reference:
    """ONNX Runtime with its optimiser off; or ONNX's own evaluator, where that is missing or cannot load the model."""

    def __init__(
        self, path: Path, interface: Interface, given: Mapping[str, DType] | None = None, keeps_caches: bool = False
    ) -> None:
        """The tensors in `given` become inputs, and the nodes that made them are left out."""
        model = read_model(path)
        self._outputs, self._interface = output_names(model.graph, interface), interface
        self._head = import_model(path, interface).head if has_head(interface) else None
        _apply(interface, model)
        _cut(given or {}, model)
        self.labels, was_rounding = class_labels(model.graph), _in_full_precision(model)
        was_evicting = (keeps_caches or bool(interface.state)) and _without_eviction(model)
        try:
            differs = (
                was_rounding
                or was_evicting
                or given
                or interface.inputs
                or interface.outputs
                or path.suffix == TEXT_SUFFIX
            )
            self.name, self._session = _onnx_runtime(path, model if differs else None, _may_saturate(path, model))
        # ONNX Runtime's errors share no base class.
        except Exception as error:
            if not isinstance(error, ImportError):
                logging.getLogger("buildsys").warning("ONNX Runtime cannot load the model: %s", error)
            try:
                self.name, self._session = _evaluator(path, model)
            except BuildError:
                if "NOT_IMPLEMENTED" not in str(error) or given or interface.operators:
                    raise
                self.name, self._session = _OWN, _OwnEvaluator(path, interface)

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        try:
            with np.errstate(all="ignore"):
                results = self._session.run(self._outputs, dict(inputs))
        except Exception as error:
            raise BuildError(f"{self.name} cannot run the model on these inputs: {error}") from None
        are_maps = [isinstance(x, list) and x and isinstance(x[0], dict) for x in results]
        converted = (
            x if isinstance(x, list) and not maps else self._as_tensor(x)
            for x, maps in zip(results, are_maps, strict=True)
        )
        outputs = without_lists(dict(zip(self._outputs, converted, strict=True)))
        return _with_head(self._head, self._interface, inputs, outputs) if self._head else outputs

    def _as_tensor(self, result: Any) -> Array:
        """As a bundle gives it: maps as their values, and labels that are strings as their positions."""
        if isinstance(result, list) and result and isinstance(result[0], dict):
            return np.array([[row[label] for label in self.labels] for row in result], np.float32)
        array = np.asarray(result)
        if array.dtype.kind in "OU" and set(array.flat) <= set(self.labels):
            return np.array([self.labels.index(each) for each in array.flat], np.int64).reshape(array.shape)
        return array


class _OwnEvaluator:
    """For a valid model whose operators ONNX Runtime has only on GPUs, as after its optimiser for diffusion models."""

    def __init__(self, path: Path, interface: Interface) -> None:
        self._graph = import_model(path, Interface(interface.inputs, interface.outputs, interface.dims))

    def run(self, names: list[str], inputs: Mapping[str, Array]) -> list[Array]:
        return [*map(evaluate_graph(self._graph, inputs).__getitem__, names)]


def with_ties_as_in(
    actual: Mapping[str, Array], expected: dict[str, Array], labels: list[int | str]
) -> dict[str, Array]:
    """A classifier's outputs, with the other's label where the two classes' scores differ only by rounding.

    Votes of a forest often tie, and then the order in which threads add them up decides.
    """
    if len(expected) != 2 or not labels:
        return expected
    (name, wanted), (_, scores) = expected.items()
    if scores.shape != (wanted.size, len(labels)) or actual[name].shape != wanted.shape:
        return expected
    numbers = np.array([n if isinstance(label, str) else label for n, label in enumerate(labels)])
    ours, theirs = (np.where(x.reshape(-1, 1) == numbers, scores, -np.inf).max(1) for x in (actual[name], wanted))
    is_tie = np.isclose(ours, theirs, rtol=_TIE, atol=0).reshape(wanted.shape)
    return expected | {name: np.where(is_tie, actual[name], wanted)}


def without_lists(outputs: Mapping[str, Any]) -> dict[str, Array]:
    """So that it can be compared, each sequence as its items' shapes and all of their elements."""
    found = {}
    for name, each in outputs.items():
        if isinstance(each, list):
            found[f"{name}, its shapes"] = np.array([n for item in each for n in (-1, *np.shape(item))], np.int64)
        found[name] = np.concatenate([*map(np.ravel, each)] or [np.zeros(0)]) if isinstance(each, list) else each
    return found


@dataclass(frozen=True)
class NamedNode:
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def nonstandard_nodes(path: Path, tensors: Set[str]) -> list[NamedNode]:
    """Those that make one of `tensors`, by an operator that neither ONNX nor the model defines."""
    model = read_model(path)
    functions = {(each.domain, each.name) for each in model.functions}
    return [
        NamedNode(f"{node.domain}.{node.op_type}".lstrip("."), tuple(node.input), tuple(node.output))
        for node in model.graph.node
        if not tensors.isdisjoint(node.output)
        and (node.domain, node.op_type) not in functions
        and not onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain)
    ]


def random_nodes(path: Path) -> list[NamedNode]:
    """Those that draw random numbers, themselves or in a subgraph or function. No two implementations draw the same."""
    model = read_model(path)
    bodies = {(each.domain, each.name): each.node for each in model.functions}

    def operators(nodes: Iterable[NodeProto]) -> list[tuple[str, str]]:
        return [(node.domain, node.op_type) for node in all_nodes(nodes)]

    def draws(node: NodeProto) -> bool:
        return any(name in _RANDOM for _, name in postorder(operators([node]), lambda x: operators(bodies.get(x, ()))))

    return [NamedNode(node.op_type, tuple(node.input), tuple(node.output)) for node in model.graph.node if draws(node)]


def _with_head(
    head: Head, interface: Interface, inputs: Mapping[str, Array], outputs: dict[str, Array]
) -> dict[str, Array]:
    """What the recipe adds after the model, written apart from the compiler's version of it."""
    mask = head.inputs.get("mask")
    is_real = inputs[mask.name] != 0 if mask else np.ones_like(inputs[head.inputs["ids"].name], bool)
    if interface.task is None:
        masked = {name: outputs[name].copy() for name in head.sources}
        for array in masked.values():
            array[~is_real] = 0
        return outputs | masked
    x = outputs[head.sources[0]].astype(np.float64)
    if interface.task == "rerank":
        x = x[:, 1] - x[:, 0] if x.shape[1:] == (2,) else x.reshape(-1)
    elif x.ndim == 3:
        taken = {"cls": slice(1), "last": slice(-1, None)}.get(interface.pooling or "", slice(None))
        texts = [row[real][taken] for row, real in zip(x, is_real, strict=True)]
        x = np.array([each.sum(0) / max(len(each), 1) for each in texts]).reshape(x.shape[::2])
    if interface.normalize:
        x /= np.maximum(np.linalg.norm(x, axis=1, keepdims=True), SHORTEST_NORM)
    return {OUTPUTS[interface.task]: x.astype(np.float32)}


def _in_full_precision(model: ModelProto) -> bool:
    """`accuracy_level` lets ONNX Runtime round activations, which a reference must not. Says whether it was set."""
    levels = [
        x for node in all_nodes(model.graph.node) for x in node.attribute if x.name == "accuracy_level" and x.i > 1
    ]
    for level in levels:
        level.i = 1
    return bool(levels)


def _without_eviction(model: ModelProto) -> bool:
    """As in a bundle with `state`, each cache then grows from nothing. Says whether any did not."""
    flags = [
        x for node in all_nodes(model.graph.node) for x in node.attribute if x.name == "sliding_window_cache" and x.i
    ]
    for flag in flags:
        flag.i = 0
    return bool(flags)


def _apply(interface: Interface, model: ModelProto) -> None:
    graph = model.graph
    if interface.inputs:
        del graph.value_info[:]
        for info in (*graph.output, *(info for info in graph.input if info.name in interface.inputs)):
            info.type.tensor_type.ClearField("shape")
    declared = {info.name for info in graph.output}
    graph.output.extend(ValueInfoProto(name=name) for name in interface.outputs if name not in declared)


def _cut(given: Mapping[str, DType], model: ModelProto) -> None:
    graph = model.graph
    for position in reversed(range(len(graph.node))):
        if not given.keys().isdisjoint(graph.node[position].output):
            del graph.node[position]
    for name, dtype in given.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy))
        graph.input.append(onnx.helper.make_tensor_value_info(name, element, None))


def _may_saturate(path: Path, model: ModelProto) -> bool:
    """On x86 without VNNI, ONNX Runtime sums pairs of products in 16 bits, which holds only weights of 7."""
    operands = {
        name for node in all_nodes(model.graph.node) if node.op_type in _INTEGER_PRODUCTS for name in node.input
    }
    weights = (each for each in model.graph.initializer if each.name in operands and each.data_type == each.INT8)
    return any((np.abs(array.astype(np.int16)) > 64).any() for array in map(TensorReader(path).read, weights))


def _onnx_runtime(path: Path, edited: ModelProto | None, may_saturate: bool) -> tuple[str, Any]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise it reports on the user's models to its makers.
    onnxruntime = importlib.import_module("onnxruntime")  # optional

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    if may_saturate:
        # The cure is a pass that runs only at this level.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.add_session_config_entry("session.x64quantprecision", "1")
    options.log_severity_level = 4
    if edited is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
    source = str(path) if edited is None else edited.SerializeToString()
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return f"ONNX Runtime {onnxruntime.__version__}", session


def _evaluator(path: Path, model: ModelProto) -> tuple[str, Any]:
    from onnx.reference import ReferenceEvaluator

    try:
        onnx.load_external_data_for_model(model, str(path.parent))
        return f"the reference evaluator of ONNX {onnx.__version__}", ReferenceEvaluator(model)
    except Exception as error:
        advice = "" if importlib.util.find_spec("onnxruntime") else "; install onnxruntime"
        raise BuildError(f"ONNX's reference evaluator cannot load the model ({error}){advice}") from None
