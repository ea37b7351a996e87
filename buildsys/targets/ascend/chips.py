"""The Ascend chips, as data."""

from __future__ import annotations

from dataclasses import dataclass

from buildsys.ir.block_tiles import GLOBAL, SCALAR_PIPE, Level, Machine

_KIB = 1024
_MOVES = {
    (GLOBAL, "UB"): "MTE2",
    (GLOBAL, "L1"): "MTE2",
    ("L1", "L0A"): "MTE1",
    ("L1", "L0B"): "MTE1",
    ("UB", GLOBAL): "MTE3",
    ("L0C", GLOBAL): "FIX",
}


@dataclass(frozen=True)
class Chip:
    name: str
    architecture: str  # as bisheng names it
    flags: tuple[str, ...]
    cube_cores: int  # of the family's smallest part; each has two vector cores
    machine: Machine


def _machine(unified_buffer: int, accumulators: int, ordered_pipes: tuple[str, ...]) -> Machine:
    levels = {
        "UB": Level(unified_buffer * _KIB, 32, rotates=True),
        "L1": Level(512 * _KIB, 512, rotates=True),
        "L0A": Level(64 * _KIB, 512, rotates=False),
        "L0B": Level(64 * _KIB, 512, rotates=False),
        "L0C": Level(accumulators * _KIB, 1024, rotates=True),
    }
    units, ordered = {"matmul": ("M", ("L0C", "L0A", "L0B"))}, frozenset((SCALAR_PIPE, *ordered_pipes))
    # Of the eight events, Ascend C keeps the last two. PTO's TROWEXPAND takes the first between these pipes.
    reserved = {("V", SCALAR_PIPE): 1, (SCALAR_PIPE, "V"): 1}
    return Machine(levels, _MOVES, units, ("V", "UB"), ordered, events=6, reserved_events=reserved)


# On A2 and A3, PTO uses the last 8 of the unified buffer's 192 KiB as its own scratch.
_C220 = ("dav-c220", ("-DMEMORY_BASE", "-std=c++17"), 20, _machine(184, 128, ()))
CHIPS = {
    "a2": Chip("a2", *_C220),
    "a3": Chip("a3", *_C220),
    "a5": Chip(
        "a5", "dav-c310", ("-DREGISTER_BASE", "-std=gnu++17"), 28, _machine(248, 256, ("V", "M", "MTE1", "FIX"))
    ),
}
