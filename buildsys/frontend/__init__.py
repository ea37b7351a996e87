"""ONNX in, Tensor IR out. Nothing outside this package reads a model's protobuf."""

from buildsys.frontend.importer import import_model

__all__ = ["import_model"]
