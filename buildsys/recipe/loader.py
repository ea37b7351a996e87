"""Reads a recipe, with those that it extends, into frozen options."""

from __future__ import annotations

from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from buildsys.errors import BuildError
from buildsys.recipe.document import Entry, Place, read_document
from buildsys.recipe.options import Fusion, Interface, Recipe, TargetOptions
from buildsys.recipe.sample_files import expand_samples
from buildsys.recipe.schema import RECIPE

MOST_FILES = 16


def load_recipe(path: str | PathLike[str]) -> Recipe:
    """Raises `BuildError`, whose message starts with the file, line and column at fault."""
    path = Path(path)
    files: list[Path] = []
    fields = _read_settings(path, (), files)
    first, *others = (_entry(path, fields, name, own) for name, own in fields.get("entries", {"": {}}).items())
    operators = (operator for entry in (first, *others) for operator in entry.interface.operators)
    files += (Path(template.name) for operator in operators for template in operator.templates.values())
    return replace(first, others=tuple(others), files=tuple(files))


def _entry(path: Path, shared: dict[str, Any], name: str, own: dict[str, Any]) -> Recipe:
    fields = _overlay(shared, own)
    if "model" not in fields:
        raise Place(path).error(f"{f'the entry {name!r}' if name else 'the recipe'} needs the key 'model'")
    listed = shared.get("targets", [{"arch": "cpu"}])
    targets = tuple(_target_options(_overlay(_overlay(shared, target), own)) for target in listed)
    interface = Interface(**{key: value for key, value in fields.items() if key in vars(Interface())})
    _check_task(Place(path), fields)
    samples = fields.get("samples", ())
    return Recipe(path, fields["model"], interface, samples, targets, name, tokenizer=fields.get("tokenizer"))


def _check_task(place: Place, fields: dict[str, Any]) -> None:
    if "tokenizer" in fields and "task" not in fields:
        raise place.error("a tokenizer needs a task: generate, embed or rerank")
    if "token_inputs" in fields and not fields.keys() & {"task", "skip_padding"}:
        raise place.error("token_inputs needs a task, or skip_padding")
    for key in ("pooling", "normalize"):
        if key in fields and fields.get("task") != "embed":
            raise place.error(f"{key} needs `task: embed`")


def sample_files(recipe: Recipe) -> list[Path]:
    try:
        return expand_samples(recipe.samples)
    except BuildError as error:
        raise BuildError(f"{recipe.path}: {error}") from None


def _read_settings(path: Path, extenders: tuple[Path, ...], every_file: list[Path]) -> dict[str, Any]:
    every_file.append(path)
    document = read_document(path)
    own = RECIPE.read(document, "")
    assert isinstance(document.value, dict)
    _check_targets(own, document.value)
    chain = (*extenders, path.resolve())
    inherited: dict[str, Any] = {}
    for parent in own.pop("extends", ()):
        place = document.value["extends"].place
        if not parent.is_file():
            raise place.error(f"the recipe {parent} does not exist")
        if parent.resolve() in chain:
            raise place.error(f"{parent} extends itself")
        if len(every_file) >= MOST_FILES:
            raise place.error(f"a recipe may be made of at most {MOST_FILES} files")
        inherited = _overlay(inherited, _read_settings(parent, chain, every_file))
    return _overlay(inherited, own)


def _check_targets(fields: dict[str, Any], entries: dict[str, Entry]) -> None:
    """Also renames `target` to `targets`."""
    keys = [key for key in ("targets", "target") if key in fields]
    if len(keys) == 2:
        raise entries["target"].key_place.error("give either target or targets, not both")
    for key in keys:
        fields["targets"] = fields.pop(key)
        names = [target["arch"] for target in fields["targets"]]
        if not names:
            raise entries[key].place.error(f"{key} is empty")
        for name in names:
            if names.count(name) > 1:
                raise entries[key].place.error(f"the target {name} is listed twice")


def _overlay(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Mappings are merged key by key; everything else is replaced."""
    merged = {key: base[key] | value for key, value in over.items() if isinstance(base.get(key), dict)}
    return base | over | merged


def _target_options(fields: dict[str, Any]) -> TargetOptions:
    return TargetOptions(
        arch=fields["arch"],
        precision=fields.get("precision", {}).get("default"),
        precision_rules=fields.get("precision", {}).get("rules", ()),
        least_cosine=fields.get("precision", {}).get("cosine"),
        least_agreement=fields.get("precision", {}).get("agreement"),
        weight_format=fields.get("precision", {}).get("weights"),
        cache_type=fields.get("precision", {}).get("kv_cache"),
        samples=fields.get("samples", ()),
        tiling=fields.get("tiling", ()),
        fusion=Fusion(**fields.get("fusion", {})),
        stitch=fields.get("stitch", {}).get("mode", TargetOptions.stitch),
        stitch_is_open="mode" not in fields.get("stitch", {}),
        stitch_depth=fields.get("stitch", {}).get("depth", TargetOptions.stitch_depth),
        workspace=fields.get("stitch", {}).get("workspace", TargetOptions.workspace),
        disabled_passes=frozenset(name for name, enabled in fields.get("passes", {}).items() if not enabled),
        compiler=fields.get("compiler"),
    )
