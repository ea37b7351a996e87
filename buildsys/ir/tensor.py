"""The Tensor level: a graph of a few primitives over whole tensors with symbolic shapes.

Each node says what one element of its output is, as a scalar expression over `node.axes` (the output's coordinates) and
`node.inner` (those it reduces over). A view, a gather and arithmetic are all a `Map`, and differ only in that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple, Self, TypeAlias

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, bounds_conditions, coordinates
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Apply, Load, Scalar, Value
from buildsys.ir.symbolic import Index, Shape, Symbol, evaluate, product, symbols
from buildsys.ir.weight_formats import WeightFormat

PACKED_STEPS = 4
QUERY_BLOCK = 64
KEY_RANGES = ("first_key", "end_key", "block_first", "block_end", "block_is_interval")


@dataclass(frozen=True)
class Origin:
    """The model's node that a primitive came from."""

    name: str
    operator: str


@dataclass(frozen=True, eq=False)
class Node:
    output: Value
    origins: tuple[Origin, ...]

    @property
    def body_fields(self) -> tuple[str, ...]:
        raise NotImplementedError

    @property
    def inner_extents(self) -> Shape:
        return ()

    @cached_property
    def axes(self) -> Shape:
        return coordinates(self.output.shape)

    @cached_property
    def inner(self) -> Shape:
        return coordinates(self.inner_extents, "k")

    @property
    def bodies(self) -> tuple[Scalar, ...]:
        return tuple(getattr(self, name) for name in self.body_fields)

    @cached_property
    def loads(self) -> list[Load]:
        return scalar.loads(*self.bodies)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(load.value for load in self.loads))

    @property
    def pinned(self) -> tuple[Value, ...]:
        """The tensors that it needs in memory just as they are. They count as results, which passes leave alone."""
        return ()

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """Those of its expressions, and of the shapes that it reads and writes."""
        extents = (*self.inner_extents, *(extent for value in (self.output, *self.inputs) for extent in value.shape))
        return frozenset().union(*(body.symbols for body in self.bodies), *map(symbols, extents))

    def with_bodies(self, change: Callable[[Scalar], Scalar]) -> Self:
        changed = {name: change(getattr(self, name)) for name in self.body_fields}
        return self if tuple(changed.values()) == self.bodies else replace(self, **changed)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class Map(Node):
    """`output[axes] = body`"""

    body: Scalar

    body_fields: ClassVar[tuple[str, ...]] = ("body",)

    @property
    def is_view(self) -> bool:
        """Whether it only moves elements of one tensor, to places that depend on no data."""
        return isinstance(self.body, Load) and self.body.position is not None

    def element(self, indices: Shape) -> Scalar:
        """What a load of the output at `indices` gives: so zero, and no error, outside the output."""
        body = scalar.substitute(self.body, bind(self.axes, indices))
        conditions = bounds_conditions(indices, self.output.shape)
        if isinstance(body, Load) and body.position is not None:
            implied = bounds_conditions(body.position, body.value.shape)
            conditions = tuple(condition for condition in conditions if condition not in implied)
        if not conditions:
            return body
        valid = scalar.holds(*conditions)

        def excuse(part: Scalar) -> Scalar:
            if isinstance(part, Apply) and part.operation == "require":
                return scalar.require(
                    part.operands[0], scalar.apply("or", part.operands[1], scalar.apply("not", valid))
                )
            return part

        return scalar.select(valid, scalar.rewrite(body, excuse), 0)


@dataclass(frozen=True, eq=False)
class Recompute(Map):
    """`output[axes] = body` where that is finite, and elsewhere the sum over inner of `term`.

    `body` is a fast way to that sum, but may turn a NaN or an infinity among its operands into more NaNs.
    """

    extents: Shape
    term: Scalar

    body_fields: ClassVar[tuple[str, ...]] = ("body", "term")

    @property
    def inner_extents(self) -> Shape:
        return self.extents

    @property
    def is_view(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class ScatterByCopy(Map):
    """A scatter spelled as a map of every element, with the operands by which a `Scatter` would give the same."""

    place: Load
    updates: Value

    @property
    def is_view(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class WithFasterBody(Map):
    """`faster` gives the same, by a way that depends on the number of rows, and so hides that they are independent."""

    faster: Scalar

    @property
    def is_view(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Reduce(Node):
    """`output[axes] = combiner over inner of body`, for one of `operations.COMBINERS`.

    `split_step` marks the two steps of a split reduction. The second has few outputs, so threads divide its terms.
    """

    combiner: str
    extents: Shape
    body: Scalar
    split_step: Literal["partial", "combine"] | None = None

    body_fields = ("body",)

    @property
    def inner_extents(self) -> Shape:
        return self.extents


@dataclass(frozen=True, eq=False)
class Contract(Node):
    """`output[axes] = sum over inner of left * right`: GEMMs and, through zero padding, convolutions.

    The operands may be rounded to `operand_type`; the sum is never narrower than float32. With `is_tf32` they
    are float32, and a kernel may drop all but 10 bits of their fractions.
    With a `panel`, `right` loads weights packed as [batch, columns / panel, padded depth, panel], padded with zeros.

    With int8 as `operand_type`, `left` is uint8, `right` is int8 and the sum is int32. Packed, such weights have
    `PACKED_STEPS` of a column side by side. `int16_terms` of their products surely add up within 16 bits: 1, or 2 for
    each pair of steps, or 4 for pairs 0 and 2, and pairs 1 and 3, of each 8 steps. With `is_fp8`, both operands' bytes
    are numbers of E4M3 instead, and the sum is float32.

    With a `weight_format`, `right` unpacks weights as ir/weight_layouts.py has them. They are a file's own, unless it
    `has_rounded_weights`. If it `may_round_left`, a kernel may round that to int8, with a scale for each block of K.

    With `terms`, a condition on the coordinates, the sum is only of the terms that meet it. The others are padding,
    in which one operand is zero.

    With `gates`, each run of that many columns belongs to one hidden unit, and an epilogue may read them together.
    """

    extents: Shape
    left: Scalar
    right: Scalar
    operand_type: DType = DType.FLOAT32
    panel: int | None = None
    int16_terms: int = 1
    weight_format: WeightFormat | None = None
    terms: Scalar | None = None
    is_tf32: bool = False
    gates: int = 1
    has_rounded_weights: bool = False
    may_round_left: bool = False
    is_fp8: bool = False

    body_fields = ("left", "right")

    @property
    def weights(self) -> Scalar:
        """`right`, over coordinates alone."""
        return self.right

    @property
    def term(self) -> Scalar:
        product = self.left * self.right
        return product if self.terms is None else scalar.select(self.terms, product, 0)

    def with_bodies(self, change: Callable[[Scalar], Scalar]) -> Self:
        node = super().with_bodies(change)
        return node if self.terms is None else replace(node, terms=change(self.terms))

    def with_padding(self, terms: Scalar) -> Self:
        """With the terms that do not meet `terms` as padding too."""
        terms = terms if self.terms is None else scalar.apply("and", self.terms, terms)
        return self if scalar.is_literal(terms, True) else replace(self, terms=terms)

    @property
    def inner_extents(self) -> Shape:
        return self.extents

    @cached_property
    def roles(self) -> tuple[Shape, Shape, Shape]:
        """The output's coordinates as (batch, rows, columns): in both operands, not in `right`, only in `right`."""
        axes = [axis for axis in self.axes if isinstance(axis, Symbol)]
        return (
            tuple(axis for axis in axes if axis in self.right.symbols and axis in self.left.symbols),
            tuple(axis for axis in axes if axis not in self.right.symbols),
            tuple(axis for axis in axes if axis in self.right.symbols and axis not in self.left.symbols),
        )


@dataclass(frozen=True, eq=False)
class GroupedContract(Contract):
    """A grouped GEMM: `right` gathers a matrix for each batch, by the int32 vector `picks`.

    The last of `picks` may be negative. Those batches are never used, so a kernel may take any matrix, or none.
    """

    picks: Value = field(kw_only=True)

    @property
    def pinned(self) -> tuple[Value, ...]:
        return (self.picks,)

    @property
    def weights(self) -> Scalar:
        return self.with_matrix(coordinates([self.matrices], "matrix")[0])

    def with_matrix(self, matrix: Index) -> Scalar:
        """`right`, for that matrix."""
        return scalar.rewrite(self.right, lambda part: scalar.integer(matrix) if part is self.pick else part)

    @cached_property
    def pick(self) -> Scalar:
        return next(index for load in scalar.loads(self.right) for index in load.children)

    @property
    def matrices(self) -> Index:
        load = next(each for each in scalar.loads(self.right) if each.children)
        return load.value.shape[[index is self.pick for index in load.indices].index(True)]


@dataclass(frozen=True, eq=False)
class Attention(Node):
    """`output[batch..., row, column] = sum over keys of softmax(score) * value`, where `inner` is (key, depth).

    `score` is an expression of `Product()`, the sum over depth of `query * key`. A row whose softmax is NaN (every
    score is minus infinity, or one is NaN) gives zeros if `nan_rows_are_zero`, and NaN otherwise.

    A `sink` is one more score of each row, which joins the softmax's denominator and has no value.
    """

    keys: Index
    depth: Index
    query: Scalar
    key: Scalar
    value: Scalar
    score: Scalar
    nan_rows_are_zero: bool
    operand_type: DType = DType.FLOAT32
    sink: Scalar | None = None

    @property
    def body_fields(self) -> tuple[str, ...]:
        return ("query", "key", "value", "score", *(("sink",) if self.sink else ()))

    @property
    def inner_extents(self) -> Shape:
        return (self.keys, self.depth)


@dataclass(frozen=True, eq=False)
class MaskedAttention(Attention):
    """An attention with what a kernel needs to skip the keys that the score's mask hides.

    Outside the keys from `block_first` up to `block_end`, the `QUERY_BLOCK` rows of a block have no weight. If
    `block_is_interval`, each row's score is `unmasked` from its `first_key` up to its `end_key`, and has no weight
    elsewhere. Those five are int32. Kernels may differ on a row whose range is empty, so a later node replaces it.
    """

    unmasked: Scalar = field(kw_only=True)
    first_key: Scalar = field(kw_only=True)
    end_key: Scalar = field(kw_only=True)
    block_first: Scalar = field(kw_only=True)
    block_end: Scalar = field(kw_only=True)
    block_is_interval: Scalar = field(kw_only=True)

    @property
    def body_fields(self) -> tuple[str, ...]:
        return (*super().body_fields, "unmasked", *KEY_RANGES)


@dataclass(frozen=True, eq=False)
class RaggedAttention(Attention):
    """Rows and keys are the tokens of sequences that lie end to end, and a row sees only its own sequence's keys.

    `offsets` is int64, and has where each sequence starts and where the last ends. None is longer than `longest`.
    Besides the tokens' coordinates, its expressions may use `places`.
    """

    offsets: Value = field(kw_only=True)
    longest: Index = field(kw_only=True)

    @cached_property
    def places(self) -> Shape:
        return places_in(self.offsets.size - 1, self.longest)

    @property
    def pinned(self) -> tuple[Value, ...]:
        return (self.offsets,)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return (*super().inputs, self.offsets)

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        return super().symbols | symbols(self.longest)


class Segment(NamedTuple):
    """Consecutive tokens of one sequence among those of a step. The engine gives each segment as a row of these."""

    start: Symbol
    length: Symbol
    past: Symbol  # the position of its first token in the sequence
    table: Symbol  # where the sequence's block table starts
    source_length: Symbol  # This and the next are for the encoder's output that the sequence attends to.
    source_table: Symbol
    cached: Symbol  # how many of the sequence's tokens earlier steps stored. If any, they stored its source too.


@dataclass(frozen=True, eq=False)
class PagedAttention(Attention):
    """Rows are the tokens of a step, and each sees the first `seen` keys of its own sequence, of at most `keys`.

    `segments` is int32 and starts with `count` rows, of which none is longer than `longest`. `seen` and the bodies
    may use the symbols of `segment`, which are those of the row's own. Schedules are chosen for `typical_keys`.
    """

    segments: Value = field(kw_only=True)
    count: Index = field(kw_only=True)
    longest: Index = field(kw_only=True)
    segment: Segment = field(kw_only=True)
    seen: Index = field(kw_only=True)
    typical_keys: int = field(kw_only=True)

    @property
    def pinned(self) -> tuple[Value, ...]:
        return (self.segments,)

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys((*super().inputs, self.segments)))


@dataclass(frozen=True, eq=False)
class RaggedMaskedAttention(RaggedAttention, MaskedAttention):
    """Its key ranges, and its blocks of rows, count from the start of each sequence."""


def places_in(sequences: Index, longest: Index) -> Shape:
    """Coordinates: the number of a sequence, and the positions in it of a row and of a key."""
    return coordinates((sequences, longest, longest), "place")


@dataclass(frozen=True, eq=False)
class AttentionByPadding(Map):
    """The last step of attention over padded copies of packed sequences. `ragged` gives the same with no copy."""

    ragged: RaggedAttention


@dataclass(frozen=True)
class UserTemplate:
    sha256: str
    name: str = field(compare=False)  # its file, for messages
    text: str = field(compare=False, repr=False)


@dataclass(frozen=True, eq=False)
class UserKernel:
    templates: Mapping[str, UserTemplate]  # by family of targets
    attributes: Mapping[str, object]
    output: int  # which of the operator's outputs it computes


class Opaque(Node):
    """A node that passes may read, and never rewrite."""

    def with_bodies(self, change: Callable[[Scalar], Scalar]) -> Self:
        return self

    @property
    def pinned(self) -> tuple[Value, ...]:
        return (self.output, *self.inputs)


@dataclass(frozen=True, eq=False)
class Scatter(Opaque):
    """The tensor that `place` loads from, with each element of `updates` written at `place`: an aliased store.

    The output takes over that tensor's memory, so no later node may read it. `place` is over the coordinates of
    `updates`, and nothing is written where it is out of bounds. No two updates have one place.
    """

    place: Load
    updates: Value

    body_fields = ("place", "update")

    @cached_property
    def axes(self) -> Shape:
        return coordinates(self.updates.shape)

    @property
    def update(self) -> Scalar:
        return Load(self.updates, self.axes)


@dataclass(frozen=True, eq=False)
class CacheWrite(Scatter):
    """Stores a step's keys, values or chosen tokens for later steps. All else that is read there, earlier ones stored.

    A step that fails is not undone, since the engine reads nothing that it wrote.
    """


@dataclass(frozen=True, eq=False)
class Custom(Opaque):
    """A kernel that the recipe brings."""

    operands: tuple[Value, ...]
    kernel: UserKernel

    body_fields = ()

    @cached_property
    def inputs(self) -> tuple[Value, ...]:
        return tuple(dict.fromkeys(self.operands))


@dataclass(frozen=True)
class Requirement:
    """A fact about the dimensions that the graph relies on. The runtime refuses shapes where `condition < 0`."""

    condition: Index
    message: str


@dataclass(frozen=True)
class Carry:
    """A loop's state. `initial` and `next` are results that no node reads, of the outer graph and of the body."""

    initial: Value
    current: Value  # an input of the body
    next: Value
    final: Value  # what the outer graph reads


@dataclass(frozen=True, eq=False)
class Loop:
    """Runs `body` while `condition >= 0`, with `counter` counting from 0. A branch is a loop of at most one iteration.

    To a pass, the operands are results of the outer graph and what the loop gives are inputs of it, while the body is a
    graph of its own. Before each test of the condition, every one of `measured` is read from a carried int64 scalar.
    Afterwards the loop's symbols keep their last values, or their lowest if they never had one.
    """

    origin: Origin
    counter: Symbol
    condition: Index
    trips: Index  # how many iterations there were, once it has ended
    body: Graph
    operands: tuple[Value, ...]  # the initial state, what the body captures, and the scalars measured before it
    carries: tuple[Carry, ...]
    # For an output of the body, the tensor [trips, aligned size] that has each iteration's value at the start of a row.
    collected: Mapping[Value, Value]
    measured: Mapping[Symbol, Value]
    keeps_rows: bool = False  # whether, if it has no iteration, what it collected the time before stays
    flag: Value | None = None  # if the device drives it: the first carried value, which is nonzero while it goes on

    @cached_property
    def results(self) -> frozenset[Value]:
        return frozenset((*(carry.final for carry in self.carries), *self.collected.values()))

    @cached_property
    def symbols(self) -> frozenset[Symbol]:
        """The dimensions that it sets."""
        inner = (symbol for loop in self.body.loops for symbol in loop.symbols)
        return frozenset((self.counter, *self.measured, *self.body.measured, *inner))


@dataclass(frozen=True)
class Kept:
    """A tensor that stays on the device. To a pass, `past` and `whole` are inputs and `written` is an output.

    Without `whole`, `written` is the next run's `past`. With it, `whole` is: `past` and then `written`, in one place.
    If it `is_aliased`, scatters make `written` in the memory of `past`.
    """

    past: Value
    written: Value
    whole: Value | None = None
    is_aliased: bool = False


# The run's error code, or zero. Any graph may read it, and a node that does waits for all that come before it.
STATUS = Value("status", DType.INT32, (1,))
TURN = Symbol("state:turn", 0, 1)  # alternates from run to run
REQUEST_ROWS = "buildsys.request_rows"  # an optional input: see passes/tensor/request_ranges.py


@dataclass(frozen=True)
class State:
    """Each of `dimensions` starts at its lowest value, and is given with its value in the next run."""

    tensors: tuple[Kept, ...] = ()
    dimensions: Mapping[Symbol, Index] = field(default_factory=dict)

    @cached_property
    def completed_by(self) -> dict[Value, Value]:
        return {each.whole: each.written for each in self.tensors if each.whole}


@dataclass(frozen=True)
class Cuts:
    """The model's nodes that the recipe keeps apart from what comes `before` them, and from what comes `after`."""

    before: frozenset[Origin] = frozenset()
    after: frozenset[Origin] = frozenset()

    def separate(self, producer: Node, consumer: Node) -> bool:
        ends, starts = self.after.intersection(producer.origins), self.before.intersection(consumer.origins)
        return not (ends.issubset(consumer.origins) and starts.issubset(producer.origins))


@dataclass(frozen=True)
class Narrowing:
    """What was found out in choosing 16-bit types."""

    kept_wide: Mapping[Value, str] = field(default_factory=dict)  # with the reason
    multiplied_wide: Mapping[Value, str] = field(default_factory=dict)  # the same for GEMMs, by their results
    fitting: frozenset[Value] = frozenset()  # proved never to overflow fp16
    carried: frozenset[Value] = frozenset()  # the results that are 16-bit copies of a loop's state


@dataclass(frozen=True)
class Head:
    """The recipe's `task` or `skip_padding`: the inputs by role, and the model's outputs that it pools or masks."""

    inputs: Mapping[str, Value]
    sources: tuple[str, ...]
    pools: bool = True  # into one result for each text


@dataclass(frozen=True)
class Lengthening:
    """A server may pad a request along `dimension`, with zeros in `mask`, and cut that off the outputs again."""

    mask: str
    dimension: str
    takes_padded: bool  # also a request with zeros in its own mask, if each row starts with a real token
    is_skipped: bool = False  # whether the padding costs next to nothing


Axis: TypeAlias = tuple[str, int]  # of an input or an output


@dataclass(frozen=True)
class Leeway:
    """How a run's tensors may differ from the graph's. The runtime makes up the difference, so no pass needs to."""

    defaults: Mapping[str, Array] = field(default_factory=dict)  # These inputs come last.
    # An axis that may be 1 and is then repeated, with a group of which one at least must not be; or 0.
    stretches: Mapping[Axis, int] = field(default_factory=dict)
    squeezes: frozenset[Axis] = frozenset()  # what an output lacks when it is 1


@dataclass
class SampleRules:
    """What operators ask of inputs beyond the graph's requirements. Only generated samples heed it."""

    conditions: list[Index] = field(default_factory=list)  # The reference refuses shapes where one is negative.
    totals: dict[Value, Index] = field(default_factory=dict)  # what a list of lengths adds up to
    limits: dict[Value, Index] = field(default_factory=dict)  # what an offset stays below


@dataclass(frozen=True)
class Graph:
    """Nodes in an order in which they can run.

    Each of `dimensions` is the whole extent of some input axis, or is `measured`: read back, during the run, from an
    int64 scalar that a node computes before any uses the symbol. Its value here is the typical one, which affects only
    speed. Each result is produced by a node of its own, and no output comes before a measured scalar or a loop.
    The other dimensions are set by `loops`, which run in order, each when its operands are ready.
    """

    inputs: tuple[Value, ...]
    outputs: Mapping[str, Value]
    nodes: tuple[Node, ...]
    dimensions: Mapping[Symbol, int] = field(default_factory=dict)
    requirements: tuple[Requirement, ...] = ()
    # By name, the true type (`float8_e4m3fn`, `int4`) of each uint8 input or output that holds such bit patterns.
    low_bit_types: Mapping[str, str] = field(default_factory=dict)
    measured: Mapping[Symbol, Value] = field(default_factory=dict)
    loops: tuple[Loop, ...] = ()
    cuts: Cuts = Cuts()
    feedback: Mapping[str, str] = field(default_factory=dict)  # output -> input; a pass makes `state` of it
    state: State = State()
    narrowing: Narrowing = Narrowing()
    swept: frozenset[Symbol] = frozenset()  # the dimensions that commonly take any size in their ranges
    head: Head | None = None
    masks: tuple[Value, ...] = ()  # the inputs that may mark padding
    padding: str = ""  # what has become of it, for people
    lengthening: Lengthening | None = None
    leeway: Leeway = Leeway()
    sample_rules: SampleRules = field(default_factory=SampleRules)
    narrowed: Mapping[str, str] = field(default_factory=dict)  # by dimension, for people: how, and by which node
    fallbacks: tuple[str, ...] = ()  # for people: what the import gave up in order to build, and why
    as_named: Graph | None = None  # with the first axes of the inputs tied as their names say, if they are not here

    @property
    def input_dimensions(self) -> dict[Symbol, int]:
        axes = {extent for value in self.inputs for extent in value.shape}
        return {symbol: typical for symbol, typical in self.dimensions.items() if symbol in axes}

    def nested(self) -> Iterator[Graph]:
        """This graph and the body of every loop in it."""
        yield self
        for loop in self.loops:
            yield from loop.body.nested()

    @cached_property
    def producers(self) -> dict[Value, Node]:
        return {node.output: node for node in self.nodes}

    @cached_property
    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {value: [] for value in (*self.inputs, *self.producers)}
        for node in self.nodes:
            for value in node.inputs:
                found.setdefault(value, []).append(node)
        return found

    @cached_property
    def results(self) -> frozenset[Value]:
        operands = (value for loop in self.loops for value in loop.operands if value in self.producers)
        pinned = (v for node in self.nodes for v in node.pinned if v in self.producers)
        return frozenset((*self.outputs.values(), *self.measured.values(), *operands, *pinned))

    def typical(self, extents: Iterable[Index]) -> int:
        """Their product at the typical shape."""
        return int(evaluate(product(extents), self.dimensions))

    def measures_before(self, node: Node) -> list[Value]:
        """The measured scalars that must have been read back before `node` runs."""
        if not self.measured or node.output in self.outputs.values():
            return list(self.measured.values())
        return [self.measured[symbol] for symbol in node.symbols if symbol in self.measured]

    def loops_before(self, node: Node) -> tuple[Loop, ...]:
        """The loops that must have ended before `node` runs."""
        if not self.loops or node.output in self.outputs.values():
            return self.loops
        needed = (
            position + 1
            for position, loop in enumerate(self.loops)
            if not (loop.results.isdisjoint(node.inputs) and loop.symbols.isdisjoint(node.symbols))
        )
        return self.loops[: max(needed, default=0)]

    def awaited_by(self, node: Node) -> list[Value]:
        """The results that must be stored before `node` runs: to be measured, looped over, or read as state."""
        operands = (value for loop in self.loops_before(node) for value in loop.operands if value in self.producers)
        added = (self.state.completed_by[value] for value in node.inputs if value in self.state.completed_by)
        return [*self.measures_before(node), *operands, *added]

    def name_in_model(self, value: Value) -> str:
        """For messages. The frontend and the passes name what they derive from a tensor by adding a suffix."""
        if not (producer := self.producers.get(value)):
            return value.name
        for source in producer.inputs:
            if value.name.startswith(f"{source.name}."):
                return self.name_in_model(source)
        return next((each.name for each in producer.origins if value.name.startswith(f"{each.name}.")), value.name)

    def sole_consumer(self, value: Value) -> Node | None:
        """The one node that needs `value`, if the caller does not need it too and no cut lies between them."""
        consumers = self.consumers[value]
        if len(consumers) != 1 or value in self.results:
            return None
        return (
            None
            if value in self.producers and self.cuts.separate(self.producers[value], consumers[0])
            else consumers[0]
        )
