"""Reads and amends SPIR-V modules."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from buildsys.errors import VerifierError

_Instruction = tuple[int, bytes]  # the opcode, and all its words

_HEADER_BYTES = 20
_OP_SOURCE = 3
_OP_ENTRY_POINT = 15
_OP_EXECUTION_MODE = 16
_OP_CAPABILITY = 17
_OP_TYPE_FLOAT = 22
_OP_TYPE_POINTER = 32
_OP_CONSTANT = 43
_OP_SPEC_CONSTANT = 50
_OP_ACCESS_CHAIN = 65
_OP_DECORATE = 71
_OP_CONTROL_BARRIER = 224
_OP_TYPE_MATRIX = 4456
_FLOAT_ARITHMETIC = (129, 131, 133, 136)  # OpFAdd, OpFSub, OpFMul and OpFDiv
_SPEC_ID, _NO_CONTRACTION = 1, 42
_WORKGROUP = 4
_VULKAN_MEMORY_MODEL = 5345
_PLACEHOLDERS = 1000  # as in matrices.slang.j2
_NON_PRIVATE, _MAKE_AVAILABLE, _MAKE_VISIBLE = 0x20, 0x8, 0x10
# Loads and stores, plain and of cooperative matrices: the positions of the pointer and of the memory operands.
_ACCESSES = {
    61: (2, 3, _MAKE_VISIBLE),
    62: (0, 2, _MAKE_AVAILABLE),
    4457: (2, 5, _MAKE_VISIBLE),
    4458: (0, 4, _MAKE_AVAILABLE),
}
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
    6022: ("cooperativeMatrix",),
}
# What every device has.
_SMALLEST_SHARED_BYTES = 16 << 10
_FEWEST_THREADS = 128


def finished(code: bytes) -> bytes:
    """Adds the float controls, without which a driver may ignore NaN and infinity, and round toward zero.

    Also drops the note that the source was Slang: it does nothing, and older tools reject a language they do not know.
    """
    capabilities = [_encoded(_OP_CAPABILITY, capability) for capability, _ in _FLOAT_CONTROLS.values()]
    # Every source declares one of these for spirv-opt's sake, but a module without floats must ask for none.
    instructions = [each for each in _instructions(code) if each[0] != _OP_SOURCE and each[1] not in capabilities]
    instructions = list(_with_coherent_shared_memory(_with_specialised_matrices(_without_contraction(instructions))))
    widths = sorted({_operand(words, 1) for opcode, words in instructions if opcode == _OP_TYPE_FLOAT})
    parts = [code[:_HEADER_BYTES], *(capabilities if widths else ())]
    for opcode, words in instructions:
        parts.append(words)
        if opcode == _OP_ENTRY_POINT:
            entry = _operand(words, 1)
            parts += [_encoded(_OP_EXECUTION_MODE, entry, mode, width) for mode in _FLOAT_CONTROLS for width in widths]
    return b"".join(parts)


def _without_contraction(instructions: list[_Instruction]) -> list[_Instruction]:
    """Otherwise Mesa takes (1 + x) - 1 for x. Slang's `-fp-mode precise` does not ask for this.

    Kernels spell their multiply-adds out, so none is lost.
    """
    results = (_operand(words, 1) for opcode, words in instructions if opcode in _FLOAT_ARITHMETIC)
    decorations = [(_OP_DECORATE, _encoded(_OP_DECORATE, each, _NO_CONTRACTION)) for each in results]
    first = next(at for at, (opcode, _) in enumerate(instructions) if opcode == _OP_DECORATE)
    return [*instructions[:first], *decorations, *instructions[first:]]


def _with_specialised_matrices(instructions: list[_Instruction]) -> list[_Instruction]:
    """Puts specialisation constants in the place of the numbers that stand for them in the types of matrices."""
    first = next((at for at, (opcode, _) in enumerate(instructions) if opcode == _OP_TYPE_MATRIX), None)
    if first is None:
        return instructions
    decorations = (_operands(words) for opcode, words in instructions if opcode == _OP_DECORATE)
    constants = {_PLACEHOLDERS + each[2]: each[0] for each in decorations if each[1] == _SPEC_ID}
    values = {_operand(words, 1): _operand(words, 2) for opcode, words in instructions if opcode == _OP_CONSTANT}

    def specialised(opcode: int, words: bytes) -> _Instruction:
        if opcode != _OP_TYPE_MATRIX:
            return opcode, words
        *head, rows, columns, use = _operands(words)
        return opcode, _encoded(opcode, *head, constants[values[rows]], constants[values[columns]], use)

    # A constant must be defined before a type uses it, and the sort is stable.
    later = sorted(instructions[first:], key=lambda each: each[0] != _OP_SPEC_CONSTANT)
    return [*instructions[:first], *(specialised(*each) for each in later)]


def _with_coherent_shared_memory(instructions: list[_Instruction]) -> Iterator[_Instruction]:
    """Cooperative matrices bring Vulkan's memory model, where a barrier orders only accesses that ask for it.

    Slang's do not ask.
    """
    has_model = (_OP_CAPABILITY, _encoded(_OP_CAPABILITY, _VULKAN_MEMORY_MODEL)) in instructions
    workgroup = next((_operand(words, 1) for opcode, words in instructions if opcode == _OP_CONTROL_BARRIER), None)
    shared: set[int] = set()  # the types of pointers to shared memory, and the pointers
    for opcode, words in instructions:
        operands = _operands(words)
        if opcode == _OP_TYPE_POINTER and operands[1] == _WORKGROUP:
            shared.add(operands[0])
        elif opcode == _OP_ACCESS_CHAIN and operands[0] in shared:
            shared.add(operands[1])
        elif has_model and workgroup and opcode in _ACCESSES:
            pointer, at, direction = _ACCESSES[opcode]
            if operands[pointer] in shared:
                mask, *rest = operands[at:] or [0]
                words = _encoded(opcode, *operands[:at], mask | direction | _NON_PRIVATE, *rest, workgroup)
        yield opcode, words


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


def _operands(words: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(words) // 4 - 1}I", words, 4)


def _encoded(opcode: int, *operands: int) -> bytes:
    return struct.pack(f"<HH{len(operands)}I", opcode, 1 + len(operands), *operands)


def _instructions(code: bytes) -> Iterator[_Instruction]:
    start = _HEADER_BYTES
    while start < len(code):
        opcode, words = struct.unpack_from("<HH", code, start)
        yield opcode, code[start : start + 4 * words]
        start += 4 * words
