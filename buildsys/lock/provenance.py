"""What goes into a build and what comes out of it, as the lock file and the manifest record them."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from buildsys import __version__
from buildsys.cache.store import key_of
from buildsys.errors import BuildError
from buildsys.ir.execute import Executable
from buildsys.lock.file import Pins, plain
from buildsys.recipe.loader import sample_files
from buildsys.recipe.options import HubFile, HubFolder, Recipe
from buildsys.recipe.tokenizer_files import TokenizerFiles
from buildsys.targets import find_target
from buildsys.targets.rendering import templates_folder


def describe_settings(recipe: Recipe) -> Pins:
    """Every input of a build except the models."""
    entries = {each.name: _describe_entry(each) for each in recipe.entries if each.name}
    return {"buildsys": __version__, **_describe_entry(recipe), **({"entries": entries} if entries else {})}


def _describe_entry(recipe: Recipe) -> Pins:
    targets = {}
    for options in recipe.targets:
        target = find_target(options.arch)
        folders = (target.name.partition(":")[0], "portable", "stitch")
        files = (path for name in folders for path in (templates_folder() / name).rglob("*"))
        targets[target.name] = {
            # The compiler's command may be a path of this host, and `toolchain` says all that matters of it.
            "options": plain(replace(options, compiler=None)),
            "templates": digest_of_folder(templates_folder(), filter(_ships, files))[:16],
            "toolchain": target.backend.toolchain(options.compiler),
        }
    return describe_data(recipe) | {"targets": targets}


def describe_data(recipe: Recipe) -> Pins:
    """What calibration depends on, besides the model."""
    pins = {"interface": plain(recipe.interface)}
    if any(options.needs_samples for options in recipe.targets):
        return pins | {"samples": key_of(*sorted(map(sha256_of, sample_files(recipe))))}
    return pins


def describe_model(asked: Path | HubFile, path: Path, external: Sequence[str]) -> Pins:
    pins: Pins = {"sha256": sha256_of(path)}
    if external:
        pins["external"] = {name: sha256_of(path.parent / name) for name in external}
    if isinstance(asked, HubFile):
        # The hub's cache is laid out as snapshots/COMMIT/FILE.
        pins |= {"hub": asked.repository, "file": asked.file, "commit": path.parts[-1 - len(Path(asked.file).parts)]}
        pins |= {"revision": asked.revision} if asked.revision else {}
    return pins


def describe_tokenizer(asked: Path | HubFolder, files: TokenizerFiles) -> Pins:
    pins: Pins = {
        "files": {name: hashlib.sha256(files.texts[name].encode()).hexdigest() for name in sorted(files.texts)}
    }
    if isinstance(asked, HubFolder):
        pins |= {"hub": asked.repository, "commit": files.folder.name}
        pins |= {"revision": asked.revision} if asked.revision else {}
    return pins


def describe_outputs(executables: Sequence[Executable], bundle_sha256: str) -> Pins:
    targets: Pins = {}
    for each in executables:
        targets.setdefault(each.target, {"flags": " ".join(each.flags), "kernels": {}})["kernels"] |= each.schedules
        if each.refused:
            targets[each.target]["refused"] = sorted(each.refused.union(targets[each.target].get("refused", ())))
    return {"bundle": {"sha256": bundle_sha256}, "targets": targets}


def sha256_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise BuildError(f"cannot read {path}: {error.strerror}") from None


def digest_of_folder(folder: Path, files: Iterable[Path]) -> str:
    return key_of(*(key_of(path.relative_to(folder).as_posix(), path.read_bytes()) for path in sorted(files)))


def _ships(path: Path) -> bool:
    """An editor's hidden or backup file is no part of a bundle."""
    return path.is_file() and not path.name.startswith(".") and path.name[-1] != "~"
