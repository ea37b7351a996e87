"""The targets, one folder a family. None imports a sibling."""

from __future__ import annotations

from importlib import import_module

from buildsys.errors import BuildError
from buildsys.ir.target import Target

FAMILIES = ("cpu", "cuda", "vulkan", "ascend")


def find_target(name: str) -> Target:
    """The target that a recipe calls `name`, such as `cuda:sm_90a`."""
    family = name.partition(":")[0]
    if family not in FAMILIES:
        raise BuildError(f"there is no target '{name}'; the families are {', '.join(FAMILIES)}")
    target: Target = import_module(f"buildsys.targets.{family}").target(name)
    return target
