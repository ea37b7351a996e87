from pathlib import Path

import pytest

from tests.serving.served import LOOKUP, build


@pytest.fixture(scope="session")
def lookup(tmp_path_factory) -> Path:
    return build(LOOKUP, tmp_path_factory.mktemp("bundles") / "lookup.bundle")
