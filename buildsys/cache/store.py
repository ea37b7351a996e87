"""The build cache: values by key, checked on read, bounded in size, and safe to share between builds.

An entry is one file, a checksum and then the value, put in place by a rename. The cache only saves time, so an entry
that is damaged or cannot be written counts as a miss.
"""

from __future__ import annotations

import hashlib
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from buildsys.errors import BuildError
from buildsys.system.atomic import replacing

DEFAULT_LIMIT = "2G"
_CHECKSUM_BYTES = 32
_SHARE_BETWEEN_TRIMS = 1 / 128
_UNITS = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def key_of(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogateescape") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


@dataclass(frozen=True)
class Entry:
    path: Path
    bytes: int
    last_used: float


@dataclass(frozen=True)
class Cache:
    folder: Path
    limit: int

    @staticmethod
    def from_environment() -> Cache:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "buildsys"
        folder = Path(os.path.expanduser(os.environ.get("BUILDSYS_CACHE") or default))
        text = os.environ.get("BUILDSYS_CACHE_LIMIT") or DEFAULT_LIMIT
        size = re.fullmatch(r"(\d+(?:\.\d+)?) *([kmgt]?)(?:i?b)?", text.strip().lower())
        if not size:
            raise BuildError(f"BUILDSYS_CACHE_LIMIT is {text!r}, but must be a size such as 500M or 4G")
        return Cache(folder, int(float(size[1]) * _UNITS[size[2]]))

    def get(self, key: str) -> bytes | None:
        path = self._path(key)
        try:
            stored = path.read_bytes()
        except OSError:
            return None
        value = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES].hex() != key_of(key, value):
            return None
        with suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: str, value: bytes) -> None:
        with suppress(BuildError), replacing(self._path(key), durable=False) as file:
            file.write(bytes.fromhex(key_of(key, value)))
            file.write(value)
        # Listing a full cache takes longer than most compilers. Keys are uniform, so this lists it about once for each
        # such share of the limit that is added, however many builds add it.
        if int(key[:8], 16) / 16**8 * self.limit * _SHARE_BETWEEN_TRIMS <= len(value):
            self.trim()

    def entries(self) -> list[Entry]:
        """Least recently used first. Only names that `put` makes count, so nothing else is ever removed."""
        found = []
        for path in self.folder.glob("entries/??/*"):
            if re.fullmatch(r"[0-9a-f]{64}|\.[0-9a-f.]+\.partial", path.name):
                with suppress(OSError):
                    status = path.stat()
                    found.append(Entry(path, status.st_size, status.st_mtime))
        return sorted(found, key=lambda entry: entry.last_used)

    def trim(self, limit: int | None = None) -> int:
        """Removes the least recently used entries until the rest fit the limit. Returns the bytes freed."""
        entries = self.entries()
        excess = sum(entry.bytes for entry in entries) - (self.limit if limit is None else limit)
        freed = 0
        for entry in entries:
            if freed >= excess:
                break
            with suppress(OSError):
                entry.path.unlink(missing_ok=True)
                freed += entry.bytes
        return freed

    def _path(self, key: str) -> Path:
        return self.folder / "entries" / key[:2] / key
