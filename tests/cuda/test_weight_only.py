"""Weights of 8 and 4 bits on CUDA, beside the evaluator, which widens the very same fields."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.dump import Dump
from buildsys.passes.order import lower_to_tiles
from buildsys.pipeline import LockedEntry
from buildsys.recipe.loader import load_recipe
from buildsys.recipe.options import TargetOptions
from buildsys.targets import find_target
from tests.compiler import quantised_files as files
from tests.cuda.devices import AMPERE, HOPPER, build
from tests.cuda.graphs import dense
from tests.cuda.test_int8 import cosine
from tests.support import assert_close
from tests.text.bundles import decoder_case, write_decoder


@pytest.mark.parametrize(
    ("bits", "precision", "template", "arch", "depth", "rows"),
    [
        (8, DType.FLOAT32, "streaming_gemv", HOPPER, 1120, 2),
        (4, DType.FLOAT32, "streaming_gemv", HOPPER, 2208, 3),
        (4, DType.FLOAT16, "streaming_gemv", HOPPER, 96, 2),
        (4, DType.FLOAT16, "gemv", AMPERE, 352, 2),
        (8, DType.FLOAT16, "warp_gemm", AMPERE, 160, 70),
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


@pytest.mark.parametrize(
    ("case", "precision", "options"),
    [
        (files.n_bits(576, 200, 5, 19, zeros="packed"), DType.FLOAT16, {"row": 16, "split": 3}),
        (files.n_bits(640, 301, 140, block=128), DType.FLOAT16, {"row": 128, "column": 256}),
        (files.n_bits(640, 64, 40, bits=2, block=16, zeros="packed"), DType.FLOAT16, {"row": 32, "split": 1}),
        (files.n_bits(256, 64, 9, bits=8, block=128, zeros="packed"), DType.BFLOAT16, {"split": 1}),
        (files.tied(128, 130, 33), DType.BFLOAT16, {"row": 64, "split": 1}),
        (files.gated(256, 72, 7), DType.FLOAT16, {"split": 2}),
        (files.n_bits(1280, 130, 3, block=128, zeros="packed"), DType.FLOAT16, {"row": 8, "split": 1}),
    ],
    ids=["split", "wide", "2 bits", "8 bits", "tied", "gated", "eight rows"],
)
def test_hopper_unpacks_a_files_weights_in_registers(case, precision, options):
    built = build(case, precision, "mixed_gemm", **options)
    case.check(built)
    assert len([each for each in built.graph.consumers if each.name.endswith(".words")]) == 1


@pytest.mark.parametrize(
    "case", [files.bitsandbytes(128, 32, 3), files.n_bits(64, 32, 20, zeros="float"), files.gated(256, 72, 1)]
)
def test_weights_in_columns_are_computed_as_the_file_says(case):
    case.check(build(case))


def test_generation_keeps_a_files_weights_for_any_number_of_rows(tmp_path):
    recipe, case = write_decoder(tmp_path), decoder_case(0)
    text = case.text.replace("logits = MatMul(h, wo)", "real = DequantizeLinear(wo, s)  logits = MatMul(h, real)")
    weights = case.weights | {"wo": (case.weights["wo"] * 40).astype(np.int8), "s": np.array(0.02, "f")}
    onnx.save(replace(case, text=text, weights=weights).model(), tmp_path / "decoder.onnx")
    graph = LockedEntry(load_recipe(recipe), None).read()
    tiles = lower_to_tiles(graph, find_target(HOPPER), TargetOptions(HOPPER, DType.FLOAT16), Dump(None, ""))
    (head,) = (each for each in tiles.groups if each.program.weight_format)
    assert {each.schedule.template for each in head.variants} == {"mixed_gemm"}


@pytest.mark.parametrize(("arch", "factor"), [(HOPPER, 1e-4), (AMPERE, 1e-6)])
def test_scales_that_are_subnormal_in_fp16_keep_their_precision(arch, factor):
    case = files.n_bits(64, 32, 70, bits=8)
    case.weights.update(s=case.weights["s"] * np.float32(factor), b=np.zeros(32, np.float32))
    inputs = case.inputs(case.shapes[0])
    inputs["skip"][:] = 0
    with case.build(arch=arch, precision=DType.FLOAT16).load() as model:
        assert_close(model.run(inputs), case.expected(inputs), "float16")
