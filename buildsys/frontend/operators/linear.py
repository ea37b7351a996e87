"""MatMul, Gemm, Einsum and Det."""

from __future__ import annotations

from collections import Counter

from buildsys.frontend.builder import Builder, broadcast_indices, broadcast_load
from buildsys.frontend.call import Call, operator
from buildsys.frontend.operators.reductions import position_of_extreme
from buildsys.frontend.refusal import Refusal, expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, integer, literal, load, select
from buildsys.ir.symbolic import Index, Shape

_LARGEST_DETERMINANT = 64


def build_matmul(graph: Builder, a: Value, b: Value, dtype: DType | None = None, may_round_left: bool = False) -> Value:
    expect(a.shape and b.shape, "an operand is a scalar")
    batch = graph.broadcast(a.shape[:-2], b.shape[:-2])
    rows, columns = a.shape[-2:-1], b.shape[-1:] if len(b.shape) > 1 else ()
    depth = graph.agree(a.shape[-1], b.shape[-1 - len(columns)], "the inner extents")

    def operands(at: Shape, inner: Shape) -> tuple[Scalar, Scalar]:
        outer, row, column = at[: len(batch)], at[len(batch) :][: len(rows)], at[len(batch) + len(rows) :]
        return (
            load(a, (*broadcast_indices(a.shape[:-2], outer), *row, *inner)),
            load(b, (*broadcast_indices(b.shape[:-2], outer), *inner, *column)),
        )

    return graph.contract((*batch, *rows, *columns), [depth], operands, dtype, may_round_left=may_round_left)


def swap_last_axes(graph: Builder, x: Value) -> Value:
    axes = list(range(len(x.shape)))
    return graph.transpose(x, axes[:-2] + axes[-2:][::-1])


@operator("MatMul")
def matmul(graph: Builder, call: Call) -> Value:
    return build_matmul(graph, call[0], call[1], call[0].dtype)


@operator("Gemm")
def gemm(graph: Builder, call: Call) -> Value:
    a, b, c, dtype = call[0], call[1], call.optional(2), call[0].dtype
    expect(len(b.shape) == 2, "B must be a matrix")
    expect(len(a.shape) <= 2 or call.opset >= 29 or call.operator != "Gemm", "before opset 29, A must be a matrix")
    alpha, beta = call.get("alpha", 1.0), call.get("beta", 1.0)
    a, b = (swap_last_axes(graph, x) if call.get(name) else x for x, name in ((a, "transA"), (b, "transB")))
    bias = c if beta != 0 else None
    is_plain = bias is None and alpha == 1
    result = build_matmul(graph, a, b, dtype if is_plain else None)
    if is_plain:
        return result
    if bias is not None:
        graph.broadcast_to(bias, result.shape, "C")
    working = dtype.arithmetic if dtype.is_float or alpha == beta == 1 else DType.FLOAT64

    def body(at: Shape) -> Scalar:
        scaled = cast(load(result, at), working) * alpha
        summed = scaled if bias is None else scaled + cast(broadcast_load(bias, at), working) * beta
        return cast(summed, dtype.arithmetic)

    return graph.map(result.shape, body, dtype)


def _einsum_labels(term: str, rank: int) -> list[str]:
    """One label an axis. Those of an ellipsis are numbered from its right, so that they broadcast."""
    before, dots, after = term.partition("...")
    hidden = rank - len(before) - len(after)
    expect(hidden >= 0 if dots else hidden == 0, f"the term {term!r} does not fit rank {rank}")
    expect(all(letter.isalpha() for letter in before + after), f"the term {term!r} is malformed")
    return [*before, *(f".{n}" for n in reversed(range(hidden))), *after]


@operator("Einsum")
def einsum(graph: Builder, call: Call) -> Value:
    given, arrow, wanted = call.need("equation").replace(" ", "").partition("->")
    expect(given.count(",") + 1 == len(call.values), "the equation does not have one term an input")
    terms = [(x, _einsum_labels(text, len(x.shape))) for text, x in zip(given.split(","), call.values, strict=True)]
    extents: dict[str, Index] = {}
    for x, labels in terms:
        for label, extent in zip(labels, x.shape, strict=True):
            (extents[label],) = graph.broadcast((extents.get(label, 1),), (extent,))
    hidden = sum(label.startswith(".") for label in extents)
    if not arrow:
        counts = Counter(letter for letter in given if letter.isalpha())
        wanted = "..." + "".join(sorted(letter for letter, count in counts.items() if count == 1))
    result = _einsum_labels(wanted, len(wanted) + (hidden - 3 if "..." in wanted else 0))
    expect(len(set(result)) == len(result) and set(result) <= extents.keys(), f"the output {wanted!r} is malformed")

    def combine(group: list[tuple[Value, list[str]]], kept: list[str], dtype: DType | None) -> Value:
        summed = list(dict.fromkeys(label for _, labels in group for label in labels if label not in kept))

        def loads(at: Shape, inner: Shape) -> list[Scalar]:
            where = dict(zip(kept + summed, at + inner, strict=True))
            return [broadcast_load(x, [where[label] for label in labels]) for x, labels in group]

        shape, depth = [extents[label] for label in kept], [extents[label] for label in summed]
        if len(group) == 1:
            return graph.reduce("add", shape, depth, lambda at, inner: loads(at, inner)[0], dtype)
        if not summed:
            return graph.map(shape, lambda at: loads(at, ())[0] * loads(at, ())[1], dtype)
        return graph.contract(shape, depth, lambda at, inner: (loads(at, inner)[0], loads(at, inner)[1]), dtype)

    while len(terms) > 2:
        later = {*result, *(label for _, labels in terms[2:] for label in labels)}
        kept = [label for label in dict.fromkeys(terms[0][1] + terms[1][1]) if label in later]
        terms[:2] = [(combine(terms[:2], kept, None), kept)]
    return combine(terms, result, call[0].dtype)


@operator("Det")
def determinant(graph: Builder, call: Call) -> Value:
    x = call[0]
    size = graph.agree(x.shape[-1], x.shape[-2], "the rows and the columns")
    if not isinstance(size, int) or size > _LARGEST_DETERMINANT:
        raise Refusal(f"the matrix must have a fixed size of at most {_LARGEST_DETERMINANT}, not {size}")
    result = graph.map(x.shape[:-2], lambda at: literal(1, call[0].dtype))
    for _ in range(size):
        x, result = _eliminate(graph, x, result)
    return graph.convert(result, call[0].dtype)


def _eliminate(graph: Builder, x: Value, factor: Value) -> tuple[Value, Value]:
    """One step of Gaussian elimination with partial pivoting: the smaller matrix, and the product so far."""
    sizes = graph.map(x.shape[:-1], lambda at: apply("abs", load(x, (*at, 0))))
    rows = position_of_extreme(graph, sizes, [len(factor.shape)], "max", last=False, keep=False)

    def remaining(at: Shape) -> Scalar:
        batch, row, column = at[:-2], integer(at[-2] + 1), at[-1] + 1
        chosen = load(rows, batch)
        row, pivot = select(apply("equal", row, chosen), 0, row), load(x, (*batch, chosen, 0))
        ratio = select(apply("equal", pivot, 0), 0, load(x, (*batch, row, 0)) / pivot)
        return load(x, (*batch, row, column)) - ratio * load(x, (*batch, chosen, column))

    def scaled(at: Shape) -> Scalar:
        pivot = load(x, (*at, load(rows, at), 0))
        return load(factor, at) * select(apply("equal", load(rows, at), 0), pivot, -pivot)

    return graph.map((*factor.shape, x.shape[-1] - 1, x.shape[-1] - 1), remaining), graph.map(factor.shape, scaled)
