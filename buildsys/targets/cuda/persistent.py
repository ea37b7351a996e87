"""How many resident blocks a persistent kernel has, and how large they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from buildsys.ir.block import POSTED_UNIT, Dispatch, Kernel, Verbatim
from buildsys.ir.dtypes import DType
from buildsys.ir.target import Template
from buildsys.targets.cuda.chips import KIB, Chip
from buildsys.targets.cuda.printer import POSTED_TYPES
from buildsys.targets.cuda.stream import LARGEST_CHUNK, aligned, in_turn, needs_of, with_stream
from buildsys.targets.cuda.tiles import ceiling

_OWN_BYTES = 64  # beside the tables
_REGISTERS = 128
_CLEARING_THREADS = 256
_GENERIC = "cuda/generic.cu.jinja"
_PHASED = (_GENERIC, *(f"cuda/{name}.cu.jinja" for name in ("streaming_gemv", "query_attention", "chain")))
_MOST_TURNS = 10  # units of the post that a thread has in flight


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
    shell: str = _GENERIC
    takes_winners: bool = False  # A winner may count on several blocks sharing a core, where tasks take turns.

    def clearing(self) -> tuple[int, Mapping[str, Any]]:
        return _CLEARING_THREADS, {"constants": {"THREADS": _CLEARING_THREADS}, "small_constants": ()}

    def may_post(self, dtype: DType, kernels: Sequence[Kernel]) -> bool:
        """Only a float can spare a value for a blank, and a recipe's own template may store in any way. Among
        generic kernels alone, it is not known to pay."""
        statements = (each for kernel in kernels for function in kernel.functions for each in function.body)
        files = {kernel.template for kernel in kernels}
        is_ours = files <= set(_PHASED) and not any(isinstance(each, Verbatim) for each in statements)
        return dtype in POSTED_TYPES and is_ours and files != {_GENERIC}

    def inbox(self, kernel: Kernel) -> range:
        needs = needs_of(kernel)
        start = aligned(needs.shared_bytes)
        end = start + _MOST_TURNS * needs.threads * POSTED_UNIT
        return range(start, min(end, as_tasks_see_it(self.chip).shared_limit()))

    def launch(
        self, parts: Sequence[Kernel], inbox_bytes: Sequence[int], table_bytes: int
    ) -> tuple[Dispatch, Mapping[str, Any]]:
        """With weights to stream, one block has the whole of each core."""
        needs, chip = in_turn(parts), self.chip
        inboxes = list(zip(parts, inbox_bytes, strict=True))
        needs = replace(needs, shared_bytes=max(self.inbox(each).start + aligned(size) for each, size in inboxes))
        own = replace(needs, shared_bytes=needs.shared_bytes + aligned(table_bytes + _OWN_BYTES))
        on_core = 1 if needs.chunks else chip.blocks_per_core(own.threads, _REGISTERS, own.shared_bytes)
        dispatch, values = with_stream(own, chip.cores * on_core, chip, is_alone=True)
        described = [
            {
                "name": each.name,
                "needs": needs_of(each),
                "mail_bytes": each.mail_bytes,
                "is_phased": each.template in _PHASED,
                "turns": ceiling(size, needs_of(each).threads * POSTED_UNIT),
            }
            for each, size in inboxes
        ]
        constants = {"THREADS": needs.threads, "OWN_AT": needs.shared_bytes, "OWN_END": own.shared_bytes}
        return dispatch, values | {"constants": constants, "parts": described, "blocks_per_core": on_core}
