"""How many resident blocks a persistent kernel has, and how large they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.target import Template
from buildsys.targets.cuda.chips import KIB, Chip
from buildsys.targets.cuda.stream import LARGEST_CHUNK, aligned, in_turn, needs_of, with_stream

_OWN_BYTES = 64  # beside the tables
_REGISTERS = 128
_CLEARING_THREADS = 256
_PHASED = ("generic", "streaming_gemv", "query_attention", "chain")


def as_tasks_see_it(chip: Chip) -> Chip:
    """Tasks share one block's threads and registers, so none may use tensor maps or warpgroups. Its shared
    memory also holds the tables, and on Hopper at least two slots of the stream."""
    taken = 33 * KIB + chip.has_warpgroups * (2 * LARGEST_CHUNK + KIB)
    return replace(chip, has_warpgroups=False, shared_bytes=chip.shared_bytes - taken)


@dataclass(frozen=True)
class CudaPersistence:
    chip: Chip
    templates: tuple[Template, ...]
    file: str = "cuda/persistent.cu.jinja"
    shell: str = "cuda/generic.cu.jinja"

    def clearing(self) -> tuple[int, Mapping[str, Any]]:
        return _CLEARING_THREADS, {"constants": {"THREADS": _CLEARING_THREADS}, "small_constants": ()}

    def launch(self, parts: Sequence[Kernel], table_bytes: int) -> tuple[Dispatch, Mapping[str, Any]]:
        """With weights to stream, one block has the whole of each core."""
        needs, chip = in_turn(parts), self.chip
        own = replace(needs, shared_bytes=needs.shared_bytes + aligned(table_bytes + _OWN_BYTES))
        on_core = 1 if needs.chunks else chip.blocks_per_core(own.threads, _REGISTERS, own.shared_bytes)
        dispatch, values = with_stream(own, chip.cores * on_core, chip, is_alone=True)
        described = [
            {
                "name": each.name,
                "needs": needs_of(each),
                "mail_bytes": each.mail_bytes,
                "is_phased": each.template in _phased_files(),
            }
            for each in parts
        ]
        constants = {"THREADS": needs.threads, "OWN_AT": needs.shared_bytes, "OWN_END": own.shared_bytes}
        return dispatch, values | {"constants": constants, "parts": described, "blocks_per_core": on_core}


def _phased_files() -> list[str]:
    return [f"cuda/{name}.cu.jinja" for name in _PHASED]
