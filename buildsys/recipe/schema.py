"""Every key of a recipe. `python -m buildsys.recipe.schema` prints the JSON Schema for editors."""

from __future__ import annotations

import codecs
import hashlib
import json
import re
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from buildsys.ir.dtypes import STORED_TYPES, DType
from buildsys.ir.target import TileRequest
from buildsys.ir.tensor import UserTemplate
from buildsys.ir.weight_formats import ROUNDED_FORMATS
from buildsys.recipe.document import Place
from buildsys.recipe.kinds import (
    Boolean,
    Bytes,
    Choice,
    Either,
    Extent,
    FilePath,
    Fraction,
    Integer,
    Key,
    ListOf,
    MappingOf,
    Record,
    Text,
    Then,
)
from buildsys.recipe.options import (
    OPTIONAL_PASSES,
    USUAL_INPUTS,
    CustomOperator,
    Dimension,
    FusionRule,
    HubFile,
    HubFolder,
    OutputRule,
    PrecisionRule,
    Rule,
    TilingRule,
)

_MOST_TEMPLATE_BYTES = 256 << 10
_CUDA = [f"cuda:sm_{number}" for number in ("75", "80", "86", "89", "90a", "100", "120")]
ARCHITECTURES = ["cpu", "cpu:aarch64", *_CUDA, "vulkan", "ascend:a2", "ascend:a3", "ascend:a5"]

ARCHITECTURE = Choice(
    {name: name for name in ARCHITECTURES},
    {name.removeprefix("cuda:"): name for name in _CUDA}
    | {name.replace("sm_", ""): name for name in _CUDA}
    | dict.fromkeys(("sm_90", "cuda:sm_90", "cuda:90"), "cuda:sm_90a")
    | dict.fromkeys(("x86_64", "amd64", "cpu:x86_64", "cpu:amd64"), "cpu")
    | dict.fromkeys(("aarch64", "arm64", "cpu:arm64"), "cpu:aarch64"),
)
_PRECISION = Choice(
    {"fp32": DType.FLOAT32, "tf32": DType.TFLOAT32, "fp16": DType.FLOAT16, "bf16": DType.BFLOAT16}
    | {"fp8": DType.FLOAT8, "int8": DType.INT8, "model": None},
    dict.fromkeys(("float32", "f32", "float", "single"), "fp32")
    | dict.fromkeys(("float16", "f16", "half"), "fp16")
    | {"bfloat16": "bf16", "i8": "int8", "tfloat32": "tf32", "tensorfloat32": "tf32"},
    {"int4": "only weights can have 4 bits, with `precision: {weights: int4}`"},
)
_STITCH_MODE = Choice(
    {mode: mode for mode in ("off", "graph", "persistent")}, dict.fromkeys(("false", "no", "none"), "off")
)


def _dimension(fields: int | dict[str, int], place: Place) -> Dimension:
    if isinstance(fields, int):
        return Dimension(fields, fields, fields)
    ordered = [fields[key] for key in ("min", "typical", "max") if key in fields]
    if ordered != sorted(ordered):
        given = ", ".join(f"{key} is {value}" for key, value in fields.items())
        raise place.error(f"a dimension needs min <= typical <= max, but {given}")
    return Dimension(**fields)


def _two_levels(sizes: tuple[int, int], place: Place) -> tuple[int, int]:
    if sizes[1] % sizes[0]:
        raise place.error(f"in [inner, outer], the outer size {sizes[1]} must be a multiple of the inner {sizes[0]}")
    return sizes


def _cube_request(sizes: dict[str, Any], shared: dict[str, Any]) -> TileRequest:
    inner = {key: size[0] for key, size in sizes.items() if isinstance(size, tuple)}
    outer = {key: size[1] if isinstance(size, tuple) else size for key, size in sizes.items()}
    return TileRequest(inner=inner, **outer, **shared)


def _tiling_rules(fields: dict[str, Any], place: Place) -> list[TilingRule]:
    """A rule for each section, with the keys that stand beside the sections."""
    rule = partial(TilingRule, fields.pop("match"), place=str(place))
    vec, cube, conv, attention = (fields.pop(section, None) for section in ("vec", "cube", "conv", "attention"))
    if not (vec or cube or conv or attention or fields):
        raise place.error("a tiling rule needs vec, cube, conv, attention, split_k, buffers or l1_reuse")
    if "split_k" in fields and any("split_k" in section for section in (cube, conv) if section):
        raise place.error("split_k is given twice")
    rules = []
    if cube or (not conv and (fields.keys() - {"buffers"} or not (vec or attention))):
        rules.append(rule(_cube_request(cube or {}, fields)))
    if conv:
        algorithm = conv.pop("algorithm", None)
        if algorithm == "direct" and (conv or fields):
            raise place.error("a direct convolution has no GEMM; size its tile with vec")
        rules.append(rule(_cube_request(conv, fields), "conv", algorithm))
    if attention:
        request = TileRequest(m=attention.get("queries"), k=attention.get("keys"), buffers=fields.get("buffers"))
        rules.append(rule(request, "attention"))
    if vec:
        rules.append(rule(TileRequest(vec=vec, buffers=None if rules else fields.get("buffers"))))
    return rules


def _fusion_rule(fields: dict[str, Any], place: Place) -> FusionRule:
    if fields.keys() == {"match"}:
        raise place.error("a fusion rule needs depth or breadth")
    return FusionRule(**fields, place=str(place))


def _user_template(path: Path, place: Place) -> UserTemplate:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_TEMPLATE_BYTES + 1)
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        raise place.error(f"cannot read the template {path}: {getattr(error, 'strerror', error)}") from None
    if len(data) > _MOST_TEMPLATE_BYTES:
        raise place.error(f"the template {path} has more than {_MOST_TEMPLATE_BYTES} bytes")
    return UserTemplate(hashlib.sha256(text.encode()).hexdigest(), str(path), text)


def _entries(entries: dict[str, Any], place: Place) -> dict[str, Any]:
    for name in entries or [""]:
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
            raise place.error(f"an entry point needs a name of letters, digits, _ and -, but has {name!r}")
    return entries


_HUB_FILE = Record(
    {
        "hub": Key(
            Text(r"^[\w.-]+(/[\w.-]+)?$", "a repository such as owner/name"), "A Hugging Face repository.", True
        ),
        "file": Key(Text(), "The model's path in the repository.", True),
        "revision": Key(Text(), "A branch, tag or commit."),
    }
)
_HUB_FOLDER = Record({key: _HUB_FILE.keys[key] for key in ("hub", "revision")})
_TASK = Choice(
    {name: name for name in ("generate", "embed", "rerank")},
    dict.fromkeys(("generation", "text-generation"), "generate")
    | dict.fromkeys(("embedding", "embeddings", "feature-extraction"), "embed")
    | dict.fromkeys(("reranking", "reranker"), "rerank"),
)
_POOLING = Choice(
    {name: name for name in ("mean", "cls", "last")},
    {"average": "mean", "avg": "mean", "first": "cls", "last_token": "last"},
)
_RANGE = Record(
    {
        "min": Key(Integer(0), "The smallest extent that the bundle accepts."),
        "max": Key(Integer(0), "The largest extent that the bundle accepts."),
        "typical": Key(Integer(0), "The extent to be fastest at."),
    }
)
_TILE_SIZE = Either(Integer(), Then(ListOf(Integer(), 2), _two_levels))
_SPLIT_K = Key(Integer(), "Into how many parts K is split.")
_CUBE = Record(
    {
        "m": Key(_TILE_SIZE, "Rows: a size, or [inner, outer]."),
        "n": Key(_TILE_SIZE, "Columns: a size, or [inner, outer]."),
        "k": Key(_TILE_SIZE, "K: a size, or [inner, outer]."),
        "split_k": _SPLIT_K,
    }
)
_ALGORITHM = Choice({name: name for name in ("implicit", "im2col", "direct", "winograd")}, {"gemm": "implicit"})
_CONV = Record({**_CUBE.keys, "algorithm": Key(_ALGORITHM, "How the convolution is computed.")})
_ATTENTION = Record(
    {"queries": Key(Integer(), "Queries in one task."), "keys": Key(Integer(), "Keys in one step of a task.")}
)
_MATCH = Key(Text(), "A glob over the model's node names, an operator type, or a group's id.", True)
_TILING_RULE = Record(
    {
        "match": _MATCH,
        "vec": Key(ListOf(Integer(), 2), "The [rows, columns] of a tile with no GEMM."),
        "cube": Key(_CUBE, "The tile of a GEMM."),
        "conv": Key(_CONV, "The algorithm of a convolution, and its tile of pixels (m) and filters (n)."),
        "attention": Key(_ATTENTION, "The tile of attention."),
        "split_k": _SPLIT_K,
        "buffers": Key(Integer(), "How many tiles of the operands are in flight."),
        "l1_reuse": Key(Integer(), "How many tiles of columns run back to back on one tile of rows."),
    }
)
_TILING = Then(ListOf(Then(_TILING_RULE, _tiling_rules)), lambda lists, _: tuple(chain.from_iterable(lists)))
_DIRECTIONS = {
    "depth": Key(Boolean(), "Whether an operator joins the kernel of its producer or consumer."),
    "breadth": Key(Boolean(), "Whether independent groups of one structure share a launch."),
}
_FUSION = Record(
    {
        **_DIRECTIONS,
        "rules": Key(ListOf(Then(Record({"match": _MATCH, **_DIRECTIONS}), _fusion_rule)), "The same for some nodes."),
        "boundaries": Key(
            ListOf(Then(Text(), lambda match, place: Rule(match, place=str(place)))),
            "Tensors, or the results of matched nodes, that are stored and that nothing is fused across.",
        ),
    }
)
_PRECISION_RULE = Record({"match": _MATCH, "precision": Key(_PRECISION, "Of the matched nodes.", True)})
_PRECISIONS = Record(
    {
        "default": Key(_PRECISION, "Of the nodes that no rule matches."),
        "rules": Key(
            ListOf(Then(_PRECISION_RULE, lambda fields, place: PrecisionRule(**fields, place=str(place)))),
            "Pins the precision of some nodes.",
        ),
        "weights": Key(
            Choice({name: name for name in ROUNDED_FORMATS}), "Weight-only quantisation: how GEMMs' weights are stored."
        ),
        "kv_cache": Key(Choice({"fp8": DType.FLOAT8}), "How `task: generate` stores keys and values."),
        "cosine": Key(Fraction(), "The least cosine of each output with fp32's, on the samples, or the build fails."),
        "agreement": Key(Fraction(), "The least share of rows of logits that keep fp32's top answer, on the samples."),
    }
)
_OUTPUT_RULE = Record(
    {
        "shape": Key(Either(Text(), ListOf(Text())), "An expression of inputs and attributes, or one for each extent."),
        "dtype": Key(Choice({str(each): each for each in STORED_TYPES}), "By default, the first input's."),
    }
)
_TEMPLATE = Then(FilePath(), _user_template)
_OPERATOR = Record(
    {
        "match": Key(Text(), "An operator type, with its domain if it has one, or a glob over node names.", True),
        "outputs": Key(ListOf(Then(_OUTPUT_RULE, lambda fields, _: OutputRule(**fields))), "The shape rule."),
        "templates": Key(
            Record({name: Key(_TEMPLATE, "A Jinja file.") for name in ("cpu", "cuda", "vulkan", "ascend")}),
            "The body of one task, for each family of targets.",
            True,
        ),
    }
)
_STITCH = Record(
    {
        "mode": Key(_STITCH_MODE, "One launch a kernel (off), one submission (graph), or one resident kernel."),
        "depth": Key(Integer(0, 1024), "How many of a loop's iterations may be unrolled together."),
        "workspace": Key(Bytes(), "How much memory stitching may cost."),
    }
)
_PASSES = Record({name: Key(Boolean(), f"Whether the pass {name} runs.") for name in OPTIONAL_PASSES})

TARGET_KEYS = {
    "precision": Key(
        Either(Then(_PRECISION, lambda precision, _: {"default": precision}), _PRECISIONS),
        "Of the computation. Inputs and outputs keep the model's types.",
    ),
    "tiling": Key(_TILING, "Tile sizes for the groups that a rule matches."),
    "fusion": Key(Either(Then(Boolean(), lambda on, _: dict.fromkeys(_DIRECTIONS, on)), _FUSION), "What is fused."),
    "stitch": Key(Either(Then(_STITCH_MODE, lambda mode, _: {"mode": mode}), _STITCH), "How kernels are launched."),
    "passes": Key(_PASSES, "Switches optional passes."),
    "compiler": Key(Text(), "A system compiler's command, in place of the pinned compiler."),
}
_MODEL_KEYS = {
    "model": Key(Either(FilePath(), Then(_HUB_FILE, lambda f, _: HubFile(f.pop("hub"), **f))), "The ONNX file."),
    "inputs": Key(MappingOf(ListOf(Extent())), "Shapes that name or fix the axes of inputs."),
    "outputs": Key(ListOf(Text()), "The tensors to return. The rest of the graph is cut away."),
    "dims": Key(MappingOf(Then(Either(Integer(0), _RANGE), _dimension)), "A fixed extent or a range, by dimension."),
    "state": Key(MappingOf(Text()), "Outputs that stay on the device as the next run's inputs; * is a wildcard."),
    "operators": Key(
        ListOf(Then(_OPERATOR, lambda fields, place: CustomOperator(**fields, place=str(place)))),
        "Nodes that run the recipe's own templates.",
    ),
    "samples": Key(ListOf(FilePath()), "Inputs for checks, benchmarks and calibration: .npz files, or globs."),
    "task": Key(_TASK, "What the bundle does with text."),
    "tokenizer": Key(
        Either(FilePath(), Then(_HUB_FOLDER, lambda f, _: HubFolder(f.pop("hub"), **f))),
        "The folder or hub repository that has tokenizer.json. By default, the model's.",
    ),
    "token_inputs": Key(
        Record({role: Key(Text(), f"By default, {' or '.join(usual)}.") for role, usual in USUAL_INPUTS.items()}),
        "The inputs that the tokenizer fills, if they have unusual names.",
    ),
    "pooling": Key(_POOLING, "For embed: how a text's tokens become one vector."),
    "normalize": Key(Boolean(), "For embed: whether each vector is scaled to length 1."),
    "skip_padding": Key(Text(), "The mask input. Positions where it is 0 are not computed, and their outputs are 0."),
}
_TARGET = Either(
    Then(ARCHITECTURE, lambda arch, _: {"arch": arch}),
    Record(
        {"arch": Key(ARCHITECTURE, "The target.", True), **TARGET_KEYS},
        dict.fromkeys(_MODEL_KEYS, "is the same for all targets; move it to the top level"),
    ),
)
EXTENDS = ListOf(FilePath())
RECIPE = Record(
    {
        **_MODEL_KEYS,
        "targets": Key(ListOf(_TARGET), "What to build for. A mapping sets options for that target alone."),
        "target": Key(ListOf(_TARGET), "The same as targets."),
        **TARGET_KEYS,
        "entries": Key(
            Then(MappingOf(Record(_MODEL_KEYS | TARGET_KEYS)), _entries),
            "Entry points that share one bundle's weights, each with its own keys.",
        ),
        "extends": Key(EXTENDS, "Recipes whose settings this one starts from."),
    },
)


def json_schema() -> dict[str, Any]:
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "buildsys recipe"} | RECIPE.json_schema()


if __name__ == "__main__":
    print(json.dumps(json_schema(), separators=(",", ":")))
