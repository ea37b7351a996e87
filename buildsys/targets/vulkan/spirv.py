"""Reads and amends SPIR-V modules."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from buildsys.errors import VerifierError

_HEADER_BYTES = 20
_OP_SOURCE = 3
_OP_ENTRY_POINT = 15
_OP_EXECUTION_MODE = 16
_OP_CAPABILITY = 17
_OP_TYPE_FLOAT = 22
# The float controls that kernels ask for: by execution mode, its capability and the stem of the device's property.
_FLOAT_CONTROLS = {4461: (4466, "shaderSignedZeroInfNanPreserveFloat"), 4462: (4467, "shaderRoundingModeRTEFloat")}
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
    4466: (),
    4467: (),
    5345: ("vulkanMemoryModel",),
    5346: ("vulkanMemoryModelDeviceScope",),
    5347: ("bufferDeviceAddress", "scalarBlockLayout"),
    6022: ("cooperativeMatrix", "requiredSubgroupSize=32"),
}
# What every device has.
_SMALLEST_SHARED_BYTES = 16 << 10
_FEWEST_THREADS = 128


def finished(code: bytes) -> bytes:
    """Adds the float controls, without which a driver may ignore NaN and infinity, and round toward zero.

    Also drops the note that the source was Slang: it does nothing, and older tools reject a language they do not know.
    """
    instructions = [(opcode, words) for opcode, words in _instructions(code) if opcode != _OP_SOURCE]
    widths = sorted({_operand(words, 1) for opcode, words in instructions if opcode == _OP_TYPE_FLOAT})
    parts = [code[:_HEADER_BYTES]]
    parts += [_encoded(_OP_CAPABILITY, capability) for capability, _ in _FLOAT_CONTROLS.values() if widths]
    for opcode, words in instructions:
        parts.append(words)
        if opcode == _OP_ENTRY_POINT:
            entry = _operand(words, 1)
            parts += [_encoded(_OP_EXECUTION_MODE, entry, mode, width) for mode in _FLOAT_CONTROLS for width in widths]
    return b"".join(parts)


def needs(code: bytes, threads: int, shared_bytes: int) -> tuple[str, ...]:
    """The features, properties and limits that a device must have, by their names in Vulkan."""
    found: set[str] = set()
    for opcode, words in _instructions(code):
        if opcode == _OP_CAPABILITY:
            capability = _operand(words, 0)
            if capability not in _FEATURES:
                raise VerifierError(f"internal error: a kernel uses the unknown SPIR-V capability {capability}")
            found.update(_FEATURES[capability])
        elif opcode == _OP_EXECUTION_MODE and _operand(words, 1) in _FLOAT_CONTROLS:
            found.add(f"{_FLOAT_CONTROLS[_operand(words, 1)][1]}{_operand(words, 2)}")
    if shared_bytes > _SMALLEST_SHARED_BYTES:
        found.add(f"maxComputeSharedMemorySize>={shared_bytes}")
    if threads > _FEWEST_THREADS:
        found.add(f"maxComputeWorkGroupInvocations>={threads}")
    return tuple(sorted(found))


def _operand(words: bytes, position: int) -> int:
    return int.from_bytes(words[4 + 4 * position :][:4], "little")


def _encoded(opcode: int, *operands: int) -> bytes:
    return struct.pack(f"<HH{len(operands)}I", opcode, 1 + len(operands), *operands)


def _instructions(code: bytes) -> Iterator[tuple[int, bytes]]:
    start = _HEADER_BYTES
    while start < len(code):
        opcode, words = struct.unpack_from("<HH", code, start)
        yield opcode, code[start : start + 4 * words]
        start += 4 * words
