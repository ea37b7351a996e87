import gc
import os
import sys

import pytest

from buildsys.commands.main import main
from fuzz.devices import lavapipe, vulkan_prefix

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads it when it is imported.

PACKAGES = "mesa-vulkan-drivers libvulkan1 vulkan-validationlayers spirv-tools"


def pytest_collection_finish():
    """Lowering allocates so much that the collector would keep walking every module and test."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture
def vulkan_device(monkeypatch, capfd):
    """Lavapipe under the validation layer, which fails the test if it speaks; or the GPU, with BUILDSYS_TEST_GPU."""
    if os.environ.get("BUILDSYS_TEST_GPU"):
        yield
        return
    driver, layers = lavapipe(), vulkan_prefix() / "share/vulkan/explicit_layer.d"
    if not (driver and any(layers.glob("*khronos_validation.json")) and (vulkan_prefix() / "bin/spirv-val").exists()):
        reason = f"the Vulkan tests need `make lavapipe`, or: apt-get install {PACKAGES}"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    # Subgroups of four compile several times faster. They have no cooperative matrices: tests/vulkan/ runs those.
    monkeypatch.setenv("LP_NATIVE_VECTOR_WIDTH", "128")
    monkeypatch.setenv("VK_LAYER_PATH", str(layers))
    monkeypatch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
    monkeypatch.setenv("VK_LAYER_ENABLES", "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT")
    yield
    printed = "".join(capfd.readouterr())
    assert "Validation Error" not in printed and "Validation Warning" not in printed, printed


@pytest.fixture
def always_in_place(monkeypatch):
    """Results take their operands' memory wherever they may, even if the arena is no smaller for it."""
    monkeypatch.setattr("buildsys.passes.order.least_arena", lambda plans: list(plans)[-1])


@pytest.fixture(params=["cpu", "cuda:sm_90a", "ascend:a2", "vulkan"])
def arch(request):
    """Each target in turn."""
    if request.param == "vulkan":
        request.getfixturevalue("vulkan_device")
    return request.param


@pytest.fixture
def cli(monkeypatch, capfd):
    """Runs the command in this process, checks its exit status, and returns all that it printed."""

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["buildsys", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        printed = capfd.readouterr()
        assert exit.value.code == status, printed
        assert status != 2 or printed.err
        return printed.out + printed.err

    return run
