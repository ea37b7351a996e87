from pathlib import Path

import pytest

from tests.serving.served import LOOKUP, build, build_encoder


@pytest.fixture(scope="session")
def lookup(tmp_path_factory) -> Path:
    return build(LOOKUP, tmp_path_factory.mktemp("bundles") / "lookup.bundle")


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return build_encoder(tmp_path_factory.mktemp("encoder"))
