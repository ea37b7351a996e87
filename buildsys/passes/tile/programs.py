"""Writes a finished draft as a program over tiles."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Set
from dataclasses import replace

from buildsys.ir import scalar, tile
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import bind, bounds_conditions, extent_of, flatten, row_major_strides, strides_of, unflatten
from buildsys.ir.scalar import Scalar, Value
from buildsys.ir.symbolic import (
    Expr,
    Index,
    Shape,
    Symbol,
    bounds,
    coordinate,
    nonnegative,
    product,
    substitute,
    symbols,
)
from buildsys.ir.tensor import (
    Attention,
    Contract,
    Custom,
    Graph,
    GroupedContract,
    Node,
    PagedAttention,
    RaggedAttention,
    Recompute,
    Reduce,
    Scatter,
)
from buildsys.ir.tile_text import format_program
from buildsys.passes.tensor.rewriting import joined_origins, offset_of, only_symbols
from buildsys.passes.tile.draft import Draft
from buildsys.passes.tile.windows import find_window


def finish_group(draft: Draft, stored: Set[Value], graph: Graph) -> tile.Group:
    """`stored` is every value that must reach memory."""
    shapes = [value.shape for value in (*draft.inputs, *draft.offsets)] + [
        node.inner_extents for node in draft.positions
    ]
    used = frozenset().union(
        *(symbols(extent) for shape in shapes for extent in shape),
        *(body.symbols for node in draft.positions for body in node.bodies),
    )
    dimensions = tuple(dimension for dimension in graph.dimensions if dimension in used)
    for roles in _ways_to_flatten(draft):
        writer = _ProgramWriter(draft, roles, dimensions)
        program = writer.program(stored)
        if program.custom or _is_affine_along_columns(program):
            break
    origins = joined_origins(draft.positions)
    return tile.Group(
        program_id(program),
        program,
        tuple(writer.arguments),
        (*dimensions, *_sizes_for_the_host(draft.root)),
        origins,
        tuple(draft.refusals),
        nodes=tuple(draft.positions),
        refused=draft.refused,
    )


def _sizes_for_the_host(root: Node) -> Shape:
    """What stands for the sizes that each task reads for itself. Only the length bounds the grid."""
    if isinstance(root, PagedAttention):
        return 0, root.longest, root.typical_keys, 0, root.typical_keys, 0, root.typical_keys
    return (0, root.longest, 0) if isinstance(root, RaggedAttention) else ()


def program_id(program: tile.Program) -> str:
    return f"{program.kind}_{hashlib.sha256(format_program(program).encode()).hexdigest()[:10]}"


def _ways_to_flatten(draft: Draft) -> list[dict[str, Shape]]:
    """Which of the draft's coordinates make up each of the program's axes; best first."""
    anchor = draft.anchor
    if isinstance(draft.root, Custom):
        return [{}]
    if isinstance(anchor, Contract):
        return [dict(zip(("batch", "row", "column", "depth"), (*anchor.roles, anchor.inner), strict=True))]
    if isinstance(anchor, Attention):
        outer = {"batch": only_symbols(anchor.axes[:-2]), "row": anchor.axes[-2:-1], "column": anchor.axes[-1:]}
        return [outer | {"key": anchor.inner[:1], "depth": anchor.inner[1:]}]
    if draft.columns:
        return [{"row": only_symbols(draft.rows), "column": only_symbols(draft.columns)}]
    space = only_symbols(draft.space)
    along = _contiguous_coordinates(draft)
    # A tile of a transposition uses whole cache lines only if its rows are neighbours in the transposed tensor.
    return [
        {"row": tuple(sorted(space[:cut], key=along.__contains__)), "column": space[cut:]}
        for cut in range(max(1, len(space)))
    ]


def _contiguous_coordinates(draft: Draft) -> set[Index]:
    """Those along which a whole tensor is contiguous. A window's rows keep their order, so as to share loads."""
    if isinstance(draft.root, Reduce):
        return set()
    space, offsets = only_symbols(draft.space), list(draft.offsets.values())
    for node, position in draft.positions.items():
        found = (offset_of(load) for load in node.loads if load.value not in draft.offsets)
        offsets += (substitute(each, bind(node.axes, position)) for each in found if each is not None)
    spanning = [each for each in offsets if symbols(each).issuperset(space)]
    return {axis for each in spanning for axis in space if (strides_of(each, [axis]) or [()])[0] == (1,)}


def _is_affine_along_columns(program: tile.Program) -> bool:
    indices = [index for operation in program.operations for index in operation.indices]
    indices += [store.offset for store in program.regions["store"].stores]
    return all(strides_of(index, [program.axes["column"].symbol]) is not None for index in indices)


class _ProgramWriter:
    def __init__(self, draft: Draft, roles: Mapping[str, Shape], dimensions: tuple[Symbol, ...]) -> None:
        self.draft = draft
        self.sizes = {each: Symbol(f"size{number}", each.low, each.high) for number, each in enumerate(dimensions)}
        self.axes: dict[str, tile.Axis] = {}
        self.arguments: dict[Value, int] = {}
        self.mapping: dict[Symbol, Index] = dict(self.sizes)
        self.ragged = self._ragged(draft.root) if isinstance(draft.root, RaggedAttention) else None
        self.ragged = self._paged(draft.root) if isinstance(draft.root, PagedAttention) else self.ragged
        for name, members in roles.items():
            if isinstance(draft.root, PagedAttention) and name == "key":
                axis = self.axes[name] = tile.Axis(coordinate(name, draft.root.seen), (draft.root.seen,))
                self.mapping |= bind(members, [axis.symbol])
                continue
            if self.ragged and name in ("row", "key"):
                axis = self.axes[name] = tile.Axis(coordinate(name, self.ragged.length), (self.ragged.length,))
                self.mapping |= bind(members, [self.ragged.start + axis.symbol])
                continue
            parts = tuple(self._renamed(extent_of(member)) for member in members)
            axis = self.axes[name] = tile.Axis(coordinate(name, product(parts)), parts)
            self.mapping |= bind(members, unflatten(axis.symbol, parts))
        if self.ragged and self.ragged.number and isinstance(draft.root, RaggedAttention):
            self.mapping |= bind(
                draft.root.places, (self.ragged.number, *(self.axes[x].symbol for x in ("row", "key")))
            )
        self.computed: dict[Value, tile.Operation] = {}
        self.pick: tile.Pick | None = None
        self.gates: dict[scalar.Load, tile.Operation] = {}  # for the member that is being written

    def program(self, stored: Set[Value]) -> tile.Program:
        if isinstance(self.draft.root, Custom):
            return self._custom(self.draft.root)
        anchor = self.draft.anchor
        regions: dict[str, tile.Region] = {}
        if anchor:
            for name, body in zip(anchor.body_fields, self._operands(anchor), strict=True):
                regions[name] = tile.Region(self._convert(body, self.mapping))
        scatters: dict[Value, tile.Store] = {}
        for node, position in self.draft.positions.items():
            if isinstance(node, Scatter):
                scatters[node.output] = self._scatter(node, position)
            else:
                computed = self._accumulator("store") if node is anchor else self._member(node, position)
                self.computed[node.output] = computed
        stores = tuple(
            scatters.get(value)
            or tile.Store(self._parameter(value), substitute(offset, self.mapping), self.computed[value])
            for value, offset in self.draft.offsets.items()
            if value in stored
        )
        regions["store"] = tile.Region(stores=stores)
        program = tile.Program("generic", self._parameters(), tuple(self.sizes.values()), self.axes, regions)
        if self.ragged:
            own = self.ragged.columns or (self.ragged.start, self.ragged.length, *filter(None, [self.ragged.number]))
            program = replace(program, ragged=self.ragged, sizes=(*program.sizes, *own))
        if isinstance(anchor, Attention):
            return replace(
                program, kind="attention", operand_type=anchor.operand_type, nan_rows_are_zero=anchor.nan_rows_are_zero
            )
        if isinstance(anchor, Contract):
            window = find_window(anchor, self.arguments, self._renamed)
            return replace(
                program,
                kind="contract",
                operand_type=anchor.operand_type,
                panel=anchor.panel,
                window=window,
                int16_terms=anchor.int16_terms,
                weight_format=anchor.weight_format,
                may_round_left=anchor.may_round_left and anchor.weight_format is not None,
                is_fp8=anchor.is_fp8,
                is_tf32=anchor.is_tf32,
                gates=self.draft.gates,
                pick=self.pick,
            )
        return program

    def _operands(self, anchor: Contract | Attention) -> tuple[Scalar, ...]:
        if not isinstance(anchor, GroupedContract):
            return anchor.bodies
        (picked,), batch = scalar.loads(anchor.pick), self.axes["batch"]
        if substitute(offset_of(picked) or 0, self.mapping) != (0 if batch.extent == 1 else batch.symbol):
            return anchor.bodies  # A rule has split its K.
        self.pick = tile.Pick(self._parameter(anchor.picks), bounds(anchor.matrices)[1])
        return anchor.left, anchor.with_matrix(self.pick)

    def _ragged(self, node: RaggedAttention) -> tile.Ragged:
        start, length = (
            Symbol("sequence_start", 0, bounds(node.keys)[1]),
            Symbol("sequence_length", 0, bounds(node.longest)[1]),
        )
        sequences, tokens = self._renamed(node.offsets.size - 1), self._renamed(node.keys)
        number = Symbol("sequence_number", 0, max(0, bounds(sequences)[1] - 1))
        return tile.Ragged(self._parameter(node.offsets), sequences, tokens, start, length, number)

    def _paged(self, node: PagedAttention) -> tile.Ragged:
        start, length, tokens = node.segment.start, node.segment.length, self._renamed(node.output.shape[-2])
        conditions = (tokens - start - length, node.keys - node.seen)
        parameter, count = self._parameter(node.segments), self._renamed(node.count)
        return tile.Ragged(parameter, count, tokens, start, length, None, node.segment, conditions)

    def _custom(self, node: Custom) -> tile.Program:
        tensors = tuple((self._parameter(x), tuple(map(self._renamed, x.shape))) for x in (*node.operands, node.output))
        call = tile.CustomCall(node.kernel, tensors)
        return tile.Program("custom", self._parameters(), tuple(self.sizes.values()), {}, {}, custom=call)

    def _scatter(self, node: Scatter, position: Shape) -> tile.Store:
        mapping = {**self.sizes, **bind(node.axes, (substitute(index, self.mapping) for index in position))}
        place, update = (self._convert(body, mapping) for body in node.bodies)
        assert isinstance(place, tile.Load) and place.gather
        displacement, is_inside = place.gather
        for condition in place.valid:
            is_inside = _apply("and", is_inside, tile.Iota(condition, DType.BOOL))
        return tile.Store(self._parameter(node.output), place.offset, update, scatter=(displacement, is_inside))

    def _parameters(self) -> tuple[tile.Parameter, ...]:
        scatters = (node for node in self.draft.positions if isinstance(node, Scatter))
        aliases = {node.output: self.arguments[node.place.value] for node in scatters}
        picked = [x.value for x in scalar.loads(self.draft.root.bodies[1])] if self.pick else []
        return tuple(
            tile.Parameter(
                value.dtype,
                self._renamed(value.size),
                value in self.draft.offsets,
                value.data is not None and value not in picked,
                aliases.get(value),
            )
            for value in self.arguments
        )

    def _renamed(self, index: Index) -> Index:
        return substitute(index, self.sizes)

    def _parameter(self, value: Value) -> int:
        return self.arguments.setdefault(value, len(self.arguments))

    def _accumulator(self, region: str, gate: int | None = None) -> tile.Operation:
        over = tuple(self.axes[name].symbol for name in tile.REGION_AXES[region])
        return tile.Accumulator(over, self.draft.root.output.dtype.arithmetic, gate)

    def _member(self, node: Node, position: Shape) -> tile.Operation:
        indices = [substitute(index, self.mapping) for index in position]
        over = (self.axes["column"].symbol,) if len(position) > len(node.axes) else ()
        # Only the root, and the partial results that share its loop, reduce over a window.
        for number, extent in enumerate(() if over else node.inner_extents):
            indices.append(0 if extent == 1 else coordinate(f"window{number}", self._renamed(extent)))
        mapping = {**self.sizes, **bind(node.axes + node.inner, indices)}
        if self.draft.gates > 1:
            loads = (load for load in node.loads if load.value is self.draft.root.output)
            gates = {load: self.draft.gate_of(load, node, position) for load in loads}
            self.gates = {load: self._accumulator("store", n) for load, n in gates.items() if isinstance(n, int)}
        body, window = self._convert(node.bodies[0], mapping), only_symbols(tuple(indices[len(node.axes) :]))
        if isinstance(node, Recompute):
            fallback = tile.Reduce("add", self._convert(node.term, mapping), window, body.dtype)
            return tile.Recompute(body, fallback, body.dtype)
        if not isinstance(node, Reduce):
            return body
        return tile.Reduce(node.combiner, body, over or window, body.dtype)

    def _convert(self, body: Scalar, mapping: Mapping[Symbol, Index]) -> tile.Operation:
        done: dict[Scalar, tile.Operation] = {}
        for part in scalar.walk(body):
            if isinstance(part, scalar.Literal):
                done[part] = tile.Splat(part.value, part.dtype)
            elif isinstance(part, scalar.Integer | scalar.Holds):
                done[part] = tile.Iota(substitute(part.index, mapping), part.dtype)
            elif isinstance(part, scalar.Apply):
                done[part] = tile.Apply(part.operation, tuple(done[operand] for operand in part.operands), part.type)
            elif isinstance(part, scalar.Load):
                done[part] = self.gates.get(part) or self.computed.get(part.value) or self._load(part, mapping, done)
            else:
                done[part] = self._accumulator("score")
        return done[body]

    def _load(
        self, load: scalar.Load, mapping: Mapping[Symbol, Index], done: Mapping[Scalar, tile.Operation]
    ) -> tile.Load:
        shape = load.value.shape
        fixed = [0 if isinstance(index, Scalar) else index for index in load.indices]
        pairs = [
            (index, extent) for index, extent in zip(load.indices, shape, strict=True) if not isinstance(index, Scalar)
        ]
        conditions = (
            substitute(each, mapping) for each in bounds_conditions((p[0] for p in pairs), (p[1] for p in pairs))
        )
        gather: tuple[tile.Operation, ...] = ()
        for index, extent, stride in zip(load.indices, shape, row_major_strides(shape), strict=True):
            if isinstance(index, Scalar):
                step = _apply("mul", done[index], self._integer(stride)) if stride != 1 else done[index]
                below = _apply("less", done[index], self._integer(extent), DType.BOOL)
                inside = _apply("and", _apply("less_equal", self._integer(0), done[index], DType.BOOL), below)
                gather = (
                    (_apply("add", gather[0], step), _apply("and", gather[1], inside)) if gather else (step, inside)
                )
        valid = tuple(condition for condition in conditions if not nonnegative(condition))
        offset = substitute(flatten(fixed, shape), mapping)
        return tile.Load(self._parameter(load.value), load.value.dtype, offset, valid, gather)

    def _integer(self, index: Index) -> tile.Operation:
        return (
            tile.Iota(self._renamed(index), DType.INT64) if isinstance(index, Expr) else tile.Splat(index, DType.INT64)
        )


def _apply(operation: str, left: tile.Operation, right: tile.Operation, dtype: DType | None = None) -> tile.Operation:
    return tile.Apply(operation, (left, right), dtype or left.dtype)
