import pytest

from tests.text.bundles import build, write_decoder, write_encoder


@pytest.fixture(scope="session")
def embedder(tmp_path_factory):
    return build(write_encoder(tmp_path_factory.mktemp("embed"), "embed"))


@pytest.fixture(scope="session")
def reranker(tmp_path_factory):
    return build(write_encoder(tmp_path_factory.mktemp("rerank"), "rerank"))


@pytest.fixture(scope="session")
def generator(tmp_path_factory):
    return build(write_decoder(tmp_path_factory.mktemp("generate")))
