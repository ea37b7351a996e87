"""The linear models and SVMs of ai.onnx.ml. The standard says little of two classes, so ONNX Runtime decides."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call, Operand, tensor
from buildsys.frontend.loops import TRUE, Iteration, loop
from buildsys.frontend.operators.elementwise import clamp, sigmoid
from buildsys.frontend.operators.linear import build_matmul
from buildsys.frontend.operators.microsoft import plus
from buildsys.frontend.operators.ml_features import as_rows, ml
from buildsys.frontend.operators.movement import concatenate, take
from buildsys.frontend.operators.reductions import position_of_extreme, reduce_over, softmax
from buildsys.frontend.refusal import expect
from buildsys.ir.dtypes import DType
from buildsys.ir.scalar import Scalar, Value, apply, cast, holds, integer, literal, load, select
from buildsys.ir.symbolic import Index, Shape

_MOST_COUPLINGS = 100
_WINITZKI = 0.147


def transform_of(call: Call) -> str:
    return str(call.choice("post_transform", "NONE", "LOGISTIC", "SOFTMAX", "PROBIT"))


def _probit(p: Scalar) -> Scalar:
    """The normal quantile, by Winitzki's inverse of erf. ONNX Runtime uses it, and the exact one differs by 0.2%."""
    x = p * 2 - 1
    log = apply("log", (1 - x) * (1 + x))
    middle = log * 0.5 + 2 / (np.pi * _WINITZKI)
    size = apply("sqrt", apply("sqrt", middle * middle - log * (1 / _WINITZKI)) - middle) * 2**0.5
    return select(apply("less", x, 0), -size, size)


def transformed(graph: Builder, scores: Value, transform: str) -> Value:
    if transform == "SOFTMAX":
        return softmax(graph, scores, [1])
    return scores if transform == "NONE" else graph.elementwise(_probit if transform == "PROBIT" else sigmoid, scores)


def both_classes(graph: Builder, score: Value, total: float) -> Value:
    """One score as two that add up to `total`."""
    return concatenate(graph, [graph.elementwise(lambda each: total - each, score), score], 1)


def class_count(call: Call, attribute: str) -> int:
    return len(call.get(attribute) or call.need("classlabels_strings"))


def labels_of(graph: Builder, call: Call, attribute: str, classes: Value) -> Value:
    """A label that is a string is given as its position in the model's list."""
    if not call.get(attribute):
        return classes
    table = graph.constant(np.array(call.get(attribute), np.int64))
    return graph.view(table, classes.shape, lambda at: [load(classes, at)])


def best_class(graph: Builder, scores: Value) -> Value:
    return position_of_extreme(graph, scores, [1], "max", last=False, keep=False)


def exceeds(graph: Builder, score: Value, threshold: float) -> Value:
    return graph.elementwise(lambda each: cast(apply("less", threshold, each), DType.INT64), take(graph, score, 1, 0))


def _floats(graph: Builder, numbers: Any, *shape: int) -> Value:
    return graph.constant(np.array(numbers, np.float32).reshape(shape))


def _features(graph: Builder, call: Call) -> Value:
    return graph.convert(as_rows(graph, call[0]), DType.FLOAT32)


def _affine(graph: Builder, x: Value, weights: Any, count: int, biases: Any) -> Value:
    scores = build_matmul(graph, x, graph.transpose(_floats(graph, weights, count, -1), [1, 0]))
    return plus(graph, scores, _floats(graph, biases, -1) if biases else None)


@ml("LinearRegressor")
def linear_regressor(graph: Builder, call: Call) -> Value:
    count, transform = call.get("targets"), transform_of(call)
    scores = _affine(graph, _features(graph, call), call.need("coefficients"), count, call.get("intercepts"))
    expect(count > 1 or transform in ("NONE", "PROBIT"), f"a single target takes no {transform}")
    return transformed(graph, scores, transform)


@ml("LinearClassifier")
def linear_classifier(graph: Builder, call: Call) -> list[Value]:
    call.accept("multi_class")  # It says how the model was trained.
    biases, classes, transform = call.need("intercepts"), class_count(call, "classlabels_ints"), transform_of(call)
    scores = _affine(graph, _features(graph, call), call.need("coefficients"), len(biases), biases)
    if len(biases) == 1:
        expect(classes == 2, "a single score needs two classes")
        expect(transform in ("NONE", "LOGISTIC"), f"a single score takes no {transform}")
        labels = labels_of(graph, call, "classlabels_ints", exceeds(graph, scores, 0))
        # The sigmoids of -score and score, since 1 - p would lose a small probability.
        return [labels, transformed(graph, both_classes(graph, scores, 1 if transform == "NONE" else 0), transform)]
    expect(len(biases) == classes, "it needs an intercept for each class")
    return [
        labels_of(graph, call, "classlabels_ints", best_class(graph, scores)),
        transformed(graph, scores, transform),
    ]


def _kernels(graph: Builder, call: Call, count: int) -> Value:
    """Of each row with each of the support vectors."""
    x, kind = _features(graph, call), call.choice("kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID")
    gamma, shift, degree = call.get("kernel_params") or (0.0, 0.0, 0.0)
    if kind != "RBF":
        dots = _affine(graph, x, call.need("support_vectors"), count, None)
        if kind == "POLY":
            return graph.elementwise(lambda dot: apply("pow", dot * gamma + shift, degree), dots)
        return graph.elementwise(lambda dot: apply("tanh", dot * gamma + shift), dots) if kind == "SIGMOID" else dots
    vectors = _floats(graph, call.need("support_vectors"), count, -1)
    graph.agree(x.shape[1], vectors.shape[1], "the features and the width of the support vectors")

    def square(at: Shape, inner: Shape) -> Scalar:  # By a GEMM, the distance between near points would cancel.
        difference = load(x, (at[0], *inner)) - load(vectors, (at[1], *inner))
        return difference * difference

    distances = graph.reduce("add", (x.shape[0], count), x.shape[1:], square)
    return graph.elementwise(lambda distance: apply("exp", distance * -gamma), distances)


@ml("SVMRegressor")
def svm_regressor(graph: Builder, call: Call) -> Value:
    call.choice("post_transform", "NONE")
    call.accept("kernel_type", "kernel_params")  # With no support vectors it is a linear model.
    terms = _kernels(graph, call, call.get("n_supports")) if call.get("n_supports") else _features(graph, call)
    score = _affine(graph, terms, call.need("coefficients"), 1, call.need("rho"))
    if not call.get("one_class"):
        return score
    return graph.elementwise(lambda each: select(apply("less", 0, each), literal(1, DType.FLOAT32), -1), score)


@ml("SVMClassifier")
def svm_classifier(graph: Builder, call: Call) -> list[Value]:
    """Each pair of classes has a score, and votes for its first class if that is positive."""
    transform = transform_of(call)
    classes, sizes = class_count(call, "classlabels_ints"), call.need("vectors_per_class")
    expect(len(sizes) == classes > 1 and sum(sizes), "it needs support vectors for each class")
    pairs, owners = list(combinations(range(classes), 2)), np.repeat(np.arange(classes), sizes)
    given = np.reshape(call.need("coefficients"), (classes - 1, sum(sizes)))
    weights = [given[second - 1] * (owners == first) + given[first] * (owners == second) for first, second in pairs]
    scores = _affine(graph, _kernels(graph, call, sum(sizes)), weights, len(pairs), call.need("rho"))
    sides = graph.constant(np.array(pairs, np.int64))

    def vote(at: Shape, inner: Shape) -> Scalar:
        is_first = apply("less", 0, load(scores, (at[0], *inner)))
        winner = select(is_first, load(sides, (*inner, 0)), load(sides, (*inner, 1)))
        return cast(apply("equal", winner, integer(at[1])), DType.INT32)

    votes = graph.reduce("add", (scores.shape[0], classes), [len(pairs)], vote)
    labels = labels_of(graph, call, "classlabels_ints", best_class(graph, votes))
    if call.get("prob_a"):
        return [labels, transformed(graph, _coupled(graph, call, scores, pairs, classes), transform)]
    expect(transform == "NONE", "scores with no probabilities take no post_transform")
    return [labels, both_classes(graph, scores, 0) if classes == 2 else scores]


def _coupled(graph: Builder, call: Call, scores: Value, pairs: list[tuple[int, int]], classes: int) -> Value:
    """LIBSVM's probabilities: Platt's for each pair, coupled by the iteration of Wu, Lin and Weng (2004).

    It stops well short of the exact solution, so it is followed step by step. A row that has ended stands still.
    """
    slopes, shifts = (_floats(graph, call.need(name), len(pairs)) for name in ("prob_a", "prob_b"))
    firsts = graph.elementwise(lambda x, a, b: clamp(sigmoid(-(x * a + b)), 1e-7, 1 - 1e-7), scores, slopes, shifts)
    numbers, rows = np.zeros((classes, classes), np.int64), scores.shape[0]
    numbers[tuple(zip(*pairs, strict=True))] = range(len(pairs))
    places = graph.constant(numbers + numbers.T)

    def beats(row: Index, one: Index, other: Index) -> Scalar:
        first = load(firsts, (row, load(places, (one, other))))
        return select(holds(other - one - 1), first, select(holds(one - other - 1), 1 - first, 0))

    def entry(at: Shape) -> Scalar:
        return select(holds(at[1] - at[2], at[2] - at[1]), load(own, at[:2]), -beats(*at) * beats(at[0], at[2], at[1]))

    own = graph.reduce(
        "add", (rows, classes), [classes], lambda at, k: beats(at[0], k[0], at[1]) * beats(at[0], k[0], at[1])
    )
    matrix = graph.map((rows, classes, classes), entry)

    def step(position: Index, state: Sequence[Operand]) -> Iteration:
        (p, moves), turn = map(tensor, state), position % classes
        qp = graph.reduce("add", p.shape, [classes], lambda at, k: load(matrix, (*at, *k)) * load(p, (at[0], *k)))
        pqp = reduce_over(graph, "add", graph.elementwise(Scalar.__mul__, p, qp), [1])
        error = reduce_over(graph, "max", graph.elementwise(lambda a, b: apply("abs", a - b), qp, pqp), [1])
        moves = graph.elementwise(
            lambda x, old: select(holds(-turn), apply("less_equal", 0.005 / classes, x), old), error, moves
        )

        def updated(at: Shape) -> Scalar:
            change = (load(pqp, (at[0], 0)) - load(qp, (at[0], turn))) / load(own, (at[0], turn))
            change = select(load(moves, (at[0], 0)), change, 0)
            return (load(p, at) + select(holds(at[1] - turn, turn - at[1]), change, 0)) / (1 + change)

        some = graph.reduce("max", (), [rows], lambda at, k: cast(load(moves, (*k, 0)), DType.INT32))
        return Iteration([graph.map(p.shape, updated), moves], goes_on=apply("less", 0, load(some, ())))

    even = graph.map((rows, classes), lambda at: literal(1 / classes, DType.FLOAT32))
    return loop(graph, _MOST_COUPLINGS * classes, [even, graph.map((rows, 1), lambda at: TRUE)], step)[0]
