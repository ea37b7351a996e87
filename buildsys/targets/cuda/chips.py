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
    """Beyond `mma.sync` and `cp.async`, which every chip has."""

    NONE = 0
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
    features: Feature = Feature.NONE
    bytes_per_microsecond: float = 2.9e6

    def has(self, features: Feature) -> bool:
        return features in self.features

    def shared_limit(self, blocks_per_sm: int = 1) -> int:
        return self.shared_bytes // blocks_per_sm - _RESERVED_SHARED_BYTES

    def blocks_per_sm(self, threads: int, registers: int, shared_bytes: int) -> int:
        by_registers = _REGISTERS_PER_LANE // (-(-registers // 8) * 8) * 4 // (threads // WARP)
        return max(1, min(by_registers, self.shared_bytes // (shared_bytes + _RESERVED_SHARED_BYTES), 1536 // threads))


def register_limit(threads: int, blocks_per_sm: int) -> int:
    """The most registers that a thread may have if that many blocks are to share an SM."""
    return min(255, _REGISTERS_PER_LANE // math.ceil(threads // WARP * blocks_per_sm / 4) // 8 * 8)


# Chips of one major version run each other's cubins, so each has the shared memory of the smallest that might.
# Blackwell has TMA and clusters too. They are left off until kernels that use them have run there.
CHIPS = {
    chip.architecture: chip
    for chip in (
        Chip("sm_80", 108, 100 * KIB, 1400, 1024),
        Chip("sm_86", 82, 100 * KIB, 1700, 256),
        Chip("sm_89", 128, 100 * KIB, 2500, 256, Feature.FP8),
        Chip("sm_90a", 132, 228 * KIB, 1750, 2048, Feature.WGMMA | Feature.TMA | Feature.CLUSTERS | Feature.FP8),
        Chip("sm_100", 148, 228 * KIB, 1800, 1024, Feature.FP8),
        Chip("sm_120", 170, 100 * KIB, 2400, 256, Feature.FP8),
    )
}
