"""Reads and trims SPIR-V modules."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from buildsys.errors import VerifierError

_HEADER_BYTES = 20
_OP_SOURCE = 3
_OP_CAPABILITY = 17
# SPIR-V's capabilities, and the features that each takes. Vulkan 1.3 promises those with none.
_FEATURES = {
    1: (),
    9: ("shaderFloat16", "storageBuffer16BitAccess"),
    10: ("shaderFloat64",),
    11: ("shaderInt64",),
    22: ("shaderInt16", "storageBuffer16BitAccess"),
    39: ("shaderInt8", "storageBuffer8BitAccess"),
    61: (),
    65: ("subgroupShuffle",),
    4433: ("storageBuffer16BitAccess",),
    4448: ("storageBuffer8BitAccess",),
    5345: ("vulkanMemoryModel",),
    5346: ("vulkanMemoryModelDeviceScope",),
    5347: ("bufferDeviceAddress", "scalarBlockLayout"),
    6022: ("cooperativeMatrix", "requiredSubgroupSize=32"),
}
# What every device has.
_SMALLEST_SHARED_BYTES = 16 << 10
_FEWEST_THREADS = 128


def without_source(code: bytes) -> bytes:
    """Drops the note that the source was Slang: it does nothing, and older tools reject a language they do not know."""
    return code[:_HEADER_BYTES] + b"".join(words for opcode, words in _instructions(code) if opcode != _OP_SOURCE)


def needs(code: bytes, threads: int, shared_bytes: int) -> tuple[str, ...]:
    """The features and limits that a device must have, by their names in Vulkan."""
    found: set[str] = set()
    for opcode, words in _instructions(code):
        if opcode == _OP_CAPABILITY:
            capability = int.from_bytes(words[4:], "little")
            if capability not in _FEATURES:
                raise VerifierError(f"internal error: a kernel uses the unknown SPIR-V capability {capability}")
            found.update(_FEATURES[capability])
    if shared_bytes > _SMALLEST_SHARED_BYTES:
        found.add(f"maxComputeSharedMemorySize>={shared_bytes}")
    if threads > _FEWEST_THREADS:
        found.add(f"maxComputeWorkGroupInvocations>={threads}")
    return tuple(sorted(found))


def _instructions(code: bytes) -> Iterator[tuple[int, bytes]]:
    start = _HEADER_BYTES
    while start < len(code):
        opcode, words = struct.unpack_from("<HH", code, start)
        yield opcode, code[start : start + 4 * words]
        start += 4 * words
