"""The block that runs the links of a chain one after another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from buildsys.ir.block import Ability, ChainRecord, Dispatch, Link, Record
from buildsys.passes.block.buffers import place_buffers
from buildsys.targets.cuda.chips import Chip
from buildsys.targets.cuda.record import CudaRecord
from buildsys.targets.cuda.stream import ALIGNMENT, in_turn, with_stream


@dataclass(frozen=True)
class _Chain(CudaRecord, ChainRecord):
    pass


def chain_kernel(chip: Chip, links: Sequence[Link], kept_bytes: int) -> tuple[Dispatch, Record]:
    needs = in_turn(link.kernel for link in links)
    # Other blocks of a cluster may write to the host's shared memory while the lead still runs, so it has its own.
    lead_bytes = links[0].kernel.needs.shared_bytes if links[0].is_lead else 0
    layout = place_buffers(ALIGNMENT, hosts=needs.shared_bytes, lead=lead_bytes, kept=kept_bytes)
    own = replace(needs, shared_bytes=layout.bytes)
    dispatch, stream = with_stream(own, 0, chip, cluster=links[-1].kernel.dispatch.cluster)
    return dispatch, _Chain(
        "cuda/chain.cu.j2",
        tuple(links),
        abilities=Ability.SPLITS_AT_WAIT,
        shared=layout,
        needs=own,
        stream=stream,
    )
