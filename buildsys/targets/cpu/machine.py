"""The instruction sets that CPU kernels are compiled for, and the processor that the cost models assume."""

from __future__ import annotations

from dataclasses import dataclass, replace

from buildsys.ir.block import Layout
from buildsys.ir.target import TilingError
from buildsys.passes.block.buffers import place_buffers

# As in multiply.h and words.h.
STRIP_ROWS = 6
PANEL_COLUMNS = 64
GROUP_COLUMNS = 16
TILE_STRIP_ROWS = 32
LINE_BYTES = 64

COMMON_COUNTERS = 1024  # as in kernel.h
SCRATCH_BYTES = 16 << 20
CORES = 8
CYCLES_PER_MICROSECOND = 3000
BYTES_PER_MICROSECOND = 2e4  # of one core
MACS_PER_MICROSECOND = 5e4
INT8_SPEEDUP = {1: 1.2, 2: 1.8, 4: 2.4}  # over fp32, by `Contract.int16_terms`


@dataclass(frozen=True)
class Level:
    """One instruction set. A bundle holds the levels of its architecture, and the runtime takes the best that fits."""

    name: str
    needs: tuple[str, ...]
    flags: tuple[str, ...]
    serves: frozenset[str] = frozenset()  # if any, a bundle holds this level only with one of these micro-kernels
    own_flags: tuple[str, ...] = ()  # for those alone; all else is compiled once, for this level and a lower one

    def for_unit(self, unit: str) -> Level:
        return replace(self, flags=self.flags + self.own_flags) if unit in self.serves else self


@dataclass(frozen=True)
class Architecture:
    name: str  # as `uname -m` prints it
    levels: tuple[Level, ...]


_INT8, _BF16 = frozenset({"multiply_int8.c"}), frozenset({"multiply_bf16.c"})
_VNNI = _INT8 | {"multiply_blocks.c"}
_AVX512 = ("-march=x86-64-v4", "-mprefer-vector-width=512")
_AMX = ("-mavx512vnni", "-mavx512bf16", "-mamx-tile", "-mamx-int8", "-mamx-bf16")

ARCHITECTURES = {
    "cpu": Architecture(
        "x86_64",
        (
            Level("amx", ("amx",), _AVX512 + _AMX, _INT8 | _BF16),
            Level("avx512_bf16", ("avx512_bf16",), (*_AVX512, "-mavx512vnni", "-mavx512bf16"), _BF16),
            Level("avx512_vnni", ("avx512_vnni",), _AVX512, _VNNI, ("-mavx512vnni",)),
            Level("avx512", ("avx512",), _AVX512),
            Level("avx_vnni", ("avx_vnni",), ("-march=x86-64-v3",), _VNNI, ("-mavxvnni",)),
            Level("avx2", ("avx2",), ("-march=x86-64-v3",)),
            Level("baseline", (), ("-march=x86-64",)),
        ),
    ),
    # Outlined atomics are calls into libgcc, which the kernels are not linked with.
    "cpu:aarch64": Architecture("aarch64", (Level("neon", (), ("-march=armv8-a", "-mno-outline-atomics")),)),
}


def require_scratch(needed: int) -> None:
    if needed > SCRATCH_BYTES:
        factor = -(-needed // SCRATCH_BYTES)
        raise TilingError(
            f"the tile needs {needed} bytes of scratch memory, and a thread has {SCRATCH_BYTES}; "
            f"the nearest legal tile is {factor} times smaller"
        )


def place_floats(**counts: int) -> Layout:
    """Each scratch buffer starts a cache line."""
    return place_buffers(LINE_BYTES, **{name: 4 * count for name, count in counts.items()})
