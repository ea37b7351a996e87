import json
import re
from pathlib import Path

import huggingface_hub.constants
import pytest

from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.target import TileRequest
from buildsys.lock.file import format_lock, read_lock
from buildsys.recipe.loader import load_recipe, sample_files
from buildsys.recipe.model_file import locate_model
from buildsys.recipe.options import Dimension, Fusion, HubFile, Interface, TargetOptions, TilingRule
from buildsys.recipe.schema import RECIPE, json_schema

DOCS = Path(__file__).parents[2] / "docs"
MARK = "\ufeff"
ENCODINGS = [("", "utf-8"), (MARK, "utf-8"), (MARK, "utf-16-le"), (MARK, "utf-16-be")]
FULL = """\
model: {hub: owner/name, file: onnx/model.onnx}
inputs: {x: [batch, "3"]}
outputs: y
dims:
  batch: {min: 1, max: "64", typical: 8}
  seq: 128
fusion: {breadth: no}
stitch: {mode: off}
passes: {fold_scales: false}
targets:
  - CPU
  - arch: sm90
    precision: Float16
    fusion: {depth: false}
    compiler: nvcc
    tiling:
      - match: "*/MatMul"
        cube: {m: 64, k: [16, 64], split_k: 2}
        buffers: 3
"""


@pytest.fixture
def load(tmp_path):
    def load(text, name="net.yaml", encoding="utf-8"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(text.encode(encoding, "surrogatepass"))
        return load_recipe(tmp_path / name)

    return load


def test_the_smallest_recipe_builds_for_the_cpu(load, tmp_path):
    recipe = load("model: net.onnx")
    assert (recipe.model, recipe.interface, recipe.targets) == (tmp_path / "net.onnx", Interface(), (TargetOptions(),))


@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\t\n"])
def test_every_key_is_read_however_the_file_was_saved(load, mark, encoding, line_end):
    recipe = load(mark + FULL.replace("\n", line_end), encoding=encoding)
    assert recipe.model == HubFile("owner/name", "onnx/model.onnx")
    dims = {"batch": Dimension(1, 64, 8), "seq": Dimension(128, 128, 128)}
    assert recipe.interface == Interface({"x": ("batch", 3)}, ("y",), dims)
    shared = {"stitch": "off", "stitch_is_open": False, "disabled_passes": frozenset({"fold_scales"})}
    rule = TilingRule("*/MatMul", TileRequest(m=64, k=64, inner={"k": 16}, split_k=2, buffers=3))
    assert recipe.targets == (
        TargetOptions("cpu", fusion=Fusion(True, False), **shared),
        TargetOptions("cuda:sm_90a", DType.FLOAT16, (rule,), Fusion(False, False), compiler="nvcc", **shared),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("precison: fp16", "2:1: unknown key 'precison'; did you mean 'precision'"),
        ("precision: fp61", "2:12: precision must be one of .*did you mean"),
        ("stitch: {depth: 2000}", "2:17: .*from 0 to 1024"),
        ("state: [a]", "2:8: state must be a mapping"),
        ("model: other.onnx", "2:1: duplicate key 'model'.*line 1"),
        ("dims:\n\tn: 3", "3:1: .*tab"),
        ("dims:\n\u00a0\u00a0n: 3", "3:1: .*no-break space"),
        ("dims: {n: {min: 9, max: 3}}", "2:11: .*min is 9, max is 3"),
        ("dims: {n: 1.5}", "2:11: dims.n must be a whole number"),
        ("dims: {n: {max:3}}", "space after the colon"),
        ("inputs: {x: [-1, 3]}", "2:14: .*give a dynamic axis a name"),
        ("targets: [cpu, CPU]", "listed twice"),
        ("targets: []", "is empty"),
        ("target: cpu\ntargets: [cpu]", "not both"),
        ("targets: [{arch: cpu, dims: {}}]", "2:23: dims is the same for all targets"),
        ("tiling: [{match: */MatMul}]", "needs quotes"),
        ("tiling: [{match: Add}]", "needs vec, cube"),
        ("tiling: [{match: Add, cube: {k: [24, 64]}}]", "multiple of the inner 24"),
        ("passes: {dead_code: false}", "unknown key 'dead_code' in passes"),
        ("outputs: !!python/name:os.system", "means nothing in a recipe"),
        ("extends: net.yaml", "extends itself"),
        ("outputs: " + "[" * 5000, "nested more than 16"),
        ("outputs: &a [*a]", "aliases expand"),
        ("a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9)), "aliases expand"),
        ("#" * 300_000, "at most 256 KiB"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_named_with_its_place(load, text, message):
    with pytest.raises(BuildError, match=f"net.yaml:.*{message}"):
        load(f"model: net.onnx\n{text}")


@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{model: é.onnx, precison: fp16}", "1:17: unknown key"),
        ("model: é.onnx\noutputs: [é, }", "2:14: .*expected the node content"),
        ("model: é.onnx\noutputs: é\x07", "2:11: this is not text"),
        ("model: é.onnx\noutputs: é\udc00x", "2:11: .*save it as UTF-8"),
        ("", "1:1: the recipe is empty"),
    ],
    ids=["key", "syntax", "control", "undecodable", "empty"],
)
def test_a_place_counts_characters_in_every_encoding(load, mark, encoding, text, message):
    with pytest.raises(BuildError, match=f"net.yaml:{message}"):
        load(mark + text, encoding=encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be", "latin-1"])
def test_another_encoding_is_refused_with_its_cure(load, encoding):
    for name in ("é", "net")[: 1 if encoding == "latin-1" else 2]:
        with pytest.raises(BuildError, match=r"net.yaml:1:\d+: .*save it as UTF-8"):
            load(f"model: {name}.onnx", encoding=encoding)


@pytest.mark.parametrize(("mark", "encoding"), ENCODINGS)
def test_a_lock_file_is_read_however_it_was_saved(tmp_path, mark, encoding):
    pins = {"format": 1, "inputs": {"model": "é"}, "outputs": {}}
    (tmp_path / "net.lock").write_bytes((mark + format_lock(pins).replace("\n", "\r\n")).encode(encoding))
    assert read_lock(tmp_path / "net.lock") == pins


def test_a_recipe_extends_another_whose_paths_stay_its_own(load, tmp_path):
    load("model: net.onnx\ndims: {a: 1, b: 2}\ntargets: [cpu, sm_80]\nprecision: fp16", "shared/base.yaml")
    recipe = load("extends: shared\\base.yaml\ndims: {b: 3}\ntarget: cpu")
    assert recipe.model == tmp_path / "shared" / "net.onnx"
    assert [each.max for each in recipe.interface.dims.values()] == [1, 3]
    assert recipe.targets == (TargetOptions(precision=DType.FLOAT16),)


def test_paths_may_start_at_home_and_samples_are_globs(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    recipe = load("model: ~/my modèle.onnx\nsamples: ['*.npz']", "[old]/net.yaml")
    assert recipe.model == tmp_path / "my modèle.onnx"
    with pytest.raises(BuildError, match="no file matches"):
        sample_files(recipe)
    (tmp_path / "[old]" / "a.npz").touch()
    assert sample_files(recipe) == [tmp_path / "[old]" / "a.npz"]


def test_a_cached_hub_model_is_found_without_the_network(tmp_path, monkeypatch):
    snapshot = tmp_path / "models--owner--name" / "snapshots" / ("a" * 40)
    for path, text in ((snapshot.parents[1] / "refs" / "main", "a" * 40), (snapshot / "onnx" / "model.onnx", "")):
        path.parent.mkdir(parents=True)
        path.write_text(text)
    asked = []
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda _, file, revision: asked.append((file, revision)) or ""
    )
    model = HubFile("owner/name", "onnx/model.onnx")
    assert (locate_model(model), asked) == (snapshot / "onnx" / "model.onnx", [])
    locate_model(model, lambda path: ["weights.bin"])
    assert asked == [("onnx/weights.bin", "a" * 40)]


def test_the_published_schema_and_the_manual_cover_every_key():
    assert json.loads((DOCS / "recipe.schema.json").read_text()) == json_schema()
    assert set(RECIPE.keys) <= set(re.findall(r"`(\w+)`", (DOCS / "recipes.md").read_text()))
