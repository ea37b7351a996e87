"""The Block level: what one thread block, or one CPU thread, runs. It has loops, lanes, buffers and barriers.

Printers and Jinja templates see this level and nothing above it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, is_dataclass, replace
from enum import Flag, auto
from typing import Literal, NamedTuple, TypeAlias

from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Compound, Expr, Index, Shape, Symbol

Space: TypeAlias = Literal["global", "shared", "local", "tile"]


@dataclass(frozen=True)
class Buffer:
    """An array. A global one is a kernel's parameter; a shared one belongs to the block; a local one to one thread."""

    name: str
    dtype: DType
    space: Space
    size: Index
    written: bool = True
    constant: bool = False


@dataclass(frozen=True)
class Number:
    value: float | int
    dtype: DType


@dataclass(frozen=True)
class Variable:
    name: str
    dtype: DType


@dataclass(frozen=True)
class Integer:
    """An index as an int64; or, as a Boolean, whether it is at least zero."""

    index: Index
    dtype: DType


@dataclass(frozen=True)
class Element:
    """`buffer[index + displacement]`, widened when read and rounded when assigned.

    Where `guard` is false, memory is not touched and a read gives zero.
    """

    buffer: Buffer
    index: Index
    displacement: Expression | None = None
    guard: Expression | None = None

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype.arithmetic


@dataclass(frozen=True)
class Apply:
    """One of `operations.OPERATIONS`, except `require`, which has become an `If`."""

    operation: str
    operands: tuple[Expression, ...]
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type.arithmetic


Expression: TypeAlias = Number | Variable | Integer | Element | Apply


class Statement:
    pass


@dataclass(frozen=True)
class Define(Statement):
    variable: Variable
    value: Expression


@dataclass(frozen=True)
class DefineIndex(Statement):
    symbol: Symbol
    index: Index


@dataclass(frozen=True)
class Allocate(Statement):
    """Declares a local buffer, aligned for `Copy`; or a shared one, `offset` bytes into the block's shared memory."""

    buffer: Buffer
    offset: int = 0


@dataclass(frozen=True)
class Assign(Statement):
    target: Variable | Element
    value: Expression


@dataclass(frozen=True)
class Copy(Statement):
    """Moves `count` elements of one type as one vector. Both ends are aligned to its size."""

    target: Element
    source: Element
    count: int


@dataclass(frozen=True)
class For(Statement):
    """Counts `symbol` from 0 up to `count`. The iterations of a `lanes` loop are independent, and run as one vector.

    Unless the loop is `serial`, `count` has a small upper bound, to which it may be unrolled.
    """

    symbol: Symbol
    count: Index
    kind: Literal["serial", "unrolled", "lanes"]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class If(Statement):
    condition: Expression
    body: tuple[Statement, ...]
    otherwise: tuple[Statement, ...] = ()


@dataclass(frozen=True)
class Exchange(Statement):
    """An all-reduce of `variable` by warp shuffles, within each aligned group of `threads` lanes."""

    variable: Variable
    combiner: str
    threads: int


@dataclass(frozen=True)
class Check(Statement):
    """Writes `code` to `STATUS` if an element of a local buffer fails the test, which is as in `tile.Check`."""

    kind: Literal["fp16", "finite"]
    values: Buffer
    code: Element


@dataclass(frozen=True)
class Barrier(Statement):
    """Every thread of the block arrives before any goes on, and then sees the others' writes to shared buffers."""


@dataclass(frozen=True)
class Verbatim(Statement):
    """What a recipe's own template rendered, and the sizes that it may use."""

    text: str
    sizes: Shape


@dataclass(frozen=True)
class Function:
    """`name(arguments, *indices, *buffers)`, where `arguments` holds the kernel's pointers and sizes."""

    name: str
    indices: tuple[Symbol, ...]
    buffers: tuple[Buffer, ...]
    body: tuple[Statement, ...]


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor, which the runtime encodes. Axes are innermost first, in elements.

    With `corners` it is an im2col map over (channel, *spatial, image), and `box` is (channels, pixels).
    """

    parameter: int
    base: Index
    extents: Shape
    strides: Shape  # of every axis but the first, whose stride is 1
    box: tuple[int, ...]
    swizzle: int  # in bytes; 0 for none
    steps: tuple[int, ...] = ()  # traversal stride of each axis; all 1 if empty
    corners: tuple[tuple[int, int], ...] = ()  # the pixel box's (lower, upper) corner on each spatial axis


@dataclass(frozen=True)
class Dispatch:
    """How to start a kernel. On a CPU, the pool shares out `blocks` tasks and gives each thread `shared_bytes`."""

    blocks: Index
    threads: int = 1
    shared_bytes: int = 0
    cluster: int = 1
    tensor_maps: tuple[TensorMap, ...] = ()
    members: int = 1  # independent groups fused side by side; each has `blocks` blocks and its own arguments


class Grid(NamedTuple):
    """How many tasks cover the output, and where the tile of a template's variable `task` starts."""

    tasks: Index
    batch: Index
    row: Index
    column: Index


class Ability(Flag):
    """What a template declares of its kernels, so that nothing else has to know which template it is."""

    NONE = 0
    # Its task is two functions, `before_wait` and `after_wait`, so a caller can put its own wait for inputs between.
    SPLITS_AT_WAIT = auto()
    # A block runs exactly one task, which is short enough to gain by sharing a launch. See passes/execute/chains.py.
    HOSTS_CHAIN = auto()
    # Its schedule was chosen by an exact count of registers, so a spill is a reason to take another.
    NEVER_SPILLS = auto()
    # Its result may overwrite an operand of the epilogue: each element is stored once, after the load that it needs.
    # A thread that is clamped at an edge may load it later, but must not store or check what it computes from that.
    STORES_IN_PLACE = auto()


@dataclass(frozen=True)
class Layout:
    """Where a task's buffers lie in its on-chip memory, in bytes. `passes/block/buffers.py` makes it."""

    offsets: Mapping[str, int] = field(default_factory=dict)
    bytes: int = 0


@dataclass(frozen=True)
class Needs:
    """The threads and shared memory of one task. A producer warp may stream weights to it, in `chunks`."""

    threads: int
    shared_bytes: int
    chunk_bytes: int = 0
    chunks: int = 0


@dataclass(frozen=True)
class Record:
    """A Jinja file under templates/, and its variables: each field, by name. Subclasses add a template's own."""

    file: str
    _: KW_ONLY
    abilities: Ability = Ability.NONE
    constants: Mapping[str, int] = field(default_factory=dict)  # declared as compile-time constants
    grid: Grid | None = None
    shared: Layout = Layout()  # of shared memory, or of a CPU thread's scratch memory
    needs: Needs | None = None  # if the dispatch has more
    visible_keys: Index = 0  # in an attention, how many keys the symbol `row` sees


class Sequences(NamedTuple):
    """As `tile.Ragged`. The shell calls the template with a sequence's sizes, for the `blocks` that those need."""

    offsets: str
    start: Symbol
    length: Symbol
    number: Symbol | None
    blocks: Index
    columns: tuple[Symbol, ...]
    conditions: Shape


@dataclass(frozen=True)
class Kernel:
    """All that a back end needs to render and launch it.

    A kernel takes one block of 8-byte words: a pointer for each of `parameters`, then each of `sizes`; its tensor maps
    follow as arguments of their own. The parameter named `status`, if there is one, is last and takes an error code.
    """

    name: str
    record: Record
    parameters: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    functions: tuple[Function, ...]
    dispatch: Dispatch
    _: KW_ONLY
    index_type: DType = DType.INT64
    # These five are its program's and its schedule's. A chain has the `kind` of its host.
    kind: str = "generic"
    operand_type: DType = DType.FLOAT32
    gates: int = 1
    extents: Mapping[str, Index] = field(default_factory=dict)
    tile: Mapping[str, int] = field(default_factory=dict)
    partial_bytes: int = 0  # for a task's partial result, in a persistent kernel, which has no clusters
    sequences: Sequences | None = None
    derived: Mapping[Compound, Symbol] = field(default_factory=dict)  # the last `sizes`, which the host works out
    is_stitched: bool = False  # whether a chain or a persistent kernel calls it for each task, and nothing launches it

    @property
    def needs(self) -> Needs:
        return self.record.needs or Needs(self.dispatch.threads, self.dispatch.shared_bytes)

    def can(self, ability: Ability) -> bool:
        return ability in self.record.abilities

    def as_part(self, role: str) -> Kernel:
        """A copy for another kernel to call, since at other shapes this one may be launched."""
        return replace(self, name=f"{self.name}_{role}", is_stitched=True, dispatch=replace(self.dispatch, members=1))


class Link(NamedTuple):
    """One launch within a chain. A pointer names a parameter of the chain, or is an offset into what it keeps."""

    kernel: Kernel
    is_lead: bool
    pointers: tuple[str | int, ...]
    sizes: tuple[str, ...]


class Subgrid(NamedTuple):
    """The tasks of one launch in a persistent kernel. From `first_ticket` on, fields index the arguments."""

    kernel: int
    members: int
    first_argument: int
    argument_count: int
    first_wait: int
    end_wait: int
    first_copy: int
    end_copy: int
    is_awaited: int  # whether another subgrid waits on its counters
    first_ticket: int
    blocks: int
    band_tasks: int
    bands: int
    first_counter: int
    partials: int  # where its tasks' partial results start, in the counters' buffer


class Wait(NamedTuple):
    """A wait for all of `subgrid`; or, if the two fields index counts of elements, for just the bands that overlap."""

    subgrid: int
    own_elements: int
    their_elements: int


class PostedCopy(NamedTuple):
    """A posted result that each task of a subgrid copies. `source` and `target` are the positions of pointers."""

    source: int
    target: int
    units: int
    element_bits: int


@dataclass(frozen=True)
class TaskTables:
    """What a persistent kernel runs. Its arguments are `words` in all: pointers, two kinds of offsets, and sizes."""

    subgrids: tuple[Subgrid, ...]
    waits: tuple[Wait, ...]
    posted_copies: tuple[PostedCopy, ...]
    argument_words: tuple[int, ...]  # each subgrid's arguments, as positions of words
    words: int
    posted_words: range  # offsets from the first pointer, which is to the counters
    receive_words: range  # offsets into shared memory
    tickets_word: int  # holds the number of tasks
    counter_stride: int


@dataclass(frozen=True)
class PersistentRecord(Record):
    tables: TaskTables
    parts: tuple[Kernel, ...]  # by `Subgrid.kernel`


@dataclass(frozen=True)
class ChainRecord(Record):
    links: tuple[Link, ...]


POSTED_UNIT = 16  # the bytes of a posted result that one thread polls with one load
STATUS = Buffer("status", DType.INT32, "global", 1)
BAD_INDEX = 1
FIRST_FAILED_CHECK = 2  # Codes from here on number the messages in `Plan.failures`.


def parts(root: object) -> Iterator[object]:
    """Every statement, expression, buffer and index in `root`, itself included."""
    pending = [root]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple | list):
            pending.extend(reversed(item))
        elif isinstance(item, Mapping):
            pending.extend(item.values())
        elif isinstance(item, Expr | int):
            yield item
        elif is_dataclass(item):
            yield item
            pending.extend(getattr(item, each.name) for each in reversed(fields(item)))


def all_hold(conditions: Iterable[Index], *more: Expression) -> Expression | None:
    """Whether every index is at least zero and every one of `more` is true; None if there is nothing to test."""
    result: Expression | None = None
    for test in (*(Integer(condition, DType.BOOL) for condition in conditions), *more):
        result = test if result is None else Apply("and", (result, test), DType.BOOL)
    return result
