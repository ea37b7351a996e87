"""Padded encoders that run on packed tokens, and those that must not."""

import buildsys_runtime
import numpy as np
import pytest
from buildsys_runtime.library import library

from buildsys.ir.dtypes import DType
from buildsys.ir.tensor import Contract, RaggedAttention, RaggedMaskedAttention
from buildsys.ir.tensor_evaluator import evaluate_graph
from buildsys.passes.order import tensor_passes
from buildsys.pipeline import compile_graph
from buildsys.recipe.options import Dimension, TargetOptions
from buildsys.targets import find_target
from tests.cases import integers, number
from tests.compiler.encoders import AWKWARD, LONGEST, WIDTH, Encoder, batch_of
from tests.runtime.test_cuda_driver import Driver
from tests.support import Built, Case, assert_close

SKIPS = {"skip_padding": "attention_mask"}
LARGE = {"batch": Dimension(1, 64, 32), "tokens": Dimension(1, LONGEST, 280)}  # enough for key ranges


def optimised(encoder, arch="cpu", **options):
    graph = encoder.graph
    for _, run in tensor_passes(find_target(arch), TargetOptions(arch, **options)):
        graph = run(graph)
    return graph


def assert_packed(encoder, inputs=AWKWARD):
    graph = optimised(encoder)
    assert sum(isinstance(node, RaggedAttention) for node in graph.nodes) == 2, graph.padding
    deep = [node for node in graph.nodes if isinstance(node, Contract) and node.output.shape[-1] >= WIDTH]
    assert deep and all(node.output.shape[0] in graph.measured for node in deep)
    assert_close(evaluate_graph(graph, inputs), encoder.expected(inputs))
    return graph


@pytest.mark.parametrize("positions", ["absolute", "counted", "rotary", "relative", "window", "causal", "stretched"])
def test_every_kind_of_position_is_packed(tmp_path, positions):
    assert_packed(Encoder(tmp_path, positions, **SKIPS))


@pytest.mark.parametrize("end", ["masked mean", "first", "final"])
def test_no_key_is_needed_where_the_model_itself_drops_padding(tmp_path, end):
    assert_packed(Encoder(tmp_path, end=end))


@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_task_implies_it(tmp_path, pooling):
    lengthening = assert_packed(Encoder(tmp_path, task="embed", pooling=pooling)).lengthening
    assert lengthening.is_skipped and lengthening.takes_padded


def test_fixed_dimensions_that_equal_a_width(tmp_path):
    dims = {"batch": Dimension(1, 1), "tokens": Dimension(WIDTH, WIDTH)}
    assert_packed(Encoder(tmp_path, dims=dims, **SKIPS), batch_of("1101".ljust(WIDTH, "0")))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "the output 'y' has values there; `skip_padding: attention_mask`"),
        ({"end": "plain mean"}, "node 'y' (ReduceMean) reads them"),
        ({"positions": "unmasked", **SKIPS}, "node 's1' (MatMul) attends to them"),
    ],
)
def test_what_depends_on_padding_stays_padded_and_is_named(tmp_path, options, reason):
    encoder = Encoder(tmp_path, **options)
    graph = optimised(encoder)
    assert reason in graph.padding and not graph.measured
    assert_close(evaluate_graph(graph, AWKWARD), encoder.expected(AWKWARD))


@pytest.mark.parametrize(
    ("positions", "end", "may_grow"),
    [
        *((each, "tokens", True) for each in ("absolute", "counted", "rotary", "relative", "window", "causal")),
        *((each, "tokens", False) for each in ("stretched", "convolved", "unmasked", "from the end")),
        *(
            ("absolute", end, end in ("first", "masked mean"))
            for end in ("first", "final", "masked mean", "plain mean")
        ),
    ],
)
def test_a_request_may_be_padded_just_if_that_changes_nothing(tmp_path, positions, end, may_grow):
    encoder, longer = Encoder(tmp_path, positions, end), batch_of("1111100000")
    alone = encoder.expected({name: array[:, :5] for name, array in longer.items()})["y"]
    padded = encoder.expected(longer)["y"]
    assert np.allclose(padded[:, :5] if end == "tokens" else padded, alone, atol=1e-5) == may_grow
    assert (optimised(encoder).lengthening is not None) == may_grow


def test_a_convolution_before_the_layers_still_sees_the_padding(tmp_path):
    encoder = Encoder(tmp_path, "convolved", **SKIPS)
    assert_close(evaluate_graph(optimised(encoder), AWKWARD), encoder.expected(AWKWARD))


@pytest.mark.parametrize(("arch", "precision"), [("cpu", None), ("cuda:sm_90a", DType.FLOAT16)])
def test_one_bundle_serves_any_mix_of_lengths_under_a_window(tmp_path, arch, precision):
    encoder = Encoder(tmp_path, "window", dims=LARGE, **SKIPS)
    assert any(isinstance(node, RaggedMaskedAttention) for node in optimised(encoder).nodes)
    built = Built(compile_graph(encoder.graph, TargetOptions(arch, precision)))
    driver = Driver(tmp_path, built) if precision else None
    with (driver or built).load() as model:
        for inputs in (AWKWARD, batch_of(LONGEST, 65, "0" * 70 + "1" * 9), batch_of("00"), batch_of(1)):
            assert model.context().output_shapes(inputs) == {"y": (*inputs["input_ids"].shape, WIDTH)}
            assert_close(model.run(inputs), encoder.expected(inputs), built.executable.precision)
        if driver:
            driver.take("captures")
            for inputs in (batch_of(18, 2, 3, 9, 4, 7), batch_of(3, 2), batch_of(LONGEST - 1, 60, 90)):
                assert_close(model.run(inputs), encoder.expected(inputs), built.executable.precision)
            assert driver.take("captures") == 0


def test_other_targets_run_padded_with_the_same_answers(tmp_path):
    encoder = Encoder(tmp_path, **SKIPS)
    graph = optimised(encoder, "ascend:a2")
    assert graph.padding.startswith("padded positions are computed")
    assert_close(evaluate_graph(graph, AWKWARD), encoder.expected(AWKWARD))


def test_c_callers_pass_packed_token_ids(tmp_path):
    encoder, inputs = Encoder(tmp_path, task="embed", pooling="mean"), batch_of(5, 1, 9)
    ids, results = inputs["input_ids"][inputs["attention_mask"] == 1].astype(np.int32), np.zeros((3, WIDTH), np.float32)
    with Built(compile_graph(encoder.graph, TargetOptions("cpu"))).load() as model:
        context = model.context()

        def encode(*ends, capacity=results.size):
            offsets = np.array([0, *ends])
            arguments = (ids.ctypes.data, None, offsets.ctypes.data, len(ends), results.ctypes.data, capacity)
            library().buildsys_encode(context._handle, *arguments)

        for ends, message in (((5, 5), "text 1 has no tokens"), ((301,), "301 tokens, and the limit is 300")):
            with pytest.raises(buildsys_runtime.Error, match=message):
                encode(*ends)
        with pytest.raises(buildsys_runtime.Error, match="needs 384 bytes"):
            encode(5, 6, 15, capacity=10)
        encode(5, 6, 15)
    assert_close({"embedding": results}, encoder.expected(inputs))


def test_a_recipe_can_keep_the_padding(tmp_path):
    encoder = Encoder(tmp_path, **SKIPS)
    graph = optimised(encoder, disabled_passes=frozenset({"pack_tokens"}))
    assert not any(isinstance(node, RaggedAttention) for node in graph.nodes)
    assert_close(evaluate_graph(graph, AWKWARD), encoder.expected(AWKWARD))


def test_a_fixed_shape_whose_causal_mask_is_a_stored_table():
    tensor = "float[2, 6, 8]"
    case = Case(
        f"""({tensor} q, {tensor} k, {tensor} v, int64[2, 6] mask) => ({tensor} y) {{
              t = Transpose<perm = [0, 2, 1]>(k)  raw = MatMul(q, t)
              real = Cast<to = 9>(mask)  keys = Unsqueeze(real, one)  seen = And(causal, keys)
              bias = Where(seen, zero, lowest)  scores = Add(raw, bias)  p = Softmax(scores)  y = MatMul(p, v)
            }}""",
        {"causal": np.tri(6, dtype=bool), "one": integers(1), "zero": number(0), "lowest": number(-3e38)},
    )
    inputs = case.inputs({})
    assert_close(evaluate_graph(case.tiles().source, inputs), case.expected(inputs))
