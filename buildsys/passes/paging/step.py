"""The inputs by which the engine describes a step. runtime/src/step.c writes them.

All numbers come in one int32 vector, so that a GPU gets them in one copy. It has a table for each of these, in order:

| a row for each           | holds                                                                              |
|--------------------------|------------------------------------------------------------------------------------|
| segment                  | the symbols of `tensor.Segment`                                                    |
| token                    | its id and position; its slot in the cache or -1; its row in `chosen` or -1        |
| sequence that is sampled | its last token; temperature, top-p, top-k; two words of seed; how many to list     |
| penalty                  | a sampled sequence and a token, or -1; a repetition penalty, and what to subtract  |
| token of a new source    | its slot in the cache of cross-attention                                           |
| entry of a block table   | a block                                                                            |

A step may be submitted before the host has the tokens that the one before chose, so those also stay on the device.
"""

from __future__ import annotations

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Load, Scalar, Value
from buildsys.ir.symbolic import Index, Symbol, ceil_divide, total
from buildsys.ir.tensor import Segment

BLOCK_TOKENS = 32
SAMPLING_COLUMNS = 7
_COLUMNS = {"segments": len(Segment._fields), "tokens": 4, "sampled": SAMPLING_COLUMNS, "penalties": 4}
_MOST_BLOCKS, _MOST_ENTRIES = 2**25, 2**28


class Step:
    def __init__(self, tokens: Symbol, sequences: int, length: int, source: Symbol | None) -> None:
        """A sequence has at most `length` tokens, and its encoder's output at most `source`."""
        self.length, self.source_length = length, source.high if source else 0
        self.tokens, self.segments = tokens, Symbol("segments", 1, tokens.high)
        self.longest = Symbol("longest_segment", 1, tokens.high)
        self.sampled = Symbol("sampled", 0, sequences)
        self.penalties = Symbol("penalties", 0, min(_MOST_ENTRIES, 4 * sequences * length))
        self.sources: Index = Symbol("source_tokens", 0, source.high) if source else 0
        self.entries, self.blocks = Symbol("table_entries", 1, _MOST_ENTRIES), Symbol("blocks", 1, _MOST_BLOCKS)
        highs = (tokens.high, tokens.high, length - 1, _MOST_ENTRIES, self.source_length, _MOST_ENTRIES, length - 1)
        self.segment = Segment(
            *(Symbol(f"segment_{n}", 0, high) for n, high in zip(Segment._fields, highs, strict=True))
        )
        self._starts: dict[str, Index] = {}
        end: Index = 0
        for name in (*_COLUMNS, "sources", "entries"):
            self._starts[name], end = end, total((end, getattr(self, name) * _COLUMNS.get(name, 1)))
        self.numbers = Value("step", DType.INT32, (end,))
        self.chosen = Value("step.chosen", DType.INT32, (tokens.high,))

    def read(self, table: str, row: Index, column: Index = 0) -> Scalar:
        return scalar.load(self.numbers, (self._starts[table] + row * _COLUMNS.get(table, 1) + column,))

    def token_id(self, token: Index) -> Scalar:
        row = scalar.cast(self.read("tokens", token, 3), DType.INT64)
        return scalar.select(scalar.apply("less", row, 0), self.read("tokens", token), Load(self.chosen, (row,)))

    def sizes(self, vocabulary: int, heads_in_group: int) -> Value:
        """An input with no elements. Its shape sets the dimensions, and tells the engine the constants after them."""
        varying = (self.tokens, self.segments, self.longest, self.sampled, self.penalties, self.sources, self.entries)
        constants = (BLOCK_TOKENS, vocabulary, self.length, heads_in_group)
        return Value("sizes", DType.INT32, (0, *varying, self.blocks, *constants))

    def typical(self, sequences: int, past: int) -> dict[Symbol, int]:
        """Of a step in which each sequence decodes one token."""
        entries = int(sequences * ceil_divide(past + 1, BLOCK_TOKENS))  # type: ignore[arg-type]
        sizes = dict.fromkeys((self.tokens, self.segments, self.sampled), sequences)
        sizes |= {self.longest: 1, self.penalties: 1, self.entries: entries, self.blocks: entries}
        return sizes | ({self.sources: min(past, self.sources.high)} if isinstance(self.sources, Symbol) else {})
