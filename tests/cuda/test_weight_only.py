"""Weights of 8 and 4 bits on CUDA, beside the evaluator, which widens the very same fields."""

import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from tests.cuda.devices import AMPERE, HOPPER, build
from tests.cuda.graphs import dense
from tests.cuda.test_int8 import cosine
from tests.support import assert_close


@pytest.mark.parametrize(
    ("bits", "precision", "template", "arch", "depth", "rows"),
    [
        (8, DType.FLOAT32, "streaming_gemv", HOPPER, 1120, 2),
        (4, DType.FLOAT32, "streaming_gemv", HOPPER, 2208, 3),
        (4, DType.FLOAT16, "streaming_gemv", HOPPER, 96, 2),
        (4, DType.FLOAT16, "gemv", AMPERE, 352, 2),
        (8, DType.FLOAT16, "warpgroup_gemm", HOPPER, 160, 70),
    ],
    ids=str,
)
def test_quantised_weights_are_computed_as_defined(bits, precision, template, arch, depth, rows):
    case = dense(depth, 300, rows)
    built = build(case, precision, template, arch=arch, settings={"weight_format": f"int{bits}"})
    assert built.templates[-1] == template
    stored = sum(value.data.nbytes for value in built.graph.consumers if value.data is not None)
    assert stored <= 300 * (depth * {8: 36, 4: 21}[bits] // 32 + 16)
    inputs = case.inputs(case.shapes[0])
    with built.load() as model:
        actual = model.run(inputs)
    assert_close(actual, evaluate_graph(built.graph, inputs), str(precision))
    assert cosine(actual["y"], case.expected(inputs)["y"]) > {8: 0.9999, 4: 0.99}[bits]
