"""Which device runs a target's kernels."""

from __future__ import annotations

import os
import sys
from functools import cache
from pathlib import Path

import buildsys_runtime

from buildsys.running.opening import has_emulator


@cache
def has_hopper() -> bool:
    found = buildsys_runtime.devices()["cuda"]
    return isinstance(found, list) and found[0].endswith("sm_90") and not os.environ.get("BUILDSYS_TEST_EMULATE")


def is_emulated(arch: str) -> bool:
    return has_emulator(arch) and not (arch == "cuda:sm_90a" and has_hopper())


def vulkan_prefix() -> Path:
    """Where lavapipe and the validation layer are: `make lavapipe`'s, with cooperative matrices, or the system's."""
    own = Path(sys.prefix, "lavapipe")
    return own if own.is_dir() else Path("/usr")


def lavapipe() -> Path | None:
    """The manifest of Mesa's Vulkan driver for CPUs, if it is installed."""
    return next((vulkan_prefix() / "share/vulkan/icd.d").glob("lvp_icd*.json"), None)
