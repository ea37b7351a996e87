"""ONNX in, Tensor IR out. Nothing outside this package reads a model's protobuf."""

from pathlib import Path

from buildsys.frontend.importer import import_model
from buildsys.frontend.model_reader import external_files, read_model
from buildsys.recipe.model_file import locate_model
from buildsys.recipe.options import HubFile

__all__ = ["fetch_model", "import_model"]


def fetch_model(model: Path | HubFile) -> Path:
    """The path of a recipe's model, with its external data in place beside it."""
    return locate_model(model, lambda path: external_files(read_model(path)))
