"""The CPU's persistent kernel, whose workers are the pool's threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.target import Template

# Up to this many threads work. Workers that start late find no ticket left, and end at once.
_WORKERS = 256


@dataclass(frozen=True)
class CpuPersistence:
    templates: tuple[Template, ...]
    file: str = "cpu/persistent.c.j2"
    shell: str = "cpu/shell.c.j2"
    takes_winners: bool = True

    def clearing(self) -> tuple[int, Mapping[str, Any]]:
        return 1, {}

    def may_post(self, dtype: DType, kernels: Sequence[Kernel]) -> bool:
        """A counter costs a processor next to nothing."""
        return False

    def inbox(self, kernel: Kernel) -> range:
        return range(0)

    def launch(
        self, parts: Sequence[Kernel], inbox_bytes: Sequence[int], table_bytes: int
    ) -> tuple[Dispatch, Mapping[str, Any]]:
        dispatch = Dispatch(_WORKERS, 1, max(each.dispatch.shared_bytes for each in parts))
        return dispatch, {"parts": [{"name": each.name} for each in parts]}
