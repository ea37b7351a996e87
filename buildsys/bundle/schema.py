"""The binary tables of a bundle. The writer packs them from here, and `c_header` turns this into the runtime's structs.

Every field is a little-endian int64, or two for a span. Tables, fields and enumerators may only be appended: the
runtime reads a missing table as empty and a missing field as zero, and refuses anything it does not know.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

FORMAT_VERSION = 1
MAGIC = b"BUILDSYS"
INDEX_FILE = "index.bin"
MANIFEST_FILE = "manifest.json"
REPORT_FILE = "report.json"
NONE = -1
SMALLEST, LARGEST = -(2**63), 2**63 - 1

# The numbers are those of `buildsys_dtype` in the public header.
DTYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "uint16": 4,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float16": 10,
    "float64": 11,
    "uint32": 12,
    "uint64": 13,
    "bfloat16": 16,
}

ENUMERATIONS = {
    "operation": ("constant", "dimension", "add", "multiply", "divide", "remainder", "minimum", "maximum"),
    "place": ("input", "output", "weight", "arena", "status", "loop", "past", "present"),
    "step": ("launch", "measure", "test", "again"),
    "stitch": ("off", "graph", "persistent"),
    "map": ("tiled", "im2col"),
    "role": ("none", "ids", "mask", "positions", "token_types", "fallback"),
}


@dataclass(frozen=True)
class Field:
    """An integer from `low` to `high`; a reference to a row of `table`; or a span of its rows, as first and count."""

    kind: Literal["integer", "reference", "span"]
    table: str = "text"
    low: int = 0
    high: int = 0
    enumeration: str = ""


@dataclass(frozen=True)
class Table:
    record: str
    comment: str
    fields: Mapping[str, Field]

    @property
    def record_bytes(self) -> int:
        return sum(16 if field.kind == "span" else 8 for field in self.fields.values()) or 1


def _integer(low: int = 0, high: int = LARGEST) -> Field:
    return Field("integer", low=low, high=high)


def _one_of(enumeration: str) -> Field:
    return Field("integer", high=len(ENUMERATIONS[enumeration]) - 1, enumeration=enumeration)


def _row(table: str, *, optional: bool = False) -> Field:
    return Field("reference", table, low=NONE if optional else 0)


def _rows(table: str) -> Field:
    return Field("span", table)


def _table(record: str, comment: str, /, **fields: Field) -> Table:
    return Table(record, comment, fields)


_TEXT, _EXPRESSION = _row("text"), _row("expressions")
_INT32_MAX = 2**31 - 1

TABLES = {
    "text": _table("", "Strings in UTF-8, each ended by a zero byte."),
    "files": _table(
        "file", "An entry of the bundle, with its CRC-32.", name=_TEXT, bytes=_integer(), checksum=_integer()
    ),
    "bundles": _table("bundle", "The index has one row of this.", manifest=_row("files")),
    "targets": _table(
        "target",
        "The index has a row for each target of each entry point.",
        name=_TEXT,
        program=_row("files"),
        entry=_integer(),
    ),
    "programs": _table(
        "program",
        "A target's program has one row of this. If it `measures_internally`, no output has a measured extent.",
        stitch=_one_of("stitch"),
        arena_bytes=_EXPRESSION,
        steps=_rows("steps"),
        slots=_integer(0, _INT32_MAX),
        measures_internally=_integer(0, 1),
    ),
    "expressions": _table(
        "expression",
        "`left` is a constant's value or a dimension's row; otherwise both operands are earlier expressions.",
        operation=_one_of("operation"),
        left=_integer(SMALLEST),
        right=_integer(),
    ),
    "dimensions": _table(
        "dimension",
        "Is axis `axis` of the input `buffer`; or is measured from the int64 in `buffer`; or counts; or is carried.",
        name=_TEXT,
        low=_integer(),
        high=_integer(),
        typical=_integer(),
        buffer=_row("buffers", optional=True),
        axis=_integer(),
    ),
    "requirements": _table(
        "requirement", "Shapes are refused where `condition` is negative.", condition=_EXPRESSION, message=_TEXT
    ),
    "buffers": _table(
        "buffer",
        "`offset` is in bytes, into the arena or a `slot`; `file` holds a weight; inputs and weights have a `role`.",
        name=_TEXT,
        dtype=_integer(1, max(DTYPES.values())),
        place=_one_of("place"),
        axes=_rows("axes"),
        offset=_EXPRESSION,
        file=_row("files", optional=True),
        slot=_EXPRESSION,
        role=_one_of("role"),
    ),
    "axes": _table("axis", "`label` spells the extent for people.", extent=_EXPRESSION, label=_TEXT),
    "modules": _table(
        "module", "Compiled code, and what it needs of a device.", file=_row("files"), needs=_rows("needs")
    ),
    "needs": _table("need", "A feature, named as its driver knows it.", name=_TEXT),
    "kernels": _table("kernel", "Is taken from the first source that fits.", name=_TEXT, sources=_rows("sources")),
    "sources": _table("source", "A module that has a kernel.", module=_row("modules")),
    "steps": _table(
        "step", "`row` is a launch, a dimension to measure, or a loop.", kind=_one_of("step"), row=_integer()
    ),
    "launches": _table(
        "launch",
        "Makes the first call whose guard is at least zero.",
        name=_TEXT,
        calls=_rows("calls"),
        after=_rows("edges"),
    ),
    "edges": _table("edge", "An earlier launch that must have finished.", launch=_row("launches")),
    "calls": _table(
        "call",
        "A member's argument block is the addresses of its share of `pointers`, then each of `sizes`.",
        guard=_EXPRESSION,
        kernel=_row("kernels"),
        pointers=_rows("pointers"),
        sizes=_rows("sizes"),
        blocks=_EXPRESSION,
        threads=_integer(1, _INT32_MAX),
        shared_bytes=_integer(0, _INT32_MAX),
        cluster=_integer(1, _INT32_MAX),
        tensor_maps=_rows("tensor_maps"),
        siblings=_integer(0, 63),
    ),
    "pointers": _table("pointer", "A buffer that a call is given.", buffer=_row("buffers")),
    "sizes": _table("size", "An integer that a call is given.", value=_EXPRESSION),
    "tensor_maps": _table(
        "tensor_map",
        "A bulk copy descriptor that starts `base` elements into `buffer`. Only im2col uses `pixels`.",
        kind=_one_of("map"),
        buffer=_row("buffers"),
        base=_EXPRESSION,
        axes=_rows("map_axes"),
        swizzle_bytes=_integer(0, 128),
        pixels=_integer(0, _INT32_MAX),
    ),
    "map_axes": _table(
        "map_axis",
        "Innermost first, in elements. Only im2col's spatial axes use the corners.",
        extent=_EXPRESSION,
        stride=_EXPRESSION,
        box=_integer(0, _INT32_MAX),
        step=_integer(1, _INT32_MAX),
        lower_corner=_integer(-_INT32_MAX, _INT32_MAX),
        upper_corner=_integer(-_INT32_MAX, _INT32_MAX),
    ),
    "loops": _table(
        "loop",
        "Its test step goes past `end` if `condition` is negative. The again step there counts, and goes to `head`.",
        counter=_row("dimensions"),
        condition=_EXPRESSION,
        head=_row("steps"),
        end=_row("steps"),
        ends_segments=_integer(0, 1),
        on_device=_integer(0, 1),
    ),
    "carries": _table(
        "carry",
        "A dimension of the state. It starts at its lowest value, and after each run takes that of `next`.",
        dimension=_row("dimensions"),
        next=_EXPRESSION,
    ),
    "works": _table(
        "work",
        "For profilers: the least that each launch computes and moves.",
        operations=_EXPRESSION,
        bytes=_EXPRESSION,
    ),
    "entries": _table("entry", "The index has a row for each entry point, if they have names.", name=_TEXT),
    "failures": _table("failure", "What a kernel means by each status code, from 2 on.", message=_TEXT),
    "defaults": _table(
        "fallback", "Is for one of the last inputs, in order.", file=_row("files"), shape=_rows("extents")
    ),
    "extents": _table("extent", "Of a default.", value=_integer()),
    "stretches": _table(
        "stretch",
        "An input's axis that may be 1, if its `group` is 0 or some axis of that group is not.",
        axis=_row("axes"),
        group=_integer(),
    ),
    "squeezes": _table("squeeze", "An output's axis that is left out when it is 1.", axis=_row("axes")),
}

Span: TypeAlias = tuple[int, int]
Row: TypeAlias = Mapping[str, int | str | Span]


class Tables:
    """Collects rows and packs them. A string stands for itself in a text field, and for an enumerator elsewhere."""

    def __init__(self) -> None:
        self._data = {name: bytearray() for name in TABLES}
        self._strings: dict[str, int] = {}

    def add(self, table: str, /, **row: int | str | Span) -> int:
        return self.extend(table, [row])[0]

    def extend(self, table: str, rows: Iterable[Row]) -> Span:
        packed = [self._pack(TABLES[table], row) for row in rows]
        first = len(self._data[table]) // TABLES[table].record_bytes
        self._data[table] += b"".join(packed)
        return first, len(packed)

    def to_bytes(self) -> bytes:
        """The magic, version and number of tables; each table's record size and count; the tables; a CRC-32."""
        parts = [MAGIC, _words([FORMAT_VERSION, len(TABLES)])]
        parts += [
            _words([each.record_bytes, len(self._data[name]) // each.record_bytes]) for name, each in TABLES.items()
        ]
        parts += [bytes(data) + bytes(-len(data) % 8) for data in self._data.values()]
        body = b"".join(parts)
        return body + _words([zlib.crc32(body)])

    def _pack(self, table: Table, row: Row) -> bytes:
        assert row.keys() == table.fields.keys(), f"a {table.record} has the fields {list(table.fields)}"
        words: list[int] = []
        for name, field in table.fields.items():
            value = row[name]
            if isinstance(value, str):
                value = ENUMERATIONS[field.enumeration].index(value) if field.enumeration else self._string(value)
            words += value if isinstance(value, tuple) else [value]
        return _words(words)

    def _string(self, text: str) -> int:
        if text not in self._strings:
            self._strings[text] = len(self._data["text"])
            self._data["text"] += text.replace("\0", "\\0").encode(errors="replace") + b"\0"
        return self._strings[text]


def _words(values: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)
