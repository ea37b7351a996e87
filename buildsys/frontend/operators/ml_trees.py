"""Tree ensembles, with no branches. Each row walks each tree as far as the deepest goes, and a leaf leads to itself."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from buildsys.frontend.builder import Builder
from buildsys.frontend.call import Call
from buildsys.frontend.operators import ml_models
from buildsys.frontend.operators.microsoft import plus
from buildsys.frontend.operators.ml_features import as_rows, ml
from buildsys.frontend.operators.ml_leaf_masks import MOST_LEAVES, LeafMasks, in_order
from buildsys.frontend.operators.reductions import is_nan
from buildsys.frontend.refusal import expect
from buildsys.frontend.sizes import indicator
from buildsys.ir.dtypes import DType
from buildsys.ir.operations import Array
from buildsys.ir.scalar import Scalar, Value, apply, bitcast, cast, holds, integer, literal, load, select
from buildsys.ir.symbolic import Index, Shape

# A node's test, as the outcomes for which it takes its true branch.
_LESS, _EQUAL, _GREATER, _NAN = 1, 2, 4, 8
_TESTS = {"LEAF": 0, "BRANCH_LT": _LESS, "BRANCH_LEQ": _LESS | _EQUAL, "BRANCH_EQ": _EQUAL, "BRANCH_GT": _GREATER}
_TESTS |= {"BRANCH_GTE": _GREATER | _EQUAL, "BRANCH_NEQ": _LESS | _GREATER | _NAN}
_NUMBERED_MODES = [f"BRANCH_{each}" for each in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]
_MANY_ROWS = 16
_SHORT_WALK = 8
_STEPS_IN_A_MAP = 8  # More would only take longer to compile.


def _reals(call: Call, name: str) -> Array:
    return np.asarray(call.get(f"{name}_as_tensor", call.get(name, [])), np.float64).reshape(-1)


class _Forest:
    """Nodes are numbered level by level, so the roots come first, and a node's true child follows its false one."""

    def __init__(self, call: Call) -> None:
        call.accept("nodes_hitrates", "nodes_hitrates_as_tensor")
        trees, modes = call.need("nodes_treeids"), call.need("nodes_modes")
        expect(_TESTS.keys() >= set(modes), "a node has a mode that is not supported")
        position = {key: n for n, key in enumerate(zip(trees, call.need("nodes_nodeids"), strict=True))}
        branches = call.need("nodes_falsenodeids"), call.need("nodes_truenodeids")
        order = level = list({tree: n for n, tree in reversed(list(enumerate(trees)))}.values())[::-1]
        self.trees, self.depth, children = len(level), 0, list[int]()
        while level:
            below: list[int] = []
            for n in level:
                children.append(len(children) if modes[n] == "LEAF" else len(order) + len(below))
                below += (position.get((trees[n], side[n]), -1) for side in branches if modes[n] != "LEAF")
            order, level, self.depth = order + below, below, self.depth + bool(below)
            expect(-1 not in below and len(order) <= len(trees), "its nodes do not form trees")
        self.children, self.owners = np.array(children, np.int32), np.array(trees)[order]
        tests = np.array([_TESTS[mode] for mode in modes], np.int32)[order]
        self.is_leaf = tests == 0
        takes_nan = np.array(call.get("nodes_missing_value_tracks_true") or [0] * len(trees), bool)[order]
        self.tests = tests | _NAN * (takes_nan & ~self.is_leaf).astype(np.int32)
        self.features = np.array(call.need("nodes_featureids"), np.int32)[order] * ~self.is_leaf
        self.thresholds = np.where(self.is_leaf, np.nan, _reals(call, "nodes_values")[order])
        numbers = {old: new for new, old in enumerate(order)}
        self.numbers = {key: numbers[old] for key, old in position.items() if old in numbers}

    def weights(self, call: Call, stem: str, count: int) -> tuple[Array, Array]:
        """[node, output]: what a leaf gives, and whether it gives anything."""
        keys = zip(call.need(f"{stem}_treeids"), call.need(f"{stem}_nodeids"), strict=True)
        nodes = np.array([self.numbers.get(key, -1) for key in keys])
        places = nodes[nodes >= 0], np.array(call.need(f"{stem}_ids"))[nodes >= 0]
        weights, is_given = np.zeros((len(self.children), count)), np.zeros((len(self.children), count), bool)
        np.add.at(weights, places, _reals(call, f"{stem}_weights")[nodes >= 0])
        is_given[places] = True
        return weights, is_given

    def always_gives(self, is_given: Array) -> Array:
        """For each output, whether some tree gives it a weight at every leaf."""
        lacking = (np.unique(self.owners[self.is_leaf & ~column]).size for column in is_given.T)
        return np.array([count < self.trees for count in lacking])

    def scores(self, graph: Builder, x: Value, weights: Array, combiner: str, base: Array) -> Value:
        x = as_rows(graph, x if x.dtype is DType.FLOAT64 else graph.convert(x, DType.FLOAT32))
        expect(self.features.min() >= 0, "a feature's number is negative")
        graph.require(x.shape[1] - 1 - int(self.features.max()), "the input must have every feature that is tested")
        sides = self.tests[~self.is_leaf] & (_LESS | _GREATER)
        are_ordered = np.isin(sides, (_LESS, _GREATER)).all() and not np.isnan(self.thresholds[~self.is_leaf]).any()
        widest = int(np.unique(self.owners[self.is_leaf], return_counts=True)[1].max())
        is_small = x.dtype is DType.FLOAT32 and are_ordered and 1 < widest <= MOST_LEAVES
        masks, table = self._as_masks(graph, widest) if is_small else None, graph.constant(weights.astype(np.float32))

        def of_first(rows: Index, are_many: bool) -> Value:
            some = graph.view(x, (rows, x.shape[1]), lambda at: at)
            if masks and are_many:
                leaves = masks.by_testing(some)
            elif masks and self.depth > _SHORT_WALK and masks.has_small_table:
                leaves = masks.by_looking_up(some)
            else:
                leaves = self._walked(graph, some)

            def weight(at: Shape, inner: Shape) -> Scalar:
                return load(table, (load(leaves, (*inner, at[0]) if are_many else (at[0], *inner)), at[1]))

            return graph.reduce(combiner, (rows, table.shape[1]), [self.trees], weight)

        scores = of_first(x.shape[0], False)
        if masks:
            many = x.shape[0] * indicator(x.shape[0] - _MANY_ROWS)
            few, rest = of_first(x.shape[0] - many, False), of_first(many, True)
            scores = graph.offer_faster(
                scores, lambda at: select(holds(x.shape[0] - _MANY_ROWS), load(rest, at), load(few, at))
            )
        expect(base.size in (0, table.shape[1]), "it needs a base value for each output")
        return plus(graph, scores, graph.constant(base.astype(np.float32)) if base.size else None)

    def _as_masks(self, graph: Builder, widest: int) -> LeafMasks:
        limits, places = in_order(self.thresholds.astype(np.float32)), np.zeros((self.trees, widest), np.int32)
        nodes = np.zeros((self.trees, widest - 1, 3), np.int64)

        def lay_out(node: int, tests: list[list[int]], leaves: list[int]) -> None:
            if self.is_leaf[node]:
                return leaves.append(node)
            test, first = int(self.tests[node]), len(leaves)
            less, equal, nan = (bool(test & each) for each in (_LESS, _EQUAL, _NAN))
            lay_out(self.children[node] + less, tests, leaves)
            cleared = (1 << len(leaves)) - (1 << first)
            row, last_on_left = 2 * self.features[node] + (nan != less), limits[node] - (equal != less)
            tests.append([row, last_on_left, cleared])
            return lay_out(self.children[node] + (not less), tests, leaves)

        for tree in range(self.trees):
            lay_out(tree, tests := list[list[int]](), leaves := list[int]())
            nodes[tree, : len(tests)], places[tree, : len(leaves)] = np.reshape(tests, (-1, 3)), leaves
        return LeafMasks(graph, nodes, places)

    def _walked(self, graph: Builder, x: Value) -> Value:
        """[row, tree]"""
        # As bits, thresholds are safe from a lower precision, which would send rows down other branches.
        bits = self.thresholds.astype(x.dtype.numpy).view(f"i{x.dtype.bytes}")
        tables = [graph.constant(each) for each in (self.children, self.features, bits, self.tests)]
        used = set(self.tests[~self.is_leaf].tolist())

        def step(row: Any, node: Scalar) -> Scalar:
            child, feature, threshold, test = (load(table, [node]) for table in tables)
            value, limit = load(x, (row, feature)), bitcast(threshold, x.dtype)
            if used in ({_LESS}, {_LESS | _EQUAL}):  # Both are false of a leaf's threshold, which is NaN.
                is_true = apply("less" if used == {_LESS} else "less_equal", value, limit)
            else:
                outcome = select(is_nan(value), literal(_NAN, DType.INT32), _GREATER)
                outcome = select(
                    apply("less", value, limit), _LESS, select(apply("equal", value, limit), _EQUAL, outcome)
                )
                is_true = apply("less", 0, apply("and", test, outcome))
            return child + cast(is_true, DType.INT32)

        def walked(start: Value, steps: int) -> Value:
            def body(at: Shape) -> Scalar:
                node = load(start, at)
                for _ in range(steps):
                    node = step(at[0], node)
                return node

            return graph.map(start.shape, body)

        nodes = graph.map((x.shape[0], self.trees), lambda at: cast(integer(at[1]), DType.INT32))
        for done in range(0, self.depth, _STEPS_IN_A_MAP):
            nodes = walked(nodes, min(_STEPS_IN_A_MAP, self.depth - done))
        return nodes


@ml("TreeEnsembleRegressor")
def tree_regressor(graph: Builder, call: Call) -> Value:
    forest, count, transform = _Forest(call), call.need("n_targets"), ml_models.transform_of(call)
    function = call.choice("aggregate_function", "SUM", "AVERAGE", "MIN", "MAX")
    weights, is_given = forest.weights(call, "target", count)
    expect(count > 1 or transform in ("NONE", "PROBIT"), f"a single target takes no {transform}")
    if function in ("MIN", "MAX"):
        expect(is_given[forest.is_leaf].all(), f"for {function}, every leaf must give every target")
    combiner = function.lower() if function in ("MIN", "MAX") else "add"
    weights /= forest.trees if function == "AVERAGE" else 1
    scores = forest.scores(graph, call[0], weights, combiner, _reals(call, "base_values"))
    return ml_models.transformed(graph, scores, transform)


@ml("TreeEnsemble")
def tree_ensemble(graph: Builder, call: Call) -> Value:
    """Opset 5 lists the leaves apart from the nodes. It is read as the regressor that it replaces."""
    features, limits = call.need("nodes_featureids"), call.need("nodes_splits")
    modes, weights, targets = call.need("nodes_modes"), call.need("leaf_weights"), call.need("leaf_targetids")
    expect(max(modes) < len(_NUMBERED_MODES), "a test of membership is not supported")
    sides = [
        list(zip(call.need(f"nodes_{x}leafs"), call.need(f"nodes_{x}nodeids"), strict=True)) for x in ("false", "true")
    ]
    takes_nan, count = call.get("nodes_missing_value_tracks_true") or [0] * len(modes), call.need("n_targets")
    nodes: list[tuple[Any, ...]] = []
    leaves: list[tuple[Any, ...]] = []
    for tree, root in enumerate(call.need("tree_roots")):
        found = [(0, root)]
        for own, (is_leaf, n) in enumerate(found):
            expect(own <= 2 * len(modes), "its nodes do not form trees")
            if is_leaf:
                nodes.append((tree, own, "LEAF", 0, 0, 0, 0, 0))
                leaves.append((tree, own, targets[n], weights[n]))
            else:
                nodes.append(
                    (
                        tree,
                        own,
                        _NUMBERED_MODES[modes[n]],
                        len(found),
                        len(found) + 1,
                        features[n],
                        limits[n],
                        takes_nan[n],
                    )
                )
                found += (sides[0][n], sides[1][n])
    of_nodes = "treeids nodeids modes falsenodeids truenodeids featureids values missing_value_tracks_true"
    names = [
        *(f"nodes_{x}" for x in of_nodes.split()),
        *(f"target_{x}" for x in ("treeids", "nodeids", "ids", "weights")),
    ]
    attributes: dict[str, Any] = dict(
        zip(names, map(list, (*zip(*nodes, strict=True), *zip(*leaves, strict=True))), strict=True)
    )
    attributes["aggregate_function"] = ("AVERAGE", "SUM", "MIN", "MAX")[call.choice("aggregate_function", 1, 0, 2, 3)]
    transforms = {0: "NONE", 1: "SOFTMAX", 2: "LOGISTIC", 4: "PROBIT"}
    attributes["post_transform"] = transforms[call.choice("post_transform", *transforms)]
    call.accept("nodes_hitrates")
    return graph.convert(
        tree_regressor(graph, replace(call, attributes=attributes | {"n_targets": count})), call[0].dtype
    )


@ml("TreeEnsembleClassifier")
def tree_classifier(graph: Builder, call: Call) -> list[Value]:
    forest, count = _Forest(call), ml_models.class_count(call, "classlabels_int64s")
    transform, base = ml_models.transform_of(call), _reals(call, "base_values")
    weights, is_given = forest.weights(call, "class", count)
    are_shares = bool((weights >= 0).all())
    if count == 2 and is_given[:, 1].any():  # as CatBoost has it
        expect(is_given[forest.is_leaf].all() and not base.size, "two scores need a weight at each leaf, and no base")
        scores = forest.scores(graph, call[0], weights, "add", base)
        classes = ml_models.best_class(graph, scores)
    elif count == 2:
        # Most converters give the weights of the second class alone, under the number of the first.
        expect(base.size < 2, "one score takes one base value at most")
        expect(transform in ("NONE", "LOGISTIC"), f"the standard does not define {transform} of one score")
        score = forest.scores(graph, call[0], weights[:, :1], "add", base)
        classes = ml_models.exceeds(graph, score, 0.5 if are_shares else 0)
        scores = ml_models.both_classes(graph, score, 1 if are_shares and transform == "NONE" else 0)
    else:
        # ONNX Runtime passes over a class that no leaf names, even where all others have negative scores.
        is_defined = bool(are_shares or base.size or forest.always_gives(is_given).all())
        expect(is_defined, "with negative weights and no base values, each class needs a tree of its own")
        scores = forest.scores(graph, call[0], weights, "add", base)
        classes = ml_models.best_class(graph, scores)
    labels = ml_models.labels_of(graph, call, "classlabels_int64s", classes)
    return [labels, ml_models.transformed(graph, scores, transform)]
