"""The Vulkan target: Slang kernels compiled to SPIR-V, for any vendor's GPU."""

from __future__ import annotations

from buildsys.errors import BuildError
from buildsys.ir.block import Record
from buildsys.ir.dtypes import DType
from buildsys.ir.target import Concurrency, Target
from buildsys.targets.custom import CustomTemplate
from buildsys.targets.vulkan.backend import VulkanBackend
from buildsys.targets.vulkan.printer import SlangPrinter
from buildsys.targets.vulkan.templates import GPU, SHARED_BYTES, VulkanAttention, VulkanGemm, VulkanGeneric


def target(name: str) -> Target:
    if name != "vulkan":
        raise BuildError(f"there is no target '{name}'; one target, 'vulkan', serves every device")
    shell = Record("vulkan/shell.slang.j2")
    return Target(
        name,
        memory={"shared": SHARED_BYTES},
        operand_types=(DType.FLOAT32, DType.FLOAT16),
        weight_panel=1,
        weight_depth_multiple=8,
        variants=2,
        templates=(
            VulkanGemm("gemm", GPU),
            VulkanAttention("attention", GPU),
            VulkanGeneric(shell, warp=128),
            CustomTemplate("vulkan", shell, SlangPrinter, 256),
        ),
        backend=VulkanBackend(),
        concurrency=Concurrency(128, 128 * 384),
        composed_functions=("erf", "tanh"),  # SPIR-V has no erf, and its tanh may overflow
    )
