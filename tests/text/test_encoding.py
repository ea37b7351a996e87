"""`embed` and `rerank`, and how a tokenizer gets into a bundle."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import yaml
from buildsys_runtime import Error, load
from click.testing import CliRunner

import buildsys
from buildsys.commands import init
from buildsys.errors import BuildError
from buildsys.lock.file import pinned_tokenizer
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import HubFolder
from tests.text.bundles import END, START, build, score_of, vector_of, write_decoder, write_encoder

TEXTS = ["", "a", "two words", "日本語 😀", "</s> <pad>", "x" * 38, *("ab " * n for n in range(12))] * 2


def test_a_text_has_one_vector_alone_and_in_company(embedder):
    expected = np.array([vector_of(text) for text in TEXTS])
    with load(embedder.read_bytes(), step_tokens=64) as model, ThreadPoolExecutor(8) as pool:
        np.testing.assert_allclose(model.embed(iter(TEXTS)), expected, atol=1e-5)
        np.testing.assert_allclose([*pool.map(lambda text: model.embed([text])[0], TEXTS)], expected, atol=1e-5)
        np.testing.assert_allclose(model.embed([[START, 97, END]]), expected[1:2], atol=1e-5)
        np.testing.assert_allclose(model.embed(["x" * 500], truncate=True), expected[5:6], atol=1e-5)
        assert model.embed([]).shape == (0, 8)


def test_large_runs_take_turns_at_two_contexts_as_on_a_gpu(embedder):
    with load(embedder, step_tokens=64) as model:
        encoder = model.encoder("embed")
        encoder._second = (model.context(), ThreadPoolExecutor(1))
        np.testing.assert_allclose(model.embed(TEXTS * 5), [vector_of(text) for text in TEXTS * 5], atol=1e-5)
        assert encoder._second_run


def test_a_bad_text_is_named_and_fails_no_other_call(embedder):
    with load(embedder) as model:
        for texts, message in (
            (["a", "x" * 39], "text 1 has 41 tokens, and the limit is 40"),
            (["\ud800"], "not valid Unicode"),
            (["a", None], "text 1 must be a string"),
            ("a text", "must be a list"),
            ([[]], "no tokens"),
            ([[-1]], "no token id"),
        ):
            with pytest.raises(Error, match=message):
                model.embed(texts)
        with pytest.raises(Error, match="its task is embed"):
            model.rerank("a", ["b"])
        encoder, gate = model.encoder("embed"), threading.Event()
        encoder._thread.submit(gate.wait)  # so that the three calls meet
        good, bad, other = (encoder.embed(each, False) for each in (["a"], [[9999]], ["bc"]))
        gate.set()
        with pytest.raises(Error, match=r"out of range; the largest token id is \d+, in text"):
            bad.result()
        np.testing.assert_allclose([*good.result(), *other.result()], [vector_of("a"), vector_of("bc")], atol=1e-5)


def test_rerank_scores_each_pair(reranker):
    documents = ["one", "", "another </s>"]
    with load(reranker) as model:
        np.testing.assert_allclose(model.rerank("q?", documents), [score_of("q?", d) for d in documents], atol=1e-5)
        with pytest.raises(Error, match="document 1 has 45 tokens"):
            model.rerank("q?", ["a", "x" * 40])
        np.testing.assert_allclose(model.rerank("q?", ["x" * 40], truncate=True), [score_of("q?", "x" * 35)], atol=1e-5)


def test_the_tokenizer_outlives_the_file_and_is_checked(embedder, tmp_path):
    with load(shutil.copy(embedder, tmp_path / "copy")) as model:
        (tmp_path / "copy").write_bytes(embedder.read_bytes().replace(b'"ByteLevel"', b'"ByteLevex"'))
        np.testing.assert_allclose(model.embed(["a"])[0], vector_of("a"), atol=1e-5)
    with pytest.raises(Error, match="damaged"):
        load(tmp_path / "copy")


def test_sentence_transformers_files_give_the_defaults_and_are_locked(tmp_path):
    recipe = write_encoder(tmp_path, "embed", "")
    (tmp_path / "1_Pooling/config.json").unlink()
    with pytest.raises(BuildError, match="or set `pooling`"):
        build(recipe)
    modules = [{"type": f"sentence_transformers.models.{name}"} for name in ("Transformer", "Pooling")]
    (tmp_path / "modules.json").write_text(json.dumps(modules), "utf-8-sig")
    (tmp_path / "1_Pooling/config.json").write_text(
        '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}'
    )
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 9}')
    assert load(build(recipe)).encoder("embed").max_length == 9
    inputs = yaml.safe_load(recipe.with_suffix(".lock").read_text())["inputs"]
    assert inputs["interface"] == {"task": "embed", "pooling": "cls", "normalize": False}

    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 11}')
    with pytest.raises(BuildError, match=r"tokenizer\.files\.sentence_bert_config"):
        buildsys.build(recipe, tmp_path / "frozen.bundle", frozen=True)
    assert load(build(recipe)).encoder("embed").max_length == 11
    for name, text, message in (
        ("modules.json", json.dumps([*modules, {"type": "Dense"}]), "a Dense module"),
        ("modules.json", "[1]", "the wrong form"),
        ("modules.json", "[", "not valid JSON"),
    ):
        (tmp_path / name).write_text(text)
        with pytest.raises(BuildError, match=message):
            build(recipe)
    with pytest.raises(BuildError, match=r"there is no tokenizer\.json"):
        build(write_encoder(tmp_path, "embed", "tokenizer: elsewhere"))


def test_a_hub_tokenizer_stays_at_its_locked_commit_until_the_recipe_asks_for_another():
    locked = {"hub": "a/b", "commit": "c" * 40, "files": {"tokenizer.json": "0"}}
    pins = {"inputs": {"tokenizer": locked, "interface": {"task": "embed"}}}
    assert pinned_tokenizer(HubFolder("a/b"), pins, "", "embed") == (HubFolder("a/b", "c" * 40), ["tokenizer.json"])
    assert not pinned_tokenizer(HubFolder("a/b", "v2"), pins, "", "embed")
    assert not pinned_tokenizer(HubFolder("a/b"), pins, "", "generate")


@pytest.mark.parametrize("kind", ["generate", "embed", "rerank", "no modules", "no tokenizer"])
def test_init_sets_a_task_where_the_files_beside_the_model_bear_it_out(tmp_path, kind):
    write_decoder(tmp_path) if kind == "generate" else write_encoder(
        tmp_path, "rerank" if kind == "rerank" else "embed"
    )
    if kind != "no modules":
        (tmp_path / "modules.json").write_text("[]")
    if kind == "no tokenizer":
        (tmp_path / "tokenizer.json").unlink()
    (model,) = tmp_path.glob("*.onnx")
    if kind == "generate":
        decoder = onnx.load(model)
        for name in "kv":
            decoder.graph.node.append(onnx.helper.make_node("Identity", [name], [f"present_{name}"]))
            next(each for each in decoder.graph.output if each.name == name).name = f"present_{name}"
        onnx.save(decoder, model)
    assert "build it with" in CliRunner().invoke(init.command, [str(model), "-o", str(tmp_path / "new.yaml")]).output
    assert load_recipe(tmp_path / "new.yaml").interface.task == (None if kind.startswith("no ") else kind)
    assert ("# task: embed" in (tmp_path / "new.yaml").read_text()) == kind.startswith("no ")
