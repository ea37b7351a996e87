"""The micro-kernels in the shape that they have with AVX-512, but in plain instructions, which any x86 can run."""

import pytest

from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.targets.cpu.machine import ARCHITECTURES, Architecture, Level
from tests.cases import CASES
from tests.compiler.integer_cases import CONVOLUTIONS
from tests.support import assert_close

WIDE = Level("baseline", (), ("-march=x86-64", "-D__AVX512F__", "-U__SSE2__", "-Wno-psabi"))


@pytest.mark.parametrize(
    ("case", "bits"),
    [(CASES["attention_masked_by_infinity"], None), (CONVOLUTIONS, None), (CASES["residual_network"], 4)],
    ids=["attention", "bytes", "narrow_weights"],
)
def test_sixteen_lanes_give_the_same_answer(case, bits, monkeypatch):
    monkeypatch.setitem(ARCHITECTURES, "cpu", Architecture("x86_64", (WIDE,)))
    defined = case.tiles(weight_bits=bits).source
    built = case.build(weight_bits=bits)
    assert "-D__AVX512F__" in built.executable.flags
    with built.load() as model:
        for inputs in map(case.inputs, case.shapes):
            assert_close(model.run(inputs), evaluate_graph(defined, inputs))
