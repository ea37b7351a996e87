"""The block that runs the links of a chain one after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildsys.ir.block import Ability, ChainRecord, Dispatch, Link, Record
from buildsys.targets.cuda.chips import Chip
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.stream import aligned, in_turn, with_stream


@dataclass(frozen=True)
class _Chain(CudaRecord, ChainRecord):
    pass


def chain_kernel(chip: Chip, links: Sequence[Link], kept_bytes: int) -> tuple[Dispatch, Record]:
    needs = in_turn(link.kernel for link in links)
    # Other blocks of a cluster may write to the host's shared memory while the lead still runs, so it has its own.
    kept_at = needs.shared_bytes + aligned(links[0].kernel.needs.shared_bytes * links[0].is_lead)
    own = replace(needs, shared_bytes=kept_at + kept_bytes)
    dispatch, stream = with_stream(own, 0, chip, cluster=links[-1].kernel.dispatch.cluster)
    return dispatch, _Chain(
        "cuda/chain.cu.jinja",
        tuple(links),
        abilities=Ability.SPLITS_AT_WAIT,
        constants={"LEAD_AT": needs.shared_bytes, "KEPT_AT": kept_at},
        needs=own,
        stream=stream,
    )
