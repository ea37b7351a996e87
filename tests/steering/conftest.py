import pytest


@pytest.fixture(params=["cpu", "cuda:sm_90a", "vulkan", "ascend:a2"])
def arch(request):
    if request.param == "vulkan":
        request.getfixturevalue("vulkan_device")
    return request.param
