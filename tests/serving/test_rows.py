"""The proof of independent rows, held against what each graph really computes for a batch and for its rows alone."""

import numpy as np
import pytest

import buildsys
from buildsys.bundle.reader import read_manifest
from buildsys.ir.execute import Batching
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.tensor import rows
from buildsys.passes.tensor.rows import prove_independent_rows
from tests.project.conftest import SCALE, Project
from tests.support import Case

LISTS = {"zero": 0, "one": 1, "last": -1, "before_all": -99, "flat": [-1, 4], "swapped": [3, -1, 4], "rest": [-1, 3, 4]}
WEIGHTS = {"w": (4, 4), "table": (64, 3, 4), "index": np.array(0), "step": np.array(1)}
WEIGHTS |= {name: np.array(value).reshape(-1) for name, value in LISTS.items()}
SIZE = "shape = Shape(x)  size = Gather(shape, index)"

INDEPENDENT = {
    "product and softmax": "p = MatMul(x, w)  y = Softmax(p)",
    "attention": "t = Transpose<perm=[0,2,1]>(x)  s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, x)",
    "rows merged with positions": "f = Reshape(x, flat)  p = MatMul(f, w)  y = Reshape(p, rest)",
    "positions first": """t = Transpose<perm=[1,0,2]>(x)  f = Reshape(t, flat)  p = MatMul(f, w)
        u = Reshape(p, swapped)  y = Transpose<perm=[1,0,2]>(u)""",
    "gathered by the row's number": f"{SIZE}  r = Range(index, size, step)  y = Gather(x, r)",
    "a constant spread over the rows": "shape = Shape(x)  c = ConstantOfShape(shape)  y = Add(x, c)",
    "a sum along each row": "y = CumSum(x, step)",
    "reversed twice": "r = Slice(x, last, before_all, zero, last)  y = Slice(r, last, before_all, zero, last)",
    "mixing that is never used": "unused = ReduceSum(x, zero)  y = Relu(x)",
}
MIXED = {
    "dynamic quantisation": "q, scale, shift = DynamicQuantizeLinear(x)  y = DequantizeLinear(q, scale, shift)",
    "a mean over the batch": "m = ReduceMean(x, zero)  y = Sub(x, m)",
    "softmax over the batch": "y = Softmax<axis=0>(x)",
    "a sum down the batch": "y = CumSum(x, index)",
    "reversed": "r = Slice(x, last, before_all, zero, last)  y = Relu(r)",
    "the first row for all": "first = Gather(x, index)  y = Add(x, first)",
    "scaled by the batch's size": f"{SIZE}  n = Cast<to=1>(size)  y = Div(x, n)",
    "the row's number matters": f"{SIZE}  r = Range(index, size, step)  t = Gather(table, r)  y = Add(x, t)",
    "a reshape that is no transpose": "u = Reshape(x, swapped)  p = MatMul(u, w)  y = Transpose<perm=[1,0,2]>(p)",
    "a row chosen by the data": """m = ReduceMax<keepdims=0>(x, one)  a = ArgMax<axis=1, keepdims=0>(m)
        shape = Shape(x)  size = Gather(shape, index)  r = Mod(a, size)  y = Gather(x, r)""",
    "attention across requests": """f = Reshape(x, flat)  t = Transpose(f)  s = MatMul(f, t)  p = MatMul(s, f)
        y = Reshape(p, rest)""",
    "noise": "n = RandomUniformLike<seed=1.0>(x)  y = Add(x, n)",
}


def case_of(body, interface="(float[n, 3, 4] x) => (float[n, 3, 4] y)"):
    return Case(f"{interface} {{ {body} }}", WEIGHTS, ({"n": 5}, {"n": 64}))


@pytest.mark.parametrize("name", INDEPENDENT | MIXED)
def test_the_proof_agrees_with_what_the_graph_computes(name):
    case = case_of((INDEPENDENT | MIXED)[name])
    graph, x = case.graph(), case.inputs({"n": 5})["x"]
    alone = np.concatenate([evaluate_graph(graph, {"x": row[None]})["y"] for row in x])
    assert np.allclose(evaluate_graph(graph, {"x": x})["y"], alone, atol=1e-6) == (name in INDEPENDENT)
    assert prove_independent_rows(graph).dimension == ("n" if name in INDEPENDENT else None)


@pytest.mark.parametrize(
    ("interface", "body", "reason"),
    [
        ("(float[n, 4] x) => (float[n, 4] y)", "r = Slice(x, last, before_all, zero, last) y = Relu(r)", "'r' (Slice)"),
        ("(float[n, 4] x, float[4] b) => (float[n, 4] y)", "y = Add(x, b)", "'b' does not have n"),
        ("(float[n, 4] x) => (float[4, n] y)", "y = Transpose(x)", "'y' does not have n"),
        ("(float[n, n] x) => (float[n, n] y)", "y = MatMul(x, x)", "'x' does not have n"),
        ("(float[2, n] x) => (float[2, n] y)", "y = Relu(x)", "does not start with a dimension that varies"),
        ("(float[n] x) => (int64[1, m] y)", "y = NonZero(x)", "depend on its data"),
    ],
)
def test_a_refusal_says_why(interface, body, reason):
    assert reason in prove_independent_rows(case_of(body, interface).graph()).reason


def test_a_build_proves_it_once_for_all_targets(tmp_path, monkeypatch):
    proofs = []
    monkeypatch.setattr(rows, "prove_independent_rows", lambda graph: proofs.append(graph) or Batching("batch"))
    project = Project(tmp_path, SCALE, "targets: [cpu, vulkan]")
    assert read_manifest(buildsys.build(project.recipe, project.bundle))["batching"]["dim"] == "batch"
    assert len(proofs) == 1
