"""The kernel that chooses each sequence's next token. It is rendered as a recipe's own template is."""

from __future__ import annotations

import hashlib
from functools import cache

from buildsys.ir.tensor import UserKernel, UserTemplate
from buildsys.targets.rendering import templates_folder


@cache
def sampling_kernel() -> UserKernel:
    def template(sweeps: str) -> UserTemplate:
        text = "".join((templates_folder() / name).read_text("utf-8") for name in (sweeps, "portable/sampling.j2"))
        return UserTemplate(hashlib.sha256(text.encode()).hexdigest(), "sampling", text)

    files = {"cpu": "cpu/sweeps.c.j2", "cuda": "cuda/sweeps.cu.j2", "vulkan": "vulkan/sweeps.slang.j2"}
    return UserKernel({family: template(file) for family, file in files.items()}, {}, 0)
