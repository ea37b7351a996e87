"""NVIDIA GPUs."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

from buildsys.errors import BuildError
from buildsys.ir.block import Ability
from buildsys.ir.dtypes import HALF_TYPES, DType
from buildsys.ir.target import Concurrency, Peak, Target, Template
from buildsys.targets.cuda.attention import FlashAttention
from buildsys.targets.cuda.backend import CudaBackend
from buildsys.targets.cuda.chain import chain_kernel
from buildsys.targets.cuda.chips import CHIPS, Chip, Feature
from buildsys.targets.cuda.gemv import Gemv
from buildsys.targets.cuda.generic import GENERIC, GenericShell
from buildsys.targets.cuda.mixed_gemm import MixedGemm
from buildsys.targets.cuda.operands import unit_of
from buildsys.targets.cuda.paged_attention import PagedAttention
from buildsys.targets.cuda.persistent import CudaPersistence, as_tasks_see_it
from buildsys.targets.cuda.plain import plain_templates
from buildsys.targets.cuda.printer import CudaPrinter
from buildsys.targets.cuda.query_attention import QueryAttention
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.sliced_gemm import SlicedGemm
from buildsys.targets.cuda.streaming_gemv import StreamingGemv
from buildsys.targets.cuda.warp_gemm import WarpGemm
from buildsys.targets.cuda.warpgroup_gemm import WarpgroupGemm
from buildsys.targets.custom import CustomTemplate


@cache
def target(name: str) -> Target:
    chip = CHIPS.get(name.partition(":")[2])
    if chip is None:
        known = ", ".join(f"cuda:{architecture}" for architecture in CHIPS)
        raise BuildError(f"there is no target '{name}'; the CUDA targets are {known}")
    return chip_target(name, chip)


def chip_target(name: str, chip: Chip) -> Target:
    decoding: list[Template] = [QueryAttention(chip), *([StreamingGemv(chip)] if chip.has(Feature.TMA) else [])]
    mixed = [MixedGemm(chip)] if chip.has(Feature.WGMMA | Feature.TMA) else []
    fp8 = [DType.FLOAT8] * chip.has(Feature.FP8)
    tf32, bf16 = ([each] * chip.has(Feature.BF16) for each in (DType.TFLOAT32, DType.BFLOAT16))
    return Target(
        name,
        memory={"shared": chip.shared_limit()},
        operand_types=(DType.FLOAT32, *tf32, DType.FLOAT16, *bf16, DType.INT8, *fp8),
        weight_panel=1,
        weight_depth_multiple=8,
        variants=4,
        templates=(*_templates(chip, 512), *mixed, *decoding, SlicedGemm(chip)),
        backend=CudaBackend(chip.architecture),
        persistence=CudaPersistence(chip, (*_templates(as_tasks_see_it(chip), 128), *decoding)),
        chaining=partial(chain_kernel, chip),
        steering=CudaRecord("cuda/steer_loop.cu.j2"),
        copy_alignment={dtype: unit_of(dtype) for dtype in (*HALF_TYPES, DType.INT8)}
        | {DType.TFLOAT32: unit_of(DType.FLOAT32)},
        unpacks_weights=True,
        tiles_weights_in=HALF_TYPES if mixed else (),
        int8_fallback=DType.FLOAT16,
        skips_keys_in=HALF_TYPES,
        bias_rows=8,
        splits_operands=True,
        aliases_stores=True,
        has_ragged_axes=True,
        concurrency=Concurrency(chip.sm_count, chip.sm_count * 384),
        peak=_peak(chip),
    )


def _peak(chip: Chip) -> Peak:
    half = chip.macs_per_cycle
    macs = dict.fromkeys(HALF_TYPES, half) | {DType.INT8: 2 * half, DType.TFLOAT32: half // 2, DType.FLOAT32: 128}
    macs[DType.FLOAT8] = 2 * half
    operations = {dtype: 2 * count * chip.sm_count * chip.cycles_per_microsecond for dtype, count in macs.items()}
    return Peak(chip.sm_count, chip.cycles_per_microsecond, chip.bytes_per_microsecond, operations)


def _templates(chip: Chip, row_threads: int) -> tuple[Template, ...]:
    by_warpgroups = chip.has(Feature.WGMMA | Feature.TMA)
    gemm = WarpgroupGemm(chip) if by_warpgroups else WarpGemm(chip)
    attention = FlashAttention(chip, "warpgroup_attention" if by_warpgroups else "warp_attention")
    return (
        gemm,
        attention,
        PagedAttention(chip),
        Gemv(chip),
        *plain_templates(chip, gemm, attention),
        GenericShell(
            replace(GENERIC, abilities=GENERIC.abilities | Ability.STORES_IN_PLACE),
            most_threads=row_threads,
            cores=chip.sm_count,
        ),
        CustomTemplate("cuda", GENERIC, CudaPrinter, 1024, chip.shared_limit() // 4),
    )
