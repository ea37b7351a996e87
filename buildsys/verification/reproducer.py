"""Writes the nodes that a diagnosis blames as a small model, with an input and a recipe, and checks that it fails."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import buildsys_runtime
import numpy as np
import yaml

from buildsys.errors import BuildError
from buildsys.frontend.dimensions import DeclaredShape
from buildsys.frontend.excerpt import Excerpt
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import LARGEST_DIMENSION, Index, bounds, evaluate
from buildsys.ir.tensor import Graph, Origin
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import TargetOptions, TilingRule
from buildsys.system.atomic import named_errors, replacing, require_regular
from buildsys.verification.diagnosis import Cause, Diagnosis

_FILES = ("model.onnx", "input.npz", "recipe.yaml")
# A kernel's layouts and fusions depend on its neighbours, so a fault may need some of them.
_DISTANCES = (0, 2, 6)
_LONGEST_SHAPE = 16
_PRECISIONS = {
    None: "model",
    DType.FLOAT32: "fp32",
    DType.FLOAT16: "fp16",
    DType.BFLOAT16: "bf16",
    DType.FLOAT8: "fp8",
    DType.INT8: "int8",
    DType.TFLOAT32: "tf32",
}


def files_in(folder: Path) -> list[Path]:
    """Those that a reproducer would replace."""
    return [folder / name for name in _FILES if os.path.lexists(folder / name)]


def check_free(folder: Path) -> None:
    """A reproducer's files are of the same kinds as a user's own model and recipe, so it replaces none at all."""
    if taken := files_in(folder):
        raise BuildError(f"{taken[0]} exists; give --reproducer another folder")
    with named_errors(folder):
        require_regular(folder / _FILES[0])  # It fails if a file stands where a folder should.


def write_reproducer(diagnosis: Diagnosis, cause: Cause, folder: Path) -> str:
    """Says what came of it. Nothing is written unless it differs from the reference too."""
    draft = diagnosis.folder / "draft"
    draft.mkdir(exist_ok=True)
    for distance in _DISTANCES:
        excerpt = Excerpt(diagnosis.model, [origin.name for origin in cause.nodes], distance, diagnosis.tensors)
        for is_dynamic in (True, False):
            try:
                fails = _fails(diagnosis, excerpt, cause.nodes, is_dynamic, draft)
            except (BuildError, buildsys_runtime.Error):
                continue
            if fails:
                check_free(folder)
                for name in _FILES:
                    with (draft / name).open("rb") as content, replacing(folder / name) as file:
                        shutil.copyfileobj(content, file)
                return f"{folder / _FILES[-1]} reproduces it with {len(excerpt.nodes)} of the model's nodes"
    return "no reproducer was written: given equal inputs, those nodes and their neighbours show no difference"


def _fails(diagnosis: Diagnosis, excerpt: Excerpt, blamed: tuple[Origin, ...], is_dynamic: bool, folder: Path) -> bool:
    values = {name: diagnosis.tensors[name] for name in excerpt.operands}
    arrays = {name: diagnosis.arrays[value] for name, value in values.items()}
    varying = _varying(diagnosis.graph)
    inputs = {name: np.array(arrays[name]) for name, value in values.items() if value in varying}
    names: dict[Index, str] = {}
    shapes: dict[str, DeclaredShape] = {
        name: tuple(
            names.setdefault(extent, f"n{len(names)}") if is_dynamic and not isinstance(extent, int) else size
            for extent, size in zip(values[name].shape, array.shape, strict=True)
        )
        for name, array in inputs.items()
    }
    model, sample, recipe = (folder / name for name in _FILES)
    excerpt.write(model, arrays, shapes)
    np.savez(sample, **inputs)  # type: ignore[arg-type]
    dims = {name: _range(extent, diagnosis.graph) for extent, name in names.items()}
    target = _settings(diagnosis.options, blamed)
    recipe.write_text(
        yaml.safe_dump({"model": model.name, "samples": [sample.name], "dims": dims, "targets": [target]})
    )
    read = load_recipe(recipe)
    again = Diagnosis(model, read.interface, read.targets[0], inputs, diagnosis.emulate, diagnosis.folder)
    return not again.fresh_build_agrees()


def _varying(graph: Graph) -> set[Value]:
    """What depends on an input's values, or on its shape without being a shape itself."""
    found = {*graph.inputs, *(value for loop in graph.loops for value in loop.results)}
    for node in graph.nodes:
        size = node.output.size
        if not (
            found.isdisjoint(node.inputs) and isinstance(size, int) and (size <= _LONGEST_SHAPE or not node.symbols)
        ):
            found.add(node.output)
    return found


def _range(extent: Index, graph: Graph) -> dict[str, int]:
    low, high = (min(max(end, 0), LARGEST_DIMENSION) for end in bounds(extent))
    return {"min": low, "typical": min(max(int(evaluate(extent, graph.dimensions)), low), high), "max": high}


def _settings(options: TargetOptions, blamed: tuple[Origin, ...]) -> dict[str, Any]:
    """The target's part of a recipe, with the rules that bear on the blamed nodes."""
    settings = {
        "arch": options.arch,
        "precision": _PRECISIONS[options.precision_of(blamed)],
        "fusion": {
            "depth": options.fusion.allows("depth", blamed),
            "breadth": options.fusion.allows("breadth", blamed),
        },
        "stitch": options.stitch,
        "passes": dict.fromkeys(sorted(options.disabled_passes), False),
        "tiling": [dict(_rule(rule)) for rule in options.tiling if rule.matches(blamed)],
        "compiler": options.compiler,
    }
    return _given(settings)


def _rule(rule: TilingRule) -> Iterator[tuple[str, Any]]:
    request = _given(asdict(rule.request))
    inner = request.pop("inner", {})
    sizes = {key: request.pop(key) for key in "mnk" if key in request}
    sizes = {key: [inner[key], size] if key in inner else size for key, size in sizes.items()}
    if rule.section == "attention":
        sizes = {"queries": sizes.get("m"), "keys": sizes.get("k")}
    yield "match", rule.match
    yield from _given({rule.section or "cube": _given(sizes | {"algorithm": rule.algorithm})}).items()
    yield from request.items()


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value not in (None, [], {})}
