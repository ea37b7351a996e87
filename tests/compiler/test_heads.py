"""What `task` and `skip_padding` add after a model."""

import numpy as np
import pytest

from buildsys.errors import BuildError
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.tensor.rows import prove_independent_rows
from buildsys.recipe.options import Dimension
from tests.compiler.encoders import AWKWARD, WIDTH, Encoder, batch_of
from tests.support import assert_close


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
@pytest.mark.parametrize("normalize", [False, True])
def test_an_embedder_pools_the_real_tokens(tmp_path, pooling, normalize):
    encoder = Encoder(tmp_path, task="embed", pooling=pooling, normalize=normalize)
    results = evaluate_graph(encoder.graph, AWKWARD)
    assert_close(results, encoder.expected(AWKWARD))
    assert results["embedding"].shape == (6, WIDTH) and not results["embedding"][4].any()
    assert np.isclose(np.linalg.norm(results["embedding"][0]), 1) == normalize
    assert prove_independent_rows(encoder.graph).dimension == "batch"


def test_a_reranker_gives_one_logit_a_row(tmp_path):
    logits = Encoder(tmp_path, end="first").expected(AWKWARD)["y"]
    assert_close(evaluate_graph(Encoder(tmp_path, end="first", task="rerank").graph, AWKWARD), {"score": logits[:, 0]})
    with pytest.raises(BuildError, match=r"one or two logits.*y \[batch, tokens, 32\]"):
        Encoder(tmp_path, task="rerank")


@pytest.mark.parametrize(("end", "is_zeroed"), [("tokens", True), ("masked mean", False)])
def test_only_an_axis_of_tokens_is_zeroed_though_a_width_has_the_same_size(tmp_path, end, is_zeroed):
    fixed = {"tokens": Dimension(WIDTH, WIDTH)}
    encoder, inputs = Encoder(tmp_path, end=end, dims=fixed, skip_padding="attention_mask"), batch_of(WIDTH, 3)
    results = evaluate_graph(encoder.graph, inputs)
    assert_close(results, encoder.expected(inputs))
    assert results["y"][1, 3:].any() != is_zeroed
