"""The operators of ai.onnx.ml, against ONNX Runtime."""

from contextlib import nullcontext

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from buildsys import BuildError
from buildsys.frontend.reference import Reference, with_ties_as_in
from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.tensor.rows import prove_independent_rows
from buildsys.passes.tensor.simplify import take_faster_bodies
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Interface, TargetOptions
from tests.frontend.models import evaluate, floats, imported, onnx_runtime, parse
from tests.support import Built, assert_close

X = np.round(floats(40, 5) * 2) / 2  # Halves, so that some equal a threshold.
WITH_NANS = np.where(floats(41, 5)[1:] > 1, np.float32("nan"), X)
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def model_of(operator, x=X, **attributes):
    outputs = ["label", "y"] if "Classifier" in operator else ["y"]
    node = helper.make_node(operator, ["x"], outputs, domain="ai.onnx.ml", **attributes)
    given = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), ["rows", *x.shape[1:]])
    graph = helper.make_graph([node], "g", [given], [helper.make_empty_tensor_value_info(name) for name in outputs])
    return helper.make_model(
        graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3)]
    )


def check(operator, x=X, **attributes):
    model = model_of(operator, x, **attributes)
    assert_close(evaluate(model, x=x), onnx_runtime(model, {"x": x}))


def numbers(count):
    return floats(count).tolist()


def forest(stem, outputs, modes=MODES[:1], depth=4, trees=6, missing=False, weigh=float, leafy=0.4):
    """`outputs` gives, for a tree, the outputs that its leaves have weights for."""
    random, nodes, leaves = np.random.default_rng(depth), [], []

    def grow(tree, ids, level):
        own, row = next(ids), len(nodes)
        nodes.append(None)
        is_leaf = level == depth or (level > 1 and random.random() < leafy)
        sides = (0, 0) if is_leaf else (grow(tree, ids, level + 1), grow(tree, ids, level + 1))
        test = (int(random.integers(5)), random.integers(-2, 3) / 2, int(missing and random.integers(2)))
        nodes[row] = (tree, own, "LEAF" if is_leaf else modes[random.integers(len(modes))], *sides, *test)
        leaves.extend((tree, own, each, weigh(random.standard_normal() / 4)) for each in outputs(tree) if is_leaf)
        return own

    for tree in range(trees):
        grow(tree, iter(range(1 << 20)), 0)
    names = [
        "treeids",
        "nodeids",
        "modes",
        "truenodeids",
        "falsenodeids",
        "featureids",
        "values",
        "missing_value_tracks_true",
    ]
    columns = [*(f"nodes_{each}" for each in names), *(f"{stem}_{x}" for x in ("treeids", "nodeids", "ids", "weights"))]
    return dict(zip(columns, map(list, (*zip(*nodes, strict=True), *zip(*leaves, strict=True))), strict=True))


@pytest.mark.parametrize(
    ("operator", "x", "attributes"),
    [
        ("Scaler", X, {"offset": numbers(5), "scale": numbers(5)}),
        ("Scaler", X.astype(np.int64), {"offset": [0.5], "scale": [3.0]}),
        *(("Normalizer", X * (np.arange(40) > 0)[:, None], {"norm": norm}) for norm in ("MAX", "L1", "L2")),
        ("Binarizer", X, {"threshold": 0.5}),
        ("Imputer", WITH_NANS, {"imputed_value_floats": numbers(5), "replaced_value_float": float("nan")}),
        ("Imputer", X.astype(np.int64), {"imputed_value_int64s": [7], "replaced_value_int64": 1}),
        ("OneHotEncoder", X.astype(np.int64), {"cats_int64s": [1, -1, 0]}),
        ("LabelEncoder", X.astype(np.int64), {"keys_int64s": [1, -1, 0], "values_floats": numbers(3)}),
        ("LabelEncoder", WITH_NANS, {"keys_floats": [float("nan"), 0.5], "values_int64s": [4, 5], "default_int64": 9}),
        ("FeatureVectorizer", X, {"inputdimensions": [7]}),
        ("LinearRegressor", X, {"coefficients": numbers(5), "intercepts": [1.0]}),
        ("LinearRegressor", X, {"coefficients": numbers(10), "targets": 2, "post_transform": "SOFTMAX"}),
        ("LinearClassifier", X, {"coefficients": numbers(5), "intercepts": [0.1], "classlabels_ints": [4, 9]}),
    ],
)
def test_features_and_linear_models(operator, x, attributes):
    check(operator, x, **attributes)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("labels", [[4, 9], [3, 1, 2]])
def test_a_linear_classifier(labels, transform):
    weights = {"coefficients": numbers(5 * len(labels)), "intercepts": numbers(len(labels))}
    check("LinearClassifier", classlabels_ints=labels, post_transform=transform, **weights)


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC"])
def test_a_linear_classifier_with_one_score_for_two_classes(transform):
    weights = {"coefficients": numbers(5), "intercepts": numbers(1)}
    check("LinearClassifier", classlabels_ints=[4, 9], post_transform=transform, **weights)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
def test_support_vector_machines(kernel):
    common = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": numbers(35)}
    for one_class in (0, 1):
        check("SVMRegressor", n_supports=7, coefficients=numbers(7), rho=[0.2], one_class=one_class, **common)
    for sizes, labels in (([3, 4], [5, 8]), ([2, 1, 2, 2], [9, 7, 5, 3])):
        pairs = {"coefficients": numbers(7 * (len(sizes) - 1)), "rho": numbers(len(sizes) * (len(sizes) - 1) // 2)}
        check("SVMClassifier", vectors_per_class=sizes, classlabels_ints=labels, **pairs, **common)
        if kernel == "RBF":
            platt = {"prob_a": [-1 - abs(each) for each in pairs["rho"]], "prob_b": pairs["rho"][::-1]}
            check("SVMClassifier", vectors_per_class=sizes, classlabels_ints=labels, **pairs, **common, **platt)


@pytest.mark.parametrize("function", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize(
    ("modes", "missing"), [(MODES[:1], False), (MODES[1:2], False), (MODES[:1], True), (MODES, True)]
)
def test_a_tree_regressor(modes, missing, function):
    trees = forest("target", lambda tree: [0, 1], modes, depth=11, missing=missing)
    check("TreeEnsembleRegressor", WITH_NANS, n_targets=2, base_values=[1.0, 2.0], aggregate_function=function, **trees)


@pytest.mark.parametrize(("depth", "leafy"), [(3, 0.4), (6, 0.1), (12, 0.55)])
def test_small_trees_at_every_kind_of_threshold(depth, leafy):
    trees = forest("target", lambda tree: [0], MODES[:4], depth=depth, trees=12, missing=True, leafy=leafy)
    edges = np.array([-np.inf, -1e-45, -0.0, 0.0, 1e-45, 1, np.inf], np.float32)
    trees["nodes_values"] = np.resize(edges, len(trees["nodes_values"])).tolist()
    x = np.random.default_rng(0).choice(np.append(edges, np.float32("nan")), (200, 5))
    model = model_of("TreeEnsembleRegressor", n_targets=1, **trees)
    assert sum(getattr(node, "combiner", "") == "or" for node in imported(model).nodes) == (3 if depth > 8 else 1)
    assert prove_independent_rows(imported(model)).dimension == "rows"
    for rows in (x, x[:15]):
        assert_close(evaluate_graph(take_faster_bodies(imported(model)), {"x": rows}), onnx_runtime(model, {"x": rows}))


@pytest.mark.parametrize("transform", ["NONE", "LOGISTIC", "SOFTMAX"])
@pytest.mark.parametrize("has_base", [False, True])
@pytest.mark.parametrize("weigh", [float, lambda x: abs(x) / 2], ids=["boosted", "shares"])
@pytest.mark.parametrize("labels", [[4, 9], [3, 1, 2]], ids=["two", "three"])
def test_a_tree_classifier(labels, weigh, has_base, transform):
    scores = 1 if len(labels) == 2 else 3
    trees = forest("class", lambda tree: [tree % scores], weigh=weigh)
    base = {"base_values": (floats(scores) / 8).tolist()} if has_base else {}
    is_undefined = scores == 1 and transform == "SOFTMAX"
    with pytest.raises(BuildError, match="does not define") if is_undefined else nullcontext():
        check("TreeEnsembleClassifier", classlabels_int64s=labels, post_transform=transform, **base, **trees)


def test_two_classes_with_a_score_each():
    trees = forest("class", lambda tree: [0, 1])
    trees["class_weights"][::2] = [-each for each in trees["class_weights"][1::2]]
    check("TreeEnsembleClassifier", classlabels_int64s=[0, 1], post_transform="LOGISTIC", **trees)


@pytest.mark.parametrize(("arch", "precision"), [("cpu", None), ("cuda:sm_90a", DType.FLOAT16), ("vulkan", None)])
def test_trees_build_and_take_the_same_branches_in_any_precision(arch, precision):
    trees = forest("target", lambda tree: [0], MODES[:2], depth=9 if arch == "cpu" else 7, trees=20, missing=True)
    trees["nodes_values"] = [each - 1e-5 for each in trees["nodes_values"]]
    model = model_of("TreeEnsembleRegressor", n_targets=1, **trees)
    with Built(compile_graph(imported(model), TargetOptions(arch, precision))).load() as built:
        assert_close(built.run({"x": WITH_NANS}), onnx_runtime(model, {"x": WITH_NANS}), str(precision))


def test_the_ensemble_of_opset_5():
    tensors = {"nodes_splits": X[0, :3], "nodes_modes": np.array([0, 3, 1], np.uint8), "leaf_weights": floats(5)}
    nodes = {"featureids": [0, 3, 1], "trueleafs": [0, 1, 1], "truenodeids": [1, 0, 3], "falseleafs": [1, 1, 1]}
    attributes = {f"nodes_{key}": each for key, each in nodes.items()} | {"nodes_falsenodeids": [2, 1, 4]}
    attributes |= {key: numpy_helper.from_array(each) for key, each in tensors.items()}
    model = model_of("TreeEnsemble", n_targets=2, tree_roots=[0, 2], leaf_targetids=[0, 1, 0, 1, 1], **attributes)
    model.opset_import[1].version = 5
    assert_close(evaluate(model, x=WITH_NANS), onnx_runtime(model, {"x": WITH_NANS}))


def test_nodes_that_form_a_cycle_are_refused():
    trees = forest("target", lambda tree: [0])
    trees["nodes_truenodeids"][0] = 0
    with pytest.raises(BuildError, match="do not form trees"):
        imported(model_of("TreeEnsembleRegressor", n_targets=1, **trees))


def test_maps_are_their_values_and_strings_their_positions_in_the_reference_too(tmp_path):
    names = ["z", "a", "m"]
    model = model_of("LinearClassifier", coefficients=numbers(15), intercepts=numbers(3), classlabels_strings=names)
    model.graph.node.append(helper.make_node("ZipMap", ["y"], ["maps"], domain="ai.onnx.ml", classlabels_strings=names))
    values = helper.make_tensor_type_proto(TensorProto.FLOAT, None)
    maps = helper.make_sequence_type_proto(helper.make_map_type_proto(TensorProto.STRING, values))
    model.graph.output.append(helper.make_value_info("maps", maps))
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    results = evaluate(model, x=X)
    np.testing.assert_array_equal(results["label"], results["maps"].argmax(1))
    assert_close(results, Reference(tmp_path / "model.onnx", Interface()).run({"x": X}))


def test_a_label_that_is_picked_from_a_list_of_strings(tmp_path):
    text = "(float[n, 5] x) => (string[] label) { best = ArgMax<axis = 1>(x)  label = Gather(classes, best) }"
    (tmp_path / "model.onnx").write_bytes((model := parse(text, classes=list("zamb0"))).SerializeToString())
    expected = {"label": X.argmax(1)[:, None]}
    assert_close(evaluate(model, x=X), expected)
    assert_close(Reference(tmp_path / "model.onnx", Interface()).run({"x": X}), expected)
    model.graph.node.append(helper.make_node("Cast", ["label"], ["number"], to=TensorProto.INT64))
    with pytest.raises(BuildError, match="string"):
        imported(model)


def test_only_a_tie_excuses_another_label():
    expected = {"label": np.array([9, 9, 9]), "scores": np.array([[0.45, 0.45000002], [0.4, 0.6], [0.5, 0.5]], "f4")}
    assert with_ties_as_in({"label": np.array([4, 4, 7])}, expected, [4, 9])["label"].tolist() == [4, 9, 9]


@pytest.mark.parametrize("count", [1, 3])
def test_probit(count):
    x, probit = np.linspace(0.001, 0.999, 60, dtype=np.float32).reshape(-1, 3), {"post_transform": "PROBIT"}
    linear = {"coefficients": np.eye(count, 3).ravel().tolist(), "intercepts": [0.0] * count, **probit}
    model = model_of("LinearRegressor", x, targets=count, **linear)
    with Built(compile_graph(imported(model), TargetOptions("cpu"))).load() as loaded:
        assert_close(loaded.run({"x": x}), onnx_runtime(model, {"x": x}))
    shares = {"outputs": lambda tree: range(count), "weigh": lambda weight: abs(weight) / 4}
    check("TreeEnsembleRegressor", n_targets=count, **probit, **forest("target", **shares))
    if count > 1:
        check("LinearClassifier", x, classlabels_ints=[3, 1, 2], **linear)
        check("TreeEnsembleClassifier", classlabels_int64s=[3, 1, 2], **probit, **forest("class", **shares))
