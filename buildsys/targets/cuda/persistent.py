"""How many resident blocks a persistent kernel has, and how large they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from buildsys.ir.block import Dispatch
from buildsys.ir.target import Template
from buildsys.targets.cuda.chips import Chip

_OWN_SHARED_BYTES = 32
_REGISTERS = 128


@dataclass(frozen=True)
class CudaPersistence:
    """Its tasks share one block's threads and registers, so none may use clusters, tensor maps or warpgroups."""

    chip: Chip
    templates: tuple[Template, ...]
    file: str = "cuda/persistent.cu.jinja"
    shell: str = "cuda/generic.cu.jinja"
    clearing_threads: int = 256

    def dispatch(self, parts: Sequence[Dispatch]) -> Dispatch:
        threads = max(each.threads for each in parts)
        shared_bytes = -(-max(each.shared_bytes for each in parts) // 16) * 16 + _OWN_SHARED_BYTES
        return Dispatch(
            self.chip.cores * self.chip.blocks_per_core(threads, _REGISTERS, shared_bytes), threads, shared_bytes
        )

    def values(self, dispatch: Dispatch) -> Mapping[str, Any]:
        return {
            "constants": {"THREADS": dispatch.threads},
            "small_constants": (),
            "task_shared_bytes": dispatch.shared_bytes - _OWN_SHARED_BYTES,
            "blocks_per_core": dispatch.blocks // self.chip.cores,
        }
