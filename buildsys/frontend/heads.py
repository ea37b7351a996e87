"""What a recipe's `task` or `skip_padding` adds after the model: pooling, one score a text, or zeros for padding."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from buildsys.errors import BuildError
from buildsys.frontend.builder import Builder, number
from buildsys.frontend.operators.reductions import reduce_over
from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.indexing import coordinates_in
from buildsys.ir.scalar import Scalar, Value, apply, cast, integer, load, select
from buildsys.ir.symbolic import Index, Shape
from buildsys.ir.tensor import Head, Origin
from buildsys.recipe.options import Interface

OUTPUTS = {"embed": "embedding", "rerank": "score"}
SHORTEST_NORM = 1e-12  # as torch.nn.functional.normalize has it


def has_head(interface: Interface) -> bool:
    return interface.task in OUTPUTS or (interface.task is None and interface.skip_padding is not None)


def without_head(interface: Interface) -> Interface:
    return replace(interface, task=None, skip_padding=None) if has_head(interface) else interface


def add_head(
    graph: Builder, interface: Interface, inputs: Sequence[Value], outputs: Mapping[str, Value]
) -> tuple[dict[str, Value], Head]:
    """The bundle's outputs, given the model's."""
    by_name = {value.name: value for value in inputs}
    roles = {role: by_name[name] for role, name in interface.find_token_inputs(by_name).items()}
    mask = roles.get("mask")
    tokens = mask or roles["ids"]
    if len(tokens.shape) != 2:
        raise BuildError(f"the input {tokens.name!r} must have the axes (batch, length), not {list(tokens.shape)}")
    builder = _HeadBuilder(graph, tokens.shape, mask)
    per_token = builder.per_token(inputs, outputs)
    graph.origin = Origin(interface.task or "skip_padding", "Recipe")
    if interface.task is None:
        zeroed = {name: builder.zeroed(outputs[name]) for name in per_token}
        return {**outputs, **zeroed}, Head(roles, tuple(per_token), pools=False)
    if interface.task == "rerank":
        source, result = builder.score(outputs)
    else:
        source, result = builder.embedding(outputs, per_token, interface)
    return {OUTPUTS[interface.task]: result}, Head(roles, (source,))


class _HeadBuilder:
    def __init__(self, graph: Builder, shape: Shape, mask: Value | None) -> None:
        self.graph, (self.batch, self.length), self.mask = graph, shape, mask

    def per_token(self, inputs: Sequence[Value], outputs: Mapping[str, Value]) -> list[str]:
        """Those whose first axes are (batch, length). A fixed length may equal a width, so the axis is traced."""
        shape = (self.batch, self.length)
        along = {(value, 1) for value in inputs if value.shape[:2] == shape}
        for node in self.graph.region.nodes if isinstance(self.length, int) else ():
            indices = (x for each in node.loads for axis, x in enumerate(each.indices) if (each.value, axis) in along)
            used = frozenset().union(*(coordinates_in(x) for x in indices if not isinstance(x, Scalar)))
            along |= {(node.output, axis) for axis, each in enumerate(node.axes) if each in used}
        is_traced = isinstance(self.length, int) and self.length > 1
        return [name for name, x in outputs.items() if x.shape[:2] == shape and (not is_traced or (x, 1) in along)]

    def is_real(self, row: Index, position: Index | Scalar) -> Scalar:
        return cast(load(self.mask, (row, position)), DType.BOOL) if self.mask else scalar.literal(True, DType.BOOL)

    def zeroed(self, x: Value) -> Value:
        result = self.graph.map(x.shape, lambda at: select(self.is_real(*at[:2]), load(x, at), 0), x.dtype)
        return self.graph.typed(result, self.graph.type(x))

    def score(self, outputs: Mapping[str, Value]) -> tuple[str, Value]:
        """Of two classes it is their difference, whose sigmoid is the second's probability."""
        shapes = ((self.batch,), (self.batch, 1), (self.batch, 2))
        name = next((name for name, x in outputs.items() if x.shape in shapes and x.dtype.is_float), None)
        if name is None:
            raise BuildError(f"`task: rerank` needs an output of one or two logits for each text; {_listed(outputs)}")
        x = self.graph.convert(outputs[name], DType.FLOAT32)
        if x.shape[1:] == (2,):
            return name, self.graph.map([self.batch], lambda at: load(x, (*at, 1)) - load(x, (*at, 0)))
        return name, self.graph.reshape(x, [self.batch])

    def embedding(self, outputs: Mapping[str, Value], per_token: list[str], interface: Interface) -> tuple[str, Value]:
        floats = {name: x for name, x in outputs.items() if x.dtype.is_float and x.shape[:1] == (self.batch,)}
        hidden = [name for name, x in floats.items() if len(x.shape) == 3 and name in per_token]
        pooled = [name for name, x in floats.items() if len(x.shape) == 2 and name not in per_token]
        if not hidden and not pooled:
            raise BuildError(f"`task: embed` needs an output of a vector for each token or text; {_listed(outputs)}")
        name = (hidden or pooled)[0]
        x = self.graph.convert(outputs[name], DType.FLOAT32)
        if hidden and not interface.pooling:  # A wrong guess would give vectors that look right and rank badly.
            raise BuildError(
                "`task: embed` found no 1_Pooling/config.json beside the tokenizer. Point `tokenizer` at the "
                "sentence-transformers model that this one was exported from, or set `pooling` to mean, cls or last"
            )
        if hidden:
            x = self._mean(x) if interface.pooling == "mean" else self._one(x, interface.pooling == "last")
        return name, self._normalised(x) if interface.normalize else x

    def _mean(self, x: Value) -> Value:
        def term(at: Shape) -> Scalar:
            return select(self.is_real(*at[:2]), load(x, at), 0)

        def counted(at: Shape, inner: Shape) -> Scalar:
            return select(self.is_real(at[0], inner[0]), number(1, DType.FLOAT32), 0)

        total = reduce_over(self.graph, "add", x, [1], term, keep=False)
        count = self.graph.reduce("add", (self.batch, 1), [self.length], counted)
        return self.graph.elementwise(lambda summed, terms: summed / apply("max", terms, 1), total, count)

    def _one(self, x: Value, is_last: bool) -> Value:
        """The first or the last real token, wherever the padding is. A text with none gives zeros."""
        combiner, absent = ("max", DType.INT64.lowest) if is_last else ("min", DType.INT64.highest)

        def candidate(at: Shape, inner: Shape) -> Scalar:
            return select(self.is_real(at[0], inner[0]), integer(inner[0]), absent)

        def body(at: Shape) -> Scalar:
            position = load(positions, at[:1])
            return select(self.is_real(at[0], position), load(x, (at[0], position, at[1])), 0)

        positions = self.graph.reduce(combiner, [self.batch], [self.length], candidate)
        return self.graph.map((self.batch, x.shape[2]), body)

    def _normalised(self, x: Value) -> Value:
        squares = reduce_over(self.graph, "add", x, [1], lambda at: load(x, at) * load(x, at))
        return self.graph.elementwise(
            lambda each, total: each / apply("max", apply("sqrt", total), SHORTEST_NORM), x, squares
        )


def _listed(outputs: Mapping[str, Value]) -> str:
    return "the model gives " + ", ".join(f"{name} {list(value.shape)}" for name, value in outputs.items())
