"""What the templates and their cost models know of each architecture."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Flag, auto

KIB = 1024
WARP = 32
WARPGROUP = 128
_RESERVED_SHARED_BYTES = KIB  # the driver's own, in every block
_REGISTERS_PER_LANE = 512  # in each of an SM's four partitions


class Feature(Flag):
    """Beyond `mma.sync` in fp16 and int8, which every chip has."""

    NONE = 0
    CP_ASYNC = auto()
    BF16 = auto()  # in the tensor cores, with TF32
    WGMMA = auto()  # with `setmaxnreg`
    TMA = auto()  # tensor maps, bulk copies, and the mbarriers that count their bytes
    CLUSTERS = auto()  # with distributed shared memory
    FP8 = auto()  # in the tensor cores, and conversions to it


@dataclass(frozen=True)
class Chip:
    """The rates are those of one typical card; they steer the choice of tiles and the warnings of slow kernels."""

    architecture: str
    sm_count: int
    shared_bytes: int  # of one SM
    cycles_per_microsecond: float
    macs_per_cycle: int  # multiply-adds of one SM's tensor cores, in fp16
    bytes_per_microsecond: float
    features: Feature = Feature.NONE
    threads: int = 1536  # that are resident on one SM
    # If its cubins also run on chips with less shared memory, a block may take only this much.
    least_shared_bytes: int | None = None
    most_sms: int | None = None  # of its largest card, which a persistent kernel must fill too

    def has(self, features: Feature) -> bool:
        return features in self.features

    def shared_limit(self, blocks_per_sm: int = 1) -> int:
        share = min(self.shared_bytes // blocks_per_sm, self.least_shared_bytes or self.shared_bytes)
        return share - _RESERVED_SHARED_BYTES

    def blocks_per_sm(self, threads: int, registers: int, shared_bytes: int) -> int:
        by_registers = _REGISTERS_PER_LANE // (-(-registers // 8) * 8) * 4 // (threads // WARP)
        by_shared_memory = self.shared_bytes // (shared_bytes + _RESERVED_SHARED_BYTES)
        return max(1, min(by_registers, by_shared_memory, self.threads // threads))


def register_limit(threads: int, blocks_per_sm: int) -> int:
    """The most registers that a thread may have if that many blocks are to share an SM."""
    return min(255, _REGISTERS_PER_LANE // math.ceil(threads // WARP * blocks_per_sm / 4) // 8 * 8)


AMPERE = Feature.CP_ASYNC | Feature.BF16
_ADA = AMPERE | Feature.FP8
_HOPPER = _ADA | Feature.WGMMA | Feature.TMA | Feature.CLUSTERS
# Blackwell has TMA and clusters too. They are left off until kernels that use them have run there.
CHIPS = {
    chip.architecture: chip
    for chip in (
        Chip("sm_75", 40, 64 * KIB, 1300, 512, 0.27e6, threads=1024),  # T4
        Chip("sm_80", 108, 164 * KIB, 1400, 1024, 1.7e6, AMPERE, least_shared_bytes=100 * KIB),  # A100
        Chip("sm_86", 72, 100 * KIB, 1700, 512, 0.52e6, AMPERE, most_sms=84),  # A10
        Chip("sm_89", 58, 100 * KIB, 2000, 512, 0.26e6, _ADA, most_sms=142),  # L4
        Chip("sm_90a", 132, 228 * KIB, 1750, 2048, 2.9e6, _HOPPER),  # H100
        Chip("sm_100", 148, 228 * KIB, 1800, 1024, 6.5e6, _ADA),  # B200
        Chip("sm_120", 170, 100 * KIB, 2400, 256, 1.55e6, _ADA),  # RTX 5090
    )
}
