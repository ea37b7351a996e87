"""The Vulkan target: Slang kernels compiled to SPIR-V, for any vendor's GPU."""

from __future__ import annotations

from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.target import Concurrency, Target
from buildsys.passes.block.generic_template import GenericTemplate
from buildsys.targets.custom import CustomTemplate
from buildsys.targets.vulkan.attention import QueryAttention, VulkanAttention
from buildsys.targets.vulkan.backend import VulkanBackend
from buildsys.targets.vulkan.gemm import VulkanGemm
from buildsys.targets.vulkan.gemv import Gemv
from buildsys.targets.vulkan.printer import SlangPrinter
from buildsys.targets.vulkan.record import GPU, LANES, SHARED_BYTES, InSpirv, VulkanRecord


class VulkanGeneric(InSpirv, GenericTemplate):
    pass


def target(name: str) -> Target:
    if name != "vulkan":
        raise BuildError(f"there is no target '{name}'; one target, 'vulkan', serves every device")
    shell = VulkanRecord("vulkan/shell.slang.j2")
    return Target(
        name,
        memory={"shared": SHARED_BYTES},
        operand_types=(DType.FLOAT32, DType.FLOAT16),
        weight_panel=1,
        weight_depth_multiple=8,
        variants=2,
        templates=(
            VulkanGemm("gemm", GPU),
            Gemv(),
            VulkanAttention("attention", GPU),
            QueryAttention(),
            VulkanGeneric(shell, warp=128),
            CustomTemplate("vulkan", shell, SlangPrinter, 256, SHARED_BYTES // 4),
        ),
        backend=VulkanBackend(),
        concurrency=Concurrency(128, 128 * 384),
        unpacks_weights=True,
        splits_depth=True,
        aliases_stores=True,
        has_ragged_axes=True,
        copy_alignment={DType.FLOAT16: LANES},
        composed_functions=("erf", "tanh"),  # SPIR-V has no erf, and its tanh may overflow
    )
