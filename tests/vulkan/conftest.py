import pytest


@pytest.fixture(autouse=True)
def on_a_device(vulkan_device):
    pass
