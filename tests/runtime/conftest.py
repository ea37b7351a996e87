import pytest

from buildsys.bundle.writer import write_bundle
from tests.runtime.handmade import executable, lookup_plan


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    path = tmp_path_factory.mktemp("handmade") / "lookup.bundle"
    write_bundle(path, [executable(lookup_plan())])
    return path
