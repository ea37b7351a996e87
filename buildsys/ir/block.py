"""The Block level: the program of one core (a CPU thread, a GPU thread block), with loops, lanes, buffers and barriers.

Printers and Jinja templates see this level and nothing above it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from typing import Any, Literal, NamedTuple, TypeAlias

from buildsys.ir.dtypes import DType
from buildsys.ir.symbolic import Expr, Index, Shape, Symbol

Space: TypeAlias = Literal["global", "shared", "local", "tile"]


@dataclass(frozen=True)
class Buffer:
    """An array. A global one is a kernel's parameter; a shared one belongs to the core; a local one to one thread."""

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
    """Declares a local buffer, aligned for `Copy`; or a shared one, `offset` bytes into the core's shared memory."""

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
    """Combines `variable` over each aligned run of `threads` threads of one warp, and gives all of them the result."""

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
    """Every thread of the core arrives before any goes on, and then sees the others' writes to shared buffers."""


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
    """A descriptor for a GPU's bulk copy engine, which the runtime encodes. Axes are innermost first, in elements.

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
    members: int = 1  # each has `blocks` blocks, and a block of arguments and tensor maps of its own


@dataclass(frozen=True)
class Kernel:
    """All that a Jinja template needs.

    A kernel takes one block of 8-byte words: a pointer for each of `parameters`, then each of `sizes`; its tensor maps
    follow as arguments of their own. The parameter named `status`, if there is one, is last and takes an error code.
    """

    name: str
    template: str  # a file under templates/
    parameters: tuple[Buffer, ...]
    sizes: tuple[Symbol, ...]
    functions: tuple[Function, ...]
    dispatch: Dispatch
    values: Mapping[str, Any] = field(default_factory=dict)  # the numbers and indices that the template substitutes
    index_type: DType = DType.INT64
    mail_bytes: int = 0  # that a task may leave for a later one, in a persistent kernel, which has no clusters
    is_stitched: bool = False  # whether a chain or a persistent kernel calls it for each task, and nothing launches it

    def as_part(self, role: str) -> Kernel:
        """A copy for another kernel to call, since at other shapes this one may be launched."""
        return replace(self, name=f"{self.name}_{role}", is_stitched=True, dispatch=replace(self.dispatch, members=1))


class Link(NamedTuple):
    """One launch within a chain. A pointer names a parameter of the chain, or is an offset into what it keeps."""

    kernel: Kernel
    is_lead: bool
    pointers: tuple[str | int, ...]
    sizes: tuple[str, ...]


class Stage(NamedTuple):
    """One launch within a persistent kernel. From `first_ticket` on, each field is the position of an argument."""

    kernel: int
    members: int
    first_argument: int
    argument_count: int
    first_wait: int
    end_wait: int
    first_delivery: int
    end_delivery: int
    is_awaited: int  # by its counters
    first_ticket: int
    blocks: int
    band_tasks: int
    bands: int
    first_counter: int
    mailboxes: int  # among the counters


class Wait(NamedTuple):
    """For all of `stage`; or, given the positions of two counts of elements, for its bands that overlap the task's."""

    stage: int
    own_elements: int
    their_elements: int


class Delivery(NamedTuple):
    """A posted result that each task of a stage copies. `source` and `target` are the positions of pointers."""

    source: int
    target: int
    units: int
    element_bits: int


POSTED_UNIT = 16  # the bytes that one thread looks at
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
