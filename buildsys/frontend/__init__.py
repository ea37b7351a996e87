"""ONNX in, Tensor IR out. Nothing outside this package reads a model's protobuf."""

from pathlib import Path

from buildsys.frontend.attempts import import_model
from buildsys.frontend.model_reader import external_files, read_model
from buildsys.recipe.model_file import leaves_folder, locate_model
from buildsys.recipe.options import HubFile

__all__ = ["external_data", "fetch_model", "import_model"]


def fetch_model(model: Path | HubFile) -> Path:
    """The path of a recipe's model, with its external data in place beside it."""
    return locate_model(model, lambda path: external_files(read_model(path)))


def external_data(model: Path) -> list[str]:
    """The files beside a model that hold its data. One that is missing or elsewhere is left for the importer."""
    inside = (name for name in external_files(read_model(model)) if not leaves_folder(name) and "\0" not in name)
    return [name for name in inside if (model.parent / name).is_file()]
