"""Runs these tests on lavapipe, under the validation layer, and fails any during which the layer speaks."""

import os
import shutil
from pathlib import Path

import pytest

PACKAGES = "mesa-vulkan-drivers libvulkan1 vulkan-validationlayers spirv-tools"
SHARE = Path("/usr/share/vulkan")


@pytest.fixture(autouse=True)
def validated_lavapipe(monkeypatch, capfd):
    driver = next(SHARE.glob("icd.d/lvp_icd*.json"), None)
    layer = SHARE / "explicit_layer.d/VkLayer_khronos_validation.json"
    if not (driver and layer.exists() and shutil.which("spirv-val")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the Vulkan tests need: apt-get install {PACKAGES}")
    monkeypatch.setenv("VK_ICD_FILENAMES", str(driver))
    monkeypatch.setenv("VK_INSTANCE_LAYERS", "VK_LAYER_KHRONOS_validation")
    monkeypatch.setenv("VK_LAYER_ENABLES", "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT")
    yield
    printed = "".join(capfd.readouterr())
    assert "Validation Error" not in printed and "Validation Warning" not in printed, printed
