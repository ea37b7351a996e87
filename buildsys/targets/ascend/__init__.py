"""The Ascend targets: CCE kernels in the PTO tile style. They have run only in emulation, never on an NPU."""

from __future__ import annotations

from buildsys.errors import BuildError
from buildsys.ir.dtypes import DType
from buildsys.ir.target import Target
from buildsys.passes.block.whole_tiles.abilities import LACKING_FUNCTIONS
from buildsys.targets.ascend.backend import AscendBackend
from buildsys.targets.ascend.chips import CHIPS
from buildsys.targets.ascend.cube import CubeTemplate
from buildsys.targets.ascend.printer import AscendPrinter
from buildsys.targets.ascend.tasks import CoreRecord
from buildsys.targets.ascend.vector import VectorTemplate
from buildsys.targets.custom import CustomTemplate


def target(name: str) -> Target:
    chip = CHIPS.get(name.partition(":")[2])
    if chip is None:
        raise BuildError(
            f"there is no target '{name}'; the Ascend targets are {', '.join(f'ascend:{each}' for each in CHIPS)}"
        )
    custom = CustomTemplate(
        "ascend", CoreRecord("ascend/vector.cpp.j2", chip.name), lambda _: AscendPrinter(), is_whole_core=True
    )
    return Target(
        name,
        memory={level: each.bytes for level, each in chip.machine.levels.items()},
        operand_types=(DType.FLOAT32, DType.FLOAT16, DType.BFLOAT16),
        weight_panel=1,
        weight_depth_multiple=16,
        variants=1,
        templates=(CubeTemplate(chip), VectorTemplate(chip), custom),
        backend=AscendBackend(chip),
        fuses_into_anchors=False,
        has_cost_model=False,
        composed_functions=LACKING_FUNCTIONS,
    )
