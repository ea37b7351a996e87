"""Writes a zip whose entries are stored and aligned, so that a copy of the file can be used in place.

`zipfile` is not used, because its bytes differ between versions of Python. Every archive is zip64, whatever its size,
so that large bundles take no path of their own.
"""

from __future__ import annotations

import hashlib
import struct
import zlib
from dataclasses import dataclass
from typing import BinaryIO

_ZIP64_VERSION = 45
_MADE_ON_UNIX = 3 << 8 | _ZIP64_VERSION
_FIRST_OF_JANUARY_1980 = 1 << 5 | 1
_REGULAR_FILE = 0o100644 << 16
_SEE_ZIP64 = 0xFFFFFFFF
_ZIP64_FIELD, _ALIGNMENT_FIELD = 0x0001, 0xD935
_LOCAL_HEADER_BYTES = 30


@dataclass(frozen=True)
class StoredFile:
    name: str
    bytes: int
    checksum: int


class Archive:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self._offset, self._digest = file, 0, hashlib.sha256()
        self._directory: list[bytes] = []
        self.files: dict[str, StoredFile] = {}

    def add(self, name: str, data: bytes | memoryview, alignment: int = 8) -> StoredFile:
        assert name not in self.files, f"{name} is in the bundle twice"
        stored = self.files[name] = StoredFile(name, len(data), zlib.crc32(data))
        encoded, offset = name.encode("ascii"), self._offset
        common = struct.pack("<5H", _ZIP64_VERSION, 0, 0, 0, _FIRST_OF_JANUARY_1980)
        common += struct.pack("<3IH", stored.checksum, _SEE_ZIP64, _SEE_ZIP64, len(encoded))

        extra = struct.pack("<2H2Q", _ZIP64_FIELD, 16, len(data), len(data))
        padding = -(offset + _LOCAL_HEADER_BYTES + len(encoded) + len(extra) + 6) % alignment
        extra += struct.pack("<3H", _ALIGNMENT_FIELD, 2 + padding, alignment) + bytes(padding)
        self._write(b"PK\3\4" + common + struct.pack("<H", len(extra)) + encoded + extra)
        self._write(data)

        extra = struct.pack("<2H3Q", _ZIP64_FIELD, 24, len(data), len(data), offset)
        rest = struct.pack("<4H2I", len(extra), 0, 0, 0, _REGULAR_FILE, _SEE_ZIP64)
        self._directory.append(b"PK\1\2" + struct.pack("<H", _MADE_ON_UNIX) + common + rest + encoded + extra)
        return stored

    def finish(self) -> str:
        """Returns the SHA-256 of the whole archive."""
        start, count, directory = self._offset, len(self._directory), b"".join(self._directory)
        self._write(directory)
        totals = (count, count, len(directory), start)
        self._write(b"PK\6\6" + struct.pack("<Q2H2I4Q", 44, _MADE_ON_UNIX, _ZIP64_VERSION, 0, 0, *totals))
        self._write(b"PK\6\7" + struct.pack("<IQI", 0, start + len(directory), 1))
        self._write(b"PK\5\6" + struct.pack("<4H2IH", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0))
        return self._digest.hexdigest()

    def _write(self, data: bytes | memoryview) -> None:
        self._file.write(data)
        self._digest.update(data)
        self._offset += len(data)
