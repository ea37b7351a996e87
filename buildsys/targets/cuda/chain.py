"""The block that runs the links of a chain one after another."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from buildsys.ir.block import Dispatch, Link
from buildsys.ir.tile import Schedule
from buildsys.targets.cuda.chips import Chip
from buildsys.targets.cuda.stream import aligned, in_turn, needs_of, with_stream


@dataclass(frozen=True)
class CudaChaining:
    chip: Chip
    file: str = "cuda/chain.cu.jinja"

    def may_host(self, schedule: Schedule) -> bool:
        return schedule.template in ("streaming_gemv", "query_attention")

    def launch(self, links: Sequence[Link], kept_bytes: int) -> tuple[Dispatch, Mapping[str, Any]]:
        needs = in_turn(link.kernel for link in links)
        cluster = links[-1].kernel.dispatch.cluster
        # Other blocks of a cluster may write to the host's shared memory while the lead still runs.
        kept_at = needs.shared_bytes + aligned(needs_of(links[0].kernel).shared_bytes * links[0].is_lead)
        own = replace(needs, shared_bytes=kept_at + kept_bytes)
        dispatch, values = with_stream(own, 0, self.chip, cluster=cluster)
        described = [
            {
                "name": link.kernel.name,
                "is_lead": link.is_lead,
                "needs": needs_of(link.kernel),
                "pointers": list(zip(link.kernel.parameters, link.pointers, strict=True)),
                "sizes": link.sizes,
                "tasks": link.kernel.dispatch.blocks,
                "own_sizes": link.kernel.sizes,
            }
            for link in links
        ]
        return dispatch, values | {
            "constants": {"THREADS": needs.threads, "LEAD_AT": needs.shared_bytes, "KEPT_AT": kept_at},
            "links": described,
        }
