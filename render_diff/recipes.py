"""What is rendered: each graph with each setting, written as recipes, which every commit can read."""

from __future__ import annotations

import hashlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import yaml

from fuzz.trials import TARGETS, draw_trial
from tests.cases import CASES
from tests.compiler.integer_cases import CONVOLUTIONS, RESIDUAL_BLOCK
from tests.cuda.graphs import attention, convolution, dense
from tests.cuda.test_decoding import LAYER
from tests.cuda.test_device_loops import DECIDED
from tests.runtime.test_state import STATE

ROOT = Path(__file__).resolve().parents[1]

_CASES = CASES | {
    "gemm": dense(1024, 320, 300, 4096, narrow=True),
    "gemv": dense(1120, 300, 1, 5),
    "convolution": convolution(64, (9, 7), 32, (3, 3), "pads = [1, 1, 1, 1]"),
    "stem": convolution(3, (23, 21), 32, (7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]"),
    "strided_convolution": convolution(8, (40, 9), 16, (10, 3), "strides = [9, 1]"),
    "grouped_convolution": convolution(96, (9, 7), 64, (3, 3), "pads = [1, 1, 1, 1]", groups=2),
    "attention": attention(64, 64, [(2, 129, 193)], narrow=True),
    "odd_attention": attention(21, 40, [(2, 1, 530), (1, 65, 64)], None),
    "quantised_block": RESIDUAL_BLOCK,
    "quantised_convolutions": CONVOLUTIONS,
}
_DECODER = {
    "dims": {"seq": {"min": 1, "max": 64, "typical": 1}, "past": {"min": 0, "max": 1024, "typical": 512}},
    "state": STATE,
}


@dataclass(frozen=True)
class Subject:
    """A recipe without its target, and the files that it needs beside it."""

    recipe: Mapping[str, Any]
    files: Mapping[str, bytes] = field(default_factory=dict)
    stamp: str = ""  # stands for a model that is too large to hash


def write_recipes(folder: Path, is_wanted: Callable[[str], bool], quick: bool) -> dict[str, Path]:
    """Name -> recipe. Its path holds a hash of all that it reads, so it can serve as the key of a cache."""
    recipes = {}
    for number, (graph, make) in enumerate(_subjects(quick)):
        wanted = {f"{graph}/{name}": each for name, each in _settings(number if quick else None)}
        wanted = {name: each for name, each in wanted.items() if is_wanted(name)}
        if not wanted or not (subject := make()):
            continue
        digest = _hash([repr((subject.recipe, subject.stamp)).encode(), *subject.files.values()])
        (home := folder / f"{graph}-{digest}").mkdir(parents=True, exist_ok=True)
        for file, data in subject.files.items():
            (home / file).write_bytes(data)
        for name, target in wanted.items():
            if target["precision"]["default"] != "int8" or "samples" in subject.recipe:
                recipes[name] = home / f"{name.partition('/')[2].replace('/', '-')}.yaml"
                recipes[name].write_text(yaml.safe_dump({**subject.recipe, "targets": [target]}))
    return recipes


def write_random_recipes(folder: Path, count: int) -> dict[str, Path]:
    """The fuzzer's first `count` trials for each family of targets."""
    recipes = {}
    for family, seed in product(TARGETS, range(count)):
        trial = draw_trial(family, seed)
        inputs = [each.tobytes() for run in trial.runs for each in run.inputs.values()]
        content = (trial.graph.model().SerializeToString(), repr((trial.dims, trial.target)).encode(), *inputs)
        recipes[f"random{seed}/{family}"] = trial.write(folder / f"random-{_hash(content)}")
    return recipes


def _hash(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]


def _settings(turn: int | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """With a `turn`, each chip has one setting, and consecutive turns go through them all."""
    for family, (chips, precisions, modes) in TARGETS.items():
        pairs = [(precision, mode) for precision in dict.fromkeys(precisions) for mode in dict.fromkeys(modes)]
        for number, chip in enumerate(dict.fromkeys(chips)):
            for precision, mode in pairs if turn is None else [pairs[(7 * turn + 4 * number) % len(pairs)]]:
                stored = precision.partition("weights ")[2]
                types = {"default": "fp16" if family == "cuda" else "fp32", "weights": stored}
                target = {"arch": chip, "precision": types if stored else {"default": precision}}
                yield f"{chip}/{precision.replace(' ', '_')}/{mode}", target | {"stitch": {"mode": mode}}


def _subjects(quick: bool) -> Iterator[tuple[str, Callable[[], Subject | None]]]:
    yield from ((name, partial(_of_case, case)) for name, case in _CASES.items())
    yield "decoder", partial(_of_model, LAYER, _DECODER)
    for number, example in enumerate(DECIDED.values()):
        yield f"control_flow{number}", partial(_of_model, example, {"dims": {"n": {"max": 30, "typical": 2}}})
    yield "custom", partial(_of_shipped, ROOT / "recipes/custom/recipe.yaml")
    for path in () if quick else sorted(ROOT.glob("recipes/*.yaml")):
        yield f"shipped_{path.stem}", partial(_of_shipped, path)


def _of_model(source: Any, recipe: Mapping[str, Any], **files: bytes) -> Subject:
    return Subject({"model": "model.onnx", **recipe}, {"model.onnx": source.model().SerializeToString(), **files})


def _of_case(case: Any) -> Subject:
    typical = case.shapes[0]
    dims = {
        name: {"min": 0, "max": max(each[name] for each in case.shapes), "typical": size or 1}
        for name, size in typical.items()
    }
    np.savez(sample := io.BytesIO(), **case.inputs(typical))
    return _of_model(case, {"dims": dims, "samples": ["sample.npz"]}, **{"sample.npz": sample.getvalue()})


def _of_shipped(path: Path) -> Subject | None:
    """None if its model is not on this machine, or if it has several entries and so no one model."""
    if (model := yaml.safe_load(path.read_bytes()).get("model")) is None:
        return None
    if isinstance(model, str):
        file = (path.parent / model).resolve()
    else:
        commit = yaml.safe_load(path.with_suffix(".lock").read_bytes())["inputs"]["model"]["commit"]
        file = Path(str(huggingface_hub.try_to_load_from_cache(model["hub"], model["file"], revision=commit)))
    if not file.is_file():
        return None
    return Subject({"extends": str(path), "model": str(file)}, stamp=f"{path.read_text()} {file.stat().st_mtime_ns}")
