"""Finds a recipe's model on disk, fetching it from the hub if it is not there yet."""

from __future__ import annotations

import posixpath
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.recipe.options import HubFile


def locate_model(model: Path | HubFile, companions: Callable[[Path], Iterable[str]] = lambda path: ()) -> Path:
    """`companions` lists the files that a model needs beside it. With all of them cached, no network is used."""
    if isinstance(model, Path):
        if not model.is_file():
            raise BuildError(f"the model {model} {'is a folder, not a file' if model.is_dir() else 'does not exist'}")
        return model
    path = hub_file(model.repository, model.file, model.revision)
    # The cache's layout is snapshots/COMMIT/FILE. Naming the commit keeps the model and its data of one revision.
    commit = path.parents[len(Path(model.file).parts) - 1].name
    for name in companions(path):
        if leaves_folder(name):
            raise BuildError(f"the model's external data {name!r} lies outside the model's folder")
        hub_file(model.repository, posixpath.normpath(posixpath.join(posixpath.dirname(model.file), name)), commit)
    return path


def leaves_folder(location: str) -> bool:
    """Whether a path of external data, as ONNX spells it, leads out of the model's folder. Links are not followed."""
    return posixpath.isabs(location) or posixpath.normpath(location).split("/")[0] == ".."


def newest_model(model: Path | HubFile) -> Path | HubFile:
    """A hub file at the commit that its revision now stands for. This alone always asks the hub."""
    if isinstance(model, Path):
        return model
    import huggingface_hub

    try:
        url = huggingface_hub.hf_hub_url(model.repository, model.file, revision=model.revision)
        return replace(model, revision=huggingface_hub.get_hf_file_metadata(url).commit_hash)
    except Exception as error:
        raise cannot_fetch(model.repository, model.file, error) from None


def hub_file(repository: str, file: str, revision: str | None) -> Path:
    import huggingface_hub

    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision))
    # The hub's client lets through the errors of whichever HTTP library it is built on.
    except Exception as error:
        raise cannot_fetch(repository, file, error) from None


def cannot_fetch(repository: str, file: str, error: Exception) -> BuildError:
    reason = " ".join(str(error).split()) or type(error).__name__
    return BuildError(f"cannot fetch {file} from the hub repository {repository}: {reason}")
