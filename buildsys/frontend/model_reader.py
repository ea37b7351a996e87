"""Reads a model's file and its tensors. External data is mapped, not copied."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, numpy_helper

from buildsys.errors import BuildError
from buildsys.frontend.element_types import element_type, numpy_type
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.recipe.model_file import leaves_folder

TEXT_SUFFIX = ".onnxtxt"


def read_model(path: Path) -> ModelProto:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        raise BuildError(f"the model {path} does not exist") from None
    except OSError as error:
        raise BuildError(f"cannot read the model {path}: {error.strerror}") from None
    if content.startswith(b"version https://git-lfs"):
        raise BuildError(f"{path} is a Git LFS pointer, not the model; run `git lfs pull`")
    try:
        is_text = path.suffix == TEXT_SUFFIX
        model = (
            onnx.parser.parse_model(content.decode("utf-8-sig")) if is_text else onnx.load_model_from_string(content)
        )
    except (onnx.parser.ParseError, UnicodeError) as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error
        raise BuildError(f"{path} is not in ONNX's text format: {reason}") from None
    except DecodeError:
        raise BuildError(f"{path} is not an ONNX model, or it is damaged or cut short") from None
    if not model.HasField("graph"):
        raise BuildError(f"{path} is not an ONNX model: it {'holds no graph' if content else 'is empty'}")
    return model


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def node_name(node: NodeProto) -> str:
    return str(node.name or next(filter(None, node.output), ""))


def tensors_read(node: NodeProto) -> list[str]:
    """With all that its subgraphs read."""
    nested = list(all_nodes([node]))
    returned = [info.name for each in nested for graph in subgraphs(each) for info in graph.output]
    return [name for each in nested for name in each.input if name] + returned


def external_files(model: ModelProto) -> list[str]:
    """The files that hold the model's external data, relative to its folder."""
    entries = (entry for tensor in _stored_tensors(model) for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def load_external_tensors(model: ModelProto, path: Path) -> None:
    """Brings the data that lies beside `path` into the model."""
    reader = TensorReader(path)
    for tensor in _stored_tensors(model):
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor.CopyFrom(numpy_helper.from_array(reader.read(tensor), tensor.name))


def _stored_tensors(model: ModelProto) -> list[TensorProto]:
    nodes = list(all_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)]))
    graphs = [model.graph, *(graph for node in nodes for graph in subgraphs(node))]
    tensors = [tensor for graph in graphs for tensor in graph.initializer]
    tensors += [part for graph in graphs for s in graph.sparse_initializer for part in (s.values, s.indices)]
    return tensors + [attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t")]


def _data_folders(model: Path) -> list[Path]:
    """Where a link beside the model may lead. In the hub's cache, REPOSITORY/snapshots holds only links, into the blobs
    of the repository or into those that all repositories share."""
    snapshots = [each for each in model.parent.resolve().parents if each.name == "snapshots"]
    blobs = [above / "blobs" for each in snapshots for above in each.parents[:2]]
    return [model.parent.resolve(), model.resolve().parent, *blobs]


class TensorReader:
    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self._files: dict[str, Array] = {}

    def read(self, tensor: TensorProto | SparseTensorProto) -> Array:
        try:
            return self._dense(tensor) if isinstance(tensor, TensorProto) else self._sparse(tensor)
        except (ValueError, IndexError, MemoryError) as error:
            name = tensor.name if isinstance(tensor, TensorProto) else tensor.values.name
            raise BuildError(f"the model's tensor {name!r} is damaged: {error}") from None

    def _dense(self, tensor: TensorProto) -> Array:
        element = element_type(tensor.data_type)
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if tensor.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset", 0))
        content = self._map(location)
        size = math.prod(tensor.dims) * element.bytes if isinstance(element, DType) else len(content) - offset
        length = int(entries.get("length", size))
        if offset < 0 or length < 0 or offset + length > len(content):
            raise ValueError(f"it ends at byte {offset + length} of {location}, which has {len(content)}")
        data = content[offset : offset + length]
        if isinstance(element, DType):
            return data.view(numpy_type(tensor.data_type)).reshape(tuple(tensor.dims))
        return numpy_helper.to_array(TensorProto(data_type=tensor.data_type, dims=tensor.dims, raw_data=data.tobytes()))

    def _sparse(self, tensor: SparseTensorProto) -> Array:
        values, indices = self._dense(tensor.values), self._dense(tensor.indices)
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        dense.reshape(-1)[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = (
            values
        )
        return dense

    def _map(self, location: str) -> Array:
        if location not in self._files:
            if self._model_path is None:
                raise BuildError(f"the model's external data {location!r} is not loaded; pass the model's path")
            path = (self._model_path.parent / location).resolve()
            if leaves_folder(location) or not any(map(path.is_relative_to, _data_folders(self._model_path))):
                raise BuildError(f"the model's external data {location!r} lies outside the model's folder")
            if not path.is_file():
                raise BuildError(f"the model's external data {self._model_path.parent / location} does not exist")
            try:
                mapped = np.memmap(path, np.uint8, "r") if path.stat().st_size else np.zeros(0, np.uint8)
            except OSError as error:
                raise BuildError(f"cannot read the model's external data {path}: {error.strerror}") from None
            self._files[location] = np.asarray(mapped)
        return self._files[location]
