"""The Execute level: what the runtime does for one run, as expressions of the model's dimensions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from buildsys.ir.block import Dispatch, Kernel
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.symbolic import Index, Shape, Symbol, product, symbols
from buildsys.ir.tensor import Leeway, Lengthening, Requirement

Place: TypeAlias = Literal["input", "output", "weight", "arena", "status", "loop", "past", "present"]
IN_SLOTS = ("loop", "past", "present")

ALIGNMENT = 256  # of every buffer that a kernel is given, in bytes


@dataclass(frozen=True)
class Buffer:
    """Memory that kernels are given. `status` is one int32 that is zero before a run and an error code after it.

    What outlives an iteration of a loop, or a run, lies in a `slot`: memory that grows as needed and keeps its
    contents. The `past` of a context's first run is zeros.
    """

    name: str
    dtype: DType
    shape: Shape
    place: Place
    offset: Index = 0  # in the arena or the slot, in bytes
    data: Array | None = field(default=None, repr=False, compare=False)  # of a weight
    slot: Index = 0
    aliases: int | None = None  # the buffer whose memory it takes over, with the contents
    role: str = "none"  # of an input that takes text, or `fallback` for a weight that is seldom read
    in_place_of: int | None = None  # an operand of its launch, which it overwrites element by element

    @property
    def bytes(self) -> Index:
        return product(self.shape) * self.dtype.bytes


@dataclass(frozen=True)
class Call:
    """One variant of a launch. A call of zero blocks is skipped. `buffers` are those of each member in turn."""

    guard: Index
    kernel: str
    buffers: tuple[int, ...]
    sizes: Shape
    dispatch: Dispatch  # a tensor map's `parameter` is a position in `buffers`


@dataclass(frozen=True)
class Work:
    operations: Index = 0
    bytes: Index = 0


@dataclass(frozen=True)
class Launch:
    """Makes the first of `calls` whose guard is at least zero; the last one's always is."""

    group: str
    nodes: tuple[str, ...]
    calls: tuple[Call, ...]
    reads: tuple[int, ...]
    writes: tuple[int, ...]
    after: tuple[int, ...] = ()  # earlier launches that must have finished
    work: Work = Work()
    overwrites: tuple[int, ...] = ()  # those of `after` whose memory it takes over


@dataclass(frozen=True)
class Measure:
    """Once the launch at position `launch` has finished, `symbol` takes the value of the int64 in `buffer`."""

    symbol: Symbol
    buffer: int
    launch: int


@dataclass(frozen=True)
class Loop:
    """Repeats `launches` while `condition >= 0`. Nothing overlaps its start, its end or the end of an iteration.

    Before each test, the symbols in `measured` are read from their buffers. Unless it `ends_segments`, no size changes
    with `counter`, and all its iterations are started at once.

    With `copies` the device drives it instead, and `counter` stays zero. They are the buffers that each carried value
    is written to and read from; the loop goes on while the first is nonzero. The two `steering` launches run before
    the loop and after each iteration, and nowhere else.
    """

    launches: range
    counter: Symbol
    condition: Index
    measured: Mapping[Symbol, int]
    ends_segments: bool
    copies: tuple[tuple[int, int], ...] = ()
    steering: tuple[int, ...] = ()


@dataclass(frozen=True)
class Plan:
    """Inputs and outputs are the buffers with those places, in order.

    Each dimension is bound from the first input axis that is exactly that symbol, and checked against its range. Every
    other input axis is then checked against its expression, and every requirement. The rest of the dimensions come from
    `measures` and `loops`; no live buffer moves when one of them changes, and outputs are written after the last.
    """

    dimensions: Mapping[Symbol, int]
    requirements: tuple[Requirement, ...]
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]
    arena_bytes: Index = 0
    measures: tuple[Measure, ...] = ()
    loops: tuple[Loop, ...] = ()  # each before those within it
    carried: Mapping[Symbol, Index] = field(default_factory=dict)  # as `tensor.State.dimensions`
    leeway: Leeway = field(default_factory=Leeway)
    failures: tuple[str, ...] = ()  # as `tile.TileGraph.failures`

    @property
    def measures_internally(self) -> bool:
        """Whether it reads extents back from data, as a count of tokens, and yet its callers need not know."""
        if not self.measures or self.loops or any(buffer.place in IN_SLOTS for buffer in self.buffers):
            return False
        extents = (extent for buffer in self.buffers if buffer.place == "output" for extent in buffer.shape)
        return not any(each.symbol in symbols(extent) for extent in extents for each in self.measures)

    @property
    def input_dimensions(self) -> dict[Symbol, int]:
        axes = {extent for buffer in self.buffers if buffer.place == "input" for extent in buffer.shape}
        return {symbol: typical for symbol, typical in self.dimensions.items() if symbol in axes}

    def unknown_at(self, launch: int) -> frozenset[Symbol]:
        """The dimensions that are set after the launch at that position."""
        later = [loop for loop in self.loops if loop.launches.start > launch]
        measured = (each.symbol for each in self.measures if each.launch >= launch)
        return frozenset(measured).union(*((loop.counter, *loop.measured) for loop in later))

    def users(self) -> dict[int, list[int]]:
        """By buffer, its writer and then the launches that need it. A loop needs what it captures up to its end."""
        found: dict[int, list[int]] = {}
        for number, launch in enumerate(self.launches):
            for buffer in launch.writes:
                found[buffer] = [number]
            around = [loop.launches for loop in self.loops if number in loop.launches]
            for buffer in found.keys() & launch.reads:
                found[buffer] += [number, *(span[-1] for span in around if found[buffer][0] not in span)]
        return found


@dataclass(frozen=True)
class Module:
    """A compiled file. A kernel is taken from the first module that has it and whose needs the device meets."""

    file: str
    data: bytes = field(repr=False)
    kernels: tuple[str, ...]
    needs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Batching:
    """The dimension along which rows are proved independent; or None, and why."""

    dimension: str | None = None
    reason: str = "no proof was tried"


@dataclass(frozen=True)
class Executable:
    """One target's share of a bundle."""

    target: str  # as in a recipe: `cuda:sm_90a`
    precision: str
    stitch: str
    plan: Plan
    kernels: Mapping[str, Kernel]
    sources: Mapping[str, str]  # file name -> text: the rendered kernels and the headers they include
    modules: tuple[Module, ...]
    toolchain: str  # name and version
    flags: tuple[str, ...] = ()  # every option that the toolchain was given
    schedules: Mapping[str, str] = field(default_factory=dict)  # kernel -> its tile and options, in words
    report: Mapping[str, Any] = field(default_factory=dict)  # what `buildsys explain` shows
    entry: str = ""  # the entry point's name, if the recipe gives it one
    batching: Batching = field(default_factory=Batching)
    lengthening: Lengthening | None = None
    refused: frozenset[str] = frozenset()  # the choices that were given up for what the compiler made of them
