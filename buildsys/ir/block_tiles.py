"""The Block level's statements for cores that compute on whole tiles, with explicit memories and several pipes.

Each pipe takes its instructions in order, but runs beside the others; only flags and barriers order them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from buildsys.ir import block
from buildsys.ir.block import Buffer, Element, Expression, Statement
from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Index, Symbol

GLOBAL = "global"
SCALAR_PIPE = "S"
ALL_PIPES = "ALL"


@dataclass(frozen=True)
class Tile(Buffer):
    """A matrix on chip. The scalar unit reaches it as an `Element`, at `row * columns + column`."""

    rows: int = 1
    columns: int = 1
    transposed: bool = False  # it was loaded from memory that is contiguous along its rows

    @property
    def bytes(self) -> int:
        return self.rows * self.columns * self.dtype.bytes


def new_tile(name: str, dtype: DType, rows: int, columns: int, transposed: bool = False) -> Tile:
    return Tile(name, dtype, "tile", rows * columns, rows=rows, columns=columns, transposed=transposed)


@dataclass(frozen=True)
class TileView:
    """The valid corner of a tile; or, with `row`, of that row alone."""

    tile: Tile
    rows: Index
    columns: Index
    row: Index | None = None


@dataclass(frozen=True)
class GlobalView:
    """A matrix in global memory, of at most `shape`. `stride` is between rows, or between columns if `transposed`."""

    start: Element
    rows: Index
    columns: Index
    stride: Index
    shape: tuple[int, int]
    transposed: bool = False


@dataclass(frozen=True)
class Part:
    """The piece of `whole` from `corner` on."""

    whole: GlobalView
    corner: tuple[int, int]
    rows: Index
    columns: Index
    shape: tuple[int, int]


Operand: TypeAlias = TileView | GlobalView | Part | Expression | str


@dataclass(frozen=True)
class Instruction(Statement):
    """Writes its first operand and its `scratch`. It is skipped where `guard` is false. A `str` operand is a mode."""

    name: str
    operands: tuple[Operand, ...]
    scratch: TileView | None = None
    guard: Expression | None = None
    pipe: str = ""  # known once memory levels are


@dataclass(frozen=True)
class Place(Statement):
    """Gives a tile its bytes. Of several `copies`, each iteration of the loop over `counter` takes the next."""

    tile: Tile
    level: str
    offset: int
    copies: int = 1
    counter: Symbol | None = None

    @property
    def end(self) -> int:
        return self.offset + self.tile.bytes * self.copies


@dataclass(frozen=True)
class SetFlag(Statement):
    """Raises the flag once all that `source` was given has finished."""

    source: str
    destination: str
    event: Index


@dataclass(frozen=True)
class WaitFlag(Statement):
    """Holds `destination` until the flag is raised, and lowers it."""

    source: str
    destination: str
    event: Index


@dataclass(frozen=True)
class PipeBarrier(Statement):
    """What the pipe was given finishes before it starts anything more; or, for `ALL_PIPES`, before any pipe does."""

    pipe: str


@dataclass(frozen=True)
class Level:
    bytes: int
    alignment: int
    rotates: bool  # whether its tiles may have a copy for each of several iterations of a loop


@dataclass(frozen=True)
class Machine:
    """A core, as the passes see it."""

    levels: Mapping[str, Level]
    moves: Mapping[tuple[str, str], str]  # (from, to) -> pipe
    units: Mapping[str, tuple[str, tuple[str, ...]]]  # instruction -> its pipe, and the level of each tile operand
    default_unit: tuple[str, str]  # the pipe and the level of all other instructions
    ordered_pipes: frozenset[str]  # these finish one instruction before they start the next
    events: int  # for each pair of pipes
    reserved_events: Mapping[tuple[str, str], int]  # how many of a pair's first ones the instructions use themselves


@dataclass(frozen=True)
class Access:
    pipe: str
    tile: Tile
    writes: bool
    row: Index | None = None


def bodies(statement: Statement) -> tuple[tuple[Statement, ...], ...]:
    if isinstance(statement, block.If):
        return (statement.body, statement.otherwise)
    return (statement.body,) if isinstance(statement, block.For) else ()


def accesses(statement: Statement) -> Iterator[Access]:
    """Every use of a tile in `statement`, nested ones too."""
    if isinstance(statement, Instruction):
        for position, operand in enumerate((*statement.operands, statement.scratch)):
            if isinstance(operand, TileView):
                yield Access(statement.pipe, operand.tile, position in (0, len(statement.operands)), operand.row)
    elif isinstance(statement, block.Define | block.Assign):
        written = statement.target if isinstance(statement, block.Assign) else None
        for part in block.parts(statement):
            if isinstance(part, Element) and isinstance(part.buffer, Tile):
                yield Access(SCALAR_PIPE, part.buffer, part is written)
    for body in bodies(statement):
        for nested in body:
            yield from accesses(nested)
