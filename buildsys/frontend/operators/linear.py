"""Matrix products."""

from __future__ import annotations

from collections import Counter

from buildsys.frontend.builder import Builder, broadcast_indices, broadcast_load
from buildsys.frontend.call import Call, operator
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, cast, load
from buildsys.ir.symbolic import Index, Shape


def matrix_product(graph: Builder, a: Value, b: Value, dtype: DType | None = None) -> Value:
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

    return graph.contract((*batch, *rows, *columns), [depth], operands, dtype)


@operator("MatMul")
def matmul(graph: Builder, call: Call) -> Value:
    return matrix_product(graph, call[0], call[1], call[0].dtype)


@operator("Gemm")
def gemm(graph: Builder, call: Call) -> Value:
    a, b, c, dtype = call[0], call[1], call.optional(2), call[0].dtype
    expect(len(a.shape) == len(b.shape) == 2, "A and B must be matrices")
    alpha, beta = call.get("alpha"), call.get("beta")
    a_order, b_order = (-1 if call.get(name) else 1 for name in ("transA", "transB"))
    (rows, a_depth), (b_depth, columns) = a.shape[::a_order], b.shape[::b_order]
    bias = c if beta != 0 else None
    is_plain = bias is None and alpha == 1
    result = graph.contract(
        [rows, columns],
        [graph.agree(a_depth, b_depth, "the inner extents")],
        lambda at, inner: (load(a, (at[0], *inner)[::a_order]), load(b, (*inner, at[1])[::b_order])),
        dtype if is_plain else None,
    )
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
