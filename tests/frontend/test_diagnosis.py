"""What `verify` says of planted faults, and the reproducers that it writes."""

import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

from buildsys.frontend.call import OPERATORS
from buildsys.targets import find_target
from tests.frontend.models import floats, parse
from tests.frontend.test_init_and_verify import run

CHAIN = "a = MatMul(x, w) [second] b = MatMul(a, w) [bend] c = Tanh(b) y = MatMul(c, w)"
BODIES = {
    "plain": CHAIN,
    "shapes from data": "s = ReduceSum<keepdims=0>(x, one) k = Less(s, top) r = Compress<axis=0>(x, k) "
    + CHAIN.replace("(x", "(r"),
    "in a loop": f"""p = Relu(x) q = Loop(many, yes, p) <body = b (int64 i, bool go, float[n,8] s) =>
        (bool on, float[n,8] u) {{ on = Identity(go) {CHAIN.replace("(x", "(s").replace("y =", "u =")} }}>
        y = Neg(q)""",
}


def write_recipe(folder, body, settings="", scale=0.3):
    constants = {"w": floats(8, 8) * np.float32(scale), "one": [1], "top": np.float32(9), "many": 9, "yes": True}
    onnx.save(parse(f"(float[n,8] x) => (float[?,8] y) {{ {body} }}", **constants), folder / "net.onnx")
    (folder / "net.yaml").write_text(f"model: net.onnx\n{settings}")
    return folder / "net.yaml"


def operators_of(folder):
    return [node.op_type for node in onnx.load(folder / "model.onnx").graph.node]


@pytest.fixture
def faulty_kernels(monkeypatch):
    backend = type(find_target("cpu").backend)
    render = backend.render

    def faulty(self, kernels):
        sources = render(self, kernels)
        return {
            name: text if name.endswith(".h") else text.replace("_tanh(", "_erf(") for name, text in sources.items()
        }

    monkeypatch.setattr(backend, "render", faulty)


@pytest.mark.parametrize("name", BODIES)
def test_the_faulty_kernel_is_named_and_reproduced(tmp_path, faulty_kernels, monkeypatch, name):
    recipe = write_recipe(tmp_path, BODIES[name], "tiling: [{match: second, cube: {m: 24}}]" * (name == "plain"))
    result = run("verify", recipe, "--reproducer", tmp_path / "small")
    assert result.exit_code == 1
    assert re.search(r"first kernel that differs is launch \d .*nodes second, bend\)", result.output)
    assert operators_of(tmp_path / "small") == (["Loop"] if name == "in a loop" else ["MatMul", "Tanh"])
    assert ("m: 24" in (tmp_path / "small" / "recipe.yaml").read_text()) == (name == "plain")
    assert run("verify", tmp_path / "small" / "recipe.yaml").exit_code == 1
    monkeypatch.undo()
    assert run("verify", tmp_path / "small" / "recipe.yaml").exit_code == 0


def test_a_node_that_is_read_wrongly_is_named_and_reproduced(tmp_path, monkeypatch):
    erf = OPERATORS["Erf"].implementation
    wrong = replace(OPERATORS["Erf"], implementation=lambda graph, call: erf(graph, replace(call, operator="Erf")))
    monkeypatch.setitem(OPERATORS, "Tanh", wrong)
    result = run("verify", write_recipe(tmp_path, CHAIN), "--reproducer", tmp_path / "small")
    assert "first differs at node bend (Tanh)" in result.output
    assert operators_of(tmp_path / "small") == ["Tanh"]


def test_an_overflow_of_fp16_is_placed(tmp_path):
    body = "large = Mul(x, top) [grow] a = MatMul(large, w) b = MatMul(a, w) y = Relu(b)"
    recipe = write_recipe(tmp_path, body, "precision: fp16", 3000)
    result = run("verify", recipe)
    assert result.exit_code == 1 and "the tensor 'a' overflows fp16" in result.output


def test_a_reproducer_replaces_no_file(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    result = run("verify", write_recipe(tmp_path, CHAIN), "--reproducer", tmp_path)
    assert (result.exit_code, "model.onnx exists" in result.output) == (2, True)
    assert (tmp_path / "model.onnx").read_text() == "mine"
