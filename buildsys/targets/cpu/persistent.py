"""The CPU's persistent kernel, whose workers are the pool's threads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from buildsys.ir.block import Dispatch, Kernel, PersistentRecord, Record, TaskTables
from buildsys.ir.dtypes import DType
from buildsys.ir.target import Template

SHELL = Record("cpu/shell.c.j2")
# The most threads that take part. One that starts late finds no task left, and ends at once.
_WORKERS = 256


@dataclass(frozen=True)
class CpuPersistence:
    templates: tuple[Template, ...]
    clearing: tuple[Record, int] = (SHELL, 1)
    takes_winners: bool = True

    def may_post(self, dtype: DType, kernels: Sequence[Kernel]) -> bool:
        """Never: on a CPU a counter costs next to nothing."""
        return False

    def receive_buffer(self, kernel: Kernel) -> range:
        return range(0)

    def launch(
        self, tables: TaskTables, parts: Sequence[Kernel], receive_bytes: Sequence[int], table_bytes: int
    ) -> tuple[Dispatch, Record]:
        dispatch = Dispatch(_WORKERS, 1, max(each.dispatch.shared_bytes for each in parts))
        return dispatch, PersistentRecord("cpu/persistent.c.j2", tables, tuple(parts))
