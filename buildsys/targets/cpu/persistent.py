"""The CPU's persistent kernel, whose workers are the pool's threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from buildsys.ir.block import Dispatch
from buildsys.ir.target import Template

# Up to this many threads work. Workers that start late find no ticket left, and end at once.
_WORKERS = 256


@dataclass(frozen=True)
class CpuPersistence:
    templates: tuple[Template, ...]
    file: str = "cpu/persistent.c.j2"
    shell: str = "cpu/shell.c.j2"
    clearing_threads: int = 1

    def dispatch(self, parts: Sequence[Dispatch]) -> Dispatch:
        return Dispatch(_WORKERS, 1, max(each.shared_bytes for each in parts))

    def values(self, dispatch: Dispatch) -> Mapping[str, Any]:
        return {}
