"""The Tile level: fused groups, each one program over tiles and a grid that covers its output.

An operation stands for a whole tile. It varies along the named axes in `axes` and is broadcast along the others, so a
target may compute it with tile instructions or break it into lanes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates_in, extent_of, strides_of
from buildsys.ir.interning import Interned, postorder
from buildsys.ir.scalar import Value
from buildsys.ir.symbolic import Index, Shape, Symbol, ceil_divide, product, substitute
from buildsys.ir.tensor import KEY_RANGES, Graph, Loop, Node, Origin, UserKernel
from buildsys.ir.weight_formats import WeightFormat

Kind: TypeAlias = Literal["generic", "contract", "attention", "custom"]

OPERANDS = ("left", "right", "query", "key", "value")
# The axes of each region. The last is the one along which a template asks for a run of elements.
REGION_AXES = {
    "left": ("batch", "row", "depth"),
    "right": ("batch", "column", "depth"),
    "query": ("batch", "row", "depth"),
    "key": ("batch", "key", "depth"),
    "value": ("batch", "key", "column"),
    **dict.fromkeys(("score", "sink", "unmasked", *KEY_RANGES), ("batch", "row", "key")),
    "store": ("batch", "row", "column"),
}


class Operation(metaclass=Interned):
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type.arithmetic

    @property
    def children(self) -> tuple[Operation, ...]:
        return ()

    @property
    def indices(self) -> Shape:
        return ()

    @cached_property
    def axes(self) -> frozenset[Symbol]:
        return frozenset().union(*map(coordinates_in, self.indices), *(child.axes for child in self.children))


@dataclass(frozen=True, eq=False)
class Splat(Operation):
    value: float | int
    type: DType


@dataclass(frozen=True, eq=False)
class Iota(Operation):
    """`index` at each point of the tile; or, as a Boolean, whether `index >= 0`."""

    index: Index
    type: DType

    @property
    def indices(self) -> Shape:
        return (self.index,)


@dataclass(frozen=True, eq=False)
class Accumulator(Operation):
    """The anchor's tile: its result in a `store` region, the raw dot products in a `score` region.

    In a program with `gates`, it is the result in column `gate` of the point's run of that many columns.
    """

    over: Shape
    type: DType
    gate: int | None

    @property
    def indices(self) -> Shape:
        return self.over


@dataclass(frozen=True, eq=False)
class Load(Operation):
    """Elements of a parameter at `offset`; zero where one of `valid` is negative.

    For a gather, `gather` is two tiles: an int64 displacement to add to the offset, and whether it may be read.
    """

    parameter: int
    type: DType
    offset: Index
    valid: Shape
    gather: tuple[Operation, ...]

    @property
    def children(self) -> tuple[Operation, ...]:
        return self.gather

    @property
    def indices(self) -> Shape:
        return (self.offset, *self.valid)


@dataclass(frozen=True, eq=False)
class Apply(Operation):
    operation: str
    operands: tuple[Operation, ...]
    type: DType

    @property
    def children(self) -> tuple[Operation, ...]:
        return self.operands


@dataclass(frozen=True, eq=False)
class Reduce(Operation):
    """Combines over `over`: either the program's `column` axis, or axes of its own such as a pooling window's."""

    combiner: str
    operand: Operation
    over: tuple[Symbol, ...]
    type: DType

    @property
    def children(self) -> tuple[Operation, ...]:
        return (self.operand,)

    @cached_property
    def axes(self) -> frozenset[Symbol]:
        return self.operand.axes.difference(self.over)


@dataclass(frozen=True, eq=False)
class Recompute(Operation):
    """`value` where it is finite, and elsewhere `fallback`, which is computed only there.

    That is rare, so `fallback` is no child: cost models and prefetching do not see it.
    """

    value: Operation
    fallback: Reduce
    type: DType

    @property
    def children(self) -> tuple[Operation, ...]:
        return (self.value,)

    @cached_property
    def axes(self) -> frozenset[Symbol]:
        return self.value.axes | self.fallback.axes


@dataclass(frozen=True)
class Check:
    """Fails the run with the status `code` if an element of `value` overflows fp16, or else if it is not finite."""

    kind: Literal["fp16", "finite"]
    value: Operation
    code: Load


@dataclass(frozen=True)
class Store:
    """Writes a tile, rounded to the parameter's type. One whose offset lacks `column` writes an element a row.

    `scatter` is as a load's `gather`: a displacement, and whether to write. Only an aliased parameter is so written.
    """

    parameter: int
    offset: Index
    value: Operation
    check: Check | None = None
    scatter: tuple[Operation, ...] = ()


@dataclass(frozen=True)
class Region:
    """Fused work: it gives the anchor a tile (`result`), or writes the group's outputs (`stores`)."""

    result: Operation | None = None
    stores: tuple[Store, ...] = ()
    check: Check | None = None  # of `result`

    @property
    def checks(self) -> list[Check]:
        return [each for each in (self.check, *(store.check for store in self.stores)) if each]

    def rewritten(self, new: Mapping[Operation, Operation]) -> Region:
        def moved(check: Check | None) -> Check | None:
            return check and replace(check, value=new[check.value])

        stores = tuple(
            Store(each.parameter, each.offset, new[each.value], moved(each.check), tuple(new[x] for x in each.scatter))
            for each in self.stores
        )
        return Region(self.result and new[self.result], stores, moved(self.check))

    @cached_property
    def operations(self) -> list[Operation]:
        roots = [self.result] if self.result else [x for store in self.stores for x in (*store.scatter, store.value)]
        return walk([*roots, *(each.value for each in self.checks)])

    @cached_property
    def with_fallbacks(self) -> list[Operation]:
        """All that it may ever compute."""
        return walk([*(each.fallback for each in self.operations if isinstance(each, Recompute)), *self.operations])

    @property
    def loads(self) -> list[Load]:
        return [each for each in self.with_fallbacks if isinstance(each, Load)]


@dataclass(frozen=True)
class Parameter:
    """A tensor in global memory. A `constant` one is never written, by this kernel or any other.

    One that `aliases` another parameter has that one's memory, and keeps its elements wherever no store writes.
    """

    dtype: DType
    size: Index
    written: bool
    constant: bool
    aliases: int | None = None


@dataclass(frozen=True)
class Axis:
    """A coordinate of the program that runs over several of the model's axes at once: `parts` are their extents."""

    symbol: Symbol
    parts: Shape

    @property
    def extent(self) -> Index:
        return extent_of(self.symbol)


@dataclass(frozen=True)
class Window:
    """`left` as the patch matrix of a dense channels-last image: rows (image, *output), depth (*kernel, channel).

    Each tuple has one entry a spatial axis, and `padding` is the one before the data. A pixel holds `channels` for
    each group of a grouped convolution, and the program's batch counts the groups.
    """

    parameter: int
    images: Index
    channels: int
    input: Shape
    output: Shape
    kernel: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    padding: Shape


@dataclass(frozen=True)
class Computed:
    """An operand with arithmetic in it, or a gather of single elements. Only its hook can produce it."""


@dataclass(frozen=True)
class Read:
    """An operand that is one load, at any offsets and perhaps with zero padding. Its subclasses say more.

    A template copies what it can by faster means, and takes any other access through the operand's hook.
    """

    load: Load


@dataclass(frozen=True)
class Strided(Read):
    """A matrix with no padding. `base` may be any function of the batch; `strides` are by axis. Both count elements."""

    base: Index
    strides: Mapping[str, Index]


@dataclass(frozen=True)
class Windowed(Read):
    window: Window


@dataclass(frozen=True)
class Indirect:
    """Rows that an index tensor picks: the pages of a KV cache through a block table, an expert's weights, embeddings.

    It is one load, whose `gather` is the same all along a row. Its elements are contiguous on the axis `along`.
    """

    load: Load
    along: str


@dataclass(frozen=True)
class Packed:
    """Weights in a layout of the target's own: panels of several columns, or the words of a quantised format."""

    words: Load
    scales: Load | None = None
    zeros: Load | None = None


Access: TypeAlias = Computed | Read | Indirect | Packed


@dataclass(frozen=True)
class Ragged:
    """The program is for one of `sequences`, whose tokens lie end to end, `tokens` in all.

    Three of its sizes are then a task's own: its sequence's `number`, and the `start` and `length` that it reads from
    the parameter `offsets`. The host passes an upper bound as `length`, and the grid covers that many rows for each.

    With `columns`, that parameter has a row of sizes for each sequence instead, `start` and `length` among them. A task
    whose sizes make one of `conditions` negative does nothing.
    """

    offsets: int
    sequences: Index
    tokens: Index
    start: Symbol
    length: Symbol
    number: Symbol | None
    columns: tuple[Symbol, ...] = ()
    conditions: Shape = ()


class Pick(Symbol):
    """In a grouped GEMM, the matrix of the task's batch: an element of a parameter, or 0 where that is negative.

    An earlier kernel writes it, so the weights that it picks do not count as constant: none is loaded ahead of time.
    """

    __slots__ = ("parameter",)

    def __init__(self, parameter: int, matrices: int) -> None:
        super().__init__(f"pick{parameter}", 0, matrices - 1)
        self.parameter = parameter


@dataclass(frozen=True)
class CustomCall:
    kernel: UserKernel
    tensors: tuple[tuple[int, Shape], ...]  # the parameter and shape of each input, then of the output


@dataclass(frozen=True)
class Program:
    """What a group computes, free of the model's names: groups of one structure have equal programs.

    | kind      | axes                           | regions                          |
    |-----------|--------------------------------|----------------------------------|
    | generic   | row, column                    | store                            |
    | contract  | batch, row, column, depth      | left, right, store               |
    | attention | batch, row, column, key, depth | query, key, value, score, store  |
    | custom    | none                           | none                             |

    An attention may have the further regions of a `tensor.MaskedAttention`, which a template is free to ignore.
    It may have a `sink` too. Neither that nor a range varies along `key`.
    """

    kind: Kind
    parameters: tuple[Parameter, ...]
    sizes: tuple[Symbol, ...]
    axes: Mapping[str, Axis]
    regions: Mapping[str, Region]
    operand_type: DType = DType.FLOAT32
    panel: int | None = None  # as in `tensor.Contract`
    window: Window | None = None
    nan_rows_are_zero: bool = False
    custom: CustomCall | None = None
    int16_terms: int = 1  # as in `tensor.Contract`, like the next four
    weight_format: WeightFormat | None = None
    may_round_left: bool = False
    is_tf32: bool = False
    is_fp8: bool = False
    ragged: Ragged | None = None
    pick: Pick | None = None
    gates: int = 1  # the store region is the same in each run of this many columns, and writes one element for it

    @property
    def is_paged(self) -> bool:
        return bool(self.ragged and self.ragged.columns)

    @property
    def sequences(self) -> Index:
        """How many times the grid is repeated, since a ragged program is that of one sequence."""
        return self.ragged.sequences if self.ragged else 1

    def extent(self, axis: str) -> Index:
        return self.axes[axis].extent

    @cached_property
    def operations(self) -> list[Operation]:
        return list(dict.fromkeys(each for region in self.regions.values() for each in region.operations))

    @property
    def multiplied_type(self) -> DType:
        return DType.TFLOAT32 if self.is_tf32 else DType.FLOAT8 if self.is_fp8 else self.operand_type

    @property
    def bytes_per_weight(self) -> float:
        return self.weight_format.bytes if self.weight_format else self.operand_type.bytes

    @property
    def accumulator_type(self) -> DType:
        return DType.INT32 if self.operand_type is DType.INT8 and not self.is_fp8 else DType.FLOAT32

    @cached_property
    def accesses(self) -> dict[str, Access]:
        """Of each operand of the anchor; and of `store`, as it would be read back, if there is just one."""
        return {
            name: self._access(name) for name in (*OPERANDS, "store") if name in self.regions and "batch" in self.axes
        }

    def _access(self, name: str) -> Access:
        region, load = self.regions[name], self.regions[name].result
        if len(region.stores) == 1:
            (store,) = region.stores
            load = Load(store.parameter, self.parameters[store.parameter].dtype, store.offset, (), ())
        if name == "right" and self.weight_format:
            return Packed(region.loads[0], region.loads[-1], region.loads[1] if self.weight_format.zero_type else None)
        if not isinstance(load, Load):
            return Computed()
        axes = REGION_AXES[name][1:]
        if load.gather:
            picking = load.gather[0].axes | load.gather[1].axes
            whole = (axis for axis in reversed(axes) if self.axes[axis].symbol not in picking)
            along = next(
                (x for x in whole if (strides_of(load.offset, [self.axes[x].symbol]) or [()])[0] == (1,)), None
            )
            return Indirect(load, along) if along else Computed()
        if name == "right" and (self.panel or 1) > 1:
            return Packed(load)
        if not load.valid and (affine := strides_of(load.offset, [self.axes[axis].symbol for axis in axes])):
            return Strided(load, affine[1], dict(zip(axes, affine[0], strict=True)))
        return Windowed(load, self.window) if name == "left" and self.window else Read(load)

    def cache_lines(self, operand: str, elements: int, line_bytes: int) -> list[tuple[int, Index]]:
        """For prefetching: the parameter and offset of each cache line in the first `elements` of an operand's row."""
        access, along = self.accesses[operand], self.axes[REGION_AXES[operand][-1]].symbol
        if not isinstance(access, Read) or access.load.valid:
            return []
        starts = range(0, elements, line_bytes // access.load.type.bytes)
        return [(access.load.parameter, substitute(access.load.offset, {along: start})) for start in starts]


@dataclass(frozen=True)
class Schedule:
    """One way to run a program: a template, the tile's extent on each axis (1 if absent), and the template's options.

    `footprint` is the bytes that one task holds at each memory level. With `reuse`, that many tiles of columns run back
    to back on each tile of rows before any further columns begin.
    """

    template: str
    tile: Mapping[str, int]
    options: Mapping[str, int] = field(default_factory=dict)
    footprint: Mapping[str, int] = field(default_factory=dict)
    reuse: int | None = None

    @property
    def settings(self) -> str:
        pairs = (*self.tile.items(), *self.options.items(), *([("reuse", self.reuse)] if self.reuse else []))
        return " ".join(f"{key}={value}" for key, value in pairs)

    def __str__(self) -> str:
        return f"{self.template} {self.settings}"

    def tiles_along(self, program: Program, axis: str) -> Index:
        return ceil_divide(program.extent(axis), self.tile[axis]) if axis in self.tile else program.extent(axis)

    def tasks(self, program: Program) -> Index:
        """The size of the grid. Tasks are numbered with `column` fastest, unless the template says otherwise."""
        return product(self.tiles_along(program, axis) for axis in REGION_AXES["store"] if axis in program.axes)


@dataclass(frozen=True)
class Variant:
    """A run uses a group's first variant whose `guard`, over the program's sizes, is at least zero."""

    guard: Index
    schedule: Schedule


@dataclass(frozen=True)
class Group:
    """One launch: a program, with the graph's tensors and dimensions in the place of its parameters and sizes."""

    id: str
    program: Program
    arguments: tuple[Value, ...]
    dimensions: Shape
    origins: tuple[Origin, ...]
    refusals: tuple[str, ...] = ()  # why its first node did not join the group before it
    variants: tuple[Variant, ...] = ()
    siblings: tuple[Group, ...] = ()  # independent groups with the same program, which run in the same launch
    nodes: tuple[Node, ...] = ()
    refused: Value | None = None  # what it reads of the group that `refusals` is about

    @property
    def members(self) -> tuple[Group, ...]:
        return (replace(self, siblings=()), *self.siblings) if self.siblings else (self,)

    @property
    def aliased(self) -> dict[Value, Value]:
        """For each output that takes over the memory of an input, that input."""
        pairs = [(n, each.aliases) for n, each in enumerate(self.program.parameters) if each.aliases is not None]
        return {each.arguments[output]: each.arguments[base] for each in self.members for output, base in pairs}

    @property
    def written(self) -> list[Value]:
        pairs = (pair for each in self.members for pair in zip(each.arguments, self.program.parameters, strict=True))
        return [value for value, parameter in pairs if parameter.written]


@dataclass(frozen=True)
class Repeated:
    """The groups at the positions `span` are the body of `loop`."""

    loop: Loop
    span: range


@dataclass(frozen=True)
class TileGraph:
    """Groups in an order in which they can run. `source` is kept for its inputs, outputs and dimensions."""

    source: Graph
    groups: tuple[Group, ...]
    loops: tuple[Repeated, ...] = ()  # each before those within it
    failures: tuple[str, ...] = ()  # what each check's status code means

    def graph_of(self, group: Group) -> Graph:
        """`source`, or the body of the loop that the group is in."""
        return next(graph for graph in self.source.nested() if group.nodes[0].output in graph.producers)


def walk(roots: Iterable[Operation]) -> list[Operation]:
    return postorder(roots, lambda operation: operation.children)
