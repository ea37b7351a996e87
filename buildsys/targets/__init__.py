"""The targets, one folder a family. None imports a sibling."""

from __future__ import annotations

from collections.abc import Collection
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


def select_targets(names: Collection[str], wanted: str | None, owner: str) -> list[str]:
    """Those of `owner`'s targets that `wanted` names, in full or by family; all of them if it is None."""
    selected = [name for name in names if wanted in (None, name, name.partition(":")[0])]
    if not selected:
        raise BuildError(f"{owner} has no target {wanted!r}; it has {', '.join(names)}")
    return selected
