"""A new weight format takes a row of the table, and one unpacking function for each target."""

import numpy as np
import pytest

from buildsys.ir import scalar
from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.ir.weight_formats import WEIGHT_FORMATS, WeightFormat
from buildsys.targets import find_target
from tests.cuda.devices import HOPPER, build
from tests.cuda.graphs import dense
from tests.cuda.test_int8 import cosine
from tests.support import assert_close


def quantise(blocks, bits):
    scales = np.abs(blocks).max(-1, keepdims=True) / np.float32(7)
    return np.rint(blocks / np.where(scales == 0, 1, scales)) + 8, scales


def unpack(word, position, bits):
    shifted = scalar.apply("shift_right", word, scalar.cast(scalar.integer(position * bits), DType.INT32))
    return scalar.cast(scalar.apply("and", shifted, (1 << bits) - 1), DType.FLOAT32)


FUNCTIONS = {
    "cpu": "INLINE Floats unpack_unsigned(Integers x, int n)"
    "{ return __builtin_convertvector(x >> 4 * n & 15, Floats); }",
    HOPPER: "template <int> DEVICE float unpack_unsigned(uint32_t x, int n) { return x >> 4 * n & 15; }",
}


@pytest.mark.parametrize(
    ("arch", "template", "rows"),
    [("cpu", "gemm", (9, 1)), (HOPPER, "streaming_gemv", (2,)), (HOPPER, "warpgroup_gemm", (70,))],
)
def test_unsigned_fields_with_a_zero_point_in_larger_blocks(arch, template, rows, monkeypatch):
    backend = type(find_target(arch).backend)
    render, mark = backend.render, "// One function for each element type"

    def with_function(*arguments):
        return {name: text.replace(mark, f"{FUNCTIONS[arch]}\n{mark}") for name, text in render(*arguments).items()}

    monkeypatch.setitem(WEIGHT_FORMATS, "uint4", WeightFormat("uint4", "unsigned", 4, 64, 8, quantise, unpack))
    monkeypatch.setattr(backend, "render", with_function)
    case, asked = dense(192, 40, *rows), {"weight_format": "uint4"}
    built = case.build(**asked) if arch == "cpu" else build(case, DType.FLOAT16, template, settings=asked)
    defined = case.tiles(**asked).source if arch == "cpu" else built.graph
    assert built.templates[-1] == template and any(getattr(node, "weight_format", None) for node in defined.nodes)
    with built.load() as model:
        for inputs in map(case.inputs, case.shapes):
            actual = model.run(inputs)
            assert_close(actual, evaluate_graph(defined, inputs), "model" if arch == "cpu" else "float16")
            assert 0.99 < cosine(actual["y"], case.expected(inputs)["y"]) < 0.9999
