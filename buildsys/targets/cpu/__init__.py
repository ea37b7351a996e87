"""The CPU targets: C for the compiler's vectoriser around one hand-written micro-kernel."""

from __future__ import annotations

from dataclasses import replace

from buildsys.errors import BuildError
from buildsys.ir.block import Ability
from buildsys.ir.dtypes import DType
from buildsys.ir.target import Concurrency, Peak, Rates, Target, Template
from buildsys.passes.block.generic_template import GenericTemplate
from buildsys.targets.cpu import machine
from buildsys.targets.cpu.attention import AttentionTemplate
from buildsys.targets.cpu.backend import CpuBackend, CpuPrinter
from buildsys.targets.cpu.gemm import GemmTemplate
from buildsys.targets.cpu.persistent import SHELL, CpuPersistence
from buildsys.targets.custom import CustomTemplate


def target(name: str) -> Target:
    if name not in machine.ARCHITECTURES:
        raise BuildError(f"there is no target '{name}'; the CPU targets are {', '.join(machine.ARCHITECTURES)}")
    generic = GenericTemplate(
        replace(SHELL, abilities=Ability.STORES_IN_PLACE),
        threads=1,
        warp=1,
        vector_bytes=0,
        cores=machine.CORES,
        bytes_per_microsecond=machine.BYTES_PER_MICROSECOND,
    )
    custom = CustomTemplate("cpu", SHELL, lambda _: CpuPrinter(), 1, machine.SCRATCH_BYTES // 4)
    templates: tuple[Template, ...] = (generic, GemmTemplate(), AttentionTemplate(), custom)
    operations = 2 * machine.CORES * machine.MACS_PER_MICROSECOND
    return Target(
        name,
        memory={"scratch": machine.SCRATCH_BYTES},
        operand_types=(DType.FLOAT32, DType.BFLOAT16, DType.INT8),
        weight_panel=machine.GROUP_COLUMNS,
        weight_depth_multiple=1,
        weight_line_bytes=machine.LINE_BYTES,
        variants=1,
        templates=templates,
        persistence=CpuPersistence((generic, GemmTemplate(), AttentionTemplate(splits_keys=False), custom)),
        backend=CpuBackend(machine.ARCHITECTURES[name]),
        copy_alignment={DType.FLOAT32: 1, DType.BFLOAT16: 1},
        unpacks_weights=True,
        accumulates_in_int16=True,
        skips_keys_in=(DType.FLOAT32, DType.BFLOAT16),
        widest_head=512,
        aliases_stores=True,
        bias_rows=1,
        many_scores=1 << 20,
        has_ragged_axes=True,
        concurrency=Concurrency(machine.CORES, machine.CORES),
        rates=Rates(machine.MACS_PER_MICROSECOND, machine.BYTES_PER_MICROSECOND),
        peak=Peak(
            machine.CORES,
            machine.CYCLES_PER_MICROSECOND,
            machine.CORES * machine.BYTES_PER_MICROSECOND,
            {DType.FLOAT32: operations, DType.BFLOAT16: operations, DType.INT8: operations * machine.INT8_SPEEDUP[4]},
        ),
    )
