import pytest

from tests.generation.decoders import Generating, decoder


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return Generating(tmp_path_factory.mktemp("llama"), decoder())


@pytest.fixture(scope="session")
def llama_on_cuda(tmp_path_factory):
    return Generating(tmp_path_factory.mktemp("llama"), decoder(), "target: 'cuda:sm_90a', precision: fp16", 1e-2)
